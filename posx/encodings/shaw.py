from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from posx import limits
from posx.encodings.base import Block, Encoding, Sizes, of_layer
from posx.encodings.defaults import scaled_defaults
from posx.errors import OptionError


class Shaw(Encoding):
    """Adds a trained vector for each clipped distance to the key, and another to the value.

    Each layer has its own tables, which its heads share.
    """

    class Options(Encoding.Options):
        clip: int | None = Field(None, ge=1, le=limits.LENGTH)
        init_std: float = Field(1.0, ge=0)

    point = "query_key"
    relative = True
    learned = True
    paper = "Shaw et al. 2018, arXiv:1803.02155"
    cache_lookback = 0

    def __init__(self, options: Any, sizes: Sizes) -> None:
        super().__init__(options, sizes)
        self.constant_past = options.clip
        shape = (sizes.layers, options.clip + 1, sizes.head_width)
        self.key_table = nn.Parameter(options.init_std * torch.randn(shape))
        self.value_table = nn.Parameter(torch.zeros(shape))

    @classmethod
    def resolve(cls, options: Options, sizes: Sizes) -> dict[str, Any]:
        return {} if options.clip else scaled_defaults("shaw", sizes.train_length)

    @classmethod
    def check_training(cls, options: Any, sizes: Sizes) -> None:
        if options.clip > sizes.max_distance:
            untrained = f"distances {sizes.max_distance + 1}..{options.clip} stay untrained"
            raise OptionError("clip", f"{untrained}; use at most {sizes.max_distance}")

    # Both terms go through [B, H, Q, clip + 1], so no vector is ever made for a pair of tokens.

    def score(self, block: Block) -> Tensor:
        by_distance = block.q @ (
            of_layer(self.key_table, block.layer).T * self.sizes.head_width**-0.5
        )
        return _widened(by_distance).gather(-1, self._rows(block))

    def value(self, block: Block, weights: Tensor) -> Tensor:
        weights = _widened(weights)
        table = of_layer(self.value_table, block.layer)
        by_distance = weights.new_zeros(*weights.shape[:-1], self.options.clip + 1)
        by_distance = by_distance.scatter_add(-1, self._rows(block), weights)
        return by_distance.to(table.dtype) @ table

    def _rows(self, block: Block) -> Tensor:
        """[B, H, Q, K]"""
        return block.distance.clamp_max_(self.options.clip).expand(*block.q.shape[:3], -1)


def _widened(x: Tensor) -> Tensor:
    """CUDA's scatter_add, which is also gather's gradient, would round to bf16 at each addition."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
