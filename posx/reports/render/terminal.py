"""The report on a terminal of 80 columns or more. Labels are never read as rich's markup.

The columns are laid out here, since rich's own tables would cut numbers short to fit, and take
seconds on a large sweep.
"""

import re
import textwrap
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from rich.cells import cell_len, chop_cells, set_cell_size
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text

from posx.reports import notes
from posx.reports.document import Document
from posx.reports.series import SOLVED_SEEDS
from posx.reports.tables import (
    DISAGREEMENT,
    MARKS,
    NOTHING,
    Cell,
    Table,
    break_table,
    brief_table,
    interval_ends,
    seed_table,
)
from posx.tasks.metrics import METRICS

_LABEL_WIDTH = 24
_LEAST_LABEL = 14
_BOLD = Style(bold=True)
_DIM = Style(dim=True)
_GREEN = Style(color="green")
_YELLOW = Style(color="yellow")

Lines = list[tuple[str, Style | None]]


def show(
    document: Document, console: Console, with_seeds: bool = False, full: bool = False
) -> None:
    """One table for each task, or with `full` all that the files have but the seeds."""
    if document.choice_table:
        _show_table(document.choice_table, console)
    if full:
        tables = [table for section in document.sections for table in section.tables(with_seeds)]
        for table in [*tables, *document.cost_tables]:
            _show_table(table, console)
        legend = document.legend
    else:
        legend = _show_briefly(document, console, with_seeds)
    _show_text(legend, console, "dim")
    for line in document.troubles:
        console.print(Text(line, style="red"), soft_wrap=True)


def _show_briefly(document: Document, console: Console, with_seeds: bool) -> list[str]:
    """Returns what the marks that it showed mean."""
    cells: list[Cell] = []
    margins: dict[str, None] = {}
    for panel in document.panels:
        for score in panel.metrics if panel.asked_metrics else panel.metrics[:1]:
            table = brief_table(panel, score, document.baseline)
            cells += [cell for row in table.rows for cell in row]
            if any(MARKS["disagree"] in cell.marks for row in table.rows for cell in row):
                margins[str(METRICS[score].margin or DISAGREEMENT)] = None
            _show_table(_one_line_each(table, console.width), console, notes.furthest(panel, score))
            if with_seeds:
                _show_table(_one_line_each(seed_table(panel, score), console.width), console)
    meanings = {
        "disagree": f"seeds differ by over {' or '.join(margins)}.",
        "fewer": "some seeds lack this score.",
        "better": f"clearly better than {document.baseline}.",
        "worse": f"clearly worse than {document.baseline}.",
    }
    legend = [notes.star(document.panels)]
    if any(series.unsolved_seeds for panel in document.panels for series in panel.series):
        legend.append(f"{notes.UNSOLVED} a seed did not learn the task.")
    for key, mark in MARKS.items():
        if any(mark in cell.marks for cell in cells):
            legend.append(f"{mark} {meanings[key]}")
    is_compared = any(any(p.pairings(document.baseline).values()) for p in document.panels)
    if is_compared and not any(set(cell.marks) & set("+-") for cell in cells):
        legend.append(f"No row is clearly better or worse than {document.baseline}.")
    if any(cell.interval for cell in cells):
        legend.append("Entries are means over seeds, and --full adds their intervals.")
    return legend


def _one_line_each(table: Table, width: int) -> Table:
    """Marks stand for remarks, and a label that is too long is cut and given whole below."""
    end = len(table.header) - table.trailing
    header = list(table.header)
    rows = [list(row) for row in table.rows]
    for column in range(1, end):
        room = max(len(row[column].marks) for row in rows)
        header[column] += " " * room
        for row in rows:
            cell = row[column]
            # A word such as "diverged" would widen the column, and the lines below give it.
            text = NOTHING if cell.text.isalpha() else cell.text
            row[column] = Cell(text + cell.marks.ljust(room), learned=cell.learned)
    table = replace(table, header=header, rows=rows)
    room = max(_LEAST_LABEL, width - sum(own + 1 for own in _widths(table)[1:]))
    whole: list[str] = []
    for row in rows:
        label = row[0].text
        if label.endswith(SOLVED_SEEDS):  # which is just below its own row
            label = f"  {SOLVED_SEEDS}"
        if cell_len(label) > room:
            key = f"[{len(whole) + 1}]"
            whole.append(f"{key} {label}")
            label = set_cell_size(label, room - len(key) - 1) + f"…{key}"
        row[0] = Cell(label)
    return replace(table, key=whole)


def _show_table(table: Table, console: Console, answer: str = "") -> None:
    for place, part in enumerate(_fitted(table, console.width)):
        if place:
            console.print()
        _show_text([part.title], console, "bold")
        console.print(Segments(_laid_out(part, console.width)), end="", crop=False)
    for line in table.key:
        _show_text([line], console)
    _show_text([answer], console)
    _show_text([note for note in table.notes if note not in answer], console, "dim")
    console.print()


def _show_text(sentences: list[str], console: Console, style: str = "") -> None:
    for line in Text(" ".join(sentences), style=style).wrap(console, console.width):
        line.rstrip()
        if line:
            console.print(line)


def show_breaks(breaks: list[dict[str, Any]], console: Console) -> None:
    for metric in dict.fromkeys(found["metric"] for found in breaks):
        _show_table(break_table([found for found in breaks if found["metric"] == metric]), console)


def _fitted(table: Table, width: int) -> list[Table]:
    """The table in as few parts as leave every number whole, and some room for labels."""
    widths = _widths(table)
    # A label may wrap between words, onto about as many lines as a cell has.
    words = [cell_len(word) for row in table.rows for word in row[0].text.split()]
    fixed = min(_LABEL_WIDTH, max([len(table.header[0]), widths[0] // 3, *words]))
    if widths[0] <= _LEAST_LABEL:
        fixed = widths[0]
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
            segments.append(Segment(set_cell_size(label[0], widths[0]), label[1]))
            for (text, style), room in zip(others, widths[1:], strict=True):
                segments.append(Segment(text.rjust(room + gap), style))
            segments.append(Segment.line())

    add([[(title, _BOLD)] for title in table.header])
    segments += [Segment("─" * (sum(widths) + gap * (len(widths) - 1))), Segment.line()]
    for label, *cells in table.rows:
        fits = cell_len(label.text) <= widths[0]
        wrapped = [label.text] if fits else textwrap.wrap(label.text, widths[0])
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
