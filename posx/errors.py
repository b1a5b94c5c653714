"""The errors and warnings that users see."""

import difflib
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress


class PosxError(Exception):
    """A fault whose message says what to change. The command line prints it with no traceback."""

    exit_code = 1


class InputError(PosxError, ValueError):
    """A bad config or argument."""

    exit_code = 2


class OptionError(InputError):
    """A bad value at a dotted key. The config loader adds the file and line."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}" if key else problem)
        self.key = key
        self.problem = problem


class FileError(PosxError):
    """A file of a results folder that can't be read or written."""


class Diverged(PosxError):
    """The loss stopped being finite. The same config would do it again."""


class PosxWarning(UserWarning):
    pass


def warn(message: str) -> None:
    warnings.warn(message, PosxWarning, stacklevel=2)


@contextmanager
def unwarned() -> Iterator[None]:
    """For going over a config again, whose warnings were shown when it was first read."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PosxWarning)
        yield


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest choice, or all of them."""
    names = list(choices)
    if close := difflib.get_close_matches(word.lower(), names, n=1):
        return f"did you mean '{close[0]}'?"
    if not names:
        return "there are none to choose from"
    return f"choose from {', '.join(names[:20])}{', ...' if len(names) > 20 else ''}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def printable(text: str) -> str:
    """With a space for each control character but the line break, since a terminal obeys them."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", " ", text)


def say(text: str) -> None:
    """A line for the user, on stderr."""
    with suppress(OSError):  # a dropped terminal must not fail a run
        print(printable(text), file=sys.stderr, flush=True)
