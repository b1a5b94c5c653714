"""The scores that tables show, and how to read each of them."""

import math
from dataclasses import dataclass, replace

NATS_PER_BIT = math.log(2)
_ABOVE_CHANCE = 0.1


@dataclass(frozen=True)
class Metric:
    key: str  # its column in a row
    title: str
    chance_key: str  # the column with the score of a guess
    bounds: tuple[float, float]
    higher_is_better: bool
    learned_at: float | None  # None for a loss, which is good only beside another
    margin: float = 0  # how far a loss may rise past its value at the training length
    unit: float = 1  # of a loss, in nats
    uniform: float = math.inf  # the loss of a uniform guess, where every task has the same

    def holds(self, score: float) -> bool:
        """Whether the score is good enough to count as learned. Rounding is forgiven."""
        return self.learned_at is not None and self.gain(score, self.learned_at) >= -1e-12

    def gain(self, score: float, over: float) -> float:
        return score - over if self.higher_is_better else over - score

    def beside(self, at_training_length: float, chance: float | None = None) -> "Metric":
        """With the level that a longer test must keep to.

        `chance` is for a pretrained model, which never learned the task. If it is well above that
        at the training length, it must keep a share of its own score.
        """
        if self.learned_at is None:
            return replace(self, learned_at=at_training_length + self.margin)
        if chance is not None and at_training_length >= chance + _ABOVE_CHANCE:
            return replace(self, learned_at=self.learned_at * at_training_length)
        return self


EXACT_MATCH = Metric("exact_match", "exact match", "exact_chance", (0, 1), True, 0.9)
TOKEN_ACCURACY = Metric(
    "token_accuracy", "token accuracy (teacher-forced)", "chance", (0, 1), True, 0.9
)
BITS_PER_BYTE = Metric(
    "bits_per_byte",
    "bits per byte",
    "baseline_bits",
    bounds=(0, math.inf),
    higher_is_better=False,
    learned_at=None,
    margin=0.1,
    unit=NATS_PER_BIT,
    uniform=8,
)
LOSS = Metric("loss", "loss in nats", "baseline_loss", (0, math.inf), False, None, 0.07)
METRICS = {metric.key: metric for metric in (EXACT_MATCH, TOKEN_ACCURACY, BITS_PER_BYTE, LOSS)}
USUAL_METRICS = [EXACT_MATCH.key, TOKEN_ACCURACY.key]
