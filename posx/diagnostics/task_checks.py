"""Tests of the task contract, for built-in tasks and plug-ins alike."""

import math
from collections.abc import Callable

import numpy as np
import pandas as pd

from posx.config.run_config import Config
from posx.diagnostics import CheckFailed
from posx.tasks import checked
from posx.tasks.base import UNSCORED, Task
from posx.tasks.metrics import METRICS
from posx.tasks.streams import SPLITS, Integers, Stream

_EXAMPLES = 2048
_SOLVED_EXAMPLES = 32
_STANDARD_ERRORS = 4
_SLACK = 0.01  # for a stated chance that is a close approximation
_GIVEN_AWAY = 0.9  # of the way from chance to a perfect score


def _lengths(config: Config) -> list[int]:
    """An odd length and a long one show mistakes that the training length hides."""
    task = config.build_task()
    trained = config.train.length
    wanted = {task.min_length, trained, trained + 1, 3 * trained}
    return sorted(length for length in wanted if length <= task.longest_in_data())


def _examples(
    config: Config, length: int, count: int, first: int = 0, curriculum: bool = False
) -> tuple[Integers, Integers]:
    random = Stream("test", "check", count=count, first=first)
    curriculum_for = config.train.length if curriculum else None
    return checked.generate(config.build_task(), length, random, curriculum_for)


def _solver_agrees(config: Config) -> str | None:
    task = config.build_task()
    if type(task).solve is Task.solve and type(task).source is Task.source and config.data:
        return "real data has no solver"
    shortest = task.min_curriculum_length or task.min_length
    cases = [(length, False) for length in _lengths(config)]
    for length, curriculum in [*cases, (shortest, True), (config.train.length, True)]:
        tokens, targets = _examples(config, length, _SOLVED_EXAMPLES, curriculum=curriculum)
        for row, place in np.argwhere(targets != UNSCORED):
            given = task.solve(tokens[row, : place + 1].tolist())
            if given != targets[row, place]:
                kind = "a curriculum's example" if curriculum else "an example"
                raise CheckFailed(
                    f"at position {place} of {kind} of length {length}, the target is "
                    f"{targets[row, place]}, but from the tokens so far the solver gives {given}"
                )
    return None


def _batch_plays_no_part(config: Config) -> None:
    for length in _lengths(config):
        for curriculum in {False, length <= config.train.length}:
            whole = np.stack(_examples(config, length, 8, curriculum=curriculum))
            for first, count in ((0, 8), (0, 1), (3, 2), (7, 1)):
                part = np.stack(_examples(config, length, count, first, curriculum))
                if not np.array_equal(part, whole[:, first : first + count]):
                    raise CheckFailed(
                        f"at length {length}, an example changes with its batch or between calls; "
                        "draw only from `random`, and the same way for each example"
                    )


def _scored_tokens(config: Config) -> pd.DataFrame:
    """A row for each scored token of many examples."""
    tokens, targets = _examples(config, config.train.length, 2 * _EXAMPLES)
    scored = np.nonzero(targets != UNSCORED)
    columns = {"example": scored[0], "position": scored[1], "token": tokens[scored]}
    return pd.DataFrame({**columns, "nothing": 0, "answer": targets[scored]})


def _guess_from(clue: str, scored: pd.DataFrame) -> tuple[float, float]:
    """The accuracy and standard error of a table from clue to answer, on held-out examples."""
    fitted = scored[scored.example < _EXAMPLES]
    held_out = scored[scored.example >= _EXAMPLES]
    commonest = fitted.value_counts([clue, "answer"]).reset_index().drop_duplicates(clue)
    right = held_out[clue].map(commonest.set_index(clue).answer) == held_out.answer
    return right.mean(), right.groupby(held_out.example).mean().std() / math.sqrt(_EXAMPLES)


def _no_guess_beats_chance(config: Config) -> str | None:
    task = config.build_task()
    if METRICS[task.report_metrics[0]].learned_at is None:
        return "it is judged by a loss, against its baseline"
    stated = checked.chance(task, config.train.length)
    scored = _scored_tokens(config)
    guesses = {
        "nothing": "always the same answer",
        "position": "a guess from the position alone",
        "token": "a guess from the current token alone",
    }
    for clue, guess in guesses.items():
        accuracy, error = _guess_from(clue, scored)
        if accuracy > stated + _SLACK + _STANDARD_ERRORS * error:
            raise CheckFailed(f"{guess} scores {accuracy:.3f}, above its chance of {stated:.3f}")
    return None


def _answer_is_not_given_away(config: Config) -> None:
    stated = checked.chance(config.build_task(), config.train.length)
    scored = _scored_tokens(config)
    accuracy = max((scored.token == scored.answer).mean(), _guess_from("token", scored)[0])
    if accuracy > stated + _GIVEN_AWAY * (1 - stated) or accuracy == 1:
        raise CheckFailed(
            f"a guess from the current token alone scores {accuracy:.3f}; "
            "should the targets be shifted by one?"
        )


def _splits_differ(config: Config) -> None:
    if not config.data:
        return
    seen = set()
    for split in SPLITS:
        random = Stream("check", count=_SOLVED_EXAMPLES)  # the same numbers for each split
        random.split = split
        seen.add(checked.generate(config.build_task(), config.train.length, random)[0].tobytes())
    if len(seen) < len(SPLITS):
        raise CheckFailed("two splits give the same examples; pick the data by `random.split`")


def _targets_are_fixed(config: Config) -> None:
    count = config.build_task().fixed_targets
    if not count:
        return
    ends = {_examples(config, length, 8)[1][:, -count:].tobytes() for length in _lengths(config)}
    if len(ends) > 1:
        raise CheckFailed("it sets fixed_targets, but the last targets change with the length")


TASK_CHECKS: dict[str, Callable[[Config], str | None]] = {
    "solver": _solver_agrees,
    "batch": _batch_plays_no_part,
    "chance": _no_guess_beats_chance,
    "no leak": _answer_is_not_given_away,
    "splits": _splits_differ,
    "fixed targets": _targets_are_fixed,
}
