"""Scoring a model on held-out examples."""

import math
from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from posx.config.identity import ScoreRequest
from posx.config.run_config import Config
from posx.encodings.methods import apply_method
from posx.errors import PosxError
from posx.model.attention.context import attention_context
from posx.model.build import seeded
from posx.model.pretrained.methods import UnderMethod
from posx.model.pretrained.model import Model, PretrainedModel
from posx.model.pretrained.tokens import TokenizedNeedle, TokenizedText
from posx.store.migrate import score_revision
from posx.store.records import Score
from posx.tasks import checked
from posx.tasks.base import UNSCORED, Task
from posx.tasks.metrics import EXACT_MATCH, METRICS
from posx.tasks.streams import Stream
from posx.training.batches import Batch, Split, held_out_batch, testing

# Takes tokens [B, T], with the keywords `positions` and `last`, and gives logits [B, last, vocab].
Forward = Callable[..., Tensor]
Progress = Callable[[float], None]  # gets the number of examples done so far

# Tokens in one forward pass, times the model's width: on a CPU, about what stays in the cache.
_CPU_ACTIVATIONS = 2**19
_GPU_ACTIVATIONS = 2**25
_SMALLEST_SHARE = 2**-12  # of attention's usual block, below which nothing more is freed

# For `eval.examples: auto`: the tokens in a first round and in the whole test, and their floors.
_FIRST_TOKENS = 2**15
_FIRST_AT_LEAST = 16
_TEST_TOKENS = 2**18
_TEST_AT_LEAST = 32
_HOPELESS = 1e-3  # a chance of getting a whole example right
# A model that gets one example in ten right fails this many in a row about once in 1,000 tests.
_CONVINCING_EXAMPLES = 64
_BINS_PER_DOUBLING = 4


@dataclass(frozen=True)
class Tally:
    """Sums over examples, so that tallies add up."""

    examples: int = 0
    tokens: int = 0
    right: int = 0
    total_loss: float = 0.0
    exact_guesses: float = 0.0
    baseline_loss: float = 0.0
    wholly_right: tuple[bool, ...] = ()  # for each example
    # Only with fixed targets.
    example_losses: tuple[float, ...] = ()
    by_position: Any = 0  # [2, T]: the total loss at each position, and the targets there
    bytes: int = 0  # that the targets spell, where a token is not one byte

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(**{key: value + getattr(other, key) for key, value in vars(self).items()})

    @property
    def finite(self) -> bool:
        return math.isfinite(self.total_loss)

    @property
    def exact(self) -> int:
        return sum(self.wholly_right)

    @property
    def token_accuracy(self) -> float:
        return self.right / self.tokens

    @property
    def exact_match(self) -> float:
        return self.exact / self.examples

    @property
    def loss(self) -> float:
        return self.total_loss / (self.bytes or self.tokens)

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
            total += _losses_in_detail(logits, batch, only_last)
            logits = logits[:, -only_last:]
            targets = targets[:, -only_last:]
        loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
        # A logit of -inf would leave the loss finite.
        loss = torch.where(logits.sum().isfinite(), loss, torch.nan)
        counts = (targets != UNSCORED).sum(1).tolist()
        if 0 in counts:
            raise PosxError(f"an example has no target in its last {only_last} (fixed_targets)")
        hits = (logits.argmax(-1) == targets).sum(1).tolist()
        total += Tally(
            examples=len(counts),
            tokens=sum(counts),
            right=sum(hits),
            total_loss=loss.item(),
            exact_guesses=sum(chance**count for count in counts),
            wholly_right=tuple(hit == count for hit, count in zip(hits, counts, strict=True)),
        )
    return total


def _losses_in_detail(logits: Tensor, batch: Batch, last: int) -> Tally:
    targets = batch.targets
    before = batch.tokens.shape[1] - targets.shape[1]
    losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
    losses = losses.view_as(targets).cpu()
    scored = (targets != UNSCORED).cpu()
    of_examples = losses[:, -last:].sum(1) / scored[:, -last:].sum(1)
    by_position = np.stack([losses.sum(0).numpy(), scored.sum(0).numpy()])
    by_position = np.pad(by_position, [(0, 0), (before, 0)])  # batches start their targets apart
    return Tally(example_losses=tuple(of_examples.tolist()), by_position=by_position)


