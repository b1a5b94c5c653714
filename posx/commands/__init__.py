"""The commands, which are also the Python interface. The command line parses and prints."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, wraps
from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pandas import DataFrame

Words = str | Sequence[str]


def several(value: Any) -> list[Any]:
    """For an argument that takes one value or a list of them."""
    return [value] if isinstance(value, str | Path | Mapping | type) else list(value)


@cache
def returning_frame(command: Callable[..., Any]) -> "Callable[..., DataFrame]":
    """The command line prints more of a command's result than its table, and needs no pandas."""

    @wraps(command)
    def function(*arguments: Any, **options: Any) -> "DataFrame":
        import pandas as pd

        result = command(*arguments, **options)
        return result.to_frame() if hasattr(result, "to_frame") else pd.DataFrame(list(result))

    vars(function)["__signature__"] = signature(command).replace(return_annotation="DataFrame")
    return function
