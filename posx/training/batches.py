"""The examples of training, validation and testing. None of them depends on the encoding's name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from posx.config.run_config import Config
from posx.devices import send
from posx.encodings.positions import are_drawn, draw
from posx.tasks.base import UNSCORED, Task
from posx.tasks.checked import generate
from posx.tasks.streams import Stream, joined


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # [B, T]
    targets: Tensor  # [B, Q], from the first token that any example scores
    positions: Tensor | None  # [B, T], or None for 0..T-1

    def to(self, device: torch.device) -> "Batch":
        positions = None if self.positions is None else send(self.positions, device)
        return Batch(send(self.tokens, device), send(self.targets, device), positions)


Split = tuple[object, ...]  # names a stream of held-out examples that all runs share
VALIDATION: Split = ("validation",)


def testing(seed: int) -> Split:
    return ("test", seed)


def training_length(config: Config, step: int) -> int:
    """One length for the whole step, so nothing is padded. The longest grows early in training."""
    train = config.train
    shortest = train.min_length or 1
    at_first = min(train.length, max(shortest, train.start_length or train.length // 5))
    grown = min(1, (step + 1) / max(1, train.growth_share * train.steps))
    longest = round(at_first + grown ** (train.growth_power or 1) * (train.length - at_first))
    owner = "shared" if train.shared_lengths else config.seed
    share = Stream("length", owner, step).uniform(1)[0, 0] ** (1 / train.length_skew)
    return min(longest, shortest + int(share * (longest - shortest + 1)))


def training_batch(config: Config, task: Task, step: int, seeds: Sequence[int] = ()) -> Batch:
    """Shorter examples come in greater numbers, so each step has about as many tokens.

    With `seeds`, it holds each seed's batch in order, at the length that `config` has at this step.
    """
    length = training_length(config, step)
    count = config.train.batch_size * config.train.length // length
    earlier = config.parent.steps if config.parent else 0  # so that no parent's batch comes again
    names = [("train", seed, earlier + step) for seed in seeds or [config.seed]]

    def stream(*prefix: str) -> Stream:
        return joined([Stream(*prefix, *name, count=count) for name in names])

    return _batch(config, task, length, stream, training=True)


def held_out_batch(
    config: Config, task: Task, length: int, split: Split, count: int, first: int = 0
) -> Batch:
    """Examples first..first + count - 1 of the split."""

    def stream(*prefix: str) -> Stream:
        own = () if task.fixed_targets and not prefix else (length,)
        return Stream(*prefix, *split, *own, count=count, first=first)

    return _batch(config, task, length, stream, training=False)


def _batch(
    config: Config, task: Task, length: int, stream: Callable[..., Stream], training: bool
) -> Batch:
    curriculum_for = config.train.length if training and config.train.curriculum else None
    tokens, targets = generate(task, length, stream(), curriculum_for)
    first_scored = int((targets != UNSCORED).any(axis=0).argmax())
    options = config.encoding.options
    positions = None
    if are_drawn(options, training):
        positions = torch.from_numpy(draw(options, length, stream("positions")))
    scored = torch.from_numpy(targets[:, first_scored:].copy())
    return Batch(torch.from_numpy(np.ascontiguousarray(tokens)), scored, positions)
