"""report.html: the tables and figures in one file that works offline. page.js draws its charts."""

import base64
import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2

from posx.reports import notes, tables
from posx.reports.document import Document
from posx.reports.plots import style
from posx.reports.plots.figures import Drawing, draw
from posx.reports.series import Panel, Series
from posx.tasks.metrics import METRICS

_PIXELS_PER_POINT = 1.6
_CHANCE = {"colour": "#888", "width": 1.5, "dashes": "2 3", "marker": style.marker_path("o", 2)}


def render(document: Document) -> tuple[str, dict[str, bytes]]:
    """The page, and the figures' files by name."""
    figures: dict[str, bytes] = {}
    images = []
    for stem, drawing in draw(document).items():
        figures |= {f"{stem}.{kind}": file for kind, file in style.export(drawing.figure).items()}
        if drawing.heading:
            images.append((drawing, base64.b64encode(figures[f"{stem}.png"]).decode()))
    return page(document, images), figures


def page(document: Document, images: Sequence[tuple[Drawing, str]] = ()) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template("page.html").render(
        document=document,
        images=images,
        metrics=METRICS,
        tables=tables,
        marks=notes.marks,
        set_up=notes.set_up(document.panels),
        introduction=notes.INTRODUCTION,
        overview=notes.overview,
        caption=_caption,
        chart=_chart,
    )


def _caption(panel: Panel, intervals: bool) -> str:
    parts = ["Marks: the mean over seeds.", "Shaded: training lengths."]
    if intervals:
        parts.append(f"Bands: the {notes.INTERVAL}.")
    if any(series.unsolved_seeds for series in panel.series):
        parts.append(f"Hollow, and {notes.UNSOLVED}: a seed did not learn the task.")
    return " ".join([*parts, *notes.caveats(panel)])


def _chart(panel: Panel, score: str, intervals: bool) -> dict[str, Any]:
    metric = METRICS[score]
    styles = style.series_styles(panel.report)

    def merit(series: Series) -> tuple[bool, float]:
        return series.stands_out, metric.gain(fmean(series.means(score).values() or [0]), 0)

    # Better rows lie on top, and their marks are smaller, so that those beneath still show.
    layers = {series: layer for layer, series in enumerate(sorted(panel.series, key=merit))}
    lines = []
    for series in panel.series:
        own = styles[series.label]
        label = series.label + tables.unsolved_flag(series)
        size = _PIXELS_PER_POINT * (6.5 - 2 * layers[series] / len(layers))
        lines.append(
            {
                "key": series.label,
                "label": label,
                "colour": "var(--ink)" if own["color"] == "black" else own["color"],
                "width": _PIXELS_PER_POINT * own["linewidth"],
                "dashes": " ".join(f"{2 * dash:g}" for dash in own["linestyle"][1]),
                "marker": style.marker_path(own["marker"], size),
                "hollow": bool(series.unsolved_seeds),
                "layer": layers[series],
                "points": _points(series, label, score, intervals),
            }
        )
    name = panel.chance_name(score)
    if levels := [
        {"length": length, "mean": level, "text": f"{name} at {length}: {level:.3f}"}
        for length, level in panel.chance_line(score).items()
    ]:
        lines.append({**_CHANCE, "key": name, "label": name, "layer": -1, "points": levels})
    low = panel.lengths[0] / 1.2
    high = panel.lengths[-1] * 1.1
    return {
        "lines": lines,
        "lengths": (low, high),
        "trained": panel.train_length,
        "ticks": style.spaced_ticks(panel.lengths, math.log(high / low) / 8, panel.train_length),
        "bounds": metric.bounds if math.isfinite(metric.bounds[1]) else None,
    }


def _points(series: Series, label: str, score: str, intervals: bool) -> list[dict[str, Any]]:
    points = []
    for length in sorted(series.counted):
        if found := series.estimate(score, length):
            cell = tables.Cell(tables.number(found.mean, METRICS[score]), found.interval)
            text = f"{label} at {length}: {cell.text} {tables.interval_text(cell)}".rstrip()
            drawn = found.interval if intervals else None
            points.append({"length": length, "mean": found.mean, "band": drawn, "text": text})
    return points
