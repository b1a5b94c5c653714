"""From stored scores to tables and figures. Nothing in this package imports torch.

data/ reads and selects rows, analysis/ groups and compares them, document.py puts the tables
together, and render/ and plots/ give each format.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from posx.config.sections import ReportSettings
from posx.errors import InputError, warn
from posx.reports.analysis import best
from posx.reports.analysis.comparison import check_baseline, pairings
from posx.reports.analysis.groups import unmatched
from posx.reports.data import select_runs
from posx.reports.data.backup import keep_if_irreplaceable
from posx.reports.data.io import to_csv, to_json
from posx.reports.data.merge import merge
from posx.reports.data.rows import Row
from posx.reports.data.sources import Sources, read_sources
from posx.reports.document import Document
from posx.reports.render import latex, markdown, tensorboard
from posx.reports.text import plain
from posx.store import outputs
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

    # Keys of ReportSettings, for this time only.
    asked: dict[str, Any] = field(default_factory=dict)
    # Gives the rows that a sweep asks for, and says which of them are missing.
    of_sweep: Callable[[list[Row]], tuple[list[Row], list[str]]] | None = None
    look: ReportSettings | None = None  # in place of the one that the folder keeps

    @property
    def is_passing(self) -> bool:
        """Whether it differs from the report that a sweep of this folder writes."""
        return bool(self.of_sweep or self.asked.keys() - {"tensorboard"})


def read_report(sources: list[Path], out: Path, view: View) -> tuple[Document, Sources]:
    """With no sources, the report is of `out` itself. Writes nothing."""
    found = read_sources(sources or [out])
    rows, missing = view.of_sweep(found.rows) if view.of_sweep else (found.rows, [])
    look = view.look or Results(sources[0] if sources else out).read_report_settings()
    document = select(rows, look, view.asked)
    document.problems += [*found.problems, *missing]
    for folder, _ in found.folders:
        folder.warn_if_stale()
    return document, found


def write_report(sources: list[Path], out: Path, view: View, with_figures: bool) -> Document:
    results = Results(out)
    results.check_usable()
    # Under the lock, the last command to read the runs is also the last to write the tables.
    with results.locked("report") if results.runs() else nullcontext():
        document, found = read_report(sources, out, view)
        # A filter never drops the folder's own rows from results.csv, which may be their only copy.
        kept = merge([*document.rows, *_own_rows(results)]) if sources else found.rows
        keep_if_irreplaceable(results, kept)
        summary = {"cells": document.summary(), "choices": [vars(c) for c in document.choices]}
        for name, text in {
            "results.csv": to_csv(kept),
            "results.json": to_json(kept),
            "summary.json": json.dumps(summary) + "\n",
            "report.md": markdown.render(document),
            "report.tex": latex.render(document),
        }.items():
            document.written.append(outputs.write(out, name, text))
        document.written.append(
            outputs.write_set(out / "tables", latex.table_files(document), view.is_passing)
        )
        if with_figures:
            from posx.reports.render import html  # matplotlib takes most of a second to import

            page, figures = html.render(document, found)
            document.written.append(outputs.write(out, "report.html", page))
            document.written.append(outputs.write_set(out / "figures", figures, view.is_passing))
        if document.look.tensorboard:
            with _forgiving("tensorboard", view.asked):
                document.written.append(
                    tensorboard.write(found, document.rows, out / "tensorboard")
                )
    return document


def refresh(results: Results, with_figures: bool = False) -> Document:
    """Rewrite a folder's tables, and its figures too if it has any that would go out of date."""
    return write_report([], results.path, View(), with_figures or has_figures(results.path))


def has_figures(out: Path) -> bool:
    return outputs.own_path(out, "report.html").exists()


def select(rows: list[Row], kept: ReportSettings, asked: dict[str, Any]) -> Document:
    look = kept.model_copy(update=asked)
    chosen: list[best.Choice] = []
    with _forgiving("where", asked):
        rows = select_runs.matching_rows(rows, look.where)
    with _forgiving("best", asked):
        rows, chosen = best.best(rows, look.best) if look.best else (rows, [])
    document = Document(rows, choices=chosen, look=look)
    if look.x:
        with _forgiving("x", asked):
            best.check_setting(document.panels, "--x", look.x)
    if baseline := look.baseline and plain(look.baseline):
        with _forgiving("baseline", asked):
            check_baseline(document.panels, baseline)
            document.baseline = baseline
            if not any(pairings(panel, baseline) for panel in document.panels):
                warn(f"--baseline {baseline}: there is no other row to compare with it")
    for line in [] if "where" in asked else unmatched(document.panels, look):
        warn(line)
    return document


@contextmanager
def _forgiving(key: str, asked: dict[str, Any]) -> Iterator[None]:
    """A config's `report:` may name runs that are still to come, which must not cost the tables."""
    try:
        yield
    except InputError as error:
        if key in asked:
            raise
        warn(f"report.{key} is left out for now: {error}")


def _own_rows(results: Results) -> list[Row]:
    has_own = results.runs() or outputs.own_path(results.path, "results.csv").exists()
    return read_sources([results.path]).rows if has_own else []
