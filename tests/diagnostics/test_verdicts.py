"""Models whose cause of failure is known: by construction, or from the literature."""

import json
import math
from pathlib import Path

import pytest
import torch

import posx
from posx.diagnostics import show
from posx.diagnostics.diagnosis import diagnose
from posx.model.build import new_model
from posx.store.runs import Run
from posx.study import load_study
from tests.helpers import tiny

TRAINED, LONG, WIDTH = 16, 256, 16
FILLER, ASK, FIRST_SYMBOL = range(3)
NEEDLE = """
import numpy as np, posx

class Needle(posx.Task):
    "A symbol, filler, and then a token that asks for the symbol."
    vocab_size, min_length, separators = 10, 4, (1,)
    def generate(self, length, random):
        tokens = np.zeros((random.count, length), int)
        targets = tokens - 100
        tokens[:, 2] = targets[:, -1] = 2 + random.integers(8, 1)[:, 0]
        tokens[:, -1] = 1
        return tokens, targets
    def source(self, tokens): return 2
    def chance(self, length): return 1 / 8
"""
SHARP = 30
# The needle outweighs 64 fillers: enough at the training length, and too little at the long one.
BLUNT = math.log(64)
BLIND_FAR_BACK = "def score(self, b): return -100.0 * (b.distance > 15)"
BLIND_FAR_ON = "def embed(self, x, p): return x * (p <= 15)[..., None]"
COUNTS = "def embed(self, x, p): return x * (torch.arange(x.shape[1]) <= 15)[:, None]"
# Like the far columns of rope_2d, which training never met and which draw attention.
LURED_BY_STRUCTURE = (
    "def score(self, b): return 27.0 * ((b.tokens >= 0).cumsum(1)[:, None, None, b.keys] > 16)"
)


def built(hook, margin):
    """One head copies the symbol, whose logit is `margin` above the filler's."""
    Path("needle.py").write_text(NEEDLE)
    Path("mine.py").write_text(f"import posx, torch\nclass Mine(posx.Encoding):\n    {hook}")
    shape = {"width": WIDTH, "heads": 1, "layers": 1, "qk_norm": False}
    parts = {"recipe": 1, "encoding": "./mine.py", "task": "./needle.py"}
    (config,) = load_study({**parts, "model": shape, "train": {"length": TRAINED}}).cells
    model, one_hot = new_model(config).eval(), torch.eye(WIDTH)
    weights = {key: torch.zeros_like(value) for key, value in model.state_dict().items()}
    weights["embedding.weight"], weights["head.weight"] = one_hot[:10], one_hot[:10].clone()
    weights["head.weight"][ASK] = 0
    weights["final_norm.weight"] += 1
    weights["layers.0.attention_norm.weight"] += one_hot[0].std(correction=0)  # it only centres
    weights["layers.0.query.weight"][0, ASK] = margin * math.sqrt(WIDTH) / (1 - 1 / WIDTH)
    weights["layers.0.key.weight"][0, FIRST_SYMBOL:10] = 1
    weights["layers.0.value.weight"] = weights["layers.0.output.weight"] = one_hot
    model.load_state_dict(weights)
    return Run(Path(), "built", config, model)


@pytest.mark.parametrize(
    ("hook", "margin", "cause", "mended_by"),
    [
        ("pass", SHARP, "holds", ["long"]),
        ("pass", BLUNT, "keys", ["thinned"]),
        (BLIND_FAR_BACK, SHARP, "distances", ["capped"]),
        (BLIND_FAR_ON, SHARP, "positions", ["wrapped"]),
        (BLIND_FAR_BACK, BLUNT, "distances", []),
        (COUNTS, SHARP, "unknown", []),  # no cause is named by elimination
    ],
)
def test_the_cause_that_was_built_in_is_found(hook, margin, cause, mended_by):
    found = diagnose(built(hook, margin), LONG, solved=True)
    assert found.probes["short"].score == 1 and found.cause == cause
    alone = ("long", "wrapped", "capped", "thinned")
    assert [name for name in alone if found.probes[name].score == 1] == mended_by


def test_unseen_positions_from_the_tokens_are_not_called_too_many_keys():
    found = diagnose(built(LURED_BY_STRUCTURE, SHARP), LONG, solved=True)
    assert (found.probes["short"].score, found.probes["long"].score) == (1, 0)
    assert found.cause == "unknown"


@pytest.mark.parametrize(("sight", "score"), [(LONG - 3, 1), (LONG - 4, 0)])
def test_a_stretched_answer_is_exactly_as_far_back_as_a_long_examples(sight, score):
    run = built(f"def score(self, b): return -100.0 * (b.distance > {sight})", BLUNT)
    assert diagnose(run, LONG, solved=True).probes["stretched"].score == score


def trained(encoding, steps):
    config = {"recipe": 2, "encoding": encoding, "train": {"length": 8, "steps": steps}}
    return posx.train(config, device="cpu").path[0]


def test_a_trained_table_fails_on_positions(cli):
    found = cli("show", trained("learned", 200), "--length", 24, "--json").json
    assert found["cause"] == "positions" and "positions that it never saw" in found["verdict"]
    assert [Path(path).read_bytes()[:4] for path in found["files"]] == [b"\x89PNG"] * 3


def test_a_run_that_reports_call_unsolved_gets_no_cause(monkeypatch):
    """Most of its tokens are right, but too few of its examples."""
    monkeypatch.setattr(show, "_save", lambda *_: [])
    path = Path(trained("learned", 200))
    for file in path.rglob("*.json"):
        if "exact_match" in (record := json.loads(file.read_text())):
            file.write_text(json.dumps({**record, "exact_match": 0.8}))
    assert not posx.runs().solved[0]
    found = posx.show(path, length=24)
    assert found["cause"] == "not_learned" and found["verdict"].startswith("It never learned")
    assert [name for name, score in found["probes"].items() if score is not None] == [
        "short",
        "long",
    ]


def test_only_what_training_met_is_shaded(monkeypatch):
    drawn = {}
    monkeypatch.setattr(show, "_save", lambda figures, _: drawn.update(figures))
    train = {"length": 29, "min_length": 28, "steps": 6, "batch_size": 2}
    encoding = {"name": "mix", "parts": ["alibi", {"name": "nope", "window": 5, "layers": [0]}]}
    posx.show(posx.train(tiny(encoding=encoding, train=train)).path[0], length=60)

    def shaded(figure, title):
        (axes,) = [axes for axes in drawn[figure].axes if axes.get_title().startswith(title)]
        return tuple(axes.patches[0].get_bbox().intervalx)

    # BOS, 13 symbols and SEP; then the answer, whose last symbol is given at position 26.
    assert shaded("diagnosis-60", "Score by distance") == (-0.5, 13.5)
    assert shaded("diagnosis-60", "Score by position") == (-0.5, 26.5)
    assert shaded("encoding-60", "Layer 0: bias") == (0, 4)
    assert shaded("encoding-60", "Layer 1: bias") == (0, 28)
