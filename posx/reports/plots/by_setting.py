"""`--x`: score against a setting, with a plot for each test length."""

import math
from collections import defaultdict
from dataclasses import replace
from textwrap import fill
from typing import Any

from posx.config.identity import spell
from posx.reports.analysis.best import contests, is_number
from posx.reports.analysis.series import Panel, Series
from posx.reports.data.settings import differing_keys, is_under
from posx.reports.plots.by_length import explain_marks, fit_to_bounds, plot_points
from posx.reports.plots.style import (
    Axes,
    Figure,
    NullLocator,
    add_legend,
    series_styles,
    spaced_ticks,
)
from posx.reports.text import plain
from posx.tasks.metrics import METRICS

_PLOTS_ACROSS = 4
_MOST_PLOTS = 12
_LOG_RATIO = 8


def by_task(panels: list[Panel], key: str) -> list[list[Panel]]:
    """The panels of each figure. A task's option or the training length spans several."""
    groups = defaultdict(list)
    for panel in panels:
        spans = panel.rows[0].task if is_under(key, ["task"]) else panel.task
        groups[spans, key == "train.length" or panel.train_length].append(panel)
    return list(groups.values())


def setting_figure(panels: list[Panel], key: str, score: str, intervals: bool) -> Figure | None:
    """None if the setting has only one value here."""
    lines = _lines([series for panel in panels for series in panel.series], key)
    if not lines:
        return None
    members = [series for line in lines.values() for series in line]
    values = list({spell(s.training.get(key)): s.training.get(key) for s in members}.values())
    numeric = all(map(is_number, values))
    values.sort(key=lambda v: (1, v, "") if is_number(v) else (2 * (v is not None), 0, spell(v)))
    lengths = sorted({length for series in members for length in series.counted})
    lengths = lengths[:: math.ceil(len(lengths) / _MOST_PLOTS) or 1]
    down = max(1, math.ceil(len(lengths) / _PLOTS_ACROSS))
    across = max(1, math.ceil(len(lengths) / down))
    figure = Figure((1.9 * across + 2, 1.9 * down + 0.8), layout="constrained")
    grid = figure.subplots(down, across, squeeze=False, sharey=True).flatten()
    styles = series_styles(list(lines))

    def place(series: Series) -> float:
        return series.training[key] if numeric else values.index(series.training.get(key))

    for axes, length in zip(grid, lengths, strict=False):
        for face, line in lines.items():
            points = [(place(series), series, length) for series in sorted(line, key=place)]
            plot_points(axes, points, score, styles[face.label], face.paper_label, intervals)
        trained = {panel.train_length for panel in panels} == {length}
        axes.set_title(f"length {length}{' (training)' * trained}", size=9)
        _mark_values(axes, key, values, numeric)
        fit_to_bounds(axes, METRICS[score])
    for axes in grid[len(lengths) :]:
        axes.remove()
    task = panels[0].rows[0].task if is_under(key, ["task"]) else panels[0].task
    at = "" if key == "train.length" else f", trained at {panels[0].train_length}"
    figure.suptitle(fill(task + at, 70), size=10)
    figure.supylabel(METRICS[score].title, size=9)
    explain_marks(figure, panels, intervals)
    add_legend(figure)
    return figure


def _lines(members: list[Series], key: str) -> dict[Series, list[Series]]:
    """The series that differ only in the setting, by a stand-in whose label leaves it out."""
    lines, along = [], {key}
    for rivals in contests(members, key):
        for variant in dict.fromkeys(series.variant for series in rivals):
            line = [series for series in rivals if series.variant == variant]
            if len({spell(series.training.get(key)) for series in line}) > 1:
                lines.append(line)
                along.update(differing_keys([series.training for series in line]))
    faces = {}
    for line in lines:
        first, alike = (
            line[0],
            [other[0] for other in lines if other[0].encoding == line[0].encoding],
        )
        keys = [*differing_keys([series.training for series in alike]), *first.label_keys]
        if len({series.name for series in line}) > 1:  # the name spells the setting
            first = replace(
                first, rows=[r.model_copy(update={"label": r.encoding}) for r in first.rows]
            )
            first.new_name = None
        else:
            keys = [other for other in keys if not is_under(other, ["encoding"])]
        faces[replace(first, label_keys=[k for k in dict.fromkeys(keys) if k not in along])] = line
    return faces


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
