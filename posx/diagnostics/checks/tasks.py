"""Tests of the task contract, for built-in tasks and plug-ins alike."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from posx.config.resolve import Config
from posx.diagnostics.checks import Broken
from posx.tasks import checked
from posx.tasks.base import UNSCORED, Task
from posx.tasks.metrics import METRICS
from posx.tasks.streams import SPLITS, Integers, Stream

_EXAMPLES = 2048
_SOLVED_EXAMPLES = 32
_STANDARD_ERRORS = 4
_CLUES = ("the position", "the current token")
_SLACK = 0.01  # for a stated chance that is a close approximation
_GIVEN_AWAY = 0.9  # of the way from chance to a perfect score


@dataclass(frozen=True)
class TaskSubject:
    config: Config

    @property
    def task(self) -> Task:
        return self.config.build_task()

    @property
    def lengths(self) -> list[int]:
        """An odd length and a long one show slips that the training length hides."""
        task, trained = self.task, self.config.train.length
        wanted = {task.min_length, trained, trained + 1, 3 * trained}
        return sorted(length for length in wanted if length <= task.longest_in_data())

    def examples(
        self, length: int, count: int, first: int = 0, split: str = "test", easy: bool = False
    ) -> tuple[Integers, Integers]:
        random = Stream(split, "check", count=count, first=first)
        return checked.generate(self.task, length, random, self.config.train.length * easy)


def _solver_agrees(subject: TaskSubject) -> str | None:
    task = subject.task
    if type(task).solve is Task.solve and type(task).source is Task.source and subject.config.data:
        return "real data has no solver"
    shortest = task.min_curriculum_length or task.min_length
    cases = [(length, False) for length in subject.lengths]
    for length, easy in [*cases, (shortest, True), (subject.config.train.length, True)]:
        tokens, targets = subject.examples(length, _SOLVED_EXAMPLES, easy=easy)
        for row, place in zip(*np.nonzero(targets != UNSCORED), strict=True):
            if (given := task.solve(tokens[row, : place + 1].tolist())) != targets[row, place]:
                kind = "a curriculum's example" if easy else "an example"
                raise Broken(
                    f"at position {place} of {kind} of length {length}, the target is "
                    f"{targets[row, place]}, but from the tokens so far the solver gives {given}"
                )
    return None


def _batch_plays_no_part(subject: TaskSubject) -> None:
    for length in subject.lengths:
        for easy in {False, length <= subject.config.train.length}:
            whole = np.stack(subject.examples(length, 8, easy=easy))
            for first, count in ((0, 8), (0, 1), (3, 2), (7, 1)):
                part = np.stack(subject.examples(length, count, first, easy=easy))
                if not np.array_equal(part, whole[:, first : first + count]):
                    raise Broken(
                        f"at length {length}, an example changes with its batch or between calls; "
                        "draw only from `random`, and the same way for each example"
                    )


def _no_guess_beats_chance(subject: TaskSubject) -> str | None:
    if METRICS[subject.task.report_metrics[0]].learned_at is None:
        return "it is judged by a loss, against its baseline"
    length = subject.config.train.length
    stated = checked.chance(subject.task, length)
    for guess, accuracy, error in _guesses(subject, "always the same answer", *_CLUES):
        if accuracy > stated + _SLACK + _STANDARD_ERRORS * error:
            raise Broken(f"{guess} scores {accuracy:.3f}, above its chance of {stated:.3f}")
    return None


def _answer_is_not_given_away(subject: TaskSubject) -> None:
    stated = checked.chance(subject.task, subject.config.train.length)
    tokens, targets = subject.examples(subject.config.train.length, _EXAMPLES)
    same = float((tokens == targets).sum() / (targets != UNSCORED).sum())
    found = [("repeating the current token", same, 0.0), *_guesses(subject, "the current token")]
    for guess, accuracy, _ in found:
        if accuracy > stated + _GIVEN_AWAY * (1 - stated) or accuracy == 1:
            raise Broken(f"{guess} scores {accuracy:.3f}; should the targets be shifted by one?")


def _guesses(subject: TaskSubject, *clues: str) -> Iterator[tuple[str, float, float]]:
    """Each is a table from a clue to an answer, fitted on some examples and scored on others."""
    tokens, targets = subject.examples(subject.config.train.length, 2 * _EXAMPLES)
    rows, places = np.nonzero(targets != UNSCORED)
    known = dict(zip(_CLUES, (places, tokens[rows, places]), strict=True))
    for name in clues:
        table = pd.DataFrame(
            {"clue": known.get(name, 0), "answer": targets[rows, places], "row": rows}
        )
        fitted, tried = table[rows < _EXAMPLES], table[rows >= _EXAMPLES]
        counts = fitted.value_counts(["clue", "answer"]).reset_index().drop_duplicates("clue")
        right = tried.clue.map(counts.set_index("clue").answer) == tried.answer
        error = right.groupby(tried.row).mean().std() / math.sqrt(_EXAMPLES)
        yield f"a guess from {name} alone" if name in known else name, right.mean(), error


def _splits_differ(subject: TaskSubject) -> str | None:
    if not subject.config.data:
        return None
    length = subject.config.train.length
    seen = []
    for split in SPLITS:
        random = Stream("check", count=_SOLVED_EXAMPLES)  # the same numbers for each split
        random.split = split
        seen.append(checked.generate(subject.task, length, random)[0].tobytes())
    if len(set(seen)) < len(SPLITS):
        raise Broken("two splits give the same examples; pick the data by `random.split`")
    return None


def _targets_are_fixed(subject: TaskSubject) -> str | None:
    if not (count := subject.task.fixed_targets):
        return None
    ends = {subject.examples(length, 8)[1][:, -count:].tobytes() for length in subject.lengths}
    if len(ends) > 1:
        raise Broken("it sets fixed_targets, but an example's last targets change with its length")
    return None


TASK_CHECKS: dict[str, Callable[[TaskSubject], str | None]] = {
    "solver": _solver_agrees,
    "batch": _batch_plays_no_part,
    "chance": _no_guess_beats_chance,
    "no leak": _answer_is_not_given_away,
    "splits": _splits_differ,
    "fixed targets": _targets_are_fixed,
}
