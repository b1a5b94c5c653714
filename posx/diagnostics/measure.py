"""Measuring a trained run on test examples, in memory linear in length."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from posx.encodings.base import Block
from posx.encodings.plan import layer_plans
from posx.model.attention.reference import logits_of, open_block, weights_of
from posx.store.runs import TinyRun
from posx.tasks.base import UNSCORED
from posx.tasks.metrics import METRICS, TOKEN_ACCURACY, Metric
from posx.training.batches import Batch, held_out_batch, testing

NO_SOURCE = -1
_TOKENS_PER_LENGTH = 16_384
_SOURCES_PER_EXAMPLE = 128
_QUERIES_PER_EXAMPLE = 32  # for the mean entropy
_MAP_SIZE = 256
_SAME_LOGITS = 1e-4  # of the largest logit


@dataclass(frozen=True)
class Answers:
    """What a model gave for a batch. Each array is [B, Q], beside the batch's targets."""

    metric: Metric
    scored: np.ndarray
    scores: np.ndarray  # 1 for a right token, or its loss; 0 where it is unscored
    top_logit: np.ndarray  # NaN where any logit is not finite

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(self.top_logit[self.scored]).all())

    @property
    def count(self) -> int:
        return int(self.scored.sum())

    @property
    def score(self) -> float:
        return float(self.scores.sum(dtype=np.float64) / self.count)

    def gain_over(self, other: "Answers") -> float:
        return self.metric.gain(self.score, other.score)

    @property
    def error(self) -> float:
        """The standard error of the score, allowing for tokens that fail with their example."""
        residuals = self.scores.sum(1) - self.score * self.scored.sum(1)
        by_example = float(np.linalg.norm(residuals)) / self.count
        if self.metric is not TOKEN_ACCURACY:
            return by_example
        smoothed = (self.scores.sum() + 1) / (self.count + 2)
        return max(by_example, math.sqrt(smoothed * (1 - smoothed) / self.count))

    def same_logits(self, other: "Answers") -> bool:
        theirs = other.top_logit[self.scored]
        moved = np.abs(self.top_logit[self.scored] - theirs).max()
        return bool(moved <= _SAME_LOGITS * np.abs(theirs).max())


@dataclass(frozen=True)
class AtLength:
    """The model on test examples of one length, with nothing changed."""

    length: int
    batch: Batch
    answers: Answers
    by_position: tuple[np.ndarray, np.ndarray]  # the scored tokens' positions, and their scores
    by_distance: tuple[np.ndarray, np.ndarray]  # the same for some distances back to the answer
    entropy: dict[int, Tensor]  # [H] in nats, for each layer that keeps attention


def examples(run: TinyRun, length: int, count: int) -> Batch:
    task = run.config.build_task()
    batch = held_out_batch(run.config, task, length, testing(run.config.eval.seed), count)
    counted = batch.targets[:, -(task.fixed_targets or 0) :]
    return replace(batch, targets=counted).to(run.model.head.weight.device)


@torch.inference_mode()
def answer(run: TinyRun, batch: Batch) -> Answers:
    """By token accuracy, unless the task is judged by a loss."""
    logits = run.model(batch.tokens, positions=batch.positions, last=batch.targets.shape[1])
    top, tokens = logits.max(-1)
    top = top.where(logits.isfinite().all(-1), torch.nan)
    metric = METRICS[run.config.build_task().report_metrics[0]]
    if metric.learned_at is None:
        scores = F.cross_entropy(logits.mT, batch.targets, reduction="none") / metric.unit
    else:
        metric = TOKEN_ACCURACY
        scores = (tokens == batch.targets).float()
    return Answers(metric, *(x.cpu().numpy() for x in (batch.targets != UNSCORED, scores, top)))


def sources(run: TinyRun, batch: Batch, most: int | None = None) -> np.ndarray:
    """[B, T]: where the answer of each scored token stands, for about `most` tokens an example."""
    task = run.config.build_task()
    found = np.full(batch.tokens.shape, NO_SOURCE)
    scored = (batch.targets != UNSCORED).cpu().numpy()
    for row, tokens in enumerate(batch.tokens.tolist()):
        queries = len(tokens) - scored.shape[1] + np.flatnonzero(scored[row])
        for query in _evenly_spaced(queries, most or len(queries)):
            if (source := task.source(tokens[: query + 1])) is not None:
                found[row, query] = source
    return found


