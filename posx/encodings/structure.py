"""Positions that follow the input's structure: separators cut a sequence into segments."""

from collections.abc import Sequence

import torch
from torch import Tensor

from posx.encodings import positions
from posx.encodings.base import Encoding, Sizes
from posx.errors import OptionError, warn


def coordinates(tokens: Tensor, separators: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """tokens [B, T] -> each one's column, its segment, and the previous segment's last column.

    All three are [B, T] and causal. The first token starts segment 0, and each later separator
    starts the next one:

        tokens    BOS  7  5  +  6  8  SEP  3
        column     0   1  2  0  1  2   0   1
        segment    0   0  0  1  1  1   2   2
        previous   0   0  0  2  2  2   2   2
    """
    order = torch.arange(tokens.shape[-1], device=tokens.device)
    starts = torch.zeros_like(tokens, dtype=torch.bool)
    for separator in separators:
        starts = starts | (tokens == separator)
    starts = starts & (order > 0)
    first = (order * starts).cummax(-1).values
    column = order - first
    return column, starts.cumsum(-1), column.gather(-1, (first - 1).clamp(min=0))


def check_separators(name: str, options: Encoding.Options, sizes: Sizes, otherwise: str) -> None:
    """For an encoding that reads only the coordinates. `otherwise` is what it does with none."""
    for key in positions.OPTIONS:
        if getattr(options, key):
            raise OptionError(key, f"{name} counts from separators, and reads no position ids")
    if not sizes.separators:
        warn(f"{name} is given no separators, so the input is one segment and it {otherwise}")
