from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import posx
from posx.encodings.plan import layer_plans
from posx.model.attention import fast_paths
from posx.model.attention.reference import attend_plainly, open_block
from posx.model.build import new_model
from posx.study import load_study
from tests.helpers import REPLACING, SIX, SPECS, close, encoding_of, python

SHAW = {"name": "shaw", "clip": 3}


def model_of(encoding, **model):
    config = load_study({"encoding": encoding, "model": {"width": 16, "heads": 2, **model}})
    return new_model(config.cells[0]).eval()


@pytest.mark.parametrize(
    ("path", "spec"),
    [
        *((fast_paths.in_blocks, name) for name in SPECS if name not in REPLACING),
        (fast_paths.on_named_keys, "coupled"),
        (fast_paths.on_named_keys, {"name": "coupled", "window": 5, "log_scale": True}),
        *(
            (fast_paths.on_strip, name)
            for name in ("nope", "rope", "alibi", "t5", "nape", "hard_alibi")
        ),
        (fast_paths.on_strip, {"name": "t5", "log_scale": True}),
        (fast_paths.on_strip, {"name": "alibi", "window": 5}),
        (fast_paths.on_strip, {"name": "rope", "window": 1}),
        (fast_paths.in_blocks, {"name": "path", "window": 70}),
        (fast_paths.in_band, SHAW),
        (fast_paths.in_band, {**SHAW, "log_scale": True}),
    ],
)
@pytest.mark.parametrize(
    ("length", "queries", "rows"), [(1, 1, 4), (7, 7, 3), (33, 10, 7), (129, 129, 50)]
)
def test_each_path_matches_the_reference(path, spec, length, queries, rows):
    whole = encoding_of(spec)
    encoding = layer_plans(whole)[1]
    q, k, v = (torch.randn(2, 2, n, 8, requires_grad=True) for n in (queries, length, length))
    inputs = torch.randn(2, length, 16, requires_grad=True)
    given = {"inputs": inputs, "tokens": torch.randint(9, (2, length))}
    leaves, direction = [q, k, v, inputs, *whole.parameters()], torch.randn_like(q)

    def outputs_and_gradients(attend):
        out = attend(open_block(q, k, encoding, **given), v, encoding)
        return out, *torch.autograd.grad(out, leaves, direction, materialize_grads=True)

    expected = outputs_and_gradients(attend_plainly)
    for ours, theirs in zip(outputs_and_gradients(partial(path, rows=rows)), expected, strict=True):
        close(ours, theirs, 1e-4)
    with torch.no_grad():
        close(path(open_block(q, k, encoding, **given), v, encoding, rows), expected[0])


@pytest.mark.parametrize("name", ["nope", "alibi", "t5", "hard_alibi", "shaw"])
@torch.no_grad()
def test_shortcuts_hold_across_the_kernels_own_tiles(name):
    encoding, (q, k, v) = encoding_of(name), 2 * torch.randn(3, 1, 2, 1300, 8)
    expected = attend_plainly(open_block(q, k, encoding.plans[0]), v, encoding.plans[0])
    close(posx.attend(q, k, v, encoding), expected, 1e-4)
    close(posx.attend(q[:, :, -651:], k, v, encoding), expected[:, :, -651:], 1e-4)


@pytest.mark.parametrize("training", [False, True])
def test_one_last_query_sees_every_key(training, device):
    zeros = torch.zeros(1, 1, 3, 1, device=device)
    v = torch.tensor([1.0, 2, 3], device=device).view(1, 1, 3, 1)
    with torch.set_grad_enabled(training):
        out = posx.attend(zeros[:, :, -1:], zeros, v, encoding_of("nope", 1, 1))
    assert out.item() == pytest.approx(2.0)


def test_causality_follows_token_order_and_not_position_ids():
    q, k, v = torch.randn(3, 1, 2, 5, 8)
    out = posx.attend(q, k, v, encoding_of("alibi"), positions=torch.tensor([9, 9, 3, 1, 0]))
    close(out[:, :, 0], v[:, :, 0])


def test_one_layer_of_nope_cannot_tell_the_order_of_earlier_tokens():
    tokens, shuffled = torch.tensor([[[5, 6, 7, 8, 9]], [[8, 5, 7, 6, 9]]])
    nope = model_of("nope", layers=1)
    close(nope(tokens)[0, -1], nope(shuffled)[0, -1])
    for name in SIX:
        model = model_of(name, layers=1)
        assert (model(tokens)[0, -1] - model(shuffled)[0, -1]).abs().max() > 1e-4


