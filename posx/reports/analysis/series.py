"""What a table is made of: a panel for each task, and a series for each of its lines."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import Any

from posx.config.identity import PLAIN, Variant, parent_of
from posx.reports.analysis.statistics import Estimate, Z, estimate, reach, t_half_width
from posx.reports.data.rows import Row
from posx.reports.data.settings import (
    TASK_KEYS,
    Settings,
    fingerprint,
    is_under,
    named,
    parsed,
    spell_setting,
)
from posx.reports.text import paper_spelling, plain
from posx.tasks.metrics import LOSS, METRICS, Metric


@dataclass(eq=False)
class Series:
    """Rows that differ only in seed and length, and so all that is ever averaged."""

    training: Settings  # all that decides the weights but the seed, with the precision in use
    variant: Variant
    rows: list[Row] = field(default_factory=list)
    solved: dict[int, bool] = field(default_factory=dict)  # by seed, where it is known
    label_keys: list[str] = field(default_factory=list)  # what sets it apart in its table
    suffix: str = ""
    new_name: str | None = None  # from `report.names`
    stands_out: bool = False
    parent: "Series | None" = None  # what it was fine-tuned from, if that is in the report
    table_seed: int = 0  # an `eval.seed` that its whole table shares, and so says just once

    @cached_property
    def settings(self) -> Settings:
        """`training`, with the names of the recipe, the encoding and the task."""
        first = self.rows[0]
        return {**named(first.settings, first.code), "precision": self.training["precision"]}

    @property
    def stored_parent(self) -> dict[str, Any] | None:
        """What its first seed's settings say of the run that it was fine-tuned from."""
        return parent_of(parsed(self.rows[0].settings))

    @property
    def users_label(self) -> str | None:
        return parsed(self.rows[0].settings).get("label")

    @property
    def encoding(self) -> str:
        return self.rows[0].encoding

    @property
    def task(self) -> tuple[str, str]:
        """Its name, and all that decides its examples."""
        options = {key: value for key, value in self.training.items() if is_under(key, TASK_KEYS)}
        return self.rows[0].task, fingerprint(options)

    @property
    def recipe(self) -> int:
        return self.rows[0].recipe

    @property
    def name(self) -> str:
        """The user's label, or else the encoding with its options."""
        return self.rows[0].label or self.encoding

    @property
    def shown_name(self) -> str:
        return self.new_name or self.name

    @property
    def label(self) -> str:
        return self._label(for_paper=False)

    @property
    def paper_label(self) -> str:
        """With the field's spellings, such as RoPE. A user's own words stay as they are."""
        return self._label(for_paper=True)

    def _label(self, for_paper: bool) -> str:
        respell = paper_spelling if for_paper else str
        is_plugin = self.training["encoding.name"] == "plug-in"
        is_users = self.new_name or self.users_label or is_plugin
        name = self.shown_name if is_users else respell(self.name)
        variant = replace(self.variant, seed=0) if self.table_seed else self.variant
        parts = [name if variant == PLAIN else f"{name} + {respell(str(variant))}"]
        if self.stored_parent:
            extension = self.training.get("train.extend")
            under = f" under {respell(extension)}" if extension else ""
            parts.append(f"fine-tuned from {self.parent_name(for_paper)}{under}")
        return plain(", ".join(filter(None, [*parts, self.spell(self.label_keys), self.suffix])))

    def parent_name(self, for_paper: bool = False) -> str:
        """The label of the parent's own row, or else what the child's settings call it."""
        stored = self.stored_parent or {}
        name = self.parent._label(for_paper) if self.parent else stored.get("label")
        name = name or stored["encoding"]
        if stored["seed"] != self.rows[0].seed:
            name += f", seed {stored['seed']}"
        return f"({name})" if ", " in name else name

    def spell(self, keys: list[str]) -> str:
        known = {**self.settings, "encoding": self.encoding}
        if parent := self.stored_parent:
            known["train.init_from"] = parent["run"]
        return ", ".join(spell_setting(known, key) for key in keys)

    @property
    def seeds(self) -> list[int]:
        return sorted({row.seed for row in self.rows})

    @property
    def solved_seeds(self) -> list[int]:
        return [seed for seed in self.seeds if self.solved.get(seed)]

    @property
    def unsolved_seeds(self) -> list[int]:
        """Those that finished or failed without learning. A pending seed is neither."""
        return [seed for seed in self.seeds if self.solved.get(seed) is False]

    @property
    def solved_count(self) -> str:
        if self.rows[0].pretrained:
            return "-"
        return f"{len(self.solved_seeds)}/{len(self.solved_seeds) + len(self.unsolved_seeds)}"

    @cached_property
    def counted(self) -> dict[int, dict[int, Row]]:
        """The rows whose scores may be used, by length and then by seed."""
        found: dict[int, dict[int, Row]] = {}
        for row in sorted(self.rows, key=lambda row: row.seed):
            if row.state == "ok":
                found.setdefault(row.length, {})[row.seed] = row
        return found

    def scores(self, score: str, length: int) -> dict[int, float]:
        """By seed."""
        values = {seed: getattr(row, score) for seed, row in self.counted.get(length, {}).items()}
        return {seed: value for seed, value in values.items() if value is not None}

    def means(self, score: str) -> dict[int, float]:
        """By length."""
        found = {length: self.scores(score, length) for length in sorted(self.counted)}
        return {length: fmean(scores.values()) for length, scores in found.items() if scores}

    def examples(self, length: int, seeds: list[int]) -> int:
        """How many of the test's examples all of these seeds were scored on."""
        return min(self.counted[length][seed].examples for seed in seeds)

    def estimate(self, score: str, length: int) -> Estimate | None:
        if not (scores := self.scores(score, length)):
            return None
        return estimate(list(scores.values()), self.examples(length, list(scores)), METRICS[score])

    def level(self, score: str) -> Metric:
        """The metric, with what a longer test must keep to."""
        metric, first = METRICS[score], self.rows[0]
        start = self._whole_means(score).get(first.train_length)
        # A model that has learned nothing keeps its loss at any length, so it gets no level.
        learned = first.pretrained or len(self.solved_seeds) > len(self.unsolved_seeds)
        return first.level(metric, start) if learned and start is not None else metric

    def reach(self, score: str) -> int | None:
        return reach(self._whole_means(score), self.rows[0].train_length, self.level(score))

    def reach_text(self, score: str) -> str:
        """`≥128` where no longer test has failed."""
        found = self.reach(score)
        return f"{'≥' * (found == max(self._whole_means(score)))}{found}" if found else "-"

    def _whole_means(self, score: str) -> dict[int, float | None]:
        """At the lengths that every scored seed has. None where a score was not finite."""
        seeds = {seed for by_seed in self.counted.values() for seed in by_seed}
        means: dict[int, float | None] = {}
        for length in self.counted:
            if len(scores := self.scores(score, length)) == len(seeds):
                means[length] = fmean(scores.values())
        return means | {row.length: None for row in self.rows if row.state == "nonfinite"}

    def use_of_context(self, length: int) -> str | None:
        """Beside the same targets on a context that is cut to the training length."""
        rows = self.counted.get(length, {}).values()
        gains = [row.context_gain for row in rows if row.context_gain is not None]
        if not gains:
            return None
        doubt = Z * fmean(row.context_gain_error or 0 for row in rows)
        if fmean(gains) > max(doubt, t_half_width(gains) if len(gains) > 1 else 0):
            return "used"
        return "lost" if -fmean(gains) > LOSS.margin else "survived"

    def only_solved(self) -> "Series":
        rows = [row for row in self.rows if self.solved.get(row.seed)]
        return replace(self, rows=rows, suffix="solved seeds")


