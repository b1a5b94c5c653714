import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import posx
from posx.config.identity import PLAIN, ScoreRequest
from posx.encodings.fire import FIRE
from posx.model.attention import fast_paths
from posx.model.build import new_model
from posx.store.migrate import StoredScore, missed_corrections, score_revision
from posx.study import load_study
from posx.training import scoring
from posx.training.cost import example_operations
from tests.helpers import ROOT, close, tiny, weights, write_config

HALF_TRAINED = {
    "encoding": "alibi",
    "task": {"name": "copy", "vocab": 4},
    "model": {"width": 32},
    "train": {"length": 12, "steps": 80},
    "eval": {"examples": 40},
}


def score(run, length=40, examples=8):
    return scoring.score(
        run.model, run.config, ScoreRequest(length, examples, 0), lambda done: None
    )


def test_scores_match_a_plain_loop_and_greedy_decoding(cli):
    model = posx.load_run(posx.train(HALF_TRAINED, device="cpu").path[0]).model
    examples = cli("sample", "--length", 11, "--count", 40, "--set", "task.vocab=4", "--json").json
    hits, exact = [], []
    for example in examples:
        tokens, targets = example["tokens"], example["targets"]
        guesses = model(torch.tensor([tokens]))[0].argmax(-1).tolist()
        hits += [
            guess == target
            for guess, target in zip(guesses, targets, strict=True)
            if target != -100
        ]
        written = tokens[:6]
        while len(written) < 10:
            written.append(int(model(torch.tensor([written]))[0, -1].argmax()))
        exact.append(written == tokens[:10])
    (row,) = posx.evaluate(lengths=11, device="cpu").query("length == 11").itertuples()
    assert 0 < sum(exact) < 40
    assert (row.token_accuracy, row.exact_match) == (sum(hits) / len(hits), sum(exact) / 40)
    assert row.exact_chance == pytest.approx(0.25**4)


def test_running_out_of_memory_retries_with_fewer_pairs_each_time(monkeypatch):
    run = posx.load_run(posx.train(tiny(encoding="fire")).path[0])
    expected, bias, asked = score(run, 600), FIRE.score, []

    def cramped(self, block):
        if (pairs := block.q[:, :, :, 0].numel() * block.k.shape[2]) > room:
            asked.append(pairs)
            raise torch.OutOfMemoryError("CUDA out of memory")
        return bias(self, block)

    monkeypatch.setattr(FIRE, "score", cramped)
    room = 100_000
    found = score(run, 600)
    assert found.token_accuracy == expected.token_accuracy
    assert found.loss == pytest.approx(expected.loss)
    assert len(asked) > 2 and asked == sorted(asked, reverse=True)
    room = 0
    with pytest.raises(torch.OutOfMemoryError):
        score(run)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_finite_are_never_ok(value):
    run = posx.load_run(posx.train(tiny()).path[0])
    run.model.head.register_forward_hook(
        lambda _, __, out: out.index_fill(-1, torch.tensor(0), value)
    )
    found = score(run)
    assert (found.status, found.token_accuracy, found.exact_match) == ("nonfinite", None, None)


def test_a_new_length_neither_retrains_nor_rescores(cli):
    cli("train", "--config", write_config(tiny(encoding="learned")))
    before = {path: path.stat().st_mtime_ns for path in Path("results/runs").glob("*/scores/*")}
    trained, reply = weights("results"), cli("eval", "--lengths", "29, 2x,29,16", "--json")
    assert [(row["length"], row["status"]) for row in reply.json] == [
        (n, "ok") for n in (28, 16, 29, 56)
    ]
    assert weights("results") == trained
    assert before == {path: path.stat().st_mtime_ns for path in before}
    assert (
        "learned: positions past the trained table get untrained"
        in Path("results/report.md").read_text()
    )


