"""A whole report, before it is put in any format."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from posx.config.sections import ReportSettings
from posx.reports import notes, tables
from posx.reports.rows import Row
from posx.reports.runs import Run, rows_of
from posx.reports.selection import Choice
from posx.reports.series import Panel, Series, panels_of
from posx.reports.tables import Table


@dataclass(frozen=True)
class Section:
    """One task under one score."""

    panel: Panel
    score: str
    means: Table
    differences: Table | None
    seeds: Table | None  # None where one seed makes it the same as the means

    def tables(self, with_seeds: bool = True) -> list[Table]:
        found = [self.means, self.differences, self.seeds if with_seeds else None]
        return [table for table in found if table]


@dataclass
class Document:
    runs: list[Run]
    problems: list[str] = field(default_factory=list)  # unreadable files, and runs that are absent
    baseline: str | None = None
    choices: list[Choice] = field(default_factory=list)
    written: list[Path] = field(default_factory=list)
    look: ReportSettings = field(default_factory=ReportSettings)

    @property
    def rows(self) -> list[Row]:
        return rows_of(self.runs)

    @cached_property
    def panels(self) -> list[Panel]:
        panels = panels_of(self.runs, self.look)
        for panel in panels:
            place = panel.task, panel.train_length
            own = [choice for choice in self.choices if (choice.task, choice.train_length) == place]
            panel.remarks = notes.search(own)
        return panels

    @cached_property
    def sections(self) -> list[Section]:
        return [self._section(panel, score) for panel in self.panels for score in panel.metrics]

    def _section(self, panel: Panel, score: str) -> Section:
        means = tables.score_table(panel, score)
        differences = tables.difference_table(panel, score, self.baseline)
        if panel.pairings(self.baseline) and not differences:
            means.notes.append(f"No row here has a single {self.baseline} row to pair with.")
        several = any(len(series.runs) > 1 for series in panel.series)
        seeds = tables.seed_table(panel, score) if several else None
        return Section(panel, score, means, differences, seeds)

    @cached_property
    def cost_tables(self) -> list[Table]:
        return [table for panel in self.panels if (table := tables.cost_table(panel))]

    @property
    def choice_table(self) -> Table | None:
        return tables.choice_table(self.choices, self.panels) if self.choices else None

    @property
    def legend(self) -> list[str]:
        return notes.legend(self.panels, self.baseline)

    @property
    def troubles(self) -> list[str]:
        return [*notes.troubles(self.panels), *self.problems]

    def summary(self) -> list[dict[str, Any]]:
        """The number behind each cell."""
        cells: list[dict[str, Any]] = []
        for panel in self.panels:
            baselines = panel.pairings(self.baseline)
            for series in panel.series:
                for score in panel.metrics:
                    cells += _cells(panel, series, score, baselines.get(series))
        return cells


def _cells(
    panel: Panel, series: Series, score: str, baseline: Series | None
) -> Iterator[dict[str, Any]]:
    shared = {
        "task": panel.task,
        "train_length": panel.train_length,
        "label": series.label,
        "encoding": series.run.encoding,
        "variant": str(series.variant),
        "score": score,
        "seeds": len(series.runs),
        "solved": len(series.solved_seeds),
        "reach": series.reach(score),
        **series.cost,
    }
    unlike = notes.other_settings(series, baseline) if baseline else None
    for length in panel.lengths:
        found = series.estimate(score, length)
        if not found:
            continue
        by_seed = series.scores(score, length)
        cell = {**shared, "length": length, **asdict(found), "by_seed": by_seed}
        cell["examples"] = series.examples(length, by_seed)
        if context := series.use_of_context(length):
            cell["context"] = context
        if baseline and (gap := series.minus(baseline, score, length)):
            cell |= {f"difference_{key}": value for key, value in asdict(gap.estimate).items()}
            cell |= {"baseline": baseline.label, "verdict": gap.verdict, "other_settings": unlike}
            cell["seeds_to_tell"] = gap.seeds_to_tell
        yield cell