def answer_distances(found: np.ndarray) -> np.ndarray:
    """From each token that has a source back to that source, in tokens."""
    return (np.arange(found.shape[1]) - found)[found != NO_SOURCE]


def _evenly_spaced(values: np.ndarray, most: int) -> list[int]:
    places = np.linspace(0, len(values) - 1, min(most, len(values)))
    return values[places.round().astype(int)].tolist()


@contextmanager
def before_each_layer(run: TinyRun, hook: Callable[..., tuple | None]) -> Iterator[None]:
    """`hook` gets each layer's index, module and arguments, and may return other arguments."""
    with ExitStack() as handles:
        for index, layer in enumerate(run.model.layers):
            handles.enter_context(layer.register_forward_pre_hook(partial(hook, index)))
        yield


def measure_lengths(run: TinyRun, longest: int) -> list[AtLength]:
    """Up to six lengths, from the training length to this one."""
    steps = np.geomspace(run.config.longest_trained, longest, 6)
    return [_measure(run, length, longest) for length in dict.fromkeys(map(round, steps))]


@torch.inference_mode()
def _measure(run: TinyRun, length: int, longest: int) -> AtLength:
    # Fixed targets are comparable only on the very same examples.
    sized_for = longest if run.config.build_task().fixed_targets else length
    batch = examples(run, length, max(2, _TOKENS_PER_LENGTH // sized_for))
    found, blocks = _observe(run, batch)
    entropy = {block.layer: _entropy(run, block, found.scored) for block in blocks}
    first = length - batch.targets.shape[1]
    by_position = first + found.scored.nonzero()[1], found.scores[found.scored]
    places = sources(run, batch, _SOURCES_PER_EXAMPLE)
    by_distance = answer_distances(places), found.scores[places[:, first:] != NO_SOURCE]
    return AtLength(length, batch, found, by_position, by_distance, entropy)


@torch.inference_mode()
def attention_maps(run: TinyRun, length: int) -> dict[int, Tensor]:
    """By layer, [H, rows, bins] for one example: evenly spaced queries, keys summed into bins."""
    size = min(length, _MAP_SIZE)
    bins = torch.arange(length) * size // length
    maps = {}
    for block in _observe(run, examples(run, length, 1))[1]:
        maps[block.layer] = torch.zeros(run.config.model.heads, size, size)
        for row, query in enumerate(_evenly_spaced(np.arange(length), size)):
            weights = _weights_at(run, block, query)[0]
            maps[block.layer][:, row].index_add_(1, bins[: query + 1], weights)
    return maps


def _observe(run: TinyRun, batch: Batch) -> tuple[Answers, Iterator[Block]]:
    """The model's answers, and the whole sequence as each layer that keeps attention got it."""
    model = run.model
    residuals: list[Tensor] = []
    with before_each_layer(run, lambda _, __, arguments: residuals.append(arguments[0])):
        found = answer(run, batch)

    def blocks() -> Iterator[Block]:
        for layer, plan in zip(model.layers, layer_plans(model.encoding), strict=True):
            if plan.attends:
                q, k, v, inputs = layer.project(residuals[plan.layer], model.encoding)
                given = {"inputs": inputs, "v": v, "tokens": batch.tokens, "sink": layer.sink}
                yield open_block(q, k, plan, positions=batch.positions, **given)

    return found, blocks()


def _entropy(run: TinyRun, block: Block, scored: np.ndarray) -> Tensor:
    """[H], in nats: the mean over a sample of the scored tokens [B, Q]."""
    first = block.keys.stop - scored.shape[1]
    entropies = []
    for column in _evenly_spaced(np.flatnonzero(scored.any(0)), _QUERIES_PER_EXAMPLE):
        weights = _weights_at(run, block, first + column)
        if block.sink is not None:  # it takes the rest, like one more key
            weights = torch.cat([weights, (1 - weights.sum(-1, keepdim=True)).relu()], dim=-1)
        entropies.append(torch.special.entr(weights).sum(-1)[scored[:, column].tolist()])
    return torch.cat(entropies).mean(0)


def _weights_at(run: TinyRun, block: Block, query: int) -> Tensor:
    """[B, H, query + 1], on the CPU."""
    part = block.part(slice(query, query + 1), slice(0, query + 1))
    plan = layer_plans(run.model.encoding)[block.layer]
    return weights_of(part, logits_of(part, plan), plan)[:, :, 0].cpu()
