"""Fills the marked blocks of the README and docs/results.md from the published rows."""

import re

from posx.reports.document import Document
from posx.reports.rows import read_csv
from posx.reports.tables import NOTHING, number, unsolved_flag
from tests.helpers import ROOT

PUBLISHED = ROOT / "results" / "published"
PAGES = [ROOT / "README.md", ROOT / "docs" / "results.md"]
_BLOCK = re.compile(r"(<!-- published: ([\w -]+) -->\n).*?(<!-- end -->)", re.S)


def document(name):
    return Document(read_csv(PUBLISHED / name / "results.csv"))


def _markdown(header, rows):
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def headline(name, score, *lengths):
    """Both tasks side by side: the seeds solved, and the mean score at these lengths."""
    header, rows = ["encoding"], {}
    for panel in document(name).panels:
        header += [f"{panel.task}: solved", *(f"at {length}" for length in lengths)]
        for series in panel.series:
            found = [series.estimate(score, int(length)) for length in lengths]
            row = rows.setdefault(series.label, [series.label])
            row += [
                series.solved_count + unsolved_flag(series),
                *(number(x.mean) if x else NOTHING for x in found),
            ]
    return _markdown(header, rows.values())


def filled(page):
    text = page.read_text("utf-8")
    return _BLOCK.sub(lambda match: match[1] + headline(*match[2].split()) + match[3], text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(filled(page), "utf-8")
