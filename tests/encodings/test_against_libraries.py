"""torch, transformers and x-transformers as oracles. Nothing is downloaded."""

import pytest
import torch
from entmax import entmax15
from transformers import GPTNeoXConfig, LlamaConfig
from transformers.models.bloom.modeling_bloom import build_alibi_tensor
from transformers.models.gpt_neox import modeling_gpt_neox as neox
from transformers.models.llama import modeling_llama as llama
from transformers.models.t5.modeling_t5 import T5Attention
from x_transformers import x_transformers as xt

import posx
from posx.model.attention.reference import entmax, open_block
from tests.helpers import close, encoding_of

LENGTH = 200


def bias_of(encoding, inputs=None):
    x = torch.zeros(1, encoding.sizes.heads, LENGTH, encoding.sizes.head_width)
    return encoding.score(open_block(x, x, encoding.plans[0], inputs=inputs))[0].tril()


def rotated(encoding, q, k):
    block = open_block(q, k, encoding.plans[0])
    return torch.stack([block.q, block.k])


@pytest.mark.parametrize(("buckets", "max_distance"), [(32, 128), (16, 32), (8, 20), (7, 50)])
def test_t5(buckets, max_distance):
    spec = {"name": "t5", "buckets": buckets, "max_distance": max_distance}
    t5, order = encoding_of(spec, train_length=256), torch.arange(LENGTH)
    theirs = T5Attention._relative_position_bucket(
        order - order[:, None], False, buckets, max_distance
    )
    close(bias_of(t5), t5.table[theirs].permute(2, 0, 1).tril())


@pytest.mark.parametrize("heads", [1, 3, 4, 6, 8, 12])
def test_alibi_against_bloom(heads):
    by_key = build_alibi_tensor(torch.ones(1, LENGTH), heads, torch.float32)
    close(bias_of(encoding_of("alibi", 2 * heads, heads)), (by_key - by_key.mT).tril(), 1e-4)


def test_nape():
    theirs = xt.AlibiPositionalBias(heads=3, total_heads=6, slopes=[1, 1 / 2, 1 / 3])
    close(bias_of(encoding_of("nape", 12, 6)), theirs(LENGTH, LENGTH).tril())


def test_fox():
    fox, theirs = encoding_of("fox"), xt.DataDependentAlibi(dim=16, heads=2)
    theirs.to_forget_gates[0].load_state_dict(fox.gates[0].state_dict())
    inputs = torch.randn(1, LENGTH, 16)
    close(bias_of(fox, inputs), theirs(inputs)[0].tril(), 1e-4)


@pytest.mark.parametrize(("kernel", "length"), [(2, LENGTH), (8, LENGTH), (8, 3), (8, 2051)])
def test_conv(kernel, length):
    conv, x = encoding_of({"name": "conv", "kernel": kernel}), torch.randn(2, length, 16)
    theirs = torch.conv1d(x.mT, conv.filters.mT / (16 * kernel) ** 0.5, padding=kernel - 1)
    for training in (True, False):  # scoring takes a long example in pieces
        with torch.set_grad_enabled(training):
            close(conv.embed(x, torch.arange(length)), x + theirs.mT[:, :length])


def test_interleaved_rope():
    q, k = torch.randn(2, 2, 4, LENGTH, 16)
    angles, _ = xt.RotaryEmbedding(16).forward_from_seq_len(LENGTH)
    theirs = torch.stack([xt.apply_rotary_pos_emb(x, angles) for x in (q, k)])
    close(rotated(encoding_of("rope", 64, 4), q, k), theirs, 1e-4)


@pytest.mark.parametrize(
    ("method", "scaling"),
    [
        (None, {"rope_type": "default"}),
        ("linear", {"rope_type": "linear", "factor": LENGTH / 50}),
        ("ntk", {"rope_type": "dynamic", "factor": 1.0}),
        ("yarn", {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 50}),
    ],
)
def test_half_rope_and_its_extensions_against_llama(method, scaling):
    config = LlamaConfig(
        hidden_size=64,
        num_attention_heads=4,
        max_position_embeddings=LENGTH if method == "yarn" else 50,
        rope_parameters={"rope_theta": 500.0, **scaling},
    )
    q, k = torch.randn(2, 2, 4, LENGTH, 16)
    cos, sin = llama.LlamaRotaryEmbedding(config)(q, torch.arange(LENGTH)[None])
    rope = encoding_of({"name": "rope", "layout": "half", "base": 500}, 64, 4, train_length=50)
    ours = rotated(rope.extended(method, LENGTH) if method else rope, q, k)
    close(ours, torch.stack(llama.apply_rotary_pos_emb(q, k, cos, sin)), 1e-4)


