"""`posx report`, which may need a config to say which runs it is of."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from posx.config.presentation import Presentation
from posx.config.recipes import RECIPES
from posx.config.requests import Variant
from posx.config.validation import validate
from posx.errors import InputError, warn
from posx.reports import View, notes, write_report
from posx.reports.document import Document
from posx.reports.rows import Row
from posx.reports.text import counted
from posx.store.folders import Results

if TYPE_CHECKING:
    from posx.config.resolved import Config
    from posx.config.study import ConfigSource, OverrideSource

Place = tuple[str, Variant, int]  # a run, a variant and a length


def report(
    sources: Sequence[Path],
    out: Path,
    flags: dict[str, Any],
    config: "ConfigSource | None",
    overrides: "OverrideSource",
    trust_code: bool,
    with_figures: bool,
) -> Document:
    """`flags` holds keys of a `report:` section. One that is empty leaves that key as it is."""
    view = view_of(sources, out, flags, config, overrides, trust_code)
    document = write_report(list(sources), out, view, with_figures)
    if not sources and Results(out).runs():
        Results(out).keep_presentation(view.look)
    if flags.get("x") and not with_figures:
        warn("--x is for the figures, which --tables-only leaves out")
    for problem in [*document.problems, *notes.outdated(document.panels)]:
        warn(problem)
    return document


def view_of(
    sources: Sequence[Path],
    out: Path,
    flags: dict[str, Any],
    config: "ConfigSource | None",
    overrides: "OverrideSource",
    trust_code: bool,
) -> View:
    if overrides and config is None:
        raise InputError("--set changes the sweep that --config names; to filter, use --where")
    given = validate(Presentation, "", {key: value for key, value in flags.items() if value})
    asked = given.model_dump(exclude_unset=True)
    if config is None:
        return View(asked)
    sweep = _Sweep(config, overrides, [*sources, out][0], trust_code)
    return View(asked, sweep.select, sweep.study.report)


class _Sweep:
    """The scores that a config asks for. This alone needs torch."""

    def __init__(
        self, config: "ConfigSource", overrides: "OverrideSource", source: Path, trust_code: bool
    ) -> None:
        from posx.config.study import load_study, read_overrides
        from posx.store.runs import run_finder

        given, finder = read_overrides(overrides), run_finder(Results(source), trust_code)
        self._load = lambda more: load_study(
            config, given + read_overrides(more), trust_code, finder
        )
        self.study = self._load({})
        self._cells = self.study.cells

    def select(self, rows: list[Row]) -> tuple[list[Row], list[str]]:
        """Its rows, and a line on any that are missing."""
        asked, own = _asked(self._cells), max(cell.recipe for cell in self._cells)
        if not _has_results(rows, asked):
            for number in sorted((n for n in RECIPES if n < own), reverse=True):
                with suppress(InputError):  # the config may not be valid under that recipe
                    if _has_results(rows, earlier := _asked(self._load({"recipe": number}).cells)):
                        warn(
                            f"--config: it uses recipe {own}, but its results here are those of "
                            f"recipe {number}, so those are reported"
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
