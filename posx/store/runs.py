"""From a run's folder back to its config and its trained model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from posx.config.plugins import RUN_RECORD
from posx.config.resolve import restore
from posx.config.run_config import Config
from posx.errors import FileError, OptionError
from posx.model.build import new_model
from posx.model.generate import predict
from posx.model.pretrained.model import Model, PretrainedModel
from posx.model.transformer import Transformer
from posx.store import files, tensors
from posx.store.folders import RunFolder
from posx.store.records import RunRecord


@dataclass(frozen=True)
class Run:
    """A trained run."""

    path: Path
    name: str
    config: Config
    model: Model

    def predict(self, text: str, count: int | None = None) -> dict[str, Any]:
        """Its `answer` to symbols of its task, such as "7 3 5 9", and the `expected` one."""
        return predict(self.model, self.config, text, count)


class TinyRun(Run):
    """For type checks: a run whose model is posx's own, and so has an encoding and layers."""

    model: Transformer


def stored_config(folder: RunFolder, trust_code: bool) -> Config:
    record = folder.read_record()
    plugins = folder.read_plugins(trust_code)
    for plugin in plugins.values():
        plugin.require_loadable(record.packages)
    try:
        config = restore(record.settings, plugins, record.code)
    except OptionError as error:
        raise files.damaged(folder.path / RUN_RECORD, str(error)) from error
    _check_revisions(record, config, folder)
    return config


def read_weights(folder: RunFolder) -> tensors.Tensors:
    record = folder.read_record()
    if not record.trained:
        resume = "the command that started it will resume it, without --force"
        why = record.failure.reason if record.failure else resume
        raise FileError(f"{record.name} has not finished training: {why}")
    weights, notes = tensors.read(folder.weights_path, record.name)
    if record.trained.weights not in (None, notes["sha256"]):
        raise files.damaged(folder.weights_path, "it comes from another training of this config")
    return weights


def open_run(folder: RunFolder, config: Config, device: torch.device) -> Run:
    if card := config.pretrained:
        dtype = torch.bfloat16 if config.train.precision == "bf16" else torch.float32
        loaded = PretrainedModel(card, config.build_task(), dtype)
        return Run(folder.path, folder.read_record().name, config, loaded.to(device).eval())
    weights = read_weights(folder)
    model = new_model(config)
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise files.damaged(folder.weights_path, "its tensors don't fit the run's model") from error
    return Run(folder.path, folder.read_record().name, config, model.to(device).eval())


def _check_revisions(record: RunRecord, config: Config, folder: RunFolder) -> None:
    """Weights mean the same under any training code, but not under another formula or task."""
    for kind, part in config.components.items():
        then = record.code.get(kind)
        now = config.code[kind]
        if then != now:
            raise FileError(
                f"{record.name} was trained with revision {then} of {part.name}, and this posx has "
                f"revision {now}. Its stored scores still report; for new ones, use the posx that "
                f"trained it, or run `posx train --config {folder.path / 'config.yaml'}`"
            )
