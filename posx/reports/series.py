"""What a table is made of: a panel for each task, and a series for each of its lines.

Both follow what a score was measured on, and never a label.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import Any

from posx.config.identity import PLAIN, Variant
from posx.config.sections import ReportSettings
from posx.encodings import ENCODINGS
from posx.reports.labels import Label, label_runs
from posx.reports.rows import Row
from posx.reports.runs import Run, seeds_together
from posx.reports.settings import ENCODING_KEYS, fingerprint, grouped, is_number
from posx.reports.statistics import Difference, Estimate, Z, estimate, reach, t_half_width
from posx.tasks.metrics import LOSS, METRICS, Metric

SOLVED_SEEDS = "solved seeds"
_TASK_ORDER = ["copy", "recall"]


@dataclass(eq=False)
class Series:
    """The seeds of one way of training, scored in one way."""

    runs: list[Run]
    variant: Variant
    name: Label
    shown_variant: Variant  # without an `eval.seed` that its whole table shares
    suffix: str = ""
    stands_out: bool = False

    @property
    def run(self) -> Run:
        """The first seed, for all that the seeds share."""
        return self.runs[0]

    def text(self, for_paper: bool = False) -> str:
        return self.name.text(self.shown_variant, for_paper) + self.suffix

    @cached_property
    def label(self) -> str:
        return self.text()

    @property
    def paper_label(self) -> str:
        return self.text(for_paper=True)

    @cached_property
    def rows(self) -> list[Row]:
        return [row for run in self.runs for row in run.rows if row.scored_as == self.variant]

    @property
    def seeds(self) -> list[int]:
        return sorted(run.seed for run in self.runs)

    @property
    def solved_seeds(self) -> list[int]:
        return [run.seed for run in self.runs if run.solved]

    @property
    def unsolved_seeds(self) -> list[int]:
        """Those that finished or failed without learning. A pending seed is neither."""
        return [run.seed for run in self.runs if run.solved is False]

    @property
    def solved_count(self) -> str:
        if self.run.card:
            return "-"
        return f"{len(self.solved_seeds)}/{len(self.solved_seeds) + len(self.unsolved_seeds)}"

    def only_solved(self) -> "Series":
        return replace(
            self, runs=[run for run in self.runs if run.solved], suffix=f", {SOLVED_SEEDS}"
        )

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

    def examples(self, length: int, seeds: Iterable[int]) -> int:
        """How many of the test's examples all of these seeds were scored on."""
        return min(self.counted[length][seed].examples for seed in seeds)

    def estimate(self, score: str, length: int) -> Estimate | None:
        scores = self.scores(score, length)
        if not scores:
            return None
        return estimate(list(scores.values()), self.examples(length, scores), METRICS[score])

    def minus(self, baseline: "Series", score: str, length: int) -> Difference | None:
        ours = self.scores(score, length)
        theirs = baseline.scores(score, length)
        pairs = {seed: (ours[seed], theirs[seed]) for seed in ours if seed in theirs}
        if not pairs:
            return None
        examples = min(self.examples(length, pairs), baseline.examples(length, pairs))
        return Difference(pairs, examples, METRICS[score])

    def level(self, score: str) -> Metric:
        """The metric, with what a longer test must keep to."""
        start = self._whole_means(score).get(self.run.train_length)
        # A model that has learned nothing keeps its loss at any length, so it gets no level.
        learned = self.run.card or len(self.solved_seeds) > len(self.unsolved_seeds)
        if start is None or not learned:
            return METRICS[score]
        row, *_ = self.counted[self.run.train_length].values()
        return row.level(METRICS[score], start)

    def reach(self, score: str) -> int | None:
        return reach(self._whole_means(score), self.run.train_length, self.level(score))

    def reach_text(self, score: str) -> str:
        """`≥128` where no longer test has failed."""
        found = self.reach(score)
        if not found:
            return "-"
        return f"≥{found}" if found == max(self._whole_means(score)) else str(found)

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

    @cached_property
    def cost(self) -> dict[str, float | None]:
        """Means over the seeds that have them."""
        cost = {}
        for key in ("parameters", "steps", "train_seconds", "cpu_seconds", "operations"):
            values = [getattr(run.first, key) for run in self.runs]
            known = [value for value in values if value is not None]
            cost[key] = fmean(known) if known else None
        return cost

    @property
    def words(self) -> list[str]:
        """What a user may call it, from the most exact."""
        words = self.label, self.name.name, self.run.first.label, self.run.encoding
        return [word.lower() for word in words]


