"""The sentences around the tables."""

from collections import Counter, defaultdict
from itertools import groupby

from posx.config.requests import PLAIN
from posx.reports.series import Panel
from posx.reports.text import counted
from posx.tasks.metrics import EXACT_MATCH, METRICS, Metric

UNSOLVED = "†"
_MOST_NAMED = 5
_ENOUGH_SEEDS = 10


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
