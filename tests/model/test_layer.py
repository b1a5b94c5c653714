"""posx.Attention and posx.Cache."""

from copy import deepcopy
from itertools import cycle
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import posx
from posx.encodings import ENCODINGS
from posx.encodings.plan import layer_plans
from posx.model.attention.reference import attend_plainly, open_block
from posx.model.build import new_model
from posx.study import load_study
from tests.helpers import SPECS, close, documented

WINDOWED = [{"name": name, "window": 4} for name in ENCODINGS if name not in ("mix", "gated_delta")]
OPTIONS = {"canon": True, "gate": True, "sink": True, "qk_norm": True}
# It reads earlier keys, inputs and tokens, and declares nothing.
UNAWARE = """
import torch
import torch.nn.functional as F
import posx

class Unaware(posx.Encoding):
    def embed_tokens(self, x, positions, tokens):
        return x + (tokens == 1).cumsum(1)[..., None] / 9

    def before_sublayer(self, x, layer, sublayer):
        return x + x.cumsum(1) / 9

    def query_key(self, block):
        return block.q, block.k + F.pad(block.k, (0, 0, 1, -1))

    def score(self, block):
        return block.inputs.cumsum(1)[:, None, None, block.keys, 0].sin()

    def adjust_output(self, block, output):
        return output * block.v.cumsum(2)[:, :, block.queries].cos()
"""
RUNNING_MEAN = """
import torch
import posx

class RunningMean(posx.Encoding):
    def replace_attention(self, block):
        return (block.q * block.v).cumsum(2) / torch.arange(1, block.v.shape[2] + 1)[:, None]
"""
PLUGINS = ["./unaware.py", {"name": "./unaware.py", "window": 4}, "./mean.py"]


@pytest.fixture(autouse=True)
def plugins(isolated):
    Path("unaware.py").write_text(UNAWARE)
    Path("mean.py").write_text(RUNNING_MEAN)


def shaken(module):
    """A table of zeros would pass anything."""
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if "encoding" in name or "sink" in name:
                parameter.add_(0.3 * torch.randn_like(parameter))
    return module.eval()


def layer_of(spec, **options):
    return shaken(posx.Attention(32, 4, spec, 32, separators=[1], **{"kv_heads": 2, **options}))


def model_of(spec, **model):
    config = {"recipe": 2, "encoding": spec, "model": {"width": 16, "heads": 2, **model}}
    return shaken(new_model(load_study({**config, "train": {"length": 16}}).cells[0]))


def example(batch=3, length=24):
    return torch.randn(batch, length, 32), torch.randint(6, (batch, length))


def in_chunks(forward, length, sizes):
    cache, outputs, start = posx.Cache(), [], 0
    for size in cycle(sizes):
        if start >= length:
            return torch.cat(outputs, dim=1)
        outputs.append(forward(slice(start, start := start + size), cache))


@pytest.mark.parametrize("spec", [*SPECS, *WINDOWED, *PLUGINS], ids=str)
@torch.no_grad()
def test_decoding_gives_the_logits_of_one_pass(spec):
    model, tokens = model_of(spec), torch.randint(8, (2, 40))
    for sizes in ([1], [11, 1, 3]):
        found = in_chunks(lambda part, cache: model(tokens[:, part], cache=cache), 40, sizes)
        close(found, model(tokens), 1e-4)


@pytest.mark.parametrize(
    ("spec", "method"),
    [
        *(("rope", method) for method in ("linear", "ntk", "yarn", "rerope", "window")),
        *(("learned", method) for method in ("clamp", "interpolate", "window")),
        ({"name": "mix", "parts": ["conv", "rope", "alibi"]}, "rerope"),
        ({"name": "mix", "parts": ["conv", "rope", "path"]}, "window"),
    ],
)
@torch.no_grad()
def test_decoding_under_an_extension(spec, method):
    model, tokens = model_of(spec, **OPTIONS), torch.randint(8, (2, 40))
    model.encoding = model.encoding.extended(method, 40)
    found = in_chunks(lambda part, cache: model(tokens[:, part], cache=cache), 40, [5, 1, 1])
    close(found, model(tokens), 1e-4)


