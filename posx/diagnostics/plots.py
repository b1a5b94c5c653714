"""Pictures of one encoding, trained or not. The hooks that it overrides decide which."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from posx.config.resolve import Config
from posx.diagnostics.random_inputs import layers_reading_tokens
from posx.encodings.base import Encoding
from posx.encodings.positions import stay_in_trained_range
from posx.encodings.waves import frequencies
from posx.model.attention.reference import logits_of, open_block, rewrites_attention, weights_of
from posx.model.build import seeded
from posx.reports.plots.style import COLOURS
from posx.training.batches import held_out_batch, testing

_MOST_POSITIONS = 512  # drawn one by one; a longer range is sampled
_MOST_HEADS = 16
_RANDOM_INPUTS = 32
_EXAMPLE_LENGTH = 48
_NOT_DRAWN = ("before_sublayer", "value", "adjust_output")

Panel = Callable[[Axes], None]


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
    by_position = encoding.overrides("embed") and not encoding.overrides("embed_tokens")
    return by_position and not _mixes_tokens(encoding)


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
    bias = encoding.score(open_block(q, k, encoding, layer, inputs=inputs, v=k))
    bias = torch.zeros(()) if bias is None else bias
    return bias.expand(1, sizes.heads, 1, length)[0, :, 0].flip(-1)


@torch.no_grad()
def weight_by_distance(encoding: Encoding, layer: int, length: int) -> Tensor:
    """[H, length]: the last query's attention, as a mean over random queries, keys and inputs."""
    sizes, count = encoding.sizes, max(1, min(_RANDOM_INPUTS, 2**16 // length))
    with seeded("picture"):
        q, k = (torch.randn(count, sizes.heads, n, sizes.head_width) for n in (1, length))
        inputs = torch.randn(count, length, sizes.width)
    block = open_block(q, k, encoding, layer, inputs=inputs, v=k)
    return weights_of(block, logits_of(block, encoding), encoding).mean(0)[:, 0].flip(-1)


@torch.no_grad()
def score_by_distance(encoding: Encoding, length: int, layer: int = 0) -> Tensor:
    """[length]: q.k / sqrt(d) after the rotation, where q and k both start as all ones."""
    ones = torch.ones(1, encoding.sizes.heads, length, encoding.sizes.head_width)
    inputs = torch.zeros(1, length, encoding.sizes.width)
    block = open_block(ones[:, :, -1:], ones, encoding, layer, inputs=inputs, v=ones)
    return (block.q @ block.k.mT)[0, 0, 0].flip(-1) * block.q.shape[-1] ** -0.5


@torch.no_grad()
def logits_on_example(encoding: Encoding, layer: int, tokens: Tensor) -> Tensor:
    """tokens [1, T] -> the first head's logits [T, T], where q and k both start as all ones."""
    sizes, length = encoding.sizes, tokens.shape[1]
    ones = torch.ones(1, sizes.heads, length, sizes.head_width)
    inputs = torch.zeros(1, length, sizes.width)
    block = open_block(ones, ones, encoding, layer, inputs=inputs, v=ones, tokens=tokens)
    return logits_of(block, encoding)[0, 0]


def shift_matrix(width: int, base: float, shift: int) -> Tensor:
    """[D, D]: turns each (sine, cosine) pair by the angle that `shift` steps add."""
    turns = (shift * frequencies(width, base, torch.device("cpu"))).tolist()
    blocks = [[[np.cos(a), np.sin(a)], [-np.sin(a), np.cos(a)]] for a in turns]
    return torch.block_diag(*torch.tensor(blocks, dtype=torch.float32))


def encoding_figure(
    encoding: Encoding, config: Config, title: str, length: int, met: int
) -> Figure | None:
    """None if there is nothing to draw. `met` is the longest distance in training."""
    attending = [n for n in range(encoding.sizes.layers) if n not in _replaced_layers(encoding)]
    structured = [n for n in layers_reading_tokens(encoding, config.build_task()) if n in attending]
    panels = [
        *_embedding_panels(encoding, length, met),
        *_example_panels(encoding, config, structured, length),
        *_distance_panels(encoding, [n for n in attending if n not in structured], length, met),
    ]
    if not panels:
        return None
    figure = Figure((max(6, 4.1 * len(panels)), 3.5), layout="constrained")
    figure.suptitle(title, wrap=True)
    for axes, draw in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        draw(axes)
    return figure


def not_drawn(encoding: Encoding) -> list[str]:
    """A line for each part of the encoding that no picture shows."""
    notes = [
        f"No picture shows what its `{hook}` hook does."
        for hook in _NOT_DRAWN
        if any(own.overrides(hook) for own in encoding.in_layers())
    ]
    if replaced := _replaced_layers(encoding):
        where = f"layer{'s' * (len(replaced) > 1)} {', '.join(map(str, replaced))}"
        notes.append(f"It replaces attention in {where}, so there is no attention to draw there.")
    return notes


def _replaced_layers(encoding: Encoding) -> list[int]:
    return [n for n, own in enumerate(encoding.in_layers()) if own.overrides("replace_attention")]


def _embedding_panels(encoding: Encoding, length: int, met: int) -> list[Panel]:
    if adds_vectors(encoding):
        positions = torch.arange(0, length, -(-length // _MOST_POSITIONS))
        given = (
            positions,
            position_vectors(encoding, positions),
            length,
            encoding.sizes.max_position,
        )
        return [partial(draw, *given) for draw in (_draw_table, _draw_waves, _draw_similarity)]
    if _mixes_tokens(encoding):
        labels = "How much of a token reaches later embeddings", "share of its size"
        return [partial(_draw_curve, *labels, influence_by_distance(encoding, length), met)]
    return []


@torch.no_grad()
def _example_panels(
    encoding: Encoding, config: Config, layers: list[int], length: int
) -> list[Panel]:
    """What reads the tokens has no curve by distance, so it is drawn on an example."""
    if not (layers or encoding.overrides("embed_tokens")):
        return []
    task = config.build_task()
    length = max(task.min_length, min(length, _EXAMPLE_LENGTH, config.train.length))
    tokens = held_out_batch(config, task, length, testing(config.eval.seed), 1).tokens
    marks = {
        n: task.token_name(t) for n, t in enumerate(tokens[0].tolist()) if t in task.separators
    }
    logits = {n: logits_on_example(encoding.at_layer(n), n, tokens) for n in layers}
    pictures = [
        (f"{where}: head 0's logits,\nwhere q and k are all ones", "key (blank: hidden)", logits[n])
        for where, n in _distinct(encoding, logits).items()
    ]
    if encoding.overrides("embed_tokens"):
        blank = torch.zeros(1, length, encoding.sizes.width)
        vectors = encoding.embed_tokens(blank, torch.arange(length), tokens)[0]
        pictures.insert(0, ("The vector added to each token", "dimension", vectors))
    return [partial(_draw_example, *picture, config.task.name, marks) for picture in pictures]


def _distance_panels(encoding: Encoding, layers: list[int], length: int, met: int) -> list[Panel]:
    own = {n: encoding.at_layer(n) for n in layers}
    rotating, biased = ([n for n in layers if own[n].overrides(h)] for h in ("query_key", "score"))
    rewritten = [n for n in layers if rewrites_attention(own[n]) or own[n].attention_window]
    content = "" if all(own[n].distance_only for n in biased) else ", for one random input"
    kinds: list[tuple[str, str, list[int], Callable[..., Tensor]]] = [
        ("q.k, where both are all ones", "score", rotating, score_by_distance),
        (f"bias{content}", "added to the score", biased, bias_by_distance),
        ("attention to random keys", "mean weight", rewritten, weight_by_distance),
    ]
    reach = dict.fromkeys(layers, met)
    if not stay_in_trained_range(encoding.options):  # a window counts tokens, and not ids
        reach = {n: min(met + 1, own[n].attention_window or met + 1) - 1 for n in layers}
    panels: list[Panel] = []
    for heading, measure, chosen, find in kinds:
        curves = {n: find(own[n], layer=n, length=length) for n in chosen}
        named = _distinct(encoding, curves, may_share=len(set(reach.values())) == 1)
        panels += [
            partial(_draw_curve, f"{where}: {heading}", measure, curves[n], reach[n])
            for where, n in named.items()
        ]
    return panels


def _distinct(
    encoding: Encoding, by_layer: dict[int, Tensor], may_share: bool = True
) -> dict[str, int]:
    """The layers to draw, by their titles. If all agree, one stands for them."""
    every = may_share and len(by_layer) == encoding.sizes.layers
    if every and all(torch.equal(values, by_layer[0]) for values in by_layer.values()):
        return {"Every layer": 0}
    return {f"Layer {n}": n for n in by_layer}


def shift_figure(matrix: Tensor, vectors: Tensor, shifted: Tensor, shift: int) -> Figure:
    figure = Figure((12, 3.5), layout="constrained")
    figure.suptitle(f"One matrix M takes every p(i) to p(i + {shift})")
    pictures = {"M": matrix, "M p(i)": vectors @ matrix.T, f"p(i + {shift})": shifted}
    for axes, (title, values) in zip(figure.subplots(1, 3), pictures.items(), strict=True):
        image = axes.imshow(values, cmap="RdBu_r", vmin=-1, vmax=1, aspect="auto")
        axes.set(title=title, xlabel="dimension", ylabel="dimension" if title == "M" else "i")
    figure.colorbar(image, ax=figure.axes)
    return figure


def _draw_table(positions: Tensor, vectors: Tensor, length: int, trained: int, axes: Axes) -> None:
    extent = -0.5, vectors.shape[1] - 0.5, length - 0.5, -0.5
    _draw_signed(axes, vectors, max(vectors.abs().max().item(), 1e-6), extent)
    axes.set(title="The vector of each position", xlabel="dimension", ylabel="position")
    if trained < length - 1:
        axes.axhline(trained + 0.5, color="black", linestyle="--", linewidth=1)


def _draw_waves(positions: Tensor, vectors: Tensor, length: int, trained: int, axes: Axes) -> None:
    vectors = vectors / max(vectors.abs().max().item(), 1e-6)
    moving = vectors.std(0).nonzero()[:, 0].tolist() or [0]
    shown = sorted({moving[len(moving) * sixteenth // 16] for sixteenth in (0, 2, 4, 6, 10)})
    for place, dimension in enumerate(shown):
        axes.plot(positions, vectors[:, dimension] - 2.3 * place, lw=1, color=COLOURS[place])
    axes.set_yticks([-2.3 * place for place in range(len(shown))], map(str, shown))
    axes.set(title="Single dimensions", ylabel="dimension")
    _mark_positions(axes, trained, length)


def _draw_similarity(
    positions: Tensor, vectors: Tensor, length: int, trained: int, axes: Axes
) -> None:
    unit = F.normalize(vectors, dim=-1)
    _draw_signed(axes, unit @ unit.T, 1, (-0.5, length - 0.5, length - 0.5, -0.5))
    axes.set(title="Cosine similarity", ylabel="position")
    _mark_positions(axes, trained, length)


def _draw_signed(
    axes: Axes, values: Tensor, peak: float, extent: tuple[float, float, float, float]
) -> None:
    image = axes.imshow(
        values,
        "RdBu_r",
        vmin=-peak,
        vmax=peak,
        extent=extent,
        aspect="auto",
        interpolation="nearest",
    )
    axes.figure.colorbar(image)


def _mark_positions(axes: Axes, trained: int, length: int) -> None:
    axes.set_xlabel("position")
    if trained < length - 1:
        axes.axvline(trained + 0.5, color="black", linestyle="--", linewidth=1)
        axes.set_xlabel("position (training ends at the dashed line)")


def _draw_example(
    title: str, across: str, values: Tensor, task: str, marks: dict[int, str], axes: Axes
) -> None:
    axes.figure.colorbar(axes.imshow(values, aspect="auto", interpolation="nearest"))
    axes.set(title=title, xlabel=across, ylabel=f"token of one example of {task}")
    if marks:
        axes.set_yticks(list(marks), [f"{name} {place}" for place, name in marks.items()])


def _draw_curve(title: str, measure: str, values: Tensor, met: int, axes: Axes) -> None:
    """values [length], or [H, length]"""
    length = values.shape[-1]
    if values.ndim == 1:
        axes.plot(values.numpy(), color=COLOURS[4], linewidth=1)
    else:
        _draw_heads(axes, values)
    axes.axvspan(0, min(met, length - 1), color="0.92", zorder=0)
    if length > 256:
        axes.set_xscale("symlog", linthresh=1, base=2)
        axes.xaxis.set_major_formatter("{x:g}")
    axes.set(title=title, ylabel=measure, xlim=(0, length - 1))
    axes.set_xlabel("distance (shaded: met in training)")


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
