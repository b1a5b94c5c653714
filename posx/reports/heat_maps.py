"""Mean scores as a grid of rows by lengths, which stays readable with any number of rows."""

import math
from textwrap import fill
from typing import Any

import numpy as np

from posx.reports.figures import Figure
from posx.reports.series import Panel
from posx.reports.tables import number, unsolved_flag
from posx.tasks.metrics import METRICS

_MOST_NUMBERED_COLUMNS = 12
_TALLEST = 300  # inches, past which a PNG can't be made


def heat_maps(panels: list[Panel], scores: list[str]) -> Figure:
    """One for each task (across) and score (down)."""
    widths, heights = zip(*map(_size, panels), strict=True)
    size = sum(widths), min(_TALLEST, max(heights) * len(scores))
    figure = Figure(size, layout="constrained")
    grid = figure.subfigures(len(scores), len(panels), squeeze=False, width_ratios=widths)
    for row, score in zip(grid, scores, strict=True):
        for host, panel in zip(row, panels, strict=True):
            _draw(host, panel, score)
    return figure


def _labels(panel: Panel) -> list[str]:
    return [fill(series.paper_label, 50) + unsolved_flag(series) for series in panel.series]


def _size(panel: Panel) -> tuple[float, float]:
    lines = [label.splitlines() for label in _labels(panel)]
    longest = max(len(line) for label in lines for line in label)
    width = 0.52 * min(len(panel.lengths), _MOST_NUMBERED_COLUMNS) + 0.065 * longest + 1.3
    return max(4, width), 0.2 * len(lines) * max(map(len, lines)) + 1.1


def _draw(host: Any, panel: Panel, score: str) -> None:
    metric, lengths, labels = METRICS[score], panel.lengths, _labels(panel)
    means = [series.means(score) for series in panel.series]
    values = [[own.get(length, math.nan) for length in lengths] for own in means]
    axes, (least, most) = host.subplots(), metric.bounds
    image = axes.imshow(
        values,
        cmap="Blues" if metric.higher_is_better else "Blues_r",
        aspect="auto",
        vmin=least if math.isfinite(most) else None,
        vmax=most if math.isfinite(most) else None,
    )
    shades = image.to_rgba(np.array(values))
    columns = range(0, len(lengths), math.ceil(len(lengths) / _MOST_NUMBERED_COLUMNS))
    axes.set_xticks(columns, [str(lengths[column]) for column in columns], size=8)
    axes.set_yticks(range(len(labels)), labels, size=8)
    for row, (series, tick) in enumerate(zip(panel.series, axes.get_yticklabels(), strict=True)):
        tick.set_fontweight("bold" if series.stands_out else "normal")
        for column, value in enumerate(values[row] if columns.step == 1 else []):
            if not math.isnan(value):
                colour = "white" if shades[row, column, :3].sum() < 1.6 else "black"
                text = number(value, metric)
                axes.text(column, row, text, ha="center", va="center", size=7, color=colour)
    axes.axvline(lengths.index(panel.train_length) + 0.5, color="black", linewidth=0.8)
    axes.set(title=fill(panel.title, 45), xlabel="length (training ends at the line)")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    host.colorbar(image, label=f"mean {metric.title}", aspect=30)
    if any(series.unsolved_seeds for series in panel.series):
        host.supxlabel("† A seed did not learn the task.", size=7)
