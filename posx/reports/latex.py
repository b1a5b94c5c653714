"""The report as booktabs tables."""

import unicodedata
from functools import cache

from posx.reports.document import Document
from posx.reports.notes import UNSOLVED
from posx.reports.tables import Cell, Table, interval_text

_LENGTHS_PER_TABLE = 7
_ROWS_PER_TABLE = 24
_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # `\\` would take them as its own
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': "''",
    UNSOLVED: r"\dag{}",
}
_ACCENTS = set("\u0300\u0301\u0302\u0303\u0308\u030a\u0327")  # those that every font has

_OPENING = r"""% Compiles alone, or through \input in a paper that loads booktabs and graphicx.
\makeatletter
\ifx\@onlypreamble\@notprerr
  \def\posxbegin{}\def\posxbreak{}\def\posxend{}
\else
  \def\posxbegin{\documentclass{article}\usepackage{booktabs,graphicx}
    \textwidth=17cm \oddsidemargin=-0.5cm \begin{document}}
  \def\posxbreak{\clearpage}\def\posxend{\end{document}}
\fi
\makeatother
\posxbegin"""


def escape(text: str) -> str:
    return "".join(map(_escape_character, unicodedata.normalize("NFC", " ".join(text.split()))))


def render(document: Document) -> str:
    parts = [_OPENING, *(escape(line) for line in [*document.legend, *document.troubles])]
    if document.choice_table:
        parts += _floats(document.choice_table)
    for section in document.sections:
        parts += [text for table in section.tables() for text in _floats(table)]
        parts.append(r"\posxbreak")
    parts += [text for table in document.cost_tables for text in _floats(table)]
    return "\n\n".join([*parts, r"\posxend"]) + "\n"


@cache
def _escape_character(character: str) -> str:
    if character in _ESCAPES:
        return _ESCAPES[character]
    base, *marks = list(unicodedata.normalize("NFD", character))
    printable = base.isascii() and base.isprintable() and set(marks) <= _ACCENTS
    # pdflatex stops at a character that its fonts lack.
    return character if printable and ord(character) < 0x100 else f"(U+{ord(character):04X})"


def _floats(table: Table) -> list[str]:
    return [
        _float(part, part.rows[start : start + _ROWS_PER_TABLE])
        for part in table.split(_LENGTHS_PER_TABLE)
        for start in range(0, len(part.rows), _ROWS_PER_TABLE)
    ]


def _float(table: Table, rows: list[list[Cell]]) -> str:
    body = []
    for row in rows:
        body.append(row_line([escape(cell.text) for cell in row]))
        lines = ((interval_text(cell), cell.remark, escape(cell.advice)) for cell in row)
        for details in zip(*lines, strict=True):
            if any(details):
                body.append(row_line([text and rf"{{\scriptsize {text}}}" for text in details]))
    caption = escape(" ".join([f"{table.title}.", *table.notes]))
    return table_float(caption, [[escape(text) for text in table.header]], body)


def table_float(caption: str, header: list[list[str]], body: list[str], label: str = "") -> str:
    """Its arguments are LaTeX. It shrinks if it is wider than the line."""
    return "\n".join(
        [
            r"\begin{table}[htbp]\centering\small",
            rf"\caption{{{caption}}}" + (label and rf"\label{{{label}}}") + r"\medskip",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{l{'r' * (len(header[-1]) - 1)}}}",
            r"\toprule",
            *map(row_line, header),
            r"\midrule",
            *body,
            r"\bottomrule",
            r"\end{tabular}}",
            r"\end{table}",
        ]
    )


def row_line(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"
