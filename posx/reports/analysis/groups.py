"""Which rows are alike. Every table, pairing and choice goes by the groups that are made here.

They follow what a score was measured on, and never a label: a panel is one task, a series is one
way of training and of scoring on it, and each seed of a series is one set of weights.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from operator import attrgetter
from typing import Any, TypeVar

from posx.config.identity import PLAIN, Variant
from posx.config.sections import ReportSettings
from posx.encodings import ENCODINGS
from posx.errors import suggest
from posx.reports.analysis.series import Panel, Series
from posx.reports.data.merge import merge
from posx.reports.data.rows import Row, variant_columns, verdict
from posx.reports.data.settings import (
    ENCODING_KEYS,
    FINE_TUNING_KEYS,
    TASK_KEYS,
    differing_keys,
    distinguishing_keys,
    fingerprint,
    is_under,
)
from posx.reports.text import plain

Item = TypeVar("Item")

_TASK_ORDER = ["copy", "recall"]


def group(rows: list[Row]) -> list[Panel]:
    members: dict[tuple[tuple[str, str], int], list[Series]] = defaultdict(list)
    for precision, runs in _trained_alike(merge(rows)):
        variants = _by_variant(runs, precision)
        members[variants[0].task, runs[0][0].train_length] += variants
    panels = [
        Panel(series[0].rows[0].task_label, train_length, sorted(series, key=_order))
        for (_, train_length), series in members.items()
    ]
    _link_parents([series for panel in panels for series in panel.series])
    _label(panels)
    return sorted(
        panels, key=lambda p: (_rank(p.rows[0].task, _TASK_ORDER), p.task, p.train_length)
    )


def _trained_alike(rows: list[Row]) -> list[tuple[str | None, list[list[Row]]]]:
    """Each precision with the runs that differ only in seed, and each run as its rows."""
    runs: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in rows:
        runs[row.run_key].append(row)
    alike: dict[tuple[str, str, str], dict[str | None, list[list[Row]]]] = defaultdict(dict)
    # A run that never started has no precision yet. It comes last, to join its fellow seeds.
    for run in sorted(runs.values(), key=lambda run: not run[0].precision):
        first = run[0]
        by_precision = alike[first.task, first.encoding, fingerprint(first.training)]
        precision = first.precision or next(iter(by_precision), None)
        by_precision.setdefault(precision, []).append(run)
    return [pair for by_precision in alike.values() for pair in by_precision.items()]


def _by_variant(runs: list[list[Row]], precision: str | None) -> list[Series]:
    training = {**runs[0][0].training, "precision": precision}
    solved = {run[0].seed: found for run in runs if (found := verdict(run)) is not None}
    rows: dict[Variant, list[Row]] = defaultdict(list)
    for row in (row for run in runs for row in run):
        rows[row.scored_as].append(row)
    # A seed with no weights is missing from every variant, though only its plain rows are stored.
    untrained = [run[0] for run in runs if not any(row.has_weights for row in run)]
    for variant, own in rows.items():
        seeds, lengths = {row.seed for row in own}, sorted({row.length for row in own})
        own += [
            row.model_copy(update={**variant_columns(variant), "length": length})
            for row in untrained
            if row.seed not in seeds
            for length in lengths
        ]
    return [Series(training, variant, own, solved) for variant, own in rows.items()]


def _link_parents(members: list[Series]) -> None:
    """To the parent's series on the same test, if there is one."""
    by_run: dict[str, list[Series]] = defaultdict(list)
    for series in members:
        for run in {row.run for row in series.rows if not row.extension}:
            by_run[run].append(series)
    for series in members:
        if stored := series.stored_parent:
            found = by_run[stored["run"]]
            same_test = [parent for parent in found if parent.variant == series.variant.test]
            series.parent = next(iter(same_test or found), None)


def _rank(name: str, order: Iterable[str]) -> tuple[int, str]:
    names = list(order)
    return names.index(name) if name in names else len(names), name


def _order(series: Series) -> tuple[Any, ...]:
    values = [
        (key, 0, value) if isinstance(value, int | float) else (key, 1, str(value))
        for key, value in sorted(series.training.items())
    ]
    encoding, variant = _rank(series.encoding, ENCODINGS), series.variant
    # Options sort as numbers, after the plain encoding, and so not by the name that spells them.
    name = series.name != series.encoding, series.users_label or ""
    return (
        bool(series.stored_parent),
        encoding,
        name,
        series.recipe,
        values,
        variant != PLAIN,
        str(variant),
    )


