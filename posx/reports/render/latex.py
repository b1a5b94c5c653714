"""The report as booktabs tables, and each table as a file of its own for a paper."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from statistics import fmean, stdev

from pylatexenc.latexencode import unicode_to_latex

from posx.errors import counted
from posx.reports import tables
from posx.reports.document import Document
from posx.reports.notes import UNSOLVED, under_table
from posx.reports.series import Panel, Series
from posx.reports.tables import Cell, Table, interval_text
from posx.reports.text import file_stem
from posx.tasks.metrics import METRICS

_LENGTHS_PER_TABLE = 7
_ROWS_PER_TABLE = 24
# After `\\`, a bracket or star would be its argument. In the default font, a bare | is a dash.
_ESCAPES = {"[": "{[}", "]": "{]}", "*": "{*}", "|": r"\textbar{}"}
# The characters whose macros need no package. Any other would stop pdflatex.
_IN_PLAIN_LATEX = re.compile(
    "(?![«»ÐÞðþĄąĐđĘęĮįŉŊŋŲų])[ -~¡-žΑ-ΡΣ-Ωα-ωϑϕϵ‒-—‘’“”†-•…‰′″€⁰⁴-⁾ⁿ₀-₎ℓ™←-↕⇐⇒⇔"  # noqa: RUF001
    "∀∂∃∆-∉∏∑−∗-√∝∞∧-∫∼≈≠≡≤≥≪≫⊂⊃⊆⊇⊕⊗⊙⊤⊥⋅⌈-⌋⟨⟩]"  # noqa: RUF001
)
_ORIGINS = {
    "trained at": "after training at",
    "pretrained at": "after pretraining at",
    "configured for": "with a model configured for",
}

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
_TABLE_OPENING = "% Written by posx, for \\input. It needs the booktabs and graphicx packages.\n"


def escape(text: str) -> str:
    quoted = re.sub(r'"([^"]*)"', r"“\1”", " ".join(text.split()))
    return "".join(map(_escape_character, unicodedata.normalize("NFC", quoted)))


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
    if _IN_PLAIN_LATEX.match(character):
        return _ESCAPES.get(character) or unicode_to_latex(character)
    return f"(U+{ord(character):04X})"


def _floats(table: Table) -> list[str]:
    return [
        _float(part, part.rows[start : start + _ROWS_PER_TABLE])
        for part in table.split(_LENGTHS_PER_TABLE)
        for start in range(0, len(part.rows), _ROWS_PER_TABLE)
    ]


def _float(table: Table, rows: list[list[Cell]]) -> str:
    caption = escape(" ".join([f"{table.title}.", *table.notes]))
    return _table_float(caption, [[escape(text) for text in table.header]], _body(rows))


def _body(rows: list[list[Cell]]) -> list[str]:
    """Each row, with smaller lines below it for its intervals and remarks."""
    body = []
    for row in rows:
        body.append(_line([_entry(cell) for cell in row]))
        lines = ((interval_text(cell), cell.remark, escape(cell.advice)) for cell in row)
        for details in zip(*lines, strict=True):
            if any(details):
                body.append(_line([text and rf"{{\scriptsize {text}}}" for text in details]))
    return body


def _entry(cell: Cell) -> str:
    if not cell.is_difference:
        return "--" if cell.text == tables.NOTHING else escape(cell.text)
    is_clear = cell.remark.startswith(("better", "worse"))
    return rf"$\mathbf{{{cell.text}}}$" if is_clear else f"${cell.text}$"


def _table_float(caption: str, header: list[list[str]], body: list[str], label: str = "") -> str:
    """Its arguments are LaTeX. It shrinks if it is wider than the line."""
    return "\n".join(
        [
            r"\begin{table}[htbp]\centering\small",
            rf"\caption{{{caption}}}" + (label and rf"\label{{{label}}}") + r"\medskip",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{l{'r' * (len(header[-1]) - 1)}}}",
            r"\toprule",
            *map(_line, header),
            r"\midrule",
            *body,
            r"\bottomrule",
            r"\end{tabular}}",
            r"\end{table}",
        ]
    )


def _line(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"


def table_files(document: Document) -> dict[str, str]:
    """Each table for a paper, by the name of its file."""
    texts: dict[str, str] = {}
    for panel in document.panels:
        for kind, caption, header, body in _paper_tables(panel, document.baseline):
            stem = f"{file_stem(panel.task)}-{panel.train_length}-{kind}"
            while stem in texts:
                stem += "-again"
            texts[stem] = _table_float(caption, header, body, f"tab:{stem}")
    return {f"{stem}.tex": f"{_TABLE_OPENING}{text}\n" for stem, text in texts.items()}


def _paper_tables(
    panel: Panel, baseline: str | None
) -> Iterator[tuple[str, str, list[list[str]], list[str]]]:
    """The end of its file's name, its caption, its header and its body."""
    where = escape(f"on {panel.task}, {_ORIGINS[panel.origin]} length {panel.train_length}")
    for score in panel.metrics:
        name = escape(METRICS[score].title.capitalize())
        yield score, f"{name} {where}. {_reading(panel)}", *_scores(panel, score)
        if tuned := panel.before_and_after():
            caption = f"{name} on {escape(panel.task)}, before and after fine-tuning."
            yield f"{score}-fine-tuning", f"{caption} {_reading(tuned)}", *_scores(tuned, score)
        if gaps := tables.difference_table(panel, score, baseline, for_paper=True):
            minus = gaps.title.removeprefix(f"{panel.title}: {METRICS[score].title}")
            lines = [f"{minus}.", "Bold: the interval excludes 0.", *gaps.notes]
            if any(row[0].text.endswith(UNSOLVED) for row in gaps.rows):
                lines.append(f"{UNSOLVED}A seed of the row or its baseline did not learn the task.")
            header = _header(panel, gaps.header[-gaps.trailing :])
            body = _body([[replace(cell, advice="") for cell in row] for row in gaps.rows])
            yield f"{score}-difference", f"{name} {where}, {escape(' '.join(lines))}", header, body
    if cost := tables.cost_table(panel, for_paper=True):
        caption = f"The cost of a run {where}. {escape(' '.join(cost.notes))}"
        yield "cost", caption, [list(map(_capitalised, cost.header))], _body(cost.rows)