@pytest.mark.parametrize("own_ids", [False, True])
@pytest.mark.parametrize("spec", [*SPECS, *PLUGINS], ids=str)
@torch.no_grad()
def test_padding_changes_no_real_token(spec, own_ids):
    layer, (x, tokens) = layer_of(spec, canon=own_ids), example(4, 14)
    mask = torch.ones(4, 14, dtype=torch.bool)
    mask[0, :6] = mask[1, 9:] = mask[2, ::3] = False
    x[~mask], ids = torch.nan, (2 * mask.cumsum(1)).masked_fill(~mask, -7)

    def forward(part, cache, rows=slice(None), padded=True):
        given = {
            "tokens": tokens,
            "mask": mask if padded else None,
            "positions": ids if own_ids else None,
        }
        given = {key: None if x is None else x[rows][:, part] for key, x in given.items()}
        return layer(x[rows][:, part], cache=cache, **given)

    for found in (forward(slice(None), None), in_chunks(forward, 14, [4, 1, 1])):
        assert not found[~mask].any()
        for row in range(4):
            close(found[row, mask[row]], forward(mask[row], None, [row], padded=False)[0], 1e-4)


@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_gradients_are_the_reference_attentions(spec):
    layer, (x, tokens) = layer_of(spec, embed_input=False), example()
    leaves, own = [x.requires_grad_(), *layer.parameters()], layer_plans(layer.encoding)[0]
    q, k, v = (
        f(x).view(3, 24, -1, 8).transpose(1, 2) for f in (layer.query, layer.key, layer.value)
    )
    k, v = k[:, [0, 0, 1, 1]], v[:, [0, 0, 1, 1]]
    block = open_block(q, k, own, inputs=x, v=v, tokens=tokens)
    mixed = own.encoding.adjust_output(block, attend_plainly(block, v, own))
    outputs = [
        layer.output(mixed.transpose(1, 2).flatten(2)),
        layer(x, tokens=tokens),
        in_chunks(lambda part, c: layer(x[:, part], tokens=tokens[:, part], cache=c), 24, [9, 1]),
    ]
    direction = torch.randn_like(x)
    expected, *others = (
        (y, *torch.autograd.grad(y, leaves, direction, materialize_grads=True)) for y in outputs
    )
    for found in others:
        for ours, theirs in zip(found, expected, strict=True):
            close(ours, theirs, 2e-4)


@pytest.mark.parametrize("spec", ["rope", "alibi", "t5", "fox", "path", "conv", "shaw"])
@torch.no_grad()
def test_a_windowed_layer_keeps_only_its_window(spec):
    layer, cache, sizes = layer_of({"name": spec, "window": 8}), posx.Cache(), set()
    for length in (300, *[1] * 40, 200):
        layer(torch.randn(1, length, 32), cache=cache)
        sizes.add(cache.nbytes)
    assert max(sizes) < 40 * 4 * 3 * 32  # 40 tokens' keys, values and inputs


@torch.no_grad()
def test_the_cache_keeps_only_the_key_value_heads():
    sizes = []
    for kv_heads in (4, 1):
        layer_of("rope", kv_heads=kv_heads)(example()[0], cache=(cache := posx.Cache()))
        sizes.append(cache.nbytes)
    assert sizes[0] == 4 * sizes[1]


@torch.no_grad()
def test_a_copy_of_a_cache_goes_on_apart_and_ids_go_on_from_the_last():
    layer, (x, _), cache = layer_of("rope"), example(), posx.Cache()
    ids = torch.cat([torch.arange(10), 50 + torch.arange(14)])
    layer(x[:, :10], cache=cache)
    layer(x[:, 10:20], positions=ids[10:20], cache=cache)
    branch = deepcopy(cache)
    layer(-x[:, 20:], cache=cache)
    close(layer(x[:, 20:], cache=branch), layer(x, positions=ids)[:, 20:])


