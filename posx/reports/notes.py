"""The sentences around the tables, and the set-up that ends a report."""

import math
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import groupby

from posx.config.identity import PLAIN, spell
from posx.errors import counted
from posx.reports.analysis.best import Choice, unequal_search
from posx.reports.analysis.series import Panel, Series
from posx.reports.data.settings import (
    FINE_TUNING_KEYS,
    Settings,
    differing_keys,
    distinguishing_keys,
    is_under,
    recipe_defaults,
    spell_setting,
)
from posx.reports.text import plain
from posx.tasks.metrics import EXACT_MATCH, METRICS, Metric

UNSOLVED = "†"
INTERVAL = "95% confidence interval"
_MOST_NAMED = 5
_PARTS = ("encoding", "task", "code")  # these have lines of their own, or are in the labels


def marks(panels: list[Panel]) -> list[str]:
    """The least that a reader of these tables needs."""
    members = [series for panel in panels for series in panel.series]
    lines = ["* is the training length."]
    if any(series.unsolved_seeds for series in members):
        lines.append(f"{UNSOLVED} flags a row with a seed that did not learn the task.")
    if any(len(series.seeds) > 1 for series in members):
        lines.append(f"Entries give the mean over seeds and its {INTERVAL}.")
    if any(row.context_gain is not None for panel in panels for row in panel.rows):
        lines.append(
            'Every length is scored on the same targets. A longer context is "used" if it clearly '
            'beats one cut to the training length, "lost" if it is worse by over 0.1 bits, and '
            'otherwise "survived".'
        )
    return lines


def legend(panels: list[Panel]) -> list[str]:
    """How to read all of the tables."""
    members = [series for panel in panels for series in panel.series]
    shown = [METRICS[key] for key in dict.fromkeys(k for panel in panels for k in panel.metrics)]
    trained = [series for series in members if not series.rows[0].pretrained]
    lines, counts = marks(panels), {len(series.seeds) for series in trained}
    if counts - {1} and any(metric.bounds == (0, 1) for metric in shown):
        lines.append(
            "For exact match and accuracy, the interval allows for an outcome that the seeds "
            "missed, and for the number of test examples."
        )
    if counts - {1} and any(metric.bounds != (0, 1) for metric in shown):
        lines.append("For a loss, it is Student's, from the spread of the seeds alone.")
    if 1 in counts:
        lines.append("One seed shows no spread, so it gets no interval.")
    if deciding := dict.fromkeys(series.rows[0].metric for series in trained):
        rule = ", or its ".join(f"{metric.title} is {_learned(metric)}" for metric in deciding)
        lines.append(f"A seed is solved if, at the training length, its {rule}.")
    levels = {_kept(metric): metric for metric in shown or [EXACT_MATCH]}
    each = ", or ".join(f"{_kept(metric)} for {metric.title}" for metric in shown)
    lines.append(
        "Reach is the longest length, of those that all of a row's seeds were scored at, up to "
        f"which the mean stays {next(iter(levels)) if len(levels) == 1 else each}; "
        "≥ means that it was the longest."
    )
    if len(trained) < len(members) and any(metric.learned_at for metric in shown):
        lines.append("A pretrained model must keep that share of its score at the training length.")
    if any(series.variant != PLAIN for series in members):
        lines.append(
            "What follows + was changed for scoring only, and has no part in being solved."
        )
    return lines


def caveats(panel: Panel) -> list[str]:
    """What goes under every table of these rows, since any of them may be read alone."""
    data = dict.fromkeys(f"Data: {row.data.rstrip('.')}." for row in panel.rows if row.data)
    tuned = dict.fromkeys(_fine_tuning(series) for series in panel.series if series.stored_parent)
    if any(series.rows[0].pretrained for series in panel.series):
        data["A pretrained model never trained on the task, and lengths count its tokens."] = None
    return [*data, *encoding_notes(panel.series), *tuned, *panel.remarks]


