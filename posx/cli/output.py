"""Results go to stdout, and everything else to stderr."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TextIO

if TYPE_CHECKING:
    from rich.console import Console

_json_stream: ContextVar[TextIO | None] = ContextVar("json_stream", default=None)


def say(text: str) -> None:
    with suppress(OSError):  # a dropped terminal must not fail a run
        print(text, file=sys.stderr, flush=True)


@contextmanager
def only_json_on_stdout() -> Iterator[None]:
    """Sends every other print, such as a plug-in's, to stderr."""
    token = _json_stream.set(sys.stdout)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        _json_stream.reset(token)


def print_json(value: Any) -> None:
    print(json.dumps(value, allow_nan=False), file=_json_stream.get())


def stdout_console() -> "Console":
    """Takes no text as markup, so users' labels and paths stay as they are."""
    from rich.console import Console

    return Console(markup=False, highlight=False, emoji=False)
