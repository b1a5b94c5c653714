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
from posx.encodings.plan import layer_plans
from posx.model.attention.context import attention_context
from posx.model.attention.reference import open_block
from posx.model.build import seeded
from posx.store.folders import RunFolder
from posx.study import load_study
from posx.training.stack import Stack
from posx.training.trainer import Trainer
from tests.helpers import SPECS, close, encoding_of, tiny

CPU = torch.device("cpu")


@pytest.fixture
def as_if_on_cuda(monkeypatch):
    """Call it to switch over. It returns the list of the masks that the kernel then gets."""
    attention, masks = F.scaled_dot_product_attention, []

    def kernel(q, k, v, attn_mask=None, is_causal=False, **others):
        assert not torch.backends.cuda.cudnn_sdp_enabled()
        assert q.ndim == 4 and q.shape[-1] % 8 == 0
        assert not is_causal or q.shape[2] == k.shape[2]
        if attn_mask is not None:
            assert attn_mask.ndim == 4 and attn_mask.dtype == q.dtype and attn_mask.is_contiguous()
        masks.append(attn_mask)
        return attention(q, k, v, attn_mask=attn_mask, is_causal=is_causal, **others)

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
    own = layer_plans(trainer_of(name).model.encoding)[1]
    assert masks or "value" in own.hooks or own.rewrites or not own.attends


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


@pytest.mark.parametrize("name", ["alibi", "fox"])
@torch.no_grad()
def test_twice_the_length_needs_no_larger_mask(name, as_if_on_cuda):
    masks, largest = as_if_on_cuda(), []
    for length in (128, 256):
        (q, k, v), inputs = torch.randn(3, 8, 2, length, 8), torch.randn(8, length, 16)
        with attention_context(share=2**-12):
            posx.attend(q, k, v, encoding_of(name), inputs=inputs)
        largest.append(max(mask.numel() for mask in masks))
    assert largest[0] == largest[1]


@torch.no_grad()
def test_shaws_many_small_weights_are_not_rounded_away(monkeypatch):
    """CUDA's scatter_add rounds at each addition, and in bf16 a sum stops growing at 256 terms."""

    def one_at_a_time(total, _dim, index, terms):
        for column in range(terms.shape[-1]):
            total = total.clone().scatter_add_(-1, index[..., [column]], terms[..., [column]])
        return total

    monkeypatch.setattr(torch.Tensor, "scatter_add", one_at_a_time, raising=False)
    shaw = posx.build_encoding({"name": "shaw", "clip": 1, "init_std": 0}, 8, 1, 1, 8)
    shaw.value_table.fill_(1)
    q, k = torch.zeros(1, 1, 1, 8), torch.zeros(1, 1, 1024, 8)
    weights = torch.full((1, 1, 1, 1024), 1 / 1024, dtype=torch.bfloat16)
    close(shaw.value(open_block(q, k, shaw.plans[0]), weights), torch.ones(1, 1, 1, 8))


@pytest.mark.parametrize("name", ["rope", "alibi", "t5"])
def test_the_model_options_and_the_cache_are_the_cpus(name, as_if_on_cuda):
    options = {"width": 16, "heads": 2, "canon": True, "gate": True, "sink": True}
    model, tokens = trainer_of(name, model=options).model, torch.randint(60, (2, 30))

    def outcome():
        cache, whole = posx.Cache(), model(tokens)
        with torch.no_grad():
            decoded = [model(part, cache=cache) for part in tokens.split([28, 1, 1], dim=1)]
        return (
            whole,
            *decoded,
            *torch.autograd.grad(whole.square().mean(), list(model.parameters())),
        )

    expected, masks = outcome(), as_if_on_cuda()
    for ours, theirs in zip(outcome(), expected, strict=True):
        close(ours, theirs.double(), 1e-4)
    assert masks


def test_the_optimiser_hands_mps_no_float64(monkeypatch):
    class NoFloat64(TorchDispatchMode):
        def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
            given = [x.dtype for x in (*args, *(kwargs or {}).values()) if torch.is_tensor(x)]
            assert torch.float64 not in given, operation
            return operation(*args, **(kwargs or {}))

    trainer = trainer_of("alibi")
    batch = trainer.next_batch()
    monkeypatch.setattr(trainer, "next_batch", lambda: batch)
    trainer.device = torch.device("mps")
    with NoFloat64():
        trainer.advance()
    assert trainer.loss_sum > 0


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
