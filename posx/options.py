"""Typed options: the base of each config section, and of the options of encodings and tasks."""

import re
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator

_INTEGER = re.compile(r"[-+]?\d+(_\d+)*", re.ASCII)
_DECIMAL = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_TRUTHS = {"true": True, "false": False}


class Options(BaseModel):
    """Fields with types and defaults. Unknown keys, NaN and infinity are errors."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _read_as_field_type(cls, value: Any, info: ValidationInfo) -> Any:
        # Config scalars arrive as text, so the field's type, not YAML, decides their meaning.
        kinds = list(_leaf_types(cls.model_fields[str(info.field_name)].annotation))
        return _convert(value, kinds)


def parse_number(text: str) -> int | float | None:
    """The number that `10_000`, `010` or `1e-3` spells, if any."""
    text = text.strip()
    if len(text) > 100:
        return None
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _DECIMAL.fullmatch(text) else None


def _leaf_types(annotation: Any) -> Iterator[Any]:
    if get_origin(annotation) is Literal:
        yield from get_args(annotation)
    elif arguments := get_args(annotation):
        for argument in arguments:
            yield from _leaf_types(argument)
    else:
        yield annotation


def _convert(value: Any, kinds: list[Any]) -> Any:
    numeric = int in kinds or float in kinds
    if isinstance(value, list):
        return [_convert(item, kinds) for item in value]
    if isinstance(value, bool) and numeric and bool not in kinds:
        raise ValueError(f"expected a number, not {str(value).lower()}")
    if not isinstance(value, str) or (str in kinds and not numeric):
        return value
    word = value.strip().lower()
    if word in [kind for kind in kinds if isinstance(kind, str)]:
        return word
    if word in _TRUTHS and not numeric:
        return _TRUTHS[word]
    number = parse_number(word)
    return value if number is None else number
