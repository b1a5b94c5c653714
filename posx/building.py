"""From a config to a model, and from a run's folder back to one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from posx import files
from posx.config.components import Component
from posx.config.resolved import Config, restore
from posx.encodings.base import Encoding, Sizes
from posx.errors import FileError, OptionError
from posx.model import Transformer
from posx.runs import RunFolder
from posx.streams import derive_seed


@dataclass(frozen=True)
class Run:
    """A trained run."""

    path: Path
    name: str
    config: Config
    model: Transformer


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


def load_weights(model: Transformer, weights: dict[str, Tensor], path: Path) -> None:
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise files.damaged(path, "its tensors don't fit the run's model") from error


def stored_config(folder: RunFolder, trust_code: bool) -> Config:
    settings, plugins = folder.read_record().settings, folder.read_plugins(trust_code)
    try:
        return restore(settings, plugins)
    except OptionError as error:
        raise files.damaged(folder.path / "run.json", str(error)) from error


def open_run(folder: RunFolder, config: Config, device: torch.device) -> Run:
    record = folder.read_record()
    if not record.trained:
        why = record.failure.reason if record.failure else "train it again to resume"
        raise FileError(f"{record.name} has not finished training: {why}")
    model = new_model(config)
    load_weights(model, folder.read_tensors(folder.weights_path)[0], folder.weights_path)
    return Run(folder.path, record.name, config, model.to(device).eval())
