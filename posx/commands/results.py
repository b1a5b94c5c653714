"""report, runs and rm: the commands that read a results folder. Importing this needs no torch."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from posx.config.identity import Variant
from posx.config.sections import ReportSettings
from posx.config.validation import validate
from posx.errors import InputError, counted, warn
from posx.reports import notes
from posx.reports.build import View, read_report, refresh, write_report
from posx.reports.data.rows import Row, deciding_row, verdict
from posx.reports.data.select_runs import by_run, matching_rows
from posx.reports.data.settings import what_differs
from posx.reports.data.sources import read_sources
from posx.reports.document import Document
from posx.reports.text import plain
from posx.store.folders import Results, RunFolder
from posx.store.outputs import own_path

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from posx.config.load import ConfigSource, OverrideSource, Study
    from posx.config.resolve import Config

References = Sequence[str | Path]
Place = tuple[str, Variant, int]  # a run, a variant and a length

_RUN_KEYS = (
    "run path state reason metric score solved parameters steps train_seconds differs".split()
)


def runs(out: Path, where: Sequence[str]) -> list[dict[str, Any]]:
    results = Results(out)
    if not results.runs():
        raise InputError(f"there are no runs in {results.path}; run `posx train` or `posx sweep`")
    found = read_sources([results.path])
    rows_of = by_run(found.rows)
    picked = {row.run for row in matching_rows(found.rows, where)} if found.rows else set()
    shown = [(folder, row) for folder, row in found.folders if row.run in picked]
    differences = what_differs([(row.settings, row.code) for _, row in shown])
    entries = [
        _entry(folder, rows_of[row.run], different)
        for (folder, row), different in zip(shown, differences, strict=True)
    ]
    readable = {folder for folder, _ in found.folders}
    for folder in [] if where else results.runs():
        if folder not in readable:
            reason = next((text for text in found.problems if folder.path.name in text), "")
            entries.append(
                {
                    **dict.fromkeys(_RUN_KEYS),
                    **_location(folder),
                    "state": "unreadable",
                    "reason": reason,
                }
            )
    return entries


def _location(folder: RunFolder) -> dict[str, str]:
    return {"run": plain(folder.path.name), "path": str(folder.path)}


def _entry(folder: RunFolder, rows: list[Row], different: str) -> dict[str, Any]:
    row, status = deciding_row(rows) or rows[0], folder.status()
    folder.warn_if_stale()
    values = {
        **vars(row),
        **_location(folder),
        "state": status.state,
        "reason": plain(status.reason) or None,
        "solved": verdict(rows),
        "metric": row.metric.key,
        "score": getattr(row, row.metric.key) if row.decides_solved else None,
        "differs": different,
    }
    return {key: values[key] for key in _RUN_KEYS}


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
        matching = [RunFolder(Path(entry["path"])) for entry in runs(out, where)]
        paths = {folder.path.resolve() for folder in named}
        if not (both := [run for run in matching if not paths or run.path.resolve() in paths]):
            raise InputError("--where matches none of the runs that you named")
        return both
    return results.runs() if every else named or [results.latest()]


def runs_to_remove(
    out: Path, references: References, failed: bool, where: Sequence[str]
) -> list[RunFolder]:
    """Each condition that is given narrows the choice."""
    if not (references or failed or where):
        raise InputError("name the runs to delete, or pass --failed or --where")
    if any(not str(reference).strip() for reference in references):
        raise InputError("a run's name is empty")
    chosen = list(dict.fromkeys(choose_runs(out, references, not references, where)))
    for folder in chosen:
        if not folder.results:  # so that a folder which merely has a run.json is left alone
            folder.read_record()
    chosen = [folder for folder in chosen if not failed or folder.status().has_failed]
    _warn_of_children(chosen)
    return chosen


def _warn_of_children(doomed: list[RunFolder]) -> None:
    paths, children = {folder.path.resolve() for folder in doomed}, defaultdict(list)
    for results in filter(None, dict.fromkeys(folder.results for folder in doomed)):
        for run in results.runs():
            parent = run.parent()
            if parent and parent.path.resolve() in paths and run.path.resolve() not in paths:
                children[parent.path.name].append(run.path.name)
    for name, own in children.items():
        warn(f"{name} is the parent of {', '.join(own)}, which can't train again without it")


def remove(folders: list[RunFolder]) -> None:
    """All or none. The tables are rewritten, and the old results.csv is kept as a copy."""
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


def report(view: View, with_figures: bool) -> Document:
    document = write_report(view, with_figures)
    if not view.sources and Results(view.out).runs():
        Results(view.out).keep_report_settings(view.options)
    if view.asked.get("x") and not with_figures:
        warn("--x is for the figures, which --tables-only leaves out")
    for problem in [*document.problems, *notes.outdated(document.panels)]:
        warn(problem)
    return document


def figures(view: View) -> "dict[str, Figure]":
    from posx.reports.plots.figures import draw  # which imports matplotlib

    return {name: drawing.figure for name, drawing in draw(*read_report(view)).items()}


def view_of(
    sources: Sequence[str | Path],
    out: Path,
    flags: dict[str, Any],
    config: "ConfigSource | None",
    overrides: "OverrideSource",
    trust_code: bool,
) -> View:
    """`flags` holds keys of a `report:` section. One that is empty leaves that key as it is."""
    if overrides and config is None:
        raise InputError("--set changes the sweep that --config names; to filter, use --where")
    given = validate(ReportSettings, "", {key: value for key, value in flags.items() if value})
    paths, asked = [Path(source) for source in sources], given.model_dump(exclude_unset=True)
    if config is None:
        return View(out, paths, asked)

    from posx.config.load import load_study  # which imports torch
    from posx.model.pretrained.files import describe
    from posx.store.runs import run_finder

    finder = run_finder(Results([*paths, out][0]), trust_code)
    study = load_study(config, overrides, trust_code, finder, describe)
    return View(out, paths, asked, partial(_rows_of_study, study), study.report)


def _rows_of_study(study: "Study", rows: list[Row]) -> tuple[list[Row], list[str]]:
    """The rows that it asks for, and a line on any that are missing."""
    asked = _asked(study.cells)
    for recipe, configs in () if _has_results(rows, asked) else study.under_earlier_recipes():
        if _has_results(rows, earlier := _asked(configs)):
            warn(
                f"--config: it uses recipe {study.cells[0].recipe}, but its results here are those "
                f"of recipe {recipe}, so those are reported"
            )
            asked = earlier
            break
    if not (rows := [row for row in rows if _place(row) in asked]):
        raise InputError("--config: none of its runs is here; run `posx sweep` with it first")
    return rows, _missing(rows, asked)


def _asked(cells: "list[Config]") -> set[Place]:
    from posx.jobs.plan import plan

    return {(job.name, r.variant, r.length) for job in plan(cells) for r in job.requests}


def _place(row: Row) -> Place:
    return row.run, row.scored_as, row.length


def _has_results(rows: list[Row], asked: set[Place]) -> bool:
    return any(row.status != "pending" and _place(row) in asked for row in rows)


def _missing(rows: list[Row], asked: set[Place]) -> list[str]:
    """Only what has no row: one that is pending or failed speaks for itself."""
    runs, trained = {run for run, _, _ in asked}, {row.run for row in rows if row.has_weights}
    lacks = []
    if absent := runs - {row.run for row in rows}:
        lacks.append(f"{len(absent)} of the config's {counted(len(runs), 'run')}")
    if unscored := sum(run in trained for run, _, _ in asked - set(map(_place, rows))):
        lacks.append(f"{counted(unscored, 'score')} of its trained runs")
    if not lacks:
        return []
    return [
        f"--config: this report lacks {' and '.join(lacks)}; `posx sweep` makes what is missing"
    ]
