"""Rows as CSV, JSON and DataFrames."""

import csv
import io
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from posx.config.parse import decode
from posx.errors import InputError
from posx.reports.data.rows import ODD_VALUES, Row, checked_row, explain
from posx.store import files, migrate
from posx.tasks.metrics import METRICS

if TYPE_CHECKING:
    from pandas import DataFrame

# A spreadsheet runs a cell that starts with one of these, so a quote goes before it.
_FORMULA_STARTS = ("=", "+", "-", "@", "'")
_HEADER = re.compile(r'(^|[,;\t])"?task_label"?([,;\t]|\s*$)')
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+([eE][-+]?\d+)?")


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
    return frame.astype(dict.fromkeys(METRICS, float))


def csv_reader(path: Path) -> "csv.DictReader[str]":
    """Also as a spreadsheet saves it again: with semicolons or tabs, or under other lines."""
    lines = list(io.StringIO(decode(files.read_bytes(path), path), newline=""))
    start = next((place for place, line in enumerate(lines) if _HEADER.search(line)), None)
    if start is None and any(map(str.strip, lines)):
        raise InputError(f"{path}: not a table of posx's: no line names the column task_label")
    start = start or 0
    delimiter = max(",;\t", key="".join(lines[start : start + 1]).count)
    # Blank lines stand in for those above the header, so that messages count lines rightly.
    reader = csv.DictReader(["\n"] * start + lines[start:], delimiter=delimiter, strict=True)
    for _ in range(start):
        next(reader.reader)
    return reader


def read_csv(path: Path) -> list[Row]:
    reader = csv_reader(path)
    rows = []
    try:
        for line in reader:
            fields = {key: value.removeprefix("'") for key, value in line.items() if key and value}
            if fields:
                rows.append(_read_row(fields, f"{path}:{reader.line_num}"))
    except csv.Error as error:
        raise InputError(f"{path}:{reader.line_num}: not a whole CSV file: {error}") from error
    return rows


_DECIMAL_COLUMNS = [
    key for key, spec in Row.model_fields.items() if spec.annotation == float | None
]


def _read_row(fields: dict[str, Any], where: str) -> Row:
    for key in _DECIMAL_COLUMNS:
        if _DECIMAL_COMMA.fullmatch(fields.get(key, "")):
            fields[key] = fields[key].replace(",", ".")
    try:
        return checked_row(migrate.row(fields, where))
    except ODD_VALUES as error:
        raise InputError(f"{where}: not a row of posx's: {explain(error)}") from error