@pytest.mark.parametrize("name", ["sinusoidal", "learned", "conv", "binary"])
@torch.no_grad()
def test_an_encoding_of_the_embeddings_takes_effect(name):
    layer, (x, _) = layer_of(name), example()
    apart = posx.Attention(32, 4, layer.encoding, kv_heads=2, embed_input=False)
    apart.load_state_dict(layer.state_dict())
    close(apart.embed(x), layer.encoding.embed(x, torch.arange(24)))
    close(apart(apart.embed(x)), layer(x))
    assert (apart(x) - layer(x)).abs().max() > 0.01


@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_it_is_an_ordinary_module(spec):
    layer, (x, tokens) = layer_of(spec, gate=True), example()
    twin = layer_of(spec, gate=True)
    twin.load_state_dict(layer.state_dict())
    state, exact = torch.get_rng_state(), layer(x, tokens=tokens)
    assert torch.equal(twin(x, tokens=tokens), exact)
    assert torch.equal(deepcopy(layer)(x, tokens=tokens), exact)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        rough = in_chunks(lambda p, c: layer(x[:, p], tokens=tokens[:, p], cache=c), 24, [20, 1])
    assert rough.dtype == torch.bfloat16 and (rough - exact).norm() < 0.03 * exact.norm()
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.slow
@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_it_compiles(spec):
    torch.compiler.reset()
    layer, (x, tokens) = layer_of(spec), example()
    given = {"tokens": tokens, "mask": tokens > 0}
    whole = spec in ("rope", "alibi", "t5", "learned")
    close(torch.compile(layer, backend="eager", fullgraph=whole)(x, **given), layer(x, **given))


def test_canon_is_a_depthwise_convolution_and_the_gate_a_sigmoid():
    layer, (x, _) = layer_of("nope", canon=True, gate=True, kv_heads=4), example()

    def canon(index, x):
        taps = layer.canon[index].taps.permute(2, 1, 0)
        return x + F.conv1d(F.pad(x.mT, (3, 0)), taps, groups=32).mT

    h = canon(0, x)
    q, k, v = (
        canon(n, linear(h)).view(3, 24, 4, 8).transpose(1, 2)
        for n, linear in enumerate((layer.query, layer.key, layer.value), 1)
    )
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
    close(layer(x), layer.output(mixed * layer.gate(h).sigmoid()))


@pytest.mark.slow
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", ["nope", "alibi"])
def test_the_sink_is_that_of_gpt_oss_and_stays_fused(name, training, monkeypatch):
    from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

    layer, (x, _), calls = layer_of(name, sink=True), example(), []
    q, k, v = (
        f(x).view(3, 24, -1, 8).transpose(1, 2) for f in (layer.query, layer.key, layer.value)
    )
    back = torch.arange(24)[:, None] - torch.arange(24)
    slopes = 2.0 ** -torch.tensor([2, 4, 6, 8])[:, None, None] * (name == "alibi")
    mask = (-slopes * back).masked_fill(back < 0, -torch.inf)[None]
    module = SimpleNamespace(num_key_value_groups=2, sinks=layer.sink, training=False)
    expected = layer.output(eager_attention_forward(module, q, k, v, mask, 8**-0.5)[0].flatten(2))

    fused = F.scaled_dot_product_attention
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda *a, **k: calls.append(1) or fused(*a, **k)
    )
    with torch.set_grad_enabled(training):
        close(found := layer(x), expected)
    assert calls or (training and name == "alibi")  # the CPU's kernel has no gradient for a mask
    if training:
        close(
            *(torch.autograd.grad(y.square().sum(), layer.sink)[0] for y in (found, expected)), 1e-4
        )


