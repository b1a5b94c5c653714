"""The report on a terminal of 80 columns or more. Labels are never read as rich's markup.

The columns are laid out here, since rich's own tables would cut numbers short to fit, and take
seconds on a large sweep.
"""

import re
import textwrap
from itertools import zip_longest
from typing import Any

from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text

from posx.reports import notes
from posx.reports.document import Document
from posx.reports.tables import Cell, Table, break_table, interval_ends, score_table, seed_table

_LABEL_WIDTH = 24
_BOLD = Style(bold=True)
_DIM = Style(dim=True)
_GREEN = Style(color="green")
_YELLOW = Style(color="yellow")

Lines = list[tuple[str, Style | None]]


def show(
    document: Document,
    console: Console,
    with_seeds: bool = False,
    full: bool = False,
) -> None:
    """One table for each task, or with `full` all that the files have but the seeds."""
    tables = [document.choice_table]
    legend = notes.marks(document.panels)
    if full:
        tables += [table for section in document.sections for table in section.tables(with_seeds)]
        tables += document.cost_tables
        legend = document.legend
    else:
        for panel in document.panels:
            for score in panel.metrics if panel.asked_metrics else panel.metrics[:1]:
                tables.append(score_table(panel, score, document.baseline))
                tables.append(seed_table(panel, score) if with_seeds else None)
    for table in filter(None, tables):
        show_table(table, console)
    console.print(Text(" ".join(legend), style="dim"))
    for line in document.troubles:
        console.print(Text(line, style="red"), soft_wrap=True)


def show_table(table: Table, console: Console) -> None:
    for place, part in enumerate(_fitted(table, console.width)):
        if place:
            console.print()
        console.print(Text(part.title, style="bold"))
        console.print(Segments(_laid_out(part, console.width)), end="", crop=False)
    console.print(Text(" ".join(table.notes), style="dim"), end="\n\n" if table.notes else "\n")


def show_breaks(breaks: list[dict[str, Any]], console: Console) -> None:
    for metric in dict.fromkeys(found["metric"] for found in breaks):
        show_table(break_table([found for found in breaks if found["metric"] == metric]), console)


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
        low, high = map(_short, interval_ends(cell))
        # A dash is narrower than brackets, but would be lost beside a minus sign.
        lines.append((f"[{low},{high}]" if cell.is_difference else f"{low}\N{EN DASH}{high}", _DIM))
    lines += [(text, _YELLOW) for text in (cell.remark, cell.advice) if text]
    return lines


def _short(bound: str) -> str:
    """`.95` and `1`"""
    return re.sub(r"^(-?)0\.", r"\1.", re.sub(r"\.0+$", "", bound))
