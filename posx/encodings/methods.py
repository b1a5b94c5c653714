"""Test-time methods: classes whose hooks take the place of a trained encoding's."""

from collections.abc import Callable
from copy import copy, deepcopy
from functools import cache
from typing import Any

from torch import Tensor

from posx.encodings import ENCODINGS
from posx.encodings.base import NO_OPTIONS, Encoding

WINDOW = "window"  # the extension that every encoding has


def extend(encoding: Encoding, method: str | type[Encoding], length: int, trained: int) -> Encoding:
    """The encoding at a test length, after training at `trained`. It is itself left as it was."""
    if isinstance(method, str):
        if method == WINDOW and method not in encoding.extensions:
            return _InEveryLayer(encoding, lambda part: _narrow(part, trained))
        return encoding.extended(method, length)
    if (target := target_of(method)) is Encoding:
        return _InEveryLayer(encoding, lambda part: mix_in(method, part, length))
    changed = deepcopy(encoding)
    for part in changed.modules():
        if isinstance(part, target):
            mix_in(method, part, length)
    return changed


def target_of(method: type[Encoding]) -> type[Encoding]:
    """The built-in class that a method is written for. Encoding itself stands for any."""
    built_in = set(ENCODINGS.values())
    return next((base for base in method.__mro__ if base in built_in), Encoding)


def mix_in(method: type[Encoding], encoding: Encoding, length: int) -> None:
    """In place. The trained parameters stay, and the method's `super()` reaches the old hooks."""
    own = method.__mro__[: method.__mro__.index(target_of(method))]
    defined = {name for kind in own for name in vars(kind)}
    if defined & {"score", "value"}:
        by_distance = encoding.distance_only or not encoding.overrides("score")
        encoding.distance_only, encoding.constant_past = method.distance_only and by_distance, None
    encoding.__class__ = _combined(method, type(encoding))  # type: ignore[arg-type]
    encoding.test_length = length


@cache
def _combined(method: Any, trained: Any) -> Any:
    return method if issubclass(method, trained) else type(method.__name__, (method, trained), {})


def _narrow(encoding: Encoding, window: int) -> None:
    encoding.attention_window = min(window, encoding.attention_window or window)


class _InEveryLayer(Encoding):
    """A change that also reaches the layers in which the encoding does nothing."""

    def __init__(self, trained: Encoding, change: Callable[[Encoding], None]) -> None:
        super().__init__(NO_OPTIONS, trained.sizes)
        self.trained, self.change = trained, change

    def _changed(self, encoding: Encoding) -> Encoding:
        self.change(changed := copy(encoding))
        return changed

    def overrides(self, hook: str) -> bool:
        return self._changed(self.trained).overrides(hook)

    def embed(self, x: Tensor, positions: Tensor) -> Tensor:
        return self._changed(self.trained).embed(x, positions)

    def at_layer(self, layer: int) -> Encoding:
        return self._changed(self.trained.at_layer(layer))
