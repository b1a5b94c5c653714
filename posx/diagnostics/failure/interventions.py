"""Taking one cause of failure out of a long example, and leaving the rest of it as it is.

Each works through position ids and attention logits alone, so it names no encoding.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial

import torch
from torch import Tensor

from posx.diagnostics.failure import answers
from posx.diagnostics.failure.answers import NO_SOURCE, Answers, Progress
from posx.encodings.base import Block, Encoding
from posx.model.attention.dispatch import attend_block
from posx.model.attention.reference import logits_of, mix_values, open_block, weights_of
from posx.store.runs import TinyRun
from posx.tasks.streams import Stream
from posx.training.batches import Batch


class Cause(Enum):
    POSITIONS = "positions"
    DISTANCES = "distances"
    KEYS = "keys"


def distance_cap(encoding: Encoding) -> int:
    """Half of the longest trained distance, since training meets the longest ones only rarely."""
    return (encoding.sizes.max_distance + 1) // 2


def answer_without(
    run: TinyRun, batch: Batch, causes: Collection[Cause], progress: Progress
) -> Answers:
    keys = _FewerKeys.of(run, batch) if Cause.KEYS in causes else None
    attention = _Attention(run, batch, causes, keys, progress)
    if Cause.POSITIONS in causes:
        # Only `embed` reads these. Wrapping round keeps nearly all neighbours next to each other.
        wrapped = answers.positions_of(batch) % (run.model.encoding.sizes.max_position + 1)
        batch = replace(batch, positions=wrapped.expand_as(batch.tokens))

    def swap_attention(layer: int, arguments: tuple) -> tuple:
        return arguments[0], partial(attention, layer=layer), *arguments[2:]

    with answers.before_each_layer(run, swap_attention):
        return answers.answer(run, batch)


@dataclass(frozen=True)
class _FewerKeys:
    """Leaves each query as many keys as the last token of a training example has."""

    count: int
    sources: Tensor | None  # [B, T], or None if the task doesn't say where its answers stand
    draws: Tensor  # [B, T] in [0, 1)

    @classmethod
    def of(cls, run: TinyRun, batch: Batch) -> "_FewerKeys":
        found, device = answers.sources(run, batch), batch.tokens.device
        sources = torch.from_numpy(found).to(device) if (found != NO_SOURCE).any() else None
        draws = Stream("fewer keys", count=len(found)).uniform(found.shape[1])
        return cls(run.config.longest_trained, sources, torch.from_numpy(draws).float().to(device))

    def hide(self, block: Block, logits: Tensor) -> Tensor:
        """logits [B, H, Q, K], with -inf for the keys that are dropped."""
        if logits.shape[-1] <= self.count:
            return logits
        # With no source to go by, only the strongest keys are sure to hold what a head looks for.
        rank = logits if self.sources is None else self._rank(block, self.sources)
        kept = rank.topk(self.count, sorted=False).indices
        hidden = torch.ones_like(rank, dtype=torch.bool).scatter_(-1, kept, False)
        return logits.masked_fill(hidden, -torch.inf)

    def _rank(self, block: Block, sources: Tensor) -> Tensor:
        """[B, 1, Q, K]: first the keys that a short example also has, then the rest at random."""
        order = torch.arange(block.keys.stop, device=sources.device)
        back = order[block.queries, None] - order
        source, margin = sources[:, block.queries, None], max(1, self.count // 16)
        at_answer = (source != NO_SOURCE) & (order >= source - margin) & (order <= source + margin)
        needed = at_answer | (order < margin) | (back < max(2, self.count // 4))
        rank = needed + self.draws[:, None, block.keys]
        return rank.masked_fill_(back < 0, -1)[:, None]


@dataclass(frozen=True)
class _Attention:
    """Stands in for `attend`. It takes a few queries at a time, so memory is linear in length."""

    run: TinyRun
    batch: Batch
    causes: Collection[Cause]
    keys: _FewerKeys | None
    progress: Progress

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        inputs: Tensor,
        tokens: Tensor,
        sink: Tensor | None,
        layer: int,
    ) -> Tensor:
        """q [B, H, Q, d] and k, v [B, H, T, d] -> [B, H, Q, d]"""
        encoding, length = self.run.model.encoding.at_layer(layer), k.shape[2]
        open_here = partial(open_block, encoding=encoding, layer=layer, sink=sink)
        whole = open_here(q, k, positions=self.batch.positions, inputs=inputs, v=v, tokens=tokens)
        if encoding.overrides("replace_attention"):  # it has no logits to change
            return attend_block(whole, encoding, consecutive=False)
        capped, first = Cause.DISTANCES in self.causes, length - q.shape[2]
        rows = answers.rows_at_a_time(self.run, self.batch)
        if capped:
            rows = min(rows, max(1, distance_cap(encoding) // 4))
        out = torch.empty_like(q)
        # Last block first: each then fits in the memory that the one before it freed.
        for start in reversed(range(first, length, rows)):
            stop = min(start + rows, length)
            own, seen = slice(start - first, stop - first), slice(0, stop)
            if capped:
                block = open_here(
                    q[:, :, own],
                    k[:, :, seen],
                    positions=self._capped_positions(start, stop),
                    inputs=inputs[:, seen],
                    v=v[:, :, seen],
                    tokens=tokens[:, seen],
                )
            else:
                block = whole.part(slice(start, stop), seen)
            logits = logits_of(block, encoding)
            if self.keys:
                logits = self.keys.hide(block, logits)
            weights = weights_of(block, logits, encoding)
            out[:, :, own] = mix_values(block, weights, v[:, :, seen], encoding)
            done = length**2 - start**2
            self.progress((layer + done / (length**2 - first**2)) / len(self.run.model.layers))
        return encoding.adjust_output(whole, out)

    def _capped_positions(self, start: int, stop: int) -> Tensor:
        """[B|1, stop]: the positions as queries start..stop see them, with far keys moved up."""
        encoding, positions = self.run.model.encoding, answers.positions_of(self.batch)[:, :stop]
        positions = positions.maximum(positions[:, start, None] - distance_cap(encoding))
        if Cause.POSITIONS in self.causes:
            # With distances capped, all that these queries see fits into the trained range.
            positions = positions - (positions[:, -1:] - encoding.sizes.max_position).clamp(min=0)
        return positions
