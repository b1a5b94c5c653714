"""A run, which is one set of weights with its rows, and how rows from any sources become runs."""

import copy
import math
from collections.abc import Iterable, Sequence

from posx.config.identity import PLAIN, card_of, parent_of
from posx.errors import warn
from posx.reports.rows import Row
from posx.reports.settings import (
    TASK_KEYS,
    Settings,
    fingerprint,
    grouped,
    is_under,
    named,
    parsed,
    spell_setting,
    training,
)
from posx.store.folders import RunFolder


class Run:
    def __init__(self, rows: list[Row], folder: RunFolder | None = None) -> None:
        self.first = rows[0]  # for the columns that all of its rows share
        self.name = self.first.run
        self.seed = self.first.seed
        self.task = self.first.task
        self.encoding = self.first.encoding
        self.train_length = self.first.train_length
        self.folder = folder  # where these very weights are, if a source has them
        self.has_weights = any(row.has_weights for row in rows)

        self.stored = parsed(self.first.settings)
        self.code = parsed(self.first.code)
        self.card = card_of(self.stored)  # empty unless it is a pretrained model
        self.parent = parent_of(self.stored)  # the run that it was fine-tuned from
        precision: Settings = {"precision": self.first.precision}
        self.training = training(self.stored, self.code) | precision
        self.settings = named(self.stored, self.code) | precision
        options = {key: value for key, value in self.training.items() if is_under(key, TASK_KEYS)}
        self.task_version = self.task, fingerprint(options)  # all that decides its examples

        self.deciding_row = deciding_row(rows)
        self.solved = verdict(rows)
        self.rows = with_verdict(rows, self.solved)

    def only(self, rows: list[Row]) -> "Run":
        """With some of its rows, and the verdict that all of them gave."""
        narrowed = copy.copy(self)
        narrowed.rows = rows
        return narrowed

    def spell(self, keys: Iterable[str]) -> str:
        """`train.lr=0.01, model.layers=4`"""
        known = {**self.settings, "encoding": self.encoding}
        if self.parent:
            known["train.init_from"] = self.parent["run"]
        return ", ".join(spell_setting(known, key) for key in keys)


def rows_of(runs: Iterable[Run]) -> list[Row]:
    return [row for run in runs for row in run.rows]


def seeds_together(runs: Iterable[Run]) -> list[list[Run]]:
    """The groups of runs that differ only in their seed, and so all that is ever averaged."""
    groups = []
    for alike in grouped(runs, _training_but_precision):
        started = [run for run in alike if run.first.precision]
        by_precision = grouped(started, lambda run: run.first.precision) or [[]]
        by_precision[0] += [run for run in alike if not run.first.precision]
        groups += by_precision
    return groups


def _training_but_precision(run: Run) -> tuple[str, str, str]:
    return run.task, run.encoding, fingerprint({**run.training, "precision": None})


def deciding_row(rows: Iterable[Row]) -> Row | None:
    """Of one run's rows, that of the model as trained on the task as trained."""
    own = [
        row
        for row in rows
        if row.length == row.train_length and not (row.extension or row.scored_as.task)
    ]
    return max(own, key=lambda row: (_merit(row)[:3], -row.eval_seed, row.examples), default=None)


def verdict(rows: Sequence[Row]) -> bool | None:
    """Whether the run with these rows is solved.

    None until it has failed or has a current score at the training length, and for a pretrained
    model, which never trained on the task.
    """
    if not rows or card_of(parsed(rows[0].settings)):
        return None
    row = deciding_row(rows)
    if row is None:  # a filtered table has the verdict, and may lack the row that gave it
        return None if all(other.status == "pending" for other in rows) else rows[0].solved
    if row.state in ("pending", "outdated"):
        return None
    metric = row.metric
    score = getattr(row, metric.key)
    if score is None:
        return False
    if metric.learned_at is not None:
        return metric.holds(score)
    return score < min(getattr(row, metric.chance_key) or 0, metric.uniform)


def with_verdict(rows: list[Row], solved: bool | None) -> list[Row]:
    return [r if r.solved is solved else r.model_copy(update={"solved": solved}) for r in rows]


