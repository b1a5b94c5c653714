"""`--best`: choosing the value of one setting by validation loss."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

from posx.config.identity import PLAIN, spell
from posx.errors import InputError, counted, suggest, warn
from posx.reports.analysis.groups import group
from posx.reports.analysis.series import Panel, Series
from posx.reports.data.rows import Row
from posx.reports.data.settings import TASK_KEYS, differing_keys, fingerprint, is_under
from posx.reports.text import plain

# An encoding's defaults can follow these sizes, and its own other options.
_SIZES = ("model.width", "model.heads", "model.layers", "train.length")


@dataclass(frozen=True)
class Choice:
    """The value of one setting that an encoding gets on a task."""

    task: str
    label: str
    key: str
    chosen: str
    losses: dict[str, float | None]  # mean validation loss by value; None if a seed diverged
    seeds: list[int]
    train_length: int
    followers: list[str]  # other settings that change along with the key
    unfinished: list[str]  # values that have no validation loss yet
    at_edge: bool  # the lowest or highest value tried, so a better one may lie beyond


def best(rows: list[Row], key: str) -> tuple[list[Row], list[Choice]]:
    """Keep, for each encoding and task, the value with the lowest validation loss."""
    panels = group(rows)
    _check_key(panels, key)
    runs, choices = set(), []
    for panel in panels:
        for rivals in contests(panel.series, key):
            if any(key in series.training for series in rivals):
                choices.append(choice := _choose(panel, rivals, key))
                rivals = [series for series in rivals if _value(series, key) == choice.chosen]
            runs |= {row.run_key for series in rivals for row in series.rows}
    if at_edge := [f"{c.label} on {c.task} ({c.chosen})" for c in choices if c.at_edge]:
        warn(f"the best {key} is at the edge of the grid for {'; '.join(at_edge)}; try beyond it")
    for task in dict.fromkeys(choice.task for choice in choices):
        if unequal := unequal_search([choice for choice in choices if choice.task == task]):
            warn(f"--best {key} on {task}: {unequal}")
    return [row for row in rows if row.run_key in runs], choices


def unequal_search(choices: list[Choice]) -> str:
    """Empty if all of these chose among the same values. More tries favour a row."""
    labels = defaultdict(list)
    for choice in choices:
        if choice.losses:
            labels[tuple(choice.losses)].append(choice.label)
    tried = (
        f"{' and '.join(names)} had {counted(len(values), 'value')} ({', '.join(values)})"
        for values, names in labels.items()
    )
    return f"the search was unequal: {'; '.join(tried)}" if len(labels) > 1 else ""


def _check_key(panels: list[Panel], key: str) -> None:
    if is_under(key, [*TASK_KEYS, "train.length"]):
        raise InputError(
            f"--best {key}: this changes the examples, so the validation losses can't be compared; "
            f"pick a value with --where {key}=VALUE"
        )
    check_setting(panels, "--best", key)


def check_setting(panels: list[Panel], flag: str, key: str) -> None:
    trainings = [series.training for panel in panels for series in panel.series]
    known = dict.fromkeys(key for training in trainings for key in training)
    if key not in known:
        hint = suggest(key, map(plain, differing_keys(trainings) or known))
        raise InputError(f"{flag} {key}: not a training setting; {hint}")


def contests(members: list[Series], key: str) -> list[list[Series]]:
    """The groups that differ only in the key, and in defaults that derive from it."""
    free = [key, "precision"] if key == "train.precision" else [key]
    free += ["train.min_length"] * is_under(key, ["task"])  # whose default is the task's least

    def apart_from(keys: list[str], members: list[Series]) -> list[list[Series]]:
        return _split(members, lambda s: (s.encoding, fingerprint(s.training, [*free, *keys])))

    if key not in _SIZES and not is_under(key, ["encoding"]):
        return apart_from([], members)
    found = []
    for family in apart_from(["encoding"], members):
        for rivals in apart_from(_followers(family, key), family):
            # posx's own name for an encoding shows any option that the sizes did not give it.
            names = {s.name for s in rivals if not s.users_label}
            found += apart_from([], rivals) if key in _SIZES and len(names) > 1 else [rivals]
    return found


def _followers(family: list[Series], key: str) -> list[str]:
    """The encoding's numeric options that have one value for each value of the key.

    Rows hold a derived default just as they hold a typed one, and asking the encoding would need
    torch and a plug-in's code. So the table of choices names whatever changed along with the key.
    """
    by_value = _split(family, lambda series: _value(series, key))
    return [
        option
        for option in differing_keys([series.training for series in family])
        if all(is_number(series.training.get(option)) for series in family)
        and all(len({series.training[option] for series in same}) == 1 for same in by_value)
    ]


def _choose(panel: Panel, rivals: list[Series], key: str) -> Choice:
    by_value: dict[str, dict[int, float]] = {}
    settings = {_value(series, key): series.training.get(key) for series in rivals}
    numeric = all(map(is_number, settings.values()))
    for series in sorted(rivals, key=lambda series: series.training[key] if numeric else 0):
        losses = by_value.setdefault(_value(series, key), {})
        for row in series.rows:
            if row.validation_loss is not None:
                losses[row.seed] = row.validation_loss
            elif row.status == "diverged":
                losses[row.seed] = math.inf
    finished = {value: losses for value, losses in by_value.items() if losses}
    # On the seeds that all values share, or a value could win by lacking a hard seed.
    seeds = sorted(set.intersection(*map(set, finished.values()))) if finished else []
    if finished and not seeds:
        had = "; ".join(f"{v} has {', '.join(map(str, sorted(s)))}" for v, s in finished.items())
        raise InputError(
            f"--best {key}: for {rivals[0].name} on {panel.task}, the values share no seed "
            f"({had}); train one seed with each value, or leave a value out with --where"
        )
    means = {v: math.fsum(losses[s] for s in seeds) / len(seeds) for v, losses in finished.items()}
    chosen = min(means, key=means.__getitem__, default=next(iter(by_value)))
    winner = next(series for series in rivals if _value(series, key) == chosen)
    varying = differing_keys([series.training for series in rivals])
    shown = [other for other in winner.label_keys if other != key]
    tried = list(finished)
    return Choice(
        task=panel.task,
        label=replace(winner, variant=PLAIN, label_keys=shown).label,
        key=key,
        chosen=chosen,
        losses={value: mean if math.isfinite(mean) else None for value, mean in means.items()},
        seeds=seeds,
        train_length=panel.train_length,
        followers=[plain(other) for other in varying if other != key],
        unfinished=[value for value in by_value if value not in finished],
        # Nothing lies beyond 0.
        at_edge=numeric and len(tried) > 1 and chosen in (tried[0], tried[-1]) and chosen != "0",
    )


def _value(series: Series, key: str) -> str:
    return plain(spell(series.training.get(key)))


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _split(members: list[Series], by: Callable[[Series], Hashable]) -> list[list[Series]]:
    groups = defaultdict(list)
    for series in members:
        groups[by(series)].append(series)
    return list(groups.values())