def test_extensions_are_rows_of_their_own(cli):
    cli("train", "--config", write_config(tiny(encoding="rope", steps=30)))
    reply = cli("eval", "--lengths", "4x", "--extend", "linear,NTK,yarn,clamp", "--json")
    loss = {(row["variant"], row["length"]): row["loss"] for row in reply.json}
    variants = ["plain", "linear", "ntk", "yarn"]
    assert list(loss) == [(variant, length) for variant in variants for length in (28, 112)]
    assert len({round(loss[variant, 28], 5) for variant in variants}) == 1
    assert len({loss[variant, 112] for variant in variants}) == 4
    assert "clamp does not apply to rope" in reply.err
    assert "| rope + yarn" in Path("results/report.md").read_text()


def test_scoring_can_override_a_tasks_options_but_not_its_vocabulary(cli):
    cli("train", "--config", write_config(tiny(task="recall")))
    reply = cli("eval", "--set", "eval.task.pairs=12", "--json")
    found = [(row["variant"], row["length"], row["chance"]) for row in reply.json]
    assert found == [("plain", 28, 1 / 8), ("plain", 40, 1 / 8), ("pairs=12", 40, 1 / 12)]
    assert "below length 33" in reply.err
    assert "vocabulary" in cli("eval", "--set", "eval.task={keys: 40, values: 24}", expect=2).err
    assert "did you mean 'pairs'" in cli("eval", "--set", "eval.task.pears=9", expect=2).err
    assert "train again" in cli("eval", "--set", "train.steps=9", expect=2).err


def test_options_that_are_switched_off_have_scores_of_their_own():
    first, second = (ScoreRequest(8, 1, 0, task={key: False}) for key in ("unique", "end_token"))
    assert first.key != second.key


@pytest.mark.parametrize(("task", "last"), [("copy", 26), ("recall", 27)])
def test_learned_extensions_end_on_the_last_row_that_was_trained(task, last):
    run = posx.load_run(
        posx.train(tiny(20, encoding="learned", task=task), {"train.min_length": 28}).path[0]
    )
    learned, blank = run.model.encoding, torch.zeros(1, 56, 16)
    last_read = 55 - (27 - last)
    for method in ("clamp", "interpolate"):
        close(
            learned.extended(method, 56).embed(blank, torch.arange(56))[0, last_read],
            learned.table[last],
        )
        unstretched = learned.extended(method, 28).embed(blank[:, :28], torch.arange(28))
        close(unstretched[0, : last + 1], learned.table[: last + 1])


def test_released_scores_that_were_wrong_are_scored_again_and_no_others():
    shutil.copytree(ROOT / "tests" / "data" / "release-0.1.0" / "study", ".", dirs_exist_ok=True)
    states = posx.sweep("study.yaml", {"recipe": 1}, dry_run=True)
    stale = states.query("state != 'done'").run.str.rsplit("-", n=2).str[0]
    assert list(stale) == ["learned-copy", "alibi-flipflop", "alibi-copy"]
    rows = posx.evaluate("alibi-copy").set_index("length")
    assert rows.exact_chance[28] == pytest.approx(1 / math.factorial(13), rel=1e-9, abs=0)


@pytest.mark.parametrize(("name", "method"), [("rope", "yarn"), ("learned", "clamp")])
def test_an_extension_of_randomized_positions_is_said_not_to_apply(cli, name, method):
    cli("train", "--config", write_config(tiny(encoding={"name": name, "randomized": 99})))
    reply = cli("eval", "--extend", method, "--json")
    assert f"{method} does not apply to {name}(randomized=99)" in reply.err
    assert {row["variant"] for row in reply.json} == {"plain"}


RAGGED = """
import numpy as np
import posx

class Ragged(posx.Task):
    vocab_size, min_length, fixed_targets = 4, 12, 2

    def generate(self, length, random):
        first, tokens = random.integers(10, 1), random.integers(4, length)[:, ::-1]
        return tokens, np.where(np.arange(length) >= first, tokens, -100)

    def chance(self, length):
        return 0.25
"""