def encoding_notes(members: list[Series]) -> list[str]:
    names: dict[str, dict[str, None]] = defaultdict(dict)
    for series in members:
        for note in filter(None, dict.fromkeys(row.note for row in series.rows)):
            names[note][series.shown_name] = None
    return [f"{' and '.join(own)}: {note.rstrip('.')}." for note, own in names.items()]


def _fine_tuning(series: Series) -> str:
    parent, own = series.stored_parent or {}, series.training
    return plain(
        f"Fine-tuning from {series.parent_name()} is {own['train.steps']:,} steps at length "
        f"{own['train.length']}, after {parent['steps']:,} at length {parent['length']}; "
        f"seed {series.rows[0].seed} starts from the run {parent['run']}."
    )


def under_table(panel: Panel) -> list[str]:
    """What goes under a table of scores."""
    seed = panel.series[0].table_seed
    return [*_test_sizes(panel), *[f"All are from eval.seed={seed}."] * bool(seed), *caveats(panel)]


def search(choices: list[Choice]) -> list[str]:
    """How `--best` chose the rows of one table."""
    if not choices:
        return []
    seeds = ", ".join(map(str, sorted({seed for choice in choices for seed in choice.seeds})))
    how = f"{choices[0].key} was chosen by validation loss" + f" on seeds {seeds}" * bool(seeds)
    return ["; ".join(filter(None, [how, unequal_search(choices)])) + "."]


def troubles(panels: list[Panel]) -> list[str]:
    """Why scores are missing from the tables."""
    rows = sorted((row for panel in panels for row in panel.rows), key=lambda row: row.run)
    lines = [f"{row.run}: {row.status}: {row.reason}" for row in rows if row.status != "ok"]
    return [*dict.fromkeys(lines), *outdated(panels)]


def outdated(panels: list[Panel]) -> list[str]:
    """A line for each mended fault that stored scores still have."""
    found: dict[tuple[str, bool], Counter[str]] = defaultdict(Counter)
    for panel in panels:
        for series in panel.series:
            for fix in (fix for row in series.rows for fix in row.corrections):
                place = panel.task if fix.chance_only else f"{series.label} on {panel.task}"
                found[fix.fault, fix.chance_only][place] += 1
    lines = []
    for (fault, chance_only), places in found.items():
        count = counted(
            places.total(), "outdated chance level" if chance_only else "outdated score"
        )
        lines.append(
            f"{'; '.join(places)}: {count} left out, because {fault}. "
            "Score again with `posx eval` or `posx sweep`."
        )
    return lines


def _learned(metric: Metric) -> str:
    if metric.learned_at is not None:
        return f"{metric.learned_at} or more"
    return "below the baseline's" + " and a uniform guess's" * math.isfinite(metric.uniform)


def _kept(metric: Metric) -> str:
    if metric.learned_at is None:
        return f"within {metric.margin} of its value at the training length"
    return f"at {_learned(metric)}"


def overview(panel: Panel) -> str:
    """One table in a sentence or two."""
    score, members = panel.metrics[0], panel.series
    text = f"{panel.title}:"
    if trained := [series for series in members if not series.rows[0].pretrained]:
        learned = sum(bool(series.solved_seeds) and not series.unsolved_seeds for series in trained)
        text += f" {learned} of {counted(len(trained), 'row')} solved on every seed."
    reaches = {series: series.reach(score) or 0 for series in members}
    if (furthest := max(reaches.values())) <= panel.train_length:
        return f"{text} None reaches past the training length."
    leading = [series for series, reach in reaches.items() if reach == furthest]
    labels, shown = [s.label for s in leading], min(s.reach_text(score) for s in leading)
    others = f" and {len(labels) - _MOST_NAMED} more" if len(labels) > _MOST_NAMED else ""
    return f"{text} The furthest reach is {shown}: {'; '.join(labels[:_MOST_NAMED])}{others}."


