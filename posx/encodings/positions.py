"""Position ids other than 0..T-1: the options `randomized` and `random_offset`, and coordinates."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from posx import limits
from posx.encodings.base import Sizes
from posx.errors import InputError, OptionError

OPTIONS = ("random_offset", "randomized")


def trained_range(options: Any, train_length: int) -> tuple[int, int]:
    """The highest position id that training uses, and the longest distance."""
    if options.random_offset and options.randomized:
        raise OptionError("randomized", "choose this or random_offset, not both")
    span = options.random_offset or options.randomized or train_length
    if span < train_length:
        raise OptionError(
            "random_offset" if options.random_offset else "randomized",
            f"this is how many positions training uses, so give {train_length} "
            "(train.length) or more",
        )
    return span - 1, (options.randomized or train_length) - 1


def stay_in_trained_range(options: Any) -> bool:
    """Whether a long example has the ids of training, so that there is nothing to stretch."""
    return bool(options.randomized)


def longest_input(options: Any) -> int:
    return options.randomized or limits.LENGTH


def are_drawn(options: Any, training: bool) -> bool:
    return bool(options.randomized or (options.random_offset and training))


def draw(options: Any, length: int, random: Any) -> NDArray[np.int64]:
    """[B, T], from a `Stream`."""
    if options.randomized:
        return np.sort(random.distinct(options.randomized, length), axis=1)
    return np.arange(length) + random.integers(options.random_offset - length + 1, 1)


def require_none_drawn(options: Any, training: bool) -> None:
    """For a caller that gives no ids, and so would get 0..T-1 without knowing."""
    if are_drawn(options, training):
        name = "randomized" if options.randomized else "random_offset"
        raise InputError(f"{name} stands for random position ids: draw them, and pass positions=")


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


def check_separators(name: str, sizes: Sizes, otherwise: str) -> None:
    """For an encoding that reads only the coordinates. `otherwise` is what it does with none."""
    if not sizes.separators:
        raise OptionError(
            "",
            f"{name} is given no separators, so it would {otherwise}; "
            "use a task that has some, or another encoding",
        )
