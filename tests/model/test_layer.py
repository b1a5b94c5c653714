"""posx.Attention and posx.Cache."""

import io
import pickle
import random
import sys
from copy import deepcopy
from functools import partial
from itertools import cycle
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounter
from torch.utils.checkpoint import checkpoint

import posx
from posx.encodings import ENCODINGS
from posx.encodings.plan import layer_plans
from posx.model.attention.reference import attend_plainly, open_block
from posx.model.build import new_model
from posx.study import load_study
from tests.helpers import MIX, REPLACING, SPECS, close, documented, encoding_of, python

WINDOWED = [{"name": name, "window": 4} for name in ENCODINGS if name not in ("mix", *REPLACING)]
OPTIONS = {"canon": True, "gate": True, "sink": True, "qk_norm": True}
# It reads earlier keys, inputs and tokens, and declares nothing.
UNAWARE = """
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounter
from torch.utils.checkpoint import checkpoint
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


@pytest.mark.parametrize("spec", ["learned", *REPLACING, MIX, *PLUGINS], ids=str)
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


def alone(layer, x, real, **given):
    """Each row's real tokens as an example of their own, with 0 on the rest."""
    out = torch.zeros_like(x)
    for row, kept in enumerate(real):
        if kept.any():
            own = {name: values[row, kept][None] for name, values in given.items()}
            out[row, kept] = layer(x[row, kept][None], **own)[0]
    return out


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


@pytest.mark.parametrize("seed", [1, *(pytest.param(n, marks=pytest.mark.slow) for n in (0, 2, 3))])
@pytest.mark.parametrize("spec", [*SPECS, *WINDOWED, *PLUGINS], ids=str)
@torch.no_grad()
def test_any_use_of_a_cache_gives_what_full_passes_give(spec, seed):
    draw = random.Random(f"{spec}{seed}")
    torch.manual_seed(draw.randrange(2**31))
    layer = shaken(posx.Attention(32, 4, spec, 512, kv_heads=2, separators=[1], canon=seed == 1))
    # This one takes sines of long sums, which float32 rounds differently in each order.
    dtype = torch.float64 if spec == "./unaware.py" else torch.float32
    layer = layer.to(dtype)
    cache = posx.Cache()
    history = {"x": torch.zeros(3, 0, 32, dtype=dtype), "mask": torch.zeros(3, 0, dtype=torch.bool)}
    history["tokens"] = torch.zeros(3, 0, dtype=torch.long)
    if seed % 2:
        history["positions"] = history["tokens"]
    for action in [
        "pad",
        *draw.choices("step step pad long reorder rewind copy".split(), k=14),
        "step",
    ]:
        batch, length = history["mask"].shape
        if action == "reorder":
            rows = torch.randint(batch, (draw.randint(2, 4),))
            cache.reorder(rows)
            history = {name: values[rows] for name, values in history.items()}
        elif action == "rewind":
            count = min(length, draw.choice([1, 3, 25]))
            try:
                cache.rewind(count)
            except posx.PosxError:
                assert spec in REPLACING or length > 16
            else:
                history = {name: values[:, : length - count] for name, values in history.items()}
        elif action == "copy":
            cache = draw.choice([deepcopy, through_a_file])(cache)
        else:
            count = {"step": 1, "pad": draw.choice([1, 4, 9]), "long": 30}[action]
            x, tokens = example(batch, count)
            mask = torch.rand(batch, count + 1) < (1 if action == "step" else 0.7)
            mask = mask[:, 1:]  # a view, as a caller's slice is
            x[~mask] = torch.nan
            ids = torch.randint(400, (batch, count)).masked_fill(~mask, -7)
            new = {"x": x.to(dtype), "mask": mask, "tokens": tokens, "positions": ids}
            found = layer(**{name: new[name] for name in history}, cache=cache)
            history = {name: torch.cat([history[name], new[name]], 1) for name in history}
            others = {name: history[name] for name in history.keys() - {"x", "mask"}}
            close(found, alone(layer, history["x"], history["mask"], **others)[:, -count:], 2e-4)
    close(layer(**history), alone(layer, history["x"], history["mask"], **others), 2e-4)


