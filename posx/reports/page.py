"""The figures, and report.html, which holds them and the tables in one file."""

import base64
from pathlib import Path

import jinja2

from posx.reports import figures, outputs, tables
from posx.reports.chart import Chart
from posx.reports.document import Document
from posx.reports.drawing import draw
from posx.reports.sources import Sources
from posx.store import files
from posx.tasks.metrics import METRICS

_KINDS = ("png", "pdf")


class _Gallery:
    """The figures folder. index.txt lists posx's own, since the user may keep theirs here too."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.stems: list[str] = []
        index = outputs.own_path(folder, "index.txt")
        self.earlier = set(files.read_bytes(index).decode().split()) if index.exists() else set()

    def add(self, figure: figures.Figure, stem: str) -> str:
        """Returns the PNG in base 64."""
        path = wanted = self.folder / stem
        while not self._may_replace(path.name):
            path = outputs.renamed(path)
        if path != wanted and path.name not in self.earlier:
            outputs.warn_of_kept(wanted, path)
        self.stems.append(path.name)
        return base64.b64encode(figures.save(figure, path)).decode()

    def remove_outdated(self) -> None:
        for stem in self.earlier - set(self.stems):
            for kind in _KINDS:
                with files.writing(self.folder):
                    (self.folder / f"{stem}.{kind}").unlink(missing_ok=True)
        outputs.write(self.folder, "index.txt", "".join(f"{stem}\n" for stem in self.stems))

    def _may_replace(self, stem: str) -> bool:
        png, pdf = (self.folder / f"{stem}.{kind}" for kind in _KINDS)
        if stem in self.stems:
            return False
        if stem in self.earlier or not (png.exists() or pdf.exists()):
            return True
        # A published folder has no index. Unlike most, posx's PDFs carry no date.
        content = files.read_bytes(pdf) if pdf.is_file() else b""
        return b"(Matplotlib" in content and b"/CreationDate" not in content


def write(document: Document, sources: Sources, out: Path) -> list[Path]:
    gallery = _Gallery(out / "figures")
    drawings = draw(document, sources)
    images = [(drawing, gallery.add(drawing.figure, stem)) for stem, drawing in drawings.items()]
    gallery.remove_outdated()

    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    html = template.render(
        document=document,
        metrics=METRICS,
        images=[(drawing, png) for drawing, png in images if drawing.heading],
        tables=tables,
        Chart=Chart,
    )
    return [outputs.write(out, "report.html", html), gallery.folder]
