"""The figures, and report.html, which holds them and the tables in one file."""

import base64
from pathlib import Path

import jinja2

from posx.reports import figures, outputs, plots, tables
from posx.reports.document import Document
from posx.reports.sources import Sources
from posx.store import files
from posx.store.folders import RunFolder
from posx.tasks.metrics import METRICS

_MOST_IN_OVERVIEW = 4
_KINDS = ("png", "pdf")


class _Gallery:
    """The figures folder. index.txt lists posx's own, since the user may keep theirs here too."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.stems: list[str] = []
        index = outputs.own_path(folder, "index.txt")
        self.earlier = set(files.read_bytes(index).decode().split()) if index.exists() else set()

    def add(self, figure: figures.Figure, name: str, suffix: str = "") -> str:
        """Returns the PNG in base 64. Only `name` may be cut short."""
        stem = figures.file_stem(name) + suffix
        path = wanted = self.folder / (f"{stem}-{len(self.stems)}" if stem in self.stems else stem)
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


@figures.styled
def write(document: Document, sources: Sources, out: Path) -> list[Path]:
    losses = sources.curves(document.rows, RunFolder.read_curve)
    validation = sources.curves(document.rows, RunFolder.read_validation)
    gallery = _Gallery(out / "figures")
    images: dict[tuple[int, str], str] = {}  # by panel, and by the end of the file's name

    def add(index: int, kind: str, figure: figures.Figure) -> None:
        panel = document.panels[index]
        images[index, kind] = gallery.add(figure, panel.task, f"-{panel.train_length}-{kind}")

    for index, panel in enumerate(document.panels):
        for score in METRICS:
            add(index, score, plots.score_figure([panel], [score]))
            if by_step := plots.step_figure(panel, score, validation):
                add(index, f"{score}_by_step", by_step)
        if any(losses.get(row.run_key) for row in panel.rows):
            add(index, "curves", plots.curve_figure(panel, losses))
    if 1 < len(document.panels) <= _MOST_IN_OVERVIEW:
        gallery.add(plots.score_figure(document.panels, list(METRICS)), "overview")
    gallery.remove_outdated()

    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    html = template.render(document=document, metrics=METRICS, images=images, tables=tables)
    return [outputs.write(out, "report.html", html), gallery.folder]
