"""Measuring why a trained run fails past its training length, in memory linear in length."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from posx.diagnostics.failure import answers
from posx.diagnostics.failure.answers import NO_SOURCE, Answers, Progress
from posx.diagnostics.failure.probes import Probe, room_past_training, run_probes
from posx.diagnostics.failure.verdict import Verdict, judge
from posx.diagnostics.random_inputs import reads_tokens
from posx.encodings.base import Block
from posx.model.attention.reference import logits_of, open_block, weights_of
from posx.store.runs import TinyRun
from posx.tasks.base import UNSCORED
from posx.training.batches import Batch, training_batch, training_length

_TOKENS_PER_LENGTH = 16_384
_SOURCES_PER_EXAMPLE = 128
_SHIFTS = 17
_MAP_SIZE = 256
_REPLAYED_STEPS = 2048
_QUERIES = 32  # of each example, for a mean


@dataclass(frozen=True)
class AtLength:
    """The model on test examples of one length, with nothing changed."""

    batch: Batch
    answers: Answers
    distances: np.ndarray  # back to the answer, for a sample of scored tokens, if the task says
    marks_at_distance: np.ndarray
    entropy: Tensor  # [layers, H], in nats, at scored tokens; NaN where attention is replaced

    @property
    def length(self) -> int:
        return self.batch.tokens.shape[1]

    @property
    def positions(self) -> np.ndarray:
        """Of the scored tokens, pooled over examples."""
        return self.length - self.batch.targets.shape[1] + self.answers.scored.nonzero()[1]

    @property
    def marks(self) -> np.ndarray:
        return self.answers.marks[self.answers.scored]


@dataclass(frozen=True)
class Diagnosis:
    ladder: list[AtLength]  # from the training length to the one examined
    shifts: list[int]
    drift: Tensor | None  # [shifts, layers, H]: the change in the previous token's score
    probes: dict[str, Probe]
    verdict: Verdict


@dataclass(frozen=True)
class MetInTraining:
    position: int  # of the last scored token
    distance: int  # the longest from a scored token back to any key, in position ids
    answer_distances: tuple[int, int] | None  # the shortest and longest, if the task says


def met_in_training(run: TinyRun) -> MetInTraining:
    """From the run's own batches, at a sample of its lengths from the shortest to the longest."""
    config, task = run.config, run.config.build_task()
    steps = answers.spread(np.arange(config.train.steps), _REPLAYED_STEPS)
    steps.sort(key=lambda step: training_length(config, step))
    batches = [training_batch(config, task, step) for step in answers.spread(np.array(steps), 8)]
    if config.parent:
        batches.append(answers.examples(run, config.parent.length, 32))
    position, distance, distances = 0, 0, []
    for batch in batches:
        unscored_tail = int((batch.targets != UNSCORED).any(0).flip(0).int().argmax())
        last, ids = batch.tokens.shape[1] - 1 - unscored_tail, answers.positions_of(batch)
        position, distance = (
            max(position, last),
            max(distance, int((ids[:, last] - ids[:, 0]).max())),
        )
        some = Batch(batch.tokens[:32], batch.targets[:32], None)
        distances += answers.answer_distances(answers.sources(run, some, _QUERIES)).tolist()
    span = (min(distances), max(distances)) if distances else None
    return MetInTraining(position, distance, span)


