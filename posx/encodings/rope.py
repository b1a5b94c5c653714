import math
from dataclasses import replace
from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from posx.encodings.base import Block, Encoding, Sizes
from posx.encodings.methods import combined
from posx.encodings.positions import stay_in_trained_range
from posx.encodings.waves import angles, frequencies
from posx.errors import OptionError

_REROPE_HOOKS = ("query_key", "prepare", "replace_product")


class RoPE(Encoding):
    """Turns pair c of each query and key by i / base^(2c/d)."""

    class Options(Encoding.Options):
        base: float = Field(10000, gt=1)
        layout: Literal["interleaved", "half"] = "interleaved"
        fraction: float = Field(1, gt=0, le=1)
        proportion: float | None = Field(None, gt=0, lt=1)  # p-RoPE: the slowest pairs stay still

    point = "query_key"
    relative = True
    paper = "Su et al. 2021, arXiv:2104.09864"
    extensions = ("linear", "ntk", "yarn", "rerope")
    cache_lookback = 0
    turns_keys_once = True

    def __init__(self, options: Options, sizes: Sizes) -> None:
        super().__init__(options, sizes)
        self.turned_width = int(sizes.head_width * options.fraction)

    @classmethod
    def resolve(cls, options: Options, sizes: Sizes) -> dict[str, Any]:
        turned = int(sizes.head_width * options.fraction)
        if turned % 2 or not turned:
            raise OptionError(
                "fraction" if options.fraction < 1 else "",
                f"RoPE turns pairs, but would get {turned} of each head's {sizes.head_width} "
                "dimensions; change model.width, model.heads or fraction to make that even",
            )
        if options.proportion and not int(options.proportion * turned // 2):
            raise OptionError("proportion", f"this turns none of the {turned // 2} pairs; raise it")
        return {}

    @classmethod
    def applicable_extensions(cls, options: Options) -> tuple[str, ...]:
        if stay_in_trained_range(options):
            return ()
        # ReRoPE undoes the rotation, which it can't do for a subclass that has changed it.
        plain = all(getattr(cls, hook) is getattr(RoPE, hook) for hook in _REROPE_HOOKS)
        return tuple(method for method in cls.extensions if plain or method != "rerope")

    def class_under(self, method: str) -> type[Encoding]:
        return combined(ReRoPE, type(self)) if method == "rerope" else type(self)

    def query_key(self, block: Block) -> tuple[Tensor, Tensor]:
        rates, gain = self.rates_and_gain(block.q.device)
        turns = angles(block.positions[:, None], rates)  # [B|1, 1, T, d/2]
        rotors = torch.complex(turns.cos().float(), turns.sin().float())
        rotors = rotors if gain == 1 else rotors * gain
        return self._turn(block.q, rotors[:, :, block.queries]), self._turn(block.k, rotors)

    def rates_and_gain(self, device: torch.device) -> tuple[Tensor, float]:
        """The frequencies [d/2], and the factor on each of q and k, under any extension."""
        rates, gain = self._whole_spectrum(device)
        if self.options.proportion:
            kept = int(self.options.proportion * self.turned_width // 2)
            rates = rates * (torch.arange(len(rates), device=device) < kept)
        return rates, gain

    def _whole_spectrum(self, device: torch.device) -> tuple[Tensor, float]:
        width, base = self.turned_width, self.options.base
        rates = frequencies(width, base, device)
        if self.extension is None or self.extension.method == "rerope":
            return rates, 1.0
        trained = self.sizes.max_distance + 1
        stretch = max(1.0, self.extension.length / trained)
        if self.extension.method == "linear":
            return rates / stretch, 1.0
        if self.extension.method == "ntk":
            return frequencies(width, base * stretch ** (width / max(width - 2, 1)), device), 1.0

        # YaRN keeps pairs that turn 32 times in training, and slows those that turn less than once.
        def pair_with(turns: int) -> float:
            return width * math.log(trained / (2 * math.pi * turns)) / (2 * math.log(base))

        fast, slow = max(math.floor(pair_with(32)), 0), min(math.ceil(pair_with(1)), width - 1)
        pairs = torch.arange(width // 2, device=device, dtype=rates.dtype)
        ramp = ((pairs - fast) / max(slow - fast, 1e-3)).clamp(0, 1)
        return torch.lerp(rates, rates / stretch, ramp), 0.1 * math.log(stretch) + 1

    def _turn(self, x: Tensor, rotors: Tensor) -> Tensor:
        if x.shape[-1] > self.turned_width:
            turned = self._turn(x[..., : self.turned_width], rotors)
            return torch.cat([turned, x[..., self.turned_width :]], dim=-1)
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        if self.options.layout == "half":
            pairs = torch.complex(*wide.chunk(2, dim=-1)) * rotors
            return torch.cat([pairs.real, pairs.imag], dim=-1).to(x.dtype)
        # The model keeps tokens before heads in memory, so in that order this copies nothing.
        by_token = wide.transpose(1, 2).contiguous().unflatten(-1, (-1, 2))
        pairs = torch.view_as_complex(by_token).transpose(1, 2) * rotors
        return torch.view_as_real(pairs).flatten(-2).to(x.dtype)


class ReRoPE(Encoding):
    """A test-time method: RoPE at distance min(r, L / 2) (Su 2023, github.com/bojone/rerope)."""

    def prepare(self, block: Block) -> tuple[Tensor, Tensor, int]:
        """Turns the turned queries [B, H, Q, d] on to the cap, and the keys [B, H, T, d] to 0."""
        q, _ = self.query_key(replace(block, positions=self._cap() - block.positions))
        _, k = self.query_key(replace(block, positions=-block.positions))
        return q, k, block.queries.start

    def replace_product(self, block: Block) -> Tensor:
        q, k, first = block.prepared
        far = q[:, :, block.queries.start - first : block.queries.stop - first]
        return torch.where(
            block.distance < self._cap(), block.q @ block.k.mT, far @ k[:, :, block.keys].mT
        )

    def far_product(self, block: Block) -> tuple[int, Tensor, Tensor]:
        q, k, _ = block.prepared
        return self._cap(), q, k

    def _cap(self) -> int:
        return (self.sizes.max_distance + 1) // 2