def test_partial_rope_against_neox():
    rope = {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.25}
    config = GPTNeoXConfig(hidden_size=64, num_attention_heads=4, rope_parameters=rope)
    q, k = torch.randn(2, 2, 4, LENGTH, 16)
    cos, sin = neox.GPTNeoXRotaryEmbedding(config)(q, torch.arange(LENGTH)[None])
    ours = rotated(encoding_of({"name": "rope", "layout": "half", "fraction": 0.25}, 64, 4), q, k)
    close(ours, torch.stack(neox.apply_rotary_pos_emb(q, k, cos, sin)), 1e-4)


def test_p_rope_against_proportional_rope():
    rope = {"rope_type": "proportional", "rope_theta": 500.0, "partial_rotary_factor": 0.7}
    config = LlamaConfig(hidden_size=64, num_attention_heads=4, rope_parameters=rope)
    q, k = torch.randn(2, 2, 4, LENGTH, 16)
    cos, sin = llama.LlamaRotaryEmbedding(config)(q, torch.arange(LENGTH)[None])
    ours = encoding_of({"name": "rope", "layout": "half", "base": 500, "proportion": 0.7}, 64, 4)
    close(rotated(ours, q, k), torch.stack(llama.apply_rotary_pos_emb(q, k, cos, sin)), 1e-4)


def masked_logits(q, k):
    later = torch.ones(LENGTH, LENGTH).triu(1).bool()
    return (q @ k.mT / 8**0.5).masked_fill(later, -torch.inf)


@torch.no_grad()
def test_cope():
    cope, theirs = encoding_of({"name": "cope", "positions": 20}), xt.CoPE(8, 2, 20)
    theirs.pos_emb.copy_(cope.table[1])
    q, k, v = torch.randn(3, 2, 2, LENGTH, 8)
    expected = (masked_logits(q, k) + theirs(q, masked_logits(q, k))).softmax(-1) @ v
    close(posx.attend(q, k, v, cope, 1, block_size=30), expected, 1e-4)


@torch.no_grad()
def test_pope():
    pope, theirs = encoding_of("pope"), xt.PolarEmbedding(8, 2)
    theirs.learned_bias.copy_(pope.delta[1])
    (q, k, v), (angles, bias) = torch.randn(3, 2, 2, LENGTH, 8), theirs(torch.arange(LENGTH))
    logits = masked_logits(
        xt.apply_polar_pos_emb(q, angles), xt.apply_polar_pos_emb(k, angles, bias)
    )
    close(posx.attend(q, k, v, pope, 1), logits.softmax(-1) @ v, 1e-4)


@pytest.mark.parametrize(
    ("keys", "scale"), [(1, 1), (7, 0), (200, 1), (200, 50), (2**20, 0.3), (2**20, 0.01)]
)
def test_entmax_and_its_gradient(keys, scale):
    logits, direction = (scale * torch.randn(3, keys)).requires_grad_(), torch.randn(3, keys)
    ours, theirs = entmax(logits), entmax15(logits.double())
    close(ours, theirs)
    close(ours.sum(-1), [1, 1, 1], 1e-4)
    gradients = [torch.autograd.grad((w * direction).sum(), logits)[0] for w in (ours, theirs)]
    close(*gradients, 1e-4)


def test_entmax_as_an_option():
    q, k, v = torch.randn(3, 2, 2, LENGTH, 8)
    expected = entmax15(masked_logits(q, k).clamp(min=-1e4)) @ v
    close(posx.attend(q, k, v, encoding_of({"name": "nope", "entmax": 1.5})), expected, 1e-4)