@torch.inference_mode()
def diagnose(run: TinyRun, length: int, solved: bool | None) -> Diagnosis:
    """`solved` is the reports' verdict. Only a run that learned its task is probed."""
    trained = run.config.longest_trained
    rungs = dict.fromkeys(round(trained * (length / trained) ** (rung / 5)) for rung in range(6))
    same = length if run.config.build_task().fixed_targets else None  # examples at every rung
    ladder = [_measure(run, n, max(2, _TOKENS_PER_LENGTH // (same or n))) for n in rungs]
    shifts = answers.spread(np.arange(room_past_training(run, length) + 1), _SHIFTS)
    probes = run_probes(run, ladder[-1].batch, ladder[-1].answers, ladder[-1].distances, solved)
    verdict = judge(probes, length, trained, solved)
    return Diagnosis(ladder, shifts, _drift(run, shifts), probes, verdict)


def _drift(run: TinyRun, shifts: list[int]) -> Tensor | None:
    """None where there is no score to drift, or where it follows the tokens and not these ids."""
    if not run.model.encoding.attends:
        return None
    few = answers.examples(run, run.config.longest_trained, 8)
    scores = torch.stack([neighbour_score(run, answers.moved(few, s)) for s in shifts])
    # A head that can't see the previous token has no score there to drift.
    drift = (scores - scores[0]).masked_fill(scores == scores[0], 0)
    moves = drift.nan_to_num().any()
    return drift if moves or not reads_tokens(run.model.encoding, run.config.build_task()) else None


def _measure(run: TinyRun, length: int, count: int) -> AtLength:
    Progress(f"Scoring at length {length:,}", length)
    batch = answers.examples(run, length, count)
    found, blocks = observe(run, batch)
    entropy = _by_layer(run, {b.layer: entropy_at(run, b, found.scored) for b in blocks})
    sources = answers.sources(run, batch, _SOURCES_PER_EXAMPLE)
    sampled = sources[:, -batch.targets.shape[1] :] != NO_SOURCE
    return AtLength(batch, found, answers.answer_distances(sources), found.marks[sampled], entropy)


def _by_layer(run: TinyRun, found: dict[int, Tensor]) -> Tensor:
    """[layers, H], with NaN for the layers that are missing."""
    missing = torch.full((run.config.model.heads,), torch.nan)
    return torch.stack([found.get(n, missing).cpu() for n in range(run.config.model.layers)])


@torch.inference_mode()
def attention_maps(run: TinyRun, length: int) -> dict[int, Tensor]:
    """By layer, [H, rows, bins] for one example: evenly spaced queries, keys summed into bins."""
    Progress(f"Mapping attention at length {length:,}", length)
    size, batch = min(length, _MAP_SIZE), answers.examples(run, length, 1)
    bins = torch.arange(length) * size // length
    maps = {}
    _, blocks = observe(run, replace(batch, targets=batch.targets[:, -1:]))
    for block in blocks:
        maps[block.layer] = torch.zeros(run.config.model.heads, size, size)
        for row, query in enumerate(answers.spread(np.arange(length), size)):
            weights = _weights_at(run, block, query)[0].cpu()
            maps[block.layer][:, row].index_add_(1, bins[: query + 1], weights)
    return maps


def observe(run: TinyRun, batch: Batch) -> tuple[Answers, Iterator[Block]]:
    """The model's answers, and the whole sequence as each layer that keeps attention got it."""
    model = run.model
    residuals: list[Tensor] = []
    with answers.before_each_layer(run, lambda _, arguments: residuals.append(arguments[0])):
        found = answers.answer(run, batch)

    def blocks() -> Iterator[Block]:
        for index, layer in enumerate(model.layers):
            if not (own := model.encoding.at_layer(index)).overrides("replace_attention"):
                q, k, v, inputs = layer.project(residuals[index], model.encoding)
                given = q, k, own, index, batch.positions, inputs
                yield open_block(*given, v=v, tokens=batch.tokens, sink=layer.sink)

    return found, blocks()


def entropy_at(run: TinyRun, block: Block, scored: np.ndarray) -> Tensor:
    """[H], in nats: the mean over a sample of the scored tokens [B, Q]."""
    offset = block.keys.stop - scored.shape[1]
    entropies = []
    for column in answers.spread(np.flatnonzero(scored.any(0)), _QUERIES):
        weights = _weights_at(run, block, offset + column)
        if block.sink is not None:  # it takes the rest, like one more key
            weights = torch.cat([weights, (1 - weights.sum(-1, keepdim=True)).relu()], dim=-1)
        entropies.append(torch.special.entr(weights).sum(-1).cpu()[scored[:, column].tolist()])
    return torch.cat(entropies).mean(0)


def neighbour_score(run: TinyRun, batch: Batch) -> Tensor:
    """[layers, H]: the mean logit of the previous token."""
    queries = answers.spread(np.arange(1, batch.tokens.shape[1]), _QUERIES)
    scores = {
        block.layer: torch.stack([_logits_at(run, block, q)[..., -2] for q in queries]).mean((0, 1))
        for block in observe(run, batch)[1]
    }
    return _by_layer(run, scores)


def _logits_at(run: TinyRun, block: Block, query: int) -> Tensor:
    """[B, H, query + 1]"""
    part = block.part(slice(query, query + 1), slice(0, query + 1))
    return logits_of(part, run.model.encoding.at_layer(block.layer))[:, :, 0]


def _weights_at(run: TinyRun, block: Block, query: int) -> Tensor:
    """[B, H, query + 1]"""
    part = block.part(slice(query, query + 1), slice(0, query + 1))
    encoding = run.model.encoding.at_layer(block.layer)
    return weights_of(part, logits_of(part, encoding), encoding)[:, :, 0]
