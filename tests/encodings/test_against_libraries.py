"""torch, transformers and x-transformers as oracles. Nothing is downloaded."""

import pytest
import torch
from transformers import GPTNeoXConfig, LlamaConfig
from transformers.models.bloom.modeling_bloom import build_alibi_tensor
from transformers.models.gpt_neox import modeling_gpt_neox as neox
from transformers.models.llama import modeling_llama as llama
from transformers.models.t5.modeling_t5 import T5Attention
from x_transformers import x_transformers as xt

from posx.model.reference import open_block
from tests.helpers import close, encoding_of

LENGTH = 200


def bias_of(encoding, inputs=None):
    x = torch.zeros(1, encoding.sizes.heads, LENGTH, encoding.sizes.head_width)
    return encoding.score(open_block(x, x, encoding, inputs=inputs))[0].tril()


def rotated(encoding, q, k):
    block = open_block(q, k, encoding)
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


@pytest.mark.parametrize(("kernel", "length"), [(2, LENGTH), (8, LENGTH), (8, 3)])
def test_conv(kernel, length):
    conv, x = encoding_of({"name": "conv", "kernel": kernel}), torch.randn(2, length, 16)
    theirs = torch.conv1d(x.mT, conv.filters.mT / (16 * kernel) ** 0.5, padding=kernel - 1)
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