def _test_sizes(panel: Panel) -> list[str]:
    """Of the scores that the table shows. Neighbouring lengths that agree are named together."""
    sizes: dict[int, list[int]] = defaultdict(list)
    for series in panel.series:
        for length, by_seed in series.counted.items():
            sizes[length] += [row.examples for row in by_seed.values()]
    spans = {
        length: " to ".join(map(str, sorted({min(counts), max(counts)})))
        for length, counts in sorted(sizes.items())
    }
    parts = [(span, list(lengths)) for span, lengths in groupby(spans, key=spans.__getitem__)]
    if len(parts) < 2:
        return [f"{span} examples at each length." for span, _ in parts]
    listed = "; ".join(f"{span} at {', '.join(map(str, lengths))}" for span, lengths in parts)
    return [f"Examples at each length: {listed}."]


def set_up(panels: list[Panel]) -> dict[str, str]:
    members = [series for panel in panels for series in panel.series]
    rows = [row for panel in panels for row in panel.rows]
    if not members:
        return {}
    differing = differing_keys([series.training for series in members])
    varying = [key for key in differing if not is_under(key, _PARTS[:2])]
    lines: dict[str, list[str]] = defaultdict(list)
    lines["recipe"] = [str(number) for number in sorted({series.recipe for series in members})]
    for key, value in _known(members).items():
        if key not in varying and not is_under(key, [*_PARTS, "train.init_from"]):
            section, _, name = key.partition(".")
            lines[section].append(f"{name}={spell(value)}" if name else spell(value))
    for panel in panels:
        lines |= _departures(panel, varying, len(lines["recipe"]) > 1)
    lines |= _options(panels)
    lines["seeds"] = [str(seed) for seed in sorted({row.seed for row in rows})]
    lines["trained with"] = ["; ".join(sorted({row.provenance for row in rows if row.provenance}))]
    return {plain(name): plain(", ".join(parts)) for name, parts in lines.items() if any(parts)}


def _known(members: list[Series]) -> Settings:
    return {k: v for series in members for k, v in series.training.items() if v is not None}


def _departures(panel: Panel, varying: list[str], several_recipes: bool) -> dict[str, list[str]]:
    """What the labels of this table leave unsaid, of the settings that not all tables share."""
    within, known = differing_keys([s.training for s in panel.series]), _known(panel.series)
    trained = [series for series in panel.series if not series.rows[0].pretrained]
    said = {*within, *FINE_TUNING_KEYS, "train.length"}
    keys = [key for key in varying if key not in said and (trained or key in known)]
    lines = {panel.title: [spell_setting(known, key) for key in keys]}
    found = distinguishing_keys([s.settings for s in trained], [*_PARTS, *FINE_TUNING_KEYS])
    for series, own in zip(trained, found, strict=True):
        unsaid = [key for key in own if key not in series.label_keys]
        lines[f"{replace(series, variant=PLAIN).label} on {panel.title}"] = [series.spell(unsaid)]
    recipes = sorted({series.recipe for series in panel.series})
    if len(recipes) > 1:
        for number in recipes:
            defaults = recipe_defaults(number)
            given = [spell_setting(defaults, key) for key in varying if key in defaults]
            lines[f"defaults of recipe {number}"] = given
    elif several_recipes:
        lines[panel.title].insert(0, f"recipe={recipes[0]}")
    return lines


def _options(panels: list[Panel]) -> dict[str, list[str]]:
    """Each task's and encoding's. One name can stand for several, as derived defaults vary."""
    found: dict[str, dict[tuple[str, ...], list[str]]] = defaultdict(lambda: defaultdict(list))
    for panel in panels:
        for series in panel.series:
            for kind, name in (("task", panel.task), ("encoding", series.name)):
                options = tuple(
                    f"{key.removeprefix(f'{kind}.')}={spell(value)}"
                    for key, value in series.training.items()
                    if key.startswith(f"{kind}.") and key != f"{kind}.name"
                )
                place = replace(series, variant=PLAIN).label
                found[f"{kind} {name}"][options].append(f"{kind} {place} on {panel.title}")
    return {
        place: list(options)
        for name, versions in found.items()
        for options, places in versions.items()
        for place in (places if len(versions) > 1 else [name])
    }
