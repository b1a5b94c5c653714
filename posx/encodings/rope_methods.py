"""The built-in test-time methods for RoPE. L is the training length, and T the test length."""

import math
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from posx import limits, options
from posx.encodings.base import Block, Encoding
from posx.encodings.positions import stay_in_trained_range
from posx.encodings.rope import RoPE, rotors
from posx.encodings.waves import frequencies


class Scaling(RoPE):
    """Slows the frequencies by a factor, which is T / L unless it is given."""

    class Options(options.Options):
        factor: float | None = Field(None, ge=1, le=limits.LENGTH)

    @classmethod
    def applies_to(cls, trained: type[Encoding], options: Any) -> bool:
        return not stay_in_trained_range(options)

    def stretch(self) -> float:
        return max(1.0, self.test_length / (self.sizes.max_distance + 1))

    def scaling_factor(self) -> float:
        return self.method_options["factor"] or self.stretch()

    def rotations(self, rates: Tensor) -> Tensor:
        """How often each pair rotates in training."""
        return rates * (self.sizes.max_distance + 1) / (2 * math.pi)


class Linear(Scaling):
    """Divides the frequencies by the factor."""

    def rates_and_gain(self, device: torch.device) -> tuple[Tensor, float]:
        rates, gain = super().rates_and_gain(device)
        return rates / self.scaling_factor(), gain


class NTK(Scaling):
    """Multiplies the base by factor^(d / (d - 2))."""

    def rates_and_gain(self, device: torch.device) -> tuple[Tensor, float]:
        rates, gain = super().rates_and_gain(device)
        return rates * frequencies(self.rotated_width, self.base_factor(), device), gain

    def base_factor(self) -> float:
        return self.scaling_factor() ** (self.rotated_width / max(self.rotated_width - 2, 1))


class Dynamic(NTK):
    """transformers' dynamic NTK, for a pass of T tokens. It changes nothing up to L."""

    def base_factor(self) -> float:
        factor = self.scaling_factor() * (self.stretch() - 1) + 1
        return factor ** (self.rotated_width / max(self.rotated_width - 2, 1))


class YaRN(Scaling):
    """Keeps the pairs that rotate 32 times in training, and slows those that don't rotate once."""

    def rates_and_gain(self, device: torch.device) -> tuple[Tensor, float]:
        rates, gain = super().rates_and_gain(device)
        width = self.rotated_width
        # As in transformers, the ramp may end past the last pair, so the spectrum goes on.
        trained = self.trained_rates(device)
        further = trained[-1] * frequencies(width, self.options.base, device)[1:]
        rotations = self.rotations(torch.cat([trained, further]))
        fast = ((rotations >= 32).sum() - 1).clamp(min=0)
        slow = (rotations > 1).sum()
        pairs = torch.arange(len(rates), device=device, dtype=rates.dtype)
        ramp = ((pairs - fast) / (slow - fast).clamp(min=1)).clamp(0, 1)
        factor = self.scaling_factor()
        return torch.lerp(rates, rates / factor, ramp), gain * (0.1 * math.log(factor) + 1)


class Llama3(Scaling):
    """Keeps the pairs that rotate 4 times in training, and slows those that don't rotate once."""

    def rates_and_gain(self, device: torch.device) -> tuple[Tensor, float]:
        rates, gain = super().rates_and_gain(device)
        kept = ((self.rotations(rates) - 1) / (4 - 1)).clamp(0, 1)
        return torch.lerp(rates / self.scaling_factor(), rates, kept), gain


