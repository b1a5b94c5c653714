"""A whole report, before it is put in any format."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from posx.config.sections import ReportSettings
from posx.reports import notes, tables
from posx.reports.analysis.best import Choice
from posx.reports.analysis.comparison import difference, other_settings, pairings
from posx.reports.analysis.groups import arrange, group
from posx.reports.analysis.series import Panel, Series
from posx.reports.data.rows import Row
from posx.reports.tables import Table


@dataclass(frozen=True)
class Section:
    """One task under one score."""

    panel: Panel
    score: str
    means: Table
    fine_tuning: Table | None
    seeds: Table | None  # None where one seed makes it the same as the means
    differences: Table | None

    def tables(self, with_seeds: bool = True) -> list[Table]:
        found = [self.means, self.fine_tuning, self.differences, self.seeds if with_seeds else None]
        return [table for table in found if table]


@dataclass
class Document:
    rows: list[Row]
    problems: list[str] = field(default_factory=list)  # unreadable files, and runs that are absent
    baseline: str | None = None
    choices: list[Choice] = field(default_factory=list)
    written: list[Path] = field(default_factory=list)
    look: ReportSettings = field(default_factory=ReportSettings)

    @cached_property
    def panels(self) -> list[Panel]:
        panels = group(self.rows)
        for panel in panels:
            place = panel.task, panel.train_length
            own = [choice for choice in self.choices if (choice.task, choice.train_length) == place]
            panel.remarks = notes.search(own)
        return arrange(panels, self.look)

    @cached_property
    def sections(self) -> list[Section]:
        return [self._section(panel, score) for panel in self.panels for score in panel.metrics]

    @property
    def overview(self) -> list[str]:
        """Empty for a report that is short enough to take in whole."""
        return [notes.overview(panel) for panel in self.panels] if len(self.panels) > 1 else []

    @cached_property
    def cost_tables(self) -> list[Table]:
        return [table for panel in self.panels if (table := tables.cost_table(panel))]

    @property
    def choice_table(self) -> Table | None:
        return tables.choice_table(self.choices, self.panels) if self.choices else None

    @property
    def legend(self) -> list[str]:
        lines = notes.legend(self.panels)
        if self.baseline and any(pairings(panel, self.baseline) for panel in self.panels):
            lines.append(
                '"can\'t tell": the interval of a difference includes 0, or there is one seed. '
                "It comes with what would probably tell, if the difference is real."
            )
        return lines

    @property
    def troubles(self) -> list[str]:
        return [*notes.troubles(self.panels), *self.problems]

    def set_up(self) -> dict[str, str]:
        return notes.set_up(self.panels)

    def summary(self) -> list[dict[str, Any]]:
        """The number behind each cell."""
        cells: list[dict[str, Any]] = []
        for panel in self.panels:
            baselines = dict(pairings(panel, self.baseline)) if self.baseline else {}
            for series in panel.series:
                for score in panel.metrics:
                    cells += _cells(panel, series, score, baselines.get(series))
        return cells

    def _section(self, panel: Panel, score: str) -> Section:
        means, differences = tables.score_table(panel, score), None
        if self.baseline:
            differences = tables.difference_table(panel, score, self.baseline)
            if not differences and pairings(panel, self.baseline):
                unpaired = f"No row here has a single {self.baseline} row to pair with."
                means = replace(means, notes=[*means.notes, unpaired])
        several = any(len(series.seeds) > 1 for series in panel.series)
        seeds = tables.seed_table(panel, score) if several else None
        return Section(
            panel, score, means, tables.fine_tuning_table(panel, score), seeds, differences
        )


def _cells(
    panel: Panel, series: Series, score: str, baseline: Series | None
) -> Iterator[dict[str, Any]]:
    shared = {
        "task": panel.task,
        "train_length": panel.train_length,
        "label": series.label,
        "encoding": series.encoding,
        "variant": series.rows[0].variant,
        "score": score,
        "seeds": len(series.seeds),
        "solved": len(series.solved_seeds),
        "reach": series.reach(score),
        **tables.cost_of(series),
    }
    unlike = other_settings(series, baseline) if baseline else None
    for length in panel.lengths:
        if not (found := series.estimate(score, length)):
            continue
        by_seed = series.scores(score, length)
        cell = {**shared, "length": length, **vars(found), "by_seed": by_seed}
        cell["examples"] = series.examples(length, list(by_seed))
        if context := series.use_of_context(length):
            cell["context"] = context
        if baseline and (gap := difference(series, baseline, score, length)):
            cell |= {f"difference_{key}": value for key, value in vars(gap.estimate).items()}
            cell |= {"baseline": baseline.label, "verdict": gap.verdict, "other_settings": unlike}
            cell["seeds_to_tell"] = gap.seeds_to_tell
        yield cell
