"""From a run's folder back to its config and its trained model."""

from dataclasses import dataclass
from pathlib import Path

import torch

from posx.config.plugins import RUN_RECORD
from posx.config.resolved import Config, restore
from posx.errors import FileError, OptionError
from posx.model.building import new_model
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
    model: Transformer


def stored_config(folder: RunFolder, trust_code: bool) -> Config:
    record, plugins = folder.read_record(), folder.read_plugins(trust_code)
    try:
        config = restore(record.settings, plugins)
    except OptionError as error:
        raise files.damaged(folder.path / RUN_RECORD, str(error)) from error
    _check_revisions(record, config, folder)
    return config


def open_run(folder: RunFolder, config: Config, device: torch.device) -> Run:
    record = folder.read_record()
    if not record.trained:
        resume = "the command that started it will resume it, without --force"
        why = record.failure.reason if record.failure else resume
        raise FileError(f"{record.name} has not finished training: {why}")
    weights, notes = tensors.read(folder.weights_path, record.name)
    if record.trained.weights not in (None, notes["sha256"]):
        raise files.damaged(folder.weights_path, "it comes from another training of this config")
    model = new_model(config)
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise files.damaged(folder.weights_path, "its tensors don't fit the run's model") from error
    return Run(folder.path, record.name, config, model.to(device).eval())


def _check_revisions(record: RunRecord, config: Config, folder: RunFolder) -> None:
    """Weights mean the same under any training code, but not under another formula or task."""
    for kind, part in (("encoding", config.encoding), ("task", config.task)):
        if (then := record.code.get(kind)) != (now := config.code[kind]):
            raise FileError(
                f"{record.name} was trained with revision {then} of {part.name}, and this posx has "
                f"revision {now}. Its stored scores still report; for new ones, use the posx that "
                f"trained it, or run `posx train --config {folder.path / 'config.yaml'}`"
            )
