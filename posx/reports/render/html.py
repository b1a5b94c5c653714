"""The figures, and report.html, which holds them and the tables in one file."""

import base64
import math
from dataclasses import dataclass
from pathlib import Path

import jinja2

from posx.reports import outputs, tables
from posx.reports.analysis.series import Panel
from posx.reports.data.sources import Sources
from posx.reports.document import Document
from posx.reports.plots import style
from posx.reports.plots.figures import draw
from posx.reports.plots.style import series_styles, spaced_ticks
from posx.reports.tables import number, rounded_outwards, unsolved_flag
from posx.store import files
from posx.tasks.metrics import METRICS

_KINDS = ("png", "pdf")
LEFT, RIGHT, TOP, BOTTOM = 60, 700, 12, 300


class _Gallery:
    """The figures folder. index.txt lists posx's own, since the user may keep theirs here too."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.stems: list[str] = []
        index = outputs.own_path(folder, "index.txt")
        self.earlier = set(files.read_bytes(index).decode().split()) if index.exists() else set()

    def add(self, figure: style.Figure, stem: str) -> str:
        """Returns the PNG in base 64."""
        path = wanted = self.folder / stem
        while not self._may_replace(path.name):
            path = outputs.renamed(path)
        if path != wanted and path.name not in self.earlier:
            outputs.warn_of_kept(wanted, path)
        self.stems.append(path.name)
        return base64.b64encode(style.save(figure, path)).decode()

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


@dataclass(frozen=True)
class Line:
    label: str
    colour: str
    width: float
    dashed: bool
    points: list[tuple[float, float, str]]  # x, y, and what it reads


class Chart:
    left, right, top, bottom = LEFT, RIGHT, TOP, BOTTOM

    def __init__(self, panel: Panel, score: str) -> None:
        self.panel, self.score, self.metric = panel, score, METRICS[score]
        self.low, self.high = panel.lengths[0] / 1.2, panel.lengths[-1] * 1.1
        self.chance = {
            n: v for n, v in panel.chance(score, panel.tests[0]).items() if v is not None
        }
        values = [v for series in panel.series for v in series.means(score).values()]
        most = self.metric.bounds[1]
        self.most = (
            most if math.isfinite(most) else math.ceil(max([1, *values, *self.chance.values()]))
        )

    def x(self, length: float) -> float:
        share = math.log(length / self.low) / math.log(self.high / self.low)
        return round(LEFT + share * (RIGHT - LEFT), 1)

    def y(self, value: float) -> float:
        return round(BOTTOM - 8 - value / self.most * (BOTTOM - TOP - 8), 1)

    @property
    def length_ticks(self) -> list[int]:
        gap = math.log(self.high / self.low) / 14
        return spaced_ticks(self.panel.lengths, gap, self.panel.train_length)

    @property
    def score_ticks(self) -> list[float]:
        return [self.most * quarter / 4 for quarter in range(5)]

    @property
    def lines(self) -> list[Line]:
        styles, lines = series_styles(self.panel.series), []
        for series in self.panel.series:
            label, style, points = series.label + unsolved_flag(series), styles[series.label], []
            for length in self.panel.lengths:
                if found := series.estimate(self.score, length):
                    text = f"{label} at {length}: {number(found.mean, self.metric)}"
                    if found.low is not None and found.high is not None:
                        text += " [{:.2f}, {:.2f}]".format(
                            *rounded_outwards((found.low, found.high))
                        )
                    points.append((self.x(length), self.y(found.mean), text))
            dashed = style["linestyle"] != "-"
            lines.append(Line(label, style["color"], 1.5 * style["linewidth"], dashed, points))
        name = self.panel.chance_name(self.score)
        levels = [(self.x(n), self.y(v), f"{name} at {n}: {v:.3f}") for n, v in self.chance.items()]
        return [*lines, Line(name, "#888", 1, True, levels)] if levels else lines
