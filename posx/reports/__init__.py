"""From stored scores to tables and figures. Nothing in this package imports torch."""

import hashlib
import json
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from posx.errors import InputError, warn
from posx.reports import latex, markdown, selection
from posx.reports.comparison import check_baseline
from posx.reports.document import Document
from posx.reports.rows import Row, merge, runs_in_csv, to_csv, to_json
from posx.reports.sources import read_curves, read_sources
from posx.store import files
from posx.store.folders import Results

FORMATS: dict[str, Callable[[Document], str]] = {
    "md": markdown.render,
    "csv": lambda document: to_csv(document.rows),
    "json": lambda document: to_json(document.rows),
    "latex": latex.render,
}


@dataclass(frozen=True)
class View:
    """Which rows a report shows, and how."""

    where: Sequence[str] = ()
    asked: Collection[tuple[str, str, int]] | None = None  # a sweep's runs, variants and lengths
    best: str | None = None
    baseline: str | None = None


def write_report(sources: list[Path], out: Path, view: View, with_figures: bool) -> Document:
    """With no sources, the report is of `out` itself."""
    results = Results(out)
    results.check_usable()
    # Under the lock, the last command to read the runs is also the last to write the tables.
    with results.locked("report") if results.runs() else nullcontext():
        rows, problems = read_sources(sources or [out])
        document = _select(rows, problems, view)
        kept = _rows_to_store(sources, out, rows, document)
        _keep_if_irreplaceable(results, {row.run for row in kept})
        summary = {"cells": document.summary(), "choices": [vars(c) for c in document.choices]}
        for name, text in {
            "results.csv": to_csv(kept),
            "results.json": to_json(kept),
            "summary.json": json.dumps(summary) + "\n",
            "report.md": markdown.render(document),
            "report.tex": latex.render(document),
        }.items():
            files.write_atomically(out / name, text)
        if with_figures:
            from posx.reports import page  # matplotlib takes most of a second to import

            names = {row.run for row in document.rows}
            page.write(document, read_curves(sources or [out], names), out)
    return document


def refresh(results: Results, with_figures: bool = False) -> Document:
    """Rewrite a folder's tables, and its figures too if it has any that would go out of date."""
    with_figures = with_figures or (results.path / "report.html").exists()
    return write_report([], results.path, View(), with_figures)


def _select(rows: list[Row], problems: list[str], view: View) -> Document:
    if view.asked is not None:
        rows = [row for row in rows if (row.run, row.variant, row.length) in view.asked]
        if not rows:
            raise InputError("--config: none of its runs is here; run `posx sweep` with it first")
    rows = selection.where(rows, view.where)
    rows, choices = selection.best(rows, view.best) if view.best else (rows, [])
    document = Document(rows, problems, view.baseline, choices)
    if view.baseline:
        check_baseline(document.panels, view.baseline)
    return document


def _rows_to_store(
    sources: list[Path], out: Path, rows: list[Row], document: Document
) -> list[Row]:
    """A filter never drops the folder's own rows from results.csv, which may be their only copy."""
    if not sources:
        return rows
    has_own = Results(out).runs() or (out / "results.csv").exists()
    return merge([*document.rows, *(read_sources([out])[0] if has_own else [])])


def _keep_if_irreplaceable(results: Results, still_listed: set[str]) -> None:
    """Before results.csv is rewritten, copy it aside if it has runs that are nowhere else."""
    path = results.path / "results.csv"
    if not path.is_file():
        return
    content = files.read_bytes(path)
    listed = runs_in_csv(path)
    if gone := listed - still_listed - {folder.path.name for folder in results.runs()}:
        copy = path.with_name(f"results-{hashlib.sha256(content).hexdigest()[:8]}.csv")
        files.write_atomically(copy, content)
        warn(f"{len(gone)} runs of {path} have no folder in runs/; its rows are kept in {copy}")
