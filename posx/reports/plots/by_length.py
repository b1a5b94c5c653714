"""Score against length: as lines, as small multiples, or as a heat map, by how many there are."""

import math
from collections.abc import Sequence
from textwrap import fill
from typing import Any

import numpy as np

from posx.reports import notes
from posx.reports.plots.style import (
    CHANCE,
    Axes,
    Figure,
    Style,
    add_legend,
    log_lengths,
    series_styles,
)
from posx.reports.series import Panel, Series
from posx.reports.tables import number, unsolved_flag
from posx.tasks.metrics import METRICS, Metric

MOST_LINES = 8
_MOST_MULTIPLES = 36
_MOST_NUMBERED_COLUMNS = 12
_DEPTH_MAPS_ACROSS = 4
_TALLEST = 300  # inches, past which a PNG can't be made


def best_figure(panel: Panel, score: str, intervals: bool = False) -> Figure:
    if len(panel.series) <= MOST_LINES:
        return score_figure([panel], [score], intervals)
    if len(panel.series) <= _MOST_MULTIPLES:
        return small_multiples(panel, score, intervals)
    return heat_maps([panel], [score])


def score_figure(panels: list[Panel], scores: list[str], intervals: bool = False) -> Figure:
    """A plot for each task (across) and score (down), with one legend."""
    figure = Figure((3.6 * len(panels) + 1.6, 2.6 * len(scores) + 0.4), layout="constrained")
    grid = figure.subplots(len(scores), len(panels), squeeze=False, sharey="row")
    styles = series_styles(panels[0].report)
    for row, score in zip(grid, scores, strict=True):
        for axes, panel in zip(row, panels, strict=True):
            for series in panel.series:
                _plot(axes, series, panel, score, styles[series.label], intervals)
            _frame(axes, panel, score)
            axes.set_title(fill(panel.title, 40))
        row[0].set_ylabel(METRICS[score].title)
    explain_marks(figure, panels, intervals)
    add_legend(figure, last=tuple(panel.chance_name(s) for panel in panels for s in scores))
    return figure


def small_multiples(panel: Panel, score: str, intervals: bool) -> Figure:
    """A plot for each series, over all of the others in grey."""
    across = min(len(panel.series), 4 if len(panel.series) <= 16 else 6)
    down = math.ceil(len(panel.series) / across)
    figure = Figure((1.6 * across + 0.5, 1.35 * down + 0.8), layout="constrained")
    grid = figure.subplots(down, across, squeeze=False, sharex=True, sharey=True).flatten()
    styles = series_styles(panel.report)
    others = [s.means(score) for s in panel.series]
    for axes, series in zip(grid, panel.series, strict=False):
        for means in others:
            axes.plot(list(means), list(means.values()), color="0.82", linewidth=0.6, zorder=1)
        style = {**styles[series.label], "marker": "o", "markersize": 3.5, "linestyle": "-"}
        _plot(axes, series, panel, score, style, intervals)
        _frame(axes, panel, score, most_ticks=4)
        weight = "bold" if series.stands_out else "normal"
        axes.set_title(fill(series.paper_label, 24), size=8, weight=weight)
        axes.set_xlabel("")
        axes.tick_params(labelsize=7)
    for axes in grid[len(panel.series) - across : len(panel.series)]:
        axes.tick_params(labelbottom=True)
        axes.set_xlabel("length (tokens)", size=8)
    for axes in grid[len(panel.series) :]:
        axes.remove()
    figure.suptitle(fill(panel.title, 70), size=10)
    figure.supylabel(METRICS[score].title, size=9)
    more = f"Grey: the other rows. Dotted: {panel.chance_name(score)}. Shaded: training lengths."
    explain_marks(figure, [panel], intervals, more)
    return figure


def plot_points(
    axes: Axes,
    points: list[tuple[float, Series, int]],
    score: str,
    style: Style,
    label: str,
    intervals: bool,
) -> None:
    """A line through the mean of each series at its length, at these places along x."""
    found = [(x, s, length, e) for x, s, length in points if (e := s.estimate(score, length))]
    places = [x for x, *_ in found]
    colour = style["color"]
    axes.plot(places, [e.mean for *_, e in found], label=label, markerfacecolor="white", **style)
    if solid := [(x, e.mean) for x, series, _, e in found if not series.unsolved_seeds]:
        axes.plot(*zip(*solid, strict=True), **{**style, "linestyle": "none"})
        if len(solid) == len(found):  # for the legend
            axes.lines[-2].set_markerfacecolor(colour)
    if intervals:
        spans = [(x, e.low, e.high) for x, *_, e in found if e.low is not None]
        if spans:
            at, low, high = zip(*spans, strict=True)
            axes.fill_between(at, low, high, color=colour, alpha=0.13, linewidth=0)
        return
    several = [(x, s.scores(score, length)) for x, s, length, _ in found if len(s.seeds) > 1]
    if dots := [(x, value) for x, scores in several for value in scores.values()]:
        axes.plot(*zip(*dots, strict=True), ".", color=colour, markersize=3.5, alpha=0.5)


def fit_to_bounds(axes: Axes, metric: Metric) -> None:
    least, most = metric.bounds
    if math.isfinite(margin := 0.05 * (most - least)):
        axes.set_ylim(least - margin, most + margin)


def _plot(axes: Axes, series: Series, panel: Panel, score: str, style: Style, bands: bool) -> None:
    points = [(float(length), series, length) for length in panel.lengths]
    plot_points(axes, points, score, style, series.paper_label, bands)


