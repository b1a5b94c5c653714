"""Trying an encoding on random tokens and parameters."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from posx.encodings.base import Encoding
from posx.model.attention.dispatch import attend_block
from posx.model.attention.reference import open_block
from posx.model.build import seeded
from posx.tasks.base import Task

_TRIAL_LENGTH = 32


@torch.no_grad()
def randomize(module: nn.Module) -> None:
    """A table of zeros would pass any check."""
    for parameter in module.parameters():
        parameter.add_(0.3 * torch.randn_like(parameter))


def random_tokens(task: Task, count: int, length: int) -> Tensor:
    """[count, length], with a separator about every eighth token, even in a large vocabulary."""
    tokens = torch.randint(task.vocab_size, (count, length))
    if task.separators:
        drawn = torch.tensor(task.separators)[torch.randint(len(task.separators), tokens.shape)]
        tokens = torch.where(torch.rand(tokens.shape) < 1 / 8, drawn, tokens)
    return tokens


def reads_tokens(encoding: Encoding, task: Task) -> bool:
    """Whether it may take positions from the input's structure, and not from position ids."""
    return encoding.overrides("embed_tokens") or bool(layers_reading_tokens(encoding, task))


@torch.no_grad()
def layers_reading_tokens(encoding: Encoding, task: Task) -> list[int]:
    """Those whose attention fails or changes when the tokens are withheld."""
    encoding, sizes = deepcopy(encoding).cpu().eval(), encoding.sizes
    with seeded("reads tokens"):
        randomize(encoding)
        q, k, v = torch.randn(3, 1, sizes.heads, _TRIAL_LENGTH, sizes.head_width)
        inputs = torch.randn(1, _TRIAL_LENGTH, sizes.width)
        tokens = random_tokens(task, 1, _TRIAL_LENGTH)

    def output(layer: int, given: Tensor | None) -> Tensor:
        with seeded("reads tokens"):
            own = encoding.at_layer(layer)
            block = open_block(q, k, own, layer, inputs=inputs, v=v, tokens=given)
            return attend_block(block, own, consecutive=True).nan_to_num()

    def reads(layer: int) -> bool:
        usual = output(layer, tokens)
        try:
            return not torch.equal(output(layer, None), usual)
        except Exception:  # whatever a hook raises when it gets None
            return True

    return list(filter(reads, range(sizes.layers)))
