"""Building a report from its sources, and writing its files."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from posx.config.sections import ReportSettings
from posx.errors import InputError, PosxError, suggest, warn
from posx.reports import selection
from posx.reports.document import Document
from posx.reports.labels import what_differs
from posx.reports.render import latex, markdown
from posx.reports.rows import Row, read_csv, to_csv, to_json
from posx.reports.runs import Run, count_lost
from posx.reports.series import Panel, panels_of
from posx.reports.sources import read_sources
from posx.reports.text import file_stem, plain
from posx.store import outputs
from posx.store.folders import Results

FORMATS: dict[str, Callable[[Document], str]] = {
    "md": markdown.render,
    "csv": lambda document: to_csv(document.rows),
    "json": lambda document: to_json(document.rows),
    "latex": latex.render,
}


@dataclass(frozen=True)
class Sweep:
    """A config, as a report of its runs needs it."""

    name: str
    options: ReportSettings | None
    tests: set[selection.Test]


@dataclass(frozen=True)
class View:
    """Which rows a report shows, and how."""

    out: Path
    sources: list[Path] = field(default_factory=list)  # by default, `out` itself
    asked: dict[str, Any] = field(default_factory=dict)  # keys of ReportSettings
    sweep: Sweep | None = None

    @property
    def folder(self) -> Path:
        """`out` is for the report that routine commands rewrite. Any other has its own."""
        words = [self.sweep.name] if self.sweep else []
        has_others = any(source.resolve() != self.out.resolve() for source in self.sources)
        if has_others and Results(self.out).runs():
            words += map(str, self.sources)
        for key, value in sorted(self.asked.items()):
            if key == "where":
                words += value
            elif key == "intervals":
                words.append(key)
            elif key != "tensorboard":
                words.append(f"{key}={','.join(value) if key == 'metrics' else value}")
        name = "+".join(words)
        if not name:
            return self.out
        if not re.fullmatch(r"\w[\w.=,+-]{0,79}", name, re.ASCII):
            name = f"{file_stem(name)}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:6]}"
        return self.out / "views" / name


def read_report(view: View) -> Document:
    """Writes nothing."""
    paths = view.sources or [view.out]
    runs, problems = read_sources(paths)
    options = None
    if view.sweep:
        runs, missing = selection.of_sweep(runs, view.sweep.tests)
        problems += missing
        options = view.sweep.options
    document = select(runs, options or kept_settings(Results(paths[0])), view.asked)
    document.problems += problems
    return document


def kept_settings(results: Results) -> ReportSettings:
    """The last config's `report:` section. Its filters are for that config's report alone."""
    return results.read_report_settings().model_copy(update={"where": [], "best": None})


def write_report(view: View, with_figures: bool) -> Document:
    results = Results(view.out)
    results.check_usable()
    folder = view.folder
    # Under the lock, the last command to read the runs is also the last to write the tables.
    with results.locked("report") if results.runs() else nullcontext():
        document = read_report(view)
        summary = {"cells": document.summary(), "choices": [vars(c) for c in document.choices]}
        contents: dict[str, str | bytes] = {
            "results.csv": to_csv(document.rows),
            "results.json": to_json(document.rows),
            "summary.json": json.dumps(summary) + "\n",
            "report.md": markdown.render(document),
            "report.tex": latex.render(document),
        }
        contents |= {f"tables/{name}": text for name, text in latex.table_files(document).items()}
        replaces = ["tables"]
        if with_figures:
            from posx.reports.render import html  # matplotlib takes most of a second to import

            contents["report.html"], figures = html.render(document)
            contents |= {f"figures/{name}": figure for name, figure in figures.items()}
            replaces.append("figures")
        if document.look.tensorboard:
            with _forgiving("tensorboard", view.asked):
                contents |= {f"tensorboard/{name}": log for name, log in _logs(document.runs)}
                replaces.append("tensorboard")
        old_rows = _written_rows(folder)
        # results.csv may be the only copy of a score.
        keep = ["results.csv"] if count_lost(old_rows, document.rows) else []
        paths = outputs.write(folder, contents, replaces, bool(old_rows), keep)
    document.written = list(dict.fromkeys(folder / p.relative_to(folder).parts[0] for p in paths))
    return document


def refresh(results: Results, with_figures: bool = False, sweep: Sweep | None = None) -> Document:
    """Rewrite the tables, and the figures too if there are any that would go out of date."""
    view = View(results.path, sweep=sweep)
    return write_report(view, with_figures or has_figures(view.folder))


def has_figures(folder: Path) -> bool:
    return outputs.own_path(folder, "report.html").exists()


def _written_rows(folder: Path) -> list[Row]:
    try:
        return read_csv(outputs.own_path(folder, "results.csv"))
    except PosxError:
        return []


def select(runs: list[Run], kept: ReportSettings, asked: dict[str, Any]) -> Document:
    options = kept.model_copy(update=asked)
    choices: list[selection.Choice] = []
    with _forgiving("where", asked):
        runs = selection.matching(runs, options.where)
    if options.best:
        with _forgiving("best", asked):
            chosen, choices = selection.best(panels_of(runs, options), options.best)
            runs = [run for run in runs if run in chosen]
    document = Document(runs, choices=choices, look=options)
    if options.x:
        with _forgiving("x", asked):
            selection.check_setting(document.panels, "--x", options.x)
    if options.baseline:
        with _forgiving("baseline", asked):
            _check_baseline(document.panels, plain(options.baseline))
            document.baseline = plain(options.baseline)
    if not options.where:
        _warn_of_unknown_names(document.panels, options)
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


def _check_baseline(panels: list[Panel], name: str) -> None:
    if not any(panel.baselines(name) for panel in panels):
        labels = dict.fromkeys(series.label for panel in panels for series in panel.series)
        raise InputError(f"--baseline {name}: no row has this name; {suggest(name, labels)}")
    if not any(panel.pairings(name) for panel in panels):
        warn(f"--baseline {name}: there is no other row to compare with it")


def _warn_of_unknown_names(panels: list[Panel], look: ReportSettings) -> None:
    members = [series for panel in panels for series in panel.series]
    words = {word for series in members for word in series.words}
    firsts = [series.run.first for series in members]
    renamable = {name.lower() for row in firsts for name in (row.label, row.task_label)}
    for key, known in (("order", words), ("highlight", words), ("names", renamable)):
        for word in getattr(look, key):
            if word.lower() not in known:
                hint = suggest(word, sorted(known))
                warn(f"report.{key}: no row is called '{plain(word)}'; {hint}")


def _logs(runs: list[Run]) -> Iterator[tuple[Path, bytes]]:
    """The curves of each run, as a file for TensorBoard."""
    try:
        from tensorboard.summary import Writer
    except ImportError:
        raise InputError("--tensorboard needs TensorBoard; run `pip install tensorboard`") from None
    differences = what_differs([(run.stored, run.code) for run in runs])
    for run, different in zip(runs, differences, strict=True):
        if not run.folder:
            continue
        with TemporaryDirectory() as scratch:
            writer = Writer(scratch)
            for point in run.folder.read_curve():
                writer.add_scalar("train/loss", point.loss, point.step)
                writer.add_scalar("train/lr", point.lr, point.step)
            for found in run.folder.read_validation():
                for key in dict.fromkeys([*run.first.metrics.split(), "loss"]):
                    tag = f"{key}/length_{found.length}"
                    writer.add_scalar(tag, getattr(found, key), found.step)
            writer.close()
            (log,) = Path(scratch).iterdir()
            home = Path(file_stem(run.name), different and file_stem(different))
            yield home / "events.out.tfevents.0.posx", log.read_bytes()
