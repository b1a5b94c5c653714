"""The lecture demonstration: attention sees a set, so position has to be put in."""

from dataclasses import dataclass

import torch
from matplotlib.figure import Figure
from torch import Tensor

from posx.model.attention.reference import attend_plainly, open_block
from posx.model.build import seeded
from posx.model.transformer import Transformer

SENTENCE = "the dog bit a man today"
SHUFFLED = "today the man bit a dog"


@dataclass(frozen=True)
class Trial:
    title: str
    outputs: Tensor  # [T, D], a row for each word of SENTENCE
    shuffled_outputs: Tensor  # the same words' rows when the model reads SHUFFLED

    @property
    def change(self) -> float:
        return (self.outputs - self.shuffled_outputs).abs().max().item()


@torch.no_grad()
def shuffle_trial(title: str, model: Transformer, causal: bool) -> Trial:
    """One layer of attention on the sentence, and on the same words in another order."""
    words = SENTENCE.split()
    order = torch.tensor([words.index(word) for word in SHUFFLED.split()])
    layer, encoding = model.layers[0], model.encoding
    with seeded("order"):
        vectors = torch.randn(1, len(words), encoding.sizes.width)
    no_separators = torch.full((1, len(words)), model.embedding.num_embeddings - 1)

    def outputs(x: Tensor) -> Tensor:
        q, k, v, inputs = layer.project(encoding.embed(x, torch.arange(len(words))), encoding)
        q = 6 * q  # untrained attention is so even that all words' outputs would look alike
        first = encoding.at_layer(0)
        block = open_block(q, k, first, inputs=inputs, v=v, tokens=no_separators)
        mixed = attend_plainly(block, v, first, causal)
        return mixed[0].transpose(0, 1).flatten(1)

    return Trial(title, outputs(vectors), outputs(vectors[:, order])[order.argsort()])


def order_figure(trials: list[Trial]) -> Figure:
    figure = Figure((9.5, 1.75 * len(trials) + 0.6), layout="constrained")
    figure.suptitle("Each word's output from one layer of attention (first 16 dimensions)")
    grid = figure.subplots(len(trials), 3, squeeze=False, sharex=True)
    words, shuffled = SENTENCE.split(), SHUFFLED.split()
    order = [words.index(word) for word in shuffled]
    peak = max(trial.outputs.abs().max().item() for trial in trials) / 2
    for row, trial in zip(grid, trials, strict=True):
        pictures = [
            (trial.outputs, words, trial.title),
            (trial.shuffled_outputs[order], shuffled, "shuffled"),
            (trial.shuffled_outputs - trial.outputs, words, f"change (largest {trial.change:.2f})"),
        ]
        for axes, (values, labels, title) in zip(row, pictures, strict=True):
            axes.imshow(values[:, :16], cmap="RdBu_r", vmin=-peak, vmax=peak, aspect="auto")
            axes.set_yticks(range(len(labels)), labels)
            axes.set(title=title, xticks=[])
    return figure
