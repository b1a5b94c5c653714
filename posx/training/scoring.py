"""Teacher-forced scores on held-out examples, in float32."""

import math
from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import astuple, dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from posx.config.requests import ScoreRequest
from posx.config.resolved import Config
from posx.config.revisions import score_revision
from posx.model.building import seeded
from posx.model.pace import pacing
from posx.model.transformer import Transformer
from posx.store.records import Score
from posx.tasks import checked
from posx.tasks.base import UNSCORED, Task
from posx.training.batches import Batch, Split, held_out_batch, testing

# Takes tokens [B, T], with the keywords `positions` and `last`, and gives logits [B, last, vocab].
Forward = Callable[..., Tensor]
Progress = Callable[[float], None]  # gets the number of examples done so far

# Tokens in one forward pass, times the model's width: on a CPU, about what stays in the cache.
_CPU_ACTIVATIONS = 2**19
_GPU_ACTIVATIONS = 2**25
_SMALLEST_SHARE = 2**-12  # of attention's usual block, below which nothing more is freed

# For `eval.examples: auto`: the tokens in a first round and in the whole test, and their floors.
_FIRST_TOKENS, _FIRST_AT_LEAST = 2**15, 16
_TEST_TOKENS, _TEST_AT_LEAST = 2**18, 32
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
    def collapsed(self) -> bool:
        """No example was right, and at this token accuracy hardly any would be."""
        hopeful_accuracy = (self.right + 1) / (self.tokens + 2)
        return not self.exact and hopeful_accuracy ** (self.tokens / self.examples) < _HOPELESS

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
        """If a GPU runs out of memory, this goes on with half of the examples and of the pairs."""
        device, chance = model.head.weight.device, checked.chance(self.task, self.length)
        activations = _CPU_ACTIVATIONS if device.type == "cpu" else _GPU_ACTIVATIONS
        width = max(self.config.model.width, self.task.vocab_size // 4)
        batch_size, share = max(1, activations // (self.length * width)), 1.0
        all_pairs = self.config.model.layers * self.length**2 / 2
        total, pairs_done = Tally(), 0

        def on_block(pairs: int) -> None:
            nonlocal pairs_done
            pairs_done += pairs
            progress(examples.start + total.examples + count * min(0.99, pairs_done / all_pairs))

        while left := examples[total.examples :]:
            count, pairs_done = min(batch_size, len(left)), 0
            batch = held_out_batch(self.config, self.task, self.length, self.split, count, left[0])
            try:
                # Seeded in case a plug-in draws random numbers even now.
                with (
                    seeded("score", *self.split, self.length, left[0], device=device),
                    pacing(share=share, on_block=on_block),
                ):
                    total += tally(model, [batch.to(device)], chance)
            except torch.OutOfMemoryError:
                if count == 1 and share < _SMALLEST_SHARE:
                    raise
                batch_size, share = max(1, count // 2), share / 2
            progress(examples.start + total.examples)
        return total


def rounds(config: Config, request: ScoreRequest) -> list[range]:
    """The examples of a test. It ends after any round in which the run has collapsed."""
    most = request.most_examples
    if request.examples != "auto" or request.length <= config.train.length:
        return [range(most)]
    most = min(most, max(_TEST_AT_LEAST, _TEST_TOKENS // request.length))
    first = min(most, max(_FIRST_AT_LEAST, _FIRST_TOKENS // request.length))
    return [range(first), range(first, most)]


def score(model: Transformer, config: Config, request: ScoreRequest, progress: Progress) -> Score:
    task = config.build_task(request.task)
    if request.extend:
        model = deepcopy(model)
        model.encoding = model.encoding.extended(request.extend, request.length)
    test = HeldOut(config, task, testing(request.seed), request.length)
    found = Tally()
    for examples in rounds(config, request):
        found += test.measure(model, examples, progress)
        if found.collapsed:
            break
    exact_chance = checked.exact_chance(task, request.length)
    broken = f"some logits are NaN or infinite at length {request.length}"
    return Score(
        run=config.name,
        request=request,
        examples=found.examples,
        status="ok" if found.finite else "nonfinite",
        reason=None if found.finite else broken,
        **(found.scores if found.finite else {}),
        chance=checked.chance(task, request.length),
        exact_chance=found.exact_guesses / found.examples if exact_chance is None else exact_chance,
        device=model.head.weight.device.type,
        revision=score_revision(),
    )
