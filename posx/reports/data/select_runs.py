"""`--where` and `posx runs`: the rows that match, and what sets each run apart."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from posx.config.identity import spell
from posx.config.recipes import recipe_of
from posx.errors import InputError, suggest
from posx.options import parse_number
from posx.reports.data.merge import deciding_row
from posx.reports.data.rows import Row
from posx.reports.data.settings import (
    Settings,
    differing_keys,
    flatten,
    parsed,
    recipe_defaults,
    spell_setting,
    training,
)
from posx.reports.data.sources import read_sources
from posx.reports.text import plain
from posx.store.folders import Results, RunFolder

# `posx eval` can score a run otherwise than its stored settings say, so the row is asked.
_FROM_THE_ROW = {"eval.seed": "eval_seed", "eval.examples": "examples", "recipe": "recipe"}


def matching_rows(rows: list[Row], conditions: Sequence[str]) -> list[Row]:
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


def list_runs(results: Results, where: Sequence[str] = ()) -> list[dict[str, Any]]:
    if not results.runs():
        raise InputError(f"there are no runs in {results.path}; run `posx train` or `posx sweep`")
    found, by_run = read_sources([results.path]), defaultdict(list)
    for row in found.rows:
        by_run[row.run].append(row)
    picked = {row.run for row in matching_rows(found.rows, where)} if found.rows else set()
    runs = [(folder, row) for folder, row in found.folders if row.run in picked]
    differences = what_differs([(row.settings, row.code) for _, row in runs])
    entries = [
        _entry(folder, by_run[row.run], different)
        for (folder, row), different in zip(runs, differences, strict=True)
    ]
    readable = {folder for folder, _ in found.folders}
    for folder in [] if where else results.runs():
        if folder not in readable:
            reason = next((text for text in found.problems if folder.path.name in text), "")
            entries.append(
                {**dict.fromkeys(_KEYS), **_place(folder), "state": "unreadable", "reason": reason}
            )
    return entries


def what_differs(runs: Sequence[tuple[str, str]]) -> list[str]:
    """For each run's settings and code, as JSON: what its name leaves unsaid among these runs."""
    flat = [training(*run) for run in runs]
    stored = [parsed(settings) for settings, _ in runs]
    shared = [key for key in differing_keys(flat) if not _owner(key)]
    own: dict[tuple[str, str], list[str]] = {}
    for kind in ("encoding", "task"):
        alike: dict[str, list[Settings]] = defaultdict(list)
        for settings, values in zip(stored, flat, strict=True):
            alike[settings[kind]["name"]].append(values)
        for name, group in alike.items():
            own[kind, name] = [key for key in differing_keys(group) if _owner(key) == kind]
    several_recipes = len(set(map(recipe_of, stored))) > 1
    texts = []
    for settings, values in zip(stored, flat, strict=True):
        keys = [
            *own["encoding", settings["encoding"]["name"]],
            *own["task", settings["task"]["name"]],
            *shared,
        ]
        if len(keys) > 1 or several_recipes:  # it follows the task's options and the recipe
            keys = [key for key in keys if key != "train.min_length"]
        if several_recipes:
            defaults, values = (
                recipe_defaults(recipe_of(settings)),
                {**values, "recipe": recipe_of(settings)},
            )
            keys = ["recipe", *(key for key in keys if values.get(key) != defaults.get(key))]
        else:
            keys = [key for key in keys if key in values]  # what is off goes without saying
        label = [plain(settings["label"])] if settings.get("label") else []
        texts.append(", ".join([*label, *(spell_setting(values, key) for key in keys)]))
    return texts


def _owner(key: str) -> str | None:
    """The part whose name gives this key its meaning."""
    first = key.removeprefix("code.").partition(".")[0]
    return "task" if key == "train.min_length" else first if first in ("encoding", "task") else None


_KEYS = "run path state reason metric score solved parameters steps train_seconds differs".split()


def _place(folder: RunFolder) -> dict[str, str]:
    return {"run": plain(folder.path.name), "path": str(folder.path)}


def _entry(folder: RunFolder, rows: list[Row], different: str) -> dict[str, Any]:
    row, record = deciding_row(rows) or rows[0], folder.read_record()
    if record.failure:
        state: str = record.failure.status
    elif record.trained:
        state = "done" if row.was_scored else "unscored"
    else:
        state = "started" if record.provenance else "pending"
    values = {
        **vars(row),
        **_place(folder),
        "state": state,
        "reason": record.failure and plain(record.failure.reason),
        "metric": row.metric.key,
        "score": getattr(row, row.metric.key) if row.decides_solved else None,
        "differs": different,
    }
    return {key: values[key] for key in _KEYS}
