from contextlib import contextmanager

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import posx
from posx import devices
from tests.helpers import tiny, weights


@contextmanager
def setting(setter, value, usual):
    setter(value)
    try:
        yield
    finally:
        setter(usual)


def state():
    return (
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.get_float32_matmul_precision(),
        torch.backends.cudnn.allow_tf32,
        torch.backends.cudnn.conv.fp32_precision,
        torch.backends.cuda.flash_sdp_enabled(),
        torch.get_num_threads(),
        torch.get_rng_state().tolist(),
    )


@pytest.mark.parametrize(
    "habit",
    [
        lambda: setting(torch.set_default_dtype, torch.float64, torch.float32),
        lambda: setting(torch.set_float32_matmul_precision, "medium", "highest"),
        lambda: setting(torch.set_num_threads, 2, 1),
        lambda: torch.device("meta"),
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: sdpa_kernel(SDPBackend.MATH),
    ],
)
def test_the_callers_settings_change_no_run_and_are_left_as_they_were(habit):
    def train_and_score(out):
        path = posx.train(tiny(encoding="learned"), out=out, device="cpu").path[0]
        assert posx.load_run(path).model.head.weight.dtype == torch.float32
        return list(posx.evaluate(path, device="cpu").loss), weights(out)

    expected = train_and_score("plain")
    with habit():
        before = state()
        assert train_and_score("results") == expected
        assert state() == before


def test_convolutions_are_in_float32_too():
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"  # torch's default
    with devices.pinned():
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
        assert not torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"


def test_no_product_goes_to_a_kernel_that_needs_a_compiler():
    registry = pytest.importorskip("torch._native.registry")
    with devices.pinned():
        assert "bmm" in registry._filter_state._op_symbols
    assert "bmm" not in registry._filter_state._op_symbols
