"""Looking inside a trained model's attention, a query at a time."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from posx.diagnostics import answers
from posx.diagnostics.answers import Answers, Progress
from posx.encodings.base import Block
from posx.model.reference import logits_of, open_block, weights_of
from posx.store.runs import Run
from posx.training.batches import Batch

_MAP_SIZE = 256
_QUERIES = 32  # of each example, for a mean


@torch.inference_mode()
def attention_maps(run: Run, length: int) -> Tensor:
    """[layers, H, rows, bins] for one example: evenly spaced queries, keys summed into bins."""
    Progress(f"Mapping attention at length {length:,}", length)
    size, batch = min(length, _MAP_SIZE), answers.examples(run, length, 1)
    bins = torch.arange(length) * size // length
    maps = torch.zeros(run.config.model.layers, run.config.model.heads, size, size)
    _, blocks = observe(run, replace(batch, targets=batch.targets[:, -1:]))
    for block in blocks:
        for row, query in enumerate(answers.spread(np.arange(length), size)):
            weights = _weights_at(run, block, query)[0].cpu()
            maps[block.layer, :, row].index_add_(1, bins[: query + 1], weights)
    return maps


def observe(run: Run, batch: Batch) -> tuple[Answers, Iterator[Block]]:
    """The model's answers, and each layer's whole sequence as attention got it."""
    model = run.model
    residuals: list[Tensor] = []
    with answers.before_each_layer(run, lambda _, arguments: residuals.append(arguments[0])):
        found = answers.answer(run, batch)

    def blocks() -> Iterator[Block]:
        for index, layer in enumerate(model.layers):
            q, k, _, inputs = layer.project(residuals[index])
            yield open_block(q, k, model.encoding.at_layer(index), index, batch.positions, inputs)

    return found, blocks()


def entropy_at(run: Run, block: Block, scored: np.ndarray) -> Tensor:
    """[H], in nats: the mean over a sample of the scored tokens [B, Q]."""
    offset = block.keys.stop - scored.shape[1]
    entropies = []
    for column in answers.spread(np.flatnonzero(scored.any(0)), _QUERIES):
        weights = _weights_at(run, block, offset + column)
        entropies.append(torch.special.entr(weights).sum(-1).cpu()[scored[:, column].tolist()])
    return torch.cat(entropies).mean(0)


def neighbour_score(run: Run, batch: Batch) -> Tensor:
    """[layers, H]: the mean logit of the previous token."""
    queries = answers.spread(np.arange(1, batch.tokens.shape[1]), _QUERIES)
    scores = [
        torch.stack([_logits_at(run, block, query)[..., -2] for query in queries]).mean((0, 1))
        for block in observe(run, batch)[1]
    ]
    return torch.stack(scores).cpu()


def _logits_at(run: Run, block: Block, query: int) -> Tensor:
    """[B, H, query + 1]"""
    part = block.part(slice(query, query + 1), slice(0, query + 1))
    return logits_of(part, run.model.encoding.at_layer(block.layer))[:, :, 0]


def _weights_at(run: Run, block: Block, query: int) -> Tensor:
    """[B, H, query + 1]"""
    part = block.part(slice(query, query + 1), slice(0, query + 1))
    encoding = run.model.encoding.at_layer(block.layer)
    return weights_of(part, logits_of(part, encoding), encoding)[:, :, 0]
