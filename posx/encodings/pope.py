import math
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from posx.encodings.base import Block, Encoding, Sizes, of_layer
from posx.encodings.waves import angles, frequencies


class PoPE(Encoding):
    """Content gives each channel a length, softplus(x), and position alone gives its angle."""

    class Options(Encoding.Options):
        base: float = Field(10000, gt=1)

    point = "query_key"
    relative = True
    learned = True
    paper = "Gopalakrishnan et al. 2025, arXiv:2509.10534"
    cache_lookback = 0

    def __init__(self, options: Any, sizes: Sizes) -> None:
        super().__init__(options, sizes)
        self.delta = nn.Parameter(torch.zeros(sizes.layers, sizes.heads, 1, sizes.head_width))

    def query_key(self, block: Block) -> tuple[Tensor, Tensor]:
        rates = frequencies(2 * self.sizes.head_width, self.options.base, block.q.device)
        angle = (angles(block.positions[:, None], rates) % math.tau).float()  # [B|1, 1, T, d]
        delta = of_layer(self.delta, block.layer).clamp(-math.tau, 0)
        # Attention divides by the square root of the width that it gets, which is now 2d.
        q = _polar(block.q, angle[:, :, block.queries]) * math.sqrt(2)
        return q, _polar(block.k, angle + delta)


def _polar(x: Tensor, angle: Tensor) -> Tensor:
    """[B, H, T, d] -> [B, H, T, 2d]"""
    lengths = F.softplus(x.float())
    return torch.cat([lengths * angle.cos(), lengths * angle.sin()], dim=-1).to(x.dtype)
