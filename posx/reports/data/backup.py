"""results.csv may be the only copy of a score, so it is copied aside before one is lost."""

import hashlib
from collections import defaultdict
from pathlib import Path

from posx.errors import InputError, counted, warn
from posx.reports.data.io import csv_reader, read_csv
from posx.reports.data.merge import same_weights
from posx.reports.data.rows import Row, merit
from posx.store import files
from posx.store.folders import NewerFormat, Results
from posx.store.outputs import own_path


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
        return f"{path} has {counted(len(gone), 'run')} with no folder in runs/"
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
    if added := set(csv_reader(path).fieldnames or ()) - {"", *Row.model_fields}:
        return f"{path} has {counted(len(added), 'column')} that posx does not write"
    return None
