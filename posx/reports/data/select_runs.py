"""`--where`: the rows that match."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any

from posx.config.identity import is_named, parent_of, spell
from posx.errors import InputError, suggest
from posx.options import parse_number
from posx.reports.data.rows import Row, verdict
from posx.reports.data.settings import flatten, parsed, spell_setting
from posx.reports.text import paper_spelling, plain

# `posx eval` can score a run otherwise than its stored settings say, so the row is asked.
_FROM_THE_ROW = {"eval.seed": "eval_seed", "eval.examples": "examples", "recipe": "recipe"}
_COLUMNS = {**{column: column for column in Row.model_fields}, **_FROM_THE_ROW}
_PARENT = "train.init_from"


def matching_rows(rows: list[Row], conditions: Sequence[str]) -> list[Row]:
    """Each condition is `key=value` or `key=value,value`, on a column or a dotted setting."""
    runs = by_run(rows)
    for condition in conditions:
        key, equals, wanted = (part.strip() for part in condition.partition("="))
        if not equals:
            raise InputError(f"--where {condition}: write KEY=VALUE, such as task=copy")
        keys = (key for own in runs.values() for key in [*_stored(own[0]), *own[0].training])
        known = dict.fromkeys([*_COLUMNS, *map(plain, keys), _PARENT])
        if key not in known:
            raise InputError(f"--where {condition}: unknown key; {suggest(key, known)}")
        spelled = [[_as_text(value) for value in _spellings(row, key, runs)] for row in rows]
        # A value with commas of its own, such as `rope(base=5, window=8)`, is no list.
        for words in ([wanted], wanted.split(",")):
            found = [
                row
                for row, values in zip(rows, spelled, strict=True)
                if any(_matches(key, _as_text(word), values) for word in words)
            ]
            if found:
                break
        else:
            hint = suggest(wanted, dict.fromkeys(values[0] for values in spelled))
            raise InputError(f"--where {condition}: no row matches; {hint}")
        rows = found
    return rows


def _spellings(row: Row, key: str, runs: dict[str, list[Row]]) -> list[Any]:
    """Its value as it is stored, and as tables print it."""
    if key == "solved":
        return [verdict(runs[row.run])]
    if key == "task":
        return [row.task, row.task_label]
    if key in ("encoding", "label"):
        own = [] if key == "encoding" and _stored(row).get("label") else [row.label]
        return [getattr(row, key), *own, *map(paper_spelling, own)]
    if key in _COLUMNS:
        return [getattr(row, _COLUMNS[key])]
    printed = spell_setting(row.training, key).partition("=")[2]
    if key == _PARENT and (parent := parent_of(parsed(row.settings))):
        label = runs[parent["run"]][0].label if parent["run"] in runs else parent.get("label")
        return [parent["run"], printed, label or parent["encoding"]]
    value = _stored(row).get(key)
    if key in row.training:
        return [printed] if value is None else [value, printed]
    if value is None and key.startswith(("model.", "train.")) and key != _PARENT:
        return [None, False, "off"]  # a run of an earlier release lacks the key
    return [value, "off"] if value is None or value is False else [value]


def _matches(key: str, word: str, values: list[str]) -> bool:
    names_a_run = key in ("run", _PARENT) and values[0] != "null"
    return word in values or (names_a_run and is_named(values[0], word))


def _stored(row: Row) -> dict[str, Any]:
    return _flat(row.settings)


@cache
def _flat(settings: str) -> dict[str, Any]:
    return flatten(parsed(settings))


def _as_text(value: Any) -> str:
    number = parse_number(value) if isinstance(value, str) else None
    return plain(spell(value if number is None else number)).strip().lower()


def by_run(rows: list[Row]) -> dict[str, list[Row]]:
    runs = defaultdict(list)
    for row in rows:
        runs[row.run].append(row)
    return dict(runs)