@pytest.mark.parametrize("name", SPECS, ids=str)
def test_computing_only_the_last_tokens_changes_nothing(name):
    model, tokens = model_of(name, qk_norm=True), torch.randint(60, (2, 40))
    close(model(tokens, last=7), model(tokens)[:, -7:])


@pytest.mark.parametrize("count", [2, 40])  # with many tokens, the first layer works by symbol
def test_the_model_is_a_plain_pre_norm_transformer(count):
    model, tokens = model_of("nope"), torch.randint(60, (count, 9))
    x, mask = model.embedding(tokens), torch.nn.Transformer.generate_square_subsequent_mask(9)
    for ours in model.layers:
        theirs = torch.nn.TransformerEncoderLayer(
            16, 2, 32, dropout=0, batch_first=True, norm_first=True, bias=False
        )
        theirs.self_attn.in_proj_weight.data = torch.cat(
            [x.weight for x in (ours.query, ours.key, ours.value)]
        )
        theirs.self_attn.out_proj.weight = ours.output.weight
        theirs.linear1, theirs.linear2 = ours.up, ours.down
        x = theirs(x, mask)
    actual, expected = model(tokens), model.head(model.final_norm(x))
    close(actual, expected)
    gradients = [
        torch.autograd.grad(y.square().mean(), model.embedding.weight) for y in (actual, expected)
    ]
    close(gradients[0][0], gradients[1][0])


class LargestAllocation(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        sizes = [x.untyped_storage().nbytes() for x in tree_leaves(result) if torch.is_tensor(x)]
        self.bytes = max([self.bytes, *sizes])
        return result


@pytest.mark.parametrize("name", SPECS, ids=str)
def test_scoring_makes_no_tensor_of_length_squared(name):
    spec, length = {"name": name, "hidden": 2} if name == "fire" else name, 4096
    model, tokens = model_of(spec, layers=1), torch.randint(60, (1, length))
    with torch.no_grad(), LargestAllocation() as largest:
        model(tokens)
    assert 0 < largest.bytes <= length**2 / 2  # an eighth of one head's scores in float32


def test_shaw_scores_32768_tokens_in_under_2_gb():
    peak = python(
        "import resource, sys, posx\n"
        "config = {'encoding': 'shaw', 'train': {'steps': 1}, 'eval': {'examples': 1}}\n"
        "posx.train(config, device='cpu')\n"
        "rows = posx.evaluate(lengths=32768, device='cpu')\n"
        "assert list(rows.status) == ['ok', 'ok']\n"
        "peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss\n"
        "print(peak * (1 if sys.platform == 'darwin' else 1024))"
    )
    assert int(peak) < 2e9


@pytest.mark.parametrize("name", SPECS, ids=str)
def test_the_count_of_parameters_that_limits_rest_on_is_the_real_one(name):
    config = load_study({"encoding": name, "model": {"layers": 3, "ff_ratio": 3}}).cells[0]
    real = sum(parameter.numel() for parameter in new_model(config).parameters())
    assert config.parameter_count == pytest.approx(real, rel=0.001)


@pytest.mark.parametrize("option", ["canon", "gate", "sink"])
def test_a_model_option_adds_the_parameters_that_are_counted_and_trains_them(option):
    config = load_study({"encoding": "alibi", "model": {option: True}}).cells[0]
    model = new_model(config)
    assert config.parameter_count == sum(parameter.numel() for parameter in model.parameters())
    model(torch.randint(60, (2, 90)), last=5).square().sum().backward()
    added = [p for name, p in model.named_parameters() if option in name]
    assert added and all(p.grad.any() for p in added)


@pytest.mark.parametrize("name", ["alibi", "nape"])
@pytest.mark.parametrize("strength", [1, 40])
@torch.no_grad()
def test_far_keys_are_left_out_only_where_no_content_could_bring_them_back(name, strength):
    encoding, (q, k, v) = encoding_of(name, 32, 4), torch.randn(3, 1, 4, 1500, 8)
    q[:, :, -1], k[:, :, 0] = strength, strength  # at 40, the last query wants the first key
    expected = attend_plainly(open_block(q, k, encoding.plans[0]), v, encoding.plans[0])
    close(posx.attend(q[:, :, 600:], k, v, encoding), expected[:, :, 600:], 1e-4)
    assert torch.allclose(expected[:, 0, -1], v[:, 0, 0]) == (strength == 40)
