"""Pictures of one encoding, trained or not. The hooks that it overrides decide which."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from posx.encodings.base import Encoding
from posx.encodings.waves import frequencies
from posx.model.attention.reference import logits_of, open_block, rewrites_attention, weights_of
from posx.model.build import seeded
from posx.reports.plots.style import COLOURS

_MOST_POSITIONS = 512  # drawn one by one; a longer range is sampled
_MOST_HEADS = 16
_RANDOM_INPUTS = 32


@torch.no_grad()
def position_vectors(encoding: Encoding, positions: Tensor) -> Tensor:
    """[T] -> [T, D]"""
    return encoding.embed(torch.zeros(1, len(positions), encoding.sizes.width), positions)[0]


@torch.no_grad()
def influence_by_distance(encoding: Encoding, length: int) -> Tensor:
    """[length]: how far a random first token moves each embedding, as a share of its own size."""
    blank, positions = torch.zeros(1, length, encoding.sizes.width), torch.arange(length)
    x = blank.clone()
    with seeded("picture"):
        x[0, 0].normal_()
    change = encoding.embed(x, positions) - encoding.embed(blank, positions)
    return change[0].norm(dim=-1) / x.norm()


def adds_vectors(encoding: Encoding) -> bool:
    return encoding.overrides("embed") and not _mixes_tokens(encoding)


def _mixes_tokens(encoding: Encoding) -> bool:
    return bool(influence_by_distance(encoding, 2)[1])


@torch.no_grad()
def bias_by_distance(encoding: Encoding, layer: int, length: int) -> Tensor:
    """[H, length], seen from the last query. Any content that the bias reads is random."""
    sizes = encoding.sizes
    with seeded("picture"):
        q = torch.randn(1, sizes.heads, 1, sizes.head_width)
        k = torch.randn(1, sizes.heads, 1, sizes.head_width).expand(-1, -1, length, -1)
        inputs = torch.randn(1, length, sizes.width)
    bias = encoding.score(open_block(q, k, encoding, layer, inputs=inputs))
    bias = torch.zeros(()) if bias is None else bias
    return bias.expand(1, sizes.heads, 1, length)[0, :, 0].flip(-1)


@torch.no_grad()
def weight_by_distance(encoding: Encoding, layer: int, length: int) -> Tensor:
    """[H, length]: the last query's attention, as a mean over random queries, keys and inputs."""
    sizes, count = encoding.sizes, max(1, min(_RANDOM_INPUTS, 2**16 // length))
    with seeded("picture"):
        q, k = (torch.randn(count, sizes.heads, n, sizes.head_width) for n in (1, length))
        inputs = torch.randn(count, length, sizes.width)
    block = open_block(q, k, encoding, layer, inputs=inputs)
    return weights_of(block, logits_of(block, encoding), encoding).mean(0)[:, 0].flip(-1)


@torch.no_grad()
def score_by_distance(encoding: Encoding, length: int, layer: int = 0) -> Tensor:
    """[length]: q.k / sqrt(d) after the rotation, where q and k both start as all ones."""
    ones = torch.ones(1, encoding.sizes.heads, length, encoding.sizes.head_width)
    inputs = torch.zeros(1, length, encoding.sizes.width)
    block = open_block(ones[:, :, -1:], ones, encoding, layer, inputs=inputs)
    return (block.q @ block.k.mT)[0, 0, 0].flip(-1) * block.q.shape[-1] ** -0.5


def shift_matrix(width: int, base: float, shift: int) -> Tensor:
    """[D, D]: turns each (sine, cosine) pair by the angle that `shift` steps add."""
    turns = (shift * frequencies(width, base, torch.device("cpu"))).tolist()
    blocks = [[[np.cos(a), np.sin(a)], [-np.sin(a), np.cos(a)]] for a in turns]
    return torch.block_diag(*torch.tensor(blocks, dtype=torch.float32))


def encoding_figure(encoding: Encoding, title: str, length: int, met: int) -> Figure | None:
    """None if there is nothing to draw. `met` is the longest distance in training."""
    curves = _attention_curves(encoding, length, met)
    vectors, mixes = adds_vectors(encoding), _mixes_tokens(encoding)
    count = 3 * vectors + mixes + len(curves)
    if not count:
        return None
    figure = Figure((max(6, 4.1 * count), 3.5), layout="constrained")
    figure.suptitle(title)
    free = list(figure.subplots(1, count, squeeze=False)[0])
    if vectors:
        _draw_vectors(encoding, length, *(free.pop(0) for _ in range(3)))
    if mixes:
        axes = free.pop(0)
        axes.plot(influence_by_distance(encoding, length), ".-", color=COLOURS[4], linewidth=1)
        axes.set(title="How much of a token reaches later embeddings", ylabel="share of its size")
        _mark_distances(axes, met, length)
    for axes, (heading, measure, values, reach) in zip(free, curves, strict=True):
        if values.ndim == 1:
            axes.plot(values, color=COLOURS[4], linewidth=1)
        else:
            _draw_heads(axes, values)
        axes.set(title=heading, ylabel=measure)
        _mark_distances(axes, reach, length)
    return figure


def _attention_curves(
    encoding: Encoding, length: int, met: int
) -> list[tuple[str, str, Tensor, int]]:
    """A title, the measure, its values by distance, and the longest distance in training."""
    layers = [encoding.at_layer(layer) for layer in range(encoding.sizes.layers)]
    content = (
        ""
        if all(own.distance_only for own in layers if own.overrides("score"))
        else ", for one random input"
    )
    kinds: list[tuple[str, str, Callable[[Encoding], object], Callable[..., Tensor]]] = [
        (
            "q.k, where both are all ones",
            "score",
            lambda own: own.overrides("query_key"),
            score_by_distance,
        ),
        (
            f"bias{content}",
            "added to the score",
            lambda own: own.overrides("score"),
            bias_by_distance,
        ),
        (
            "attention to random keys",
            "mean weight",
            lambda own: rewrites_attention(own) or own.attention_window,
            weight_by_distance,
        ),
    ]
    # A window counts tokens, which are position ids only if those are consecutive.
    curves, consecutive = [], encoding.sizes.max_distance < encoding.sizes.train_length
    for heading, measure, applies, find in kinds:
        found = {
            f"Layer {index}": (
                find(own, layer=index, length=length),
                min(met, (own.attention_window or met + 1) - 1) if consecutive else met,
            )
            for index, own in enumerate(layers)
            if applies(own)
        }
        drawn = list(found.values())
        if len(drawn) == len(layers) and all(
            torch.equal(values, drawn[0][0]) and reach == drawn[0][1] for values, reach in drawn
        ):
            found = {"Every layer": drawn[0]}
        curves += [(f"{where}: {heading}", measure, *own) for where, own in found.items()]
    return curves


def shift_figure(matrix: Tensor, vectors: Tensor, shifted: Tensor, shift: int) -> Figure:
    figure = Figure((12, 3.5), layout="constrained")
    figure.suptitle(f"One matrix M takes every p(i) to p(i + {shift})")
    pictures = {"M": matrix, "M p(i)": vectors @ matrix.T, f"p(i + {shift})": shifted}
    for axes, (title, values) in zip(figure.subplots(1, 3), pictures.items(), strict=True):
        image = axes.imshow(values, cmap="RdBu_r", vmin=-1, vmax=1, aspect="auto")
        axes.set(title=title, xlabel="dimension", ylabel="dimension" if title == "M" else "i")
    figure.colorbar(image, ax=figure.axes)
    return figure


def _draw_vectors(encoding: Encoding, length: int, table: Axes, waves: Axes, cosine: Axes) -> None:
    positions = torch.arange(0, length, -(-length // _MOST_POSITIONS))
    vectors, width = position_vectors(encoding, positions), encoding.sizes.width
    peak, span = max(vectors.abs().max().item(), 1e-6), (length - 0.5, -0.5)
    look = {"cmap": "RdBu_r", "aspect": "auto", "interpolation": "nearest"}
    image = table.imshow(vectors, vmin=-peak, vmax=peak, extent=(-0.5, width - 0.5, *span), **look)  # type: ignore[arg-type]
    table.figure.colorbar(image)
    table.set(title="The vector of each position", xlabel="dimension", ylabel="position")

    moving = vectors.std(0).nonzero()[:, 0].tolist() or [0]
    shown = sorted({moving[len(moving) * sixteenth // 16] for sixteenth in (0, 2, 4, 6, 10)})
    for place, dimension in enumerate(shown):
        waves.plot(
            positions, vectors[:, dimension] / peak - 2.3 * place, lw=1, color=COLOURS[place]
        )
    waves.set_yticks([-2.3 * place for place in range(len(shown))], map(str, shown))
    waves.set(title="Single dimensions", xlabel="position", ylabel="dimension")

    unit = F.normalize(vectors, dim=-1)
    image = cosine.imshow(unit @ unit.T, vmin=-1, vmax=1, extent=(*span[::-1], *span), **look)  # type: ignore[arg-type]
    cosine.figure.colorbar(image)
    cosine.set(title="Cosine similarity", xlabel="position", ylabel="position")
    if (trained := encoding.sizes.max_position + 0.5) < length - 1:
        table.axhline(trained, color="black", linestyle="--", linewidth=1)
        for axes in (waves, cosine):
            axes.axvline(trained, color="black", linestyle="--", linewidth=1)
            axes.set_xlabel("position (training ends at the dashed line)")


def _draw_heads(axes: Axes, by_head: Tensor) -> None:
    for head, values in enumerate(by_head[:_MOST_HEADS]):
        seen = values.isfinite()
        label = f"head {head}" if seen.all() else f"head {head}: sees {int(seen.sum())} back"
        # Where a head is blind (-inf) its line ends, in a mark that shows even a single point.
        last = [int(seen.nonzero().max())] if seen.any() and not seen.all() else []
        colour = COLOURS[head % len(COLOURS)]
        marker = "X" if last else ""
        axes.plot(values, label=label, color=colour, linewidth=1.2, marker=marker, markevery=last)
    axes.legend(fontsize=7, ncols=1 + len(by_head) // 9)


def _mark_distances(axes: Axes, met: int, length: int) -> None:
    axes.axvspan(0, min(met, length - 1), color="0.92", zorder=0)
    axes.set_xlabel("distance (shaded: met in training)")
    if length > 256:
        axes.set_xscale("symlog", linthresh=1, base=2)
        axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlim(0, length - 1)
