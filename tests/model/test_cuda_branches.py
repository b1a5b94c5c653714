"""The branches that a GPU takes, on a CPU, with real values and gradients.

Tensors claim to be on CUDA, and torch's attention is held to what its CUDA kernels require. This
proves the logic of those branches, and nothing of the kernels: `make test-gpu` does that.
"""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import posx
from posx.config.load import load_study
from posx.model.attention.context import attention_context
from posx.model.attention.reference import rewrites_attention
from posx.model.build import seeded
from posx.store.folders import RunFolder
from posx.training.stack import Stack
from posx.training.trainer import Trainer
from tests.helpers import SPECS, close, encoding_of, tiny

CPU = torch.device("cpu")


@pytest.fixture
def as_if_on_cuda(monkeypatch):
    """Call it to switch over. It returns the list of the masks that the kernel then gets."""
    attention, masks = F.scaled_dot_product_attention, []

    def kernel(q, k, v, attn_mask=None, is_causal=False):
        assert not torch.backends.cuda.cudnn_sdp_enabled()
        assert q.ndim == 4 and q.shape[-1] % 8 == 0
        assert not is_causal or q.shape[2] == k.shape[2]
        if attn_mask is not None:
            assert attn_mask.ndim == 4 and attn_mask.dtype == q.dtype and attn_mask.is_contiguous()
        masks.append(attn_mask)
        return attention(q, k, v, attn_mask=attn_mask, is_causal=is_causal)

    def switch():
        monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
        monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
        monkeypatch.setattr(F, "scaled_dot_product_attention", kernel)
        return masks

    return switch


def trainer_of(name, precision="float32", **changes):
    return Trainer(load_study(tiny(recipe=2, encoding=name, **changes)).cells[0], CPU, precision)


@pytest.mark.parametrize("name", SPECS, ids=str)
def test_gradients_and_long_scores_are_the_cpus(name, as_if_on_cuda):
    def outcome():
        trainer = trainer_of(name)
        trainer.step = 5
        loss = trainer.loss_on(trainer.next_batch())
        gradients = torch.autograd.grad(loss, list(trainer.model.parameters()))
        with (
            torch.no_grad(),
            attention_context(share=2**-12),
        ):  # several blocks, at a length that is cheap
            return loss, *gradients, trainer.model(torch.arange(300).view(2, 150) % 60, last=70)

    expected, masks = outcome(), as_if_on_cuda()
    for ours, theirs in zip(outcome(), expected, strict=True):
        close(ours, theirs.double(), 1e-4)
    own = trainer_of(name).model.encoding.at_layer(1)
    assert masks or own.overrides("value") or rewrites_attention(own)  # which need the weights


@pytest.mark.parametrize("name", SPECS, ids=str)
def test_bf16_stays_near_float32(name, as_if_on_cuda):
    exact, rough = trainer_of(name), trainer_of(name, "bf16")
    as_if_on_cuda()
    for trainer in (exact, rough):
        trainer.advance()
        trainer.advance()
    assert rough.loss_sum.item() == pytest.approx(exact.loss_sum.item(), rel=0.02)


@pytest.mark.parametrize("precision", ["float32", "bf16"])
@pytest.mark.parametrize("name", ["rope", "t5", "shaw", "learned"])
def test_a_stack_never_calls_a_fused_kernel(name, precision, as_if_on_cuda):
    masks, stack = as_if_on_cuda(), Stack([trainer_of(name, precision, seed=s) for s in (0, 1)])
    stack.advance()
    assert masks == []
    stack.verify()


@pytest.mark.parametrize(("name", "shared"), [("alibi", True), ("fox", False)])
@torch.no_grad()
def test_a_mask_that_examples_share_is_budgeted_once(name, shared, as_if_on_cuda):
    (q, k, v), masks = torch.randn(3, 8, 2, 128, 8), as_if_on_cuda()
    with attention_context(share=2**14 / 2**26):
        posx.attend(q, k, v, encoding_of(name), inputs=torch.randn(8, 128, 16))
    assert max(mask.numel() for mask in masks) == 2**14
    assert len(masks) == (2 if shared else 16)


def test_shaw_adds_up_its_terms_in_float32(as_if_on_cuda):
    types = []

    class Scatters(TorchDispatchMode):
        def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
            if "scatter_add" in str(operation):
                types.append(args[0].dtype)
            return operation(*args, **(kwargs or {}))

    trainer = trainer_of("shaw", "bf16")
    as_if_on_cuda()
    with Scatters():
        trainer.advance()
    assert types == [torch.float32] * 4  # in each layer, the value term and the score's gradient


def test_a_gpus_generator_is_seeded_and_put_back(monkeypatch):
    generator = torch.Generator().manual_seed(5)
    monkeypatch.setattr(torch.cuda, "default_generators", (SimpleNamespace(), generator))
    draws = []
    for name in ("a", "a", "b"):
        with seeded(name, device=torch.device("cuda:1")):
            draws.append(torch.rand(1, generator=generator).item())
    assert draws[0] == draws[1] != draws[2] and generator.initial_seed() == 5


def test_tf32_is_off_in_a_run_and_recorded():
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        path = posx.train(tiny()).path[0]
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    finally:
        torch.backends.cuda.matmul.fp32_precision = "none"
    assert RunFolder(Path(path)).read_record().provenance.tf32 is False
