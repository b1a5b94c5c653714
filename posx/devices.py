"""Choosing the device, the precision and the threads, and saying what was chosen."""

import os
import platform
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, Literal

import psutil
import torch
from torch import Tensor

from posx.errors import InputError, warn

Precision = Literal["float32", "bf16"]

# A step takes about 4 ms to launch, in which a GPU does about this much in float32. A smaller step
# gains nothing from faster arithmetic, and bf16's casts add a quarter more launches.
BF16_STEP_OPERATIONS = 1e11


def choose_device(name: str) -> torch.device:
    name = name.strip().lower()
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d{1,3})?", name):
        raise InputError(f"--device {name}: choose from auto, cpu, cuda, cuda:N and mps")
    if name == "auto":
        if torch.cuda.is_available():
            return torch.device("cuda")
        if os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and _has_nvidia_gpu():
            warn(f"this machine has a GPU, but posx will use the CPU: {_why_no_cuda()}")
        return torch.device("cpu")
    if name == "mps" and not torch.backends.mps.is_available():
        raise InputError("--device mps: torch finds no Apple GPU here; use --device cpu")
    if name.startswith("cuda"):
        if not torch.cuda.is_available():
            raise InputError(f"--device {name}: {_why_no_cuda()}, or use --device cpu")
        if int(name.partition(":")[2] or 0) >= (count := torch.cuda.device_count()):
            raise InputError(f"--device {name}: choose from cuda:0 to cuda:{count - 1}")
    return torch.device(name)


def _has_nvidia_gpu() -> bool:
    with suppress(OSError, subprocess.SubprocessError):
        if program := shutil.which("nvidia-smi"):
            return b"GPU" in subprocess.run([program, "-L"], capture_output=True, timeout=10).stdout
    return False


def _why_no_cuda() -> str:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is a CPU build; install a CUDA build (see pytorch.org)"
    return f"torch {torch.__version__} finds no usable GPU; check that the driver supports it"


def choose_precision(setting: str, device: torch.device, step_operations: float = 0) -> Precision:
    """`step_operations` counts one run's training step, forward and backward."""
    if setting == "auto":
        native = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
        return "bf16" if native and step_operations >= BF16_STEP_OPERATIONS else "float32"
    if setting == "bf16" and device.type == "cpu" and not cpu_has_bf16():
        warn("train.precision: this CPU has no bf16 in hardware, so float32 would be much faster")
    return "bf16" if setting == "bf16" else "float32"


def autocast(precision: Precision, device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, torch.bfloat16) if precision == "bf16" else nullcontext()


def cpu_has_bf16() -> bool:
    return bool({"avx512_bf16", "amx_bf16", "bf16"} & set(_cpu_field("flags|Features").split()))


def hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = _cpu_field("model name") or platform.processor() or platform.machine()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def _cpu_field(pattern: str) -> str:
    with suppress(OSError):
        if match := re.search(rf"^(?:{pattern})\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M):
            return match[1]
    return ""


def usable_cores() -> int:
    """The cores that this process may use, which on a shared node are not all of them."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    allotted = os.environ.get("SLURM_CPUS_PER_TASK", "")
    return min(cores, int(allotted)) if allotted.isdigit() else cores


def usable_memory(device: torch.device) -> int:
    """The bytes that this process could have if nothing else ran, under any container's limit."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    process, limits = psutil.Process(), [psutil.virtual_memory().total]
    if hasattr(process, "rlimit") and (cap := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        held = process.memory_info()
        limits.append(cap - held.vms + held.rss)  # `ulimit -v` counts mapped libraries too
    return min([*limits, *_cgroup_memory_limits()])


def _cgroup_memory_limits(root: Path = Path("/sys/fs/cgroup")) -> Iterator[int]:
    """Those of this process's group and of its ancestors, in either version of cgroups."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            group = Path(line.split(":", 2)[2].lstrip("/"))
            for folder in (group, *group.parents):
                for path in (
                    root / folder / "memory.max",
                    root / "memory" / folder / "memory.limit_in_bytes",
                ):
                    with suppress(OSError, ValueError):  # absent, or `max`
                        yield int(path.read_text())


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to the device without making the host wait for it."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
