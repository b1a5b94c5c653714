"""The sentences around the tables."""

from collections import Counter, defaultdict
from itertools import groupby

from posx.config.requests import PLAIN
from posx.reports.series import Panel
from posx.reports.statistics import missable_share
from posx.reports.text import counted
from posx.tasks.metrics import EXACT_MATCH, METRICS, Metric

UNSOLVED = "†"


def legend(panels: list[Panel]) -> list[str]:
    """How to read all of the tables."""
    members = [series for panel in panels for series in panel.series]
    levels = {_learned(metric) for metric in METRICS.values()}
    each = ", or ".join(f"{_learned(metric)} for {metric.title}" for metric in METRICS.values())
    lines = [
        f"* is the training length. A seed is solved if its {EXACT_MATCH.title} there is "
        f"{_learned(EXACT_MATCH)}; {UNSOLVED} flags a row with an unsolved seed. Reach is the "
        "longest length, of those that all of a row's seeds were scored at, up to which the mean "
        f"stays at {levels.pop() if len(levels) == 1 else each}."
    ]
    if any(series.variant != PLAIN for series in members):
        lines.append(
            "What follows + was changed for scoring only, and has no part in being solved."
        )
    counts = {len(series.seeds) for series in members}
    if several := counts - {1}:
        lines.append(
            f"Cells give the mean and a 95% interval over seeds. {min(several)} seeds can miss "
            f"an outcome that {missable_share(min(several)):.0%} of all seeds have."
        )
    if 1 in counts:
        lines.append("One seed shows no spread, so it gets no interval.")
    return lines


def under_table(panel: Panel) -> list[str]:
    own = dict.fromkeys(f"{row.encoding}: {row.note}." for row in panel.rows if row.note)
    return [*_test_sizes(panel), *own]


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
    return f"{metric.learned_at} or {'more' if metric.higher_is_better else 'less'}"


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
