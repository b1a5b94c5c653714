"""Confidence intervals with the seed as the unit of replication."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from statistics import fmean, stdev

from posx.tasks.metrics import EXACT_MATCH, Metric

Z = 1.959963984540054
CANT_TELL = "can't tell"
_MOST_SEEDS = 100
_POWER = 0.8


@dataclass(frozen=True)
class Estimate:
    mean: float
    low: float | None  # one seed shows no spread
    high: float | None

    @property
    def interval(self) -> tuple[float, float] | None:
        return None if self.low is None or self.high is None else (self.low, self.high)


def estimate(scores: Sequence[float], examples: int, metric: Metric = EXACT_MATCH) -> Estimate:
    """Student's 95% interval over seeds, widened to at least `_least_interval`."""
    if len(scores) < 2:
        return Estimate(scores[0], None, None)
    return _widened(scores, _least_interval(scores, len(scores), examples, metric), metric.bounds)


@dataclass(frozen=True)
class Difference:
    """Between the scores of the same seeds."""

    pairs: dict[int, tuple[float, float]]  # by seed: ours, then theirs
    examples: int
    metric: Metric = EXACT_MATCH

    @property
    def gaps(self) -> list[float]:
        return [ours - theirs for ours, theirs in self.pairs.values()]

    @cached_property
    def estimate(self) -> Estimate:
        """The paired t interval, widened to at least Newcombe's."""
        if len(self.pairs) < 2:
            return Estimate(self.gaps[0], None, None)
        span = self.metric.bounds[1] - self.metric.bounds[0]
        return _widened(self.gaps, self._newcombe(len(self.pairs)), (-span, span))

    def _newcombe(self, seeds: float) -> tuple[float, float]:
        """`_least_interval` of a difference, from those of its two sides."""
        sides = zip(*self.pairs.values(), strict=True)
        ours, theirs = (_least_interval(side, seeds, self.examples, self.metric) for side in sides)
        return math.hypot(ours[0], theirs[1]), math.hypot(ours[1], theirs[0])

    @property
    def verdict(self) -> str:
        interval = self.estimate.interval
        if interval is None or interval[0] <= 0 <= interval[1]:
            return CANT_TELL
        return "better" if (interval[0] > 0) == self.metric.higher_is_better else "worse"

    @property
    def seeds_to_tell(self) -> int | None:
        """How many seeds like these would probably show their difference, up to 101.

        The t test must have four chances in five, and the widened interval must exclude 0. None
        if they show it already, or if the test examples alone leave too much doubt.
        """
        mean = self.estimate.mean

        def clears_widening(count: float) -> bool:
            below, above = self._newcombe(count)
            return not -above <= mean <= below

        if self.verdict != CANT_TELL or len(self.pairs) < 2 or not clears_widening(math.inf):
            return None
        spread = stdev(self.gaps)

        def is_enough(count: int) -> bool:
            width = _t_quantile(count - 1) + _t_quantile(count - 1, _POWER)
            return width * spread / math.sqrt(count) <= abs(mean) and clears_widening(count)

        counts = range(len(self.pairs) + 1, _MOST_SEEDS + 1)
        return min(_MOST_SEEDS + 1, counts.start + bisect_left(counts, True, key=is_enough))

    @property
    def advice(self) -> str:
        """What it would take to tell."""
        if self.verdict != CANT_TELL or len(self.pairs) < 2 or not self.estimate.mean:
            return ""
        if count := self.seeds_to_tell:
            return f">{_MOST_SEEDS} seeds" if count > _MOST_SEEDS else f"~{count} seeds"
        return "more examples"


def _widened(
    values: Sequence[float], least: tuple[float, float], bounds: tuple[float, float]
) -> Estimate:
    mean = fmean(values)
    half = t_half_width(values)
    low = max(bounds[0], mean - max(half, least[0]))
    high = min(bounds[1], mean + max(half, least[1]))
    return Estimate(mean, low, high)


def _least_interval(
    scores: Sequence[float], seeds: float, examples: int, metric: Metric
) -> tuple[float, float]:
    """How far below and above its mean the interval of a share must extend.

    Seeds that agree may all have missed another outcome, such as a model that works where theirs
    fail. They also share the test examples, so those count once. A loss has no bound at which to
    place a missed outcome.
    """
    if metric.bounds != (0, 1):
        return 0, 0
    mean = fmean(scores)
    lows, highs = zip(wilson(mean, seeds, _variance(scores)), wilson(mean, examples), strict=True)
    return mean - min(lows), max(highs) - mean


def wilson(mean: float, trials: float, variance: float | None = None) -> tuple[float, float]:
    """Wilson's score interval, extended to trials that lie anywhere from 0 to 1.

    Each end is the mean of a mixture: the trials as they were seen, and a share w of an outcome
    at that bound. With d the distance to the bound, w is the largest share for which the seen
    mean is within Z standard errors: (w d)² = Z² (1 - w) (variance + w d²) / trials.
    Trials of only 0 and 1, which is the default, give Wilson's own interval.
    """
    spread = mean * (1 - mean) if variance is None else variance
    pull = Z**2 / trials

    def shift(distance: float) -> float:
        if distance < 1e-12:
            return 0
        linear = pull * (distance**2 - spread)
        square = (1 + pull) * distance**2
        root = math.sqrt(linear**2 + 4 * square * pull * spread)
        return distance * min(1, (linear + root) / (2 * square))

    return mean - shift(mean), mean + shift(1 - mean)


def reach(
    scores: dict[int, float | None], train_length: int, metric: Metric = EXACT_MATCH
) -> int | None:
    """The longest tested length up to which the score holds, starting from the training length."""
    held = None
    for length in sorted(length for length in scores if length >= train_length):
        if (score := scores[length]) is None or not metric.holds(score):
            break
        held = length
    return held


def t_half_width(values: Sequence[float]) -> float:
    return _t_quantile(len(values) - 1) * math.sqrt(_variance(values) / (len(values) - 1))


def _variance(values: Sequence[float]) -> float:
    """`statistics.pvariance`, whose exact fractions are too slow for a large table."""
    mean = fmean(values)
    return fmean([(value - mean) ** 2 for value in values])


@cache
def _t_quantile(degrees: int, share: float = 0.975) -> float:
    from scipy.special import stdtrit  # a tenth of the import time of scipy.stats

    return float(stdtrit(degrees, share))
