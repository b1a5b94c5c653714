"""The sentences around the tables, and the set-up that ends a report."""

from collections import Counter, defaultdict
from itertools import groupby

from posx.config.identity import PLAIN, spell
from posx.reports.analysis.series import Panel, Series
from posx.reports.data.settings import (
    Settings,
    differing_keys,
    is_under,
    recipe_defaults,
    spell_setting,
)
from posx.reports.text import counted, plain
from posx.tasks.metrics import EXACT_MATCH, METRICS, Metric

UNSOLVED = "†"
_MOST_NAMED = 5
_ENOUGH_SEEDS = 10
_PARTS = ("encoding", "task", "code")  # these have lines of their own, or are in the labels


def legend(panels: list[Panel]) -> list[str]:
    """How to read all of the tables."""
    members = [series for panel in panels for series in panel.series]
    shown = [METRICS[key] for key in dict.fromkeys(k for panel in panels for k in panel.metrics)]
    deciding = dict.fromkeys(panel.rows[0].metric for panel in panels) or [EXACT_MATCH]
    solved = ", or its ".join(f"{metric.title} there is {_learned(metric)}" for metric in deciding)
    levels = {_kept(metric): metric for metric in shown or [EXACT_MATCH]}
    each = ", or ".join(f"{_kept(metric)} for {metric.title}" for metric in shown)
    lines = [
        f"* is the training length. A seed is solved if its {solved}; {UNSOLVED} flags a row with "
        "an unsolved seed. Reach is the longest length, of those that all of a row's seeds were "
        f"scored at, up to which the mean stays {next(iter(levels)) if len(levels) == 1 else each}."
    ]
    if any(row.context_gain is not None for panel in panels for row in panel.rows):
        lines.append(
            'Every length is scored on the same targets. A longer context is "used" if it clearly '
            'beats one cut to the training length, "lost" if it is worse by over 0.1 bits, and '
            'otherwise "survived".'
        )
    if any(series.variant != PLAIN for series in members):
        lines.append(
            "What follows + was changed for scoring only, and has no part in being solved."
        )
    counts = {len(series.seeds) for series in members}
    if several := counts - {1}:
        lines.append("Entries give the mean and a 95% interval over seeds.")
        if min(several) < _ENOUGH_SEEDS:
            lines.append(f"{min(several)} seeds can easily miss a common outcome.")
    if 1 in counts:
        lines.append("One seed shows no spread, so it gets no interval.")
    return lines


def under_table(panel: Panel) -> list[str]:
    own = dict.fromkeys(f"{row.encoding}: {row.note}." for row in panel.rows if row.note)
    data = dict.fromkeys(f"Data: {row.data}." for row in panel.rows if row.data)
    return [*data, *_test_sizes(panel), *own]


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
    return "below the baseline's" if metric.learned_at is None else f"{metric.learned_at} or more"


def _kept(metric: Metric) -> str:
    if metric.learned_at is None:
        return f"within {metric.margin} of its value at the training length"
    return f"at {_learned(metric)}"


def overview(panel: Panel) -> str:
    """One table in a sentence or two."""
    score, members = panel.metrics[0], panel.series
    learned = sum(bool(series.solved_seeds) and not series.unsolved_seeds for series in members)
    text = f"{panel.title}: {learned} of {counted(len(members), 'row')} solved on every seed."
    reaches = {series.label: series.reach(score) or 0 for series in members}
    if (furthest := max(reaches.values())) <= panel.train_length:
        return f"{text} None reaches past the training length."
    labels = [label for label, reach in reaches.items() if reach == furthest]
    others = f" and {len(labels) - _MOST_NAMED} more" if len(labels) > _MOST_NAMED else ""
    return f"{text} The furthest reach is {furthest}: {'; '.join(labels[:_MOST_NAMED])}{others}."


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
    varying = [key for key in _varying(members) if not is_under(key, _PARTS[:2])]
    lines: dict[str, list[str]] = defaultdict(list)
    lines["recipe"] = [str(number) for number in sorted({series.recipe for series in members})]
    for key, value in _known(members).items():
        if key not in varying and not is_under(key, _PARTS):
            section, _, name = key.partition(".")
            lines[section].append(f"{name}={spell(value)}" if name else spell(value))
    for panel in panels:
        lines |= _departures(panel, varying, len(lines["recipe"]) > 1)
    lines |= _options(panels)
    lines["seeds"] = [str(seed) for seed in sorted({row.seed for row in rows})]
    lines["trained with"] = ["; ".join(sorted({row.provenance for row in rows if row.provenance}))]
    return {plain(name): plain(", ".join(parts)) for name, parts in lines.items() if any(parts)}


def _varying(members: list[Series]) -> list[str]:
    """A run that never started has no precision, which is not another precision."""
    precisions = {series.training["precision"] for series in members} - {None}
    keys = differing_keys([series.training for series in members])
    return [key for key in keys if key != "precision" or len(precisions) > 1]


def _known(members: list[Series]) -> Settings:
    return {k: v for series in members for k, v in series.training.items() if v is not None}


def _departures(panel: Panel, varying: list[str], several_recipes: bool) -> dict[str, list[str]]:
    """What the labels of this table leave unsaid, of the settings that not all tables share."""
    in_labels, known = _varying(panel.series), _known(panel.series)
    keys = [key for key in varying if key not in in_labels and key != "train.length"]
    lines = {panel.title: [spell_setting(known, key) for key in keys]}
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
                place = ", ".join(filter(None, [series.name, series.spell(series.label_keys)]))
                found[f"{kind} {name}"][options].append(f"{kind} {place} on {panel.title}")
    return {
        place: list(options)
        for name, versions in found.items()
        for options, places in versions.items()
        for place in (places if len(versions) > 1 else [name])
    }
