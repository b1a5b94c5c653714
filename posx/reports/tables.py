"""What each table says, whatever the format that shows it."""

import math
from dataclasses import dataclass, field, replace
from statistics import fmean

from posx.config.identity import PLAIN, parent_of
from posx.reports import notes
from posx.reports.analysis.best import Choice
from posx.reports.analysis.comparison import difference, other_settings, pairings
from posx.reports.analysis.series import Panel, Series
from posx.reports.analysis.statistics import Estimate
from posx.reports.data.rows import Row
from posx.reports.data.settings import parsed
from posx.reports.notes import UNSOLVED
from posx.reports.text import plain
from posx.tasks.metrics import EXACT_MATCH, METRICS, Metric

NOTHING = "-"
_WORST_LOSS = math.log(256)  # for shading: a guess at a byte


@dataclass(frozen=True)
class Cell:
    text: str
    interval: tuple[float, float] | None = None
    seeds: list[float] = field(default_factory=list)  # each seed's shade
    remark: str = ""
    shade: float | None = None  # how good the score is, from 0 to 1, for formats that colour it
    learned: bool = False
    advice: str = ""


@dataclass(frozen=True)
class Table:
    """The first column holds labels."""

    title: str
    header: list[str]
    rows: list[list[Cell]]
    notes: list[str] = field(default_factory=list)
    trailing: int = 0  # how many last columns sum the row up, and are not lengths

    def split(self, lengths: int) -> list["Table"]:
        """Tables of at most this many length columns each. The last has the trailing columns."""
        end = len(self.header) - self.trailing
        parts = []
        for start in range(1, end, lengths):
            final = start + lengths >= end
            columns = [0, *range(start, len(self.header) if final else start + lengths)]
            parts.append(
                Table(
                    self.title if start == 1 else f"{self.title} (continued)",
                    [self.header[column] for column in columns],
                    [[row[column] for column in columns] for row in self.rows],
                    self.notes if final else [],
                    self.trailing if final else 0,
                )
            )
        return parts


def number(score: float, metric: Metric = EXACT_MATCH) -> str:
    """Rounding never makes a score look perfect, or look learned."""
    shown, perfect = round(score, 3), metric.bounds[metric.higher_is_better]
    if shown == perfect != score or (metric.holds(shown) and not metric.holds(score)):
        shown += -0.001 if metric.higher_is_better else 0.001
    return f"{shown:.3f}"


def rounded_outwards(interval: tuple[float, float]) -> tuple[float, float]:
    low, high = interval
    return math.floor(low * 100 + 1e-9) / 100, math.ceil(high * 100 - 1e-9) / 100


def interval_text(cell: Cell) -> str:
    return "[{:.2f}, {:.2f}]".format(*rounded_outwards(cell.interval)) if cell.interval else ""


def unsolved_flag(series: Series) -> str:
    return f" {UNSOLVED}" if series.unsolved_seeds else ""


def score_table(panel: Panel, score: str) -> Table:
    rows = []
    for series in panel.series:
        rows.append(_score_row(series, panel, score))
        if series.solved_seeds and series.unsolved_seeds:
            rows.append(_score_row(series.only_solved(), panel, score))
    rows += chance_rows(panel, score)
    header = ["encoding", *length_headers(panel), "solved", "reach"]
    return Table(
        f"{panel.title}: {METRICS[score].title}", header, rows, notes.under_table(panel), trailing=2
    )


def seed_table(panel: Panel, score: str) -> Table:
    rows = []
    for series in panel.series:
        found = {(row.seed, row.length): row for row in series.rows}
        for seed in series.seeds:
            flag = f" {UNSOLVED}" if seed in series.unsolved_seeds else ""
            cells = [
                _seed_cell(found.get((seed, length)), METRICS[score]) for length in panel.lengths
            ]
            rows.append([Cell(f"{series.label}, seed {seed}{flag}"), *cells])
    header = ["run", *length_headers(panel)]
    return Table(f"{panel.title}: {METRICS[score].title} of each seed", header, rows)


def difference_table(panel: Panel, score: str, name: str) -> Table | None:
    """None if no row of the panel has a baseline."""
    rows, remarks = [], []
    for series, baseline in pairings(panel, name):
        if baseline is None:
            remarks.append(f"{series.label} has no single {name} row to pair with.")
            continue
        rows.append(_difference_row(series, baseline, panel, score))
        if unlike := other_settings(series, baseline):
            remarks.append(f"{series.label} was not trained as its baseline was: {unlike}.")
        if name.strip().lower() not in (baseline.name.lower(), baseline.label.lower()):
            remarks.append(f"The baseline is {baseline.name}.")
    remarks.append(
        'Paired by seed. "can\'t tell": the 95% interval includes 0, or there is one seed. '
        "It comes with what would probably tell, if the difference is real."
    )
    title = f"{panel.title}: {METRICS[score].title} minus {name}'s"
    header = ["encoding", *length_headers(panel), "seeds"]
    return Table(title, header, rows, list(dict.fromkeys(remarks)), trailing=1) if rows else None


def cost_table(panel: Panel) -> Table | None:
    """A row for each way of training, since a test-time method costs none."""
    rows: dict[str, list[Cell]] = {}
    for series in panel.series:
        found, label = cost_of(series), replace(series, variant=PLAIN).label
        steps, seconds = found["steps"], found["train_seconds"]
        before = (parent_of(parsed(series.rows[0].settings)) or {}).get("steps")
        texts = [
            f"{found['parameters']:,.0f}" if found["parameters"] else NOTHING,
            (f"{steps:,.0f}" + (f" after {before:,}" if before else "")) if steps else NOTHING,
            NOTHING if seconds is None else f"{seconds:,.1f}",
        ]
        if seconds is not None:
            rows.setdefault(label, [Cell(label), *map(Cell, texts)])
    note = "Means over seeds. The time depends on the machine, and on what else it was doing."
    header = ["encoding", "parameters", "steps", "seconds of training"]
    title = f"{panel.title}: cost of a run"
    return Table(title, header, list(rows.values()), [note], trailing=2) if rows else None


