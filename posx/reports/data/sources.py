"""Reading rows and training curves from results folders and CSV files."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from posx.config.identity import ScoreRequest, longest_trained
from posx.config.plugins import RUN_RECORD
from posx.errors import FileError, InputError, warn
from posx.reports.data.io import read_csv
from posx.reports.data.merge import merge, same_weights
from posx.reports.data.rows import ODD_VALUES, Row, explain, run_rows, verdict
from posx.reports.text import plain
from posx.store import files
from posx.store.folders import Results, RunFolder
from posx.store.outputs import own_path
from posx.store.records import RunRecord, Score

Point = TypeVar("Point")
Curves = dict[tuple[str, str], list[Point]]  # by `Row.run_key`


@dataclass
class Sources:
    rows: list[Row] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # files that could not be read
    folders: list[tuple[RunFolder, Row]] = field(default_factory=list)  # each with one of its rows

    def curves(self, rows: list[Row], read: Callable[[RunFolder], list[Point]]) -> Curves[Point]:
        """Those of the very weights that these rows scored."""
        shown = {row.run_key: row for row in rows}
        curves: Curves[Point] = {}
        for folder, own in self.folders:
            if own.run_key in shown and same_weights(own, shown[own.run_key]):
                try:
                    curves[own.run_key] = curves.get(own.run_key) or read(folder)
                except FileError as error:
                    warn(plain(str(error)))
        return curves


def read_sources(paths: list[Path]) -> Sources:
    """A run that several sources hold counts once."""
    found = Sources()
    for path in paths:
        if folders := Results(path).runs():
            for folder in folders:
                _add_run(found, folder)
        elif (table := own_path(path, "results.csv") if path.is_dir() else path).is_file():
            found.rows += read_csv(table)
        elif (path / "results.csv").is_file():
            found.rows += read_csv(path / "results.csv")  # to say why it is not posx's
        else:
            raise InputError(
                f"there are no runs or results.csv in {path}; "
                "run `posx train` or `posx sweep` first, or name another folder"
            )
    return Sources(merge(found.rows), [plain(problem) for problem in found.problems], found.folders)


def folder_verdict(folder: RunFolder) -> bool | None:
    """Whether the run is solved, by its stored scores. None also if it can't be read."""
    _add_run(found := Sources(), folder)
    return verdict(found.rows)


def _add_run(found: Sources, folder: RunFolder) -> None:
    try:
        record = folder.read_record()
        scores, unread = folder.read_scores(record.name)
        found.problems += unread
        rows = run_rows(record, scores, [*scores, *_unscored(record, scores)])
    except FileError as error:
        found.problems.append(str(error))
    except ODD_VALUES as error:
        found.problems.append(str(files.damaged(folder.path / RUN_RECORD, explain(error))))
    else:
        found.rows += rows
        found.folders.append((folder, rows[0]))


def _unscored(record: RunRecord, scores: list[Score]) -> list[ScoreRequest]:
    """What to list as missing. `posx train` scores only the training length, which is no lack."""
    scoring, trained_at = record.settings["eval"], longest_trained(record.settings)
    lengths = [trained_at, *scoring["lengths"]]
    if scores and not record.failure:
        plain_lengths = {
            s.request.length for s in scores if not (s.request.extend or s.request.task)
        }
        lengths = [] if trained_at in plain_lengths else [trained_at]
    return [ScoreRequest(length, scoring["examples"], scoring["seed"]) for length in lengths]
