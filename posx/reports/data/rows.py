"""Rows: one for each run, variant and length. Everything in a report is made from them."""

import json
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from posx.config.identity import (
    Correction,
    ScoreRequest,
    Variant,
    longest_trained,
    missed_corrections,
)
from posx.config.recipes import recipe_of
from posx.reports.data.settings import Settings, parsed, training
from posx.reports.text import plain
from posx.store.folders import RunFolder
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
    solved: bool = False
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
    def recipe(self) -> int:
        return recipe_of(parsed(self.settings))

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
        return missed_corrections(self.score_revision, parsed(self.settings), self.scored_as)

    @property
    def state(self) -> str:
        """The status, or "outdated" if the model's own scores can't be trusted."""
        return "outdated" if any(not c.chance_only for c in self.corrections) else self.status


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
    settings, trained, began = record.settings, record.trained, record.provenance
    shared = {
        "run": record.name,
        "task": Path(settings["task"]["name"]).stem,
        "encoding": Path(settings["encoding"]["name"]).stem,
        "seed": settings["seed"],
        "train_length": longest_trained(settings),
        "solved": _is_solved(record, scores),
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
        note = None if request.extend else record.note or None
        rows.append(checked_row({**outcome, **shared, **asked, "note": note}))
    return rows


def _is_solved(record: RunRecord, scores: list[Score]) -> bool:
    settings, metric = record.settings, METRICS[record.metrics[0]]

    def merit(score: Score) -> tuple[bool, int, int]:
        missed = missed_corrections(score.revision, settings, score.request.variant)
        return not missed, -score.request.seed, score.examples

    own = [
        score
        for score in scores
        if score.request.length == longest_trained(settings)
        and not (score.request.extend or score.request.task)
    ]
    best = max(own, key=merit, default=None)
    if best is None or (best.loss is None and metric.learned_at is None):
        return False
    if metric.learned_at is None:
        return (best.loss or 0) < (best.baseline_loss or 0)
    return metric.holds(getattr(best, metric.key) or 0)
