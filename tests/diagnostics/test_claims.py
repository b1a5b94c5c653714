"""A plug-in's causality and claims are tested before it trains or scores."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import posx
from posx.config.plugins import Unsound
from posx.config.pretrained import ModelCard
from posx.diagnostics import claims
from posx.study import load_study
from tests.helpers import documented, tiny, write_config

PLUGIN = """
import random, numpy, torch, posx
import torch.nn.functional as F

class Mine(posx.Encoding):
    def __init__(self, options, sizes):
        super().__init__(options, sizes)
        self.conv = torch.nn.Conv1d(sizes.width, sizes.width, 3, padding="same")
        self.zero = torch.nn.Parameter(torch.zeros(()))
        self.small = torch.nn.Parameter(torch.full((sizes.width,), 0.1))
        self.own = torch.Generator()
    {}
"""
LEAK = "def embed(self, x, p): return x + self.conv(x.mT).mT"
ONE_SEPARATOR = "def embed_tokens(self, x, p, t):\n        assert (t == 2).sum(1).max() == 1\n     "
BY_POSITION = "distance_only = True\n    def score(self, b): return -b.distance / (1 + {})"
FALSE_CLAIM = BY_POSITION.format("b.query_positions")
FALSE_FAR_ON = BY_POSITION.format("9 * (b.query_positions > 1000)")


def write(body):
    Path("mine.py").write_text(PLUGIN.format(body))
    return "./mine.py"


def require_sound(**settings):
    small = {"train": {"length": 16}, "model": {"width": 16, "heads": 2}}
    (config,) = load_study({**small, **settings}).cells
    claims.require_sound(config, config.score_requests())


@pytest.mark.parametrize(
    "body",
    [
        LEAK,
        "def embed(self, x, p): return x + self.zero * x.roll(-1, 1)",
        "def embed(self, x, p): return x + self.training * F.dropout(x.roll(-1, 1))",
        "def embed(self, x, p): return x + (not torch.is_grad_enabled()) * x.roll(-1, 1)",
        "def embed(self, x, p): return x + x.view(-1, 16, x.shape[-1]).mean(1, keepdim=True)",
        "def embed(self, x, p): return x + (x.shape[1] > 16) * x.roll(-1, 1)",
        "def embed(self, x, p): return x + (p == 11)[..., None] * x.roll(-1, 1)",
        "def embed(self, x, p): return x + self.small.log() * x.roll(-1, 1)",
        "def query_key(self, b): return b.q + (b.layer == 1) * b.q.mean(2, keepdim=True), b.k",
        "def embed_tokens(self, x, p, t): return x * (t == 2).sum(1).view(-1, 1, 1)",
        "def replace_attention(self, b): return b.v.flip(2)",
        f"{ONE_SEPARATOR}   return x + x.roll(-1, 1)",
    ],
)
def test_a_leak_is_refused(body):
    with pytest.raises(Unsound, match=r"mine\.py .* sees the future"):
        require_sound(encoding=write(body))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (FALSE_CLAIM, "distance_only"),
        (FALSE_FAR_ON, "length 2048; check that distance_only"),
        (
            "constant_past = 200\n    def score(self, b): return 3.0 * (b.distance > 700)",
            "length 2048; check that constant_past",
        ),
        (
            "def score(self, b): return torch.where(b.tokens_back < 2, 0.0, -torch.inf)\n"
            "    def sparse_score(self, b):\n"
            "        keys = torch.arange(b.queries.start, b.queries.stop)[None, :, None]\n"
            "        return keys, 0.0 * keys[:, None]",
            "sparse_score",
        ),
        ("def score(self, b): return torch.arange(b.q.shape[2])[:, None] * -b.distance", "queries"),
        (
            "turns_keys_once = True\n    def query_key(self, b): return b.q, b.k.cumsum(2)",
            "turns_keys_once",
        ),
        ("def embed(self, x, p): return x + torch.rand(x.shape, generator=self.own)", "be tested"),
        ("def embed(self, x, p): return x * torch.nan + x.roll(-1, 1)", "NaN"),
        ("def embed(self, x, p): return 1 / 0", r"mine\.py:12: ZeroDivisionError"),
    ],
)
def test_a_false_claim_and_what_cannot_be_tested_are_refused(body, message):
    with pytest.raises(Unsound, match=message):
        require_sound(encoding=write(body))


@pytest.mark.parametrize("body", [LEAK, FALSE_CLAIM])
def test_a_part_of_a_mix_is_tested(body):
    with pytest.raises(Unsound, match=r"mine\.py"):
        require_sound(encoding={"name": "mix", "parts": ["rope", write(body)]})


@pytest.mark.parametrize(
    "body", ["def embed(self, x, p): return x + x.roll(-1, 1)", FALSE_FAR_ON], ids=["leak", "claim"]
)
def test_a_method_is_tested(body):
    Path("peek.py").write_text(f"import posx\nclass Peek(posx.Encoding):\n    {body}")
    with pytest.raises(Unsound, match=r"peek\.py would give wrong scores"):
        require_sound(encoding="rope", eval={"extend": "./peek.py"})


def test_a_pretrained_models_method_is_tested_past_its_length():
    sizes = {"parameters": 9, "vocab_size": 9, "layers": 2, "width": 512, "heads": 8}
    card = ModelCard(name="big", hash="0" * 64, length=512, rope=True, **sizes)
    Path("peek.py").write_text(f"import posx\nclass Peek(posx.Encoding):\n    {FALSE_FAR_ON}")
    settings = {"model": {"pretrained": "big"}, "eval": {"extend": "./peek.py"}}
    (config,) = load_study(settings, find_model=lambda _: card).cells
    with pytest.raises(Unsound, match="length 2048; check that distance_only"):
        claims.require_sound(config, config.score_requests())


def test_a_wide_model_is_tested_in_all_of_its_heads_and_layers():
    last = "b.query_positions * (b.layer == 3) * (torch.arange(8) == 7)[:, None, None]"
    with pytest.raises(Unsound, match="distance_only"):
        model = {"width": 1024, "heads": 8, "layers": 4}
        require_sound(encoding=write(BY_POSITION.format(last)), model=model)


@pytest.mark.parametrize(
    "body",
    [
        "def embed(self, x, p): return F.dropout(x, 0.5, self.training)",
        "def embed(self, x, p): return x * random.random() * numpy.random.rand()",
        "def embed(self, x, p): return x + torch.ones(16, 1).cumsum(0)[p]",
        "def embed(self, x, p): return x + self.conv(F.pad(x.mT, (1, 0))).mT[:, :-1]",
        "def embed(self, x, p): return x + self.small.log()",
        "distance_only = True\n    def score(self, b): return (b.distance / 9).exp()",
        f"{ONE_SEPARATOR}   return x",
    ],
)
def test_a_sound_plugin_passes_and_no_random_state_moves(body):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    require_sound(encoding={"name": write(body), "logit_noise": 1})
    assert states() == before


def as_if_untested():
    for file in Path("results").glob("runs/*/scores/*"):
        file.write_text(json.dumps({**json.loads(file.read_text()), "packages": None, "loss": 99}))


@pytest.mark.parametrize(
    ("header", "is_scored_again"),
    [
        ("class Mine(Mixin, posx.ALiBi): pass", True),
        ("class Mine(posx.Shaw): score = Mixin.score", True),
        ("class Mine(posx.ALiBi): score = Mixin.score", False),
    ],
)
def test_an_old_score_that_relied_on_an_inherited_claim_is_replaced(header, is_scored_again):
    Path("mine.py").write_text(
        "import posx\nclass Mixin:\n"
        f"    def score(self, b): return -b.distance / (1 + b.query_positions)\n{header}"
    )
    right = posx.train(tiny(encoding="./mine.py")).loss[0]
    as_if_untested()
    assert posx.evaluate(lengths="1x").loss[0] == pytest.approx(right if is_scored_again else 99)


def test_it_is_tested_once_for_each_version_and_setting(monkeypatch):
    tested = []
    monkeypatch.setattr(claims, "_test", lambda config, _: tested.append(config) or True)
    encoding = write("pass")
    for settings, count in [
        ({}, 1),
        ({"seed": 1, "eval": {"lengths": [99]}}, 1),
        ({"eval": {"lengths": [4096]}}, 2),
        ({"task": "reverse"}, 3),
        ({"model": {"layers": 3}}, 4),
        ({"eval": {"extend": "window"}}, 5),
    ]:
        require_sound(encoding=encoding, **settings)
        assert len(tested) == count
    require_sound(encoding=write("pass  # edited"))
    require_sound(encoding="rope")
    assert len(tested) == 6


@pytest.mark.parametrize("command", ["train", "sweep"])
def test_nothing_is_written_for_a_plugin_that_is_refused(cli, command):
    config = write_config(tiny(encoding=write(FALSE_FAR_ON)))
    assert "check that distance_only" in cli(command, "--config", config, expect=2).err
    assert not Path("results").exists()


def test_scores_from_before_these_tests_stand_until_their_plugin_fails(cli, monkeypatch):
    Path("fading.py").write_text(documented("plugins.md", "fading.py"))
    grid = {"encoding": ["./fading.py", write(FALSE_CLAIM)]}
    with monkeypatch.context() as patch:
        patch.setattr(claims, "_test", lambda *_: False)
        for encoding in grid["encoding"]:
            posx.train(tiny(encoding=encoding))
    as_if_untested()

    def statuses():
        cli("report", "--tables-only")
        rows = pd.read_csv("results/results.csv").itertuples()
        return {(row.encoding, row.status) for row in rows}

    assert statuses() == {("fading", "ok"), ("mine", "ok")}
    assert "distance_only" in cli("eval", "--all", "--workers", 1, expect=1).err
    assert statuses() == {("fading", "ok"), ("mine", "outdated")}
    shutil.rmtree(".state/posx/checked")
    for command in (["show", "mine-copy"], ["predict", "mine-copy", "1 2"], ["eval", "mine-copy"]):
        assert "distance_only" in cli(*command, expect=2).err


def test_a_run_opens_without_its_data():
    Path("text.txt").write_text("".join(random.Random(0).choices("abcdefgh ", k=50_000)))
    task = {"name": "text", "path": "text.txt", "scored": 8}
    path = posx.train(tiny(encoding=write("pass"), task=task)).path[0]
    Path("text.txt").unlink()
    shutil.rmtree(".state/posx/checked")
    assert posx.load_run(path).predict("ab", 1)["answer"]
