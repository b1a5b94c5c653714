"""What a table is made of: a panel for each task, and a series for each of its lines."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean

from posx.config.identity import PLAIN, Variant
from posx.reports.analysis.statistics import Estimate, Z, estimate, reach, t_half_width
from posx.reports.data.rows import Row
from posx.reports.data.settings import Settings, parsed, spell_setting
from posx.reports.text import paper_spelling, plain
from posx.tasks.metrics import LOSS, METRICS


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

    @property
    def encoding(self) -> str:
        return self.rows[0].encoding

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
        return self._labelled(self.shown_name, str(self.variant))

    @property
    def paper_label(self) -> str:
        """With the field's spellings, such as RoPE. A user's own words stay as they are."""
        first = self.rows[0]
        typed = self.new_name or parsed(first.settings).get("label")
        is_plugin = first.training["encoding.name"] == "plug-in"
        name = self.shown_name if typed or is_plugin else paper_spelling(self.name)
        return self._labelled(name, paper_spelling(str(self.variant)))

    def _labelled(self, name: str, variant: str) -> str:
        name = name if self.variant == PLAIN else plain(f"{name} + {variant}")
        return ", ".join(filter(None, [name, self.spell(self.label_keys), self.suffix]))

    def spell(self, keys: list[str]) -> str:
        known = {**self.training, "recipe": self.recipe, "encoding": self.encoding}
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

    def reach(self, score: str) -> int | None:
        """Of the mean, over the lengths that every scored seed has. A score that was not finite
        ends it."""
        if METRICS[score].learned_at is None and len(self.solved_seeds) <= len(self.unsolved_seeds):
            return None  # a model that has learned nothing keeps its loss at any length
        seeds = {seed for by_seed in self.counted.values() for seed in by_seed}
        means: dict[int, float | None] = {}
        for length in self.counted:
            if len(scores := self.scores(score, length)) == len(seeds):
                means[length] = sum(scores.values()) / len(scores)
        means |= {row.length: None for row in self.rows if row.state == "nonfinite"}
        return reach(means, self.rows[0].train_length, METRICS[score])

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
        return f"{self.task}, trained at {self.train_length}"

    @property
    def tests(self) -> list[Variant]:
        """The sets of examples that its series were scored on, the plain one first."""
        tests = dict.fromkeys(series.variant.test for series in self.series)
        return sorted(tests, key=lambda test: (bool(test.task), test != PLAIN))

    def chance(self, score: str, test: Variant) -> dict[int, float | None]:
        """By length. None where the only level that is known is out of date."""
        levels: dict[int, float | None] = {}
        rows = [row for series in self.series if series.variant.test == test for row in series.rows]
        for row in sorted(rows, key=lambda row: (not row.corrections, row.examples)):
            if (level := getattr(row, METRICS[score].chance_key)) is not None:
                levels[row.length] = None if row.corrections else level
        return dict(sorted(levels.items()))