class FarPositions(RoPE):
    """Keeps the true positions of a query and a key that are near, and moves those that are far."""

    class Options(options.Options):
        near: int | None = Field(None, ge=1, le=limits.LENGTH)

    cache_lookback = 0
    near_divisor: int  # by default, `near` is L divided by this

    def near(self) -> int:
        """The distance from which a key is far."""
        default = max(1, (self.sizes.max_distance + 1) // self.near_divisor)
        return self.method_options["near"] or default

    def far_positions(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """[B|1, T] -> where each token stands as a query and as a key, when they are far apart."""
        return torch.full_like(positions, self.near()), torch.zeros_like(positions)

    @classmethod
    def applies_to(cls, trained: type[Encoding], options: Any) -> bool:
        # It undoes the rotation, which it can't do for a subclass that has changed it.
        hooks = ("query_key", "prepare", "replace_product")
        plain = all(getattr(trained, hook) is getattr(RoPE, hook) for hook in hooks)
        return plain and not stay_in_trained_range(options)

    def prepare(self, block: Block) -> tuple[Tensor, Tensor, int]:
        """Rotates the rotated q [B, H, Q, d] and k [B, H, T, d] on to their far positions."""
        rates, _ = self.rates_and_gain(block.q.device)
        as_query, as_key = self.far_positions(block.positions)
        q = self._rotate(block.q, rotors((as_query - block.positions)[:, block.queries], rates))
        k = self._rotate(block.k, rotors(as_key - block.positions, rates))
        return q, k, block.queries.start

    def replace_product(self, block: Block) -> Tensor:
        q, k, first = block.prepared
        q = q[:, :, block.queries.start - first : block.queries.stop - first]
        return self.choose(block, block.q @ block.k.mT, q @ k[:, :, block.keys].mT)

    def choose(self, block: Block, near: Tensor, far: Tensor) -> Tensor:
        """Each pair's product [B, H, Q, K], from those at true positions and at far ones."""
        return torch.where(block.distance < self.near(), near, far)

    def far_product(self, block: Block) -> tuple[int, Tensor, Tensor]:
        q, k, _ = block.prepared
        return self.near(), q, k


class ReRoPE(FarPositions):
    """Caps distances at `near` (Su 2023, github.com/bojone/rerope)."""

    near_divisor = 2


class SelfExtend(FarPositions):
    """Far tokens share positions in groups, which start at `near` (Jin et al. 2024)."""

    class Options(FarPositions.Options):
        group: int | None = Field(None, ge=1, le=limits.LENGTH)

    near_divisor = 4

    def far_positions(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        group = self.method_options["group"] or self._least_group()
        grouped = positions // group
        return grouped + self.near() - self.near() // group, grouped

    def _least_group(self) -> int:
        """That keeps every distance below L."""
        room = self.sizes.max_distance - self.near()
        span = self.test_length - 1
        group = max(1, (span - self.near()) // (room + 1))
        while span // group - self.near() // group > room:
            group += 1
        return group


class JetLong(FarPositions):
    """Far tokens share positions in groups of T / L (Tang et al. 2026, arXiv:2607.07740)."""

    near_divisor = 16

    def far_positions(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        grouped = positions // math.ceil(self.test_length / (self.sizes.max_distance + 1))
        return grouped, grouped


class WindowWithSinks(FarPositions):
    """The first tokens stay visible past the window, at the window's own distance."""

    class Options(options.Options):
        size: int | None = Field(None, ge=1, le=limits.LENGTH)
        sinks: int = Field(0, ge=0, le=limits.LENGTH)

    @classmethod
    def applies_to(cls, trained: type[Encoding], options: Any) -> bool:
        # A log-length scale would count the hidden keys.
        log_scaled = options.log_scale or options.fixed_log_scale
        return super().applies_to(trained, options) and not log_scaled

    def near(self) -> int:
        return self.method_options["size"] or self.trained_length

    def choose(self, block: Block, near: Tensor, far: Tensor) -> Tensor:
        is_sink = block.key_positions < self.method_options["sinks"]
        return super().choose(block, near, far.masked_fill(~is_sink, -torch.inf))

    def far_product(self, block: Block) -> tuple[int, Tensor, Tensor]:
        near, q, k = super().far_product(block)
        return near, q, k[:, :, : int((block.positions[0] < self.method_options["sinks"]).sum())]
