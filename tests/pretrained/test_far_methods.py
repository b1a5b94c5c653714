"""The methods that move far tokens, against a plain loop, and how methods are written."""

import math
from pathlib import Path

import pytest
import torch

import posx
from posx.errors import InputError
from posx.study import load_study
from tests.helpers import close, tiny

L, T = 16, 70


def self_extend(near, group=None):
    def far(i, j, group):
        return i // group + near - near // group - j // group

    group = group or next(g for g in range(1, T + 1) if far(T - 1, 0, g) < L)
    return lambda i, j: i - j if i - j < near else far(i, j, group)


DISTANCES = [
    ("rerope", {}, lambda i, j: min(i - j, 8)),
    ("rerope", {"near": 3}, lambda i, j: min(i - j, 3)),
    ("self_extend", {}, self_extend(4)),
    ("self_extend", {"near": 15}, self_extend(15)),
    ("self_extend", {"near": 7, "group": 3}, self_extend(7, 3)),
    ("jet_long", {}, lambda i, j: i // 5 - j // 5),
    ("jet_long", {"near": 6}, lambda i, j: i - j if i - j < 6 else i // 5 - j // 5),
    ("window", {"size": 5}, lambda i, j: i - j if i - j < 5 else None),
    ("window", {"sinks": 3}, lambda i, j: min(i - j, L) if i - j < L or j < 3 else None),
]


def by_loop(q, k, v, distance):
    q, k = (torch.view_as_complex(x.unflatten(-1, (-1, 2))) for x in (q, k))
    rates = 10000 ** -(torch.arange(4) / 4)
    rows = []
    for i in range(T):
        keys = [j for j in range(i + 1) if distance(i, j) is not None]
        angles = torch.tensor([distance(i, j) for j in keys])[:, None] * rates
        products = q[..., i, None, :] * torch.exp(1j * angles) * k[..., keys, :].conj()
        weights = (products.real.sum(-1) / math.sqrt(8)).softmax(-1)
        rows.append(weights[..., None, :] @ v[..., keys, :])
    return torch.cat(rows, dim=-2)


@pytest.mark.parametrize(("method", "options", "distance"), DISTANCES)
def test_each_path_gives_what_a_plain_loop_gives(method, options, distance):
    encoding = posx.build_encoding("rope", 16, 2, 1, L).extended(method, T, **options)
    q, k, v = torch.randn(3, 2, 2, T, 8)
    expected = by_loop(q, k, v, distance)
    close(posx.attend(q, k, v, encoding), expected, 1e-4)
    with torch.no_grad():
        close(posx.attend(q, k, v, encoding, block_size=9), expected, 1e-4)
        close(posx.attend(q[:, :, -1:], k, v, encoding), expected[:, :, -1:], 1e-4)


@pytest.mark.parametrize(("method", "options"), [row[:2] for row in DISTANCES])
@pytest.mark.parametrize("own", [{}, {"window": 30}, {"log_scale": True}])
@torch.no_grad()
def test_decoding_gives_what_a_full_pass_gives(method, options, own):
    trained = posx.build_encoding({"name": "rope", **own}, 32, 4, 1, L)
    if "log_scale" in own and "sinks" in options:
        with pytest.raises(InputError, match="does not apply"):
            trained.extended(method, T, **options)
        return
    layer = posx.Attention(32, 4, trained.extended(method, T, **options), kv_heads=2)
    x = torch.randn(2, 45, 32)
    cache = posx.Cache()
    steps = [layer(part, cache=cache) for part in x.split([14, 1, 1, 1, 20, 1, 1, 5, 1], dim=1)]
    close(torch.cat(steps, dim=1), layer(x), 1e-4)


def names(extend, **more):
    return load_study({"encoding": "rope", "eval": {"extend": extend}, **more}).cells[0].eval.extend


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("yarn(factor=4),rerope", ["yarn(factor=4)", "rerope"]),
        ("YaRN (factor = 4.0) window(sinks=0)", ["yarn(factor=4)", "window"]),
        ([{"name": "yarn", "factor": [2, 2.5]}], ["yarn(factor=2)", "yarn(factor=2.5)"]),
        ("yarn(factor=[2,null]),ntk", ["yarn(factor=2)", "yarn", "ntk"]),
        ({"name": "jet_long", "near": "8"}, ["jet_long(near=8)"]),
        (["self_extend(group=4", "near=8)"], ["self_extend(near=8, group=4)"]),  # YAML's [a, b]
    ],
)
def test_each_way_to_write_a_method_gives_the_name_that_tables_print(written, read):
    assert names(written) == read == names(",".join(read))


@pytest.mark.parametrize(
    ("written", "advice"),
    [
        ("yarn(factr=4)", "did you mean 'factor'"),
        ("yarn(factor=0.5)", "factor: must be greater than or equal to 1"),
        ("yarn(factor=nan)", "factor"),
        ("yarn(factor=[])", "empty"),
        ("yarn(4)", "unknown option"),
        ("yarn(factor=4", "write options as in"),
        ("yarn(factor=[4)", "write options as in"),
        ("clamp(near=1)", "has none"),
        ("self_extend(near=64)", "below the training length, 64"),
        ([{"factor": 4}], "name each method"),
    ],
)
def test_a_bad_option_is_refused_with_its_cause(written, advice):
    with pytest.raises(InputError, match=f"eval.extend: .*{advice}"):
        names(written)


MINE = """
import posx

class Mine(posx.RoPE):
    class Options(posx.Options):
        strength: float = 1

    def rates_and_gain(self, device):
        rates, gain = super().rates_and_gain(device)
        return rates / self.options.strength, gain
"""


@pytest.mark.slow
def test_options_reach_a_tiny_run_from_the_command_line_and_are_stored(cli):
    Path("mine.py").write_text(MINE)
    run = posx.train(tiny(), {"encoding": "rope"}).path[0]
    methods = "./mine.py(strength=[1,3]),linear(factor=3),window(sinks=2),self_extend,llama3"
    rows = cli("eval", run, "--lengths", "0.5x,2x", "--extend", methods, "--json").json
    assert {row["status"] for row in rows} == {"ok"} and len(rows) == 3 * 7
    losses = {}
    for row in rows:
        losses.setdefault(row["variant"], []).append(row["loss"])
    default, strong = sorted(name for name in losses if name.startswith("mine@"))
    assert strong == f"{default}(strength=3)" and losses[default] == losses["plain"]
    assert losses[strong] == losses["linear(factor=3)"]
    assert not set(losses[strong]) & set(losses["plain"])
    assert "linear(factor=3)" in set(posx.report(figures=False).variant)


def test_a_plug_in_may_have_an_option_named_as_a_built_in_methods_is():
    Path("own.py").write_text(
        "import posx\nclass Own(posx.RoPE):\n"
        "    class Options(posx.RoPE.Options):\n        factor: float = 7\n"
    )
    own, plain = (posx.build_encoding(name, 16, 2, 1, L) for name in ("./own.py", "rope"))
    extended = own.extended("linear", T, factor=2)
    assert extended.options.factor == 7
    close(
        extended.rates_and_gain(torch.device("cpu"))[0],
        plain.trained_rates(torch.device("cpu")) / 2,
    )
