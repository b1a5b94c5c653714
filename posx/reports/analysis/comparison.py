"""Differences from a baseline, paired by seed."""

from dataclasses import dataclass
from functools import cached_property

from posx.errors import InputError, suggest
from posx.reports.analysis.series import Panel, Series
from posx.reports.analysis.statistics import MOST_SEEDS, Estimate, paired_difference, seeds_to_tell
from posx.reports.data.settings import ENCODING_KEYS, distinguishing_keys, fingerprint
from posx.tasks.metrics import METRICS, Metric

CANT_TELL = "can't tell"


@dataclass(frozen=True)
class Difference:
    """Between the scores of the same seeds."""

    ours: list[float]
    theirs: list[float]
    seeds: list[int]
    examples: int
    metric: Metric

    @cached_property
    def estimate(self) -> Estimate:
        return paired_difference(self.ours, self.theirs, self.examples, self.metric)

    @property
    def verdict(self) -> str:
        low, high = self.estimate.low, self.estimate.high
        if low is None or high is None or low <= 0 <= high:
            return CANT_TELL
        return "better" if (low > 0) == self.metric.higher_is_better else "worse"

    @property
    def seeds_to_tell(self) -> int | None:
        if self.verdict != CANT_TELL:
            return None
        return seeds_to_tell(self.ours, self.theirs, self.examples, self.metric)

    @property
    def advice(self) -> str:
        """What it would take to tell."""
        if self.verdict != CANT_TELL or len(self.seeds) < 2 or not self.estimate.mean:
            return ""
        if count := self.seeds_to_tell:
            return f">{MOST_SEEDS} seeds" if count > MOST_SEEDS else f"~{count} seeds"
        return "more examples"


def leaders(panel: Panel, score: str, length: int) -> list[Series]:
    """The best few rows, if each is better than every other row. At most half of the table."""
    metric, test = METRICS[score], panel.tests[0]
    means = {s: e.mean for s in panel.series if (e := s.estimate(score, length))}
    rivals = [series for series in means if series.variant.test == test]
    rivals.sort(key=lambda series: metric.gain(0, means[series]))
    for count in range(1, len(rivals) // 2 + 1):
        # The closest pair comes first, since it is the likeliest to end the search.
        pairs = ((a, b) for a in reversed(rivals[:count]) for b in rivals[count:])
        gaps = (difference(a, b, score, length) for a, b in pairs)
        if all(gap and gap.verdict == "better" for gap in gaps):
            return rivals[:count]
    return []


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
    if series.rows[0].pretrained != baseline.rows[0].pretrained:
        return "only one of them is a pretrained model"
    ours, theirs = distinguishing_keys([series.settings, baseline.settings], ENCODING_KEYS)
    keys = list(dict.fromkeys([*ours, *theirs]))
    return f"{series.spell(keys)} against {baseline.spell(keys)}" if keys else None


def difference(series: Series, baseline: Series, score: str, length: int) -> Difference | None:
    ours, theirs = series.scores(score, length), baseline.scores(score, length)
    if not (seeds := [seed for seed in ours if seed in theirs]):
        return None
    examples = min(series.examples(length, seeds), baseline.examples(length, seeds))
    return Difference(
        [ours[s] for s in seeds], [theirs[s] for s in seeds], seeds, examples, METRICS[score]
    )


def _candidates(panel: Panel, name: str) -> list[Series]:
    wanted = name.strip().lower()
    unextended = [series for series in panel.series if not series.variant.extend]
    return (
        [s for s in unextended if wanted in (s.name.lower(), s.shown_name.lower())]
        or [series for series in panel.series if series.label.lower() == wanted]
        or [series for series in unextended if series.encoding.lower() == wanted]
    )
