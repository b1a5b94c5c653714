"""The device, the precision, the threads, and torch's other global settings."""

import os
import platform
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, Literal

import psutil
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from posx.errors import InputError, PosxError, warn

Precision = Literal["float32", "bf16"]

# A step takes about 4 ms to launch, in which a GPU does about this much in float32. A smaller step
# gains nothing from faster arithmetic, and bf16's casts add a quarter more launches.
BF16_STEP_OPERATIONS = 1e11
_LEAST_GPU_BYTES = 2**28  # a GPU with less than this to spare counts as full
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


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
        count = torch.cuda.device_count()
        if int(name.partition(":")[2] or 0) >= count:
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
    return "bf16" if setting == "bf16" else "float32"


def autocast(precision: Precision, device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, torch.bfloat16) if precision == "bf16" else nullcontext()


def hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = platform.processor() or platform.machine()
    with suppress(OSError):
        if match := re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M):
            name = match[1]
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def usable_cores() -> int:
    """The cores that this process may use, given its affinity and any container's CPU quota."""
    import joblib  # here, so that each worker does not pay for the import

    cores: int = joblib.cpu_count()
    return min(cores, _slurm_count("CPUS_PER_TASK") or cores)


def usable_threads() -> int:
    """torch's own count heeds OMP_NUM_THREADS, but not a quota."""
    return min(torch.get_num_threads(), usable_cores())


def usable_memory(device: torch.device) -> int:
    """The bytes that this process could have if nothing else ran, under any container's limit."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    process = psutil.Process()
    if hasattr(process, "rlimit") and (cap := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        held = process.memory_info()
        return min(host_memory(), cap - held.vms + held.rss)  # `ulimit -v` counts libraries too
    return host_memory()


def host_memory() -> int:
    """The bytes that this process and its workers share: the machine's, container's or job's."""
    per_cpu = _slurm_count("MEM_PER_CPU") * _slurm_count("CPUS_ON_NODE")
    allotted = (_slurm_count("MEM_PER_NODE") or per_cpu) * 2**20
    total = psutil.virtual_memory().total
    return min(total, allotted or total, *_cgroup_memory_limits())


def _slurm_count(name: str) -> int:
    text = os.environ.get(f"SLURM_{name}", "")
    return int(text) if text.isdecimal() else 0


def _cgroup_memory_limits() -> Iterator[int]:
    """Those of this process's group and of its ancestors, in either version of cgroups."""
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                with suppress(OSError, ValueError):  # absent, or `max`
                    yield int((_CGROUP_ROOT / controllers / folder / name).read_text())


def check_device(device: torch.device) -> int:
    """Allocate and compute on the device, or raise. Returns the bytes that are free on it."""
    if device.type == "cuda":
        torch.empty(_LEAST_GPU_BYTES, dtype=torch.uint8, device=device)
    ones = torch.ones(32, 32, device=device)
    total = (ones @ ones).sum().item()
    if total != 32**3:
        raise PosxError(f"a test product came to {total}, not {32**3}")
    if device.type != "cuda":
        return host_memory()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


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


@contextmanager
def pinned() -> Iterator[None]:
    """float32 without TF32, with gradients, on the CPU by default. All is put back afterwards."""
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        if torch.get_default_device().type != "cpu":  # only then, since it slows every call
            stack.enter_context(torch.device("cpu"))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        stack.enter_context(sdpa_kernel(_ALL_KERNELS))
        _turn_off_tf32(stack)
        # From 2.13, torch sends a product with one query to Triton, which needs a C compiler.
        if native := getattr(torch.backends, "python_native", None):
            stack.enter_context(native.operations_disabled("bmm"))
        yield


_ALL_KERNELS = [
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.MATH,
]


def _turn_off_tf32(stack: ExitStack) -> None:
    """torch has an old and a new way to set this, and the old one's getters refuse a mix."""
    backends: Any = torch.backends
    cudnn = backends.cudnn
    mkldnn = backends.mkldnn
    kernels = [backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn]
    for kernel in kernels:
        stack.callback(setattr, kernel, "fp32_precision", kernel.fp32_precision)
    with suppress(RuntimeError):
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    with suppress(RuntimeError):
        stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
    torch.set_float32_matmul_precision("highest")
    cudnn.allow_tf32 = False
    for kernel in kernels:
        kernel.fp32_precision = "ieee"
