"""Differences from a baseline, paired by seed."""

from dataclasses import dataclass

from posx.errors import InputError, suggest
from posx.reports.series import ENCODING_KEYS, Panel, Series, recipe_key
from posx.reports.statistics import Estimate, paired_difference


@dataclass(frozen=True)
class Difference:
    estimate: Estimate
    by_seed: dict[int, float]

    @property
    def verdict(self) -> str:
        low, high = self.estimate.low, self.estimate.high
        if low is None or high is None or low <= 0 <= high:
            return "can't tell"
        return "better" if low > 0 else "worse"


def check_baseline(panels: list[Panel], name: str) -> None:
    if not any(_candidates(panel, name) for panel in panels):
        labels = dict.fromkeys(series.label for panel in panels for series in panel.series)
        raise InputError(f"--baseline {name}: no row has this name; {suggest(name, labels)}")


def pairings(panel: Panel, name: str) -> list[tuple[Series, Series | None]]:
    """Each series with the baseline that shares its recipe, or else the only baseline there is."""
    candidates = _candidates(panel, name)
    pairs = []
    for series in panel.series:
        if any(series is candidate for candidate in candidates):
            continue
        # Scored on the same examples: an extension changes the model, other variants the test.
        fitting = [c for c in candidates if _test_of(c) == _test_of(series)]
        recipe = recipe_key(series.recipe, ENCODING_KEYS)
        fitting = [c for c in fitting if recipe_key(c.recipe, ENCODING_KEYS) == recipe] or fitting
        pairs.append((series, fitting[0] if len(fitting) == 1 else None))
    return pairs


def difference(series: Series, baseline: Series, score: str, length: int) -> Difference | None:
    ours, theirs = series.scores(score, length), baseline.scores(score, length)
    seeds = [seed for seed in ours if seed in theirs]
    if not seeds:
        return None
    examples = min(series.examples(length), baseline.examples(length))
    found = paired_difference([ours[s] for s in seeds], [theirs[s] for s in seeds], examples)
    return Difference(found, {seed: ours[seed] - theirs[seed] for seed in seeds})


def _test_of(series: Series) -> list[str]:
    return [change for change in series.variant.split(", ") if "=" in change]


def _candidates(panel: Panel, name: str) -> list[Series]:
    wanted = name.strip().lower()
    unextended = [s for s in panel.series if s.variant == "plain" or "=" in s.variant.split(",")[0]]
    return (
        [series for series in unextended if series.rows[0].label.lower() == wanted]
        or [series for series in panel.series if series.label.lower() == wanted]
        or [series for series in unextended if series.encoding.lower() == wanted]
    )
