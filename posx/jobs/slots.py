"""How many workers to run, and where."""

import os
from dataclasses import dataclass
from numbers import Integral

import torch

from posx import devices
from posx.errors import InputError

RUNS_PER_GPU = 4  # a tiny model leaves a GPU idle between launches


@dataclass(frozen=True)
class Slot:
    device: str
    cores: int
    gpu: str | None = None  # the worker's own CUDA_VISIBLE_DEVICES


@dataclass(frozen=True)
class Resources:
    device: str = "auto"
    workers: int | None = None
    runs_per_gpu: int | None = None
    threads: int | None = None
    stack: int | None = None  # the most runs to train as one model

    def __post_init__(self) -> None:
        for name in ("workers", "runs_per_gpu", "threads", "stack"):
            count = getattr(self, name)
            if count is None:
                continue
            if isinstance(count, bool) or not isinstance(count, Integral) or int(count) < 1:
                raise InputError(f"{name}: expected a whole number of at least 1, not {count!r}")
            object.__setattr__(self, name, int(count))  # NumPy's integers can't be sent as JSON


def make_slots(resources: Resources, runs: int) -> list[Slot]:
    """`runs` counts the whole sweep, done or not, so that a rerun shares the cores out alike."""
    device, cores = devices.choose_device(resources.device), devices.usable_cores()
    gpus: list[str | None]
    if device.type == "cuda":
        visible = _visible_gpus()
        chosen = visible if device.index is None else [visible[device.index]]
        each = resources.runs_per_gpu or max(1, min(RUNS_PER_GPU, cores // len(chosen)))
        gpus = [*(chosen * each)[: resources.workers]]
    else:
        fitting = max(1, cores // (resources.threads or 1)) if device.type == "cpu" else 1
        gpus = [None] * (resources.workers or fitting)
    gpus = gpus[:runs]
    return [Slot(device.type, max(1, cores // len(gpus)), gpu) for gpu in gpus]


def describe_slots(slots: list[Slot]) -> str:
    workers = f"{len(slots)} worker{'s' * (len(slots) > 1)}"
    if gpus := dict.fromkeys(slot.gpu for slot in slots if slot.gpu):
        return f"{workers} on GPU {', '.join(gpus)} (cuda)"
    return f"{workers} on {slots[0].device}, with {devices.usable_cores()} CPU cores to use"


def _visible_gpus() -> list[str]:
    count = torch.cuda.device_count()
    if listed := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return [gpu.strip() for gpu in listed.split(",")][:count]
    return [str(index) for index in range(count)]