def test_fixed_targets_may_start_at_another_position_in_each_batch(monkeypatch):
    Path("ragged.py").write_text(RAGGED)
    run = posx.load_run(posx.train(tiny(steps=1, task="./ragged.py")).path[0])
    together = score(run)
    monkeypatch.setattr(scoring, "_CPU_ACTIVATIONS", 1)  # one example at a time
    apart = score(run)
    assert apart.loss == pytest.approx(together.loss, rel=1e-5)
    close(torch.tensor(apart.loss_by_position), together.loss_by_position)
    assert apart.loss_by_position[-1][0] == 39.5  # the bin of positions 39 and 40


class SometimesRight(torch.nn.Module):
    """Copies about one example in ten, up to a length, and gets all of the others wholly wrong."""

    def __init__(self, reach):
        super().__init__()
        self.reach = reach
        self.unused = torch.nn.Parameter(torch.zeros(1))

    def forward(self, tokens, positions, last):
        following = tokens.roll(-1, 1)[:, -last:]
        right = (tokens[:, :9].sum(1, keepdim=True) % 10 == 0) & (tokens.shape[1] <= self.reach)
        return torch.nn.functional.one_hot(following * right, 68).float()


@pytest.mark.parametrize("length", [1024, 2048, 3001])
def test_auto_gives_what_the_whole_test_gives_when_one_example_in_ten_is_right(length):
    (config,) = load_study({}).cells

    def exact_match(examples, seed):
        request = ScoreRequest(length, examples, seed)
        return scoring.score(SometimesRight(length), config, request, lambda done: None).exact_match

    unlucky = next(seed for seed in range(99) if not exact_match(max(16, 2**15 // length), seed))
    assert exact_match("auto", unlucky) == exact_match(2**18 // length, unlucky) > 0.04


def test_auto_ends_early_only_past_a_length_at_which_nothing_is_right():
    (config,) = load_study({}).cells
    model = SometimesRight(reach=1024)
    found = [
        scoring.score(model, config, ScoreRequest(length, "auto", 0), lambda done: None)
        for length in (2048, 4096)
    ]
    assert [(one.examples, one.exact_match) for one in found] == [(128, 0), (16, 0)]


@pytest.mark.parametrize(
    ("length", "examples", "accuracy", "outdated"),
    [
        (2048, 16, 0.5, True),
        (2048, 16, 0.02, False),
        (2048, 128, 0.5, False),
        (512, 64, 0.9, False),
    ],
)
def test_stored_scores_that_ended_on_too_few_examples_are_outdated(
    length, examples, accuracy, outdated
):
    (config,) = load_study({}).cells
    stored = StoredScore(2, config.to_dict(), PLAIN, length, examples, accuracy, 0, 1 / 64)
    assert bool(missed_corrections(stored)) == outdated
    assert not missed_corrections(replace(stored, revision=score_revision()))


def test_coupled_is_costed_as_linear_only_with_its_band():
    def growth(band):
        (config,) = load_study({"encoding": {"name": "coupled", "band": band}}).cells
        short, long = (example_operations(config, config.plain_request(n)) for n in (2**15, 2**16))
        return long / short

    assert growth(band=True) == pytest.approx(2, rel=0.05)
    assert growth(band=False) == pytest.approx(4, rel=0.05)


@pytest.mark.parametrize(
    ("encoding", "linear"), [("shaw", True), ({"name": "mix", "parts": ["shaw", "learned"]}, False)]
)
def test_a_first_layer_of_shaw_meets_each_far_symbol_once_and_gives_the_same_logits(
    encoding, linear, monkeypatch
):
    (config,) = load_study(tiny(encoding=encoding), {"model.layers": 1}).cells
    model = new_model(config).eval()
    tokens = torch.randint(2, 30, (3, 400))
    expected = model(tokens)  # with gradients, which takes no shortcut
    kernel = fast_paths._cpu_attention
    keys = []

    def counting(q, k, v, **options):
        keys.append(k.shape[2])
        return kernel(q, k, v, **options)

    monkeypatch.setattr(fast_paths, "_cpu_attention", counting)
    with torch.no_grad():
        close(model(tokens), expected.detach(), 1e-5)
    assert (max(keys) == 28) == linear
