"""Figures for a paper: score against length, and training curves."""

import io
import re
import textwrap
from collections import Counter
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from posx.reports.series import ENCODING_ORDER, SCORES, Panel, Series
from posx.store import files
from posx.store.records import CurvePoint

_STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "text.parse_math": False,  # a $ in a label is a dollar sign
}
# Okabe and Ito's palette, then Paul Tol's muted one. Markers repeat the distinction for print.
COLOURS = [
    *("#E69F00", "#56B4E9", "#009E73", "#CC79A7", "#0072B2", "#D55E00", "#777777"),
    *("#332288", "#999933", "#882255", "#44AA99", "#CC6677", "#117733", "#AA4499"),
]
_MARKERS = "osD^vPXph<>*d"
_DASHES: list[Any] = ["-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)), (0, (8, 2)), (0, (1, 3))]
_MOST_IN_LEGEND = 30

# Goes on each function that draws and saves figures.
styled = matplotlib.rc_context(_STYLE)


def score_figure(panels: list[Panel], scores: list[str]) -> Figure:
    """A plot for each task (across) and score (down), with one legend."""
    figure = Figure((3.6 * len(panels) + 1.6, 2.7 * len(scores) + 0.4), layout="constrained")
    grid = figure.subplots(len(scores), len(panels), squeeze=False, sharey=True)
    styles = _styles([series for panel in panels for series in panel.series])
    for row, score in zip(grid, scores, strict=True):
        for axes, panel in zip(row, panels, strict=True):
            _plot_scores(axes, panel, score, styles)
        row[0].set_ylabel(SCORES[score])
    note = "lines: mean over seeds; dots: each seed; hollow marks: a seed did not learn the task"
    figure.supxlabel(note if len(panels) > 1 else note.replace("; hollow", "\nhollow"), size=7)
    _add_legend(figure)
    return figure


def curve_figure(panel: Panel, curves: dict[str, list[CurvePoint]]) -> Figure:
    figure = Figure((5.2, 3.1), layout="constrained")
    axes, styles = figure.subplots(), _styles(panel.series)
    drawn: set[str] = set()
    for series in panel.series:
        style = {key: styles[series.label][key] for key in ("color", "linestyle")}
        for run in sorted({row.run for row in series.rows} & curves.keys() - drawn):
            drawn.add(run)
            steps, losses = [p.step for p in curves[run]], [p.loss for p in curves[run]]
            axes.plot(steps, losses, label=series.label, linewidth=0.9, alpha=0.85, **style)
    axes.set(yscale="log", xlabel="step", ylabel="training loss (a line for each seed)")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_locator(NullLocator())
    axes.set_title(_wrapped(panel.title, 48))
    _add_legend(figure)
    return figure


def save(figure: Figure, stem: Path) -> bytes:
    """Writes the PNG and the PDF, and returns the PNG."""
    contents = {}
    for kind, metadata in (("pdf", {"CreationDate": None}), ("png", {})):
        buffer = io.BytesIO()
        figure.savefig(buffer, format=kind, dpi=160, metadata=metadata)
        contents[kind] = buffer.getvalue()
        files.write_atomically(stem.with_name(f"{stem.name}.{kind}"), contents[kind])
        figure.set_layout_engine("none")  # laid out once is enough, and it is most of the time
    return contents["png"]


def file_stem(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.]+", "-", text).strip("-.")[:80] or "figure"


def log_lengths(axes: Axes, lengths: list[int], train_length: int) -> None:
    """Length on a log axis, with the training range shaded."""
    axes.set_xscale("log", base=2)
    shown = lengths[:: -(-len(lengths) // 8)]
    axes.set_xticks(shown, [str(length) for length in shown])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set(xlim=(lengths[0] / 1.35, lengths[-1] * 1.2), xlabel="length (tokens)")
    axes.axvspan(lengths[0] / 1.35, train_length, color="0.92", zorder=0, label="training lengths")


def _styles(members: list[Series]) -> dict[str, dict[str, Any]]:
    """By label. An encoding has its colour and marker everywhere; its other rows differ in dash."""
    styles: dict[str, dict[str, Any]] = {}
    seen: Counter[str] = Counter()
    for series in members:
        if series.label not in styles:
            known = series.encoding in ENCODING_ORDER
            index = (
                ENCODING_ORDER.index(series.encoding) if known else sum(series.encoding.encode())
            )
            styles[series.label] = {
                "color": COLOURS[index] if known else "black",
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
        if len(series.seeds) > 1:
            dots = [(n * shift, s) for n, scores in by_length.items() for s in scores.values()]
            axes.plot(*zip(*dots, strict=True), ".", color=style["color"], ms=3.5, alpha=0.5)
    if chance := dict(sorted(panel.chance(score).items())):
        axes.plot(list(chance), list(chance.values()), "k:", lw=0.8, label="chance", zorder=1)
    log_lengths(axes, lengths, panel.train_length)
    axes.set(ylim=(-0.04, 1.04), title=_wrapped(panel.title, 40))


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
