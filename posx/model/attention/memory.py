"""What a cache keeps for one step of one layer.

Padding is never kept. Each example's real tokens stand at the front of its row, so rows are full
to different lengths, and a new token is written in place after the last of its own row.
"""

from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from posx.encodings.base import State

REWINDABLE = 16  # tokens that are kept beyond a window, so that a cache can go back
_LEAST_SPARE = 16  # tokens of room after the last, so that a new one does not copy the old


@dataclass
class Memory:
    keep: int | None  # how many earlier tokens the step reads; None for all
    seen: list[int]  # the real tokens that each example has had
    dropped: list[int]  # how many of those the buffers no longer hold
    states: list[tuple[State, int] | None]  # of a recurrent layer, with each example's row in it
    padding: Tensor  # [B, n] on the CPU, up to the last call that had any
    length: int = 0  # tokens so far, padding included
    ids: Tensor | None = None  # [B, n] of all real tokens, once the caller has given any
    buffers: dict[str, Tensor] = field(default_factory=dict)  # each [B, room, ...]
    in_graph: bool = False  # autograd may hold on to the buffers

    @classmethod
    def empty(cls, batch: int, keep: int | None) -> "Memory":
        padding = torch.zeros(batch, 0, dtype=torch.bool, device="cpu")
        return cls(keep, [0] * batch, [0] * batch, [None] * batch, padding)

    @property
    def held(self) -> list[int]:
        return [seen - dropped for seen, dropped in zip(self.seen, self.dropped, strict=True)]

    def note_ids(self, positions: Tensor | None, like: Tensor) -> None:
        """For new tokens like [B, T, ...]. Without `positions`, ids go on from each row's last."""
        if positions is None and self.ids is None:
            return
        batch, count = like.shape[:2]
        steps = torch.arange(count, device=like.device)
        seen = torch.tensor(self.seen, device=like.device)[:, None]
        if self.ids is None:
            self.ids = torch.arange(max(self.seen), device=like.device).expand(batch, -1)
        ids = F.pad(self.ids.to(like.device), (0, max(self.seen) + count - self.ids.shape[1]))
        if positions is None:
            last = F.pad(ids, (1, 0), value=-1).gather(1, seen)
            positions = last + 1 + steps
        self.ids = ids.scatter(1, seen + steps, positions.expand(batch, count))

    def buffer_for(self, name: str, new: Tensor) -> Tensor:
        """One that can be written to, with room for these tokens [R, T, ...] after any row."""
        held = max(self.held)
        needed = held + new.shape[1]
        old = self.buffers.get(name)
        if old is not None and old.shape[1] >= needed and self._can_write(old, new):
            return old
        buffer = _zeros(new, len(self.seen), _with_spare(needed))
        if old is not None:
            buffer[:, : min(needed, old.shape[1])] = old[:, :needed]
        self.buffers[name] = buffer
        return buffer

    def _can_write(self, buffer: Tensor, new: Tensor) -> bool:
        if self.in_graph or torch.is_grad_enabled():
            return False
        if buffer.is_inference() and not torch.is_inference_mode_enabled():
            return False
        return buffer.dtype == new.dtype and buffer.device == new.device

    def advance(self, length: int, counts: list[int], mask: Tensor | None) -> None:
        """After a call of `length` tokens, of which `counts` were real. Until now, none counted."""
        if mask is not None:
            earlier = F.pad(self.padding.cpu(), (0, self.length - self.padding.shape[1]))
            self.padding = torch.cat([earlier, ~mask.cpu()], dim=1)
        self.length += length
        self.seen = [seen + count for seen, count in zip(self.seen, counts, strict=True)]
        self.in_graph = torch.is_grad_enabled()
        if self.keep and max(self.held) >= _with_spare(self.keep + REWINDABLE):
            self._drop_all_but(self.keep + REWINDABLE)

    def _drop_all_but(self, count: int) -> None:
        surplus = [max(0, held - count) for held in self.held]
        for name, old in self.buffers.items():
            rows = torch.arange(len(old), device=old.device)[:, None]
            first = torch.tensor(surplus, device=old.device)[:, None]
            buffer = _zeros(old, len(old), _with_spare(count))
            buffer[:, :count] = old[rows, first + torch.arange(count, device=old.device)]
            self.buffers[name] = buffer
        self.dropped = [a + b for a, b in zip(self.dropped, surplus, strict=True)]

    def seen_at(self, length: int) -> list[int]:
        """Each example's real tokens among the first `length`."""
        return (length - self.padding[:, :length].sum(1)).tolist()

    def why_not_back_to(self, length: int) -> str | None:
        for row, seen in enumerate(self.seen_at(length)):
            if self.states[row] and seen < self.seen[row]:
                return "a recurrent layer keeps only its latest state"
            if self.dropped[row] and seen - self.dropped[row] < (self.keep or 0):
                return (
                    "a layer that reads only its last tokens has dropped the ones that it would "
                    f"need; it can go back {REWINDABLE} from the furthest that it got"
                )
        return None

    def go_back_to(self, length: int) -> None:
        self.seen = self.seen_at(length)
        self.padding = self.padding[:, :length]
        self.length = length

    def of_rows(self, rows: list[int]) -> "Memory":
        """A copy that shares nothing that is written to."""
        return replace(
            self,
            seen=[self.seen[row] for row in rows],
            dropped=[self.dropped[row] for row in rows],
            states=[self.states[row] for row in rows],
            padding=self.padding[rows],
            ids=None if self.ids is None else self.ids[rows],
            buffers={name: buffer[rows] for name, buffer in self.buffers.items()},
        )


