"""Cached decoding and padding, which no encoding has to know of.

A step that reads earlier tokens never sees padding before a real token: the real ones move to the
front, where the causal mask hides the rest from them. With a cache, a step takes together the
examples that read equally many earlier tokens, or all examples if it can mask them itself.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from posx.encodings.base import Encoding
from posx.errors import InputError
from posx.model.attention.memory import Group, Memory

_SAMPLED_WEIGHTS = 8  # of each parameter, by which a saved cache knows its layers again


@dataclass(frozen=True)
class Step:
    """Something that a module does to its tokens, for which a cache keeps a memory."""

    owner: nn.Module
    name: str
    encoding: Encoding | None
    keep: int | None  # how many earlier tokens it reads; None for all
    recurrent: bool = False
    masks_rows: bool = False  # it can take examples that have had different numbers of tokens

    def signature(self) -> str:
        """Its settings, and some of its weights."""
        facts: list[Any] = [self.name, self.keep, self.owner.extra_repr()]
        for part in self.encoding.modules() if self.encoding else ():
            if isinstance(part, Encoding):
                options = {k: v for k, v in vars(part.options).items() if k != "parts"}
                method = [getattr(part, key, None) for key in ("test_length", "method_options")]
                facts += [type(part).__name__, options, part.sizes, *method]
        for parameter in self.owner.parameters():
            stride = 1 + parameter.numel() // _SAMPLED_WEIGHTS
            facts.append(parameter.detach().flatten()[::stride].tolist())
        return repr(facts)


class Cache:
    """The earlier tokens of one batch, for every layer of one model."""

    def __init__(self) -> None:
        self._memories: list[Memory] = []  # in the order in which the model runs its steps
        self._steps: dict[tuple[nn.Module, str], tuple[int, Step]] = {}  # with each one's index
        self._unclaimed: list[str] = []  # the signatures of a copy's steps, until they have run

    @property
    def length(self) -> int:
        """The tokens so far, padding included."""
        return max((memory.length for memory in self._memories), default=0)

    @property
    def nbytes(self) -> int:
        tensors = {buffer for memory in self._memories for buffer in memory.buffers.values()}
        for memory in self._memories:
            tensors.update(part for entry in memory.states if entry for part in entry[0])
        return sum(tensor.nbytes for tensor in tensors)

    def reorder(self, rows: Sequence[int] | Tensor) -> None:
        """Example n becomes what example `rows[n]` was. Rows may repeat, or leave some out."""
        chosen = rows.tolist() if hasattr(rows, "tolist") else rows
        if not isinstance(chosen, Sequence) or not chosen or not all(map(_is_whole, chosen)):
            raise InputError(f"reorder takes a list of row numbers, not {rows!r}")
        batch = len(self._memories[0].seen) if self._memories else None
        if batch and not 0 <= min(chosen) <= max(chosen) < batch:
            raise InputError(f"this cache has rows 0 to {batch - 1}, not {list(chosen)}")
        self._memories = [memory.of_rows(list(map(int, chosen))) for memory in self._memories]

    def rewind(self, count: int) -> None:
        """Forgets the last `count` tokens, padding included. If it can't, nothing changes."""
        count = count.tolist() if isinstance(count, Tensor) else count
        if not _is_whole(count) or not 0 <= count <= self.length:
            raise InputError(f"this cache can rewind 0 to {self.length} tokens, not {count!r}")
        length = self.length - int(count)
        ahead = [memory for memory in self._memories if memory.length > length]
        for memory in ahead:
            if reason := memory.why_not_back_to(length):
                raise InputError(
                    f"can't rewind {count}: {reason}. To go back, keep a copy.deepcopy(cache)"
                )
        for memory in ahead:
            memory.go_back_to(length)

    def __getstate__(self) -> dict[str, Any]:
        """Without the model. Its layers claim their memories again as they next run."""
        signatures = [step.signature() for _, step in self._steps.values()] + self._unclaimed
        return {"_memories": self._memories, "_steps": {}, "_unclaimed": signatures}

    def __deepcopy__(self, memo: dict | None = None) -> "Cache":
        copy = Cache()
        vars(copy).update(self.__getstate__())
        copy._memories = [m.of_rows(list(range(len(m.seen)))) for m in self._memories]
        return copy

    __copy__ = __deepcopy__  # a shallow copy would write into this one's buffers

    def _memory_for(self, step: Step, batch: int, count: int) -> Memory:
        """For a call with `count` new tokens."""
        if torch._C._current_graph_task_id() != -1:
            raise InputError(
                "activation checkpointing runs a layer again in the backward pass, which would "
                "add its tokens to the cache twice; pass no cache to a checkpointed layer"
            )
        if self._memories and len(self._memories[0].seen) != batch:
            raise InputError(
                f"this cache holds a batch of {len(self._memories[0].seen)}, and x has {batch} "
                "examples; choose rows with cache.reorder, or start a new posx.Cache()"
            )
        if (step.owner, step.name) not in self._steps:
            self._admit(step, batch, count)
        index, known = self._steps[step.owner, step.name]
        memory = self._memories[index]
        if known.encoding is not step.encoding:
            raise InputError("the layer's encoding has changed; start a new posx.Cache()")
        # The first step of a pass finds all steps level, and each later one is behind it.
        first = self._memories[0]
        if memory is first:
            in_step = all(other.length == memory.length for other in self._memories)
        else:
            in_step = memory.length + count == first.length
        if not in_step:
            raise InputError(
                "this cache's layers have seen different tokens: a call failed half way, a layer "
                "was skipped or run twice, or it is another model's; start a new posx.Cache()"
            )
        return memory

    def _admit(self, step: Step, batch: int, count: int) -> None:
        if self._unclaimed:
            if step.signature() != self._unclaimed[0]:
                raise InputError(
                    "this cache was filled by a layer with other weights or settings; "
                    "load it with its own model, or start a new posx.Cache()"
                )
            del self._unclaimed[0]
        elif any(memory.length != count for memory in self._memories):
            raise InputError(
                "this layer has not seen the cache's earlier tokens; start a new posx.Cache(), or "
                "give a rebuilt model copy.deepcopy(cache)"
            )
        else:
            self._memories.append(Memory.empty(batch, step.keep))
        self._steps[step.owner, step.name] = len(self._steps), step


