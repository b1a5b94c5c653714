"""Figures from run folders: loss and score against step, and loss against position."""

import math
from collections.abc import Callable
from statistics import fmean
from textwrap import fill

from posx.errors import FileError, warn
from posx.reports.plots.by_length import add_footnote, fit_to_bounds
from posx.reports.plots.style import (
    Figure,
    NullLocator,
    Style,
    add_legend,
    log_lengths,
    matplotlib,
    series_styles,
)
from posx.reports.series import Panel, Series
from posx.reports.text import plain
from posx.store.folders import RunFolder
from posx.tasks.metrics import LOSS, METRICS

_PLOTS_ACROSS = 4
_MOST_PLOTS = 32


def curve_figure(panel: Panel) -> Figure | None:
    figure = Figure((5.2, 3.1), layout="constrained")
    axes = figure.subplots()
    styles = series_styles(panel.report)
    for series, runs in _curves(panel, RunFolder.read_curve):
        style = _curve_style(styles[series.label], runs)
        label = series.name.text(for_paper=True)
        for points in runs:
            steps = [p.step for p in points]
            losses = [p.loss for p in points]
            axes.plot(steps, losses, label=label, alpha=0.85, **{**style, "linewidth": 0.9})
    if not axes.lines:
        return None
    axes.set(yscale="log", xlabel="step", ylabel="training loss (a line for each seed)")
    axes.yaxis.set_major_formatter("{x:g}")
    if axes.get_ylim()[1] > 20 * axes.get_ylim()[0]:
        axes.yaxis.set_minor_locator(NullLocator())
    else:
        axes.set_yscale("linear")
    axes.set_title(fill(panel.title, 48))
    add_footnote(figure, [panel])
    add_legend(figure)
    return figure


def position_figure(panel: Panel) -> Figure | None:
    """Within each run's longest test. A mean over the whole of it would hide a late collapse."""
    trainings = _curves(panel, RunFolder.read_position_losses)
    if not trainings:
        return None
    metric = panel.run.first.metric if panel.run.first.metric.learned_at is None else LOSS
    figure = Figure((5.2, 3.1), layout="constrained")
    axes = figure.subplots()
    styles = series_styles(panel.report)
    last = 1.0
    for series, runs in trainings:
        alike = [points for points in runs if len(points) == max(map(len, runs))]
        places = [fmean(place for place, _ in seeds) for seeds in zip(*alike, strict=True)]
        losses = [fmean(x for _, x in seeds) / metric.unit for seeds in zip(*alike, strict=True)]
        style = _curve_style(styles[series.label], runs)
        axes.plot(places, losses, label=series.name.text(for_paper=True), **style)
        last = max(last, places[-1])
    ticks = sorted({panel.train_length, *(4**n for n in range(1 + math.ceil(math.log(last, 4))))})
    log_lengths(axes, ticks, panel.train_length)
    axes.set(xlabel="position (tokens of context)", ylabel=metric.title, xlim=(0.8, 1.15 * last))
    axes.set_title(fill(panel.title, 48))
    add_footnote(figure, [panel])
    add_legend(figure)
    return figure


def step_figure(panel: Panel, score: str) -> Figure | None:
    """A plot for each way of training, in which each length has a colour and each seed a line.

    Seeds are not averaged, since they learn at different steps and may stop at different ones.
    """
    trainings = _curves(panel, RunFolder.read_validation)
    if not trainings:
        return None
    shown = trainings[:_MOST_PLOTS]
    lengths = sorted({p.length for _, runs in shown for points in runs for p in points})
    down = math.ceil(len(shown) / _PLOTS_ACROSS)
    across = math.ceil(len(shown) / down)
    figure = Figure((2.4 * across + 2.2, 2.0 * down + 1.0), layout="constrained")
    for place, (series, runs) in enumerate(shown):
        axes = figure.add_subplot(down, across, place + 1, sharex=next(iter(figure.axes), None))
        for index, length in enumerate(lengths):
            colour = matplotlib.colormaps["viridis"](0.85 * index / max(1, len(lengths) - 1))
            name = f"length {length}"
            if length == panel.train_length:
                name += " (training)"
            for points in runs:
                if own := [(p.step, getattr(p, score)) for p in points if p.length == length]:
                    steps, scores = zip(*sorted(own), strict=True)
                    axes.plot(steps, scores, ".-", color=colour, label=name, lw=1, ms=3, alpha=0.85)
        axes.set_title(fill(series.name.text(for_paper=True), 30), size=9)
        axes.set_xlabel("step")
        fit_to_bounds(axes, METRICS[score])
    figure.axes[0].set_xlim(left=0)
    some = f" (the first {len(shown)} of {len(trainings)})" if len(shown) < len(trainings) else ""
    figure.suptitle(fill(f"{panel.title}: validation, a line for each seed{some}", 70), size=10)
    figure.supylabel(METRICS[score].title, size=9)
    add_footnote(figure, [panel])
    add_legend(figure)
    return figure


def _curve_style(style: Style, runs: list[list]) -> Style:
    """A few marks along the line, which tell it from others in grey print too."""
    return {**style, "markersize": 3.5, "markevery": math.ceil(max(map(len, runs)) / 6)}


def _curves(panel: Panel, read: Callable[[RunFolder], list]) -> list[tuple[Series, list[list]]]:
    """For each way of training, the curves of those seeds that have one."""
    found = []
    for series in panel.trainings:
        curves = []
        for run in series.runs:
            try:
                if run.folder and (points := read(run.folder)):
                    curves.append(points)
            except FileError as error:
                warn(plain(str(error)))
        if curves:
            found.append((series, curves))
    return found
