"""Position ids other than 0..T-1: the options `randomized` and `random_offset`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from posx import limits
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
