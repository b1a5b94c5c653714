"""Intervals with the seed as the unit of replication."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from posx.tasks.metrics import EXACT_MATCH

_Z = 1.959963984540054


@dataclass(frozen=True)
class Estimate:
    mean: float
    low: float | None  # one seed shows no spread
    high: float | None


def estimate(scores: Sequence[float], examples: int) -> Estimate:
    """Student's 95% interval over seeds, within 0..1.

    Seeds that agree would give it no width, so it is widened to at least Wilson's interval for the
    test examples. All seeds share those, so they count once.
    """
    mean = math.fsum(scores) / len(scores)
    if len(scores) < 2:
        return Estimate(mean, None, None)
    half = _t_half_width(scores)
    low, high = wilson(mean, examples)
    return Estimate(mean, max(0, min(low, mean - half)), min(1, max(high, mean + half)))


def paired_difference(ours: Sequence[float], theirs: Sequence[float], examples: int) -> Estimate:
    """The paired t interval within -1..1, widened likewise to at least Newcombe's."""
    differences = [a - b for a, b in zip(ours, theirs, strict=True)]
    mean = math.fsum(differences) / len(differences)
    if len(differences) < 2:
        return Estimate(mean, None, None)
    half = _t_half_width(differences)
    a, b = math.fsum(ours) / len(ours), math.fsum(theirs) / len(theirs)
    (a_low, a_high), (b_low, b_high) = wilson(a, examples), wilson(b, examples)
    below, above = math.hypot(a - a_low, b_high - b), math.hypot(a_high - a, b - b_low)
    return Estimate(mean, max(-1, mean - max(half, below)), min(1, mean + max(half, above)))


def wilson(share: float, trials: int) -> tuple[float, float]:
    pull = _Z**2 / trials
    centre = (share + pull / 2) / (1 + pull)
    half = _Z * math.sqrt(share * (1 - share) / trials + pull / (4 * trials)) / (1 + pull)
    return max(0, min(share, centre - half)), min(1, max(share, centre + half))


def reach(scores: dict[int, float | None], train_length: int) -> int | None:
    """The longest tested length up to which the score holds, starting from the training length."""
    held = None
    for length in sorted(length for length in scores if length >= train_length):
        if (scores[length] or 0) < EXACT_MATCH.learned_at - 1e-12:
            break
        held = length
    return held


def missable_share(seeds: int) -> float:
    """An outcome this common is absent from this many seeds one time in twenty."""
    return 1 - 0.05 ** (1 / seeds)


def _t_half_width(values: Sequence[float]) -> float:
    count, mean = len(values), math.fsum(values) / len(values)
    variance = math.fsum((value - mean) ** 2 for value in values) / (count - 1)
    return _t_quantile(count - 1) * math.sqrt(variance / count)


@cache
def _t_quantile(degrees: int) -> float:
    from scipy.special import stdtrit  # a tenth of the import time of scipy.stats

    return float(stdtrit(degrees, 0.975))
