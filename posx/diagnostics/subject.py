"""An encoding under test: a model with random parameters, and inputs for it."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from posx.config.run_config import Config
from posx.diagnostics import CheckFailed
from posx.encodings.base import Block, Encoding
from posx.encodings.plan import LayerPlan, layer_plans
from posx.model.attention.dispatch import attend_block
from posx.model.attention.reference import opened, whole_block
from posx.model.build import new_model, seeded
from posx.tasks.base import Task

TOLERANCE = 2e-4  # of the largest value compared
_TRIAL_LENGTH = 32


class Subject:
    """Its model gives the last hidden state, since logits would add only their cost."""

    def __init__(self, config: Config, device: torch.device) -> None:
        self.config = config
        self.device = device
        self.task = config.build_task()
        self.model = new_model(config).eval()
        self.model.add_module("head", nn.Identity())
        _randomize(self.model.encoding)
        self.model.to(device)

    @property
    def plans(self) -> tuple[LayerPlan, ...]:
        return layer_plans(self.model.encoding)

    def tokens(self, length: int, count: int = 2) -> Tensor:
        return random_tokens(self.task, count, length).to(self.device)

    def shifted(self, tokens: Tensor, shift: int) -> Tensor:
        positions = shift + torch.arange(tokens.shape[1], device=self.device)
        return self.model(tokens, positions=positions)


def gap(ours: Tensor, theirs: Tensor) -> float:
    return ((ours - theirs).abs().max() / theirs.abs().max().clamp(min=1)).item()


def require_same(ours: Tensor, theirs: Tensor, fault: str) -> None:
    moved = gap(ours, theirs)
    if not moved <= TOLERANCE:  # NaN fails too
        raise CheckFailed(f"{fault} (by {moved:.2g})")


@contextmanager
def same_draws(device: torch.device | None = None) -> Iterator[None]:
    """A plug-in may draw from any global generator. Each is left as it was."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    random.seed(0)
    np.random.seed(0)
    try:
        with seeded("check", device=device):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@torch.no_grad()
def _randomize(module: nn.Module) -> None:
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


def random_block(plan: LayerPlan, tokens: Tensor, positions: Tensor | None = None) -> Block:
    """Random vectors for these tokens [B, T], before any hook."""
    sizes = plan.encoding.sizes
    count, length = tokens.shape
    q, k, v = torch.randn(3, count, sizes.heads, length, sizes.head_width).to(tokens.device)
    inputs = torch.randn(count, length, sizes.width).to(tokens.device)
    return whole_block(q, k, plan.layer, positions, inputs=inputs, v=v, tokens=tokens)


def reads_tokens(encoding: Encoding, task: Task) -> bool:
    """Whether it may take positions from the input's structure, and not from position ids."""
    embeds_tokens = "embed_tokens" in layer_plans(encoding)[0].hooks
    return embeds_tokens or bool(layers_reading_tokens(encoding, task))


@torch.no_grad()
@same_draws()
def layers_reading_tokens(encoding: Encoding, task: Task) -> list[int]:
    """Those whose attention fails or changes when the tokens are withheld."""
    encoding = deepcopy(encoding).cpu().eval()
    _randomize(encoding)

    def output(block: Block, plan: LayerPlan) -> Tensor:
        with same_draws():
            return attend_block(opened(block, plan), plan, consecutive=True).nan_to_num()

    def reads(plan: LayerPlan) -> bool:
        block = random_block(plan, random_tokens(task, 1, _TRIAL_LENGTH))
        try:
            return not torch.equal(output(replace(block, tokens=None), plan), output(block, plan))
        except Exception:  # whatever a hook raises when it gets None
            return True

    return [plan.layer for plan in layer_plans(encoding) if reads(plan)]
