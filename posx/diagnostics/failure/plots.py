"""Drawing a diagnosis."""

import textwrap

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from torch import Tensor

from posx.diagnostics.failure.diagnosis import Diagnosis, MetInTraining
from posx.diagnostics.failure.probes import LABELS
from posx.reports.plots.by_length import fit_to_bounds
from posx.reports.plots.style import COLOURS, log_lengths

_BINS = 16


def attention_figure(
    maps: dict[int, dict[int, Tensor]], title: str, train_length: int
) -> Figure | None:
    """`maps` is by length and layer. A row for each head; a layer's lengths stand side by side."""
    columns = [(layer, length) for layer in maps[train_length] for length in maps]
    if not columns:
        return None
    heads = len(maps[train_length][columns[0][0]])
    figure = Figure((2.3 * len(columns) + 0.9, 2.1 * heads + 0.9), layout="constrained")
    figure.suptitle(f"{title}\nattention from each query (down) to each key (across)", wrap=True)
    grid = figure.subplots(heads, len(columns), squeeze=False)
    for (head, column), axes in np.ndenumerate(grid):
        layer, length = columns[column]
        extent = (-0.5, length - 0.5, length - 0.5, -0.5)
        weights = maps[length][layer][head]
        image = axes.imshow(weights, cmap="Blues", norm=PowerNorm(0.4, 0, 1), extent=extent)
        if length > train_length:
            axes.axhline(train_length, color=COLOURS[5], linestyle="--", linewidth=0.8)
        # A margin, or the axis would hide a head that looks only at the first token.
        axes.set(xlim=(-0.04 * length, length), ylim=(1.03 * length, -0.5))
        axes.tick_params(labelsize=7)
        axes.set_title(f"layer {layer}, head {head}, length {length}", size=8)
    figure.colorbar(image, ax=grid, shrink=0.4, label="weight (dashed line: training length)")
    return figure


def diagnosis_figure(diagnosis: Diagnosis, met: MetInTraining, title: str) -> Figure:
    figure = Figure((12.5, 7.4), layout="constrained")
    figure.suptitle(f"{title}\n{textwrap.fill(diagnosis.verdict.text, 150)}")
    attends, drift = diagnosis.ladder[0].entropy.isfinite().any(), diagnosis.drift
    lower = "CCEESS" if drift is not None else "CCCEEE" if attends else "CCC..."
    grid = figure.subplot_mosaic(f"PPPDDD;{lower}")
    metric = diagnosis.ladder[0].answers.metric
    shades = matplotlib.colormaps["viridis"](np.linspace(0, 0.85, len(diagnosis.ladder)))
    for rung, shade in zip(diagnosis.ladder, shades, strict=True):
        style = {"color": shade, "label": f"length {rung.length}", "marker": "o", "markersize": 3}
        grid["P"].plot(*_binned(rung.positions, rung.marks), **style)
        grid["D"].plot(*_binned(rung.distances, rung.marks_at_distance), **style)
    spans = {"P": (0, met.position), "D": met.answer_distances}
    for key, name in (("P", "position"), ("D", "distance to the answer")):
        if span := spans[key]:
            grid[key].axvspan(span[0] - 0.5, span[1] + 0.5, color="0.92", zorder=0)
        grid[key].set(title=f"Score by {name}", ylabel=metric.title)
        fit_to_bounds(grid[key], metric)
        grid[key].set_xlabel(f"{name} (shaded: met in training)")
    grid["P"].legend(fontsize=7, ncols=2)
    if not any(len(rung.distances) for rung in diagnosis.ladder):
        grid["D"].set_title("Score by distance: the task defines no `source`")
    _draw_probes(grid["C"], diagnosis)
    if attends:
        _draw_entropy(grid["E"], diagnosis)
    if drift is not None:
        _draw_drift(grid["S"], diagnosis.shifts, drift)
    return figure


def _binned(places: np.ndarray, marks: np.ndarray) -> tuple[list[float], list[float]]:
    if not len(places):
        return [], []
    bins = (places - places.min()) * _BINS // (np.ptp(places) + 1)
    members = [bins == number for number in np.unique(bins)]
    return [places[m].mean() for m in members], [marks[m].mean() for m in members]


def _draw_probes(axes: Axes, diagnosis: Diagnosis) -> None:
    shown = {name: p.answers for name, p in diagnosis.probes.items() if p.answers and not p.why_not}
    labels = [textwrap.fill(LABELS[name], 26) for name in shown]
    scores = [found.score for found in shown.values()]
    bars = axes.barh(labels, scores, color=COLOURS[4], height=0.6)
    axes.bar_label(bars, fmt="%.3f", padding=3)
    axes.invert_yaxis()
    axes.set(title="One change at a time", xlabel=diagnosis.ladder[0].answers.metric.title)
    axes.set_xlim(0, 1.19 * max([1, *scores]))


def _draw_entropy(axes: Axes, diagnosis: Diagnosis) -> None:
    lengths = [rung.length for rung in diagnosis.ladder]
    _draw_heads(axes, lengths, np.stack([rung.entropy for rung in diagnosis.ladder]))
    even = [np.log(rung.positions + 1).mean() for rung in diagnosis.ladder]
    axes.plot(lengths, even, "k:", label="even over all keys")
    axes.legend(fontsize=7)
    log_lengths(axes, lengths, lengths[0])
    axes.set(title="Attention entropy at scored tokens", ylabel="nats")


def _draw_drift(axes: Axes, shifts: list[int], drift: Tensor) -> None:
    _draw_heads(axes, shifts, drift.numpy())
    axes.set(title="Drift of the score at distance 1", ylabel="change in mean score")
    axes.set_xlabel("position id at which a short example starts")
    low, high = axes.get_ylim()
    axes.set_ylim(min(low, -1), max(high, 1))  # or rounding error would look like drift


def _draw_heads(axes: Axes, at: list[int], values: np.ndarray) -> None:
    """values [len(at), layers, H]"""
    for layer in np.flatnonzero(np.isfinite(values).any((0, 2))):
        lines = axes.plot(at, values[:, layer], color=COLOURS[(4 + layer) % len(COLOURS)], lw=1)
        lines[0].set_label(f"heads of layer {layer}")
    axes.legend(fontsize=7)
