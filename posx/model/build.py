"""From a config to a model whose initial weights depend only on the seed."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from posx.config.components import Component
from posx.config.resolve import Config
from posx.config.sections import Parent
from posx.encodings.base import Encoding, Sizes
from posx.encodings.plan import layer_plans
from posx.model.transformer import Transformer
from posx.tasks.streams import derive_seed


@contextmanager
def seeded(*name: object, device: torch.device | None = None) -> Iterator[None]:
    """The CPU's generator, and that of a GPU, follow this name. They are left as they were."""
    generators = [torch.default_generator]
    if device is not None and device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        generators.append(torch.cuda.default_generators[index])
    states = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed(derive_seed(*name))
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def new_encoding(component: Component, sizes: Sizes, seed: int) -> Encoding:
    with seeded("encoding", seed):
        encoding = component.cls(component.options, sizes)
    layer_plans(encoding)  # here, since torch.compile can't trace the planning
    return encoding


def new_model(config: Config) -> Transformer:
    """The encoding draws from a stream of its own, so all encodings start from one backbone."""
    encoding = new_encoding(config.encoding, config.sizes, config.seed)
    if config.train.extend:
        encoding = encoding.extended(config.train.extend, config.longest_trained)
    with seeded("backbone", config.seed):
        return Transformer(config.model, config.build_task().vocab_size, encoding)


def load_parent(model: Transformer, weights: dict[str, Tensor], parent: Parent) -> None:
    """Any parameter that it does not inherit keeps its initial value."""
    prefix = "encoding."
    if parent.same_encoding:
        own = {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}
        model.encoding.load_parent_state(own)
    backbone = {key: value for key, value in weights.items() if not key.startswith(prefix)}
    inherited = {prefix + key: weights[prefix + key] for key in parent.inherited or ()}
    model.load_state_dict({**model.state_dict(), **backbone, **inherited})
