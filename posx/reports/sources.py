"""Reading runs from results folders and CSV files."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from posx.config.identity import ScoreRequest, longest_trained
from posx.config.plugins import RUN_RECORD
from posx.errors import FileError, InputError
from posx.reports.rows import ODD_VALUES, Row, checked_row, explain, read_csv, variant_columns
from posx.reports.runs import Run, merge, verdict, with_verdict
from posx.reports.text import plain
from posx.store import files, outputs
from posx.store.folders import Results, RunFolder, Status
from posx.store.records import RunRecord, Score
from posx.tasks.metrics import BITS_PER_BYTE


def read_sources(paths: Sequence[Path]) -> tuple[list[Run], list[str]]:
    """The runs, of which each counts once, and a line for each file that can't be read."""
    rows = []
    folders = []
    problems = []
    for path in paths:
        stored = Results(path).runs()
        for folder in stored:
            own, unread = _stored_rows(folder)
            rows += own
            problems += unread
            if own:
                folders.append((folder, own[0]))
        if not stored:
            rows += read_csv(_csv_at(path))
    return merge(rows, folders), [plain(problem) for problem in problems]


def _csv_at(path: Path) -> Path:
    table = outputs.own_path(path, "results.csv") if path.is_dir() else path
    if not table.is_file():
        raise InputError(
            f"there are no runs or results.csv in {path}; "
            "run `posx train` or `posx sweep` first, or name another folder"
        )
    return table


def read_run(folder: RunFolder) -> Run | str:
    """The run, or why it can't be read."""
    rows, problems = _stored_rows(folder)
    return merge(rows, [(folder, rows[0])])[0] if rows else plain(problems[0])


def folder_verdict(folder: RunFolder) -> bool | None:
    """Whether the run is solved. None also if it can't be read."""
    return verdict(_stored_rows(folder)[0])


def requested_rows(
    folder: RunFolder, wanted: Sequence[ScoreRequest | Score], reason: str = ""
) -> list[Row]:
    """A row for each request or score. `reason` is why any of the requests has no score."""
    record = folder.read_record()
    scores, _ = folder.read_scores(record.name)
    stored: dict[Any, Score] = {score.request: score for score in scores}
    found = [item if isinstance(item, Score) else stored.get(item, item) for item in wanted]
    trained_at = longest_trained(record.settings)
    deciding = [score for score in scores if score.request.length == trained_at]
    status = folder.status()
    rows = _rows(record, status, found, reason)
    return with_verdict(rows, verdict([*_rows(record, status, deciding), *rows]))


def _stored_rows(folder: RunFolder) -> tuple[list[Row], list[str]]:
    try:
        record = folder.read_record()
        scores, problems = folder.read_scores(record.name)
        return _rows(record, folder.status(), [*scores, *_unscored(record, scores)]), problems
    except FileError as error:
        return [], [str(error)]
    except ODD_VALUES as error:
        return [], [str(files.damaged(folder.path / RUN_RECORD, explain(error)))]


def _unscored(record: RunRecord, scores: list[Score]) -> list[ScoreRequest]:
    """What to list as missing. `posx train` scores only the training length, which is no lack."""
    scoring = record.settings["eval"]
    lengths = [longest_trained(record.settings)]
    if record.failure or not scores:
        lengths += scoring["lengths"]
    scored = {s.request.length for s in scores if not (s.request.extend or s.request.task)}
    return [
        ScoreRequest(length, scoring["examples"], scoring["seed"])
        for length in lengths
        if length not in scored
    ]


def _rows(
    record: RunRecord, status: Status, items: Sequence[Score | ScoreRequest], reason: str = ""
) -> list[Row]:
    shared = _run_columns(record)
    rows = []
    for item in items:
        request = item.request if isinstance(item, Score) else item
        if isinstance(item, Score) and item.outdated:
            outcome = {"status": "outdated", "reason": item.outdated, "examples": item.examples}
        elif isinstance(item, Score) and status.state != "outdated":
            outcome = _score_columns(item, record)
        else:
            outcome = {**_why_missing(status, reason), "examples": request.most_examples}
        asked = {**variant_columns(request.variant), "length": request.length}
        # These methods replace the untrained rows that the note on learned positions is about.
        if record.settings["encoding"]["name"] != "learned" or request.extend not in (
            "clamp",
            "interpolate",
        ):
            asked["note"] = record.note or None
        if "path" in request.variant.task or outcome.get("data"):
            asked["data"] = outcome.get("data")
        rows.append(checked_row({**outcome, **shared, **asked}))
    return rows


def _why_missing(status: Status, reason: str) -> dict[str, Any]:
    if status.has_failed or status.state == "outdated":
        return {"status": status.state, "reason": status.reason}
    if status.state in ("pending", "started"):
        return {"status": "pending", "reason": "not trained yet"}
    if reason:
        return {"status": "failed", "reason": reason}
    return {"status": "pending", "reason": "not scored yet"}


def _score_columns(score: Score, record: RunRecord) -> dict[str, Any]:
    columns = {**vars(score), "score_revision": score.revision}
    columns["by_depth"] = score.by_depth and json.dumps(score.by_depth)
    if BITS_PER_BYTE.key in record.metrics:
        columns["bits_per_byte"] = score.loss and score.loss / BITS_PER_BYTE.unit
        columns["baseline_bits"] = score.baseline_loss and score.baseline_loss / BITS_PER_BYTE.unit
    return columns


def _run_columns(record: RunRecord) -> dict[str, Any]:
    settings = record.settings
    columns: dict[str, Any] = {
        "run": record.name,
        "label": plain(settings.get("label") or "") or record.encoding_label,
        "task_label": record.task_label,
        "metrics": " ".join(record.metrics),
        "data": record.data,
        "format_version": record.format_version,
        "code": json.dumps(record.code),
        "settings": json.dumps(settings),
    }
    if trained := record.trained:
        columns |= {**vars(trained), "train_seconds": trained.seconds}
    if began := record.provenance:
        columns["precision"] = began.precision
        columns["provenance"] = (
            f"posx {began.posx}, torch {began.torch}, {began.hardware}, threads {began.threads}"
        )
        if began.stack and began.stack > 1:  # which changes the rounding, as threads do
            columns["provenance"] += f", stack {began.stack}"
    return columns
