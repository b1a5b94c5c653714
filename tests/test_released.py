"""What release 0.1.0 promised. It wrote tests/data/release-0.1.0 itself: never regenerate that."""

import hashlib
import inspect
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import typer

import posx
from posx.cli.application import app
from tests.helpers import ROOT, weights, write_config

RELEASE = ROOT / "tests" / "data" / "release-0.1.0"


def pinned(name):
    return json.loads((RELEASE / f"{name}.json").read_text())


@pytest.fixture
def study():
    shutil.copytree(RELEASE / "study", ".", dirs_exist_ok=True)


def states(cli, config, *flags):
    found = cli("sweep", "--config", config, "--dry-run", "--json", *flags).json
    return {state["run"]: state["state"] for state in found}


def test_each_encoding_and_task_keeps_its_run_name(cli):
    names = pinned("names")
    grid = [{key: [value] for key, value in config.items()} for config in names.values()]
    assert list(states(cli, write_config({"grid": grid}))) == list(names)


@pytest.mark.parametrize(("preset", "digest"), pinned("presets").items())
def test_each_preset_keeps_its_runs(cli, preset, digest):
    names = " ".join(sorted(states(cli, preset, "--set", "recipe=1")))
    assert hashlib.sha256(names.encode()).hexdigest()[:16] == digest


@pytest.mark.parametrize("expected", pinned("trained"), ids=lambda expected: expected["run"])
def test_a_short_run_trains_as_it_did(study, expected):
    """The first case resumes from the study's half-finished checkpoint."""
    (row,) = posx.train(expected["config"], device="cpu").itertuples()
    curve = Path(row.path, "curve.jsonl").read_text().splitlines()
    assert row.run == expected["run"]
    # Another CPU rounds differently, so this can't be to the bit.
    assert [json.loads(line)["loss"] for line in curve] == pytest.approx(expected["curve"], 2e-3)
    for column in ("loss", "validation_loss"):
        assert getattr(row, column) == pytest.approx(expected[column], 2e-3)


def test_a_half_finished_run_resumes(cli, study):
    assert "resuming from step 10" in cli("train", "--config", "unfinished.yaml").err


def test_a_stored_study_opens_whole(cli, study):
    stored = pd.read_csv("results/results.csv")
    for source in ("results/results.csv", "results"):
        cli("report", source, "--out", "again", "--tables-only")
        again = pd.read_csv("again/results.csv")
        pd.testing.assert_frame_equal(again[stored.columns], stored)
        shutil.rmtree("again")


def test_a_stored_study_trains_nothing_again_and_scores_alike(cli, study):
    stored, before = pd.read_csv("results/results.csv").query("status == 'ok'"), weights("results")
    for scores in Path("results").glob("runs/*/scores"):
        shutil.rmtree(scores)
    fresh = posx.sweep("study.yaml", device="cpu", workers=1)
    assert weights("results") == before
    both = stored.merge(fresh, on=["run", "variant", "length", "examples"])
    assert len(both) == len(stored) == 18
    # These two ended on an untrained row, which has since been corrected.
    both = both.query("variant not in ('clamp', 'interpolate') or length == 28")
    assert list(both.loss_y) == pytest.approx(list(both.loss_x), 1e-4)


def test_no_flag_or_argument_has_gone():
    commands, surface = typer.main.get_command(app).commands, pinned("surface")
    for name, flags in surface["flags"].items():
        assert set(flags) <= {flag for option in commands[name].params for flag in option.opts}
    for name, arguments in surface["python"].items():
        assert name in posx.__all__ and getattr(posx, name) is not None
        if arguments:
            now = inspect.signature(getattr(posx, name)).parameters.values()
            spelled = [f"{p.name}:{p.kind.name}" for p in now]
            positional = [argument for argument in arguments if "KEYWORD_ONLY" not in argument]
            assert spelled[: len(positional)] == positional and set(arguments) <= set(spelled)