@pytest.mark.parametrize("spec", [*SPECS, *PLUGINS], ids=str)
def test_each_packed_document_gives_what_it_gives_alone(spec):
    layer = layer_of(spec, canon=True)
    x, tokens = example(2, 14)
    # An id that comes back starts another document, and padding splits none.
    documents = torch.tensor(
        [[5, 5, 5, 5, 5, 5, 5, 9, 5, 5, 2, 3, 3, 3], [3, 3, 0, 3, 4, *[7] * 9]]
    )
    numbered = torch.tensor(
        [[0, 0, 0, 0, 0, 0, 0, 1, 2, 2, 3, 4, 4, 4], [0, 0, -1, 0, 1, *[2] * 9]]
    )
    leaves = [x.requires_grad_(), *layer.parameters()]
    packed = layer(x, tokens=tokens, documents=documents, mask=documents > 0)
    apart = sum(alone(layer, x, numbered == n, tokens=tokens) for n in range(5))
    close(packed, apart, 1e-4)
    direction = torch.randn_like(x)
    ours, theirs = (
        torch.autograd.grad(y, leaves, direction, materialize_grads=True) for y in (packed, apart)
    )
    for our, their in zip(ours, theirs, strict=True):
        close(our, their, 2e-4)


@torch.no_grad()
def test_packed_documents_each_start_a_learned_table_again():
    layer = layer_of("learned", embed_input=False)
    x, _ = example(1, 60)
    embedded = layer.embed(x, documents=torch.arange(60)[None] // 30)
    close(embedded[0], (x.view(2, 30, 32) + layer.encoding.table[:30]).flatten(0, 1))


@pytest.mark.parametrize("name", ["rope", "alibi", "t5"])
@torch.no_grad()
def test_a_padded_batch_decodes_in_one_call(name, monkeypatch):
    layer = layer_of(name)
    x, _ = example(5, 9)
    cache = posx.Cache()
    kernel = Mock(wraps=F.scaled_dot_product_attention)
    monkeypatch.setattr(F, "scaled_dot_product_attention", kernel)
    layer(x, mask=torch.arange(9) >= torch.arange(5)[:, None], cache=cache)
    layer(x[:, :1], cache=cache)
    layer(x[:, :3], cache=cache)
    assert kernel.call_count == 3


@pytest.mark.parametrize("spec", ["gated_delta", {"name": "rope", "window": 4}])
@torch.no_grad()
def test_a_rewind_that_is_refused_leaves_the_cache_as_it_was(spec):
    first = layer_of("rope")
    second = layer_of(spec)
    x, _ = example(2, 61)
    cache = posx.Cache()
    second(first(x[:, :60], cache=cache), cache=cache)
    with pytest.raises(posx.PosxError, match="can't rewind 17"):
        cache.rewind(17)
    close(second(first(x[:, 60:], cache=cache), cache=cache), second(first(x))[:, 60:])


@torch.no_grad()
def test_a_saved_cache_serves_the_model_rebuilt_from_its_weights_and_no_other():
    def run(layers, x, cache=None):
        return layers[1](layers[0](x, cache=cache), cache=cache)

    layers, rebuilt, other = (torch.nn.ModuleList([layer_of("t5"), layer_of("t5")]) for _ in "abc")
    rebuilt.load_state_dict(layers.state_dict())
    x, _ = example()
    cache = posx.Cache()
    run(layers, x[:, :20], cache)
    expected = run(layers, x)[:, 20:]
    close(run(rebuilt, x[:, 20:], through_a_file(cache)), expected)
    twins, twin_cache = pickle.loads(pickle.dumps((layers, cache)))
    close(run(twins, x[:, 20:], twin_cache), expected)
    with pytest.raises(posx.PosxError, match="other weights"):
        run(other, x[:, 20:], through_a_file(cache))
    with pytest.raises(posx.PosxError, match="has not seen the cache's earlier tokens"):
        run(rebuilt, x[:, 20:], cache)
    layers[0](x[:, 20:], cache=cache)
    with pytest.raises(posx.PosxError, match="have seen different tokens"):
        run(layers, x[:, 20:], cache)


def test_a_cache_is_refused_under_another_encoding_and_under_checkpointing():
    layer = layer_of("rope")
    x, _ = example()
    cache = posx.Cache()
    with pytest.raises(posx.PosxError, match="activation checkpointing"):
        checkpoint(layer, x, cache=cache, use_reentrant=False).sum().backward()
    layer.encoding = layer.encoding.extended("yarn", 128)
    for given in (cache, deepcopy(cache)):
        with pytest.raises(posx.PosxError, match=r"encoding has changed|other weights or settings"):
            layer(x, cache=given)


@pytest.mark.parametrize("spec", ["rope", "shaw", "conv", *REPLACING])
@pytest.mark.parametrize("prompt_in_bf16", [False, True])
@torch.no_grad()
def test_a_step_may_have_another_precision_than_the_prompt(spec, prompt_in_bf16):
    layer = layer_of(spec, canon=True)
    x, _ = example()
    cache = posx.Cache()
    with torch.autocast("cpu", torch.bfloat16, enabled=prompt_in_bf16):
        layer(x[:, :23], cache=cache)
    with torch.autocast("cpu", torch.bfloat16, enabled=not prompt_in_bf16):
        found = layer(x[:, 23:], cache=cache)
    exact = layer(x)[:, 23:]
    with torch.autocast("cpu", torch.bfloat16):
        rounded = layer(x)[:, 23:]
    assert (found - exact).norm() < 2 * (rounded - exact).norm()


@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_heads_of_any_width_train_with_dropout_under_checkpointing(spec):
    dropout = 0 if spec in REPLACING else 0.3
    options = {"head_width": 12, "dropout": dropout, "gate": True, "canon": True}
    layer = posx.Attention(32, 3, spec, 32, separators=[1], **options)
    assert layer.query.weight.shape == (36, 32)
    x, tokens = example()
    given = {"tokens": tokens, "documents": tokens.cumsum(1) // 20}
    gradients = []
    for run in (layer, partial(checkpoint, layer, use_reentrant=False)):
        torch.manual_seed(0)
        y = run(x.requires_grad_(), **given)
        gradients.append(torch.autograd.grad(y.square().sum(), x)[0])
    close(*gradients)
    assert torch.allclose(y, layer.eval()(x, **given)) == (not dropout)


@pytest.mark.parametrize("spec", ["nope", "alibi", "t5", {"name": "rope", "entmax": 1.5}], ids=str)
@pytest.mark.parametrize("gradients", [False, True])
def test_dropout_drops_weights_and_keeps_their_mean(spec, gradients):
    layer = posx.Attention(8, 1, spec, 16, dropout=0.25)
    x = torch.randn(1, 4, 8)
    with torch.set_grad_enabled(gradients):
        draws = layer(x.expand(8000, -1, -1))
    # The first query has one key, of weight 1.
    assert (draws[:, 0] == 0).all(-1).float().mean().item() == pytest.approx(0.25, abs=0.025)
    close(draws.mean(0), layer.eval()(x)[0], 0.03)


OWN_TABLES = [*SPECS, {"name": "fox", "layers": [0, 3], "log_scale": True}, "./head_gate.py"]
OWN_TABLES.append({"name": "mix", "parts": ["learned", {"name": "gated_delta", "layers": [1, 2]}]})


@pytest.mark.parametrize("spec", OWN_TABLES, ids=str)
def test_a_layer_holds_only_its_own_tables_and_loads_a_state_that_has_all(spec):
    Path("head_gate.py").write_text(documented("plugins.md", "head_gate.py"))
    shared = posx.build_encoding(spec, 32, 4, 4, 32, separators=[1])
    with_all = shaken(posx.Attention(32, 4, shared, layer=3))
    layer = posx.Attention(32, 4, spec, 32, layer=3, separators=[1])
    layer.load_state_dict(with_all.state_dict())
    layer.load_state_dict(deepcopy(layer).state_dict())
    x, tokens = example()
    y = layer(x, tokens=tokens)
    close(y, with_all(x, tokens=tokens))
    y.sum().backward()
    assert all(parameter.grad is not None for parameter in layer.parameters())
    if spec in ("shaw", "fire", "path", "./head_gate.py"):
        sizes = [sum(p.numel() for p in e.parameters()) for e in (layer.encoding, shared)]
        assert 4 * sizes[0] == sizes[1]


DISTRIBUTED = """
import copy, os, torch, posx
from torch import distributed, nn
from posx.encodings import ENCODINGS

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        names = [name for name in ENCODINGS if name != "mix"]
        own = [posx.Attention(8, 2, name, 16, layer=2, separators=[1]) for name in names]
        shared = posx.build_encoding({"name": "fire", "layers": [1]}, 8, 2, 2, 16)
        self.layers = nn.ModuleList(own + [posx.Attention(8, 2, shared, layer=n) for n in (0, 1)])

    def forward(self, x, tokens):
        documents = tokens.cumsum(1) // 9
        return sum(layer(x, tokens=tokens, documents=documents) for layer in self.layers)

torch.set_num_threads(1)
torch.manual_seed(0)
single = Model()
x, tokens = torch.randn(2, 12, 8), torch.randint(4, (2, 12))
child = os.fork()
rank = int(child == 0)
distributed.init_process_group("gloo", f"file://{os.getcwd()}/meeting", rank=rank, world_size=2)
parallel = nn.parallel.DistributedDataParallel(copy.deepcopy(single))
for _ in range(2):  # an unused parameter stops the second step
    parallel(x[rank, None], tokens[rank, None]).square().mean().backward()
    single(x, tokens).square().mean().backward()
distributed.barrier()
if rank:
    os._exit(0)
os.waitpid(child, 0)
pairs = zip(parallel.parameters(), single.parameters())
print(max((a.grad - b.grad).abs().max().item() for a, b in pairs if a.requires_grad))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it forks, and names Linux's loopback device")
def test_two_processes_get_the_gradients_of_one(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert float(python(DISTRIBUTED)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("spec", ["rope", "alibi", "t5", "learned", MIX], ids=str)
def test_it_trains_under_compile_with_two_graphs_for_any_length(spec):
    torch.compiler.reset()
    layer = shaken(posx.Attention(32, 4, spec, 700, kv_heads=2)).train()
    counter = CompileCounter()
    compiled = torch.compile(layer, backend=counter, fullgraph=True)
    for length in [*range(13, 29, 2), 200, 700]:
        x, tokens = example(2, length)
        given = {"tokens": tokens, "mask": tokens > 0}
        ours, theirs = (
            torch.autograd.grad(run(x.requires_grad_(), **given).square().sum(), x)[0]
            for run in (compiled, layer)
        )
        close(ours, theirs, 1e-4)
    assert counter.frame_count <= 2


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
@torch._dynamo.config.patch(fail_on_recompile_limit_hit=True)
def test_packed_documents_and_a_cache_stay_within_the_compilers_limit_of_graphs():
    torch.compiler.reset()
    layer = layer_of("alibi")
    compiled = torch.compile(layer, backend="eager")
    cache = posx.Cache()
    for length in range(20, 80, 5):
        x, tokens = example(2, length)
        documents = (tokens == 0).cumsum(1)
        close(compiled(x, documents=documents), layer(x, documents=documents))
    close(torch.cat([compiled(part, cache=cache) for part in x.split(7, 1)], 1), layer(x))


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
        (lambda: layer_of("rope", dropout=1), "dropout: expected a share"),
        (lambda: layer_of("gated_delta", dropout=0.1), "it has no weights"),
        (lambda: setattr(layer_of("alibi"), "encoding", encoding_of("alibi", 32, 1)), "1 heads"),
        (lambda: layer_of("rope")(X, mask=torch.full((2, 5), 2)), "pass documents="),
        (lambda: layer_of("rope")(X, documents=X[..., 0].long(), cache=posx.Cache()), "one doc"),
        (lambda: layer_of("rope")(X, documents=[0, 0, 1, 1, 1]), "to be a tensor"),
        (lambda: posx.attend(*torch.zeros(3, 1, 9, 2, 8), encoding_of("alibi")), "heads before"),
        (lambda: posx.Cache().rewind(1), "can rewind 0 to 0"),
        (lambda: posx.Cache().reorder(torch.tensor([True, False])), "row numbers"),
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


def test_a_t5_table_never_loads_under_other_buckets():
    def layer(**options):
        return posx.Attention(32, 4, {"name": "t5", **options}, 512)

    trained = layer(max_distance=256, buckets=32)
    assert trained.encoding.table.shape == layer().encoding.table.shape
    recorded = trained.state_dict()
    unrecorded = {key: value for key, value in recorded.items() if key != "max_distances"}
    x = torch.randn(1, 300, 32)
    for state in (recorded, unrecorded):
        with pytest.raises(posx.PosxError, match="max_distance"):
            layer().load_state_dict(state)
        again = layer(max_distance=256, buckets=32)
        again.load_state_dict(state)
        close(again(x), trained(x))
    layer().load_state_dict(layer().state_dict())
