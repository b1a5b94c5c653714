"""Rows: one for each run, variant and length, as results.csv and the DataFrames hold them."""

import csv
import io
import json
import re
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from posx.config.identity import Variant, card_of, longest_trained
from posx.config.parse import decode
from posx.errors import InputError
from posx.reports.settings import named, parsed
from posx.reports.text import plain
from posx.store import files, migrate
from posx.store.records import FORMAT_VERSION, check_metrics, check_settings
from posx.tasks.metrics import METRICS, USUAL_METRICS, Metric

if TYPE_CHECKING:
    from pandas import DataFrame

# What values of the wrong kind raise, wherever in a stored file they are.
ODD_VALUES = (ValueError, TypeError, AttributeError, KeyError, RecursionError)

# A spreadsheet runs a cell that starts with one of these, so a quote goes before it. Some
# spreadsheets start a cell after each semicolon.
_BEFORE_FORMULA = re.compile(r"""(^|;)(?=[ "]*[-=+@'])""")
_ADDED_QUOTE = re.compile(r"(^|;)'")
_HEADER = re.compile(r'(^|[,;\t])[\s"]*task_label[\s"]*([,;\t]|$)', re.IGNORECASE)
_FOLDERS = re.compile(r"""(?<![\w.:/\\)])(?:[A-Z]:)?[/\\](?:[^\s/\\'"]+[/\\])+""")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+([eE][-+]?\d+)?")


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
    solved: bool | None = None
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
    by_depth: str | None = None  # of needles, as JSON: a depth, those found, and those hidden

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
    def needles(self) -> dict[float, tuple[int, int]]:
        """Those found and those hidden, by depth."""
        listed = json.loads(self.by_depth or "[]")
        return {float(depth): (int(found), int(hidden)) for depth, found, hidden in listed}

    @property
    def metric(self) -> Metric:
        """The one that decides whether the run is solved."""
        return METRICS[self.metrics.split()[0]]

    def level(self, metric: Metric, at_training_length: float) -> Metric:
        """The metric, with what this row's run must keep to at a longer length."""
        if card_of(parsed(self.settings)):
            return metric.beside(at_training_length, getattr(self, metric.chance_key) or 0)
        return metric.beside(at_training_length)

    @property
    def was_scored(self) -> bool:
        return self.status in ("ok", "nonfinite")

    @property
    def has_weights(self) -> bool:
        return self.was_scored or self.validation_loss is not None

    @property
    def corrections(self) -> list[migrate.Correction]:
        """The faults of scoring that have been mended since this row was scored."""
        if not self.was_scored:
            return []
        stored = migrate.StoredScore(
            self.score_revision,
            parsed(self.settings),
            self.scored_as,
            self.length,
            self.examples,
            self.token_accuracy,
            self.exact_match,
            self.chance,
            self.data,
        )
        return [fix for fix in migrate.missed_corrections(stored) if not fix.unproven]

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
    row = Row.model_validate(columns | _from_settings(columns["settings"], columns["code"]))
    check_metrics(row.metrics.split())
    _ = row.scored_as, row.needles
    faults = "; ".join(correction.fault for correction in row.corrections)
    return row.model_copy(update={"outdated": faults}) if faults else row


@cache
def _from_settings(settings: str, code: str) -> dict[str, Any]:
    """The columns that only repeat a setting, so that a typo in one can't move a score."""
    stored = check_settings(parsed(settings))
    named(stored, parsed(code))
    return {
        "task": Path(stored["task"]["name"]).stem,
        "encoding": Path(stored["encoding"]["name"]).stem,
        "seed": stored["seed"],
        "train_length": longest_trained(stored),
    }


def explain(error: Exception) -> str:
    """One of ODD_VALUES, in a few words."""
    if not isinstance(error, ValidationError):
        return plain(f"its settings, code or variant can't be read: {error}")
    first = error.errors()[0]
    return ": ".join([*map(str, first["loc"]), first["msg"]])


def to_csv(rows: list[Row]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(Row.model_fields)
    for row in rows:
        values = _published(row).values()
        writer.writerow(_BEFORE_FORMULA.sub(r"\1'", v) if isinstance(v, str) else v for v in values)
    return text.getvalue()


def to_json(rows: list[Row]) -> str:
    lines = [json.dumps(_published(row), ensure_ascii=False, separators=(",", ":")) for row in rows]
    return "[\n" + ",\n".join(lines) + "\n]\n"


def _published(row: Row) -> dict[str, Any]:
    """Without the folders of the user's machine, since people publish these files."""
    return {
        **vars(row),
        "settings": _without_folders(row.settings, row.code),
        "reason": row.reason and _FOLDERS.sub("", row.reason),
    }


@cache
def _without_folders(settings: str, code: str) -> str:
    """A path that is part of the run's name stays, since it may be all that tells two apart."""
    hashed = json.dumps(named(parsed(settings), parsed(code)) | {"encoding": None, "task": None})

    def shortened(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: shortened(item) for key, item in value.items()}
        if isinstance(value, list):
            return [shortened(item) for item in value]
        is_path = isinstance(value, str) and PureWindowsPath(value).root  # it reads both kinds
        if is_path and json.dumps(value) not in hashed:
            return PureWindowsPath(value).name
        return value

    stored = parsed(settings)
    labels = {key: stored[key] for key in stored.keys() & {"label"}}
    return json.dumps(shortened(stored) | labels)


def to_frame(rows: list[Row]) -> "DataFrame":
    import pandas as pd

    frame = pd.DataFrame([vars(row) for row in rows], columns=list(Row.model_fields))
    return frame.astype(dict.fromkeys(METRICS, float))


def read_csv(path: Path) -> list[Row]:
    """Also as a spreadsheet saves it again: with semicolons or tabs, or under other lines."""
    lines = list(io.StringIO(decode(files.read_bytes(path), path), newline=""))
    start = next((place for place, line in enumerate(lines) if _HEADER.search(line)), None)
    if start is None:
        raise InputError(f"{path}: not a table of posx's: no line names the column task_label")
    reader = csv.reader(lines[start:], delimiter=max(",;\t", key=lines[start].count), strict=True)
    rows = []
    try:
        header = [name.strip().lower() for name in next(reader)]
        for line in reader:
            is_unended = start + reader.line_num == len(lines) and lines[-1][-1] not in "\r\n"
            if is_unended and 1 < len(line) < len(header):
                raise csv.Error("its last line is cut short")
            values = [_ADDED_QUOTE.sub(r"\1", value.strip()) for value in line]
            if any(values):
                cells = {key: value for key, value in zip(header, values, strict=False) if value}
                rows.append(_read_row(cells, f"{path}:{start + reader.line_num}"))
    except csv.Error as error:
        where = f"{path}:{start + reader.line_num}"
        raise InputError(f"{where}: not a whole CSV file: {error}") from error
    return rows


def _read_row(cells: dict[str, Any], where: str) -> Row:
    for key, column in Row.model_fields.items():
        if column.annotation == float | None and _DECIMAL_COMMA.fullmatch(cells.get(key, "")):
            cells[key] = cells[key].replace(",", ".")
    try:
        return checked_row(migrate.row(cells, where))
    except ODD_VALUES as error:
        raise InputError(f"{where}: not a row of posx's: {explain(error)}") from error
