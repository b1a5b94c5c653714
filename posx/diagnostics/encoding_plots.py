"""Pictures of one encoding, trained or not. Its hooks decide which."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from posx.config.run_config import Config
from posx.diagnostics.subject import layers_reading_tokens, same_draws
from posx.encodings.base import Encoding
from posx.encodings.plan import LayerPlan, layer_plans
from posx.encodings.positions import stay_in_trained_range
from posx.model.attention.reference import logits_of, open_block, weights_of
from posx.reports.plots.style import COLOURS
from posx.training.batches import held_out_batch, testing

_MOST_POSITIONS = 512  # drawn one by one; a longer range is sampled
_MOST_HEADS = 16
_RANDOM_INPUTS = 32
_EXAMPLE_LENGTH = 48
_NOT_DRAWN = ("before_sublayer", "value", "adjust_output")

Panel = Callable[[Axes], None]


def position_vectors(encoding: Encoding, positions: Tensor) -> Tensor:
    """[T] -> [T, D]"""
    return encoding.embed(torch.zeros(1, len(positions), encoding.sizes.width), positions)[0]


@same_draws()
def influence_by_distance(encoding: Encoding, length: int) -> Tensor:
    """[length]: how far a random first token moves each embedding, as a share of its own size."""
    positions = torch.arange(length)
    x = torch.zeros(1, length, encoding.sizes.width)
    x[0, 0].normal_()
    change = encoding.embed(x, positions)[0] - position_vectors(encoding, positions)
    return change.norm(dim=-1) / x.norm()


def adds_vectors(encoding: Encoding) -> bool:
    hooks = layer_plans(encoding)[0].hooks
    return "embed" in hooks and "embed_tokens" not in hooks and not _mixes_tokens(encoding)


def _mixes_tokens(encoding: Encoding) -> bool:
    return bool(influence_by_distance(encoding, 2)[1])


@same_draws()
def bias_by_distance(plan: LayerPlan, length: int) -> Tensor:
    """[H, length], seen from the last query. Any content that the bias reads is random."""
    sizes = plan.encoding.sizes
    q, k = torch.randn(2, 1, sizes.heads, 1, sizes.head_width)
    k = k.expand(-1, -1, length, -1)
    inputs = torch.randn(1, length, sizes.width)
    bias = plan.encoding.score(open_block(q, k, plan, inputs=inputs, v=k))
    bias = torch.zeros(()) if bias is None else bias
    return bias.expand(1, sizes.heads, 1, length)[0, :, 0].flip(-1)


@same_draws()
def weight_by_distance(plan: LayerPlan, length: int) -> Tensor:
    """[H, length]: the last query's attention, as a mean over random queries, keys and inputs."""
    sizes = plan.encoding.sizes
    count = max(1, min(_RANDOM_INPUTS, 2**16 // length))
    q = torch.randn(count, sizes.heads, 1, sizes.head_width)
    k = torch.randn(count, sizes.heads, length, sizes.head_width)
    block = open_block(q, k, plan, inputs=torch.randn(count, length, sizes.width), v=k)
    return weights_of(block, logits_of(block, plan), plan).mean(0)[:, 0].flip(-1)


def score_by_distance(plan: LayerPlan, length: int) -> Tensor:
    """[length]: q.k / sqrt(d) after the rotation, where q and k both start as all ones."""
    sizes = plan.encoding.sizes
    ones = torch.ones(1, sizes.heads, length, sizes.head_width)
    inputs = torch.zeros(1, length, sizes.width)
    block = open_block(ones[:, :, -1:], ones, plan, inputs=inputs, v=ones)
    return (block.q @ block.k.mT)[0, 0, 0].flip(-1) * block.q.shape[-1] ** -0.5


def _logits_on_example(plan: LayerPlan, tokens: Tensor) -> Tensor:
    """tokens [1, T] -> the first head's logits [T, T], where q and k both start as all ones."""
    sizes = plan.encoding.sizes
    ones = torch.ones(1, sizes.heads, tokens.shape[1], sizes.head_width)
    inputs = torch.zeros(*tokens.shape, sizes.width)
    return logits_of(open_block(ones, ones, plan, inputs=inputs, v=ones, tokens=tokens), plan)[0, 0]


def encoding_figure(encoding: Encoding, config: Config, title: str, length: int) -> Figure | None:
    """None if there is nothing to draw."""
    attending = [plan for plan in layer_plans(encoding) if plan.attends]
    reading = layers_reading_tokens(encoding, config.build_task())
    by_tokens = [plan for plan in attending if plan.layer in reading]
    by_distance = [plan for plan in attending if plan.layer not in reading]
    panels = [
        *_embedding_panels(encoding, length),
        *_example_panels(encoding, config, by_tokens, length),
        *_distance_panels(config, by_distance, length),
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
    plans = layer_plans(encoding)
    hooks = [hook for hook in _NOT_DRAWN if any(hook in plan.hooks for plan in plans)]
    notes = [f"No picture shows what its `{hook}` hook does." for hook in hooks]
    if replaced := [str(plan.layer) for plan in plans if not plan.attends]:
        where = f"{'layers' if len(replaced) > 1 else 'layer'} {', '.join(replaced)}"
        notes.append(f"It replaces attention in {where}, so there is no attention to draw there.")
    return notes


def _embedding_panels(encoding: Encoding, length: int) -> list[Panel]:
    if _mixes_tokens(encoding):
        labels = "How much of a token reaches later embeddings", "share of its size"
        influence = influence_by_distance(encoding, length)
        return [partial(_draw_curve, *labels, influence, encoding.sizes.max_distance)]
    if not adds_vectors(encoding):
        return []
    vectors = position_vectors(encoding, torch.arange(0, length, -(-length // _MOST_POSITIONS)))
    unit = F.normalize(vectors, dim=-1)
    draw = partial(_draw_by_position, length, encoding.sizes.max_position)
    return [
        partial(draw, "The vector of each position", "dimension", vectors),
        partial(draw, "Cosine similarity", "position", unit @ unit.T),
    ]


def _example_panels(
    encoding: Encoding, config: Config, plans: list[LayerPlan], length: int
) -> list[Panel]:
    """What reads the tokens has no curve by distance, so it is drawn on an example."""
    embeds_tokens = "embed_tokens" in layer_plans(encoding)[0].hooks
    if not (plans or embeds_tokens):
        return []
    task = config.build_task()
    length = max(task.min_length, min(length, _EXAMPLE_LENGTH, config.train.length))
    tokens = held_out_batch(config, task, length, testing(config.eval.seed), 1).tokens

    def draw(title: str, across: str, values: Tensor, axes: Axes) -> None:
        axes.figure.colorbar(axes.imshow(values.numpy(), aspect="auto", interpolation="nearest"))
        axes.set(title=title, xlabel=across, ylabel=f"token of one example of {config.task.name}")
        example = tokens[0].tolist()
        if places := [n for n, token in enumerate(example) if token in task.separators]:
            axes.set_yticks(places, [f"{task.token_name(example[n])} {n}" for n in places])

    panels: list[Panel] = []
    if embeds_tokens:
        blank = torch.zeros(1, length, encoding.sizes.width)
        vectors = encoding.embed_tokens(blank, torch.arange(length), tokens)[0]
        panels.append(partial(draw, "The vector added to each token", "dimension", vectors))
    logits = [_logits_on_example(plan, tokens) for plan in plans]
    for where, _, values in _distinct(config, plans, logits):
        title = f"{where}: head 0's logits,\nwhere q and k are all ones"
        panels.append(partial(draw, title, "key (blank: hidden)", values))
    return panels


def _distance_panels(config: Config, plans: list[LayerPlan], length: int) -> list[Panel]:
    rotating = [plan for plan in plans if "query_key" in plan.hooks]
    biased = [plan for plan in plans if "score" in plan.hooks]
    rewritten = [plan for plan in plans if plan.rewrites or plan.window]
    content = "" if all(plan.distance_only for plan in biased) else ", for one random input"
    kinds: list[tuple[str, str, list[LayerPlan], Callable[[LayerPlan, int], Tensor]]] = [
        ("q.k, where both are all ones", "score", rotating, score_by_distance),
        (f"bias{content}", "added to the score", biased, bias_by_distance),
        ("attention to random keys", "mean weight", rewritten, weight_by_distance),
    ]
    panels: list[Panel] = []
    for heading, measure, chosen, find in kinds:
        for where, plan, curve in _distinct(config, chosen, [find(p, length) for p in chosen]):
            met = config.sizes.max_distance
            # A window counts tokens, and not position ids.
            if plan.window and not stay_in_trained_range(config.encoding.options):
                met = min(met, plan.window - 1)
            panels.append(partial(_draw_curve, f"{where}: {heading}", measure, curve, met))
    return panels


def _distinct(
    config: Config, plans: list[LayerPlan], values: list[Tensor]
) -> list[tuple[str, LayerPlan, Tensor]]:
    """The layers to draw, with their titles. If all agree, one stands for them."""
    every = len(plans) == config.sizes.layers and len({plan.window for plan in plans}) == 1
    if every and all(torch.equal(own, values[0]) for own in values):
        return [("Every layer", plans[0], values[0])]
    return [(f"Layer {plan.layer}", plan, own) for plan, own in zip(plans, values, strict=True)]


def _draw_by_position(
    length: int, last_trained: int, title: str, across: str, values: Tensor, axes: Axes
) -> None:
    peak = max(values.abs().max().item(), 1e-6)
    columns = length if across == "position" else values.shape[1]
    image = axes.imshow(values.numpy(), "RdBu_r", vmin=-peak, vmax=peak, interpolation="nearest")
    image.set_extent((-0.5, columns - 0.5, length - 0.5, -0.5))
    axes.figure.colorbar(image)
    axes.set(title=title, xlabel=across, ylabel="position", aspect="auto")
    if last_trained < length - 1:
        axes.axhline(last_trained + 0.5, color="black", linestyle="--", linewidth=1)
        axes.set_ylabel("position (dashed: the end of training)")


def _draw_curve(title: str, measure: str, values: Tensor, met: int, axes: Axes) -> None:
    """values [length], or [H, length]. `met` is the longest distance in training."""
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
    axes.set_xlabel("distance (shaded: within the training length)")


def _draw_heads(axes: Axes, by_head: Tensor) -> None:
    for head, values in enumerate(by_head[:_MOST_HEADS]):
        colour = COLOURS[head % len(COLOURS)]
        (line,) = axes.plot(values.numpy(), label=f"head {head}", color=colour)
        seen = values.isfinite()
        if seen.any() and not seen.all():  # the line ends, in a mark that shows even one point
            line.set(marker="X", markevery=[int(seen.nonzero().max())])
            line.set_label(f"head {head}: sees {int(seen.sum())} back")
    axes.legend(fontsize=7, ncols=1 + len(by_head) // 9)


def shift_figure(matrix: Tensor, vectors: Tensor, shifted: Tensor, shift: int) -> Figure:
    figure = Figure((12, 3.5), layout="constrained")
    figure.suptitle(f"One matrix M takes every p(i) to p(i + {shift})")
    pictures = {"M": matrix, "M p(i)": vectors @ matrix.T, f"p(i + {shift})": shifted}
    for axes, (title, values) in zip(figure.subplots(1, 3), pictures.items(), strict=True):
        image = axes.imshow(values.numpy(), cmap="RdBu_r", vmin=-1, vmax=1, aspect="auto")
        axes.set(title=title, xlabel="dimension", ylabel="dimension" if title == "M" else "i")
    figure.colorbar(image, ax=figure.axes)
    return figure


def order_figure(
    outputs: dict[str, tuple[Tensor, Tensor]], words: list[str], order: list[int]
) -> Figure:
    """`outputs` has a row [T, D] for each word, as it stands and when it is shuffled."""
    figure = Figure((9.5, 1.75 * len(outputs) + 0.6), layout="constrained")
    figure.suptitle("Each word's output from one layer of attention (first 16 dimensions)")
    grid = figure.subplots(len(outputs), 3, squeeze=False, sharex=True)
    peak = max(plain.abs().max().item() for plain, _ in outputs.values()) / 2
    for row, (case, (plain, shuffled)) in zip(grid, outputs.items(), strict=True):
        change = shuffled - plain
        pictures = [
            (plain, words, case),
            (shuffled[order], [words[n] for n in order], "shuffled"),
            (change, words, f"change (largest {change.abs().max():.2f})"),
        ]
        for axes, (values, labels, title) in zip(row, pictures, strict=True):
            axes.imshow(values.numpy()[:, :16], cmap="RdBu_r", vmin=-peak, vmax=peak, aspect="auto")
            axes.set_yticks(range(len(labels)), labels)
            axes.set(title=title, xticks=[])
    return figure
