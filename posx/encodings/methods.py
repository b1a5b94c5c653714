"""Test-time methods: classes whose hooks take the place of a trained encoding's."""

from collections.abc import Callable
from copy import copy
from functools import cache, partial
from typing import Any

from torch import Tensor

from posx.encodings import ENCODINGS
from posx.encodings.base import NO_OPTIONS, Encoding, copy_as

WINDOW = "window"  # the extension that every encoding has


def extend(encoding: Encoding, method: str | type[Encoding], length: int, trained: int) -> Encoding:
    """The encoding at a test length, after training at `trained`. It is itself left as it was."""
    if isinstance(method, str):
        if method == WINDOW and method not in encoding.extensions:
            return _InEveryLayer(encoding, partial(_narrowed, trained))
        return encoding.extended(method, length)
    if (target := target_of(method)) is Encoding:
        return _InEveryLayer(encoding, partial(_under_method, method, length))
    parts = [part for part in encoding.modules() if isinstance(part, target)]
    changed, twins = copy_as(encoding, {part: combined(method, type(part)) for part in parts})
    for part, twin in zip(parts, twins, strict=True):
        _hand_over(part, twin, method, length)
    return changed


def target_of(method: type[Encoding]) -> type[Encoding]:
    """The built-in class that a method is written for. Encoding itself stands for any."""
    built_in = set(ENCODINGS.values())
    return next((base for base in method.__mro__ if base in built_in), Encoding)


def combined(method: Any, trained: Any) -> Any:
    """A class with the method's hooks, whose `super()` reaches the trained encoding's."""
    return method if issubclass(method, trained) else _joined(method, trained)


@cache
def _joined(method: Any, trained: Any) -> Any:
    return type(method.__name__, (method, trained), {})


def _under_method(method: type[Encoding], length: int, trained: Encoding) -> Encoding:
    """It shares the trained parameters."""
    kind = combined(method, type(trained))
    twin = kind.__new__(kind)
    vars(twin).update(vars(trained))
    _hand_over(trained, twin, method, length)
    return twin


def _hand_over(trained: Encoding, twin: Encoding, method: type[Encoding], length: int) -> None:
    """The twin keeps only those claims of speed that the method's hooks leave true."""
    own = method.__mro__[: method.__mro__.index(target_of(method))]
    defined = {name for kind in own for name in vars(kind)}
    if defined & {"score", "value"}:
        by_distance = trained.distance_only or not trained.overrides("score")
        twin.distance_only, twin.constant_past = method.distance_only and by_distance, None
    vars(twin).update(
        cache_lookback=None if method.cache_lookback != 0 else trained.cache_lookback,
        turns_keys_once=method.turns_keys_once and trained.turns_keys_once,
        test_length=length,
    )


def _narrowed(window: int, trained: Encoding) -> Encoding:
    twin = copy(trained)
    twin.attention_window = min(window, trained.attention_window or window)
    return twin


class _InEveryLayer(Encoding):
    """A change that also reaches the layers in which the encoding does nothing."""

    def __init__(self, trained: Encoding, change: Callable[[Encoding], Encoding]) -> None:
        super().__init__(NO_OPTIONS, trained.sizes)
        self.trained, self.change = trained, change
        self.cache_lookback = change(trained).cache_lookback

    def overrides(self, hook: str) -> bool:
        return self.change(self.trained).overrides(hook)

    def embed(self, x: Tensor, positions: Tensor) -> Tensor:
        return self.change(self.trained).embed(x, positions)

    def embed_tokens(self, x: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:
        return self.change(self.trained).embed_tokens(x, positions, tokens)

    def at_layer(self, layer: int) -> Encoding:
        return self.change(self.trained.at_layer(layer))
