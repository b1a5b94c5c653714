"""Writing into a folder that may hold the user's own files, or the only copy of a score."""

import csv
import hashlib
import re
from collections import defaultdict
from pathlib import Path

from posx.errors import InputError, warn
from posx.reports.data.io import csv_reader, read_csv
from posx.reports.data.merge import merit, same_weights
from posx.reports.data.rows import Row
from posx.reports.text import counted
from posx.store import files
from posx.store.folders import NewerFormat, Results

# How each file that posx writes begins, in every release.
_OPENINGS = {
    "results.json": rb'\[\s*(\]\s*\Z|\{"run":.*"task_label":)',
    "summary.json": rb'\{"cells": \[.*"choices": \[',
    "report.md": rb"# posx results\r?\n",
    "report.tex": rb"% Compiles alone, or through \\input",
    "report.html": rb"\s*<!doctype html>.{0,300}<title>posx results</title>",
    "index.txt": rb"(([\w.-]*-\d+-\w+|(posx-)*overview|[\w.-]{80})(-\d+)?\r?\n)*\Z",
}
_PREFIX = "posx-"


def own_path(folder: Path, name: str) -> Path:
    """Where posx keeps this file: as `posx-NAME`, if a file of the user's has or had the name."""
    path = folder / name
    aside = folder / f"{_PREFIX}{name}"
    if aside.exists() and _may_replace(aside, name):
        return aside
    while not _may_replace(path, name):
        path = renamed(path)
    return path


def renamed(path: Path) -> Path:
    return path.with_name(f"{_PREFIX}{path.name}")


def write(folder: Path, name: str, text: str) -> Path:
    path = own_path(folder, name)
    if path.name != name and not path.exists():
        warn_of_kept(folder / name, path)
    files.write_atomically(path, text)
    return path


def write_set(folder: Path, texts: dict[str, str], pattern: str, opening: str) -> None:
    """Replace the files of this pattern that start with `opening`, and so are posx's own."""
    earlier = [path for path in folder.glob(pattern) if path.is_file()]
    own = {path for path in earlier if files.read_bytes(path).startswith(opening.encode())}
    for name, text in texts.items():
        path = folder / name
        while path.exists() and path not in own:
            path = renamed(path)
        if path.name != name and not path.exists():
            warn_of_kept(folder / name, path)
        files.write_atomically(path, text)
        own.discard(path)
    for path in own:
        with files.writing(path):
            path.unlink()


def warn_of_kept(theirs: Path, ours: Path) -> None:
    warn(f"posx did not write {theirs}, so it is left as it is; see {ours} instead")


def _may_replace(path: Path, name: str) -> bool:
    if not path.is_file():
        return not path.exists()
    if not path.stat().st_size:
        return True
    if name == "results.csv":
        return {"run", "task_label", "settings"} <= _columns(path)
    return re.match(_OPENINGS[name], files.read_bytes(path), re.DOTALL) is not None


def _columns(path: Path) -> set[str]:
    try:
        return set(csv_reader(path).fieldnames or ())
    except (csv.Error, InputError):
        return set()


def keep_if_irreplaceable(results: Results, new_rows: list[Row]) -> None:
    """Before results.csv is rewritten, copy it aside if it holds anything that would be lost."""
    path = own_path(results.path, "results.csv")
    if path.is_file() and (loss := _what_would_be_lost(path, results, new_rows)):
        content = files.read_bytes(path)
        copy = path.with_name(f"results-{hashlib.sha256(content).hexdigest()[:8]}.csv")
        files.write_atomically(copy, content)
        warn(f"{loss}; its rows are kept in {copy}")


def _what_would_be_lost(path: Path, results: Results, new_rows: list[Row]) -> str | None:
    try:
        old_rows = read_csv(path)
    except (InputError, NewerFormat):
        return f"{path} can't be read"
    known = {row.run for row in new_rows} | {folder.path.name for folder in results.runs()}
    if gone := {row.run for row in old_rows} - known:
        return f"{len(gone)} runs of {path} have no folder in runs/"
    successors = defaultdict(list)
    for row in new_rows:
        successors[row.run_key, row.scored_as, row.length].append(row)
    lost = sum(
        not any(
            same_weights(old, new) and merit(new) >= merit(old)
            for new in successors[old.run_key, old.scored_as, old.length]
        )
        for old in old_rows
        if old.was_scored
    )
    if lost:
        return f"{path} has {counted(lost, 'score')} that the new table lacks"
    if added := _columns(path) - {"", *Row.model_fields}:
        return f"{path} has {counted(len(added), 'column')} that posx does not write"
    return None
