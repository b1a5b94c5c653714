"""Choosing rows: by a filter, and by validation loss."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from posx.config.identity import spell
from posx.errors import InputError, suggest
from posx.options import parse_number
from posx.reports.rows import Row, parsed
from posx.reports.series import Series, differing_keys, flatten, group, recipe_key


@dataclass(frozen=True)
class Choice:
    """The value of one setting that an encoding gets on a task."""

    task: str
    label: str
    key: str
    chosen: str
    losses: dict[str, float | None]  # mean validation loss by value; None if a seed diverged
    seeds: list[int]


def where(rows: list[Row], conditions: Sequence[str]) -> list[Row]:
    """Each condition is `key=value` or `key=value,value`, on a column or a dotted setting."""
    for condition in conditions:
        key, equals, wanted = (part.strip() for part in condition.partition("="))
        if not equals:
            raise InputError(f"--where {condition}: write KEY=VALUE, such as task=copy")
        settings = {text: flatten(parsed(text)) for text in {row.settings for row in rows}}
        known = dict.fromkeys([*Row.model_fields, *(key for s in settings.values() for key in s)])
        if key not in known:
            raise InputError(f"--where {condition}: unknown key; {suggest(key, known)}")
        values = [_as_text({**settings[row.settings], **vars(row)}.get(key)) for row in rows]
        accepted = {_as_text(value) for value in (wanted, *wanted.split(","))}
        rows = [row for row, value in zip(rows, values, strict=True) if value in accepted]
        if not rows:
            hint = suggest(wanted, dict.fromkeys(values))
            raise InputError(f"--where {condition}: no row matches; {hint}")
    return rows


def _as_text(value: Any) -> str:
    number = parse_number(value) if isinstance(value, str) else None
    return spell(value if number is None else number).strip().lower()


def best(rows: list[Row], key: str) -> tuple[list[Row], list[Choice]]:
    """Keep, for each encoding and task, the value with the lowest validation loss."""
    panels = group(rows)
    known = dict.fromkeys(key for panel in panels for s in panel.series for key in s.recipe)
    if key not in known:
        varying = differing_keys([s.recipe for panel in panels for s in panel.series])
        raise InputError(f"--best {key}: not a training setting; {suggest(key, varying or known)}")
    kept, choices = [], []
    for panel in panels:
        rivals: dict[tuple[str, str], list[Series]] = defaultdict(list)
        for series in panel.series:
            rivals[series.encoding, recipe_key(series.recipe, without=[key])].append(series)
        for members in rivals.values():
            choice = _choose(panel.task, members, key)
            kept += [
                r for s in members if spell(s.recipe.get(key)) == choice.chosen for r in s.rows
            ]
            choices.append(choice)
    return kept, choices


def _choose(task: str, members: list[Series], key: str) -> Choice:
    by_value: dict[str, dict[int, float]] = defaultdict(dict)
    for series in members:
        losses = by_value[spell(series.recipe.get(key))]
        for row in series.rows:
            if row.validation_loss is not None:
                losses[row.seed] = row.validation_loss
            elif row.status == "diverged":
                losses[row.seed] = math.inf
    finished = {value: losses for value, losses in by_value.items() if losses}
    # On the seeds that all values share, or a value could win by lacking a hard seed.
    every = {seed for losses in finished.values() for seed in losses}
    seeds = sorted({s for s in every if all(s in losses for losses in finished.values())} or every)
    means = {}
    for value, losses in finished.items():
        compared = [losses[seed] for seed in seeds if seed in losses]
        means[value] = math.fsum(compared) / len(compared)
    chosen = min(means, key=means.__getitem__, default=next(iter(by_value)))
    winner = next(series for series in members if spell(series.recipe.get(key)) == chosen)
    label = winner.label.replace(f", {key}={chosen}", "")
    shown = {value: mean if math.isfinite(mean) else None for value, mean in means.items()}
    return Choice(task, label, key, chosen, shown, seeds)
