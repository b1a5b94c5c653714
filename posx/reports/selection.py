"""Choosing runs: those of a config, those that match `--where`, and the best by validation loss."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from posx.config.identity import Variant, is_named, spell
from posx.errors import InputError, counted, suggest, warn
from posx.options import parse_number
from posx.reports.rows import Row
from posx.reports.runs import Run, rows_of
from posx.reports.series import Panel, Series
from posx.reports.settings import (
    TASK_KEYS,
    Settings,
    differing_keys,
    fingerprint,
    flatten,
    grouped,
    is_number,
    is_under,
    spell_setting,
)
from posx.reports.text import paper_spelling, plain

Test = tuple[str, Variant, int]  # a run, a variant and a length

# `posx eval` can score a run otherwise than its stored settings say, so the row is asked.
_COLUMNS = {"eval.seed": "eval_seed", "eval.examples": "examples"}
_COLUMNS |= {column: column for column in Row.model_fields}
_PARENT = "train.init_from"
# An encoding's defaults can follow these sizes, and its own other options.
_SIZES = ("model.width", "model.heads", "model.layers", "train.length")
# In nats. Below the first, a loss shows only how sure the model is of its right answers.
_NEGLIGIBLE_LOSS = 0.05
_NEGLIGIBLE_GAP = 0.01


def of_sweep(runs: list[Run], tests: set[Test]) -> tuple[list[Run], list[str]]:
    """With only the rows of these tests, and a line on any tests that have no row."""
    runs = _narrowed(runs, lambda _, row: _test(row) in tests)
    if not runs:
        raise InputError("--config: none of its runs is here; run `posx sweep` with it first")
    names = {name for name, _, _ in tests}
    trained = {run.name for run in runs if run.has_weights}
    lacks = []
    if absent := names - {run.name for run in runs}:
        lacks.append(f"{len(absent)} of the config's {counted(len(names), 'run')}")
    if unscored := sum(name in trained for name, _, _ in tests - set(map(_test, rows_of(runs)))):
        lacks.append(f"{counted(unscored, 'score')} of its trained runs")
    if not lacks:
        return runs, []
    advice = "`posx sweep` makes what is missing"
    return runs, [f"--config: this report lacks {' and '.join(lacks)}; {advice}"]


def _test(row: Row) -> Test:
    return row.run, row.scored_as, row.length


def _narrowed(runs: list[Run], keeps: Callable[[Run, Row], object]) -> list[Run]:
    narrowed = (run.only([row for row in run.rows if keeps(run, row)]) for run in runs)
    return [run for run in narrowed if run.rows]


def matching(runs: list[Run], conditions: Sequence[str]) -> list[Run]:
    """With only the rows that match each `key=value` or `key=value,value`."""
    labels = {run.name: run.first.label for run in runs}
    keys = [key for run in runs if conditions for key in [*flatten(run.stored), *run.training]]
    keys += [key for run in runs for part in _parts(run) for key in part]
    known = dict.fromkeys([*_COLUMNS, *map(plain, keys), _PARENT])
    for condition in conditions:
        key, equals, wanted = (part.strip() for part in condition.partition("="))
        if not equals:
            raise InputError(f"--where {condition}: write KEY=VALUE, such as task=copy")
        if key not in known:
            raise InputError(f"--where {condition}: unknown key; {suggest(key, known)}")
        # A value with commas of its own, such as `rope(base=5, window=8)`, is no list.
        found = _with(runs, key, [wanted], labels) or _with(runs, key, wanted.split(","), labels)
        if not found:
            values = (_spellings(run, row, key, labels)[0] for run in runs for row in run.rows)
            hint = suggest(wanted, dict.fromkeys(map(_as_text, values)))
            raise InputError(f"--where {condition}: no row matches; {hint}")
        runs = found
    return runs


def _with(runs: list[Run], key: str, words: list[str], labels: dict[str, str]) -> list[Run]:
    def matches(run: Run, row: Row) -> bool:
        values = [_as_text(value) for value in _spellings(run, row, key, labels)]
        names_a_run = key == "run" or (key == _PARENT and run.parent)
        return any(
            word in values or (names_a_run and is_named(values[0], word))
            for word in map(_as_text, words)
        )

    return _narrowed(runs, matches)


def _spellings(run: Run, row: Row, key: str, labels: dict[str, str]) -> list[Any]:
    """Its value as it is stored, and as tables print it."""
    if key == "task":
        return [row.task, row.task_label]
    if key == "encoding" and run.stored.get("label"):
        return [row.encoding]
    if key in ("encoding", "label"):
        return [getattr(row, key), row.label, paper_spelling(row.label)]
    if key in _COLUMNS:
        return [getattr(row, _COLUMNS[key])]
    printed = spell_setting(run.training, key).partition("=")[2]
    if key == _PARENT and run.parent:
        label = labels.get(run.parent["run"]) or run.parent.get("label") or run.parent["encoding"]
        return [run.parent["run"], printed, label]
    value = flatten(run.stored).get(key)
    of_parts = [part[key] for part in _parts(run) if _is_on(part.get(key))]
    if of_parts:
        return [value, *of_parts] if _is_on(value) else of_parts
    if key in run.training:
        return [printed] if value is None else [value, printed]
    if value is None and key.startswith(("model.", "train.")) and key != _PARENT:
        return [None, False, "off"]  # a setting that a run lacks is off
    return [value] if _is_on(value) else [value, "off"]


def _parts(run: Run) -> list[Settings]:
    """The options of each part of a mix, which count as the mix's own."""
    parts = run.stored["encoding"]["parts"] if run.stored["encoding"]["name"] == "mix" else []
    return [flatten({k: v for k, v in part.items() if k != "name"}, "encoding.") for part in parts]


