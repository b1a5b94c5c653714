import math

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from posx.encodings.base import Encoding, Sizes


class Learned(Encoding):
    """Adds a trained vector for each position, as in BERT and GPT-2."""

    class Options(Encoding.Options):
        init_std: float = Field(0.1, ge=0)

    point = "embedding"
    learned = True
    paper = "Gehring et al. 2017, arXiv:1705.03122"
    note = "positions past the trained table get untrained rows"
    extensions = ("clamp", "interpolate")

    seed: Tensor

    def __init__(self, options: Options, sizes: Sizes) -> None:
        super().__init__(options, sizes)
        self.register_buffer("seed", torch.randint(2**31, ()))
        self.table = nn.Parameter(self._initial_rows(torch.arange(sizes.max_position + 1)))

    def embed(self, x: Tensor, positions: Tensor) -> Tensor:
        last = self.sizes.max_position
        if self.extension and self.extension.method == "interpolate":
            places = positions * (last / max(last, self.extension.length - 1))
            below = places.long()
            share = (places - below)[..., None].to(self.table.dtype)
            return x + torch.lerp(self._rows(below), self._rows(below + 1), share)
        rows = self._rows(positions)
        # Looking at the positions is free on the CPU, but would make the host wait for a GPU.
        if self.extension or (positions.is_cpu and positions.max() <= last):
            return x + rows
        untrained = self._initial_rows(positions).to(rows.dtype)
        return x + torch.where(positions[..., None] > last, untrained, rows)

    def _rows(self, positions: Tensor) -> Tensor:
        return F.embedding(positions.clamp(max=self.sizes.max_position), self.table)

    def _initial_rows(self, positions: Tensor) -> Tensor:
        """[...] -> [..., D] normal values: a hash of seed, position and dimension."""
        dimensions = torch.arange(self.sizes.width, device=positions.device)
        bits = _hash32(_hash32(positions[..., None] ^ self.seed) ^ _hash32(dimensions + 1))
        uniform = ((bits >> 9) + 0.5) / 2**22 - 1  # strictly inside (-1, 1) in float32
        return self.options.init_std * math.sqrt(2) * torch.erfinv(uniform)


def _hash32(x: Tensor) -> Tensor:
    for _ in range(2):
        x = ((x ^ (x >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
    return x ^ (x >> 16)
