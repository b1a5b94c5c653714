"""The report on a terminal of 80 columns or more. Labels are never read as rich's markup.

The columns are laid out here, since rich's own tables would cut numbers short to fit, and take
seconds on a large sweep.
"""

import textwrap
from itertools import zip_longest
from typing import Any

from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text

from posx.reports.document import Document
from posx.reports.tables import Cell, Table, number, rounded_outwards
from posx.tasks.metrics import METRICS, Metric

_BARS = "▁▂▃▄▅▆▇█"
_BARS_PER_LINE = 7
_LABEL_WIDTH = 24
_BOLD, _DIM = Style(bold=True), Style(dim=True)
_GREEN, _CYAN, _YELLOW = (Style(color=name) for name in ("green", "cyan", "yellow"))

Lines = list[tuple[str, Style | None]]


def show(
    document: Document,
    console: Console,
    with_seeds: bool = False,
    full: bool = False,
    with_cost: bool = False,
) -> None:
    with_cost = with_cost or full
    tables = [table for section in document.sections for table in section.tables(with_seeds)]
    for table in filter(None, [document.choice_table, *tables, *document.cost_tables * with_cost]):
        show_table(table, console)
    legend = document.legend
    if any(section.seeds for section in document.sections) and not with_seeds:
        legend.append("Each bar is a seed; `posx report --seeds` prints them as numbers.")
    console.print(Text(" ".join(legend), style="dim"))
    for line in document.troubles:
        console.print(Text(line, style="red"), soft_wrap=True)


def show_table(table: Table, console: Console) -> None:
    for part in _fitted(table, console.width):
        console.print(Text(part.title, style="bold"))
        console.print(Segments(_laid_out(part, console.width)), end="", crop=False)
        console.print(Text(" ".join(part.notes), style="dim"), end="\n\n" if part.notes else "\n")


def show_breaks(breaks: list[dict[str, Any]], console: Console) -> None:
    for found in breaks:
        metric = METRICS[found["metric"]]
        holds, fails = (
            f"{found[f'{side}_at']} ({_scored(found[f'{side}_score'], metric)} on "
            f"{found[f'{side}_examples']} examples)"
            for side in ("holds", "fails")
        )
        if not found["holds_at"]:
            text = f"already fails at {fails}"
        elif not found["fails_at"]:
            text = f"still holds at {holds}, where the search ends; --lengths moves that end"
        else:
            text = (
                f"holds at {holds}, and {'falls below' if metric.higher_is_better else 'passes'} "
            )
            text += f"{found['level']:.3g} at {fails}"
        variant = "" if found["variant"] == "plain" else f" + {found['variant']}"
        console.print(Text(f"{found['run']}, {found['label']}{variant}: {metric.title} {text}"))


def _scored(score: float | None, metric: Metric) -> str:
    return "not finite" if score is None else number(score, metric)


def _fitted(table: Table, width: int) -> list[Table]:
    """The table in as few parts as leave every number whole, and some room for labels."""
    widths = _widths(table)
    # A label may wrap between words, onto about as many lines as a cell has.
    words = [cell_len(word) for row in table.rows for word in row[0].text.split()]
    fixed = min(_LABEL_WIDTH, max([len(table.header[0]), widths[0] // 3, *words]))
    end = len(widths) - table.trailing
    fixed += sum(widths[end:]) + table.trailing
    if fixed + sum(widths[1:end]) + end - 1 <= width:
        return [table]
    return table.split(max(1, (width - fixed) // (1 + max(widths[1:end]))))


def _widths(table: Table) -> list[int]:
    return [
        max(
            [len(title), *(cell_len(text) for row in table.rows for text, _ in _lines(row[column]))]
        )
        for column, title in enumerate(table.header)
    ]


def _laid_out(table: Table, width: int) -> list[Segment]:
    widths = _widths(table)
    spare = width - sum(widths) - len(widths) + 1
    gap = 2 if spare >= len(widths) else 1
    widths[0] = max(min(widths[0], 8), widths[0] + min(0, spare))
    segments: list[Segment] = []

    def add(columns: list[Lines]) -> None:
        for label, *others in zip_longest(*columns, fillvalue=("", None)):
            segments.append(Segment(label[0] + " " * (widths[0] - cell_len(label[0])), label[1]))
            for (text, style), room in zip(others, widths[1:], strict=True):
                segments.append(Segment(text.rjust(room + gap), style))
            segments.append(Segment.line())

    add([[(title, _BOLD)] for title in table.header])
    segments += [Segment("─" * (sum(widths) + gap * (len(widths) - 1))), Segment.line()]
    for label, *cells in table.rows:
        wrapped = textwrap.wrap(label.text, widths[0])
        pieces = [piece for line in wrapped for piece in chop_cells(line, widths[0])]
        add([[(piece, None) for piece in pieces], *map(_lines, cells)])
    return segments


def _lines(cell: Cell) -> Lines:
    lines: Lines = [(cell.text, _GREEN if cell.learned else None)]
    if cell.interval:
        low, high = map(_short, rounded_outwards(cell.interval))
        # A dash is narrower than brackets, but would be lost beside a minus sign.
        is_difference = cell.text[0] in "+-"
        lines.append((f"[{low},{high}]" if is_difference else f"{low}\N{EN DASH}{high}", _DIM))
    if len(cell.seeds) > 1:
        bars = "".join(_BARS[int(shade * (len(_BARS) - 1) + 0.5)] for shade in cell.seeds)
        starts = range(0, len(bars), _BARS_PER_LINE)
        lines += [(bars[start : start + _BARS_PER_LINE], _CYAN) for start in starts]
    lines += [(text, _YELLOW) for text in (cell.remark, cell.advice) if text]
    return lines


def _short(bound: float) -> str:
    return (
        str(int(bound))
        if bound == int(bound)
        else f"{bound:.2f}".removeprefix("0").replace("-0.", "-.")
    )