@dataclass(eq=False)
class Panel:
    """The series that share a task, its options, its version and a training length."""

    task: str
    train_length: int
    series: list[Series]
    asked_metrics: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # on how its rows were chosen

    @property
    def metrics(self) -> list[str]:
        """Those that its tables show. Any task has a loss, and only some have bits per byte."""
        own = self.rows[0].metrics.split()
        return [key for key in self.asked_metrics if key in own or key != "bits_per_byte"] or own

    def chance_name(self, score: str) -> str:
        named = (row.baseline for row in self.rows if row.baseline)
        return next(named, "chance") if METRICS[score].learned_at is None else "chance"

    @cached_property
    def rows(self) -> list[Row]:
        return [row for series in self.series for row in series.rows]

    @cached_property
    def lengths(self) -> list[int]:
        return sorted({self.train_length, *(row.length for row in self.rows)})

    @property
    def title(self) -> str:
        return f"{self.task}, {'pre' * self.pretrained}trained at {self.train_length}"

    @property
    def pretrained(self) -> bool:
        return all(series.rows[0].pretrained for series in self.series)

    @property
    def tests(self) -> list[Variant]:
        """The sets of examples that its series were scored on, the plain one first."""
        tests = dict.fromkeys(series.variant.test for series in self.series)
        return sorted(tests, key=lambda test: (bool(test.task), test != PLAIN))

    @cached_property
    def before_and_after(self) -> "Panel | None":
        """Its fine-tuned series, each after its parent if that has the same task and test."""
        children: dict[Series, list[Series]] = {}
        for series in self.series:
            parent = series.parent
            if parent and parent.variant == series.variant.test and parent.task == series.task:
                children.setdefault(parent, []).append(series)
        members = []
        for parent, own in children.items():
            suffix = f"trained at {parent.rows[0].train_length} (before)"
            members += [replace(parent, suffix=suffix), *own]
        return replace(self, series=members) if members else None

    def chance(self, score: str, test: Variant) -> dict[int, float | None]:
        """By length. None where the only level that is known is out of date."""
        levels: dict[int, float | None] = {}
        rows = [row for series in self.series if series.variant.test == test for row in series.rows]
        for row in sorted(rows, key=lambda row: (not row.corrections, row.examples)):
            if (level := getattr(row, METRICS[score].chance_key)) is not None:
                levels[row.length] = None if row.corrections else level
        return dict(sorted(levels.items()))
