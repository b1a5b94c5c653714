"""The built-in test-time methods for RoPE."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from posx.encodings.base import Block, Encoding
from posx.encodings.positions import stay_in_trained_range
from posx.encodings.rope import RoPE
from posx.encodings.waves import frequencies


class Scaling(RoPE):
    """Changes the frequencies by how much longer the test is than training."""

    @classmethod
    def applies_to(cls, trained: type[Encoding], options: Any) -> bool:
        return not stay_in_trained_range(options)

    def stretch(self) -> float:
        return max(1.0, self.test_length / (self.sizes.max_distance + 1))


class Linear(Scaling):
    """Divides the frequencies by the stretch."""

    def rates_and_gain(self, device: torch.device) -> tuple[Tensor, float]:
        rates, gain = super().rates_and_gain(device)
        return rates / self.stretch(), gain


class NTK(Scaling):
    """Multiplies the base by stretch^(d / (d - 2))."""

    def rates_and_gain(self, device: torch.device) -> tuple[Tensor, float]:
        rates, gain = super().rates_and_gain(device)
        width = self.rotated_width
        base = self.options.base * self.stretch() ** (width / max(width - 2, 1))
        own_scales = rates / frequencies(width, self.options.base, device)
        return own_scales * frequencies(width, base, device), gain


class YaRN(Scaling):
    """Keeps the pairs that rotate 32 times in training, and slows those that don't rotate once."""

    def rates_and_gain(self, device: torch.device) -> tuple[Tensor, float]:
        rates, gain = super().rates_and_gain(device)
        fast = max(math.floor(self._pair_with(32)), 0)
        slow = min(math.ceil(self._pair_with(1)), self.rotated_width - 1)
        pairs = torch.arange(len(rates), device=device, dtype=rates.dtype)
        ramp = ((pairs - fast) / max(slow - fast, 1e-3)).clamp(0, 1)
        stretch = self.stretch()
        return torch.lerp(rates, rates / stretch, ramp), gain * (0.1 * math.log(stretch) + 1)

    def _pair_with(self, rotations: int) -> float:
        period = (self.sizes.max_distance + 1) / (2 * math.pi * rotations)
        return self.rotated_width * math.log(period) / (2 * math.log(self.options.base))


class FarPositions(RoPE):
    """Keeps the true positions of a query and a key that are near, and moves those that are far."""

    cache_lookback = 0

    def near(self) -> int:
        """The distance from which a key is far."""
        raise NotImplementedError

    def far_positions(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """[B|1, T] -> where each token stands as a query and as a key, when they are far apart."""
        raise NotImplementedError

    @classmethod
    def applies_to(cls, trained: type[Encoding], options: Any) -> bool:
        # It undoes the rotation, which it can't do for a subclass that has changed it.
        hooks = ("query_key", "prepare", "replace_product")
        plain = all(getattr(trained, hook) is getattr(RoPE, hook) for hook in hooks)
        return plain and not stay_in_trained_range(options)

    def prepare(self, block: Block) -> tuple[Tensor, Tensor, int]:
        """Rotates the rotated q [B, H, Q, d] and k [B, H, T, d] on to their far positions."""
        as_query, as_key = self.far_positions(block.positions)
        q, _ = self.query_key(replace(block, positions=as_query - block.positions))
        _, k = self.query_key(replace(block, positions=as_key - block.positions))
        return q, k, block.queries.start

    def replace_product(self, block: Block) -> Tensor:
        q, k, first = block.prepared
        q = q[:, :, block.queries.start - first : block.queries.stop - first]
        far = q @ k[:, :, block.keys].mT
        return torch.where(block.distance < self.near(), block.q @ block.k.mT, far)

    def far_product(self, block: Block) -> tuple[int, Tensor, Tensor]:
        q, k, _ = block.prepared
        return self.near(), q, k


class ReRoPE(FarPositions):
    """Caps distances at half of the training length (Su 2023, github.com/bojone/rerope)."""

    def near(self) -> int:
        return (self.sizes.max_distance + 1) // 2

    def far_positions(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        return torch.full_like(positions, self.near()), torch.zeros_like(positions)
