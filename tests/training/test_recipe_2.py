"""The options that recipe 2 is made of, and watching a run learn."""

import json
import re
from pathlib import Path

import pytest
import torch

import posx
from posx.study import load_study
from posx.training.batches import held_out_batch, training_batch, training_length
from posx.training.trainer import Trainer
from tests.helpers import close, documented, interrupt_at, tiny, weights, write_config

EASY = {
    "recipe": 2,
    "encoding": "alibi",
    "task": {"name": "copy", "vocab": 4},
    "model": {"width": 32, "heads": 2},
    "train": {"length": 6, "steps": 200, "warmup_steps": 5, "checkpoint_every": 7},
    "eval": {"lengths": [8, 10, 12], "examples": 32},
}


def config_of(overrides=None, **changes):
    return load_study(tiny(recipe=2, **changes), overrides).cells[0]


@pytest.mark.parametrize(
    ("encoding", "task", "length", "steps"), [("rope", "copy", 12, 600), ("t5", "recall", 40, 350)]
)
def test_it_really_learns(encoding, task, length, steps, device):
    config = {"recipe": 2, "encoding": encoding, "task": task}
    (row,) = posx.train(
        config, {"train": {"length": length, "steps": steps}}, device=device
    ).itertuples()
    assert row.solved and row.examples == 256 and row.exact_chance < 1e-6


def test_the_stored_weights_are_the_average_that_the_formula_gives():
    trainer = Trainer(config_of({"train.average": 0.6}, steps=12), torch.device("cpu"), "float32")
    expected = 0
    for step in range(12):
        trainer.advance()
        share = max(0.4, 4 / (step + 4))
        expected = (1 - share) * expected + share * trainer.model.layers[0].up.weight.double()
    run = posx.train(tiny(12, recipe=2), {"train.average": 0.6}, device="cpu").path[0]
    close(posx.load_run(run).model.layers[0].up.weight, expected, 1e-6)
    assert (trainer.model.layers[0].up.weight - expected).abs().max() > 1e-4


@pytest.mark.parametrize(("power", "half_way"), [(None, 8 + 56 // 2), (2, 8 + 56 // 4)])
def test_seeds_share_lengths_that_grow_to_the_training_length(power, half_way):
    config = {"recipe": 2, "train": {"growth_power": power}, "grid": {"seed": [0, 1]}}
    first, second = load_study(config).cells
    lengths = [training_length(first, step) for step in range(first.train.steps)]
    assert lengths == [training_length(second, step) for step in range(first.train.steps)]
    growing = round(first.train.growth_share * first.train.steps)
    assert max(lengths[: growing // 2]) == half_way and max(lengths) == 64


@pytest.mark.parametrize("task", ["copy", "recall", "mqar"])
def test_a_curriculum_changes_training_examples_and_no_others(task):
    old, new = (config_of({"train.curriculum": on}, task=task) for on in (False, True))
    for split in (("test", 0), ("validation",)):
        batches = [held_out_batch(c, c.build_task(), 28, split, 9).tokens for c in (old, new)]
        assert torch.equal(*batches)
    assert not torch.equal(*(training_batch(c, c.build_task(), 0).tokens for c in (old, new)))


def test_a_plugin_can_offer_a_curriculum():
    Path("first.py").write_text(documented("plugins.md", "first.py"))
    config = config_of(task="./first.py", steps=100)
    early, late = (training_batch(config, config.build_task(), step) for step in (0, 99))
    assert early.tokens.max() < 8 <= late.tokens.max()


def test_watching_changes_neither_the_weights_nor_the_name():
    posx.train(EASY, {"train.steps": 50}, out="plain", device="cpu")
    run = Path(posx.train(EASY, {"train.steps": 50, "eval.every": 20}, device="cpu").path[0])
    assert weights("results") == weights("plain")
    points = [json.loads(line) for line in (run / "validation.jsonl").read_text().splitlines()]
    assert [(p["step"], p["length"]) for p in points] == [
        (step, length) for step in (20, 40, 50) for length in (6, 8, 10)
    ]
    stored = posx.load_run(run)
    batch = held_out_batch(stored.config, stored.config.build_task(), 10, ("validation",), 128)
    guesses = stored.model(batch.tokens)[:, 5:9].argmax(-1)
    assert points[-1]["token_accuracy"] == (guesses == batch.tokens[:, 1:5]).sum().item() / 512


def test_eval_every_says_when_it_comes_too_late(cli):
    config = write_config(tiny())
    cli("train", "--config", config)
    for command in (("train", "--config", config), ("eval",)):
        assert "eval.every" in cli(*command, "--set", "eval.every=2").err


def test_a_run_stops_once_solved_and_resumes_to_the_bit_with_everything_on(cli, monkeypatch):
    everything = ("--set", "train.stop_at=0.99", "--set", "eval.every=10", "--device", "cpu")
    command = ("train", "--config", write_config(EASY), *everything, "--json")
    whole = cli(*command, "--out", "whole").json
    assert whole["steps"] < 200 and whole["solved"]
    for step in (9, 20, 25, whole["steps"]):
        with monkeypatch.context() as patch:
            interrupt_at(patch, step)
            cli(*command, expect=130)
    resumed = cli(*command).json
    assert weights("results") == weights("whole")
    for name in ("curve.jsonl", "validation.jsonl"):
        assert Path(resumed["run"], name).read_text() == Path(whole["run"], name).read_text()


def test_piped_training_shows_its_steps_and_a_piped_sweep_one_line_for_each_run(cli):
    flags = ("--config", write_config(EASY), "--set", "train.steps=100")
    err = cli("train", *flags, "--out", "alone").err
    assert re.search(r"step 100/100 loss [\d.]+, validation accuracy [01]\.\d{3}", err)
    err = cli("sweep", *flags, "--set", "grid.seed=[0,1]", "--workers", 1, "--tables-only").err
    first, second = [line for line in err.splitlines() if "alibi-copy" in line]
    assert re.match(r"\[1/2\] alibi-copy-s0-.*: done: exact match 1.000 at 6, solved", first)
    assert second.startswith("[2/2] alibi-copy-s1-")


def test_a_collapsed_run_gets_few_examples_and_a_typed_number_is_honoured():
    posx.train(tiny(recipe=2), {"eval.examples": "auto"})
    auto = posx.evaluate(lengths=[100, 512, 2048])
    assert list(auto.examples) == [256, 256, 64, 16]
    typed = posx.evaluate(lengths=2048, overrides={"eval.examples": 16})
    assert typed.token_accuracy[1] == auto.token_accuracy[3]
    assert list(posx.evaluate(lengths=512, overrides={"eval.examples": 70}).examples) == [70, 70]


def test_a_run_that_may_get_an_example_right_goes_on_to_the_whole_test():
    Path("first.py").write_text(documented("plugins.md", "first.py"))  # one target, so 1 in 16
    posx.train(tiny(recipe=2, task="./first.py"), {"eval.examples": "auto", "model.layers": 1})
    assert list(posx.evaluate(lengths=[512, 2048]).examples) == [256, 256, 128]
