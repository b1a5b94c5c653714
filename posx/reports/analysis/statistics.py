"""Intervals with the seed as the unit of replication."""

import math
import statistics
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
    """Student's 95% interval over seeds, within the metric's bounds.

    Seeds that agree would give it no width, so for a share of examples it is widened to at least
    Wilson's interval. All seeds share the test examples, so those count once.
    """
    mean = math.fsum(scores) / len(scores)
    if len(scores) < 2:
        return Estimate(mean, None, None)
    half, (least, most) = t_half_width(scores), metric.bounds
    low, high = _over_examples(mean, examples, metric)
    return Estimate(mean, max(least, min(low, mean - half)), min(most, max(high, mean + half)))


def paired_difference(
    ours: Sequence[float], theirs: Sequence[float], examples: int, metric: Metric = EXACT_MATCH
) -> Estimate:
    """The paired t interval, widened likewise to at least Newcombe's."""
    differences = [a - b for a, b in zip(ours, theirs, strict=True)]
    mean = math.fsum(differences) / len(differences)
    if len(differences) < 2:
        return Estimate(mean, None, None)
    half, span = t_half_width(differences), metric.bounds[1] - metric.bounds[0]
    a, b = math.fsum(ours) / len(ours), math.fsum(theirs) / len(theirs)
    (a_low, a_high), (b_low, b_high) = (_over_examples(x, examples, metric) for x in (a, b))
    below, above = math.hypot(a - a_low, b_high - b), math.hypot(a_high - a, b - b_low)
    return Estimate(mean, max(-span, mean - max(half, below)), min(span, mean + max(half, above)))


def _over_examples(score: float, examples: int, metric: Metric) -> tuple[float, float]:
    return wilson(score, examples) if metric.bounds == (0, 1) else (score, score)


def wilson(share: float, trials: int) -> tuple[float, float]:
    pull = Z**2 / trials
    centre = (share + pull / 2) / (1 + pull)
    half = Z * math.sqrt(share * (1 - share) / trials + pull / (4 * trials)) / (1 + pull)
    return max(0, min(share, centre - half)), min(1, max(share, centre + half))


def reach(
    scores: dict[int, float | None], train_length: int, metric: Metric = EXACT_MATCH
) -> int | None:
    """The longest tested length up to which the score holds, starting from the training length."""
    held, first = None, scores.get(train_length)
    metric = metric if first is None else metric.beside(first)
    for length in sorted(length for length in scores if length >= train_length):
        if (score := scores[length]) is None or not metric.holds(score):
            break
        held = length
    return held


def seeds_to_tell(differences: Sequence[float]) -> int | None:
    """How many would show a difference of this size and spread four times in five, up to 101."""
    mean = math.fsum(differences) / len(differences)
    if len(differences) < 2 or not mean:
        return None
    spread = statistics.stdev(differences)

    def is_enough(count: int) -> bool:
        width = _t_quantile(count - 1) + _t_quantile(count - 1, _POWER)
        return width * spread / math.sqrt(count) <= abs(mean)

    return next(filter(is_enough, range(len(differences) + 1, MOST_SEEDS + 1)), MOST_SEEDS + 1)


def t_half_width(values: Sequence[float]) -> float:
    count, mean = len(values), math.fsum(values) / len(values)
    variance = math.fsum((value - mean) ** 2 for value in values) / (count - 1)
    return _t_quantile(count - 1) * math.sqrt(variance / count)


@cache
def _t_quantile(degrees: int, share: float = 0.975) -> float:
    from scipy.special import stdtrit  # a tenth of the import time of scipy.stats

    return float(stdtrit(degrees, share))
