from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from posx.encodings.base import Block, Encoding, Sizes
from posx.encodings.waves import angles, frequencies
from posx.errors import OptionError


class RoPE(Encoding):
    """Rotates pair c of each query and key by i / base^(2c/d)."""

    class Options(Encoding.Options):
        base: float = Field(10000, gt=1)
        layout: Literal["interleaved", "half"] = "interleaved"
        fraction: float = Field(1, gt=0, le=1)
        proportion: float | None = Field(None, gt=0, lt=1)  # p-RoPE: the slowest pairs stay still

    point = "query_key"
    relative = True
    paper = "Su et al. 2021, arXiv:2104.09864"
    cache_lookback = 0
    turns_keys_once = True

    def __init__(self, options: Options, sizes: Sizes) -> None:
        super().__init__(options, sizes)
        self.rotated_width = int(sizes.head_width * options.fraction)

    @classmethod
    def resolve(cls, options: Options, sizes: Sizes) -> dict[str, Any]:
        rotated = int(sizes.head_width * options.fraction)
        if rotated % 2 or not rotated:
            raise OptionError(
                "fraction" if options.fraction < 1 else "",
                f"RoPE rotates pairs, but would get {rotated} of each head's {sizes.head_width} "
                "dimensions; change model.width, model.heads or fraction to make that even",
            )
        if options.proportion and not int(options.proportion * rotated // 2):
            raise OptionError("proportion", f"none of the {rotated // 2} pairs would rotate")
        return {}

    def query_key(self, block: Block) -> tuple[Tensor, Tensor]:
        rates, gain = self.rates_and_gain(block.q.device)
        each = rotors(block.positions, rates)
        if gain != 1:
            each = each * gain
        return self._rotate(block.q, each[:, :, block.queries]), self._rotate(block.k, each)

    def rates_and_gain(self, device: torch.device) -> tuple[Tensor, float]:
        """The frequencies [d/2], and the factor on each of q and k."""
        rates = self.trained_rates(device)
        if self.options.proportion:
            kept = int(self.options.proportion * self.rotated_width // 2)
            rates = rates * (torch.arange(len(rates), device=device) < kept)
        return rates, 1.0

    def trained_rates(self, device: torch.device) -> Tensor:
        """[d/2], before any pair is held still."""
        return frequencies(self.rotated_width, self.options.base, device)

    def _rotate(self, x: Tensor, rotors: Tensor) -> Tensor:
        if x.shape[-1] > self.rotated_width:
            rotated = self._rotate(x[..., : self.rotated_width], rotors)
            return torch.cat([rotated, x[..., self.rotated_width :]], dim=-1)
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        if self.options.layout == "half":
            pairs = torch.complex(*wide.chunk(2, dim=-1)) * rotors
            return torch.cat([pairs.real, pairs.imag], dim=-1).to(x.dtype)
        # The model keeps tokens before heads in memory, so in that order this copies nothing.
        by_token = wide.transpose(1, 2).contiguous().unflatten(-1, (-1, 2))
        pairs = torch.view_as_complex(by_token).transpose(1, 2) * rotors
        return torch.view_as_real(pairs).flatten(-2).to(x.dtype)


def rotors(positions: Tensor, rates: Tensor) -> Tensor:
    """[B|1, T] and [d/2] -> [B|1, 1, T, d/2] complex numbers of length 1."""
    angle = angles(positions[:, None], rates)
    return torch.complex(angle.cos().float(), angle.sin().float())
