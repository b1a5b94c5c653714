from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from posx.encodings.base import Block, Encoding, Sizes, block_tokens
from posx.encodings.positions import check_separators, coordinates
from posx.encodings.waves import angles, frequencies
from posx.errors import OptionError


class RoPE2D(Encoding):
    """RoPE by column on the first half of a head's pairs, and by segment on the second.

    In each half, pair c rotates by coordinate / base^(4c/d). Dimension i pairs with i + d/2.
    """

    class Options(Encoding.Options):
        base: float = Field(100, gt=1)  # as in the authors' synthetic experiments

    point = "query_key"
    relative = True
    ignores_positions = True
    paper = "Wen et al. 2026, arXiv:2607.16072"
    note = "told where the task's separators are"

    @classmethod
    def resolve(cls, options: Options, sizes: Sizes) -> dict[str, Any]:
        if sizes.head_width % 4:
            raise OptionError(
                "",
                f"rope_2d rotates pairs on two axes, but each head has {sizes.head_width} "
                "dimensions; change model.width or model.heads to make that a multiple of 4",
            )
        return {}

    @classmethod
    def check_training(cls, options: Any, sizes: Sizes) -> None:
        check_separators("rope_2d", sizes, "be RoPE on half of each head")

    def query_key(self, block: Block) -> tuple[Tensor, Tensor]:
        column, segment, _ = coordinates(block_tokens(block, "rope_2d"), self.sizes.separators)
        rates = frequencies(self.sizes.head_width // 2, self.options.base, block.q.device)
        angle = torch.cat([angles(column, rates), angles(segment, rates)], dim=-1)[:, None]
        cos = angle.cos().float()  # [B, 1, T, d/2]
        sin = angle.sin().float()
        return _rotate(block.q, cos, sin, block.queries), _rotate(block.k, cos, sin, block.keys)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, tokens: slice) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    cos = cos[:, :, tokens]
    sin = sin[:, :, tokens]
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1).to(x.dtype)
