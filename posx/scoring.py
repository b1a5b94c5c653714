"""Teacher-forced scores on held-out examples, in float32."""

import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from posx.batches import Batch, held_out_batch
from posx.building import Run
from posx.config.resolved import Config
from posx.model import Transformer
from posx.records import Score, ScoreRequest
from posx.tasks.base import UNSCORED, Task

VALIDATION_EXAMPLES = 512
# Tokens in one forward pass, times the model's width: on a CPU, about what stays in the cache.
_CPU_ACTIVATIONS = 2**19
_GPU_ACTIVATIONS = 2**25
_FIRST_RETRY_BLOCK = 256


@dataclass
class Tally:
    examples: int = 0
    exact: int = 0
    tokens: int = 0
    right: int = 0
    loss: float = 0.0
    exact_chance: float = 0.0


def score(run: Run, request: ScoreRequest, on_batch: Callable[[int], None]) -> Score:
    """`on_batch` gets the number of examples done so far."""
    model, task = run.model, run.config.build_task(request.task)
    if request.extend:
        model = deepcopy(model)
        model.encoding = model.encoding.extended(request.extend, request.length)
    stream = ("test", request.seed)
    tally = _tally(model, run.config, task, request.length, stream, request.examples, on_batch)
    finite = math.isfinite(tally.loss)
    return Score(
        run=run.name,
        request=request,
        status="ok" if finite else "nonfinite",
        reason=None if finite else f"some logits are NaN or infinite at length {request.length}",
        token_accuracy=tally.right / tally.tokens if finite else None,
        exact_match=tally.exact / tally.examples if finite else None,
        loss=tally.loss / tally.tokens if finite else None,
        chance=task.chance(request.length),
        exact_chance=tally.exact_chance / tally.examples,
        device=model.head.weight.device.type,
    )


def validation_loss(model: Transformer, config: Config) -> float:
    """At the training length, on examples that no test uses."""
    task, length = config.build_task(), config.train.length
    tally = _tally(
        model, config, task, length, ("validation",), VALIDATION_EXAMPLES, lambda _: None
    )
    return tally.loss / tally.tokens


@torch.inference_mode()
def _tally(
    model: Transformer,
    config: Config,
    task: Task,
    length: int,
    stream: tuple[object, ...],
    examples: int,
    on_batch: Callable[[int], None],
) -> Tally:
    device = model.head.weight.device
    activations = _CPU_ACTIVATIONS if device.type == "cpu" else _GPU_ACTIVATIONS
    batch_size = max(1, activations // (length * max(config.model.width, task.vocab_size // 4)))
    block_size: int | None = None
    tally = Tally()
    while tally.examples < examples:
        count = min(batch_size, examples - tally.examples)
        batch = held_out_batch(config, task, length, stream, count, first=tally.examples)
        try:
            _add(tally, model, batch.to(device), task.chance(length), block_size)
        except torch.OutOfMemoryError:
            if count == 1 and block_size == 1:
                raise
            batch_size = max(1, count // 2)
            block_size = max(1, block_size // 2) if block_size else _FIRST_RETRY_BLOCK
        on_batch(tally.examples)
    return tally


def _add(
    tally: Tally, model: Transformer, batch: Batch, chance: float, block_size: int | None
) -> None:
    targets = batch.targets
    with torch.autocast(targets.device.type, enabled=False):
        logits = model(
            batch.tokens, positions=batch.positions, last=targets.shape[1], block_size=block_size
        )
    scored, right = targets != UNSCORED, logits.argmax(-1) == targets
    loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
    # A logit of -inf would leave the loss finite.
    loss = torch.where(logits.sum().isfinite(), loss, torch.nan)
    counts, hits = scored.sum(1).tolist(), right.sum(1).tolist()
    tally.examples += len(counts)
    tally.exact += sum(hit == count for hit, count in zip(hits, counts, strict=True))
    tally.tokens += sum(counts)
    tally.right += sum(hits)
    tally.loss += loss.item()
    tally.exact_chance += sum(chance**count for count in counts)