def _capitalised(text: str) -> str:
    return escape(text[0].upper() + text[1:])


def _header(panel: Panel, more: list[str]) -> list[list[str]]:
    count = len(panel.lengths)
    above = ["", rf"\multicolumn{{{count}}}{{c}}{{Test length}}", *("" for _ in more)]
    return [above, ["Encoding", *map(str, panel.lengths), *map(_capitalised, more)]]


def _scores(panel: Panel, score: str) -> tuple[list[list[str]], list[str]]:
    best = {length: panel.leaders(score, length) for length in panel.lengths}
    solved = {} if panel.pretrained else {"solved": {s: s.solved_count for s in panel.series}}
    columns = solved | tables.size_columns(panel)
    body = []
    for series in panel.series:
        cells = [_score(series, score, length, series in best[length]) for length in panel.lengths]
        name = escape(series.paper_label + tables.unsolved_flag(series))
        more = [column[series] for column in columns.values()]
        body.append(_line([name, *cells, *(_entry(Cell(text)) for text in more)]))
    if chance := tables.chance_rows(panel, score):
        body.append(r"\midrule")
    pad = r"\phantom{$_{\pm.00}$}" if any(len(s.runs) > 1 for s in panel.series) else ""
    for label, *levels in chance:
        cells = [_entry(cell) + pad for cell in levels]
        body.append(_line([_capitalised(label.text), *cells, *("" for _ in columns)]))
    return _header(panel, list(columns)), body


def _score(series: Series, score: str, length: int, bold: bool) -> str:
    if not (values := list(series.scores(score, length).values())):
        return "--"
    mean = tables.number(fmean(values), METRICS[score])
    spread = f"{stdev(values):.2f}".removeprefix("0") if len(values) > 1 else ""
    fewer = f"^{{n={len(values)}}}" if len(values) < len(series.seeds) else ""
    marks = (spread and rf"_{{\pm{spread}}}") + fewer
    return (rf"\textbf{{{mean}}}" if bold else mean) + (marks and f"${marks}$")


def _reading(panel: Panel) -> str:
    counts = sorted({len(series.seeds) for series in panel.series})
    lines = []
    if counts == [1] and not panel.pretrained:
        lines = ["Each entry is from one seed."]
    elif counts != [1]:
        seeds = counted(counts[-1], "seed")
        if len(counts) > 1:
            seeds = f"{counts[0]} to {seeds}"
        lines = [
            f"Entries are the mean and standard deviation over {seeds}.",
            r"Bold entries beat all plain ones at their length, by 95\% intervals paired by seed.",
        ]
    if any(series.unsolved_seeds for series in panel.series):
        lines.append(escape(f"{UNSOLVED}A seed did not learn the task at the training length."))
    if "ops" in tables.size_columns(panel):
        lines.append(tables.OPERATIONS)
    return " ".join([*lines, *map(escape, under_table(panel))])
