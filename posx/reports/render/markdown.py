"""The report as Markdown."""

import re

from posx.reports import notes
from posx.reports.document import Document
from posx.reports.tables import Cell, Table, interval_text

_ENTITIES = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}
# An underscore inside a word starts no emphasis, so `hard_alibi` stays readable as plain text.
_SPECIAL = re.compile(r"[\\`*\[\]|~$<>&]|(?<![^\W_])_|_(?![^\W_])")


def escape(text: str) -> str:
    one_line = " ".join(text.split())
    return _SPECIAL.sub(lambda match: _ENTITIES.get(match[0], f"\\{match[0]}"), one_line)


def _paragraph(text: str) -> str:
    """Its start would otherwise be read as that of a heading or a list."""
    return re.sub(r"^(\d*)([-#+.)])", r"\1\\\2", escape(text))


def render(document: Document) -> str:
    parts = ["# posx results"]
    if len(document.panels) > 1:
        answers = [f"{p.title}: {notes.overview(p, document.baseline)}" for p in document.panels]
        parts += ["## Summary", notes.INTRODUCTION, _bullets(answers)]
        parts.append("## How to read the tables")
    parts.append(escape(" ".join(document.legend)))
    if document.troubles:
        parts += ["## Not scored", _bullets(document.troubles)]
    if document.choice_table:
        parts.append(render_table(document.choice_table, "##"))
    for section in document.sections:
        for table in section.tables():
            parts.append(render_table(table, "##" if table is section.means else "###"))
    if document.cost_tables:
        parts += ["## Cost", *(render_table(table, "###") for table in document.cost_tables)]
    set_up = [f"{name}: {text}" for name, text in notes.set_up(document.panels).items()]
    return "\n\n".join([*parts, "## Set-up", _bullets(set_up)]) + "\n"


def render_table(table: Table, heading: str) -> str:
    lines = [
        [escape(text) for text in table.header],
        ["---", *("---:" for _ in table.header[1:])],
        *([_cell(cell) for cell in row] for row in table.rows),
    ]
    grid = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    below = _paragraph(" ".join(table.notes))
    return "\n\n".join(filter(None, [f"{heading} {escape(table.title)}", grid, below]))


def _cell(cell: Cell) -> str:
    advice = cell.advice and escape(f"({cell.advice})")
    return " ".join(filter(None, [escape(cell.text), interval_text(cell), cell.remark, advice]))


def _bullets(lines: list[str]) -> str:
    return "\n".join(f"- {_paragraph(line)}" for line in lines)
