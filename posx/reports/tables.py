"""What each table says, whatever the format that shows it."""

import math
from dataclasses import dataclass, field

from posx.reports.comparison import difference, pairings
from posx.reports.rows import Row
from posx.reports.selection import Choice
from posx.reports.series import SCORES, Panel, Series
from posx.reports.statistics import Estimate, missable_share
from posx.tasks.metrics import EXACT_MATCH

UNSOLVED = "†"
NOTHING = "-"


@dataclass(frozen=True)
class Cell:
    text: str
    interval: tuple[float, float] | None = None
    seeds: dict[int, float] = field(default_factory=dict)
    remark: str = ""
    shade: float | None = None  # the score, for formats that colour it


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


def number(score: float) -> str:
    """Rounding never makes a score look perfect, or look solved."""
    ceiling = (
        1
        if score >= 1
        else 0.999
        if score >= EXACT_MATCH.learned_at - 1e-12
        else EXACT_MATCH.learned_at - 0.001
    )
    return f"{min(score, ceiling):.3f}"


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
    rows += _chance_rows(panel, score)
    header = ["encoding", *_length_headers(panel), "solved", "reach"]
    return Table(f"{panel.title}: {SCORES[score]}", header, rows, _notes(panel), trailing=2)


def seed_table(panel: Panel, score: str) -> Table:
    rows = []
    for series in panel.series:
        found = {(row.seed, row.length): row for row in series.rows}
        for seed in series.seeds:
            flag = f" {UNSOLVED}" if seed in series.unsolved_seeds else ""
            cells = [_seed_cell(found.get((seed, length)), score) for length in panel.lengths]
            rows.append([Cell(f"{series.label}, seed {seed}{flag}"), *cells])
    header = ["run", *_length_headers(panel)]
    return Table(f"{panel.title}: {SCORES[score]} of each seed", header, rows)


def difference_table(panel: Panel, score: str, name: str) -> Table:
    rows, notes = [], []
    for series, baseline in pairings(panel, name):
        if baseline is None:
            notes.append(f"{series.label} has no single {name} row to pair with.")
            continue
        cells = []
        for length in panel.lengths:
            found = difference(series, baseline, score, length)
            if found is None:
                cells.append(Cell(NOTHING))
            else:
                text = f"{found.estimate.mean:+.3f}"
                cells.append(Cell(text, _interval(found.estimate), remark=found.verdict))
        pairs = len(set(series.seeds) & set(baseline.seeds))
        flag = unsolved_flag(series) or unsolved_flag(baseline)
        rows.append([Cell(series.label + flag), *cells, Cell(str(pairs))])
    notes.append(
        'Paired by seed. "can\'t tell": the 95% interval includes 0, or there is one seed.'
    )
    title = f"{panel.title}: {SCORES[score]} minus {name}'s"
    return Table(title, ["encoding", *_length_headers(panel), "seeds"], rows, notes, trailing=1)


def choice_table(choices: list[Choice]) -> Table:
    rows = []
    for choice in choices:
        losses = "; ".join(
            f"{value}: {'diverged' if loss is None else f'{loss:.4g}'}"
            for value, loss in choice.losses.items()
        )
        rows.append([Cell(f"{choice.task}: {choice.label}"), Cell(choice.chosen), Cell(losses)])
    key = choices[0].key
    title = f"{key}, chosen by validation loss at the training length"
    return Table(title, ["encoding", key, "validation loss by value"], rows, trailing=1)


def failures(rows: list[Row]) -> list[str]:
    lines = [f"{row.run}: {row.status}: {row.reason}" for row in rows if row.status != "ok"]
    return list(dict.fromkeys(lines))


def legend(panels: list[Panel]) -> list[str]:
    """How to read all of the tables."""
    lines = [
        f"* is the training length. A seed is solved if its exact match there is "
        f"{EXACT_MATCH.learned_at} or more; {UNSOLVED} flags a row with an unsolved seed. Reach is the "
        f"longest tested length up to which the mean stays at {EXACT_MATCH.learned_at} or more."
    ]
    counts = {len(series.seeds) for panel in panels for series in panel.series}
    if several := counts - {1}:
        lines.append(
            f"Cells give the mean and a 95% interval over seeds. {min(several)} seeds can miss "
            f"an outcome that {missable_share(min(several)):.0%} of all seeds have."
        )
    if 1 in counts:
        lines.append("One seed shows no spread, so it gets no interval.")
    return lines


def _length_headers(panel: Panel) -> list[str]:
    return [f"{length}{'*' * (length == panel.train_length)}" for length in panel.lengths]


def _interval(found: Estimate) -> tuple[float, float] | None:
    return None if found.low is None or found.high is None else (found.low, found.high)


def _score_row(series: Series, panel: Panel, score: str) -> list[Cell]:
    cells = []
    for length in panel.lengths:
        found, scores = series.estimate(score, length), series.scores(score, length)
        if found is None:
            cells.append(
                _seed_cell(next((r for r in series.rows if r.length == length), None), score)
            )
            continue
        remark = f"n={len(scores)}" if len(scores) < len(series.seeds) else ""
        cells.append(Cell(number(found.mean), _interval(found), scores, remark, found.mean))
    return [
        Cell(series.label + unsolved_flag(series)),
        *cells,
        Cell(series.solved_count),
        Cell(str(series.reach(score) or NOTHING)),
    ]


def _seed_cell(row: Row | None, score: str) -> Cell:
    if row is None or row.status != "ok":
        return Cell(row.status if row else NOTHING)
    return Cell(number(getattr(row, score)), shade=getattr(row, score))


def _chance_rows(panel: Panel, score: str) -> list[list[Cell]]:
    rows, plain = [], panel.chance(score)
    for variant in dict.fromkeys(["plain", *(series.variant for series in panel.series)]):
        levels = panel.chance(score, variant)
        texts = {length: f"{level:.3f}" for length, level in levels.items()}
        same = all(length in plain and f"{plain[length]:.3f}" == texts[length] for length in texts)
        if texts and (variant == "plain" or not same):
            label = "chance" if variant == "plain" else f"chance + {variant}"
            cells = [Cell(texts.get(length, NOTHING)) for length in panel.lengths]
            rows.append([Cell(label), *cells, Cell(""), Cell("")])
    return rows


def _notes(panel: Panel) -> list[str]:
    counts = sorted({row.examples for row in panel.rows})
    span = str(counts[0]) if len(counts) == 1 else f"{counts[0]} to {counts[-1]}"
    own = dict.fromkeys(f"{row.encoding}: {row.note}." for row in panel.rows if row.note)
    return [f"{span} examples at each length.", *own]