def cost_of(series: Series) -> dict[str, float | None]:
    runs = {row.run_key: row for row in series.rows if row.train_seconds is not None}.values()
    values = {
        "parameters": [row.parameters for row in runs if row.parameters],
        # Rows of format 1 have no such column, and none of their runs stopped early.
        "steps": [row.steps or row.training.get("train.steps", 0) for row in runs],
        "train_seconds": [row.train_seconds or 0 for row in runs],
    }
    return {key: fmean(found) if found else None for key, found in values.items()}


def choice_table(choices: list[Choice]) -> Table:
    rows, remarks, key = [], [], choices[0].key
    several_lengths = len({choice.train_length for choice in choices}) > 1
    for choice in choices:
        losses = [
            *(f"{v}: {'diverged' if x is None else f'{x:.4g}'}" for v, x in choice.losses.items()),
            *(f"{value}: unfinished" for value in choice.unfinished),
        ]
        task = (
            f"{choice.task}, trained at {choice.train_length}" if several_lengths else choice.task
        )
        chosen = Cell(choice.chosen, remark="edge" if choice.at_edge else "")
        rows.append([Cell(f"{task}: {choice.label}"), chosen, Cell("; ".join(losses))])
        if choice.followers:
            remarks.append(f"For {choice.label}, {', '.join(choice.followers)} changes with {key}.")
    if any(choice.at_edge for choice in choices):
        remarks.append('"edge": the lowest or highest value tried, so a better may lie beyond it.')
    title = f"{key}, chosen by validation loss at the training length"
    header = ["encoding", key, "validation loss by value"]
    return Table(title, header, rows, list(dict.fromkeys(remarks)), trailing=1)


def length_headers(panel: Panel) -> list[str]:
    return [f"{length}{'*' * (length == panel.train_length)}" for length in panel.lengths]


def _interval(found: Estimate) -> tuple[float, float] | None:
    return None if found.low is None or found.high is None else (found.low, found.high)


def _shade(score: float, metric: Metric) -> float:
    least, most = metric.bounds
    most = most if math.isfinite(most) else _WORST_LOSS / metric.unit
    share = (score - least) / (most - least)
    return min(1, max(0, share if metric.higher_is_better else 1 - share))


def _score_row(series: Series, panel: Panel, score: str) -> list[Cell]:
    cells, metric = [], METRICS[score]
    if first := series.estimate(score, panel.train_length):
        beside = metric.beside(first.mean) if series.solved_seeds else metric
    else:
        beside = metric
    for length in panel.lengths:
        found, scores = series.estimate(score, length), series.scores(score, length)
        if found is None:
            cells.append(
                _seed_cell(next((r for r in series.rows if r.length == length), None), metric)
            )
            continue
        fewer = f"n={len(scores)}" if len(scores) < len(series.seeds) else ""
        context = series.use_of_context(length) if metric.learned_at is None else None
        cells.append(
            Cell(
                number(found.mean, metric),
                _interval(found),
                [_shade(value, metric) for value in scores.values()],
                ", ".join(filter(None, [context, fewer])),
                _shade(found.mean, metric),
                beside.holds(found.mean),
            )
        )
    return [
        Cell(series.label + unsolved_flag(series)),
        *cells,
        Cell(series.solved_count),
        Cell(str(series.reach(score) or NOTHING)),
    ]


def _seed_cell(row: Row | None, metric: Metric) -> Cell:
    if row is None or row.state != "ok":
        return Cell(row.state if row else NOTHING)
    if (score := getattr(row, metric.key)) is None:
        return Cell(NOTHING)
    return Cell(number(score, metric), shade=_shade(score, metric), learned=metric.holds(score))


def _difference_row(series: Series, baseline: Series, panel: Panel, score: str) -> list[Cell]:
    gaps = [difference(series, baseline, score, length) for length in panel.lengths]
    paired = {seed for gap in gaps if gap for seed in gap.by_seed}
    cells = []
    for gap in gaps:
        if gap is None:
            cells.append(Cell(NOTHING))
            continue
        fewer = f", n={len(gap.by_seed)}" if len(gap.by_seed) < len(paired) else ""
        text = f"{gap.estimate.mean:+.3f}"
        cells.append(
            Cell(text, _interval(gap.estimate), remark=gap.verdict + fewer, advice=gap.advice)
        )
    flag = unsolved_flag(series) or unsolved_flag(baseline)
    return [Cell(series.label + flag), *cells, Cell(str(len(paired)))]


def chance_rows(panel: Panel, score: str) -> list[list[Cell]]:
    """One for the plain test, and one for each other test whose levels differ from it."""
    rows = []
    usual: dict[int, str] = {}
    for test in panel.tests:
        texts = {
            length: "outdated" if level is None else f"{level:.3f}"
            for length, level in panel.chance(score, test).items()
        }
        if texts and (test == PLAIN or not texts.items() <= usual.items()):
            label = plain(panel.chance_name(score) + ("" if test == PLAIN else f" + {test}"))
            cells = [Cell(texts.get(length, NOTHING)) for length in panel.lengths]
            rows.append([Cell(label), *cells, Cell(""), Cell("")])
        if test == PLAIN:
            usual = texts
    return rows


def headline(row: Row) -> str:
    """`exact match 0.984`"""
    return f"{row.metric.title} {number(getattr(row, row.metric.key) or 0, row.metric)}"
