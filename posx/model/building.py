"""From a config to a model whose initial weights depend only on the seed."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from posx.config.components import Component
from posx.config.resolved import Config
from posx.encodings.base import Encoding, Sizes
from posx.model.transformer import Transformer
from posx.tasks.streams import derive_seed


@contextmanager
def seeded(*name: object) -> Iterator[None]:
    """torch's CPU generator follows this name, and is left as the caller had it."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(*name))
        yield


def new_encoding(component: Component, sizes: Sizes, seed: int) -> Encoding:
    with seeded("encoding", seed):
        return component.cls(component.options, sizes)


def new_model(config: Config) -> Transformer:
    """The encoding draws from a stream of its own, so all encodings start from one backbone."""
    encoding = new_encoding(config.encoding, config.sizes, config.seed)
    with seeded("backbone", config.seed):
        return Transformer(config.model, config.build_task().vocab_size, encoding)
