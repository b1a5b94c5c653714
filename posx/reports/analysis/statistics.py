"""Confidence intervals with the seed as the unit of replication."""

import math
import statistics
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from posx.tasks.metrics import EXACT_MATCH, Metric

Z = 1.959963984540054
MOST_SEEDS = 100
_POWER = 0.8


@dataclass(frozen=True)
class Estimate:
    mean: float
    low: float | None  # one seed shows no spread
    high: float | None


def estimate(scores: Sequence[float], examples: int, metric: Metric = EXACT_MATCH) -> Estimate:
    """Student's 95% interval over seeds, widened to at least `_least_interval`."""
    mean = statistics.fmean(scores)
    if len(scores) < 2:
        return Estimate(mean, None, None)
    half, (least, most) = t_half_width(scores), metric.bounds
    below, above = _least_interval(scores, len(scores), examples, metric)
    return Estimate(mean, max(least, mean - max(half, below)), min(most, mean + max(half, above)))


def paired_difference(
    ours: Sequence[float], theirs: Sequence[float], examples: int, metric: Metric = EXACT_MATCH
) -> Estimate:
    """The paired t interval, widened likewise."""
    differences = [a - b for a, b in zip(ours, theirs, strict=True)]
    mean = statistics.fmean(differences)
    if len(differences) < 2:
        return Estimate(mean, None, None)
    half, span = t_half_width(differences), metric.bounds[1] - metric.bounds[0]
    below, above = _newcombe(ours, theirs, len(ours), examples, metric)
    return Estimate(mean, max(-span, mean - max(half, below)), min(span, mean + max(half, above)))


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
    mean = statistics.fmean(scores)
    lows, highs = zip(wilson(mean, seeds, _variance(scores)), wilson(mean, examples), strict=True)
    return mean - min(lows), max(highs) - mean


def _newcombe(
    ours: Sequence[float], theirs: Sequence[float], seeds: float, examples: int, metric: Metric
) -> tuple[float, float]:
    """`_least_interval` of a difference, from those of its two sides."""
    a, b = (_least_interval(side, seeds, examples, metric) for side in (ours, theirs))
    return math.hypot(a[0], b[1]), math.hypot(a[1], b[0])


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
        linear, square = pull * (distance**2 - spread), (1 + pull) * distance**2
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


def seeds_to_tell(
    ours: Sequence[float], theirs: Sequence[float], examples: int, metric: Metric = EXACT_MATCH
) -> int | None:
    """How many seeds like these would probably show their difference, up to 101.

    The t test must have four chances in five, and the widened interval must exclude 0. None if
    the test examples alone leave too much doubt, so that no number would do.
    """
    differences = [a - b for a, b in zip(ours, theirs, strict=True)]
    mean = statistics.fmean(differences)

    def clears_widening(count: float) -> bool:
        below, above = _newcombe(ours, theirs, count, examples, metric)
        return not -above <= mean <= below

    if len(differences) < 2 or not clears_widening(math.inf):
        return None
    spread = statistics.stdev(differences)

    def is_enough(count: int) -> bool:
        width = _t_quantile(count - 1) + _t_quantile(count - 1, _POWER)
        return width * spread / math.sqrt(count) <= abs(mean) and clears_widening(count)

    counts = range(len(differences) + 1, MOST_SEEDS + 1)
    return min(MOST_SEEDS + 1, counts.start + bisect_left(counts, True, key=is_enough))


def t_half_width(values: Sequence[float]) -> float:
    return _t_quantile(len(values) - 1) * math.sqrt(_variance(values) / (len(values) - 1))


def _variance(values: Sequence[float]) -> float:
    """`statistics.pvariance`, whose exact fractions are too slow for a large table."""
    mean = statistics.fmean(values)
    return statistics.fmean([(value - mean) ** 2 for value in values])


@cache
def _t_quantile(degrees: int, share: float = 0.975) -> float:
    from scipy.special import stdtrit  # a tenth of the import time of scipy.stats

    return float(stdtrit(degrees, share))
