from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from posx.encodings.alibi import ALiBi
from posx.encodings.base import Encoding, Sizes
from posx.errors import OptionError


class BiasedHeads(Encoding.Options):
    """The options of an encoding that biases its first heads and leaves the rest with none."""

    biased_heads: int | None = Field(None, ge=1)

    def resolve(self, sizes: Sizes) -> dict[str, Any]:
        if self.biased_heads and self.biased_heads > sizes.heads:
            raise OptionError("biased_heads", f"use at most model.heads, which is {sizes.heads}")
        return {"biased_heads": self.biased_heads or max(1, sizes.heads // 2)}


class NAPE(ALiBi):
    """ALiBi with slopes 1, 1/2, 1/3, ... on half of the heads, and no encoding on the rest."""

    class Options(BiasedHeads):
        pass

    paper = "Vasylenko et al. 2025, arXiv:2506.16640"

    @classmethod
    def resolve(cls, options: Options, sizes: Sizes) -> dict[str, Any]:
        return options.resolve(sizes)

    def slopes(self, device: torch.device) -> Tensor:
        head = torch.arange(1, self.sizes.heads + 1, device=device)
        return (head <= self.options.biased_heads) / head
