"""Positions that follow the input's structure: separators cut a sequence into segments."""

from collections.abc import Sequence

import torch
from torch import Tensor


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
