"""What the caller of a forward pass can ask of attention, without passing it through the model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from torch.compiler import is_compiling


@dataclass(frozen=True)
class AttentionContext:
    share: float = 1  # of the usual size of a block, for when memory is short
    # Gets the query-key pairs of each block as it ends, so that a long pass can report and stop.
    on_block: Callable[[int], None] = lambda pairs: None
    fused: bool = True  # under vmap, fused kernels lack gradients or misread masks


_USUAL = AttentionContext()
_CONTEXT = ContextVar("attention", default=_USUAL)


def current() -> AttentionContext:
    return _USUAL if is_compiling() else _CONTEXT.get()  # which the compiler can't trace


@contextmanager
def attention_context(**changes: Any) -> Iterator[None]:
    token = _CONTEXT.set(replace(current(), **changes))
    try:
        yield
    finally:
        _CONTEXT.reset(token)
