"""Cached decoding and padding, which no encoding has to know of.

A step that reads earlier tokens only ever sees unpadded examples. Without a cache, real tokens move
to the front, where the causal mask hides the padding from them. With one, the examples that have
had equally many real tokens form a group, which has a memory of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor, nn

from posx.encodings.base import State
from posx.errors import InputError

_LEAST_SPARE = 16  # tokens


class _Held(NamedTuple):
    buffer: Tensor  # with room after `stop`, so that a new token does not copy the old ones
    dim: int
    start: int
    stop: int


@dataclass
class Memory:
    """What one step has kept of some examples' earlier tokens."""

    seen: int = 0
    last_ids: Tensor | None = None  # [B, 1], once the caller has given position ids
    state: State | None = None
    held: dict[str, _Held] = field(default_factory=dict)

    def extend(self, name: str, new: Tensor, keep: int | None, dim: int = 1) -> Tensor:
        """The earlier tokens and then the new ones. Of those it keeps the last `keep`, or all."""
        whole, count = new, new.shape[dim]
        if name in self.held:
            buffer, _, start, stop = self.held[name]
            if stop + count <= buffer.shape[dim] and _is_writable(buffer):
                buffer.narrow(dim, stop, count).copy_(new)
                stop += count
                first = start if keep is None else max(start, stop - keep)
                self.held[name] = _Held(buffer, dim, first, stop)
                return buffer.narrow(dim, start, stop - start)
            whole = torch.cat([buffer.narrow(dim, start, stop - start), new], dim)
        length = whole.shape[dim]
        kept, shape = length if keep is None else min(keep, length), list(whole.shape)
        shape[dim] = 0 if torch.is_grad_enabled() else max(_LEAST_SPARE, kept // 4)
        buffer = torch.cat([whole.narrow(dim, length - kept, kept), whole.new_empty(shape)], dim)
        self.held[name] = _Held(buffer, dim, 0, kept)
        return whole

    def of(self, rows: list[int]) -> "Memory":
        return Memory(
            self.seen,
            None if self.last_ids is None else self.last_ids[rows],
            self.state and tuple(part[rows] for part in self.state),
            {name: held._replace(buffer=held.buffer[rows]) for name, held in self.held.items()},
        )


def _is_writable(buffer: Tensor) -> bool:
    frozen = buffer.is_inference() and not torch.is_inference_mode_enabled()
    return not (frozen or torch.is_grad_enabled())


class Cache:
    """The earlier tokens of one batch, for every layer that it is passed to."""

    def __init__(self) -> None:
        self._batch: int | None = None
        # By module and step: the rows of each group of examples, and their memory.
        self._groups: dict[tuple[int, str], list[tuple[list[int], Memory]]] = {}

    @property
    def nbytes(self) -> int:
        memories = [memory for groups in self._groups.values() for _, memory in groups]
        buffers = [held.buffer for memory in memories for held in memory.held.values()]
        return sum(x.nbytes for x in (*buffers, *(x for m in memories for x in m.state or ())))

    def _regroup(self, key: tuple[int, str], counts: list[int]) -> list[tuple[list[int], Memory]]:
        """So that the examples of a group all bring equally many new tokens."""
        if self._batch not in (None, len(counts)):
            raise InputError(
                f"this cache holds a batch of {self._batch}, and x has {len(counts)} examples; "
                "start a new posx.Cache() for each batch"
            )
        self._batch = len(counts)
        if key in self._groups and min(counts) == max(counts):
            return self._groups[key]
        groups = []
        for rows, memory in self._groups.get(key) or [(list(range(len(counts))), Memory())]:
            alike: dict[int, list[int]] = {}
            for place, row in enumerate(rows):
                alike.setdefault(counts[row], []).append(place)
            for places in alike.values():
                own = memory if len(alike) == 1 else memory.of(places)
                groups.append(([rows[place] for place in places], own))
        self._groups[key] = groups
        return groups


# Takes unpadded tokens, and tensors [B, T, ...] for them, and returns [B, T, ...].
Step = Callable[..., Tensor]


@dataclass
class NewTokens:
    """The tokens of one call."""

    positions: Tensor | None = None  # [T] or [B, T]; by default they count the real tokens
    tokens: Tensor | None = None  # [B, T]
    mask: Tensor | None = None  # [B, T], False on padding
    cache: Cache | None = None
    memory: Memory | None = None  # within a step

    def run(self, owner: nn.Module, name: str, step: Step, *tensors: Tensor) -> Tensor:
        """`step` on the real tokens. The result is 0 on padding."""
        if self.mask is None:
            if self.cache is None:
                return step(self, *tensors)
            batch, length = tensors[0].shape[:2]
            return self._in_groups((id(owner), name), step, tensors, [length] * batch)
        order = (~self.mask).to(torch.uint8).argsort(dim=1, stable=True)
        real = self.mask.gather(1, order)

        def to_front(x: Tensor) -> Tensor:
            return _picked(x, order, real)

        packed, tensors = self._changed(to_front, order.shape), tuple(map(to_front, tensors))
        if self.cache is None:
            out = step(packed, *tensors)
        else:
            out = packed._in_groups((id(owner), name), step, tensors, real.sum(1).tolist())
        return _picked(out, order.argsort(dim=1), self.mask)

    def run_local(
        self,
        owner: nn.Module,
        name: str,
        mix: Callable[[Tensor], Tensor],
        x: Tensor,
        keep: int | None,
    ) -> Tensor:
        """For a causal function of x [B, T, C] alone, which reads `keep` tokens back."""

        def step(new: NewTokens, x: Tensor) -> Tensor:
            return mix(new.with_earlier("x", x, keep))[:, -x.shape[1] :]

        return self.run(owner, name, step, x)

    def with_earlier(self, name: str, new: Tensor, keep: int | None, dim: int = 1) -> Tensor:
        if self.memory is None or keep == 0:
            return new
        return self.memory.extend(name, new, keep, dim)

    def tokens_with_earlier(self, keep: int | None) -> Tensor | None:
        return None if self.tokens is None else self.with_earlier("tokens", self.tokens, keep)

    @property
    def consecutive(self) -> bool:
        """Whether the ids are known to count the tokens."""
        return self.positions is None and (self.memory is None or self.memory.last_ids is None)

    def position_ids(self, x: Tensor, count: int, keep: int | None = 0) -> Tensor:
        """[T] or [B, T] for `count` new tokens of a batch like x, after the earlier ones kept."""
        memory = self.memory
        seen = memory.seen if memory else 0
        earlier = seen if keep is None else min(keep, seen)
        if self.consecutive:
            return torch.arange(seen - earlier, seen + count, device=x.device)
        if self.positions is not None:
            ids = self.positions
        else:
            assert memory and memory.last_ids is not None
            ids = memory.last_ids + 1 + torch.arange(count, device=x.device)
        if memory is None or keep == 0:
            return ids
        if earlier and "ids" not in memory.held:  # the first call that gives any
            counted = torch.arange(seen - earlier, seen, device=x.device)
            memory.extend("ids", counted.expand(len(x), -1), keep)
        return memory.extend("ids", ids.expand(len(x), -1), keep)

    def _changed(self, change: Callable[[Tensor], Tensor], shape: torch.Size) -> "NewTokens":
        positions, tokens = (
            None if x is None else change(x.expand(shape)) for x in (self.positions, self.tokens)
        )
        return NewTokens(positions, tokens, None, self.cache)

    def _in_groups(
        self, key: tuple[int, str], step: Step, tensors: tuple[Tensor, ...], counts: list[int]
    ) -> Tensor:
        """Each example's first `counts` tokens are real."""
        assert self.cache is not None
        groups, like = self.cache._regroup(key, counts), tensors[0]
        if len(groups) == 1 and counts[0] == like.shape[1]:
            return self._remembering(groups[0][1], step, tensors)
        out = None
        for rows, memory in groups:
            if count := counts[rows[0]]:
                own = itemgetter((rows, slice(count)))
                part = self._changed(own, like.shape[:2])
                found = part._remembering(memory, step, tuple(map(own, tensors)))
                out = found.new_zeros(*like.shape[:2], *found.shape[2:]) if out is None else out
                out[rows, :count] = found
        return torch.zeros_like(like) if out is None else out

    def _remembering(self, memory: Memory, step: Step, tensors: tuple[Tensor, ...]) -> Tensor:
        new, (batch, count) = (
            NewTokens(self.positions, self.tokens, memory=memory),
            tensors[0].shape[:2],
        )
        out = step(new, *tensors)
        if not new.consecutive:
            memory.last_ids = new.position_ids(out, count).expand(batch, -1)[:, -1:].clone()
        memory.seen += count
        return out


def _picked(x: Tensor, order: Tensor, real: Tensor) -> Tensor:
    """x [B, T, ...] in this order [B, T], with zeros where a token is not real."""
    shape = (*order.shape, *[1] * (x.ndim - 2))
    return x.gather(1, order.view(shape).expand_as(x)).masked_fill(~real.view(shape), 0)
