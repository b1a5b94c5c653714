"""gated_delta against its own loop, transformers' Qwen3-Next, and memories known by hand."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode
from transformers import Qwen3NextConfig
from transformers.models.qwen3_next import modeling_qwen3_next as qwen

import posx
from posx.encodings import gated_delta
from posx.encodings.gated_delta import chunked_delta_rule, delta_rule
from tests.helpers import close, encoding_of

RULES = [delta_rule, chunked_delta_rule]
OPTIONS = [{}, {"kernel": 1, "decay": False, "beta": "clipped"}, {"kernel": 7, "beta": "doubled"}]


def arguments(length, dtype=torch.float32):
    """q, k, v, log_a, b and a memory."""
    q, k, v = F.normalize(torch.randn(3, 2, 3, length, 8, dtype=dtype), dim=-1)
    decay, step = torch.rand(2, 2, 3, length, dtype=dtype)
    memory = torch.randn(2, 3, 8, 8, dtype=dtype)
    return [x.clone().requires_grad_() for x in (q, k, v, -0.3 * decay, 2 * step, memory)]


def agree(actual, expected, inputs, tolerance):
    """In each result, and in the gradient of each input."""
    probes = [torch.randn_like(x) for x in expected]
    found, wanted = ((*r, *torch.autograd.grad(r, inputs, probes)) for r in (actual, expected))
    for one, other in zip(found, wanted, strict=True):
        close(one, other, tolerance)


def layer_of(**options):
    encoding = encoding_of({"name": "gated_delta", **options}, layers=1)
    return posx.Attention(16, 2, encoding, train_length=32)


@pytest.mark.parametrize(("length", "chunk"), [(1, 16), (7, 16), (16, 16), (37, 16), (70, 64)])
def test_chunks_give_what_the_loop_gives(length, chunk, monkeypatch):
    monkeypatch.setattr(gated_delta, "_CPU_CHUNK", chunk)
    given = arguments(length, dtype=torch.float64)
    agree(chunked_delta_rule(*given), delta_rule(*given), given, 1e-10)


@pytest.mark.parametrize("rule", RULES)
def test_the_rule_is_that_of_transformers(rule):
    q, *rest, memory = given = arguments(70)
    out, last = qwen.torch_chunk_gated_delta_rule(
        *(x.transpose(1, 2) for x in (q, *rest)), initial_state=memory, output_final_state=True
    )
    agree(rule(q * 8**-0.5, *rest, memory), (out.transpose(1, 2), last), given, 1e-4)


@pytest.mark.parametrize("tokens_at_a_time", [4096, 1])
def test_the_whole_layer_is_that_of_transformers(tokens_at_a_time, monkeypatch):
    monkeypatch.setattr(gated_delta, "_CPU_TOKENS", tokens_at_a_time)
    ours = layer_of()
    mixer = ours.encoding.mixers["0"]
    sizes = {f"linear_{part}_head_dim": 8 for part in ("key", "value")}
    sizes |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
    theirs = qwen.Qwen3NextGatedDeltaNet(Qwen3NextConfig(hidden_size=16, **sizes), layer_idx=0)

    def by_head(*linears):
        return torch.cat([x.weight.unflatten(0, (2, -1)) for x in linears], dim=1).flatten(0, 1)

    weights = {
        "in_proj_qkvz.weight": by_head(ours.query, ours.key, ours.value, mixer.gate),
        "in_proj_ba.weight": by_head(mixer.step, mixer.decay),
        "conv1d.weight": mixer.taps.T[:, None],
        "dt_bias": mixer.decay_bias,
        "A_log": mixer.log_rate,
        "norm.weight": mixer.gain,
        "out_proj.weight": ours.output.weight,
    }
    x = torch.randn(2, 137, 16, requires_grad=True)
    expected = torch.func.functional_call(theirs, weights, x, strict=True)
    agree([ours(x)], [expected], [x, *ours.parameters()], 1e-3)


@pytest.mark.parametrize("rule", RULES)
def test_a_whole_step_replaces_the_value_of_a_key(rule):
    keys = torch.eye(2)[[0, 1, 0]][None, None]
    values = torch.tensor([[[[1.0, 2], [3, 4], [5, 6]]]])
    whole = torch.ones(1, 1, 3)
    out, memory = rule(keys, keys, values, 0 * whole, whole, torch.zeros(1, 1, 2, 2))
    close(out, values)
    close(memory[0, 0], [[5, 6], [3, 4]])


def test_reflections_keep_parity_for_thousands_of_tokens():
    bits = torch.randint(2, (1, 1, 4096)).float()
    key = F.normalize(torch.randn(8), dim=0).expand(1, 1, 4096, 8)
    memory = torch.zeros(1, 1, 8, 8)
    out, _ = chunked_delta_rule(key, key, torch.full_like(key, 0.5), 0 * bits, 2 * bits, memory)
    close(out[..., 0], bits.cumsum(-1) % 2, 0.01)


def test_a_steep_decay_overflows_nothing():
    q, k, v, log_a, b, memory = given = arguments(40)
    found = chunked_delta_rule(q, k, v, 200 * log_a, b, memory)
    agree(found, delta_rule(q, k, v, 200 * log_a, b, memory), given, 1e-3)


@pytest.mark.parametrize(
    ("beta", "lowest", "highest"), [("doubled", 0.095, 1.905), ("clipped", 0, 2)]
)
def test_only_a_clipped_step_reaches_0_and_2(beta, lowest, highest):
    mixer = layer_of(kernel=1, decay=False, beta=beta).encoding.mixers["0"]
    with torch.no_grad():
        mixer.taps.fill_(1)
        mixer.step.weight.copy_(torch.tensor([[-3 / 16], [3 / 16]]))
    key = torch.full((1, 2, 1, 8), 20.0)  # which SiLU leaves as it is
    _, (memory, _) = mixer(key, key, key, torch.ones(1, 1, 16), None)
    close(memory[0, :, 0, 0] * 8**0.5 / 20, [lowest, highest], 1e-3)


@pytest.mark.parametrize("options", OPTIONS)
def test_decoding_keeps_a_state_of_one_size(options):
    layer, x = layer_of(**options), torch.randn(2, 45, 16)
    cache = posx.Cache()
    pieces = [layer(piece, cache=cache) for piece in x.split([1, 2, 20, 1, 1, 20], dim=1)]
    close(torch.cat(pieces, dim=1), layer(x), 1e-4)

    def stored_bytes(length):
        q = torch.randn(2, 2, length, 8)
        _, state = layer.encoding.mixers["0"](q, q, q, torch.randn(2, length, 16), None)
        return [part.untyped_storage().nbytes() for part in state]

    assert stored_bytes(1) == stored_bytes(100)


def test_the_recurrence_stays_in_float32_under_autocast():
    mixer = layer_of(kernel=1, decay=False, beta="clipped").encoding.mixers["0"]
    with torch.no_grad():
        mixer.taps.fill_(1)
        mixer.step.weight.fill_(1)
    key = torch.randint(20, 40, (1, 2, 1, 8)).expand(-1, -1, 1000, -1).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        out, (memory, _) = mixer(key, key, key, torch.ones(1, 1000, 16), None)
    assert (out.dtype, memory.dtype) == (torch.bfloat16, torch.float32)
    close(memory / 40, torch.zeros(1, 2, 8, 8), 0.01)  # an even number of reflections


def test_only_its_own_layers_have_parameters():
    def count(**options):
        encoding = encoding_of({"name": "gated_delta", **options}, layers=3)
        return sum(parameter.numel() for parameter in encoding.parameters())

    one = 4 * 48 + 16 * 16 + 2 * 16 * 2 + 2 + 2 + 8
    assert (count(layers=[1]), count()) == (one, 3 * one)


def test_the_work_is_linear_in_length():
    def operations(length):
        with FlopCounterMode(display=False) as counter:
            layer_of()(torch.ones(1, length, 16))
        return counter.get_total_flops()

    assert operations(256) == 4 * operations(64) > 0
