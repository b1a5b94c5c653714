"""Results go to stdout, and everything else to stderr."""

import json
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.console import Console


def say(text: str) -> None:
    with suppress(OSError):  # a dropped terminal must not fail a run
        print(text, file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    print(json.dumps(value, allow_nan=False))


def stdout_console() -> "Console":
    """Takes no text as markup, so users' labels and paths stay as they are."""
    from rich.console import Console

    return Console(markup=False, highlight=False, emoji=False)
