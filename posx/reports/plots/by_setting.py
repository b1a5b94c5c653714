"""`--x`: score against a setting, with a plot for each test length."""

import math
from dataclasses import replace
from textwrap import fill
from typing import Any

from posx.config.identity import spell
from posx.reports.plots.by_length import explain_marks, fit_to_bounds, plot_points
from posx.reports.plots.style import (
    Axes,
    Figure,
    NullLocator,
    add_legend,
    series_styles,
    spaced_ticks,
)
from posx.reports.selection import contests
from posx.reports.series import Panel, Series
from posx.reports.settings import differing_keys, grouped, is_number, is_under
from posx.reports.text import plain
from posx.tasks.metrics import METRICS

_PLOTS_ACROSS = 4
_MOST_PLOTS = 12
_LOG_RATIO = 8


def by_task(panels: list[Panel], key: str) -> list[list[Panel]]:
    """The panels of each figure. A task's option or the training length spans several."""
    return grouped(panels, lambda panel: _title(panel, key))


def _title(panel: Panel, key: str) -> str:
    task = panel.run.task if is_under(key, ["task"]) else panel.task
    return task if key == "train.length" else f"{task}, {panel.origin} {panel.train_length}"


def setting_figure(panels: list[Panel], key: str, score: str, intervals: bool) -> Figure | None:
    """None if the setting has only one value here."""
    lines = _lines([series for panel in panels for series in panel.series], key)
    if not lines:
        return None
    members = [series for line in lines.values() for series in line]
    values = list(
        {spell(s.run.training.get(key)): s.run.training.get(key) for s in members}.values()
    )
    numeric = all(map(is_number, values))
    values.sort(key=lambda v: (1, v, "") if is_number(v) else (2 * (v is not None), 0, spell(v)))
    lengths = sorted({length for series in members for length in series.counted})
    lengths = lengths[:: math.ceil(len(lengths) / _MOST_PLOTS) or 1]
    down = max(1, math.ceil(len(lengths) / _PLOTS_ACROSS))
    across = max(1, math.ceil(len(lengths) / down))
    figure = Figure((1.9 * across + 2, 1.9 * down + 0.8), layout="constrained")
    grid = figure.subplots(down, across, squeeze=False, sharey=True).flatten()
    styles = series_styles([list(lines)])

    def place(series: Series) -> float:
        return series.run.training[key] if numeric else values.index(series.run.training.get(key))

    for axes, length in zip(grid, lengths, strict=False):
        for face, line in lines.items():
            points = [(place(series), series, length) for series in sorted(line, key=place)]
            plot_points(axes, points, score, styles[face.label], face.paper_label, intervals)
        trained = " (training)" if {panel.train_length for panel in panels} == {length} else ""
        axes.set_title(f"length {length}{trained}", size=9)
        _mark_values(axes, key, values, numeric)
        fit_to_bounds(axes, METRICS[score])
    for axes in grid[len(lengths) :]:
        axes.remove()
    figure.suptitle(fill(_title(panels[0], key), 70), size=10)
    figure.supylabel(METRICS[score].title, size=9)
    explain_marks(figure, panels, intervals)
    add_legend(figure)
    return figure


def _lines(members: list[Series], key: str) -> dict[Series, list[Series]]:
    """The series that differ only in the setting, by a stand-in whose label leaves it out."""
    lines = []
    along = {key}
    for rivals in contests(members, key):
        for line in grouped(rivals, lambda series: series.variant):
            if len({spell(series.run.training.get(key)) for series in line}) > 1:
                lines.append(line)
                along.update(differing_keys([series.run.training for series in line]))
    named = {}
    for line in lines:
        label = line[0].name
        keys = list(label.keys)
        if len({series.name.name for series in line}) > 1:  # the name spells the setting
            alike = [other[0].run for other in lines if other[0].run.encoding == label.run.encoding]
            keys = differing_keys([run.training for run in alike]) + keys
            label = replace(label, name=label.run.encoding)
        label = replace(label, keys=tuple(k for k in dict.fromkeys(keys) if k not in along))
        named[replace(line[0], name=label)] = line
    return named


def _mark_values(axes: Axes, key: str, values: list[Any], numeric: bool) -> None:
    axes.set_xlabel(plain(key), size=8)
    axes.tick_params(labelsize=7)
    if not numeric:
        texts = ["off" if value is None else plain(spell(value))[:20] for value in values]
        axes.set_xticks(range(len(values)), texts)
    elif values[0] > 0 and values[-1] >= _LOG_RATIO * values[0]:
        axes.set_xscale("log")
        shown = spaced_ticks(values, math.log(values[-1] / values[0]) / 4.5)
        axes.set_xticks(shown, [f"{value:g}" for value in shown])
        axes.xaxis.set_minor_locator(NullLocator())
    elif len(values) <= 4:
        axes.set_xticks(values, [f"{value:g}" for value in values])
