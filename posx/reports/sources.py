"""Reading rows and training curves from results folders and CSV files."""

from pathlib import Path

from posx.errors import FileError, InputError, warn
from posx.reports.rows import Row, folder_rows, merge, read_csv
from posx.store.folders import Results
from posx.store.records import CurvePoint


def read_sources(paths: list[Path]) -> tuple[list[Row], list[str]]:
    """The rows, with a run that several sources hold counted once, and any unreadable files."""
    rows: list[Row] = []
    problems: list[str] = []
    for path in paths:
        if Results(path).runs():
            found, unread = folder_rows(Results(path))
            rows += found
            problems += unread
        elif (table := path / "results.csv" if path.is_dir() else path).is_file():
            rows += read_csv(table)
        else:
            raise InputError(
                f"there are no runs or results.csv in {path}; "
                "run `posx train` or `posx sweep` first, or name another folder"
            )
    if len(paths) > 1:
        _warn_of_disagreement(rows)
    return merge(rows), problems


def read_curves(paths: list[Path], names: set[str]) -> dict[str, list[CurvePoint]]:
    curves: dict[str, list[CurvePoint]] = {}
    for folder in (folder for path in paths for folder in Results(path).runs()):
        if folder.path.name in names:
            try:
                curves.setdefault(folder.path.name, folder.read_curve())
            except FileError as error:
                warn(str(error))
    return curves


def _warn_of_disagreement(rows: list[Row]) -> None:
    first: dict[tuple[object, ...], Row] = {}
    for row in rows:
        if row.status == "ok":
            held = first.setdefault(
                (row.run, row.precision, row.variant, row.length, row.examples), row
            )
            if held.token_accuracy != row.token_accuracy:
                warn(f"{row.run} has other scores in a later source; the first source's are used")
