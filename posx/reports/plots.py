"""The report's figures: score against length, score against step, and training curves."""

import math
import textwrap
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

from posx.config.requests import PLAIN
from posx.encodings import ENCODINGS
from posx.reports.figures import COLOURS, Axes, Figure, NullLocator, log_lengths, matplotlib
from posx.reports.series import Panel, Series
from posx.reports.sources import Curves
from posx.store.records import CurvePoint, ValidationPoint
from posx.tasks.metrics import METRICS, Metric

# Their number shares no factor with that of the colours, so each pairing comes before any repeats.
_MARKERS = "osD^vPXph<>*d"
_DASHES: list[Any] = ["-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)), (0, (8, 2)), (0, (1, 3))]
_MOST_IN_LEGEND = 30
_PLOTS_ACROSS = 4
_MOST_PLOTS = 32


def score_figure(panels: list[Panel], scores: list[str]) -> Figure:
    """A plot for each task (across) and score (down), with one legend."""
    figure = Figure((3.6 * len(panels) + 1.6, 2.7 * len(scores) + 0.4), layout="constrained")
    grid = figure.subplots(len(scores), len(panels), squeeze=False, sharey="row")
    styles = series_styles([series for panel in panels for series in panel.series])
    for row, score in zip(grid, scores, strict=True):
        for axes, panel in zip(row, panels, strict=True):
            _plot_scores(axes, panel, score, styles)
        row[0].set_ylabel(METRICS[score].title)
    note = "lines: mean over seeds; dots: each seed; hollow marks: a seed did not learn the task"
    figure.supxlabel(note if len(panels) > 1 else note.replace("; hollow", "\nhollow"), size=7)
    _add_legend(figure)
    return figure


def curve_figure(panel: Panel, curves: Curves[CurvePoint]) -> Figure:
    figure = Figure((5.2, 3.1), layout="constrained")
    axes, styles = figure.subplots(), series_styles(panel.series)
    drawn: set[tuple[str, str]] = set()
    for series in panel.series:
        style = {key: styles[series.label][key] for key in ("color", "linestyle")}
        for run in sorted({row.run_key for row in series.rows} & (curves.keys() - drawn)):
            drawn.add(run)
            steps, losses = [p.step for p in curves[run]], [p.loss for p in curves[run]]
            axes.plot(steps, losses, label=series.label, linewidth=0.9, alpha=0.85, **style)
    axes.set(yscale="log", xlabel="step", ylabel="training loss (a line for each seed)")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_locator(NullLocator())
    axes.set_title(_wrapped(panel.title, 48))
    _add_legend(figure)
    return figure


def step_figure(panel: Panel, score: str, curves: Curves[ValidationPoint]) -> Figure | None:
    """A plot for each way of training, in which each length has a colour and each seed a line.

    Seeds are not averaged, since they learn at different steps and may stop at different ones.
    """
    plots: dict[str, dict[tuple[str, str], list[ValidationPoint]]] = defaultdict(dict)
    for series in panel.series:
        for row in series.rows:
            if points := curves.get(row.run_key):
                plots[replace(series, variant=PLAIN).label][row.run_key] = points
    if not plots or score not in ValidationPoint.model_fields:
        return None
    shown = list(plots.items())[:_MOST_PLOTS]
    lengths = sorted({p.length for _, runs in shown for points in runs.values() for p in points})
    down = math.ceil(len(shown) / _PLOTS_ACROSS)
    across = math.ceil(len(shown) / down)
    figure = Figure((2.4 * across + 2.2, 2.0 * down + 1.0), layout="constrained")
    for place, (label, runs) in enumerate(shown):
        axes = figure.add_subplot(down, across, place + 1, sharex=next(iter(figure.axes), None))
        for index, length in enumerate(lengths):
            colour = matplotlib.colormaps["viridis"](0.85 * index / max(1, len(lengths) - 1))
            name = f"length {length}{' (training)' * (length == panel.train_length)}"
            for points in runs.values():
                if own := [(p.step, getattr(p, score)) for p in points if p.length == length]:
                    steps, scores = zip(*sorted(own), strict=True)
                    axes.plot(steps, scores, ".-", color=colour, label=name, lw=1, ms=3, alpha=0.85)
        axes.set_title(_wrapped(label, 30), size=9)
        axes.set_xlabel("step")
        _fit_to_bounds(axes, METRICS[score])
    figure.axes[0].set_xlim(left=0)
    some = f" (the first {len(shown)} of {len(plots)})" if len(shown) < len(plots) else ""
    figure.suptitle(_wrapped(f"{panel.title}: validation, a line for each seed{some}", 70), size=10)
    figure.supylabel(METRICS[score].title, size=9)
    _add_legend(figure)
    return figure


def series_styles(members: list[Series]) -> dict[str, dict[str, Any]]:
    """By label. An encoding has its colour and marker everywhere; its other rows differ in dash."""
    built_in = {name: index for index, name in enumerate(ENCODINGS)}
    styles: dict[str, dict[str, Any]] = {}
    seen: Counter[str] = Counter()
    for series in members:
        if series.label not in styles:
            known = series.encoding in built_in
            index = built_in.get(series.encoding, sum(series.encoding.encode()))
            styles[series.label] = {
                "color": COLOURS[index % len(COLOURS)] if known else "black",
                "marker": _MARKERS[index % len(_MARKERS)],
                "linestyle": _DASHES[seen[series.encoding if known else ""] % len(_DASHES)],
            }
            seen[series.encoding if known else ""] += 1
    return styles


def _plot_scores(axes: Axes, panel: Panel, score: str, styles: dict[str, dict[str, Any]]) -> None:
    lengths = panel.lengths
    for place, series in enumerate(panel.series):
        style = styles[series.label]
        by_length = {length: series.scores(score, length) for length in lengths}
        by_length = {length: scores for length, scores in by_length.items() if scores}
        means = [sum(scores.values()) / len(scores) for scores in by_length.values()]
        # A small sideways shift keeps equal scores from hiding each other.
        shift = 2 ** (0.22 * (place + 0.5) / len(panel.series) - 0.11)
        face = "white" if series.unsolved_seeds else style["color"]
        at = [length * shift for length in by_length]
        axes.plot(at, means, label=series.label, lw=1.3, ms=4, markerfacecolor=face, **style)
        if len(series.seeds) > 1 and by_length:
            dots = [(n * shift, s) for n, scores in by_length.items() for s in scores.values()]
            axes.plot(*zip(*dots, strict=True), ".", color=style["color"], ms=3.5, alpha=0.5)
    # Where the plain test is absent, one line can stand for chance only if there is one test.
    test = panel.tests[0] if len(panel.tests) == 1 else PLAIN
    if chance := {n: level for n, level in panel.chance(score, test).items() if level is not None}:
        axes.plot(list(chance), list(chance.values()), "k:", lw=0.8, label="chance", zorder=1)
    log_lengths(axes, lengths, panel.train_length)
    axes.set_title(_wrapped(panel.title, 40))
    _fit_to_bounds(axes, METRICS[score])


def _fit_to_bounds(axes: Axes, metric: Metric) -> None:
    least, most = metric.bounds
    if math.isfinite(margin := 0.04 * (most - least)):
        axes.set_ylim(least - margin, most + margin)


def _add_legend(figure: Figure) -> None:
    artists = [artist for axes in figure.axes for artist in (*axes.lines, *axes.patches)]
    entries = {str(a.get_label()): a for a in reversed(artists)}
    labels = dict.fromkeys(str(artist.get_label()) for artist in artists)
    shown = [label for label in labels if not label.startswith("_child")]
    shown.sort(key=lambda label: label in ("chance", "training lengths"))
    if not shown or len(shown) > _MOST_IN_LEGEND:
        return
    texts = [_wrapped(label, 30) for label in shown]
    lines = sum(text.count("\n") + 1.3 for text in texts)
    width, height = figure.get_size_inches()
    longest = max(len(line) for text in texts for line in text.splitlines())
    figure.set_size_inches(width + max(0, longest - 16) * 0.06, max(height, 0.135 * lines + 0.5))
    handles = [entries[label] for label in shown]
    figure.legend(handles, texts, loc="outside right center", fontsize=8, handlelength=2.6)


def _wrapped(text: str, width: int) -> str:
    return textwrap.fill(text, width)
