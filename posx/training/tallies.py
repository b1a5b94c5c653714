"""Adding up a model's scores over batches: teacher-forced, and in float32."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from posx.tasks.base import UNSCORED
from posx.training.batches import Batch

# Takes tokens [B, T], with the keywords `positions` and `last`, and gives logits [B, last, vocab].
Forward = Callable[..., Tensor]
_HOPELESS = 1e-3


@dataclass(frozen=True)
class Tally:
    """Sums over examples, so that tallies add up."""

    examples: int = 0
    exact: int = 0
    tokens: int = 0
    right: int = 0
    total_loss: float = 0.0
    exact_guesses: float = 0.0
    baseline_loss: float = 0.0
    # Only with fixed targets.
    example_losses: tuple[float, ...] = ()
    by_position: Any = 0  # [2, Q]: the total loss at each position, and the targets there

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(**{key: value + getattr(other, key) for key, value in vars(self).items()})

    @property
    def finite(self) -> bool:
        return math.isfinite(self.total_loss)

    @property
    def token_accuracy(self) -> float:
        return self.right / self.tokens

    @property
    def exact_match(self) -> float:
        return self.exact / self.examples

    @property
    def loss(self) -> float:
        return self.total_loss / self.tokens

    @property
    def collapsed(self) -> bool:
        """No example was right, and at this token accuracy hardly any would be."""
        hopeful_accuracy = (self.right + 1) / (self.tokens + 2)
        return not self.exact and hopeful_accuracy ** (self.tokens / self.examples) < _HOPELESS

    @property
    def scores(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("token_accuracy", "exact_match", "loss")}


@torch.inference_mode()
def tally(
    forward: Forward, batches: Iterable[Batch], chance: float = 0, only_last: int | None = None
) -> Tally:
    """`chance` is the token accuracy of a guess. With `only_last`, no earlier target counts."""
    total = Tally()
    for batch in batches:
        targets = batch.targets
        with torch.autocast(targets.device.type, enabled=False):
            logits = forward(batch.tokens, positions=batch.positions, last=targets.shape[1])
        if only_last:
            total += _losses_in_detail(logits, targets, only_last)
            logits, targets = logits[:, -only_last:], targets[:, -only_last:]
        loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
        # A logit of -inf would leave the loss finite.
        loss = torch.where(logits.sum().isfinite(), loss, torch.nan)
        counts = (targets != UNSCORED).sum(1).tolist()
        hits = (logits.argmax(-1) == targets).sum(1).tolist()
        exact = sum(hit == count for hit, count in zip(hits, counts, strict=True))
        guesses = sum(chance**count for count in counts)
        total += Tally(len(counts), exact, sum(counts), sum(hits), loss.item(), guesses)
    return total


def _losses_in_detail(logits: Tensor, targets: Tensor, last: int) -> Tally:
    losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
    losses, scored = losses.view_as(targets).cpu(), (targets != UNSCORED).cpu()
    of_examples = losses[:, -last:].sum(1) / scored[:, -last:].sum(1)
    by_position = np.stack([losses.sum(0).numpy(), scored.sum(0).numpy()])
    return Tally(example_losses=tuple(of_examples.tolist()), by_position=by_position)
