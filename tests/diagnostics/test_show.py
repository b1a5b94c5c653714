import math
from pathlib import Path

import pytest
import torch

import posx
from posx.diagnostics import measure, show
from posx.diagnostics.encoding_plots import (
    bias_by_distance,
    influence_by_distance,
    score_by_distance,
)
from posx.diagnostics.probes import answer_with
from posx.encodings import ENCODINGS
from posx.encodings.plan import layer_plans
from tests.helpers import close, encoding_of, python, tiny


def is_png(path):
    return Path(path).read_bytes().startswith(b"\x89PNG")


def test_two_positions_and_the_shift_matrix(cli):
    found = cli(
        "show", "sinusoidal", "--width", 2, "--positions", "0,1", "--shift", 5, "--json"
    ).json
    close(torch.tensor(found["vectors"]), [[0, 1], [math.sin(1), math.cos(1)]])
    assert found["similarity"] == pytest.approx(math.cos(1)) and found["shift_error"] < 1e-6
    assert [is_png(path) for path in found["files"]] == [True, True]


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("RoPE", 1),
        ("hard_alibi", 1),
        ("fox", 1),
        ("conv", 1),
        ("nope", 0),
        ("stick_breaking", 1),
        ("cope", 1),
        ("path", 1),
        ("pope", 1),
        ("coupled", 1),
        ("rope_2d", 1),
        ("gated_delta", 0),
    ],
)
def test_each_kind_of_encoding_is_drawn(cli, name, count):
    assert [is_png(path) for path in cli("show", name, "--json").json["files"]] == [True] * count


@torch.no_grad()
def test_the_curves_are_the_formulas():
    close(
        bias_by_distance(layer_plans(encoding_of("alibi"))[0], 3),
        [[0, -1 / 16, -2 / 16], [0, -1 / 256, -2 / 256]],
    )
    expected = [math.sqrt(2) * math.cos(distance) for distance in range(4)]
    close(score_by_distance(layer_plans(encoding_of("rope", 2, 1))[0], 4), expected)


@torch.no_grad()
def test_a_convolution_is_drawn_by_distance_and_has_no_position_vectors(cli):
    conv = encoding_of({"name": "conv", "kernel": 3}, width=3, heads=1)
    conv.filters.data = torch.eye(3)[:, None] * torch.tensor([6.0, -1.5, 3.0])[:, None]
    close(influence_by_distance(conv, 5), [2, 0.5, 2, 0, 0])
    assert "adds no vector" in cli("show", "conv", "--positions", "0,1", expect=2).err


def test_only_unmasked_attention_with_no_encoding_ignores_order(cli):
    changes = cli("show", "order", "--json").json["changes"]
    assert changes.pop("no encoding, no mask") < 1e-5
    assert len(changes) == len(ENCODINGS) - 2 and min(changes.values()) > 1e-3


def test_measurements_of_attention_that_is_known_to_be_even():
    run = posx.load_run(posx.train(tiny(encoding="rope")).path[0])
    for layer in run.model.layers:
        layer.query.weight.data.zero_()
    longest = measure.measure_lengths(run, 60)[-1]
    close(longest.entropy[1], [sum(map(math.log, range(31, 60))) / 29] * 2)
    assert set(longest.by_distance[0]) == {29}
    close(measure.attention_maps(run, 28)[1][0, 3, :5], [0.25, 0.25, 0.25, 0.25, 0])
    pooled = measure.attention_maps(run, 1000)[0]
    assert pooled.shape == (2, 256, 256) and (pooled.sum(-1) - 1).abs().max() < 1e-4


NEW_HOOKS = """
import posx, torch
class Mine(posx.Encoding):
    def embed_tokens(self, x, positions, tokens): return x + (tokens == 2).cumsum(1)[..., None] * x
    def before_sublayer(self, x, layer, sublayer): return x + x.cumsum(1) / 9
    def score(self, block): return block.v[..., None, :, 0]
    def adjust_output(self, block, output): return output * block.q.sigmoid()
"""
HYBRID = [{"name": "gated_delta", "layers": [0]}, {"name": "coupled", "layers": [1]}]
EXTRAS = {"canon": True, "gate": True, "sink": True}


@pytest.mark.parametrize(
    ("encoding", "extras", "figures", "notes"),
    [
        ("rope_2d", {}, "diagnosis attention encoding", ["from the tokens"]),
        ("gated_delta", {}, "diagnosis", ["replaces attention in layers 0, 1"]),
        ("alibi", EXTRAS, "diagnosis attention encoding", []),
        (
            {"name": "mix", "parts": HYBRID},
            EXTRAS,
            "diagnosis attention encoding",
            ["replaces attention in layer 0", "from the tokens"],
        ),
        (
            "./mine.py",
            {},
            "diagnosis attention encoding",
            ["before_sublayer", "adjust_output", "from the tokens"],
        ),
    ],
)
def test_a_run_says_what_does_not_apply(monkeypatch, encoding, extras, figures, notes):
    monkeypatch.setattr(show.style, "export", lambda _: {"png": b""})
    Path("mine.py").write_text(NEW_HOOKS)
    path = posx.train(tiny(1, encoding=encoding), {"model": extras}).path[0]
    found = posx.show(path, length=40)
    assert [Path(file).stem for file in found["files"]] == [f"{n}-40" for n in figures.split()]
    assert all(words in note for words, note in zip(notes, found["notes"], strict=True))
    assert bool(found["entropy"]) == ("attention" in figures)
    assert all(map(math.isfinite, found["entropy"].values()))

    # With no cause taken out, the probes' attention is the model's own.
    run = posx.load_run(path)
    batch = measure.examples(run, 40, 2)
    plain = measure.answer(run, batch)
    assert answer_with(run, batch).same_logits(plain)
    assert answer_with(run, batch, capped=True).finite


def test_an_edited_figure_survives(cli):
    (path,) = cli("show", "alibi", "--json").json["files"]
    Path(path).write_text("edited")
    assert "backups" in cli("show", "alibi").err and is_png(path)
    assert Path("results/show/backups/1/alibi.png").read_text() == "edited"


def test_a_notebooks_backend_does_not_stop_it():
    python(
        "import os, posx\n"
        "os.environ['MPLBACKEND'] = 'module://matplotlib_inline.backend_inline'\n"
        "posx.show('alibi')"
    )
    assert Path("results/show/alibi.png").exists()