def _is_on(value: Any) -> bool:
    return value is not None and value is not False


def _as_text(value: Any) -> str:
    number = parse_number(value) if isinstance(value, str) else None
    return plain(spell(value if number is None else number)).strip().lower()


@dataclass(frozen=True)
class Choice:
    """The values of one setting that an encoding keeps on a task."""

    task: str
    label: str
    key: str
    chosen: list[str]  # the best, and any that can't be told from it
    losses: dict[str, float | None]  # mean validation loss by value; None if a seed diverged
    seeds: list[int]
    train_length: int
    followers: list[str]  # other settings that change along with the key
    unfinished: list[str]  # values that have no validation loss yet
    at_edge: bool  # the lowest or highest value tried, so a better one may lie beyond


def best(panels: list[Panel], key: str) -> tuple[set[Run], list[Choice]]:
    """Keep, for each encoding and task, the values with the lowest validation loss."""
    if is_under(key, [*TASK_KEYS, "train.length"]):
        raise InputError(
            f"--best {key}: this changes the examples, so the validation losses can't be compared; "
            f"pick a value with --where {key}=VALUE"
        )
    check_setting(panels, "--best", key)
    kept: set[Run] = set()
    choices = []
    for panel in panels:
        for rivals in contests(panel.series, key):
            if any(key in series.run.training for series in rivals):
                choices.append(_choose(panel, rivals, key))
                rivals = [series for series in rivals if _value(series, key) in choices[-1].chosen]
            kept.update(run for series in rivals for run in series.runs)
    if at_edge := [f"{c.label} on {c.task} ({c.chosen[0]})" for c in choices if c.at_edge]:
        warn(f"the best {key} is at the edge of the grid for {'; '.join(at_edge)}; try beyond it")
    for own in grouped(choices, lambda choice: choice.task):
        if unequal := unequal_search(own):
            warn(f"--best {key} on {own[0].task}: {unequal}")
    return kept, choices


def unequal_search(choices: list[Choice]) -> str:
    """Empty if all of these chose among the same values. More tries favour a row."""
    tried = []
    for alike in grouped((c for c in choices if c.losses), lambda choice: tuple(choice.losses)):
        values = alike[0].losses
        names = " and ".join(choice.label for choice in alike)
        tried.append(f"{names} had {counted(len(values), 'value')} ({', '.join(values)})")
    return f"the search was unequal: {'; '.join(tried)}" if len(tried) > 1 else ""


def check_setting(panels: list[Panel], flag: str, key: str) -> None:
    trainings = [series.run.training for panel in panels for series in panel.series]
    known = dict.fromkeys(key for training in trainings for key in training)
    if key not in known:
        hint = suggest(key, map(plain, differing_keys(trainings) or known))
        raise InputError(f"{flag} {key}: not a training setting; {hint}")