def merge(rows: Iterable[Row], folders: Iterable[tuple[RunFolder, Row]] = ()) -> list[Run]:
    """One set of weights for each run, and one row for each of its variants and lengths.

    Where nothing else decides between two rows, the earlier wins. Each folder comes with one of
    its rows.
    """
    homes = {own[0][1].run: own for own in grouped(folders, lambda pair: pair[1].run)}
    runs = []
    for same_name in grouped(sorted(rows, key=lambda row: row.run), lambda row: row.run):
        if any(row.precision for row in same_name):  # a source that never started it gives way
            same_name = [row for row in same_name if row.precision or row.has_weights]
        # `precision: auto` trains a name in float32 on one machine, and in bf16 on another.
        same_name.sort(key=lambda row: row.precision or "")
        for own in grouped(same_name, lambda row: row.precision):
            kept = _best_rows(_one_training(own))
            found = (f for f, row in homes.get(kept[0].run, ()) if _same_weights(row, kept[0]))
            runs.append(Run(kept, next(found, None)))
    return runs


def count_lost(old: list[Row], new: list[Row]) -> int:
    """How many of the old scores have no successor: a test as good, of the same weights."""
    successors = {_place(row): row for row in new}
    lost = 0
    for row in old:
        successor = successors.get(_place(row))
        is_kept = successor and _same_weights(row, successor) and _merit(successor) >= _merit(row)
        if row.was_scored and not is_kept:
            lost += 1
    return lost


def _place(row: Row) -> tuple[object, ...]:
    return row.run, row.precision, row.scored_as, row.length


def _merit(row: Row) -> tuple[bool, bool, bool, bool, int]:
    """A test of N examples is the start of any larger one, so the larger loses nothing."""
    current = row.state != "outdated"
    return row.was_scored, current, not row.corrections, row.status != "pending", row.examples


def _same_weights(one: Row, other: Row) -> bool:
    """Training gives other weights under the same name on another CPU or number of threads."""
    if (one.has_weights, one.precision) != (other.has_weights, other.precision):
        return False
    if one.weights and other.weights:
        return one.weights == other.weights
    return one.provenance == other.provenance and _close(one.validation_loss, other.validation_loss)


def _close(one: float | None, other: float | None) -> bool:
    """A spreadsheet may have rounded either."""
    if one is None or other is None:
        return one == other
    return math.isclose(one, other, rel_tol=0.005, abs_tol=0.0005)


def _one_training(rows: list[Row]) -> list[Row]:
    """The rows of one of the trainings that share this name."""
    trainings: list[list[Row]] = []
    for row in rows:
        if row.has_weights or row.status == "diverged":
            alike = (own for own in trainings if all(_same_weights(row, other) for other in own))
            found = next(alike, None)
            if found:
                found.append(row)
            else:
                trainings.append([row])
    if len(trainings) < 2:
        return trainings[0] if trainings else rows
    chosen = max(trainings, key=_completeness)
    warn(
        f"{rows[0].run} was trained {len(trainings)} times, to different weights; only the "
        f"scores of one are used ({chosen[0].provenance or 'the first'})"
    )
    return chosen


def _completeness(rows: list[Row]) -> tuple[bool, bool]:
    """Never by score, and a divergence counts as a result: a merge must not pick the luckier."""
    has_result = any(row.was_scored or row.status == "diverged" for row in rows)
    return has_result, not any(row.corrections for row in _best_rows(rows))


def _best_rows(rows: list[Row]) -> list[Row]:
    kept = []
    for rivals in grouped(rows, _place):
        best = max(rivals, key=_merit)
        key = best.metric.key
        equals = (row for row in rivals if row is not best and _merit(row) == _merit(best))
        if not all(_close(getattr(row, key), getattr(best, key)) for row in equals):
            warn(f"{best.run} has other scores in a later source; the first source's are used")
        kept.append(best)
    return sorted(kept, key=lambda row: (row.scored_as != PLAIN, row.variant, row.length))
