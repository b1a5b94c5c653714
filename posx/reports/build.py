"""Building a report from its sources, and writing its files."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from posx.config.sections import ReportSettings
from posx.errors import InputError, counted, warn
from posx.reports.analysis import best
from posx.reports.analysis.comparison import check_baseline, pairings
from posx.reports.analysis.groups import unmatched
from posx.reports.data import select_runs
from posx.reports.data.io import csv_reader, read_csv, to_csv, to_json
from posx.reports.data.merge import merge, same_weights
from posx.reports.data.rows import Row, merit
from posx.reports.data.sources import Sources, read_sources
from posx.reports.document import Document
from posx.reports.render import latex, markdown, tensorboard
from posx.reports.text import plain
from posx.store import files, outputs
from posx.store.folders import Results
from posx.store.migrate import NewerFormat

FORMATS: dict[str, Callable[[Document], str]] = {
    "md": markdown.render,
    "csv": lambda document: to_csv(document.rows),
    "json": lambda document: to_json(document.rows),
    "latex": latex.render,
}


@dataclass(frozen=True)
class View:
    """Which rows a report shows, how, and where its files go."""

    out: Path
    sources: list[Path] = field(default_factory=list)  # by default, `out` itself
    asked: dict[str, Any] = field(
        default_factory=dict
    )  # keys of ReportSettings, for this time only
    # Gives the rows that a sweep asks for, and says which of them are missing.
    of_sweep: Callable[[list[Row]], tuple[list[Row], list[str]]] | None = None
    options: ReportSettings | None = None  # in place of those that the folder keeps

    @property
    def is_temporary(self) -> bool:
        """Whether it differs from the report that a sweep of `out` writes."""
        has_others = any(source.resolve() != self.out.resolve() for source in self.sources)
        is_mixed = has_others and Results(self.out).runs()
        return bool(is_mixed or self.of_sweep or self.asked.keys() - {"tensorboard"})


def read_report(view: View) -> tuple[Document, Sources]:
    """Writes nothing."""
    paths = view.sources or [view.out]
    found = read_sources(paths)
    rows, missing = view.of_sweep(found.rows) if view.of_sweep else (found.rows, [])
    document = select(rows, view.options or Results(paths[0]).read_report_settings(), view.asked)
    document.problems += [*found.problems, *missing]
    for folder, _ in found.folders:
        folder.warn_if_stale()
    return document, found


def write_report(view: View, with_figures: bool) -> Document:
    out, results = view.out, Results(view.out)
    results.check_usable()
    # Under the lock, the last command to read the runs is also the last to write the tables.
    with results.locked("report") if results.runs() else nullcontext():
        document, found = read_report(view)
        # A filter never drops the folder's own rows from results.csv, which may be their only copy.
        kept = merge([*document.rows, *_own_rows(results)]) if view.sources else found.rows
        _back_up_csv(results, kept)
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
            outputs.write_set(out / "tables", latex.table_files(document), view.is_temporary)
        )
        if with_figures:
            from posx.reports.render import html  # matplotlib takes most of a second to import

            page, figures = html.render(document, found)
            document.written.append(outputs.write(out, "report.html", page))
            document.written.append(outputs.write_set(out / "figures", figures, view.is_temporary))
        if document.look.tensorboard:
            with _forgiving("tensorboard", view.asked):
                document.written.append(
                    tensorboard.write(found, document.rows, out / "tensorboard")
                )
    return document


def refresh(results: Results, with_figures: bool = False) -> Document:
    """Rewrite a folder's tables, and its figures too if it has any that would go out of date."""
    return write_report(View(results.path), with_figures or has_figures(results.path))


def has_figures(out: Path) -> bool:
    return outputs.own_path(out, "report.html").exists()


def select(rows: list[Row], kept: ReportSettings, asked: dict[str, Any]) -> Document:
    options = kept.model_copy(update=asked)
    chosen: list[best.Choice] = []
    with _forgiving("where", asked):
        rows = select_runs.matching_rows(rows, options.where)
    with _forgiving("best", asked):
        rows, chosen = best.best(rows, options.best) if options.best else (rows, [])
    document = Document(rows, choices=chosen, look=options)
    if options.x:
        with _forgiving("x", asked):
            best.check_setting(document.panels, "--x", options.x)
    if baseline := options.baseline and plain(options.baseline):
        with _forgiving("baseline", asked):
            check_baseline(document.panels, baseline)
            document.baseline = baseline
            if not any(pairings(panel, baseline) for panel in document.panels):
                warn(f"--baseline {baseline}: there is no other row to compare with it")
    for line in [] if "where" in asked else unmatched(document.panels, options):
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


def _back_up_csv(results: Results, new_rows: list[Row]) -> None:
    """results.csv may be the only copy of a score, so it is copied aside before one is lost."""
    path = outputs.own_path(results.path, "results.csv")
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
