"""Differences from a baseline, paired by seed."""

from dataclasses import dataclass

from posx.errors import InputError, suggest
from posx.reports.labels import distinguishing_keys
from posx.reports.series import Panel, Series
from posx.reports.settings import ENCODING_KEYS, fingerprint
from posx.reports.statistics import Estimate, paired_difference
from posx.tasks.metrics import METRICS, Metric


@dataclass(frozen=True)
class Difference:
    estimate: Estimate
    by_seed: dict[int, float]
    metric: Metric

    @property
    def verdict(self) -> str:
        low, high = self.estimate.low, self.estimate.high
        if low is None or high is None or low <= 0 <= high:
            return "can't tell"
        return "better" if (low > 0) == self.metric.higher_is_better else "worse"


def check_baseline(panels: list[Panel], name: str) -> None:
    if not any(_candidates(panel, name) for panel in panels):
        labels = dict.fromkeys(series.label for panel in panels for series in panel.series)
        raise InputError(f"--baseline {name}: no row has this name; {suggest(name, labels)}")


def pairings(panel: Panel, name: str) -> list[tuple[Series, Series | None]]:
    """Each series with the baseline that was trained as it was, or else the only one there is."""
    candidates = _candidates(panel, name)
    trained = {series: fingerprint(series.training, ENCODING_KEYS) for series in panel.series}
    pairs = []
    for series in panel.series:
        if series not in candidates:
            fitting = [c for c in candidates if c.variant.test == series.variant.test]
            fitting = [c for c in fitting if trained[c] == trained[series]] or fitting
            pairs.append((series, fitting[0] if len(fitting) == 1 else None))
    return pairs


def other_settings(series: Series, baseline: Series) -> str | None:
    """`train.lr=0.01 against train.lr=0.02`, if more than the encoding sets the two apart."""
    ours, theirs = distinguishing_keys([series, baseline])
    return f"{series.spell(ours)} against {baseline.spell(theirs)}" if ours else None


def difference(series: Series, baseline: Series, score: str, length: int) -> Difference | None:
    ours, theirs = series.scores(score, length), baseline.scores(score, length)
    seeds = [seed for seed in ours if seed in theirs]
    if not seeds:
        return None
    examples = min(series.examples(length, seeds), baseline.examples(length, seeds))
    metric = METRICS[score]
    found = paired_difference(
        [ours[s] for s in seeds], [theirs[s] for s in seeds], examples, metric
    )
    return Difference(found, {seed: ours[seed] - theirs[seed] for seed in seeds}, metric)


def _candidates(panel: Panel, name: str) -> list[Series]:
    wanted = name.strip().lower()
    unextended = [series for series in panel.series if not series.variant.extend]
    return (
        [series for series in unextended if series.name.lower() == wanted]
        or [series for series in panel.series if series.label.lower() == wanted]
        or [series for series in unextended if series.encoding.lower() == wanted]
    )
