"""`--where`: keeping the rows that match."""

from collections.abc import Sequence
from typing import Any

from posx.config.identity import spell
from posx.errors import InputError, suggest
from posx.options import parse_number
from posx.reports.rows import Row
from posx.reports.settings import flatten, parsed
from posx.reports.text import plain

# `posx eval` can score a run otherwise than its stored settings say, so the row is asked.
_FROM_THE_ROW = {"eval.seed": "eval_seed", "eval.examples": "examples", "recipe": "recipe"}


def where(rows: list[Row], conditions: Sequence[str]) -> list[Row]:
    """Each condition is `key=value` or `key=value,value`, on a column or a dotted setting."""
    for condition in conditions:
        key, equals, wanted = (part.strip() for part in condition.partition("="))
        if not equals:
            raise InputError(f"--where {condition}: write KEY=VALUE, such as task=copy")
        settings = {text: flatten(parsed(text)) for text in {row.settings for row in rows}}
        columns = {**{column: column for column in Row.model_fields}, **_FROM_THE_ROW}
        known = dict.fromkeys([*columns, *(plain(key) for s in settings.values() for key in s)])
        if key not in known:
            raise InputError(f"--where {condition}: unknown key; {suggest(key, known)}")
        values = [
            _as_text(
                getattr(row, columns[key]) if key in columns else settings[row.settings].get(key)
            )
            for row in rows
        ]
        accepted = {_as_text(value) for value in (wanted, *wanted.split(","))}
        rows = [row for row, value in zip(rows, values, strict=True) if value in accepted]
        if not rows:
            hint = suggest(wanted, dict.fromkeys(values))
            raise InputError(f"--where {condition}: no row matches; {hint}")
    return rows


def _as_text(value: Any) -> str:
    number = parse_number(value) if isinstance(value, str) else None
    return plain(spell(value if number is None else number)).strip().lower()
