"""Which figures a report has."""

from collections.abc import Iterator
from typing import NamedTuple

from posx.errors import warn
from posx.reports.document import Document
from posx.reports.plots import by_length, by_setting, curves
from posx.reports.plots.style import Figure, styled
from posx.reports.series import Panel
from posx.reports.text import file_stem

_MOST_IN_OVERVIEW = 4


class Drawing(NamedTuple):
    figure: Figure
    panel: Panel | None = None
    score: str | None = None
    heading: str | None = None  # in report.html, which leaves out a figure that has none


@styled
def draw(document: Document) -> dict[str, Drawing]:
    """By the stems of their files."""
    found: dict[str, Drawing] = {}
    for kind, drawing in _drawings(document):
        panel = drawing.panel
        stem = f"{file_stem(panel.task)}-{panel.train_length}-{kind}" if panel else kind
        found[f"{stem}-{len(found)}" if stem in found else stem] = drawing
    return found


def _drawings(document: Document) -> Iterator[tuple[str, Drawing]]:
    panels = document.panels
    bands = document.look.intervals
    for panel in panels:
        for score in panel.metrics:
            yield score, Drawing(by_length.best_figure(panel, score, bands), panel, score)
            if len(panel.series) > by_length.MOST_LINES:
                yield f"{score}_heat_map", Drawing(by_length.heat_maps([panel], [score]), panel)
            if figure := curves.step_figure(panel, score):
                yield f"{score}_by_step", Drawing(figure, panel, score, "Scores during training")
        if figure := by_length.depth_figure(panel):
            yield "by_depth", Drawing(figure, panel, None, "Needles found, by depth and length")
        if figure := curves.position_figure(panel):
            yield "loss_by_position", Drawing(figure, panel, None, "Loss by position")
        if figure := curves.curve_figure(panel):
            yield "curves", Drawing(figure, panel, None, "Training curves")
    if document.look.x:
        yield from _against_setting(document, document.look.x)
    if 1 < len(panels) <= _MOST_IN_OVERVIEW and len({tuple(p.metrics) for p in panels}) == 1:
        labels = {series.label for panel in panels for series in panel.series}
        if len(labels) > by_length.MOST_LINES:
            yield "overview", Drawing(by_length.heat_maps(panels, panels[0].metrics))
        else:
            yield "overview", Drawing(by_length.score_figure(panels, panels[0].metrics, bands))


def _against_setting(document: Document, key: str) -> Iterator[tuple[str, Drawing]]:
    name = file_stem(key).replace(".", "_").replace("-", "_")
    drawn = False
    for panels in by_setting.by_task(document.panels, key):
        for score in panels[0].metrics:
            if figure := by_setting.setting_figure(panels, key, score, document.look.intervals):
                drawn = True
                yield f"{score}_by_{name}", Drawing(figure, panels[0], score, f"Against {key}")
    if not drawn:
        warn(f"--x {key}: no runs differ in this setting alone, so there is nothing to draw")
