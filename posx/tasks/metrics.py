"""The scores that tables show, and how to read each of them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Metric:
    key: str  # its column in a row
    title: str
    chance_key: str  # the column with the score of a guess
    bounds: tuple[float, float]
    higher_is_better: bool
    learned_at: float

    def holds(self, score: float) -> bool:
        """Whether the score is good enough to count as learned. The margin forgives rounding."""
        gain = score - self.learned_at
        return (gain if self.higher_is_better else -gain) >= -1e-12


EXACT_MATCH = Metric("exact_match", "exact match", "exact_chance", (0, 1), True, 0.9)
TOKEN_ACCURACY = Metric(
    "token_accuracy", "token accuracy (teacher-forced)", "chance", (0, 1), True, 0.9
)
METRICS = {metric.key: metric for metric in (EXACT_MATCH, TOKEN_ACCURACY)}
