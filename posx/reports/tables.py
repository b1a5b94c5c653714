"""What each table says, whatever the format that shows it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from operator import attrgetter
from statistics import fmean
from typing import Any

from posx.config.identity import PLAIN
from posx.reports import notes
from posx.reports.analysis.best import Choice
from posx.reports.analysis.comparison import CANT_TELL, difference, other_settings, pairings
from posx.reports.analysis.series import Panel, Series
from posx.reports.analysis.statistics import Estimate
from posx.reports.data.rows import Row
from posx.reports.data.settings import differing_keys, is_under
from posx.reports.notes import INTERVAL, UNSOLVED
from posx.reports.text import plain
from posx.tasks.metrics import EXACT_MATCH, METRICS, Metric

NOTHING = "-"
OPERATIONS = "Operations (ops) are those of training, estimated from the model's sizes."
_WORST_LOSS = math.log(256)  # for shading: a guess at a byte
_SAME_SIZE = 1.01  # the ratio of parameters within which a table does not show them

Labeller = Callable[[Series], str]
_LABEL: Labeller = attrgetter("label")


@dataclass(frozen=True)
class Cell:
    text: str
    interval: tuple[float, float] | None = None
    remark: str = ""
    shade: float | None = None  # how good the score is, from 0 to 1, for formats that colour it
    learned: bool = False
    advice: str = ""  # a second remark
    is_difference: bool = False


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
                    self.notes,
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


def interval_ends(cell: Cell) -> list[str]:
    """Rounded outwards. A difference gets more digits where two would seem to include 0."""
    if not cell.interval:
        return []
    digits, (low, high) = 2, cell.interval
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


def unsolved_flag(series: Series) -> str:
    return f" {UNSOLVED}" if series.unsolved_seeds else ""


def score_table(panel: Panel, score: str, baseline: str | None = None) -> Table:
    """With a baseline, an entry that clearly differs from it says so."""
    rows, sizes = [], size_columns(panel)
    pairs = dict(pairings(panel, baseline)) if baseline else {}
    for series in panel.series:
        own = [Cell(column[series]) for column in sizes.values()]
        rows.append(_score_row(series, panel, score, pairs.get(series)) + own)
        if series.solved_seeds and series.unsolved_seeds:
            rows.append(_score_row(series.only_solved(), panel, score) + own)
    trailing = [*["solved"] * (not panel.pretrained), "reach", *sizes]
    for label, *levels in chance_rows(panel, score):
        rows.append([label, *levels, *[Cell("")] * len(trailing)])
    header = ["encoding", *length_headers(panel), *trailing]
    remarks = notes.under_table(panel)
    if "ops" in sizes:
        remarks.append(OPERATIONS)
    if baseline and pairs:
        remarks.append(f'"better" or "worse" than {baseline} is said only where the seeds tell.')
        remarks += _pairing_notes(list(pairs.items()), baseline, _LABEL)
    return Table(f"{panel.title}: {METRICS[score].title}", header, rows, remarks, len(trailing))


def size_columns(panel: Panel) -> dict[str, dict[Series, str]]:
    """By header. None if the models are of one size, so that their scores compare as they are."""
    costs = {series: cost_of(series) for series in panel.series}
    counts = [count for cost in costs.values() if (count := cost["parameters"])]
    keys = differing_keys([series.training for series in panel.series])
    reshaped = len(set(counts)) > 1 and any(is_under(key, ["model"]) for key in keys)
    if not (reshaped or (counts and max(counts) > _SAME_SIZE * min(counts))):
        return {}
    return {
        title: {series: _abbreviated(cost[key]) for series, cost in costs.items()}
        for title, key in (("params", "parameters"), ("ops", "operations"))
        if any(cost[key] for cost in costs.values())
    }


def fine_tuning_table(panel: Panel, score: str) -> Table | None:
    if not panel.before_and_after:
        return None
    title = f"{panel.title}: {METRICS[score].title} before and after fine-tuning"
    return replace(score_table(panel.before_and_after, score), title=title)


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
    title = f"{panel.title}: {METRICS[score].title} of each seed"
    return Table(title, header, rows, notes.caveats(panel))


def difference_table(panel: Panel, score: str, name: str, label: Labeller = _LABEL) -> Table | None:
    """None if no row has a baseline. Where there are several, each row names its own."""
    pairs, rows, sizes = pairings(panel, name), [], size_columns(panel)
    if not (baselines := {label(baseline) for _, baseline in pairs if baseline}):
        return None
    for series, baseline in pairs:
        if baseline:
            text = label(series) + f" minus {label(baseline)}" * (len(baselines) > 1)
            flag = unsolved_flag(series) or unsolved_flag(baseline)
            own = [Cell(f"{column[series]}/{column[baseline]}") for column in sizes.values()]
            rows.append([Cell(text + flag), *_differences(series, baseline, panel, score), *own])
    whose = min(baselines) if len(baselines) == 1 else "each row's baseline"
    remarks = [
        f"Paired by seed, with a {INTERVAL}.",
        *["Sizes are the row's, then its baseline's."] * bool(sizes),
        *_pairing_notes(pairs, name, label),
        *notes.caveats(panel),
    ]
    title = f"{panel.title}: {METRICS[score].title} minus {whose}'s"
    header = ["encoding", *length_headers(panel), "seeds", *sizes]
    return Table(title, header, rows, remarks, trailing=1 + len(sizes))


def _pairing_notes(
    pairs: list[tuple[Series, Series | None]], name: str, label: Labeller
) -> list[str]:
    remarks = []
    for series, baseline in pairs:
        if baseline is None:
            remarks.append(f"{label(series)} has no single {name} row to pair with.")
        elif unlike := other_settings(series, baseline):
            remarks.append(f"{label(series)} was not trained as its baseline was: {unlike}.")
    return remarks


def cost_table(panel: Panel, label: Labeller = _LABEL) -> Table | None:
    """A row for each way of training, since a test-time method costs none."""
    rows: dict[str, dict[str, str]] = {}
    for series in panel.series:
        cost, before = cost_of(series), (series.stored_parent or {}).get("steps")
        after = f" after {before:,}" if before else ""
        spellings = {
            "parameters": ("parameters", "{:,.0f}".format),
            "steps": ("steps", f"{{:,.0f}}{after}".format),
            "operations": ("operations", _abbreviated),
            "CPU seconds": ("cpu_seconds", "{:,.1f}".format),
            "seconds of training": ("train_seconds", "{:,.1f}".format),
        }
        if any(cost.values()):
            rows[label(replace(series, variant=PLAIN))] = {
                title: spell(cost[key]) if cost[key] else NOTHING
                for title, (key, spell) in spellings.items()
            }
    known = [title for own in rows.values() for title, text in own.items() if text != NOTHING]
    if not known:
        return None
    header = [title for title in spellings if title in known]
    cells = [[Cell(name), *(Cell(own[title]) for title in header)] for name, own in rows.items()]
    remarks = [
        "Means over seeds. The time depends on the machine, and on what else it was doing.",
        *[OPERATIONS] * ("operations" in header),
        *notes.caveats(panel),
    ]
    return Table(f"{panel.title}: cost of a run", ["encoding", *header], cells, remarks)


def cost_of(series: Series) -> dict[str, float | None]:
    """Means over the seeds that have them."""
    runs = {row.run_key: row for row in series.rows}.values()
    keys = ("parameters", "steps", "train_seconds", "cpu_seconds", "operations")
    values = {key: [v for row in runs if (v := getattr(row, key)) is not None] for key in keys}
    return {key: fmean(found) if found else None for key, found in values.items()}


def choice_table(choices: list[Choice], panels: list[Panel]) -> Table:
    rows, remarks, key = [], [], choices[0].key
    several_lengths = len({choice.train_length for choice in choices}) > 1
    for choice in choices:
        losses = [
            *(f"{v}: {'diverged' if x is None else f'{x:.4g}'}" for v, x in choice.losses.items()),
            *(f"{value}: unfinished" for value in choice.unfinished),
        ]
        task = choice.task + f", trained at {choice.train_length}" * several_lengths
        chosen = Cell(choice.chosen, remark="edge" if choice.at_edge else "")
        seeds = Cell(", ".join(map(str, choice.seeds)) or NOTHING)
        rows.append([Cell(f"{task}: {choice.label}"), chosen, Cell("; ".join(losses)), seeds])
        if choice.followers:
            remarks.append(f"For {choice.label}, {', '.join(choice.followers)} changes with {key}.")
    if any(choice.at_edge for choice in choices):
        remarks.append('"edge": the lowest or highest value tried, so a better may lie beyond it.')
    remarks += notes.encoding_notes([series for panel in panels for series in panel.series])
    title = f"{key}, chosen by validation loss at the training length"
    header = ["encoding", key, "validation loss by value", "on seeds"]
    return Table(title, header, rows, list(dict.fromkeys(remarks)))


def break_table(breaks: list[dict[str, Any]]) -> Table:
    """Of searches by one metric, as `posx eval --find-break` makes them."""
    metric, rows, remarks = METRICS[breaks[0]["metric"]], [], []
    for found in breaks:
        variant = "" if found["variant"] == "plain" else f" + {found['variant']}"
        row = [Cell(f"{found['label']}{variant}, {found['run']}"), Cell(f"{found['level']:.3g}")]
        for side in ("holds", "fails"):
            length, score, examples = (found[f"{side}_{k}"] for k in ("at", "score", "examples"))
            shown = "not finite" if score is None else number(score, metric)
            row.append(Cell(f"{'≥' * (not found['fails_at'])}{length}" if length else NOTHING))
            row.append(Cell(shown, remark=f"of {examples}") if length else Cell(NOTHING))
        rows.append(row)
        if not found["fails_at"]:
            remarks.append("≥ is where the search ends; --lengths moves that end.")
        if found.get("note"):
            remarks.append(f"{found['label']}: {found['note']}.")
    remarks.insert(0, 'A run holds while its score keeps to the level. "of" counts examples.')
    header = ["run", "level", "holds at", "score", "fails at", "score"]
    return Table(f"Break lengths: {metric.title}", header, rows, list(dict.fromkeys(remarks)))


def length_headers(panel: Panel) -> list[str]:
    return [f"{length}{'*' * (length == panel.train_length)}" for length in panel.lengths]


def _interval(found: Estimate) -> tuple[float, float] | None:
    return None if found.low is None or found.high is None else (found.low, found.high)


def _shade(score: float, metric: Metric) -> float:
    least, most = metric.bounds
    most = most if math.isfinite(most) else _WORST_LOSS / metric.unit
    share = (score - least) / (most - least)
    return min(1, max(0, share if metric.higher_is_better else 1 - share))


def _score_row(
    series: Series, panel: Panel, score: str, baseline: Series | None = None
) -> list[Cell]:
    cells, metric = [], METRICS[score]
    level = series.level(score)
    for length in panel.lengths:
        found, scores = series.estimate(score, length), series.scores(score, length)
        if found is None:
            cells.append(
                _seed_cell(next((r for r in series.rows if r.length == length), None), metric)
            )
            continue
        fewer = f"n={len(scores)}" if len(scores) < len(series.seeds) else ""
        context = series.use_of_context(length) if metric.learned_at is None else None
        gap = baseline and difference(series, baseline, score, length)
        clear = gap.verdict if gap and gap.verdict != CANT_TELL else ""
        cells.append(
            Cell(
                number(found.mean, metric),
                _interval(found),
                ", ".join(filter(None, [context, fewer])),
                _shade(found.mean, metric),
                level.holds(found.mean),
                clear,
            )
        )
    return [
        Cell(series.label + unsolved_flag(series)),
        *cells,
        *[Cell(series.solved_count)] * (not panel.pretrained),
        Cell(series.reach_text(score)),
    ]


def _seed_cell(row: Row | None, metric: Metric) -> Cell:
    if row is None or row.state != "ok":
        return Cell(row.state if row else NOTHING)
    if (score := getattr(row, metric.key)) is None:
        return Cell(NOTHING)
    return Cell(number(score, metric), shade=_shade(score, metric), learned=metric.holds(score))


def _differences(series: Series, baseline: Series, panel: Panel, score: str) -> list[Cell]:
    """A cell for each length, and one for the number of seeds."""
    gaps = [difference(series, baseline, score, length) for length in panel.lengths]
    paired = {seed for gap in gaps if gap for seed in gap.seeds}
    cells = []
    for gap in gaps:
        if gap is None:
            cells.append(Cell(NOTHING))
            continue
        mean, verdict, advice = gap.estimate.mean, gap.verdict, gap.advice
        if round(mean, 3):
            text = f"{mean:+.3f}"
        elif verdict == CANT_TELL:  # there is nothing to tell
            text, verdict, advice = "0.000", "", ""
        else:
            text = f"{mean:+.{_digits_to_show(mean)}f}"
        fewer = f"n={len(gap.seeds)}" if len(gap.seeds) < len(paired) else ""
        remark = ", ".join(filter(None, [verdict, fewer]))
        interval = _interval(gap.estimate)
        cells.append(Cell(text, interval, remark, advice=advice, is_difference=True))
    return [*cells, Cell(str(len(paired)))]


def chance_rows(panel: Panel, score: str) -> list[list[Cell]]:
    """One for the plain test, and one for each other test whose levels differ from it."""
    rows = []
    usual: dict[int, str] = {}
    for test in panel.tests:
        shown = replace(test, seed=0) if panel.series[0].table_seed else test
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