@dataclass(eq=False)
class Panel:
    """The series that share a task, its options, its version and a training length."""

    task: str
    train_length: int
    series: list[Series]
    asked_metrics: list[str]
    shared_seed: int  # an `eval.seed` that all of its series have, and that it says just once
    remarks: list[str] = field(default_factory=list)  # on how its rows were chosen
    report: list[list[Series]] = field(default_factory=list)  # the series of every panel

    @property
    def run(self) -> Run:
        """Any one, for what it says of the task."""
        return self.series[0].run

    @property
    def metrics(self) -> list[str]:
        """Those that its tables show. Any task has a loss, and only some have bits per byte."""
        own = self.run.first.metrics.split()
        return [key for key in self.asked_metrics if key in own or key != "bits_per_byte"] or own

    @cached_property
    def rows(self) -> list[Row]:
        return [row for series in self.series for row in series.rows]

    @cached_property
    def lengths(self) -> list[int]:
        return sorted({self.train_length, *(row.length for row in self.rows)})

    @property
    def trainings(self) -> list[Series]:
        """For each way of training, the series that has the most of its seeds."""
        groups = grouped(self.series, lambda series: series.name)
        return [max(alike, key=lambda series: len(series.runs)) for alike in groups]

    @property
    def title(self) -> str:
        return f"{self.task}, {self.origin} {self.train_length}"

    @property
    def origin(self) -> str:
        """A model's config gives a length, which need not be the one that it was trained at."""
        for card in (series.run.card for series in self.series):
            if card.get("length") == self.train_length and not card.get("length_given"):
                return "configured for"
        return "pretrained at" if self.pretrained else "trained at"

    @property
    def pretrained(self) -> bool:
        return all(series.run.card for series in self.series)

    @property
    def tests(self) -> list[Variant]:
        """The sets of examples that its series were scored on, the plain one first."""
        tests = dict.fromkeys(series.variant.test for series in self.series)
        return sorted(tests, key=lambda test: (bool(test.task), test != PLAIN))

    def before_and_after(self) -> "Panel | None":
        """Its fine-tuned series, each after its parent if that has the same task and test."""
        others = (series for members in self.report for series in members)
        parents = {(s.name, s.variant): s for s in others if s.name.task == self.task}
        tuned = [series for series in self.series if series.name.parent]
        members = []
        for children in grouped(tuned, lambda series: (series.name.parent, series.variant.test)):
            first = children[0]
            if first.name.parent and (
                parent := parents.get((first.name.parent, first.variant.test))
            ):
                suffix = f", trained at {parent.run.train_length} (before)"
                members += [replace(parent, suffix=suffix), *children]
        return replace(self, series=members) if members else None

    def chance_name(self, score: str) -> str:
        named = (row.baseline for row in self.rows if row.baseline)
        return next(named, "chance") if METRICS[score].learned_at is None else "chance"

    def chance(self, score: str, test: Variant) -> dict[int, float | None]:
        """By length. None where the only level that is known is out of date."""
        levels: dict[int, float | None] = {}
        rows = [row for series in self.series if series.variant.test == test for row in series.rows]
        for row in sorted(rows, key=lambda row: (not row.corrections, row.examples)):
            if (level := getattr(row, METRICS[score].chance_key)) is not None:
                levels[row.length] = None if row.corrections else level
        return dict(sorted(levels.items()))

    def chance_line(self, score: str) -> dict[int, float]:
        """That of the plain test, unless there is just one other."""
        test = self.tests[0] if len(self.tests) == 1 else PLAIN
        return {n: level for n, level in self.chance(score, test).items() if level is not None}

    def baselines(self, name: str) -> list[Series]:
        wanted = name.strip().lower()
        unextended = [series for series in self.series if not series.variant.extend]
        return (
            [series for series in unextended if wanted in series.words[1:3]]
            or [series for series in self.series if series.label.lower() == wanted]
            or [series for series in unextended if wanted in series.words]
        )

    def pairings(self, name: str | None) -> dict[Series, Series | None]:
        """Each series with the baseline that was trained as it was, or else the only one."""
        if not name:
            return {}
        baselines = self.baselines(name)
        trained = {
            series: fingerprint(series.run.training, ENCODING_KEYS) for series in self.series
        }
        pairs = {}
        for series in self.series:
            if series not in baselines:
                fitting = [b for b in baselines if b.variant.test == series.variant.test]
                fitting = [b for b in fitting if trained[b] == trained[series]] or fitting
                pairs[series] = fitting[0] if len(fitting) == 1 else None
        return pairs

    def leaders(self, score: str, length: int) -> list[Series]:
        """The best few rows, if each is better than every other row. At most half of the table."""
        test = self.tests[0]
        rivals = [s for s in self.series if s.variant.test == test and s.scores(score, length)]
        rivals.sort(key=lambda s: METRICS[score].gain(0, fmean(s.scores(score, length).values())))
        for count in range(1, len(rivals) // 2 + 1):
            # The closest pair comes first, since it is the likeliest to end the search.
            pairs = ((a, b) for a in reversed(rivals[:count]) for b in rivals[count:])
            gaps = (a.minus(b, score, length) for a, b in pairs)
            if all(gap and gap.verdict == "better" for gap in gaps):
                return rivals[:count]
        return []


def panels_of(runs: Sequence[Run], look: ReportSettings) -> list[Panel]:
    labels = label_runs(runs, look.names)
    panels = []
    for own in grouped(runs, lambda run: (run.task_version, run.train_length)):
        seeds = {row.eval_seed for run in own for row in run.rows}
        shared_seed = min(seeds) if len(seeds) == 1 else 0
        members = []
        for alike in seeds_together(own):
            members += _by_variant(alike, labels[alike[0]], shared_seed)
        for series in members:
            series.stands_out = _stands_out(series, look.highlight)
        members.sort(key=lambda series: (_place(series.words, look.order), _order(series)))
        first = own[0]
        panels.append(
            Panel(labels[first].task, first.train_length, members, look.metrics, shared_seed)
        )
    panels.sort(key=_panel_order)
    for panel in panels:
        panel.report = [other.series for other in panels]
    return panels


def _by_variant(runs: list[Run], label: Label, shared_seed: int) -> list[Series]:
    found = []
    for variant in dict.fromkeys(row.scored_as for run in runs for row in run.rows):
        # A seed with no weights is missing from every variant, though it has only plain rows.
        own = [
            run
            for run in runs
            if not run.has_weights or any(row.scored_as == variant for row in run.rows)
        ]
        shown = replace(variant, seed=0) if shared_seed else variant
        found.append(Series(own, variant, label, shown))
    return found


def _stands_out(series: Series, highlight: list[str]) -> bool:
    """By default, if its encoding, a part of it, or its test-time method is a plug-in."""
    if highlight:
        return _place(series.words, highlight) < len(highlight)
    code = series.run.code
    is_plugin = any(key.startswith("encoding") and isinstance(code[key], str) for key in code)
    return is_plugin or "@" in (series.variant.extend or "")


def _place(words: Iterable[str], listed: Iterable[str]) -> int:
    """Of the first of these words that is listed, and after all of them if none is."""
    lowered = [word.lower() for word in listed]
    return next((lowered.index(word) for word in words if word in lowered), len(lowered))


def _panel_order(panel: Panel) -> tuple[Any, ...]:
    task = panel.run.task
    return _place([task], _TASK_ORDER), task, panel.task, panel.train_length


def _order(series: Series) -> tuple[Any, ...]:
    run = series.run
    # Options sort as numbers, after the plain encoding, and so not by the name that spells them.
    values = [
        (key, 0, value) if is_number(value) else (key, 1, str(value))
        for key, value in sorted(run.training.items())
    ]
    return (
        bool(run.parent),
        _place([run.encoding], ENCODINGS),
        run.encoding,
        run.first.label != run.encoding,
        run.stored.get("label") or "",
        run.stored["recipe"],
        values,
        series.variant != PLAIN,
        str(series.variant),
    )
