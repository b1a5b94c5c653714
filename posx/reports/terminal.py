"""The report on a terminal of 80 columns or more. Labels go in as Text, never as rich's markup."""

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from posx.records import SOLVED_AT
from posx.reports.document import Document
from posx.reports.tables import Cell, Table, rounded_outwards

_BARS = "▁▂▃▄▅▆▇█"
_BARS_PER_LINE = 7
_LABEL_WIDTH = 24


def show(document: Document, console: Console, with_seeds: bool = False) -> None:
    if document.choice_table:
        console.print(_as_rich(document.choice_table, wrap=True), "")
    for section in document.sections:
        for table in section.tables(with_seeds):
            for part in _fitted(table, console.width):
                console.print(Text(part.title, style="bold"), _as_rich(part), sep="\n")
                console.print(Text(" ".join(part.notes), style="dim"), end="\n\n")
    legend = document.legend
    if any(section.seeds for section in document.sections) and not with_seeds:
        legend.append("Each bar is a seed; `posx report --seeds` prints them as numbers.")
    console.print(Text(" ".join(legend), style="dim"))
    for line in document.troubles:
        console.print(Text(_printable(line), style="red"), soft_wrap=True)


def _fitted(table: Table, width: int) -> list[Table]:
    """The table in as few parts as leave every number whole."""
    for count in range(len(table.header), 0, -1):
        parts = table.split(count)
        if all(sum(_column_widths(part)) + len(part.header) - 1 <= width for part in parts):
            break
    return parts


def _column_widths(table: Table) -> list[int]:
    widths = []
    for column, title in enumerate(table.header):
        lines = [line for row in table.rows for line in _as_text(row[column]).split("\n")]
        widths.append(max([len(title), *(line.cell_len for line in lines)]))
    return [min(widths[0], _LABEL_WIDTH // 2 if widths[0] <= 16 else _LABEL_WIDTH), *widths[1:]]


def _as_rich(table: Table, wrap: bool = False) -> RichTable:
    shown = RichTable(box=box.SIMPLE_HEAD, padding=0, show_edge=False)
    if wrap:
        shown.title, shown.title_justify = Text(table.title, style="bold"), "left"
    shown.add_column(Text(table.header[0]), overflow="fold")
    for title in table.header[1:]:
        shown.add_column(
            Text(title), justify="right", no_wrap=not wrap, min_width=None if wrap else 5
        )
    for row in table.rows:
        shown.add_row(*map(_as_text, row))
    return shown


def _as_text(cell: Cell) -> Text:
    style = "green" if cell.shade is not None and cell.shade >= SOLVED_AT else ""
    lines = [Text(_printable(cell.text), style=style)]
    if cell.interval:
        low, high = map(_short, rounded_outwards(cell.interval))
        lines.append(Text(f"{low},{high}", style="dim"))
    if len(cell.seeds) > 1:
        bars = "".join(_BARS[int(score * (len(_BARS) - 1) + 0.5)] for score in cell.seeds.values())
        starts = range(0, len(bars), _BARS_PER_LINE)
        lines += [Text(bars[start : start + _BARS_PER_LINE], style="cyan") for start in starts]
    if cell.remark:
        lines.append(Text(cell.remark, style="yellow"))
    return Text("\n").join(lines)


def _short(bound: float) -> str:
    return f"{bound:.0f}" if bound == int(bound) else f"{bound:.2f}".replace("0.", ".")


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