X = torch.zeros(2, 5, 32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: posx.Attention(32, 5, "rope", 8), "5 does not divide width 32"),
        (lambda: posx.Attention(32, 4, "rope", 8, kv_heads=3), "3 does not divide the 4 heads"),
        (lambda: posx.Attention(32, 0, "rope", 8), "heads: expected a whole number"),
        (lambda: posx.Attention(32, 4, "rop", 8), "did you mean 'rope'"),
        (lambda: posx.Attention(32, 4, "t5"), "train_length"),
        (
            lambda: posx.Attention(64, 4, posx.build_encoding("t5", 32, 4, 2, 8)),
            "built for width 32",
        ),
        (lambda: layer_of("stick_breaking", sink=True), "softmax is replaced"),
        (lambda: layer_of({"name": "./mean.py", "window": 3}), "has no window"),
        (lambda: layer_of("rope")(X[0]), r"expected x \[B, T, 32\]"),
        (lambda: layer_of("rope")(X, mask=torch.ones(2, 9) > 0, cache=posx.Cache()), "new tokens"),
        (lambda: layer_of("rope")(X, mask=torch.zeros(2, 5)), "True on real tokens"),
        (lambda: layer_of("rope")(X, positions=torch.rand(5)), "whole numbers"),
        (lambda: layer_of("learned")(torch.zeros(1, 33, 32)), "positions 0 to 31"),
        (lambda: layer_of("learned")(X, positions=30 + torch.arange(5)), "positions 0 to 31"),
        (lambda: layer_of("learned").embed(X), "embed_input=False"),
        (lambda: layer_of("./unaware.py")(X), "pass tokens="),
        (lambda: layer_of({"name": "rope", "randomized": 64})(X), "pass positions="),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(posx.PosxError, match=message):
        call()


def test_a_cache_from_another_batch_is_refused():
    layer, cache = layer_of("rope"), posx.Cache()
    layer(X, cache=cache)
    with pytest.raises(posx.PosxError, match="holds a batch of 2, and x has 1"):
        layer(X[:1], cache=cache)


@pytest.mark.parametrize("training", [False, True])
def test_attend_takes_fewer_key_value_heads(training):
    q, k, v = torch.randn(2, 4, 9, 8), *torch.randn(2, 2, 1, 9, 8)
    encoding = posx.build_encoding("alibi", 32, 4, 1, 8)
    with torch.set_grad_enabled(training):
        close(
            posx.attend(q, k, v, encoding), posx.attend(q, k.expand_as(q), v.expand_as(q), encoding)
        )


@pytest.mark.parametrize(
    ("spec", "message"),
    [("path", "inputs .* for all T = 9"), ({"name": "rope", "randomized": 64}, "pass positions=")],
)
def test_attend_refuses_what_it_would_get_wrong(spec, message):
    (q, k, v), encoding = torch.randn(3, 1, 4, 9, 8), posx.build_encoding(spec, 32, 4, 1, 8)
    with pytest.raises(posx.PosxError, match=message):
        posx.attend(q[:, :, -1:], k, v, encoding, inputs=X[:1, :1] if spec == "path" else None)


@pytest.mark.parametrize("queries", [700, 300, 1])
@torch.no_grad()
def test_rerope_is_fused_and_matches_the_reference(queries, monkeypatch):
    encoding = posx.build_encoding("rope", 16, 2, 1, 600).extended("rerope", 700)
    q, k, v = torch.randn(3, 2, 2, 700, 8)
    expected = attend_plainly(open_block(q, k, encoding.plans[0]), v, encoding.plans[0])[
        :, :, -queries:
    ]
    monkeypatch.setattr(torch, "where", None)  # which only the explicit product calls
    close(posx.attend(q[:, :, -queries:], k, v, encoding), expected, 1e-4)


@pytest.mark.slow
def test_the_docs_gpt_learns_and_generates_from_a_padded_batch(capsys):
    code = documented("layer.md", "gpt.py")
    exec(code, {})
    assert capsys.readouterr().out == "[[4, 5, 6, 7], [11, 2, 4, 6]]\n"
    assert code.endswith("# [[4, 5, 6, 7], [11, 2, 4, 6]]\n")


def test_the_docs_layers_share_an_encoding():
    exec(documented("layer.md", "shared.py"), names := {})
    layer, x = names["layers"][1], torch.randn(1, 9, 64)
    extended, layer.encoding = layer(x), names["rope"]
    assert not torch.allclose(extended, layer(x))
