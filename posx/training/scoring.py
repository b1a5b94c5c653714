"""Teacher-forced scores on held-out examples, in float32."""

import math
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from dataclasses import astuple, dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from posx.config.requests import ScoreRequest
from posx.config.resolved import Config
from posx.config.revisions import score_revision
from posx.model.transformer import Transformer
from posx.store.records import Score
from posx.tasks.base import UNSCORED, Task
from posx.training.batches import Batch, Split, held_out_batch, testing

# Takes tokens [B, T], with the keywords `positions` and `last`, and gives logits [B, last, vocab].
Forward = Callable[..., Tensor]
Progress = Callable[[float], None]  # gets the number of examples done so far

# Tokens in one forward pass, times the model's width: on a CPU, about what stays in the cache.
_CPU_ACTIVATIONS = 2**19
_GPU_ACTIVATIONS = 2**25
_FIRST_RETRY_BLOCK = 256


@dataclass(frozen=True)
class Tally:
    """Sums over examples, so that tallies add up."""

    examples: int = 0
    exact: int = 0
    tokens: int = 0
    right: int = 0
    total_loss: float = 0.0
    exact_guesses: float = 0.0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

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
    def scores(self) -> dict[str, float]:
        return {key: getattr(self, key) for key in ("token_accuracy", "exact_match", "loss")}


@torch.inference_mode()
def tally(forward: Forward, batches: Iterable[Batch], chance: float = 0) -> Tally:
    """`chance` is the token accuracy of a guess, for `exact_guesses`."""
    total = Tally()
    for batch in batches:
        targets = batch.targets
        with torch.autocast(targets.device.type, enabled=False):
            logits = forward(batch.tokens, positions=batch.positions, last=targets.shape[1])
        loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
        # A logit of -inf would leave the loss finite.
        loss = torch.where(logits.sum().isfinite(), loss, torch.nan)
        counts = (targets != UNSCORED).sum(1).tolist()
        hits = (logits.argmax(-1) == targets).sum(1).tolist()
        exact = sum(hit == count for hit, count in zip(hits, counts, strict=True))
        guesses = sum(chance**count for count in counts)
        total += Tally(len(counts), exact, sum(counts), sum(hits), loss.item(), guesses)
    return total


@dataclass(frozen=True)
class HeldOut:
    """The examples of one split at one length."""

    config: Config
    task: Task
    split: Split
    length: int

    def measure(self, model: Transformer, examples: range, progress: Progress) -> Tally:
        """If a GPU runs out of memory, this goes on with smaller batches and blocks."""
        device = model.head.weight.device
        activations = _CPU_ACTIVATIONS if device.type == "cpu" else _GPU_ACTIVATIONS
        width = max(self.config.model.width, self.task.vocab_size // 4)
        batch_size = max(1, activations // (self.length * width))
        block_size: int | None = None
        total = Tally()
        while left := examples[total.examples :]:
            count = min(batch_size, len(left))
            forward = partial(model, block_size=block_size)
            try:
                batches = self.batches(left[:count], count, device)
                total += tally(forward, batches, self.task.chance(self.length))
            except torch.OutOfMemoryError:
                if count == 1 and block_size == 1:
                    raise
                batch_size = max(1, count // 2)
                block_size = max(1, block_size // 2) if block_size else _FIRST_RETRY_BLOCK
            progress(examples.start + total.examples)
        return total

    def batches(self, examples: range, size: int, device: torch.device) -> Iterator[Batch]:
        for first in examples[::size]:
            count = min(size, examples.stop - first)
            batch = held_out_batch(self.config, self.task, self.length, self.split, count, first)
            yield batch.to(device)


def score(model: Transformer, config: Config, request: ScoreRequest, progress: Progress) -> Score:
    task = config.build_task(request.task)
    if request.extend:
        model = deepcopy(model)
        model.encoding = model.encoding.extended(request.extend, request.length)
    test = HeldOut(config, task, testing(request.seed), request.length)
    found = test.measure(model, range(request.examples), progress)
    broken = f"some logits are NaN or infinite at length {request.length}"
    return Score(
        run=config.name,
        request=request,
        status="ok" if found.finite else "nonfinite",
        reason=None if found.finite else broken,
        **(found.scores if found.finite else {}),
        chance=task.chance(request.length),
        exact_chance=found.exact_guesses / found.examples,
        device=model.head.weight.device.type,
        revision=score_revision(),
    )
