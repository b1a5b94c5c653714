"""Which rows are alike. Every table, pairing and choice goes by the groups that are made here.

They follow what a score was measured on, and never a label: a panel is one task, a series is one
way of training and of scoring on it, and each seed of a series is one set of weights.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from posx.config.requests import PLAIN, Variant
from posx.encodings import ENCODINGS
from posx.reports.labels import label_panels, label_series
from posx.reports.merging import deciding_row, merge
from posx.reports.rows import Row, variant_columns
from posx.reports.series import Panel, Series
from posx.reports.settings import TASK_KEYS, fingerprint, is_under, parsed

_TASK_ORDER = ["copy", "recall"]


def group(rows: list[Row]) -> list[Panel]:
    members: dict[tuple[str, str, int], list[Series]] = defaultdict(list)
    for precision, runs in _trained_alike(merge(rows)):
        first = runs[0][0]
        task = {key: value for key, value in first.training.items() if is_under(key, TASK_KEYS)}
        members[first.task, fingerprint(task), first.train_length] += _by_variant(runs, precision)
    panels = [
        Panel(series[0].rows[0].task_label, train_length, sorted(series, key=_order))
        for (_, _, train_length), series in members.items()
    ]
    label_panels(panels)
    for panel in panels:
        label_series(panel.series)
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
    solved = {run[0].seed: verdict for run in runs if (verdict := _is_solved(run)) is not None}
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


def _is_solved(run: list[Row]) -> bool | None:
    """None until the run has a current score at the training length, or has failed."""
    judge = deciding_row(run)
    if judge and judge.state == "outdated":
        return None
    if any(row.solved for row in run):
        return True
    return None if all(row.status == "pending" for row in ([judge] if judge else run)) else False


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
    name = series.name != series.encoding, parsed(series.rows[0].settings).get("label") or ""
    return encoding, name, series.recipe, values, variant != PLAIN, str(variant)