@dataclass(frozen=True)
class HeldOut:
    """The examples of one split at one length."""

    config: Config
    task: Task
    split: Split
    length: int

    def measure(self, model: nn.Module, examples: range, progress: Progress) -> Tally:
        """If a GPU runs out of memory, this goes on with half of the examples and of the pairs."""
        device = next(model.parameters()).device
        chance = checked.chance(self.task, self.length)
        activations = _CPU_ACTIVATIONS if device.type == "cpu" else _GPU_ACTIVATIONS
        width = max(self.config.model.width, self.task.vocab_size // 4)
        batch_size = max(1, activations // (self.length * width))
        share = 1.0
        all_pairs = self.config.model.layers * self.length**2 / 2
        total = Tally()
        pairs_done = 0

        def on_block(pairs: int) -> None:
            nonlocal pairs_done
            pairs_done += pairs
            progress(examples.start + total.examples + count * min(0.99, pairs_done / all_pairs))

        while left := examples[total.examples :]:
            count = min(batch_size, len(left))
            pairs_done = 0
            batch = held_out_batch(self.config, self.task, self.length, self.split, count, left[0])
            try:
                # Seeded in case a plug-in draws random numbers even now.
                with (
                    seeded("score", *self.split, self.length, left[0], device=device),
                    attention_context(share=share, on_block=on_block),
                ):
                    found = tally(model, [batch.to(device)], chance, self.task.fixed_targets)
                total += self._with_baseline(found, batch, left[0])
            except torch.OutOfMemoryError:
                if count == 1 and share < _SMALLEST_SHARE:
                    raise
                batch_size = max(1, count // 2)
                share /= 2
            progress(examples.start + total.examples)
        return total

    def _with_baseline(self, found: Tally, batch: Batch, first: int) -> Tally:
        """Through a tokenizer, every loss is for a byte, so that models can be compared."""
        if not isinstance(self.task, TokenizedText) or isinstance(self.task, TokenizedNeedle):
            return replace(found, baseline_loss=baseline_loss(self.task, batch))
        spelled = self.task.scored_bytes(Stream(*self.split, count=found.examples, first=first))
        sizes = np.array([len(row) - 1 for row in spelled])
        losses = found.example_losses * (batch.targets != UNSCORED).sum(1).numpy() / sizes
        return replace(
            found,
            bytes=int(sizes.sum()),
            baseline_loss=sum(self.task.text.baseline_loss(r[:-1], r[1:]).sum() for r in spelled),
            example_losses=tuple(losses),
            by_position=0,  # the other positions' logits are never computed
        )


def baseline_loss(task: Task, batch: Batch) -> float:
    """The total over the targets that count, or NaN if the task has no simple model."""
    tokens = batch.tokens.cpu().numpy()
    targets = np.full(batch.tokens.shape, UNSCORED)
    targets[:, -batch.targets.shape[1] :] = batch.targets.cpu().numpy()
    losses = task.baseline_loss(tokens, targets)
    if losses is None:
        return math.nan
    counted = np.where(targets == UNSCORED, 0, losses)
    return float(counted[:, -(task.fixed_targets or 0) :].sum())


def mean_baseline_loss(task: Task, length: int, found: Tally) -> float | None:
    """A task that is judged by a loss and has no simple model must beat a guess."""
    if math.isfinite(found.baseline_loss):
        return found.baseline_loss / (found.bytes or found.tokens)
    if METRICS[task.report_metrics[0]].learned_at is not None:
        return None
    return -math.log(max(checked.chance(task, length), 1 / task.vocab_size))


def rounds(config: Config, request: ScoreRequest) -> list[range]:
    """The examples of a test, in one round or in two. It may end after the first."""
    most = request.most_examples
    if config.pretrained and request.examples == "auto":
        return [range(_TEST_AT_LEAST)]
    comparable = config.build_task(request.task).fixed_targets  # only on the very same targets
    if request.examples != "auto" or request.length <= config.longest_trained or comparable:
        return [range(most)]
    most = min(most, max(_TEST_AT_LEAST, _TEST_TOKENS // request.length))
    first = min(most, max(_FIRST_AT_LEAST, _FIRST_TOKENS // request.length))
    return [range(first), range(first, most)] if first < most else [range(most)]


def with_method(model: Model, config: Config, name: str, length: int) -> nn.Module:
    """The model under one of the config's test-time methods. It is itself left as it was."""
    method = config.method(name)
    trained = config.longest_trained
    if isinstance(model, PretrainedModel):
        return UnderMethod(model, method, length, trained, config.sizes.separators)
    changed = deepcopy(model)
    changed.encoding = apply_method(changed.encoding, method.cls, length, method.options, trained)
    return changed


def score(
    plain: Model,
    config: Config,
    request: ScoreRequest,
    progress: Progress,
    seen: dict[ScoreRequest, Tally] | None = None,
) -> Score:
    """`seen` keeps this model's tallies from one call to the next, where they can be used again."""
    seen = {} if seen is None else seen
    task = config.build_task(request.task)
    marks = 0  # the tokens that a tokenizer puts before each text
    if isinstance(plain, PretrainedModel):
        task = plain.in_its_tokens(task)
        marks = len(plain.prefix)
    model = with_method(plain, config, request.extend, request.length) if request.extend else plain
    test = HeldOut(config, task, testing(request.seed), request.length - marks)
    first, *rest = rounds(config, request)
    found = test.measure(model, first, progress)

    def fails_at_half_the_length() -> bool:
        half = replace(request, length=max(request.length // 2, config.longest_trained))
        if half.length < task.min_length:
            return False
        if half not in seen:
            score(plain, config, half, lambda _: progress(len(first)), seen)
        return seen[half].exact == 0

    if rest:
        # Errors cluster in some examples, so a low token accuracy alone does not show that none is
        # right. Many wrong examples do, and shorter ones are cheaper and no harder.
        failed = found.collapsed and task.report_metrics[0] == EXACT_MATCH.key
        if not (failed and (len(first) >= _CONVINCING_EXAMPLES or fails_at_half_the_length())):
            found += test.measure(model, rest[0], progress)
    seen[request] = found
    details: dict[str, Any] = {}
    if isinstance(task, TokenizedNeedle):
        details["by_depth"] = task.needle.by_depth(found.wholly_right) if found.finite else None
    elif task.fixed_targets and found.finite:
        details["loss_by_position"] = None if found.bytes else _binned(found)
        if request.length > config.longest_trained and found.examples > 1:
            # Flat does not mean used, so the same targets are scored on a context cut short.
            short = replace(request, length=config.longest_trained, extend=None)
            if short not in seen:
                cut = replace(test, length=short.length - marks)
                seen[short] = cut.measure(plain, range(found.examples), lambda _: None)
            details |= _context_gain(seen[short], found)
    exact_chance = checked.exact_chance(task, test.length)
    baseline = mean_baseline_loss(task, test.length, found)
    other_data = config.data and request.task
    broken = f"some logits are NaN or infinite at length {request.length}"
    return Score(
        run=config.name,
        request=request,
        examples=found.examples,
        status="ok" if found.finite else "nonfinite",
        reason=None if found.finite else broken,
        **(found.scores if found.finite else {}),
        chance=checked.chance(task, test.length),
        exact_chance=found.exact_guesses / found.examples if exact_chance is None else exact_chance,
        device=next(model.parameters()).device.type,
        revision=score_revision(),
        baseline=task.baseline_name if math.isfinite(found.baseline_loss) else None,
        baseline_loss=baseline,
        data=config.build_task(request.task).describe_data() if other_data else None,
        **details,
    )


def _context_gain(cut: Tally, whole: Tally) -> dict[str, float]:
    gains = np.subtract(cut.example_losses, whole.example_losses)
    error = gains.std(ddof=1) / math.sqrt(len(gains))
    return {"context_gain": gains.mean(), "context_gain_error": error} if cut.finite else {}


def _binned(found: Tally) -> list[tuple[float, float]]:
    """The mean position, counted from 1, and the mean loss, in bins that widen with position."""
    losses, counts = found.by_position
    places = np.arange(len(losses)) + 1
    bins = (np.log2(places) * _BINS_PER_DOUBLING - 1e-9).astype(int)
    total, where, loss = (np.bincount(bins, x) for x in (counts, counts * places, losses))
    points = zip(total, where, loss, strict=True)
    return [(at / n, lost / n) for n, at, lost in points if n and math.isfinite(lost)]
