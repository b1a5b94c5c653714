"""Rows: one for each run, variant and length. Everything in a report is made from them."""

import csv
import io
import json
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from posx.config.requests import ScoreRequest
from posx.config.text import decode
from posx.errors import FileError, InputError
from posx.store import files
from posx.store.folders import NewerFormat, Results, RunFolder
from posx.store.records import FORMAT_VERSION, RunRecord, Score, check_settings
from posx.tasks.metrics import EXACT_MATCH

if TYPE_CHECKING:
    from pandas import DataFrame

# A spreadsheet runs a cell that starts with one of these, so a quote goes before it.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


class Row(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    run: str
    task: str
    encoding: str
    variant: str
    seed: int
    train_length: int
    length: int
    examples: int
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

    @model_validator(mode="after")
    def _check_consistent(self) -> "Row":
        if (self.status == "ok") != (None not in (self.token_accuracy, self.exact_match)):
            raise ValueError("a row has scores if and only if its status is ok")
        return self


@cache
def parsed(text: str) -> dict[str, Any]:
    """A row's settings or code. Shared between callers, who must not change it."""
    return json.loads(text)


def requested_rows(folder: RunFolder, requests: list[ScoreRequest], reason: str = "") -> list[Row]:
    """A row for each request. `reason` is why any of them has no score."""
    record = folder.read_record()
    scores, _ = folder.read_scores(record.name)
    stored = {score.request: score for score in scores}
    return _rows(record, scores, [stored.get(request, request) for request in requests], reason)


def folder_rows(results: Results) -> tuple[list[Row], list[str]]:
    """The rows of every run, and a message for each file that could not be read."""
    rows, problems = [], []
    for folder in results.runs():
        try:
            record = folder.read_record()
        except FileError as error:
            problems.append(str(error))
            continue
        scores, unread = folder.read_scores(record.name)
        problems += unread
        wanted: list[Score | ScoreRequest] = [*scores]
        if record.failure or not scores:
            scoring = record.settings["eval"]
            wanted += [
                ScoreRequest(length, scoring["examples"], scoring["seed"])
                for length in scoring["lengths"]
            ]
        rows += _rows(record, scores, wanted)
    return merge(rows), problems


def merge(rows: Iterable[Row]) -> list[Row]:
    """One row for each run, variant and length: the one with most examples, or else the first.

    A test of N examples is the start of any larger one, so the larger loses nothing.
    """
    best: dict[tuple[Any, ...], Row] = {}
    for row in rows:
        key = (row.run, row.precision, row.variant != "plain", row.variant, row.length)
        held = best.setdefault(key, row)
        if _merit(row) > _merit(held):
            best[key] = row
    return [best[key] for key in sorted(best, key=lambda key: (key[0], key[1] or "", *key[2:]))]


def _merit(row: Row) -> tuple[bool, int]:
    return row.chance is not None, row.examples


def _rows(
    record: RunRecord, scores: list[Score], wanted: list[Score | ScoreRequest], reason: str = ""
) -> list[Row]:
    settings, trained, began = record.settings, record.trained, record.provenance
    shared = {
        "run": record.name,
        "task": Path(settings["task"]["name"]).stem,
        "encoding": Path(settings["encoding"]["name"]).stem,
        "seed": settings["seed"],
        "train_length": settings["train"]["length"],
        "solved": _is_solved(settings["train"]["length"], scores),
        "label": settings.get("label") or record.encoding_label,
        "task_label": record.task_label,
        "validation_loss": trained and trained.validation_loss,
        "train_seconds": trained and trained.seconds,
        "precision": began and began.precision,
        "provenance": began
        and f"posx {began.posx}, torch {began.torch}, {began.hardware}, threads {began.threads}",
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
        request = item.request if isinstance(item, Score) else item
        outcome = vars(item) if isinstance(item, Score) else missing
        variant = str(request.variant)
        examples = item.examples if isinstance(item, Score) else request.most_examples
        asked = {"variant": variant, "length": request.length, "examples": examples}
        note = None if request.extend else record.note or None
        rows.append(Row.model_validate({**outcome, **shared, **asked, "note": note}))
    return rows


def _is_solved(train_length: int, scores: list[Score]) -> bool:
    own = [
        score
        for score in scores
        if score.request.length == train_length and not (score.request.extend or score.request.task)
    ]
    best = max(own, key=lambda s: (-s.request.seed, s.examples), default=None)
    return best is not None and EXACT_MATCH.holds(best.exact_match or 0)


def to_csv(rows: list[Row]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(Row.model_fields)
    for row in rows:
        writer.writerow(
            f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value
            for value in vars(row).values()
        )
    return text.getvalue()


def to_json(rows: list[Row]) -> str:
    return "[\n" + ",\n".join(row.model_dump_json() for row in rows) + "\n]\n"


def to_frame(rows: list[Row]) -> "DataFrame":
    import pandas as pd

    frame = pd.DataFrame([vars(row) for row in rows], columns=list(Row.model_fields))
    return frame.astype({"token_accuracy": float, "exact_match": float})


def _csv_reader(path: Path) -> "csv.DictReader[str]":
    """Also as a spreadsheet saves it again, with semicolons or tabs."""
    text = decode(files.read_bytes(path), path)
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    return csv.DictReader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)


def runs_in_csv(path: Path) -> set[str]:
    """A file that is not posx's counts as one unknown run."""
    try:
        return {line["run"] for line in _csv_reader(path) if line["run"]}
    except (csv.Error, KeyError, InputError):
        return {"unknown"}


def read_csv(path: Path) -> list[Row]:
    reader = _csv_reader(path)
    rows = []
    try:
        for line in reader:
            fields = {key: value.removeprefix("'") for key, value in line.items() if key and value}
            if fields:
                rows.append(_read_row(fields, f"{path}:{reader.line_num}"))
    except csv.Error as error:
        raise InputError(f"{path}:{reader.line_num}: not a whole CSV file: {error}") from error
    return rows


def _read_row(fields: dict[str, str], where: str) -> Row:
    version = fields.get("format_version", "")
    if version.isdigit() and int(version) > FORMAT_VERSION:
        raise NewerFormat(f"{where}: this row has format {version}; upgrade posx to read it")
    try:
        row = Row.model_validate(fields)
        check_settings(parsed(row.settings))
        dict(parsed(row.code))
    except ValidationError as error:
        first = error.errors()[0]
        column = ".".join(map(str, first["loc"]))
        raise InputError(f"{where}: not a row of posx's: {column}: {first['msg']}") from error
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{where}: the settings or code column is damaged: {error}") from error
    return row
