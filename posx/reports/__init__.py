"""From stored scores to tables and figures. Nothing in this package imports torch.

sources.py reads rows, merging.py and grouping.py decide which of them are alike, document.py puts
the tables together, and each format has a file of its own.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from posx.errors import warn
from posx.reports import choices, latex, markdown, outputs, selection
from posx.reports.comparison import check_baseline, pairings
from posx.reports.document import Document
from posx.reports.merging import merge
from posx.reports.rows import Row, to_csv, to_json
from posx.reports.sources import read_sources
from posx.reports.text import plain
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
    # Gives the rows that a sweep asks for, and says which of them are missing.
    of_sweep: Callable[[list[Row]], tuple[list[Row], list[str]]] | None = None
    best: str | None = None
    baseline: str | None = None


def write_report(sources: list[Path], out: Path, view: View, with_figures: bool) -> Document:
    """With no sources, the report is of `out` itself."""
    results = Results(out)
    results.check_usable()
    # Under the lock, the last command to read the runs is also the last to write the tables.
    with results.locked("report") if results.runs() else nullcontext():
        found = read_sources(sources or [out])
        document = _select(found.rows, found.problems, view)
        # A filter never drops the folder's own rows from results.csv, which may be their only copy.
        kept = merge([*document.rows, *_own_rows(results)]) if sources else found.rows
        outputs.keep_if_irreplaceable(results, kept)
        summary = {"cells": document.summary(), "choices": [vars(c) for c in document.choices]}
        for name, text in {
            "results.csv": to_csv(kept),
            "results.json": to_json(kept),
            "summary.json": json.dumps(summary) + "\n",
            "report.md": markdown.render(document),
            "report.tex": latex.render(document),
        }.items():
            document.written.append(outputs.write(out, name, text))
        if with_figures:
            from posx.reports import page  # matplotlib takes most of a second to import

            document.written += page.write(document, found, out)
    return document


def refresh(results: Results, with_figures: bool = False) -> Document:
    """Rewrite a folder's tables, and its figures too if it has any that would go out of date."""
    return write_report([], results.path, View(), with_figures or has_figures(results.path))


def has_figures(out: Path) -> bool:
    return outputs.own_path(out, "report.html").exists()


def _select(rows: list[Row], problems: list[str], view: View) -> Document:
    rows, missing = view.of_sweep(rows) if view.of_sweep else (rows, [])
    rows = selection.where(rows, view.where)
    rows, chosen = choices.best(rows, view.best) if view.best else (rows, [])
    baseline = view.baseline and plain(view.baseline)
    document = Document(rows, [*problems, *missing], baseline, chosen)
    if baseline:
        check_baseline(document.panels, baseline)
        if not any(pairings(panel, baseline) for panel in document.panels):
            warn(f"--baseline {baseline}: there is no other row to compare with it")
    return document


def _own_rows(results: Results) -> list[Row]:
    has_own = results.runs() or outputs.own_path(results.path, "results.csv").exists()
    return read_sources([results.path]).rows if has_own else []
