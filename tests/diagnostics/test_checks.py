from pathlib import Path

import pytest
import torch

from posx.diagnostics.check import run_check, targets
from posx.encodings import ENCODINGS
from tests.helpers import documented

TEMPLATE = """
import torch
import posx

class Mine(posx.Encoding):
    point = "score"
    relative = True
    def score(self, block):
        return -0.2 * block.distance
{}
"""
INIT = "def __init__(self, options, sizes):\n    super().__init__(options, sizes)\n    "
SMALL = ("--set", "model={width: 16, heads: 2}", "--set", "train.length=16")

SHIFTED = "torch.nn.functional.pad(x, (0, 0, 2, 0))[..., :-2, :]"
LAST_TWO = """
def score(self, b): return torch.where(b.tokens_back < 2, 0.0, -torch.inf)
def sparse_score(self, b):
    keys = torch.arange(b.queries.start, b.queries.stop)[None, :, None] - torch.tensor([0, {}])
    return keys.clamp(min=0), torch.where(keys < 0, -torch.inf, 0.0)[:, None]
"""
RUNNING_SUM = """
cache_lookback = 0
def advance_state(self, block, state):
    sums = block.v.cumsum(2) + (state[0] if state else 0)
    return sums / 9, ({}[:, :, -1:],)
"""

BROKEN = [
    ("causal", "def embed_tokens(self, x, p, t): return x * (1 + (t == 2).roll(-1, 1))[..., None]"),
    ("causal", "def score(self, b): return b.distance * (b.tokens == 2).sum(1).view(-1, 1, 1, 1)"),
    (
        "causal",
        "def before_sublayer(self, x, layer, sublayer):\n"
        "    return x.flip(1) if sublayer == 'feed_forward' else x",
    ),
    ("causal", "def adjust_output(self, block, out): return out + block.v.mean(2, keepdim=True)"),
    ("causal", "def replace_attention(self, b): return b.v.flip(2)"),
    ("fast paths", "def adjust_output(self, block, out): return out.cumsum(2)"),
    ("fast paths", LAST_TWO.format(2)),
    ("cache", RUNNING_SUM.format("block.v")),
    ("cache", f"cache_lookback = 1\ndef embed(self, x, p): return x + {SHIFTED}"),
    (
        "cache",
        f"cache_lookback = 1\ndef before_sublayer(self, x, layer, sublayer): return {SHIFTED}",
    ),
    (
        "cache",
        "cache_lookback = 0\n"
        "def score(self, b): return b.inputs.cumsum(1)[:, None, None, b.keys, 0].sin()",
    ),
    ("cache", "turns_keys_once = True\ndef query_key(self, b): return b.q, b.k.cumsum(2)"),
    ("causal", "def embed(self, x, positions): return x + x.mean(1, keepdim=True)"),
    ("causal", "def score(self, block): return -block.distance / block.positions.shape[1]"),
    (
        "stateless",
        "longest = 0\n"
        "def score(self, block):\n"
        "    self.longest = max(self.longest, block.positions.shape[1])\n"
        "    return -9 * block.distance / self.longest",
    ),
    ("fast paths", "constant_past = 4"),
    (
        "fast paths",
        "distance_only = True\n"
        "def score(self, block): return -block.distance / (1 + block.query_positions)",
    ),
    (
        "fast paths",
        "def score(self, block):\n"
        "    i, j = (torch.arange(x.shape[2]) for x in (block.q, block.k))\n"
        "    return -(i[:, None] - j).abs() * 0.2",
    ),
    (
        "causal",
        "def replace_softmax(self, block, logits): return (logits.clamp(min=-9) / 9).softmax(-1)",
    ),
    ("fast paths", "def adjust_logits(self, block, logits): return logits * block.q.shape[2]"),
    ("fast paths", "def replace_product(self, b): return (b.q - b.q[:, :, :1]) @ b.k.mT"),
    ("not nope", "def score(self, block): return 0 * block.distance + 1.0"),
    ("finite", "def score(self, block): return (block.distance / 30).exp()"),
    (
        "save/load",
        INIT + "self.c = torch.rand(())\ndef score(self, b): return -self.c * b.distance",
    ),
    ("shift", "def score(self, block): return block.key_positions.sin()"),
    ("shift", "relative = False"),
    ("shift", "point = None"),
    ("learned", "learned = True"),
    (
        "bf16",
        "def score(self, b):\n"
        "    i, j = b.query_positions.to(b.q.dtype), b.key_positions.to(b.q.dtype)\n"
        "    return -4 * (i - j - 1).abs()",
    ),
    ("learned", "learned = True\n" + INIT + "self.unused = torch.nn.Parameter(torch.zeros(3))"),
    (
        # A table of zeros would hide this.
        "shift",
        "learned = True\n" + INIT + "self.c = torch.nn.Parameter(torch.zeros(()))\n"
        "def score(self, block): return self.c * block.key_positions.sin() - block.distance",
    ),
]


