"""The figures, and report.html, which holds them and the tables in one file."""

import base64
from contextlib import suppress
from pathlib import Path

import jinja2

from posx.errors import FileError
from posx.reports import figures, tables
from posx.reports.document import Document
from posx.reports.series import SCORES
from posx.store import files
from posx.store.records import CurvePoint

_MOST_IN_OVERVIEW = 4


@figures.styled
def write(document: Document, curves: dict[str, list[CurvePoint]], out: Path) -> None:
    images: dict[tuple[int, str], str] = {}  # by panel, and by score or "curves"
    stems: list[str] = []

    def keep(figure: figures.Figure, name: str) -> str:
        stem = figures.file_stem(name)
        stems.append(f"{stem}-{len(stems)}" if stem in stems else stem)
        return base64.b64encode(figures.save(figure, out / "figures" / stems[-1])).decode()

    for index, panel in enumerate(document.panels):
        name = f"{panel.task}-{panel.train_length}"
        for score in SCORES:
            images[index, score] = keep(figures.score_figure([panel], [score]), f"{name}-{score}")
        if any(curves.get(row.run) for row in panel.rows):
            images[index, "curves"] = keep(figures.curve_figure(panel, curves), f"{name}-curves")
    if 1 < len(document.panels) <= _MOST_IN_OVERVIEW:
        keep(figures.score_figure(document.panels, list(SCORES)), "overview")
    _remove_outdated(out / "figures", stems)

    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    html = template.render(document=document, scores=SCORES, images=images, tables=tables)
    files.write_atomically(out / "report.html", html)


def _remove_outdated(folder: Path, stems: list[str]) -> None:
    """Only those that an earlier report wrote: the user may keep figures of their own here."""
    index = folder / "index.txt"
    with suppress(FileError):
        for stem in set(files.read_bytes(index).decode(errors="replace").split()) - set(stems):
            for kind in ("png", "pdf"):
                (folder / f"{figures.file_stem(stem)}.{kind}").unlink(missing_ok=True)
    files.write_atomically(index, "".join(f"{stem}\n" for stem in stems))
