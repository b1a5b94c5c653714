"""Checking a mapping against typed options, with messages that name the key and the fix."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from pydantic import ValidationError

from posx.config.parse import Node
from posx.errors import InputError, OptionError, suggest
from posx.options import Options

Section = TypeVar("Section", bound=Options)

_EXPECTED = {
    "int_parsing": "a whole number",
    "int_type": "a whole number",
    "int_from_float": "a whole number",
    "float_parsing": "a number",
    "float_type": "a number",
    "finite_number": "a finite number",
    "bool_parsing": "true or false",
    "bool_type": "true or false",
    "string_type": "text",
    "list_type": "a list",
    "dict_type": "`key: value` pairs",
}


@contextmanager
def under(section: str) -> Iterator[None]:
    """Puts the section's name before the key of any OptionError."""
    try:
        yield
    except OptionError as error:
        raise OptionError(".".join(filter(None, [section, error.key])), error.problem) from error


@contextmanager
def located_in(tree: Node) -> Iterator[None]:
    """Puts the file and line, or the flag, before any OptionError."""
    try:
        yield
    except OptionError as error:
        raise InputError(f"{tree.nearest(error.key.split('.')).where}: {error}") from error


def validate(kind: type[Section], section: str, data: Any, also: Sequence[str] = ()) -> Section:
    """`also` lists other keys that the user might have meant."""
    with under(section):
        if data is None:
            data = {}
        if not isinstance(data, dict):
            example = next(iter(kind.model_fields), "key")
            raise OptionError("", f"expected `key: value` pairs, such as `{example}: ...`")
        for key in data:
            if key not in kind.model_fields:
                raise OptionError(key, f"unknown key; {_suggest_key(key, kind, also)}")
        try:
            return kind.model_validate(data)
        except ValidationError as error:
            first = error.errors()[0]
            key = str(first["loc"][0]) if first["loc"] else ""
            raise OptionError(key, _explain(dict(first), f"{section}.{key}".strip("."))) from error


def _suggest_key(key: str, kind: type[Options], also: Sequence[str]) -> str:
    if key in _ADVICE:
        return _ADVICE[key]
    if f"{key}s" in kind.model_fields:
        return f"did you mean '{key}s'?"
    key = _SYNONYMS.get(key, key)
    elsewhere = [other for other in also if other.endswith(f".{key}")]
    if elsewhere:
        return f"did you mean '{elsewhere[0]}'?"
    if key in ("base", "fraction") and key not in kind.model_fields:
        return f"did you mean `encoding: {{name: rope, {key}: ...}}`?"
    if "." in key and key in also:
        section, name = key.split(".", 1)
        return f"did you mean `{section}: {{{name}: ...}}`?"
    return suggest(key, [*kind.model_fields, *(other for other in also if "." not in other)])


# Other tools' names, which are too far from ours for a spelling match.
_SYNONYMS = {
    "learning_rate": "lr",
    "dim": "width",
    "d_model": "width",
    "depth": "layers",
    "seq_len": "length",
    "epochs": "steps",
    "theta": "base",
    "rope_theta": "base",
    "partial_rotary_factor": "fraction",
    "hidden_size": "width",
    "num_hidden_layers": "layers",
    "num_attention_heads": "heads",
    "n_layer": "layers",
    "n_head": "heads",
    "max_steps": "steps",
    "ema": "average",
}
_ADVICE = {
    "rope_scaling": "RoPE is scaled after training, with `eval: {extend: [linear, ntk, yarn]}`",
    "seeds": "to run several seeds, write `grid: {seed: [0, 1]}`",
}


def _explain(error: dict[str, Any], key: str) -> str:
    kind = error["type"]
    given = error["input"]
    if kind == "value_error":
        return str(error["ctx"]["error"])
    if kind == "missing":
        return "this option has no default; give it a value"
    shown = "nothing" if given is None else repr(given)[:60]
    if kind in _EXPECTED and len(error["loc"]) == 1 and isinstance(given, list):
        return (
            f"expected {_EXPECTED[kind]}, not {shown}; to run several, list them under `grid:`, "
            f"or pass --set grid.{key}=[...]"
        )
    if kind in _EXPECTED:
        return f"expected {_EXPECTED[kind]}, not {shown}"
    return f"{error['msg'].replace('Input should be', 'must be')}, not {shown}"
