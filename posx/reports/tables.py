"""What each table says, whatever the format that shows it."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from posx.config.identity import PLAIN
from posx.reports import notes
from posx.reports.notes import INTERVAL, UNSOLVED, unsolved_flag
from posx.reports.rows import Row
from posx.reports.selection import Choice
from posx.reports.series import Panel, Series
from posx.reports.settings import differing_keys, is_under
from posx.reports.statistics import CANT_TELL
from posx.reports.text import plain
from posx.tasks.metrics import EXACT_MATCH, METRICS, Metric

NOTHING = "-"
OPERATIONS = "Operations (ops) are those of training, estimated from the model's sizes."
MARKS = {"disagree": "~", "fewer": "°", "better": "+", "worse": "-"}
DISAGREEMENT = 0.2  # between two seeds' shares; a loss has its own margin
_WORST_LOSS = math.log(256)  # for shading: a guess at a byte
_SAME_SIZE = 1.01  # the ratio of parameters within which a table does not show them
_COSTS = {
    "parameters": "parameters",
    "steps": "steps",
    "operations": "operations",
    "cpu_seconds": "CPU seconds",
    "train_seconds": "seconds of training",
}


@dataclass(frozen=True)
class Cell:
    text: str
    interval: tuple[float, float] | None = None
    remark: str = ""
    shade: float | None = None  # how good the score is, from 0 to 1, for formats that colour it
    learned: bool = False
    advice: str = ""  # a second remark
    is_difference: bool = False
    marks: str = ""  # the remarks in a character each, for a table with one line for each row


@dataclass(frozen=True)
class Table:
    """The first column holds labels."""

    title: str
    header: list[str]
    rows: list[list[Cell]]
    notes: list[str] = field(default_factory=list)
    trailing: int = 0  # how many last columns sum the row up, and are not lengths
    key: list[str] = field(default_factory=list)  # the labels that its rows show only in part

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
                    self.notes,
                    self.trailing if final else 0,
                )
            )
        return parts


def number(score: float, metric: Metric = EXACT_MATCH) -> str:
    """Rounding never makes a score look perfect, or look learned."""
    shown = round(score, 3)
    perfect = metric.bounds[metric.higher_is_better]
    if shown == perfect != score or (metric.holds(shown) and not metric.holds(score)):
        shown += -0.001 if metric.higher_is_better else 0.001
    return f"{shown:.3f}"


def interval_ends(cell: Cell) -> list[str]:
    """Rounded outwards. A difference gets more digits where two would seem to include 0."""
    if not cell.interval:
        return []
    low, high = cell.interval
    digits = 2
    if cell.is_difference and not low <= 0 <= high:
        digits = max(2, _digits_to_show(low), _digits_to_show(high))
    scale = 10**digits
    ends = math.floor(low * scale + 1e-9), math.ceil(high * scale - 1e-9)
    return [f"{end / scale:.{digits}f}" for end in ends]


def _digits_to_show(value: float) -> int:
    """The decimal place of its first digit that is not 0."""
    return -math.floor(math.log10(abs(value)))


def interval_text(cell: Cell) -> str:
    return f"[{', '.join(interval_ends(cell))}]" if cell.interval else ""


def _abbreviated(count: float | None) -> str:
    """`75.3k`"""
    if not count:
        return NOTHING
    count = float(f"{count:.3g}")
    thousands = min(6, int(math.log10(count) // 3))
    return f"{count / 1000**thousands:.3g}{' kMGTPE'[thousands]}".strip()


def score_table(panel: Panel, score: str) -> Table:
    sizes = size_columns(panel)
    table = _means(panel, score, sizes)
    table.notes.extend(notes.under_table(panel))
    if "ops" in sizes:
        table.notes.append(OPERATIONS)
    return table


def brief_table(panel: Panel, score: str, baseline: str | None) -> Table:
    """Without cost, and with marks for the verdicts against any baseline."""
    table = _means(panel, score, {}, baseline)
    table.notes.extend(notes.under_table(panel, brief=True))
    if size_columns(panel):
        counts = [count for series in panel.series if (count := series.cost["parameters"])]
        ends = dict.fromkeys(map(_abbreviated, (min(counts), max(counts))))
        table.notes.append(f"The models have {' to '.join(ends)} parameters.")
    table.notes.extend(_pairing_notes(panel.pairings(baseline), baseline))
    return table


def _means(
    panel: Panel, score: str, sizes: dict[str, dict[Series, str]], baseline: str | None = None
) -> Table:
    pairs = panel.pairings(baseline)
    rows = []
    for series in panel.series:
        own = [Cell(column[series]) for column in sizes.values()]
        rows.append(_score_row(series, panel, score, pairs.get(series)) + own)
        if series.solved_seeds and series.unsolved_seeds:
            rows.append(_score_row(series.only_solved(), panel, score) + own)
    trailing = ["reach", *sizes] if panel.pretrained else ["solved", "reach", *sizes]
    for levels in chance_rows(panel, score):
        rows.append(levels + [Cell("") for _ in trailing])
    header = ["encoding", *length_headers(panel), *trailing]
    return Table(f"{panel.title}: {METRICS[score].title}", header, rows, [], len(trailing))


def size_columns(panel: Panel) -> dict[str, dict[Series, str]]:
    """By header. None if the models are of one size, so that their scores compare as they are."""
    counts = [count for series in panel.series if (count := series.cost["parameters"])]
    keys = differing_keys([series.run.training for series in panel.series])
    reshaped = len(set(counts)) > 1 and any(is_under(key, ["model"]) for key in keys)
    if not (reshaped or (counts and max(counts) > _SAME_SIZE * min(counts))):
        return {}
    return {
        title: {series: _abbreviated(series.cost[key]) for series in panel.series}
        for title, key in (("params", "parameters"), ("ops", "operations"))
        if any(series.cost[key] for series in panel.series)
    }


def seed_table(panel: Panel, score: str) -> Table:
    rows = []
    for series in panel.series:
        for run in sorted(series.runs, key=lambda run: run.seed):
            flag = f" {UNSOLVED}" if run.solved is False else ""
            own = {row.length: row for row in series.rows if row.run == run.name}
            if not run.has_weights:  # so it lacks every score that the others have
                own = {row.length: run.first for row in series.rows}
            cells = [_seed_cell(own.get(length), METRICS[score]) for length in panel.lengths]
            rows.append([Cell(f"{series.label}, seed {run.seed}{flag}"), *cells])
    header = ["run", *length_headers(panel)]
    title = f"{panel.title}: {METRICS[score].title} of each seed"
    return Table(title, header, rows, notes.caveats(panel))


def difference_table(
    panel: Panel, score: str, name: str | None, for_paper: bool = False
) -> Table | None:
    """None if no row has a baseline. Where there are several, each row names its own."""
    pairs = panel.pairings(name)
    baselines = {baseline.text(for_paper) for baseline in pairs.values() if baseline}
    if not baselines:
        return None
    sizes = size_columns(panel)
    rows = []
    for series, baseline in pairs.items():
        if baseline:
            text = series.text(for_paper)
            if len(baselines) > 1:
                text += f" minus {baseline.text(for_paper)}"
            flag = unsolved_flag(series) or unsolved_flag(baseline)
            own = [Cell(f"{column[series]}/{column[baseline]}") for column in sizes.values()]
            rows.append([Cell(text + flag), *_differences(series, baseline, panel, score), *own])
    remarks = [f"Paired by seed, with a {INTERVAL}."]
    if sizes:
        remarks.append("Sizes are the row's, then its baseline's.")
    remarks += _pairing_notes(pairs, name, for_paper) + notes.caveats(panel)
    whose = min(baselines) if len(baselines) == 1 else "each row's baseline"
    title = f"{panel.title}: {METRICS[score].title} minus {whose}'s"
    header = ["encoding", *length_headers(panel), "seeds", *sizes]
    return Table(title, header, rows, remarks, trailing=1 + len(sizes))


def _pairing_notes(
    pairs: dict[Series, Series | None], name: str | None, for_paper: bool = False
) -> list[str]:
    remarks = []
    for series, baseline in pairs.items():
        label = series.text(for_paper)
        if baseline is None:
            remarks.append(f"{label} has no single {name} row to pair with.")
        elif unlike := notes.other_settings(series, baseline):
            remarks.append(f"{label} was not trained as its baseline was: {unlike}.")
    return remarks


def cost_table(panel: Panel, for_paper: bool = False) -> Table | None:
    """A row for each way of training, since a test-time method costs none."""
    members = [series for series in panel.trainings if any(series.cost.values())]
    if not members:
        return None
    keys = [key for key in _COSTS if any(series.cost[key] for series in members)]
    rows = []
    for series in members:
        cells = [Cell(_cost_text(series, key)) for key in keys]
        rows.append([Cell(series.name.text(for_paper=for_paper)), *cells])
    remarks = ["Means over seeds. The time depends on the machine, and on what else it was doing."]
    if "operations" in keys:
        remarks.append(OPERATIONS)
    header = ["encoding", *(_COSTS[key] for key in keys)]
    return Table(f"{panel.title}: cost of a run", header, rows, remarks + notes.caveats(panel))


def _cost_text(series: Series, key: str) -> str:
    value = series.cost[key]
    if not value or key == "operations":
        return _abbreviated(value)
    return f"{value:,.1f}" if key.endswith("seconds") else f"{value:,.0f}"


def choice_table(choices: list[Choice], panels: list[Panel]) -> Table:
    key = choices[0].key
    several_lengths = len({choice.train_length for choice in choices}) > 1
    rows = []
    remarks = []
    for choice in choices:
        losses = [
            *(f"{v}: {'diverged' if x is None else f'{x:.4g}'}" for v, x in choice.losses.items()),
            *(f"{value}: unfinished" for value in choice.unfinished),
        ]
        task = choice.task
        if several_lengths:
            task += f", trained at {choice.train_length}"
        chosen = Cell(" or ".join(choice.chosen), remark="edge" if choice.at_edge else "")
        seeds = Cell(", ".join(map(str, choice.seeds)) or NOTHING)
        rows.append([Cell(f"{task}: {choice.label}"), chosen, Cell("; ".join(losses)), seeds])
        if choice.followers:
            remarks.append(f"For {choice.label}, {', '.join(choice.followers)} changes with {key}.")
    if any(len(choice.chosen) > 1 for choice in choices):
        remarks.append("Values that the losses can't tell apart all stay.")
    if any(choice.at_edge for choice in choices):
        remarks.append('"edge": the lowest or highest value tried, so a better may lie beyond it.')
    remarks += notes.encoding_notes([series for panel in panels for series in panel.series])
    title = f"{key}, chosen by validation loss at the training length"
    header = ["encoding", key, "validation loss by value", "on seeds"]
    return Table(title, header, rows, list(dict.fromkeys(remarks)))


def break_table(breaks: list[dict[str, Any]]) -> Table:
    """Of searches by one metric, as `posx eval --find-break` makes them."""
    metric = METRICS[breaks[0]["metric"]]
    rows = []
    remarks = ['A run holds while its score keeps to the level. "of" counts examples.']
    for found in breaks:
        variant = "" if found["variant"] == "plain" else f" + {found['variant']}"
        row = [Cell(f"{found['label']}{variant}, {found['run']}"), Cell(f"{found['level']:.3g}")]
        for side in ("holds", "fails"):
            length, score, examples = (found[f"{side}_{k}"] for k in ("at", "score", "examples"))
            shown = "not finite" if score is None else number(score, metric)
            if length:
                at = str(length) if found["fails_at"] else f"≥{length}"
                row += [Cell(at), Cell(shown, remark=f"of {examples}")]
            else:
                row += [Cell(NOTHING), Cell(NOTHING)]
        rows.append(row)
        if not found["fails_at"]:
            remarks.append("≥ is where the search ends; --lengths moves that end.")
        if found.get("note"):
            remarks.append(f"{found['label']}: {found['note']}.")
    header = ["run", "level", "holds at", "score", "fails at", "score"]
    return Table(f"Break lengths: {metric.title}", header, rows, list(dict.fromkeys(remarks)))


def length_headers(panel: Panel) -> list[str]:
    return [f"{n}*" if n == panel.train_length else str(n) for n in panel.lengths]


def _shade(score: float, metric: Metric) -> float:
    least, most = metric.bounds
    most = most if math.isfinite(most) else _WORST_LOSS / metric.unit
    share = (score - least) / (most - least)
    return min(1, max(0, share if metric.higher_is_better else 1 - share))


def _score_row(
    series: Series, panel: Panel, score: str, baseline: Series | None = None
) -> list[Cell]:
    metric = METRICS[score]
    level = series.level(score)
    cells = [Cell(series.label + unsolved_flag(series))]
    for length in panel.lengths:
        found = series.estimate(score, length)
        if found is None:
            cells.append(
                _seed_cell(next((r for r in series.rows if r.length == length), None), metric)
            )
            continue
        scores = series.scores(score, length).values()
        fewer = f"n={len(scores)}" if len(scores) < len(series.runs) else ""
        context = series.use_of_context(length) if metric.learned_at is None else None
        gap = series.minus(baseline, score, length) if baseline else None
        marks = {
            "disagree": max(scores) - min(scores) > (metric.margin or DISAGREEMENT),
            "fewer": bool(fewer),
            gap.verdict if gap else CANT_TELL: True,
        }
        cell = Cell(
            number(found.mean, metric),
            found.interval,
            remark=", ".join(filter(None, [context, fewer])),
            shade=_shade(found.mean, metric),
            learned=level.holds(found.mean),
            marks="".join(mark for key, mark in MARKS.items() if marks.get(key)),
        )
        cells.append(cell)
    if not panel.pretrained:
        cells.append(Cell(series.solved_count))
    return [*cells, Cell(series.reach_text(score))]


def _seed_cell(row: Row | None, metric: Metric) -> Cell:
    if row is None or row.state != "ok":
        return Cell(row.state if row else NOTHING)
    if (score := getattr(row, metric.key)) is None:
        return Cell(NOTHING)
    return Cell(number(score, metric), shade=_shade(score, metric), learned=metric.holds(score))


def _differences(series: Series, baseline: Series, panel: Panel, score: str) -> list[Cell]:
    """A cell for each length, and one for the number of seeds."""
    gaps = [series.minus(baseline, score, length) for length in panel.lengths]
    paired = {seed for gap in gaps if gap for seed in gap.pairs}
    cells = []
    for gap in gaps:
        if gap is None:
            cells.append(Cell(NOTHING))
            continue
        mean = gap.estimate.mean
        verdict = gap.verdict
        if round(mean, 3):
            text = f"{mean:+.3f}"
        elif verdict == CANT_TELL:  # there is nothing to tell
            text = "0.000"
            verdict = ""
        else:
            text = f"{mean:+.{_digits_to_show(mean)}f}"
        fewer = f"n={len(gap.pairs)}" if len(gap.pairs) < len(paired) else ""
        remark = ", ".join(filter(None, [verdict, fewer]))
        advice = gap.advice if verdict else ""
        cells.append(Cell(text, gap.estimate.interval, remark, advice=advice, is_difference=True))
    return [*cells, Cell(str(len(paired)))]


def chance_rows(panel: Panel, score: str) -> list[list[Cell]]:
    """One for the plain test, and one for each other test whose levels differ from it."""
    rows = []
    usual: dict[int, str] = {}
    for test in panel.tests:
        shown = replace(test, seed=0) if panel.shared_seed else test
        texts = {
            length: "outdated" if level is None else f"{level:.3f}"
            for length, level in panel.chance(score, test).items()
        }
        if texts and (shown == PLAIN or not texts.items() <= usual.items()):
            label = plain(panel.chance_name(score) + ("" if shown == PLAIN else f" + {shown}"))
            cells = [Cell(texts.get(length, NOTHING)) for length in panel.lengths]
            rows.append([Cell(label), *cells])
        if shown == PLAIN:
            usual = texts
    return rows


def headline(row: Row) -> str:
    """`exact match 0.984`"""
    return f"{row.metric.title} {number(getattr(row, row.metric.key) or 0, row.metric)}"