def _with_spare(tokens: int) -> int:
    return tokens + max(_LEAST_SPARE, tokens // 4)


def _zeros(like: Tensor, batch: int, room: int) -> Tensor:
    """[batch, room, ...]. Each head's tokens lie together in memory, as attention reads them."""
    if like.ndim == 4:
        return like.new_zeros(batch, like.shape[2], room, like.shape[3]).transpose(1, 2)
    return like.new_zeros(batch, room, *like.shape[2:])


@dataclass
class Group:
    """The R examples that a step takes in one call, and their earlier tokens."""

    memory: Memory
    rows: list[int]
    # How many earlier tokens each reads. None if that differs: they then get whole rows of the
    # buffers, and the step has to hide what lies past each one's end.
    earlier: int | None
    new_state: State | None = None

    def extend(self, name: str, new: Tensor) -> Tensor:
        """[R, T, ...] -> [R, earlier + T, ...]"""
        if self.memory.keep == 0:
            return new
        count = new.shape[1]
        buffer = self.memory.buffer_for(name, new)
        held = self._own(self.memory.held)
        if self.earlier is not None and min(held) == max(held):
            rows = self.index()
            buffer[rows, held[0] : held[0] + count] = new
            return buffer[rows, held[0] - self.earlier : held[0] + count]
        each = torch.tensor(self.rows, device=new.device)[:, None]
        buffer[each, _ranges(held, 0, count, new.device)] = new
        if self.earlier is None:
            return buffer[:, : max(held) + count]
        return buffer[each, _ranges(held, -self.earlier, count, new.device)]

    def index(self) -> slice | list[int]:
        """The rows, as a slice where they can be, since that copies nothing."""
        if self.rows[-1] - self.rows[0] == len(self.rows) - 1:
            return slice(self.rows[0], self.rows[-1] + 1)
        return self.rows

    def order(self, count: int, device: torch.device, with_earlier: bool) -> Tensor:
        """[R|1, n]: the places, among their example's real tokens, of `count` new tokens."""
        seen = self._own(self.memory.seen)
        if not with_earlier:
            return _ranges(seen, 0, count, device)
        if self.earlier is None:
            return _ranges(self.memory.dropped, 0, max(self.memory.held) + count, device)
        return _ranges(seen, -self.earlier, count, device)

    def ids(self, count: int, device: torch.device, with_earlier: bool) -> Tensor:
        """[R|1, n]: their position ids."""
        order = self.order(count, device, with_earlier)
        if self.memory.ids is None:
            return order
        ids = self.memory.ids[self.index()]
        return ids.gather(1, order.clamp(max=ids.shape[1] - 1).expand(len(ids), -1))

    def state(self) -> State | None:
        """Its examples share one, since they are grouped by it."""
        found = [entry for entry in self._own(self.memory.states) if entry]
        if not found:
            return None
        rows = [row for _, row in found]
        return tuple(part[rows] for part in found[0][0])

    def _own(self, by_row: list) -> list:
        return by_row if len(by_row) == len(self.rows) else [by_row[row] for row in self.rows]


def _ranges(origins: list[int], start: int, stop: int, device: torch.device) -> Tensor:
    """[R|1, stop - start]: each origin plus start..stop."""
    if min(origins) == max(origins):
        return torch.arange(origins[0] + start, origins[0] + stop, device=device)[None]
    return torch.tensor(origins, device=device)[:, None] + torch.arange(start, stop, device=device)