def contests(members: list[Series], key: str) -> list[list[Series]]:
    """The groups that differ only in the key, and in defaults that derive from it."""
    free = [key]
    if key == "train.precision":
        free.append("precision")
    if is_under(key, ["task"]):
        free.append("train.min_length")  # whose default is the task's least

    def apart_from(keys: list[str], members: list[Series]) -> list[list[Series]]:
        without = [*free, *keys]
        return grouped(members, lambda s: (s.run.encoding, fingerprint(s.run.training, without)))

    if key not in _SIZES and not is_under(key, ["encoding"]):
        return apart_from([], members)
    found = []
    for family in apart_from(["encoding"], members):
        for rivals in apart_from(_followers(family, key), family):
            # posx's own name for an encoding shows any option that the sizes did not give it.
            names = {s.run.first.label for s in rivals if not s.run.stored.get("label")}
            if key in _SIZES and len(names) > 1:
                found += apart_from([], rivals)
            else:
                found.append(rivals)
    return found


def _followers(family: list[Series], key: str) -> list[str]:
    """The encoding's numeric options that have one value for each value of the key.

    Rows hold a derived default just as they hold a typed one, and asking the encoding would need
    torch and a plug-in's code. So the table of choices names whatever changed along with the key.
    """
    by_value = grouped(family, lambda series: _value(series, key))
    return [
        option
        for option in differing_keys([series.run.training for series in family])
        if all(is_number(series.run.training.get(option)) for series in family)
        and all(len({series.run.training[option] for series in same}) == 1 for same in by_value)
    ]


def _choose(panel: Panel, rivals: list[Series], key: str) -> Choice:
    numeric = all(is_number(series.run.training.get(key)) for series in rivals)
    if numeric:
        rivals = sorted(rivals, key=lambda series: series.run.training[key])
    finished: dict[str, dict[int, float]] = defaultdict(dict)
    for series in rivals:
        for run in series.runs:
            if run.first.validation_loss is not None:
                finished[_value(series, key)][run.seed] = run.first.validation_loss
            elif run.first.status == "diverged":
                finished[_value(series, key)][run.seed] = math.inf
    # On the seeds that all values share, or a value could win by lacking a hard seed.
    seeds = sorted(set.intersection(*map(set, finished.values()))) if finished else []
    if finished and not seeds:
        had = "; ".join(f"{v} has {', '.join(map(str, sorted(s)))}" for v, s in finished.items())
        raise InputError(
            f"--best {key}: for {rivals[0].name.name} on {panel.task}, the values share no seed "
            f"({had}); train one seed with each value, or leave a value out with --where"
        )
    means = {v: math.fsum(losses[s] for s in seeds) / len(seeds) for v, losses in finished.items()}
    names = {_value(series, key): series.name for series in rivals}
    lowest = min(means, key=means.__getitem__, default=next(iter(names)))
    chosen = [v for v in means if v == lowest or _is_tied(finished[v], finished[lowest], seeds)]
    winner = names[lowest]
    varying = differing_keys([series.run.training for series in rivals])
    tried = list(finished)
    return Choice(
        task=panel.task,
        label=replace(winner, keys=tuple(other for other in winner.keys if other != key)).text(),
        key=key,
        chosen=chosen or [lowest],
        losses={value: mean if math.isfinite(mean) else None for value, mean in means.items()},
        seeds=seeds,
        train_length=panel.train_length,
        followers=[plain(other) for other in varying if other != key],
        unfinished=[value for value in names if value not in finished],
        # Nothing lies beyond 0.
        at_edge=numeric and len(tried) > 1 and chosen in (tried[:1], tried[-1:]) and lowest != "0",
    )


def _is_tied(losses: dict[int, float], lowest: dict[int, float], seeds: list[int]) -> bool:
    """Whether it is as good on average, or better on some seed and so perhaps just unlucky."""
    if any(math.isinf(losses[seed]) for seed in seeds):
        return False
    gaps = [max(losses[s], _NEGLIGIBLE_LOSS) - max(lowest[s], _NEGLIGIBLE_LOSS) for s in seeds]
    return fmean(gaps) <= _NEGLIGIBLE_GAP or min(gaps) < -_NEGLIGIBLE_GAP


def _value(series: Series, key: str) -> str:
    return plain(spell(series.run.training.get(key)))
