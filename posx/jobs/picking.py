"""Which stored runs a command means, and deleting them."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from posx.errors import FileError, InputError, warn
from posx.reports import refresh
from posx.reports.inventory import list_runs
from posx.store.folders import Results, RunFolder

References = Sequence[str | Path]


def choose_runs(
    results: Results, references: References, every: bool, where: Sequence[str] = ()
) -> list[RunFolder]:
    """By default, the run trained last."""
    if every and references:
        raise InputError("--all: name runs or pass --all, not both")
    if every and not results.runs():
        raise InputError(f"--all: there are no runs in {results.path / 'runs'}")
    named = [results.find(reference) for reference in references]
    if where:
        matching = [RunFolder(Path(entry["path"])) for entry in list_runs(results, where)]
        names = {folder.path.name for folder in named}
        if not (both := [run for run in matching if not names or run.path.name in names]):
            raise InputError("--where matches none of the runs that you named")
        return both
    return results.runs() if every else named or [results.latest()]


def runs_to_remove(
    results: Results, references: References, failed: bool, where: Sequence[str]
) -> list[RunFolder]:
    """Each condition that is given narrows the choice."""
    if not (references or failed or where):
        raise InputError("name the runs to delete, or pass --failed or --where")
    if any(not str(reference).strip() for reference in references):
        raise InputError("a run's name is empty")
    chosen = list(dict.fromkeys(choose_runs(results, references, not references, where)))
    for folder in chosen:
        if not folder.results:  # so that a folder which merely has a run.json is left alone
            folder.read_record()
    return [folder for folder in chosen if not failed or _has_failed(folder)]


def remove(folders: list[RunFolder]) -> None:
    """All or none. The tables are rewritten, and the old results.csv is kept as a copy."""
    from posx.jobs import state  # which imports torch

    homes = dict.fromkeys(folder.results for folder in folders)
    state.discard(RunFolder(folder.path.resolve()) for folder in folders)
    for results in filter(None, homes):
        if results.runs():
            refresh(results)
        elif (results.path / "results.csv").exists():
            warn(f"no run is left in {results.path}, so its tables stay as they were")


def _has_failed(folder: RunFolder) -> bool:
    with suppress(FileError):
        return folder.read_record().failure is not None
    return False