def write_plugin(body):
    text = TEMPLATE.format("".join(f"    {x}\n" for x in body.splitlines()))
    if "advance_state" in body or "replace_attention" in body:
        text = text.replace("def score", "def unused")
    Path("mine.py").write_text(text)
    return "mine.py"


def failure(spec, check):
    (target,) = targets([spec], SMALL[1::2])
    passed, detail = run_check(target, check, torch.device("cpu"))
    assert not passed and "Error" not in detail
    return detail


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, []) for name in ENCODINGS),
        ("rope", ["--set", "encoding={fraction: 0.5, layout: half}"]),
        ("rope", ["--set", "encoding={proportion: 0.5, window: 6, entmax: true}"]),
        ("fox", ["--set", "encoding.layers=1"]),
        ("t5", ["--set", "model={canon: true, gate: true, sink: true}"]),
        ("coupled", ["--set", "model.sink=true", "--set", "task=addition"]),
        ("gated_delta", ["--set", "encoding.layers=1", "--set", "model.canon=true"]),
        ("rope", ["--set", "encoding.randomized=512"]),
        ("shaw", ["--set", "encoding.log_scale=true"]),
        ("alibi", ["--set", "encoding.fixed_log_scale=0.3"]),
    ],
)
def test_built_in_encodings_keep_the_contract(cli, name, options, device):
    findings = cli("check", name, *SMALL, *options, "--device", device, "--json").json
    assert [finding["passed"] for finding in findings] == [True] * 11


@pytest.mark.parametrize(
    "body",
    [
        "distance_only = True",
        LAST_TWO.format(1),
        RUNNING_SUM.format("sums"),
        f"cache_lookback = 2\ndef before_sublayer(self, x, layer, sublayer): return {SHIFTED}",
        "relative = False\n"
        "def embed_tokens(self, x, p, t): return x * (t[..., None] == 2).cumsum(1).to(x).cos()",
    ],
)
def test_a_sound_plugin_passes(cli, body):
    assert "FAIL" not in cli("check", write_plugin(body), *SMALL).out


@pytest.mark.parametrize(("check", "body"), BROKEN)
def test_each_check_catches_its_fault(check, body):
    assert failure(write_plugin(body), check)


def test_a_subclass_that_ignores_the_methods_of_its_base_is_caught():
    Path("deaf.py").write_text(
        "import posx\nclass Deaf(posx.RoPE):\n    def query_key(self, b): return b.q, b.k"
    )
    assert "changes nothing" in failure("deaf.py", "extend")


def test_a_plugin_that_only_works_in_float32_is_caught_at_its_own_line(cli):
    body = "def score(self, b): return b.q @ torch.ones(b.q.shape[-1], 1) * b.distance"
    out = cli("check", write_plugin(body), *SMALL, "--device", "cpu", expect=1).out
    assert "finite: FAIL: mine.py:10: RuntimeError" in out


@pytest.mark.parametrize(
    ("page", "name"), [("tutorial.md", "slowed.py"), ("plugins.md", "grouped.py"), ("", "rerope")]
)
def test_a_method_is_checked_as_a_method(cli, page, name):
    if page:
        Path(name).write_text(documented(page, name))
    findings = cli("check", name, *SMALL, "--json").json
    assert [finding["passed"] for finding in findings if "method" in finding] == [True] * 7


def test_a_method_that_changes_nothing_fails(cli):
    Path("idle.py").write_text(
        "import posx\nclass Idle(posx.RoPE):\n    def rate(self): return self.test_length"
    )
    assert "has an effect: FAIL" in cli("check", "idle.py", *SMALL, expect=1).out


def test_a_hook_that_exits_fails_its_checks(cli):
    body = "def score(self, block): raise SystemExit"
    assert "causal: FAIL: mine.py:10" in cli("check", write_plugin(body), *SMALL, expect=1).out


def test_a_plugin_that_mixes_queries_is_told_so():
    body = "def query_key(self, b): return b.q + b.q.cumsum(2), b.k"
    detail = failure(write_plugin(body), "fast paths")
    assert "mixes queries across tokens" in detail and "distance_only" not in detail


def test_by_default_an_encoding_that_the_settings_do_not_suit_is_left_out():
    with pytest.warns(UserWarning, match="is not checked: .* drop the sink"):
        labels = {target.name for target in targets((), ["model.sink=true"])}
    assert "rope" in labels and "stick_breaking" not in labels
