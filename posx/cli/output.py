"""Results go to stdout, and everything else to stderr."""

import errno
import io
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TextIO

from posx.errors import say

if TYPE_CHECKING:
    from rich.console import Console

_json_stream: ContextVar[TextIO | None] = ContextVar("json_stream", default=None)


class _Outlet(io.FileIO):
    """Output that has nowhere to go is dropped, so that the command still writes its files."""

    error: OSError | None = None

    def write(self, content: Any) -> int:
        try:
            return super().write(content)
        except OSError as error:
            self.error = error
            return len(content)


@contextmanager
def guarded_streams() -> Iterator[list[OSError]]:
    """Afterwards the list has any failure to write results. A reader that has left is none."""
    failures: list[OSError] = []
    outlets = {}
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None or (sys.platform == "win32" and stream.isatty()):
            continue
        outlets[name] = _Outlet(stream.fileno(), "w", closefd=False)
        buffered = io.BufferedWriter(outlets[name])
        setattr(
            sys, name, io.TextIOWrapper(buffered, stream.encoding, "replace", line_buffering=True)
        )
    yield failures
    if "stdout" in outlets:
        sys.stdout.flush()
        if (error := outlets["stdout"].error) and error.errno not in (errno.EPIPE, errno.EIO):
            say(f"error: can't write the output: {error.strerror}")
            failures.append(error)


@contextmanager
def only_json_on_stdout() -> Iterator[None]:
    """Sends every other print, such as a plug-in's, to stderr."""
    token = _json_stream.set(sys.stdout)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        _json_stream.reset(token)


def print_json(value: Any, indent: int | None = None) -> None:
    print(json.dumps(value, allow_nan=False, indent=indent), file=_json_stream.get())


def stdout_console() -> "Console":
    """Takes no text as markup, so users' labels and paths stay as they are."""
    from rich.console import Console

    return Console(markup=False, highlight=False, emoji=False)
