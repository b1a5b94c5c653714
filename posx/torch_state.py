"""torch's global settings, which would otherwise let a caller change a run but not its name."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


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
        _pin_matrix_products(stack)
        yield


_ALL_KERNELS = [
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.MATH,
]


def _pin_matrix_products(stack: ExitStack) -> None:
    """torch has an old and a new way to set this, and the old one's getter refuses a mix."""
    for backend in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):  # type: ignore[attr-defined]
        stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
    with suppress(RuntimeError):
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    torch.set_float32_matmul_precision("highest")
