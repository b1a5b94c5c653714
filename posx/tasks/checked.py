"""Calling a task with checks on what it gives, since a plug-in's mistake here is a wrong number."""

from numbers import Real

import numpy as np

from posx.errors import PosxError
from posx.tasks.base import UNSCORED, Task
from posx.tasks.streams import Integers, Stream


def generate(
    task: Task, length: int, random: Stream, curriculum_for: int | None = None
) -> tuple[Integers, Integers]:
    """Tokens and targets. `curriculum_for` is the training length, to use the task's curriculum."""
    if curriculum_for:
        name = f"{type(task).__name__}.curriculum"
        tokens, targets = task.curriculum(length, random, curriculum_for)
    else:
        name = f"{type(task).__name__}.generate"
        tokens, targets = task.generate(length, random)
    tokens = _whole_numbers(tokens, name)
    targets = _whole_numbers(targets, name)
    scored = targets != UNSCORED
    if not tokens.shape == targets.shape == (random.count, length):
        raise PosxError(
            f"{name} gave shapes {tokens.shape} and {targets.shape}, not {(random.count, length)}"
        )
    if not scored.any(axis=1).all():
        raise PosxError(f"{name} gave an example of length {length} with nothing to score")
    for used in (tokens, targets[scored]):
        if used.min() < 0 or used.max() >= task.vocab_size:
            raise PosxError(f"{name} gave a token outside 0..{task.vocab_size - 1}")
    return tokens, targets


def chance(task: Task, length: int) -> float:
    return _share(task.chance(length), f"{type(task).__name__}.chance")


def exact_chance(task: Task, length: int) -> float | None:
    given = task.exact_chance(length)
    return None if given is None else _share(given, f"{type(task).__name__}.exact_chance")


def _whole_numbers(given: object, name: str) -> Integers:
    values = np.asarray(given)
    if values.dtype.kind == "f" and not (np.isfinite(values) & (values == values.round())).all():
        raise PosxError(f"{name} gave a token that is not a whole number")
    return values.astype(np.int64, copy=False)


def _share(given: object, name: str) -> float:
    if not isinstance(given, Real) or not 0 <= float(given) <= 1:
        raise PosxError(f"{name} gave {given!r}; give the share of right guesses, from 0 to 1")
    return float(given)
