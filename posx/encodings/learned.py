import math
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.func import debug_unwrap

from posx.encodings.base import Encoding, Sizes
from posx.encodings.positions import stay_in_trained_range


class Learned(Encoding):
    """Adds a trained vector for each position, as in BERT and GPT-2."""

    class Options(Encoding.Options):
        init_std: float = Field(0.1, ge=0)

    point = "embedding"
    learned = True
    paper = "Gehring et al. 2017, arXiv:1705.03122"
    note = "positions past the trained table get untrained rows"
    cache_lookback = 0

    seed: Tensor

    def __init__(self, options: Options, sizes: Sizes) -> None:
        super().__init__(options, sizes)
        self.register_buffer("seed", torch.randint(2**31, ()))
        rows = torch.empty(sizes.max_position + 1, sizes.width)
        self.table = nn.Parameter(
            rows if rows.is_meta else self._initial_rows(torch.arange(len(rows)))
        )

    def load_parent_state(self, state: dict[str, Tensor]) -> None:
        """At a greater length the table grows, by the untrained rows that scoring gave it."""
        self.seed.copy_(state["seed"])
        rows = self._initial_rows(torch.arange(len(self.table), device=self.table.device))
        rows[: len(state["table"])] = state["table"]
        super().load_parent_state({**state, "table": rows})

    def embed(self, x: Tensor, positions: Tensor) -> Tensor:
        return x + self.vectors(positions)

    def vectors(self, positions: Tensor) -> Tensor:
        """[...] -> [..., D]"""
        rows = self._rows(positions)
        last = self.sizes.max_position
        # Looking at the positions is free on the CPU, but would make the host wait for a GPU.
        # Unwrapped, they are those of all the runs in a stack.
        if positions.is_cpu and not is_compiling() and debug_unwrap(positions).max() <= last:
            return rows
        untrained = self._initial_rows(positions).to(rows.dtype)
        return torch.where(positions[..., None] > last, untrained, rows)

    def _last_trained_row(self) -> Tensor:
        """[]. A row after the last scored token gets no gradient, and so stays as it was drawn."""
        index = torch.arange(len(self.table), device=self.table.device)
        drawn = self._initial_rows(index).to(self.table.dtype)
        moved = ~torch.isclose(self.table, drawn, rtol=1e-4, atol=1e-7).all(-1)
        return torch.where(moved.any(), (index * moved).max(), self.sizes.max_position)

    def _rows(self, positions: Tensor) -> Tensor:
        return F.embedding(positions.clamp(max=self.sizes.max_position), self.table)

    def _initial_rows(self, positions: Tensor) -> Tensor:
        """[...] -> [..., D] normal values: a hash of seed, position and dimension."""
        dimensions = torch.arange(self.sizes.width, device=positions.device)
        bits = _hash32(_hash32(positions[..., None] ^ self.seed) ^ _hash32(dimensions + 1))
        uniform = ((bits >> 9) + 0.5) / 2**22 - 1  # strictly inside (-1, 1) in float32
        return self.options.init_std * math.sqrt(2) * torch.erfinv(uniform)


class Clamp(Learned):
    """A test-time method: repeats the last trained row."""

    @classmethod
    def applies_to(cls, trained: type[Encoding], options: Any) -> bool:
        return not stay_in_trained_range(options)

    def vectors(self, positions: Tensor) -> Tensor:
        return self._rows(positions.minimum(self._last_trained_row()))


class Interpolate(Clamp):
    """A test-time method: stretches the trained rows over the test length."""

    def vectors(self, positions: Tensor) -> Tensor:
        last = self._last_trained_row()
        # As many tokens go unread at the end of a long example as at the end of a short one.
        last_read = self.test_length - 1 - (self.sizes.max_position - last)
        places = (positions * (last / last_read.maximum(last).clamp(min=1))).minimum(last)
        below = places.long()
        share = (places - below)[..., None].to(self.table.dtype)
        return torch.lerp(self._rows(below), self._rows(below + 1), share)


def _hash32(x: Tensor) -> Tensor:
    for _ in range(2):
        x = ((x ^ (x >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
    return x ^ (x >> 16)
