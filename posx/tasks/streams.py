"""Random numbers that depend only on a name and an example's index.

Each number is a hash (SplitMix64's finaliser) of its coordinates. So an example is the same at any
batch size, on any device and under any version of NumPy or torch, and resuming needs no state.
"""

import hashlib
from copy import copy

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
SPLITS = ("train", "validation", "test")
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def derive_seed(*name: object) -> int:
    """A 63-bit seed for the stream of this name."""
    hashed = hashlib.blake2b("/".join(map(str, name)).encode(), digest_size=8).digest()
    return int.from_bytes(hashed, "little") >> 1


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


class Stream:
    """Draws for `count` examples at once. Each method returns [count, columns] fresh values."""

    def __init__(self, *name: object, count: int = 1, first: int = 0) -> None:
        self.name = name
        self.first = first
        self.count = count
        # Which part of its data a task must draw these examples from.
        self.split = str(name[0]) if name and name[0] in SPLITS else "train"
        indices = np.arange(first, first + count, dtype=np.uint64)[:, None]
        self._keys = _mix(indices * _GOLDEN + np.uint64(derive_seed(*name)))
        self._draws = 0

    def uniform(self, columns: int) -> NDArray[np.float64]:
        """Floats in [0, 1)."""
        return (self._next_bits(columns) >> np.uint64(11)) * 2.0**-53

    def integers(self, high: int, columns: int) -> Integers:
        """Integers in [0, high), with replacement."""
        return (self._next_bits(columns) % np.uint64(high)).astype(np.int64)

    def distinct(self, high: int, columns: int) -> Integers:
        """Integers in [0, high), without replacement, in random order."""
        if columns > high:
            raise ValueError(f"can't draw {columns} distinct values from {high}")
        if high <= max(256, 4 * columns):
            return np.argsort(self._next_bits(high), axis=1)[:, :columns]
        # Redraw the repeats. All rounds count as one draw, or an example's later values
        # would depend on how many rounds the other examples of its batch needed.
        bits = self._next_bits(columns)
        while True:
            values = (bits % np.uint64(high)).astype(np.int64)
            order = np.argsort(values, axis=1, kind="stable")
            rows, ranks = np.nonzero(np.diff(np.take_along_axis(values, order, 1)) == 0)
            if not len(rows):
                return values
            repeats = rows, order[rows, ranks + 1]
            bits[repeats] = _mix(bits[repeats] + _GOLDEN)

    def _next_bits(self, columns: int) -> NDArray[np.uint64]:
        self._draws += 1
        counters = np.arange(columns, dtype=np.uint64) + np.uint64(self._draws << 32)
        return _mix(self._keys + counters * _GOLDEN)


def joined(streams: list[Stream]) -> Stream:
    """One stream with the examples of all of these, none of which has drawn yet."""
    whole = copy(streams[0])
    whole._keys = np.concatenate([stream._keys for stream in streams])
    whole.count = len(whole._keys)
    return whole
