"""Measuring why a trained run fails past its training length, in memory linear in length."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from posx.encodings.base import Block
from posx.model.reference import logits_of, open_block
from posx.store.runs import Run
from posx.tasks.base import UNSCORED
from posx.training.batches import Batch, held_out_batch, testing
from posx.training.scoring import tally

_MAP_SIZE = 256
_TOKENS_PER_LENGTH = 16_384
_SOURCES_PER_EXAMPLE = 128
_ENTROPY_QUERIES = 32
_SHIFTS = 17
_NOTABLE_DROP = 0.03


@dataclass(frozen=True)
class AtLength:
    """Scored tokens are pooled over examples."""

    length: int
    positions: np.ndarray
    right: np.ndarray
    distances: np.ndarray  # back to the answer, for a sample of scored tokens, if the task says
    right_at_distance: np.ndarray
    entropy: Tensor  # [layers, H], in nats, at scored tokens

    @property
    def accuracy(self) -> float:
        return float(self.right.mean())


@dataclass(frozen=True)
class Diagnosis:
    ladder: list[AtLength]  # from the training length to the long one
    shifts: list[int]
    drift: Tensor  # [shifts, layers, H]: the mean score at distance 1, in shifted short examples
    probes: dict[str, float]  # token accuracy: "short", "shifted", "stretched" and "long"

    @property
    def verdict(self) -> str:
        short, shifted, stretched, long = (
            self.probes[name] for name in ("short", "shifted", "stretched", "long")
        )
        if short < 0.9:
            return "It did not learn the task, so this says nothing of extrapolation."
        if short - long < _NOTABLE_DROP:
            return f"It holds up token by token: accuracy goes from {short:.3f} to {long:.3f}."
        # A probe explains the failure if it alone does half of the damage.
        if short - shifted > (short - long) / 2:
            return "It met positions that it never saw: a short example fails when moved there."
        if short - stretched > (short - long) / 2:
            return (
                "It met distances that it never saw: a short example survives a shift, "
                "but fails when its answers are moved that far back."
            )
        return (
            "Its attention is spread too thin: far positions and long distances alone do "
            "little harm, so the trouble is the number of keys that compete."
        )


@torch.inference_mode()
def diagnose(run: Run, length: int) -> Diagnosis:
    trained = run.config.train.length
    rungs = {round(trained * (length / trained) ** (rung / 5)) for rung in range(6)}
    ladder = [_measure(run, rung) for rung in sorted(rungs)]
    short, extra = examples(run, trained, 128), max(0, length - trained)
    shifts = sorted({round(extra * share) for share in np.linspace(0, 1, _SHIFTS)})
    few = examples(run, trained, 8)
    drift = torch.stack([_neighbour_score(run, _moved(few, shift, 0)) for shift in shifts])
    # The same few keys each time, so that only the positions differ from training.
    first_scored = trained - short.targets.shape[1]
    probes = {
        "short": _accuracy(run, short),
        "shifted": _accuracy(run, _moved(short, extra, 0)),
        "stretched": _accuracy(run, _moved(short, extra, first_scored)),
        "long": next(rung.accuracy for rung in ladder if rung.length == length),
    }
    return Diagnosis(ladder, shifts, drift, probes)


def examples(run: Run, length: int, count: int, first: int = 0) -> Batch:
    stream = testing(run.config.eval.seed)
    batch = held_out_batch(run.config, run.config.build_task(), length, stream, count, first)
    return batch.to(run.model.head.weight.device)


@torch.inference_mode()
def predictions(run: Run, batch: Batch) -> Tensor:
    """[B, Q], beside the batch's targets."""
    last = batch.targets.shape[1]
    return run.model(batch.tokens, positions=batch.positions, last=last).argmax(-1)


@torch.inference_mode()
def attention_maps(run: Run, length: int) -> Tensor:
    """[layers, H, rows, bins] for one example: evenly spaced queries, keys summed into bins."""
    size = min(length, _MAP_SIZE)
    queries = np.linspace(0, length - 1, size).round().astype(int).tolist()
    bins = torch.arange(length) * size // length
    maps = torch.zeros(run.config.model.layers, run.config.model.heads, size, size)
    for block in _blocks(run, examples(run, length, 1)):
        for row, query in enumerate(queries):
            weights = _logits_at(run, block, query).softmax(-1)[0].cpu()
            maps[block.layer, :, row].index_add_(1, bins[: query + 1], weights)
    return maps


def _blocks(run: Run, batch: Batch) -> Iterator[Block]:
    """Each layer's whole sequence, as attention gets it."""
    model = run.model
    residuals: list[Tensor] = []
    hooks = [
        layer.register_forward_pre_hook(lambda _, arguments: residuals.append(arguments[0]))
        for layer in model.layers
    ]
    try:
        model(batch.tokens, positions=batch.positions, last=1)
    finally:
        for hook in hooks:
            hook.remove()
    for index, layer in enumerate(model.layers):
        q, k, _, inputs = layer.project(residuals[index])
        yield open_block(q, k, model.encoding, index, batch.positions, inputs)


def _logits_at(run: Run, block: Block, query: int) -> Tensor:
    """[B, H, query + 1]"""
    part = block.part(slice(query, query + 1), slice(0, query + 1))
    return logits_of(part, run.model.encoding)[:, :, 0]


def _measure(run: Run, length: int) -> AtLength:
    task = run.config.build_task()
    batch = examples(run, length, max(2, _TOKENS_PER_LENGTH // length))
    scored = (batch.targets != UNSCORED).cpu().numpy()
    right = (predictions(run, batch) == batch.targets).cpu().numpy()
    offset = length - scored.shape[1]
    distances, right_at_distance = [], []
    for row, tokens in enumerate(batch.tokens.tolist()):
        for column in _spread(scored[row].nonzero()[0], _SOURCES_PER_EXAMPLE):
            if (source := task.source(tokens[: offset + column + 1])) is not None:
                distances.append(offset + column - source)
                right_at_distance.append(right[row, column])
    queries = [
        offset + column for column in _spread(np.flatnonzero(scored.any(0)), _ENTROPY_QUERIES)
    ]
    entropy = [
        torch.stack([_entropy(_logits_at(run, block, query)) for query in queries]).mean((0, 1))
        for block in _blocks(run, batch)
    ]
    return AtLength(
        length,
        offset + scored.nonzero()[1],
        right[scored],
        np.array(distances),
        np.array(right_at_distance),
        torch.stack(entropy).cpu(),
    )


def _entropy(logits: Tensor) -> Tensor:
    return torch.special.entr(logits.softmax(-1)).sum(-1)


def _spread(values: np.ndarray, most: int) -> list[int]:
    return values[:: -(-len(values) // most)].tolist()


def _moved(batch: Batch, shift: int, start: int) -> Batch:
    """The same tokens, with `shift` added to the positions from token `start` on."""
    order = torch.arange(batch.tokens.shape[1], device=batch.tokens.device)
    positions = order if batch.positions is None else batch.positions
    return replace(batch, positions=positions + shift * (order >= start))


def _accuracy(run: Run, batch: Batch) -> float:
    return tally(run.model, [batch]).token_accuracy


def _neighbour_score(run: Run, batch: Batch) -> Tensor:
    """[layers, H]"""
    queries = _spread(np.arange(1, batch.tokens.shape[1]), _ENTROPY_QUERIES)
    scores = [
        torch.stack([_logits_at(run, block, query)[..., -2] for query in queries]).mean((0, 1))
        for block in _blocks(run, batch)
    ]
    return torch.stack(scores).cpu()
