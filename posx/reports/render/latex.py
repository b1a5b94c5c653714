"""The report as booktabs tables, and each table as a file of its own for a paper."""

import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import fmean, stdev

from posx.config.identity import PLAIN
from posx.reports import outputs, tables
from posx.reports.analysis.comparison import difference, leaders, other_settings, pairings
from posx.reports.analysis.series import Panel, Series
from posx.reports.document import Document
from posx.reports.notes import UNSOLVED, under_table
from posx.reports.tables import Cell, Table, interval_text
from posx.reports.text import counted, file_stem
from posx.tasks.metrics import METRICS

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
_TABLE_OPENING = "% Written by posx, for \\input. It needs the booktabs and graphicx packages.\n"
_DAGGER = r"$^\dagger$"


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


def write_tables(document: Document, folder: Path) -> Path:
    """Returns the folder. Tables of posx's that no longer apply are removed from it."""
    texts: dict[str, str] = {}
    for stem, caption, header, body in _tables(document):
        while stem in texts:
            stem += "-again"
        texts[stem] = table_float(caption, header, body, f"tab:{stem}")
    named = {f"{stem}.tex": f"{_TABLE_OPENING}{text}\n" for stem, text in texts.items()}
    outputs.write_set(folder, named, "*.tex", _TABLE_OPENING)
    return folder


def _tables(document: Document) -> Iterator[tuple[str, str, list[list[str]], list[str]]]:
    for panel in document.panels:
        stem = f"{file_stem(panel.task)}-{panel.train_length}"
        where = escape(f"on {panel.task}, after training at length {panel.train_length}")
        for score in panel.metrics:
            title = f"{escape(METRICS[score].title.capitalize())} {where}"
            yield f"{stem}-{score}", f"{title}. {_reading(panel)}", *_scores(panel, score)
            pairs = pairings(panel, document.baseline) if document.baseline else []
            if paired := [(series, base) for series, base in pairs if base]:
                yield f"{stem}-{score}-difference", *_differences(panel, score, title, paired)
        if cost := tables.cost_table(panel):
            plain = [replace(series, variant=PLAIN) for series in panel.series]
            names = {series.label: series.paper_label for series in plain}
            rows = [[names[row[0].text], *(cell.text for cell in row[1:])] for row in cost.rows]
            header = [[escape(text.capitalize()) for text in cost.header]]
            body = [row_line([escape(text) for text in row]) for row in rows]
            yield f"{stem}-cost", f"The mean cost of a run {where}.", header, body


def _header(panel: Panel, *more: str) -> list[list[str]]:
    count = len(panel.lengths)
    above = ["", rf"\multicolumn{{{count}}}{{c}}{{Test length}}", *[""] * len(more)]
    return [above, ["Encoding", *map(str, panel.lengths), *more]]


def _scores(panel: Panel, score: str) -> tuple[list[list[str]], list[str]]:
    best = {length: leaders(panel, score, length) for length in panel.lengths}
    body = []
    for series in panel.series:
        cells = [_score(series, score, length, series in best[length]) for length in panel.lengths]
        name = escape(series.paper_label) + _DAGGER * bool(series.unsolved_seeds)
        body.append(row_line([name, *cells, series.solved_count]))
    if chance := tables.chance_rows(panel, score):
        body.append(r"\midrule")
    for name_cell, *levels, _, _ in chance:
        name = escape(name_cell.text[0].upper() + name_cell.text[1:])
        spaced = any(len(series.seeds) > 1 for series in panel.series)
        pad = r"\phantom{$_{\pm.00}$}" * spaced
        body.append(row_line([name, *(_dashed(cell.text) + pad for cell in levels), ""]))
    return _header(panel, "Solved"), body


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
    if counts == [1]:
        lines = ["Each entry is from one seed."]
    else:
        seeds = f"{counts[0]} to " * (len(counts) > 1) + counted(counts[-1], "seed")
        lines = [
            f"Entries are the mean and standard deviation over {seeds}.",
            r"Bold entries beat all plain ones at their length, by 95\% intervals paired by seed.",
        ]
    if any(series.unsolved_seeds for series in panel.series):
        lines.append(f"{_DAGGER}A seed did not learn the task at the training length.")
    return " ".join([*lines, *map(escape, under_table(panel))])


def _differences(
    panel: Panel, score: str, title: str, pairs: list[tuple[Series, Series]]
) -> tuple[str, list[list[str]], list[str]]:
    body, remarks = [], []
    for series, baseline in pairs:
        cells = []
        for length in panel.lengths:
            gap = difference(series, baseline, score, length)
            text = f"{gap.estimate.mean:+.3f}" if gap else ""
            is_clear = gap and gap.verdict != "can't tell"
            cells.append(rf"$\mathbf{{{text}}}$" if is_clear else f"${text}$" if gap else "--")
        unsolved = bool(series.unsolved_seeds or baseline.unsolved_seeds)
        body.append(row_line([escape(series.paper_label) + _DAGGER * unsolved, *cells]))
        if unlike := other_settings(series, baseline):
            remarks.append(escape(f"{series.paper_label} was trained otherwise: {unlike}."))
    if any(_DAGGER in line for line in body):
        remarks.insert(0, f"{_DAGGER}A seed of the row or of its baseline did not learn the task.")
    name = escape(replace(pairs[0][1], variant=PLAIN, label_keys=[]).paper_label)
    caption = (
        rf"{title}, minus that of {name}. Bold: the 95\% interval, paired by seed, excludes 0."
    )
    return " ".join([caption, *remarks]), _header(panel), body


def _dashed(text: str) -> str:
    return "--" if text == tables.NOTHING else text
