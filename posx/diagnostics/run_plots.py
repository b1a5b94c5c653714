"""Pictures of a trained run: its attention, and its diagnosis."""

import textwrap

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from torch import Tensor

from posx.diagnostics.diagnosis import Diagnosis
from posx.diagnostics.measure import AtLength
from posx.diagnostics.probes import LABELS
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
        weights = maps[length][layer][head].numpy()
        image = axes.imshow(weights, cmap="Blues", norm=PowerNorm(0.4, 0, 1), extent=extent)
        if length > train_length:
            axes.axhline(train_length, color=COLOURS[5], linestyle="--", linewidth=0.8)
        # A margin, or the axis would hide a head that looks only at the first token.
        axes.set(xlim=(-0.04 * length, length), ylim=(1.03 * length, -0.5))
        axes.tick_params(labelsize=7)
        axes.set_title(f"layer {layer}, head {head}, length {length}", size=8)
    figure.colorbar(image, ax=grid, shrink=0.4, label="weight (dashed line: training length)")
    return figure


def diagnosis_figure(diagnosis: Diagnosis, title: str) -> Figure:
    figure = Figure((12.5, 7.4), layout="constrained")
    figure.suptitle(f"{title}\n{textwrap.fill(diagnosis.verdict, 150)}")
    by_position, by_distance, probes, entropy = figure.subplots(2, 2).flat
    lengths = diagnosis.lengths
    _draw_scores(by_position, "position", lengths, [at.by_position for at in lengths])
    _draw_scores(by_distance, "distance to the answer", lengths, [at.by_distance for at in lengths])
    by_position.legend(fontsize=7, ncols=2)
    _draw_probes(probes, diagnosis)
    if lengths[0].entropy:
        _draw_entropy(entropy, lengths)
    else:
        entropy.remove()
    return figure


def _draw_scores(
    axes: Axes, name: str, lengths: list[AtLength], scores: list[tuple[np.ndarray, np.ndarray]]
) -> None:
    """`scores` has the tokens' places and scores at each length, the training length first."""
    trained = scores[0][0]
    if not len(trained):
        axes.set_title(f"Score by {name}: the task defines no `source`")
        return
    shades = matplotlib.colormaps["viridis"](np.linspace(0, 0.85, len(lengths)))
    for at, (places, values), shade in zip(lengths, scores, shades, strict=True):
        bins = (places - places.min()) * _BINS // (np.ptp(places) + 1)
        members = [bins == number for number in np.unique(bins)]
        x = [places[member].mean() for member in members]
        y = [values[member].mean() for member in members]
        axes.plot(x, y, "o-", color=shade, label=f"length {at.length}", markersize=3)
    axes.axvspan(-0.5, trained.max() + 0.5, color="0.92", zorder=0)
    metric = lengths[0].answers.metric
    axes.set(title=f"Score by {name}", ylabel=metric.title)
    axes.set_xlabel(f"{name} (shaded: up to the largest at the training length)")
    fit_to_bounds(axes, metric)


def _draw_probes(axes: Axes, diagnosis: Diagnosis) -> None:
    shown = {name: p.answers for name, p in diagnosis.probes.items() if p.answers and not p.why_not}
    labels = [textwrap.fill(LABELS[name], 26) for name in shown]
    scores = [found.score for found in shown.values()]
    bars = axes.barh(labels, scores, color=COLOURS[4], height=0.6)
    axes.bar_label(bars, fmt="%.3f", padding=3)
    axes.invert_yaxis()
    axes.set(title="One change at a time", xlabel=diagnosis.lengths[0].answers.metric.title)
    axes.set_xlim(0, 1.19 * max([1, *scores]))


def _draw_entropy(axes: Axes, lengths: list[AtLength]) -> None:
    sizes = [at.length for at in lengths]
    for layer in lengths[0].entropy:
        by_head = np.stack([at.entropy[layer] for at in lengths])
        lines = axes.plot(sizes, by_head, color=COLOURS[(4 + layer) % len(COLOURS)], linewidth=1)
        lines[0].set_label(f"heads of layer {layer}")
    even = [np.log(at.by_position[0] + 1).mean() for at in lengths]
    axes.plot(sizes, even, "k:", label="even over all keys")
    axes.legend(fontsize=7)
    log_lengths(axes, sizes, sizes[0])
    axes.set(title="Attention entropy at scored tokens", ylabel="nats")
