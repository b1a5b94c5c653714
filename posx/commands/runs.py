"""runs and rm, and choosing runs as they do. Importing this needs no torch."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from posx.commands import Words, several
from posx.errors import InputError, warn
from posx.reports.build import refresh
from posx.reports.labels import what_differs
from posx.reports.runs import Run
from posx.reports.selection import matching
from posx.reports.sources import read_run
from posx.reports.text import plain
from posx.store.folders import Results, RunFolder
from posx.store.outputs import own_path

References = Sequence[str | Path]

_RUN_KEYS = (
    "run path state reason metric score solved parameters steps train_seconds differs".split()
)


def runs(where: Words = (), *, out: str | Path = "results") -> list[dict[str, Any]]:
    """A row for each run: its `state`, `score`, cost, and the settings in which it `differs`."""
    results = Results(Path(out))
    where = several(where)
    if not results.runs():
        raise InputError(f"there are no runs in {results.path}; run `posx train` or `posx sweep`")
    found = {folder: read_run(folder) for folder in results.runs()}
    readable = [run for run in found.values() if isinstance(run, Run)]
    shown = matching(readable, where) if readable else []
    differences = what_differs([(run.stored, run.code) for run in shown])
    entries = [_entry(run, text) for run, text in zip(shown, differences, strict=True)]
    for folder, problem in found.items():
        if isinstance(problem, str) and not where:
            entries.append({**_location(folder), "state": "unreadable", "reason": problem})
    return [{key: entry.get(key) for key in _RUN_KEYS} for entry in entries]


def _location(folder: RunFolder) -> dict[str, str]:
    return {"run": plain(folder.path.name), "path": str(folder.path)}


def _entry(run: Run, differs: str) -> dict[str, Any]:
    assert run.folder
    status = run.folder.status()
    metric = run.first.metric.key
    row = run.deciding_row
    return {
        **vars(run.first),
        **_location(run.folder),
        "state": status.state,
        "reason": plain(status.reason) or None,
        "solved": run.solved,
        "metric": metric,
        "score": getattr(row, metric) if row and row.state == "ok" else None,
        "differs": differs,
    }


def choose_runs(
    out: Path, references: References, every: bool, where: Sequence[str]
) -> list[RunFolder]:
    """By default, the run trained last."""
    results = Results(out)
    if every and references:
        raise InputError("--all: name runs or pass --all, not both")
    if every and not where and not results.runs():
        raise InputError(f"--all: there are no runs in {results.path / 'runs'}")
    named = [results.find(reference) for reference in references]
    if where:
        listed = [RunFolder(Path(entry["path"])) for entry in runs(where, out=out)]
        paths = {folder.path.resolve() for folder in named}
        both = [run for run in listed if not paths or run.path.resolve() in paths]
        if not both:
            raise InputError("--where matches none of the runs that you named")
        return both
    return results.runs() if every else list(dict.fromkeys(named)) or [results.latest()]


def runs_to_remove(
    out: Path, references: References, failed: bool, where: Sequence[str]
) -> list[RunFolder]:
    """Each condition that is given narrows the choice."""
    if not (references or failed or where):
        raise InputError("name the runs to delete, or pass --failed or --where")
    if any(not str(reference).strip() for reference in references):
        raise InputError("a run's name is empty")
    chosen = choose_runs(out, references, not references, where)
    for folder in chosen:
        if not folder.results:  # so that a folder which merely has a run.json is left alone
            folder.read_record()
    chosen = [folder for folder in chosen if not failed or folder.status().has_failed]
    _warn_of_children(chosen)
    return chosen


def _warn_of_children(chosen: list[RunFolder]) -> None:
    paths = {folder.path.resolve() for folder in chosen}
    children = defaultdict(list)
    for results in filter(None, dict.fromkeys(folder.results for folder in chosen)):
        for run in results.runs():
            parent = run.parent()
            if parent and parent.path.resolve() in paths and run.path.resolve() not in paths:
                children[parent.path.name].append(run.path.name)
    for name, own in children.items():
        warn(f"{name} is the parent of {', '.join(own)}, which can't train again without it")


def remove(
    runs: str | Path | References = (),
    *,
    failed: bool = False,
    where: Words = (),
    out: str | Path = "results",
) -> list[str]:
    """Delete runs, without asking, and return their names."""
    return delete(runs_to_remove(Path(out), several(runs), failed, several(where)))


def delete(folders: list[RunFolder]) -> list[str]:
    """All or none. The tables are rewritten, and the old results.csv is backed up."""
    from posx.jobs import state  # which imports torch

    homes = dict.fromkeys(folder.results for folder in folders)
    # A link in runs/ goes, and not the run of another study that it points to.
    paths = [f.path if f.path.parent.name == "runs" else f.path.resolve() for f in folders]
    state.discard(
        RunFolder(path) for path in dict.fromkeys(p.parent.resolve() / p.name for p in paths)
    )
    for results in filter(None, homes):
        if results.runs():
            refresh(results)
        elif own_path(results.path, "results.csv").exists():
            warn(f"no run is left in {results.path}, so its tables stay as they were")
    return [folder.path.name for folder in folders]
