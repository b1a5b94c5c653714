"""Rows: one for each run, variant and length. Everything in a report is made from them."""

import json
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from posx.config.identity import (
    ScoreRequest,
    Variant,
    card_of,
    longest_trained,
)
from posx.reports.data.settings import Settings, parsed, training
from posx.reports.text import plain
from posx.store.folders import RunFolder
from posx.store.migrate import Correction, StoredScore, missed_corrections
from posx.store.records import FORMAT_VERSION, RunRecord, Score, check_metrics, check_settings
from posx.tasks.metrics import BITS_PER_BYTE, METRICS, USUAL_METRICS, Metric

# What values of the wrong kind raise, wherever in a stored file they are.
ODD_VALUES = (ValueError, TypeError, AttributeError, KeyError, RecursionError)


class Row(BaseModel):
    """The released columns keep their places, so a new one goes last."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    run: str
    task: str
    encoding: str
    variant: str  # for people to read; `scored_as` is the data
    seed: int
    train_length: int = Field(ge=1, lt=2**63)
    length: int = Field(ge=1, lt=2**63)
    examples: int = Field(ge=1, lt=2**63)
    status: str
    token_accuracy: float | None = Field(None, ge=0, le=1)
    exact_match: float | None = Field(None, ge=0, le=1)
    chance: float | None = None
    exact_chance: float | None = None
    solved: bool | None = False  # also False while `verdict` has none; None if it never will
    reason: str | None = None
    label: str
    task_label: str
    note: str | None = None
    loss: float | None = None
    validation_loss: float | None = None
    train_seconds: float | None = None
    precision: str | None = None
    provenance: str | None = None
    format_version: int = FORMAT_VERSION
    code: str
    settings: str
    extension: str | None = None
    task_options: str = "{}"  # those that were changed for the test, as JSON
    eval_seed: int = 0
    score_revision: int = 1
    outdated: str | None = None  # for readers of the file; reports ask `corrections`
    weights: str | None = None  # their checksum
    metrics: str = " ".join(USUAL_METRICS)  # those of its task; the first decides `solved`
    bits_per_byte: float | None = None
    baseline: str | None = None  # the name of a simple model, whose loss follows
    baseline_loss: float | None = None
    baseline_bits: float | None = None
    context_gain: float | None = None
    context_gain_error: float | None = None
    data: str | None = None
    parameters: int | None = None
    steps: int | None = None
    cpu_seconds: float | None = None
    operations: float | None = None

    @model_validator(mode="before")
    @classmethod
    def _make_text_plain(cls, columns: dict[str, Any]) -> dict[str, Any]:
        return {key: plain(v) if isinstance(v, str) else v for key, v in columns.items()}

    @model_validator(mode="after")
    def _check_consistent(self) -> "Row":
        if (self.status == "ok") != (None not in (self.token_accuracy, self.exact_match)):
            raise ValueError("a row has scores if and only if its status is ok")
        return self

    @property
    def scored_as(self) -> Variant:
        return _variant(self.extension, self.task_options, self.eval_seed)

    @property
    def training(self) -> Settings:
        return training(self.settings, self.code)

    @property
    def metric(self) -> Metric:
        """The one that decides whether the run is solved."""
        return METRICS[self.metrics.split()[0]]

    @property
    def is_users_own(self) -> bool:
        """Whether its encoding, a part of it, or its test-time method is a plug-in."""
        code = parsed(self.code)
        own = any(key.startswith("encoding") and isinstance(v, str) for key, v in code.items())
        return own or "@" in (self.extension or "")

    @property
    def pretrained(self) -> bool:
        return bool(card_of(parsed(self.settings)))

    def level(self, metric: Metric, at_training_length: float) -> Metric:
        """The metric, with what this row's run must keep to at a longer length."""
        chance = (getattr(self, metric.chance_key) or 0) if self.pretrained else None
        return metric.beside(at_training_length, chance)

    @property
    def recipe(self) -> int:
        return parsed(self.settings)["recipe"]

    @property
    def run_key(self) -> tuple[str, str]:
        """`precision: auto` trains a name in float32 on one machine, and in bf16 on another."""
        return self.run, self.precision or ""

    @property
    def was_scored(self) -> bool:
        return self.status in ("ok", "nonfinite")

    @property
    def has_weights(self) -> bool:
        return self.was_scored or self.validation_loss is not None

    @property
    def decides_solved(self) -> bool:
        """Whether this is the model as trained, on the task as trained."""
        return self.length == self.train_length and not (self.extension or self.scored_as.task)

    @property
    def corrections(self) -> list[Correction]:
        """The faults of scoring that have been mended since this row was scored."""
        if not self.was_scored:
            return []
        stored = StoredScore(
            self.score_revision,
            parsed(self.settings),
            self.scored_as,
            self.length,
            self.examples,
            self.token_accuracy,
            self.exact_match,
        )
        return missed_corrections(stored)

    @property
    def state(self) -> str:
        """The status, or "outdated" if the model's own scores can't be trusted."""
        return "outdated" if any(not c.chance_only for c in self.corrections) else self.status


def merit(row: Row) -> tuple[bool, bool, bool, bool, int]:
    """A test of N examples is the start of any larger one, so the larger loses nothing."""
    current = row.state != "outdated"
    return row.was_scored, current, not row.corrections, row.status != "pending", row.examples


