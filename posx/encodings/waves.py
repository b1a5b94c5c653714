"""Angles and sinusoids, computed so that no precision setting can round a position."""

import torch
from torch import Tensor


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def without_autocast(x: Tensor) -> torch.autocast:
    return torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False)


def frequencies(width: int, base: float, device: torch.device) -> Tensor:
    """[ceil(width / 2)] of base^(-2c / width). Not a buffer, which `.to(bfloat16)` would round."""
    return base ** (torch.arange(0, width, 2, device=device, dtype=widest_float(device)) / -width)


def angles(positions: Tensor, rates: Tensor) -> Tensor:
    """[...] and [C] -> [..., C]. Elementwise, since a matmul may go through TF32 or autocast."""
    return positions[..., None].to(rates.dtype) * rates


def sinusoids(positions: Tensor, width: int, base: float) -> Tensor:
    """[...] -> [..., width] in float32: sines in the even dimensions, cosines in the odd."""
    angle = angles(positions, frequencies(width, base, positions.device))
    return torch.stack([angle.sin(), angle.cos()], dim=-1).flatten(-2)[..., :width].float()
