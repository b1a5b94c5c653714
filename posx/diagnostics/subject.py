"""An encoding under test: a model with random parameters, and inputs for it."""

import random
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from posx.config.run_config import Config
from posx.diagnostics import CheckFailed
from posx.encodings.base import Block, Encoding
from posx.encodings.methods import apply_method
from posx.encodings.plan import LayerPlan, layer_plans
from posx.errors import InputError
from posx.model.attention.dispatch import attend_block
from posx.model.attention.reference import opened, whole_block
from posx.model.build import new_model, seeded
from posx.tasks.base import Task
from posx.tasks.checked import generate
from posx.tasks.streams import Stream

TOLERANCE = 2e-4  # of the largest value compared
LONGEST = 16_384  # tokens
_TRIAL_LENGTH = 32


class Subject:
    """Its model gives the last hidden state, since logits would add only their cost."""

    def __init__(self, config: Config, method: str | None, device: torch.device) -> None:
        self.config = config
        self.method = method
        self.device = device
        self.task = config.build_task()
        self.has_examples = _has_examples(config)
        self.model = new_model(config).eval().to(device)
        self.model.add_module("head", nn.Identity())
        initial = self.model.encoding
        tokens = self.tokens(min(config.train.length, LONGEST), count=1)
        for spread in (0.3, 0.01, 0):  # less, if a parameter must keep to a range
            self.plain = _randomized(initial, spread)
            self.set_length(tokens.shape[1])
            with torch.no_grad():
                if self.model(tokens).isfinite().all():
                    break
        self.set_length(longest_tested(config))

    def set_length(self, length: int) -> None:
        """That of the test, for which any method stretches the encoding."""
        self.model.encoding = self.plain
        if self.method:
            cls, options = self.config.method(self.method)
            trained = self.config.longest_trained
            self.model.encoding = apply_method(self.plain, cls, length, options, trained)

    @cached_property
    def longest(self) -> int:
        """The longest length to test. One at which the model raises an error can give no score."""
        length = longest_tested(self.config)
        while length > self.config.train.length:
            with suppress(Exception, SystemExit), torch.no_grad():
                self.model(self.tokens(length, count=1), last=1)
                break
            length = max(length // 2, self.config.train.length)
            self.set_length(length)
        return length

    @property
    def plans(self) -> tuple[LayerPlan, ...]:
        return layer_plans(self.model.encoding)

    def tokens(self, length: int, count: int = 2) -> Tensor:
        """The task's own examples, cut or repeated if it has none of this length."""
        if not self.has_examples:
            return random_tokens(self.task, count, length).to(self.device)
        possible = min(max(length, self.task.min_length), self.task.longest_in_data())
        examples, _ = generate(self.task, possible, Stream("train", "check", count=count))
        return torch.tensor(examples, device=self.device).tile(-(-length // possible))[:, :length]

    def shifted(self, tokens: Tensor, shift: int) -> Tensor:
        positions = shift + torch.arange(tokens.shape[1], device=self.device)
        return self.model(tokens, positions=positions)


def longest_tested(config: Config) -> int:
    return min(LONGEST, max(2048, 2 * config.longest_trained, config.eval.lengths[-1]))


def _has_examples(config: Config) -> bool:
    """A pretrained model has other tokens than its task, and a run opens without its data."""
    with suppress(InputError):
        config.build_task().data_fingerprint()
        return not config.pretrained
    return False


def gap(ours: Tensor, theirs: Tensor) -> float:
    return ((ours - theirs).abs().max() / theirs.abs().max().clamp(min=1)).item()


def require_same(ours: Tensor, theirs: Tensor, fault: str, tolerance: float = TOLERANCE) -> None:
    moved = gap(ours, theirs)
    if not moved <= tolerance:  # NaN fails too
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
def _randomized(encoding: Encoding, spread: float = 0.3) -> Encoding:
    """A copy with other parameters, since a table of zeros would pass any check."""
    encoding = deepcopy(encoding)
    for parameter in encoding.parameters():
        parameter.add_(spread * torch.randn_like(parameter))
    return encoding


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
    encoding = _randomized(encoding).cpu().eval()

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
