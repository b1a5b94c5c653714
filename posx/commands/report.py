"""report and figures. Without `config`, neither needs torch."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from posx.commands import Words, several
from posx.config.load import ConfigSource, OverrideSource
from posx.config.sections import ReportSettings
from posx.config.validation import validate
from posx.errors import InputError, warn
from posx.reports import notes
from posx.reports.build import Sweep, View, read_report, write_report
from posx.reports.document import Document
from posx.store.folders import Results

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

    from posx.study import Study


@dataclass(frozen=True)
class Report:
    document: Document
    folder: Path

    def to_frame(self) -> "DataFrame":
        import pandas as pd

        return pd.DataFrame(self.document.summary())


def report(
    *sources: str | Path,
    out: str | Path = "results",
    where: Words = (),
    config: ConfigSource | None = None,
    overrides: OverrideSource = None,
    best: str | None = None,
    baseline: str | None = None,
    metrics: Words = (),
    x: str | None = None,
    intervals: bool = False,
    tensorboard: bool = False,
    figures: bool = True,
    trust_code: bool = False,
) -> Report:
    """Write the report. Returns a row for each mean: its interval, seeds and any difference."""
    flags = {
        "where": several(where),
        "best": best,
        "baseline": baseline,
        "metrics": several(metrics),
        "x": x,
        "intervals": intervals,
        "tensorboard": tensorboard,
    }
    view = _view(sources, Path(out), flags, config, overrides, trust_code)
    document = write_report(view, figures)
    if view.sweep and not view.sources and Results(view.out).runs():
        Results(view.out).keep_report_settings(view.sweep.options)
    if x and not figures:
        warn("--x is for the figures, which --tables-only leaves out")
    for problem in [*document.problems, *notes.outdated(document.panels)]:
        warn(problem)
    return Report(document, view.folder)


def figures(
    *sources: str | Path,
    out: str | Path = "results",
    where: Words = (),
    config: ConfigSource | None = None,
    overrides: OverrideSource = None,
    best: str | None = None,
    metrics: Words = (),
    x: str | None = None,
    intervals: bool = False,
    trust_code: bool = False,
) -> "dict[str, Figure]":
    """The report's figures, to restyle and save, by the names of their files. Writes nothing."""
    from posx.reports.plots.figures import draw  # which imports matplotlib

    flags = {
        "where": several(where),
        "best": best,
        "metrics": several(metrics),
        "x": x,
        "intervals": intervals,
    }
    view = _view(sources, Path(out), flags, config, overrides, trust_code)
    return {name: drawing.figure for name, drawing in draw(read_report(view)).items()}


def _view(
    sources: Sequence[str | Path],
    out: Path,
    flags: dict[str, Any],
    config: ConfigSource | None,
    overrides: OverrideSource,
    trust_code: bool,
) -> View:
    """`flags` holds keys of a `report:` section. One that is empty leaves that key as it is."""
    if overrides and config is None:
        raise InputError("--set changes the sweep that --config names; to filter, use --where")
    given = validate(ReportSettings, "", {key: value for key, value in flags.items() if value})
    asked = given.model_dump(exclude_unset=True)
    paths = [Path(source) for source in sources]
    if config is None:
        return View(out, paths, asked)

    from posx.study import load_study  # which imports torch

    study = load_study(config, overrides, [*paths, out][0], trust_code)
    return View(out, paths, asked, sweep_of(study, config, overrides))


def sweep_of(study: "Study", config: ConfigSource, overrides: OverrideSource) -> Sweep:
    tests = {
        (cell.name, request.variant, request.length)
        for cell in study.cells
        for request in cell.score_requests()
    }
    # Its name is that of its report's folder, so it must not change as the file gains seeds.
    name = (
        os.path.relpath(Path(config).with_suffix("")) if isinstance(config, str | Path) else config
    )
    return Sweep(f"{name}+{overrides}" if overrides else str(name), study.report, tests)
