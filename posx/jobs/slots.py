"""How many workers to run, and where."""

import os
from dataclasses import dataclass, replace
from numbers import Integral

import torch

from posx import devices
from posx.errors import InputError, counted
from posx.training.cost import PROCESS_BYTES

RUNS_PER_GPU = 4  # a tiny model leaves a GPU idle between launches
# Rough figures for what using CUDA adds to each worker, on the GPU and on the host.
_CUDA_CONTEXT_BYTES = 2**29
_CUDA_HOST_BYTES = 2**30


@dataclass(frozen=True)
class Slot:
    device: str
    cores: int  # for scoring
    gpu: str | None = None  # the worker's own CUDA_VISIBLE_DEVICES
    stack: int | None = 1  # the most runs to train as one model; None for all that fit on the GPU
    optional: bool = False  # the user did not ask for it, so it can go if memory is short
    spare_gpus: tuple[str, ...] = ()  # those with no slot, to turn to if this one is unusable

    @property
    def place(self) -> str:
        return f"GPU {self.gpu}" if self.gpu else self.device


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
    device = devices.choose_device(resources.device)
    cores = devices.usable_cores()
    gpus: list[str] = []
    if device.type == "cuda":
        gpus = _visible_gpus() if device.index is None else [_visible_gpus()[device.index]]
    optional = not (resources.workers or (gpus and resources.runs_per_gpu))
    count = min(runs, count_workers(resources, cores, len(gpus)))
    if optional:
        count = min(count, _fitting_on_host(device.type, 0))
    # A stack rounds differently, so on a CPU the weights would depend on a run's company.
    stack = resources.stack or (None if gpus else 1)
    slot = Slot(device.type, max(1, cores // count), None, stack, optional, tuple(gpus[count:]))
    return [replace(slot, gpu=gpus[n % len(gpus)]) if gpus else slot for n in range(count)]


def count_workers(resources: Resources, cores: int, gpus: int) -> int:
    """How many would keep this hardware busy, if memory allowed."""
    if gpus:
        most = gpus * (resources.runs_per_gpu or max(1, min(RUNS_PER_GPU, cores // gpus)))
        return min(most, resources.workers or most)
    if resources.device.strip().lower() == "mps":
        return resources.workers or 1
    return resources.workers or max(1, cores // (resources.threads or 1))


def fit_in_memory(slots: list[Slot], stack_bytes: int) -> list[Slot]:
    """As many of the slots as the host can hold."""
    first = slots[0]
    if not first.optional or first.gpu:  # a run on a GPU takes that GPU's memory
        return slots
    return slots[: _fitting_on_host(first.device, stack_bytes)]


def fitting_on_gpu(free_bytes: int, stack_bytes: int) -> int:
    """How many workers a GPU can hold."""
    return max(1, free_bytes // (_CUDA_CONTEXT_BYTES + stack_bytes))


def share_of_gpu(free_bytes: int, workers: int) -> int:
    """What each worker has for its runs. `free_bytes` is what the first of them found."""
    return max(0, free_bytes - (workers - 1) * _CUDA_CONTEXT_BYTES) // workers


def _fitting_on_host(device: str, stack_bytes: int) -> int:
    each = PROCESS_BYTES + stack_bytes + (_CUDA_HOST_BYTES if device == "cuda" else 0)
    return max(1, (devices.host_memory() - PROCESS_BYTES) // each)


def describe_slots(slots: list[Slot]) -> str:
    workers = counted(len(slots), "worker")
    if gpus := dict.fromkeys(slot.gpu for slot in slots if slot.gpu):
        return f"{workers} on GPU {', '.join(gpus)} (cuda)"
    return (
        f"{workers} on {slots[0].device}, with {counted(devices.usable_cores(), 'CPU core')} to use"
    )


def _visible_gpus() -> list[str]:
    count = torch.cuda.device_count()
    if listed := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return [gpu.strip() for gpu in listed.split(",")][:count]
    return [str(index) for index in range(count)]