def _label(panels: list[Panel]) -> None:
    """A task plug-in that was edited keeps its name, so its versions get their hashes."""
    for alike in _sharing(panels, attrgetter("task")):
        differing = differing_keys([panel.series[0].training for panel in alike])
        if hidden := [key for key in differing if is_under(key, TASK_KEYS)]:
            for panel in alike:
                panel.task = f"{panel.task}, {panel.series[0].spell(hidden)}"
    for panel in sorted(panels, key=attrgetter("train_length")):  # parents first
        _label_series(panel.series)


def _label_series(members: list[Series]) -> None:
    """After a row's name comes each setting in which it differs from the other rows of its kind.

    Fine-tuned rows are a kind of their own, and a name that is the user's or a pretrained
    model's needs no more while it is the only one.
    """
    trainings, kinds = defaultdict(set), defaultdict(list)
    for series in members:
        trainings[series.name].add(fingerprint(series.training))
    seeds = {series.variant.seed for series in members}
    for series in members:
        series.label_keys, series.table_seed = [], min(seeds) if len(seeds) == 1 else 0
        has_own_name = series.users_label or series.rows[0].pretrained
        if not has_own_name or len(trainings[series.name]) > 1:
            kinds[bool(series.stored_parent)].append(series)
    for kind in kinds.values():
        found = distinguishing_keys([s.settings for s in kind], [*ENCODING_KEYS, *FINE_TUNING_KEYS])
        for series, keys in zip(kind, found, strict=True):
            series.label_keys = keys
    # A user's label can hide the encoding's options, and an edited plug-in keeps its name.
    # A variant must not be what tells two trainings apart, since it reads as the same weights.
    for label in (attrgetter("label"), attrgetter("paper_label")) * 2:
        for alike in _sharing(members, lambda s, label=label: label(replace(s, variant=PLAIN))):
            hidden = differing_keys([series.training for series in alike])
            hidden = hidden or differing_keys([{"encoding": series.encoding} for series in alike])
            for series in alike:
                series.label_keys = list(dict.fromkeys([*series.label_keys, *hidden]))


def _sharing(items: list[Item], text: Callable[..., str]) -> list[list[Item]]:
    """The groups of several items whose texts read alike."""
    by_text = defaultdict(list)
    for item in items:
        by_text[text(item).replace(" ", "")].append(item)
    return [alike for alike in by_text.values() if len(alike) > 1]


def arrange(panels: list[Panel], look: ReportSettings) -> list[Panel]:
    names = {key.lower(): plain(name) for key, name in look.names.items()}
    for panel in panels:
        panel.asked_metrics = look.metrics
        panel.task = names.get(panel.task.lower(), panel.task)
        for series in panel.series:
            series.new_name = names.get(series.name.lower())
    if names:  # two rows or tasks may now share a name
        _label(panels)
    for panel in panels:
        panel.series.sort(key=lambda series: _place(series, look.order))
        for series in panel.series:
            named = _place(series, look.highlight) < len(look.highlight)
            series.stands_out = named if look.highlight else series.rows[0].is_users_own
    return panels


def unmatched(panels: list[Panel], look: ReportSettings) -> list[str]:
    """A line for each name that no row has."""
    members = [series for panel in panels for series in panel.series]
    known = {word for series in members for word in _words(series)}
    renamable = {s.name.lower() for s in members} | {s.rows[0].task_label.lower() for s in members}
    lists = {"order": look.order, "highlight": look.highlight, "names": look.names}
    return [
        f"report.{key}: no row is called '{plain(word)}'; {suggest(word, sorted(among))}"
        for key, words in lists.items()
        for among in [renamable if key == "names" else known]
        for word in words
        if word.lower() not in among
    ]


def _words(series: Series) -> list[str]:
    """What a user may call it, from the most exact."""
    return [w.lower() for w in (series.label, series.shown_name, series.name, series.encoding)]


def _place(series: Series, listed: list[str]) -> int:
    lowered = [word.lower() for word in listed]
    return next((lowered.index(word) for word in _words(series) if word in lowered), len(listed))
