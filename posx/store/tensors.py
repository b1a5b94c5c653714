"""Weights and checkpoints as safetensors files, with notes in JSON."""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from posx.errors import FileError
from posx.store import files, migrate

Tensors = dict[str, Tensor]


def write(path: Path, run: str, tensors: Tensors, notes: dict[str, Any]) -> str:
    """Returns the checksum, which is stored too."""
    # Copies, since safetensors refuses tensors that share memory.
    apart = {key: tensor.detach().cpu().contiguous().clone() for key, tensor in tensors.items()}
    notes = {**notes, "run": run}
    checksum = _checksum(apart, notes)
    files.write_atomically(path, save(apart, {"posx": json.dumps({**notes, "sha256": checksum})}))
    return checksum


def read(path: Path, run: str) -> tuple[Tensors, dict[str, Any]]:
    try:
        with safe_open(path, framework="pt") as file:
            notes = dict(json.loads((file.metadata() or {}).get("posx", "{}")))
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    except OSError as error:
        raise FileError(f"can't read {path}: {error.strerror or 'no such file'}") from error
    except (SafetensorError, ValueError, TypeError) as error:
        raise files.damaged(path, "it is not a whole safetensors file") from error
    if notes.get("run") != run:
        raise files.damaged(path, "it was not written by this run")
    checksum = notes.pop("sha256", None)
    if checksum and checksum != _checksum(tensors, notes):
        raise files.damaged(path, "its contents don't match its checksum")
    return migrate.tensors(tensors, {**notes, "sha256": checksum})


def _checksum(tensors: Tensors, notes: dict[str, Any]) -> str:
    running = hashlib.sha256(json.dumps(notes, sort_keys=True).encode())
    for key, tensor in sorted(tensors.items()):
        running.update(f"{key}{tensor.dtype}{list(tensor.shape)}".encode())
        running.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return running.hexdigest()
