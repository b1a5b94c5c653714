from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from posx.encodings.base import Block, Encoding, Sizes, of_layer
from posx.encodings.waves import sinusoids


class TransformerXL(Encoding):
    """Scores ((q + u).k + (q + v).(W sinusoid(r))) / sqrt(d), with no segment memory."""

    class Options(Encoding.Options):
        base: float = Field(10000, gt=1)

    point = "query_key"
    relative = True
    learned = True
    paper = "Dai et al. 2019, arXiv:1901.02860"
    cache_lookback = 0

    def __init__(self, options: Any, sizes: Sizes) -> None:
        super().__init__(options, sizes)
        self.wave_width = sizes.width + sizes.width % 2
        per_head = (sizes.layers, sizes.heads)
        self.u = nn.Parameter(torch.zeros(*per_head, 1, sizes.head_width))
        self.v = nn.Parameter(torch.zeros(*per_head, 1, sizes.head_width))
        weights = torch.randn(*per_head, sizes.head_width, self.wave_width)
        self.w = nn.Parameter(weights * self.wave_width**-0.5)

    def prepare(self, block: Block) -> Tensor:
        return sinusoids(block.positions, self.wave_width, self.options.base)[:, None]

    def score(self, block: Block) -> Tensor:
        waves = block.prepared.to(block.q.dtype)  # [B|1, 1, T, D]
        scale = self.sizes.head_width**-0.5
        on_waves = (
            (block.q + of_layer(self.v, block.layer)) @ of_layer(self.w, block.layer) * scale
        )  # [B, H, Q, D]
        on_sin = on_waves[..., 0::2]
        on_cos = on_waves[..., 1::2]
        sin = waves[:, :, block.queries, 0::2]
        cos = waves[:, :, block.queries, 1::2]
        # Expanding sin(i - j) and cos(i - j) leaves a dot product with the key's own sinusoid.
        rotated = torch.stack([on_cos * sin - on_sin * cos, on_sin * sin + on_cos * cos], dim=-1)
        by_position = rotated.flatten(-2) @ waves[:, :, block.keys].mT
        return by_position + (of_layer(self.u, block.layer) * scale) @ block.k.mT
