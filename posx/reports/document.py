"""A whole report, before it is put in any format."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from posx.config.identity import spell
from posx.reports import tables
from posx.reports.comparison import difference, pairings
from posx.reports.rows import Row
from posx.reports.selection import Choice
from posx.reports.series import ENCODING_KEYS, SCORES, Panel, differing_keys, group
from posx.reports.tables import Table


@dataclass(frozen=True)
class Section:
    """One task under one score."""

    panel: Panel
    score: str
    means: Table
    seeds: Table | None  # None where one seed makes it the same as the means
    differences: Table | None

    def tables(self, with_seeds: bool = True) -> list[Table]:
        found = [self.means, self.differences, self.seeds if with_seeds else None]
        return [table for table in found if table]


@dataclass
class Document:
    rows: list[Row]
    problems: list[str] = field(default_factory=list)  # files that could not be read
    baseline: str | None = None
    choices: list[Choice] = field(default_factory=list)

    @cached_property
    def panels(self) -> list[Panel]:
        return group(self.rows)

    @cached_property
    def sections(self) -> list[Section]:
        return [self._section(panel, score) for panel in self.panels for score in SCORES]

    @property
    def choice_table(self) -> Table | None:
        return tables.choice_table(self.choices) if self.choices else None

    @property
    def legend(self) -> list[str]:
        return tables.legend(self.panels)

    @property
    def troubles(self) -> list[str]:
        return [*tables.failures(self.rows), *self.problems]

    def set_up(self) -> dict[str, str]:
        """The settings that all runs share, and what they ran on. Labels give the rest."""
        recipes = [series.recipe for panel in self.panels for series in panel.series]
        varying = differing_keys(recipes)
        sections: dict[str, list[str]] = {}
        for key, value in (recipes[0] if recipes else {}).items():
            if key not in varying and not key.startswith((*ENCODING_KEYS, "code.", "task.")):
                section, _, name = key.rpartition(".")
                text = f"{name}={spell(value)}" if section else spell(value)
                sections.setdefault(section or name, []).append(text)
        for panel in self.panels:
            for series in panel.series:
                for kind, name in (("task", panel.task), ("encoding", series.rows[0].label)):
                    options = [
                        f"{key.removeprefix(f'{kind}.')}={spell(value)}"
                        for key, value in series.recipe.items()
                        if key.startswith(f"{kind}.") and key != f"{kind}.name"
                    ]
                    known = sections.setdefault(f"{kind} {name}", [])
                    known += [option for option in options if option not in known]
        sections["seeds"] = [str(seed) for seed in sorted({row.seed for row in self.rows})]
        shown = {name: ", ".join(parts) for name, parts in sections.items() if parts}
        machines = sorted({row.provenance for row in self.rows if row.provenance})
        return {**shown, "trained with": "; ".join(machines)}

    def summary(self) -> list[dict[str, Any]]:
        """The number behind each cell."""
        return [cell for panel in self.panels for cell in self._cells(panel)]

    def _cells(self, panel: Panel) -> Iterator[dict[str, Any]]:
        paired = pairings(panel, self.baseline) if self.baseline else []
        baselines = {id(series): baseline for series, baseline in paired}
        lengths = panel.lengths
        for series, score in ((series, score) for series in panel.series for score in SCORES):
            shared = {
                "task": panel.task,
                "train_length": panel.train_length,
                "label": series.label,
                "encoding": series.encoding,
                "variant": series.variant,
                "score": score,
                "seeds": len(series.seeds),
                "solved": len(series.solved_seeds),
                "reach": series.reach(score),
            }
            for length in lengths:
                if not (found := series.estimate(score, length)):
                    continue
                by_seed = series.scores(score, length)
                cell = {**shared, "length": length, **vars(found), "by_seed": by_seed}
                baseline = baselines.get(id(series))
                if baseline and (gap := difference(series, baseline, score, length)):
                    cell |= {
                        f"difference_{key}": value for key, value in vars(gap.estimate).items()
                    }
                    cell |= {"baseline": baseline.label, "verdict": gap.verdict}
                yield cell

    def _section(self, panel: Panel, score: str) -> Section:
        several = any(len(series.seeds) > 1 for series in panel.series)
        return Section(
            panel,
            score,
            tables.score_table(panel, score),
            tables.seed_table(panel, score) if several else None,
            tables.difference_table(panel, score, self.baseline) if self.baseline else None,
        )