def _frame(axes: Axes, panel: Panel, score: str, most_ticks: int = 8) -> None:
    if chance := panel.chance_line(score):
        axes.plot(list(chance), list(chance.values()), label=panel.chance_name(score), **CHANCE)
    log_lengths(axes, panel.lengths, panel.train_length, most_ticks)
    fit_to_bounds(axes, METRICS[score])


def explain_marks(figure: Figure, panels: list[Panel], intervals: bool, more: str = "") -> None:
    members = [series for panel in panels for series in panel.series]
    parts = []
    if any(len(series.seeds) > 1 for series in members):
        parts += [
            "Lines: the mean.",
            f"Bands: the {notes.INTERVAL}." if intervals else "Dots: each seed.",
        ]
    if any(series.unsolved_seeds for series in members):
        parts.append("Hollow: a seed did not learn the task.")
    add_footnote(figure, panels, [*parts, more])


def add_footnote(figure: Figure, panels: list[Panel], sentences: Sequence[str] = ()) -> None:
    """With the tables' caveats, since a figure goes into a paper without its table."""
    caveats = dict.fromkeys(line for panel in panels for line in notes.caveats(panel))
    text = fill(" ".join(filter(None, [*sentences, *caveats])), int(17 * figure.get_figwidth()))
    if text:
        figure.supxlabel(text, size=7)
        figure.set_figheight(figure.get_figheight() + 0.12 * text.count("\n"))


def heat_maps(panels: list[Panel], scores: list[str]) -> Figure:
    """One for each task (across) and score (down)."""
    widths, heights = zip(*map(_heat_map_size, panels), strict=True)
    size = sum(widths), min(_TALLEST, max(heights) * len(scores))
    figure = Figure(size, layout="constrained")
    grid = figure.subfigures(len(scores), len(panels), squeeze=False, width_ratios=widths)
    for row, score in zip(grid, scores, strict=True):
        for host, panel in zip(row, panels, strict=True):
            _draw_heat_map(host, panel, score)
    unsolved = any(series.unsolved_seeds for panel in panels for series in panel.series)
    add_footnote(
        figure, panels, [f"{notes.UNSOLVED} A seed did not learn the task." if unsolved else ""]
    )
    return figure


def depth_figure(panel: Panel) -> Figure | None:
    """A heat map of the needles found for each series, or None if the task has none."""
    found: dict[Series, dict[int, dict[float, tuple[int, int]]]] = {}
    for series in panel.series:
        for row in series.rows:
            if row.state == "ok" and row.needles:
                found.setdefault(series, {})[row.length] = row.needles
    if not found:
        return None
    across = min(len(found), _DEPTH_MAPS_ACROSS)
    down = math.ceil(len(found) / across)
    most_depths = max(len(row.needles) for row in panel.rows)
    width = across * max(2.2, 0.5 * len(panel.lengths) + 0.7)
    figure = Figure(
        (max(4, width + 1), down * (0.25 * most_depths + 1) + 0.6), layout="constrained"
    )
    grid = figure.subplots(down, across, squeeze=False).flatten()
    for axes, (series, by_length) in zip(grid, found.items(), strict=False):
        image = _draw_depths(axes, by_length, panel.lengths)
        axes.set_title(fill(series.paper_label, 32), size=9)
    for axes in grid[len(found) :]:
        axes.remove()
    figure.colorbar(image, ax=grid[: len(found)], label="share found", aspect=30)
    figure.suptitle(fill(panel.title, 60), size=10)
    add_footnote(figure, [panel], ["Depth 0 is the start of the text."])
    return figure


def _draw_depths(
    axes: Axes, by_length: dict[int, dict[float, tuple[int, int]]], lengths: list[int]
) -> Any:
    depths = sorted({depth for needles in by_length.values() for depth in needles})
    shares = np.full((len(depths), len(lengths)), math.nan)
    for length, needles in by_length.items():
        for depth, (found, hidden) in needles.items():
            if hidden:
                row = depths.index(depth)
                column = lengths.index(length)
                shares[row, column] = found / hidden
                colour = "white" if found / hidden > 0.6 else "black"
                text = f"{found}/{hidden}"
                axes.text(column, row, text, ha="center", va="center", size=7, color=colour)
    axes.set_xticks(range(len(lengths)), list(map(str, lengths)), size=8)
    axes.set_yticks(range(len(depths)), [f"{depth:g}" for depth in depths], size=8)
    axes.set(xlabel="length", ylabel="depth")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return axes.imshow(shares, cmap="Blues", aspect="auto", vmin=0, vmax=1)


def _heat_map_labels(panel: Panel) -> list[str]:
    return [fill(series.paper_label, 50) + unsolved_flag(series) for series in panel.series]


def _heat_map_size(panel: Panel) -> tuple[float, float]:
    lines = [label.splitlines() for label in _heat_map_labels(panel)]
    longest = max(len(line) for label in lines for line in label)
    width = 0.52 * min(len(panel.lengths), _MOST_NUMBERED_COLUMNS) + 0.065 * longest + 1.3
    return max(4, width), 0.2 * len(lines) * max(map(len, lines)) + 1.1


def _draw_heat_map(host: Any, panel: Panel, score: str) -> None:
    metric = METRICS[score]
    lengths = panel.lengths
    labels = _heat_map_labels(panel)
    means = [series.means(score) for series in panel.series]
    values = [[own.get(length, math.nan) for length in lengths] for own in means]
    axes = host.subplots()
    least, most = metric.bounds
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
