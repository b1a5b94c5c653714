"""Running a trained model on test examples, in steps short enough to report on and to stop."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from posx.store.runs import TinyRun
from posx.tasks.base import UNSCORED
from posx.tasks.metrics import METRICS, TOKEN_ACCURACY, Metric
from posx.training.batches import Batch, held_out_batch, testing

NO_SOURCE = -1
_PAIRS = 2**23  # of queries and keys, in one step that Ctrl-C can't break into
_FUSED_UP_TO = 4096  # tokens, which one call of the fused kernel finishes in a moment
_SAME_LOGITS = 1e-4  # of the largest logit
_QUIET_SECONDS = 5

log = logging.getLogger("posx")


def metric_of(run: TinyRun) -> Metric:
    """Token accuracy, unless the task is judged by a loss."""
    own = METRICS[run.config.build_task().report_metrics[0]]
    return own if own.learned_at is None else TOKEN_ACCURACY


@dataclass(frozen=True)
class Answers:
    """What a model gave for a batch. Each array is [B, Q], beside the batch's targets."""

    metric: Metric
    scored: np.ndarray
    tokens: np.ndarray
    marks: np.ndarray  # each token's score: 1 if it is right, or its loss; 0 where it is unscored
    top_logit: np.ndarray  # NaN where any logit is not finite

    @classmethod
    def of(cls, logits: Tensor, targets: Tensor, metric: Metric) -> "Answers":
        top, tokens = logits.max(-1)
        top = top.where(logits.isfinite().all(-1), torch.nan)
        if metric is TOKEN_ACCURACY:
            marks = (tokens == targets).float()
        else:
            marks = F.cross_entropy(logits.mT, targets, reduction="none") / metric.unit
        parts = targets != UNSCORED, tokens, marks, top
        return cls(metric, *(part.cpu().numpy() for part in parts))

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(self.top_logit[self.scored]).all())

    @property
    def count(self) -> int:
        return int(self.scored.sum())

    @property
    def score(self) -> float:
        return float(self.marks.sum(dtype=np.float64) / self.count)

    def gain_over(self, other: "Answers") -> float:
        return self.metric.gain(self.score, other.score)

    @property
    def error(self) -> float:
        """The standard error of the score, allowing for tokens that fail with their example."""
        surprises = self.marks.sum(1) - self.score * self.scored.sum(1)
        by_example = float(np.linalg.norm(surprises)) / self.count
        if self.metric is not TOKEN_ACCURACY:
            return by_example
        smoothed = (self.marks.sum() + 1) / (self.count + 2)
        return max(by_example, math.sqrt(smoothed * (1 - smoothed) / self.count))

    def same_logits(self, other: "Answers") -> bool:
        ours, theirs = self.top_logit[self.scored], other.top_logit[self.scored]
        return bool(np.abs(ours - theirs).max() <= _SAME_LOGITS * np.abs(theirs).max())


def examples(run: TinyRun, length: int, count: int, first: int = 0) -> Batch:
    task = run.config.build_task()
    batch = held_out_batch(run.config, task, length, testing(run.config.eval.seed), count, first)
    counted = batch.targets[:, -(task.fixed_targets or 0) :]
    return replace(batch, targets=counted).to(run.model.head.weight.device)


def positions_of(batch: Batch) -> Tensor:
    """[B|1, T]"""
    if batch.positions is not None:
        return batch.positions
    return torch.arange(batch.tokens.shape[1], device=batch.tokens.device)[None]


def moved(batch: Batch, shift: int, start: int = 0) -> Batch:
    """The same tokens, with `shift` added to the positions from token `start` on."""
    positions = positions_of(batch).clone()
    positions[:, start:] += shift
    return replace(batch, positions=positions.expand_as(batch.tokens))


def sources(run: TinyRun, batch: Batch, most: int | None = None) -> np.ndarray:
    """[B, T]: where the answer of each scored token stands, for about `most` tokens an example."""
    task, found = run.config.build_task(), np.full(batch.tokens.shape, NO_SOURCE)
    scored = (batch.targets != UNSCORED).cpu().numpy()
    for row, tokens in enumerate(batch.tokens.tolist()):
        queries = len(tokens) - scored.shape[1] + np.flatnonzero(scored[row])
        for query in spread(queries, most or len(queries)):
            if (source := task.source(tokens[: query + 1])) is not None:
                found[row, query] = source
    return found


def answer_distances(found: np.ndarray) -> np.ndarray:
    """From each token that has a source back to that source, in tokens."""
    return (np.arange(found.shape[1]) - found)[found != NO_SOURCE]


def spread(values: np.ndarray, most: int) -> list[int]:
    """At most this many values, evenly spaced from the first to the last."""
    places = np.linspace(0, len(values) - 1, min(most, len(values)))
    return values[places.round().astype(int)].tolist()


def rows_at_a_time(run: TinyRun, batch: Batch) -> int:
    return max(8, _PAIRS // (batch.tokens.numel() * run.config.model.heads))


@torch.inference_mode()
def logits_for(run: TinyRun, batch: Batch) -> Tensor:
    """[B, Q, vocab], in the model's own precision whatever autocast the caller is under."""
    rows = rows_at_a_time(run, batch) if batch.tokens.shape[1] > _FUSED_UP_TO else None
    with torch.autocast(batch.tokens.device.type, enabled=False):
        last = batch.targets.shape[1]
        return run.model(batch.tokens, positions=batch.positions, last=last, block_size=rows)


def answer(run: TinyRun, batch: Batch) -> Answers:
    return Answers.of(logits_for(run, batch), batch.targets, metric_of(run))


@contextmanager
def before_each_layer(run: TinyRun, hook: Callable[[int, tuple], tuple | None]) -> Iterator[None]:
    """`hook` gets each layer's index and arguments, and may return other arguments."""
    handles = [
        layer.register_forward_pre_hook(lambda _, given, index=index: hook(index, given))
        for index, layer in enumerate(run.model.layers)
    ]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


class Progress:
    """Says what is being done, but only for examples long enough to keep a user waiting."""

    def __init__(self, doing: str, length: int) -> None:
        self.doing, self.last_said = doing, time.monotonic()
        if length > _FUSED_UP_TO:
            log.info("%s", doing)

    def __call__(self, share: float) -> None:
        if time.monotonic() - self.last_said > _QUIET_SECONDS:
            self.last_said = time.monotonic()
            log.info("%s: %.0f%%", self.doing, 100 * share)
