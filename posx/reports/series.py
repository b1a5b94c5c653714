"""Grouping rows. A series is one recipe and variant over its seeds: all that is averaged."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

from posx.config.identity import canonical, spell, training_settings
from posx.encodings import ENCODINGS
from posx.reports.rows import Row, parsed
from posx.reports.statistics import Estimate, estimate, reach
from posx.tasks.metrics import METRICS

SCORES = {key: metric.title for key, metric in METRICS.items()}
ENCODING_ORDER = list(ENCODINGS)
_TASK_ORDER = ["copy", "recall"]


@dataclass
class Series:
    recipe: dict[str, Any]  # by dotted key: all that decides the weights, but the seed
    variant: str
    rows: list[Row] = field(default_factory=list)
    label: str = ""

    @property
    def encoding(self) -> str:
        return self.rows[0].encoding

    @property
    def seeds(self) -> list[int]:
        return sorted({row.seed for row in self.rows})

    @property
    def solved_seeds(self) -> list[int]:
        return sorted({row.seed for row in self.rows if row.solved})

    @property
    def unsolved_seeds(self) -> list[int]:
        """Those that finished or failed without learning. A pending seed is neither."""
        return sorted({row.seed for row in self.rows if not row.solved and row.status != "pending"})

    @property
    def solved_count(self) -> str:
        return f"{len(self.solved_seeds)}/{len(self.solved_seeds) + len(self.unsolved_seeds)}"

    def scores(self, score: str, length: int) -> dict[int, float]:
        """By seed."""
        rows = [row for row in self.rows if row.length == length and row.status == "ok"]
        return {row.seed: getattr(row, score) for row in sorted(rows, key=lambda row: row.seed)}

    def examples(self, length: int) -> int:
        return min(row.examples for row in self.rows if row.length == length)

    def estimate(self, score: str, length: int) -> Estimate | None:
        scores = list(self.scores(score, length).values())
        return estimate(scores, self.examples(length)) if scores else None

    def reach(self, score: str) -> int | None:
        """Of the mean. A length at which any seed gave no finite score ends it."""
        means: dict[int, float | None] = {}
        for length in {row.length for row in self.rows}:
            found = self.estimate(score, length)
            broken = any(row.status == "nonfinite" for row in self.rows if row.length == length)
            means[length] = None if broken or not found else found.mean
        return reach(means, self.rows[0].train_length)

    def only_solved(self) -> "Series":
        rows = [row for row in self.rows if row.solved]
        return Series(self.recipe, self.variant, rows, f"{self.label}, solved seeds")


@dataclass
class Panel:
    """The series that share a task and a training length, and so a table."""

    task: str
    train_length: int
    series: list[Series]

    @cached_property
    def rows(self) -> list[Row]:
        return [row for series in self.series for row in series.rows]

    @cached_property
    def lengths(self) -> list[int]:
        return sorted({self.train_length, *(row.length for row in self.rows)})

    @property
    def title(self) -> str:
        return f"{self.task}, trained at {self.train_length}"

    def chance(self, score: str, variant: str = "plain") -> dict[int, float]:
        column = "chance" if score == "token_accuracy" else "exact_chance"
        rows = [row for row in self.rows if row.variant == variant and row.chance is not None]
        return {row.length: getattr(row, column) for row in sorted(rows, key=lambda r: r.examples)}


@cache
def _recipe(settings: str, code: str) -> dict[str, Any]:
    kept = {**training_settings(parsed(settings)), "code": parsed(code)}
    del kept["seed"]
    return flatten(canonical(kept))


def flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= (
            flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat


def recipe_key(recipe: dict[str, Any], without: Iterable[str] = ()) -> str:
    """Equal for recipes that differ only in these keys, or in keys under them."""
    dropped = tuple(f"{key}." for key in without)
    kept = {key: value for key, value in recipe.items() if not f"{key}.".startswith(dropped)}
    return json.dumps(kept, sort_keys=True)


ENCODING_KEYS = ("encoding", "code.encoding")


def group(rows: list[Row]) -> list[Panel]:
    keys = {pair: recipe_key(_recipe(*pair)) for pair in {(row.settings, row.code) for row in rows}}
    # A run that never started has no precision yet. It stays with its fellow seeds.
    usual = {keys[row.settings, row.code]: row.precision for row in rows if row.precision}
    panels: dict[tuple[str, int], dict[tuple[Any, ...], Series]] = defaultdict(dict)
    for row in rows:
        key = keys[row.settings, row.code]
        precision = row.precision or usual.get(key)
        members = panels[row.task_label, row.train_length]
        identity = (row.task, row.encoding, key, precision, row.variant)
        if identity not in members:
            recipe = {**_recipe(row.settings, row.code), "precision": precision}
            members[identity] = Series(recipe, row.variant)
        members[identity].rows.append(row)
    result = [
        Panel(*place, sorted(members.values(), key=_order)) for place, members in panels.items()
    ]
    for panel in result:
        _label(panel.series)
    return sorted(
        result, key=lambda p: (_rank(p.rows[0].task, _TASK_ORDER), p.task, p.train_length)
    )


def differing_keys(recipes: list[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for recipe in recipes for key in recipe)
    return [key for key in keys if len({repr(recipe.get(key)) for recipe in recipes}) > 1]


def _label(members: list[Series]) -> None:
    """The encoding's label, then each setting that is not the same across the table."""
    differing = differing_keys([series.recipe for series in members])
    precisions = {series.recipe["precision"] for series in members} - {None}
    differing = [key for key in differing if key != "precision" or len(precisions) > 1]
    shared = [key for key in differing if not key.startswith(ENCODING_KEYS)]
    by_label = defaultdict(list)
    for series in members:
        series.label = _spell_label(series, shared)
        by_label[series.label].append(series)
    # A user's label can hide the encoding's options, and an edited plug-in keeps its name.
    for alike in by_label.values():
        if len(alike) > 1:
            hidden = differing_keys([series.recipe for series in alike])
            for series in alike:
                series.label = _spell_label(series, [*shared, *hidden])


def _spell_label(series: Series, keys: list[str]) -> str:
    parts = [series.rows[0].label + ("" if series.variant == "plain" else f" + {series.variant}")]
    for key in keys:
        value = spell(series.recipe[key]) if series.recipe.get(key) is not None else "off"
        parts.append(f"{key}={value[:8] if key.startswith('code.') else value}")
    return ", ".join(parts)


def _rank(name: str, order: list[str]) -> tuple[int, str]:
    return order.index(name) if name in order else len(order), name


def _order(series: Series) -> tuple[Any, ...]:
    values = [
        (key, 0, value) if isinstance(value, int | float) else (key, 1, str(value))
        for key, value in sorted(series.recipe.items())
    ]
    encoding = _rank(series.encoding, ENCODING_ORDER)
    return encoding, series.rows[0].label, values, series.variant != "plain", series.variant