torch.serialization.add_safe_globals([Cache, Memory])  # so that torch.load opens a saved cache


def _is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


@dataclass
class NewTokens:
    """The tokens of one call."""

    positions: Tensor | None = None  # [T] or [B|1, T]; by default they count the real tokens
    tokens: Tensor | None = None  # [B, T]
    mask: Tensor | None = None  # [B, T], False on padding
    cache: Cache | None = None
    group: Group | None = None  # within a step, in place of the cache

    def run(self, step: Step, work: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """Calls `work` on tokens that have any padding last, and on `tensors` [B, T, ...] for them.

        Those must be finite on padding, where the result is 0.
        """
        mask = self.mask
        if self.cache is not None and mask is not None and mask.all():
            return replace(self, mask=None).run(step, work, *tensors)
        if mask is None:
            return self._in_groups(step, work, tensors, None)
        order = (~mask).to(torch.uint8).argsort(dim=1, stable=True)
        real = mask.gather(1, order)
        moved = self._changed(lambda x: _picked(x.expand_as(order), order, real))
        tensors = tuple(_picked(x, order) for x in tensors)
        out = moved._in_groups(step, work, tensors, mask)
        return _picked(out, order.argsort(dim=1), mask)

    def run_local(self, step: Step, mix: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """For a causal function of x [B, T, C] alone."""

        def work(new: NewTokens, x: Tensor) -> Tensor:
            return mix(new.with_earlier("x", x))[:, -x.shape[1] :]

        return self.run(step, work, x)

    def with_earlier(self, name: str, new: Tensor) -> Tensor:
        """[B, T, ...] after the earlier tokens that the step reads."""
        return new if self.group is None else self.group.extend(name, new)

    def tokens_with_earlier(self) -> Tensor | None:
        """None unless they were given in every call."""
        if self.group is not None and self.group.memory.keep != 0:
            memory = self.group.memory
            if self.tokens is None or (memory.length and "tokens" not in memory.buffers):
                memory.buffers.pop("tokens", None)
                return None
        return None if self.tokens is None else self.with_earlier("tokens", self.tokens)

    @property
    def consecutive(self) -> bool:
        """Whether the ids are known to count the tokens."""
        return self.positions is None and (self.group is None or self.group.memory.ids is None)

    def position_ids(self, count: int, device: torch.device, with_earlier: bool = False) -> Tensor:
        """[T] or [B, T], for `count` new tokens."""
        if self.group is not None:
            return self.group.ids(count, device, with_earlier).squeeze(0)
        return torch.arange(count, device=device) if self.positions is None else self.positions

    def _changed(self, change: Callable[[Tensor], Tensor]) -> "NewTokens":
        given = (self.positions, self.tokens, self.mask)
        positions, tokens, mask = (None if x is None else change(x) for x in given)
        return NewTokens(positions, tokens, mask, self.cache)

    def _in_groups(
        self,
        step: Step,
        work: Callable[..., Tensor],
        tensors: tuple[Tensor, ...],
        given_mask: Tensor | None,
    ) -> Tensor:
        """The result has the shape of the last tensor."""
        if self.cache is None:
            return work(self, *tensors)
        batch, length = tensors[0].shape[:2]
        counts = [length] * batch if given_mask is None else given_mask.sum(1).tolist()
        memory = self.cache._memory_for(step, batch, length)
        memory.note_ids(self.positions, tensors[0])
        groups = _grouped(step, memory, counts)
        out = None
        for group in groups:
            # A recurrent state must not take in the padding.
            count = counts[group.rows[0]] if step.recurrent else length
            if len(group.rows) == batch and count == length:
                out = work(NewTokens(None, self.tokens, self.mask, None, group), *tensors)
            elif count:
                own = (group.index(), slice(count))
                part = replace(self, positions=None)._changed(itemgetter(own))
                found = work(replace(part, cache=None, group=group), *(x[own] for x in tensors))
                if out is None:
                    out = found.new_zeros(batch, tensors[-1].shape[1], *found.shape[2:])
                out[own] = found
        for group in groups:
            for place, row in enumerate(group.rows):
                if group.new_state is not None:
                    memory.states[row] = group.new_state, place
        memory.advance(length, counts, given_mask)
        return torch.zeros_like(tensors[-1]) if out is None else out


def _grouped(step: Step, memory: Memory, counts: list[int]) -> list[Group]:
    alike = defaultdict(list)
    for row, held in enumerate(memory.held):
        key: tuple[int, ...] = (held if step.keep is None else min(held, step.keep),)
        if step.recurrent:
            entry = memory.states[row]
            key += (counts[row], id(entry and entry[0]))
        alike[key].append(row)
    if len(alike) > 1 and step.masks_rows:
        return [Group(memory, list(range(len(counts))), None)]
    return [Group(memory, rows, key[0]) for key, rows in alike.items()]


def _picked(x: Tensor, order: Tensor, real: Tensor | None = None) -> Tensor:
    """x [B, T, ...] in this order [B, T], with zeros where a token is not `real`."""
    batch, length = order.shape
    places = order + length * torch.arange(batch, device=order.device)[:, None]
    picked = x.flatten(0, 1).index_select(0, places.flatten())
    if real is not None:
        picked.masked_fill_(~real.reshape(-1, *[1] * (x.ndim - 2)), 0)
    return picked.view(x.shape)