def deciding_row(rows: Iterable[Row]) -> Row | None:
    """Of one run's rows, the one that says whether it learned the task."""
    own = (row for row in rows if row.decides_solved)
    return max(own, key=lambda row: (merit(row)[:3], -row.eval_seed, row.examples), default=None)


def verdict(run: Sequence[Row]) -> bool | None:
    """Whether the run with these rows is solved.

    None until it has failed or has a current score at the training length, and for a pretrained
    model, which never trained on the task.
    """
    judge = deciding_row(run)
    if any(row.pretrained for row in run) or (judge and judge.state == "outdated"):
        return None
    if judge and judge.was_scored:
        metric = judge.metric
        if (score := getattr(judge, metric.key)) is None:
            return False
        if metric.learned_at is not None:
            return metric.holds(score)
        return score < min(getattr(judge, metric.chance_key) or 0, metric.uniform)
    if any(row.solved for row in run):  # a selection of rows may lack the one that decided
        return True
    return None if all(row.status == "pending" for row in ([judge] if judge else run)) else False


def with_verdict(rows: list[Row], solved: bool | None) -> list[Row]:
    column = None if any(row.pretrained for row in rows) else bool(solved)
    return [r if r.solved is column else r.model_copy(update={"solved": column}) for r in rows]


@cache
def _variant(extension: str | None, task_options: str, eval_seed: int) -> Variant:
    return Variant(extension, dict(parsed(task_options)), eval_seed)


def variant_columns(variant: Variant) -> dict[str, Any]:
    return {
        "variant": str(variant),
        "extension": variant.extend,
        "task_options": json.dumps(variant.task),
        "eval_seed": variant.seed,
    }


def checked_row(columns: dict[str, Any]) -> Row:
    """Reads each column of JSON now, so that an odd value is blamed on its own file."""
    row = Row.model_validate(columns)
    check_settings(parsed(row.settings))
    check_metrics(row.metrics.split())
    _ = row.training, row.scored_as
    faults = "; ".join(correction.fault for correction in row.corrections)
    return row.model_copy(update={"outdated": faults}) if faults else row


def explain(error: Exception) -> str:
    """One of ODD_VALUES, in a few words."""
    if not isinstance(error, ValidationError):
        return plain(f"its settings, code or variant can't be read: {error}")
    first = error.errors()[0]
    return ": ".join([*map(str, first["loc"]), first["msg"]])


def requested_rows(folder: RunFolder, requests: list[ScoreRequest], reason: str = "") -> list[Row]:
    """A row for each request. `reason` is why any of them has no score."""
    record = folder.read_record()
    scores, _ = folder.read_scores(record.name)
    stored = {score.request: score for score in scores}
    return run_rows(record, scores, [stored.get(request, request) for request in requests], reason)


def run_rows(
    record: RunRecord, scores: list[Score], wanted: list[Score | ScoreRequest], reason: str = ""
) -> list[Row]:
    """A row for each of `wanted`. The run is judged by `scores`, which are all that it has."""
    trained_at = longest_trained(record.settings)
    judges = _rows(record, [score for score in scores if score.request.length == trained_at])
    return with_verdict(_rows(record, wanted, reason), verdict(judges))


def _rows(record: RunRecord, wanted: Sequence[Score | ScoreRequest], reason: str = "") -> list[Row]:
    settings, trained, began = record.settings, record.trained, record.provenance
    shared = {
        "run": record.name,
        "task": Path(settings["task"]["name"]).stem,
        "encoding": Path(settings["encoding"]["name"]).stem,
        "seed": settings["seed"],
        "train_length": longest_trained(settings),
        "label": plain(settings.get("label") or "") or record.encoding_label,
        "task_label": record.task_label,
        "validation_loss": trained and trained.validation_loss,
        "train_seconds": trained and trained.seconds,
        "weights": trained and trained.weights,
        "precision": began and began.precision,
        "provenance": began
        and f"posx {began.posx}, torch {began.torch}, {began.hardware}, threads {began.threads}",
        "metrics": " ".join(record.metrics),
        "data": record.data,
        "parameters": trained and trained.parameters,
        "steps": trained and trained.steps,
        "cpu_seconds": trained and trained.cpu_seconds,
        "operations": trained and trained.operations,
        "format_version": record.format_version,
        "code": json.dumps(record.code),
        "settings": json.dumps(settings),
    }
    if record.failure:
        missing = {"status": record.failure.status, "reason": record.failure.reason}
    elif reason and trained:
        missing = {"status": "failed", "reason": reason}
    else:
        missing = {"status": "pending", "reason": f"not {'scored' if trained else 'trained'} yet"}
    rows = []
    for item in wanted:
        if isinstance(item, Score):
            request, outcome = item.request, {**vars(item), "score_revision": item.revision}
            if BITS_PER_BYTE.key in record.metrics:
                outcome["bits_per_byte"] = item.loss and item.loss / BITS_PER_BYTE.unit
                outcome["baseline_bits"] = (
                    item.baseline_loss and item.baseline_loss / BITS_PER_BYTE.unit
                )
        else:
            request, outcome = item, {**missing, "examples": item.most_examples}
        asked = {**variant_columns(request.variant), "length": request.length}
        # An extension of learned positions replaces the untrained rows that their note is about.
        note = None if request.extend and shared["encoding"] == "learned" else record.note or None
        rows.append(checked_row({**outcome, **shared, **asked, "note": note}))
    return rows
