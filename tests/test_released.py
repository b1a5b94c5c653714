"""What each release stored, and its documented flags and functions.

Each release wrote its own folder in tests/data, so never regenerate those.
"""

import inspect
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
import typer
from safetensors.torch import load_file

import posx
from posx.cli.app import app
from tests.helpers import ROOT, close, weights, write_config

FIRST, SECOND, THIRD, FOURTH = RELEASES = ("0.1.0", "0.2.0", "0.3.0", "0.4.0")
_LABELS_WITH_OLD_DEFAULTS = {
    "t5": "t5(buckets=7, max_distance=14)",
    "mix(gated_delta(layers=[0]), shaw(layers=[1]))": (
        "mix(gated_delta(layers=[0]), shaw(layers=[1], clip=14))"
    ),
}
each_release = pytest.mark.parametrize("release", RELEASES)


def folder(release):
    return ROOT / "tests" / "data" / f"release-{release}"


def pinned(release, name):
    return json.loads((folder(release) / f"{name}.json").read_text())


def copy_study(release):
    shutil.copytree(folder(release) / "study", ".", dirs_exist_ok=True)
    for path in Path().glob("*.yaml") if release == FIRST else ():
        path.write_text(f"recipe: 1\n{path.read_text()}")  # the changelog's upgrade step
    if release == SECOND:
        path = Path("study.yaml")
        path.write_text(path.read_text().replace("t5", json.dumps(with_old_defaults("t5", 28))))


def with_old_defaults(name, length):
    """The changelog's upgrade step for a config that relied on a default which has changed."""
    options = {
        "shaw": {"clip": length // 2},
        "t5": {"max_distance": length // 2, "buckets": min(32, length // 4)},
        "cope": {"positions": length // 4},
    }
    return {"name": name, **options[name]} if name in options else name


def upgraded(config):
    if isinstance(config, str) or not isinstance(config.get("encoding"), str):
        return config
    length = config.get("train", {}).get("length", 64)
    return {**config, "encoding": with_old_defaults(config["encoding"], length)}


def states(cli, config, *flags):
    found = cli("sweep", "--config", config, "--dry-run", "--json", *flags).json
    return {state["run"]: state["state"] for state in found}


def keys_in(value, depth=3):
    """The dotted paths of a JSON value's keys. A list stands for all of its items."""
    if isinstance(value, list):
        return {path for item in value for path in keys_in(item, depth)}
    if not isinstance(value, dict) or not depth:
        return set()
    inner = {f"{key}.{path}" for key in value for path in keys_in(value[key], depth - 1)}
    return {*value, *inner}


def attended(spec):
    """Attention's output, on inputs that no random number generator has a part in."""
    q, k, v = torch.arange(144.0).square().remainder(23).sub(11).div(8).view(3, 1, 2, 6, 4)
    with torch.no_grad():
        return posx.attend(q, k, v, posx.build_encoding(spec, 8, 2, 2, 28)).flatten()


def logits(run):
    """The first few logits of some tokens, on both sides of the training length."""
    model = posx.load_run(run, trust_code=True).model
    with torch.no_grad():
        return model(torch.arange(40)[None] * 7 % 11)[0, 3::12, :6].flatten()


def assert_trained_as(expected, row, path):
    curve = Path(path, "curve.jsonl").read_text().splitlines()
    assert row.run == expected["run"]
    # Another CPU rounds differently, so this can't be to the bit.
    assert [json.loads(line)["loss"] for line in curve] == pytest.approx(expected["curve"], 2e-3)
    for column in ("loss", "validation_loss"):
        assert getattr(row, column) == pytest.approx(expected[column], 2e-3)


@pytest.mark.parametrize(("release", "recipe"), [(FIRST, {"recipe": 1}), (SECOND, {})])
def test_each_encoding_and_task_keeps_its_run_name(cli, release, recipe):
    copy_study(release)
    names = pinned(release, "names")
    names.pop("rope-copy-s0-0f5d857dc528", None)  # an idle random_offset, which is now refused
    configs = [upgraded(config) for config in names.values()]
    grid = [{key: [value] for key, value in config.items()} for config in configs]
    assert list(states(cli, write_config({**recipe, "grid": grid}))) == list(names)


@pytest.mark.parametrize(
    ("release", "expected"),
    [
        pytest.param(release, expected, id=f"{release}-{expected['run']}")
        for release in RELEASES
        for expected in pinned(release, "trained")
    ],
)
def test_a_short_run_trains_as_it_did(release, expected):
    """Each release's first case resumes from its study's half-finished checkpoint."""
    copy_study(release)
    recipe = {"recipe": 1} if release == FIRST else None
    (row,) = posx.train(upgraded(expected["config"]), recipe, device="cpu").itertuples()
    assert_trained_as(expected, row, row.path)


@each_release
def test_a_half_finished_run_resumes(cli, release):
    copy_study(release)
    assert "resuming from step 10" in cli("train", "--config", "unfinished.yaml").err


@each_release
def test_a_stored_study_opens_whole(cli, release):
    copy_study(release)
    stored = pd.read_csv("results/results.csv")
    stored["settings"] = [json.dumps({"recipe": 1, **json.loads(text)}) for text in stored.settings]
    stored["settings"] = stored.settings.str.replace("/tmp/study/", "")
    stored["solved"] = stored.solved.where(stored.status != "pending")  # which has no verdict
    if release != FOURTH:
        stored["label"] = stored.label.replace(_LABELS_WITH_OLD_DEFAULTS)
    for source in ("results/results.csv", "results"):
        cli("report", source, "--out", "again", "--tables-only")
        again = pd.read_csv("again/results.csv")
        again["provenance"] = again.provenance.str.replace(r", stack \d+", "", regex=True)
        pd.testing.assert_frame_equal(again[stored.columns], stored)
        shutil.rmtree("again")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("release", "rows"), [(FIRST, 18), (SECOND, 28), (THIRD, 18), (FOURTH, 16)]
)
def test_a_stored_study_trains_nothing_again_and_scores_alike(release, rows):
    copy_study(release)
    stored, before = pd.read_csv("results/results.csv").query("status == 'ok'"), weights("results")
    for scores in Path("results").glob("runs/*/scores"):
        shutil.rmtree(scores)
    curves = {path: path.stat().st_mtime_ns for path in Path("results").glob("runs/*/curve.jsonl")}
    fresh = posx.sweep("study.yaml", device="cpu", workers=1)
    assert weights("results") == before
    assert {path: path.stat().st_mtime_ns for path in curves} == curves
    both = stored.merge(fresh, on=["run", "variant", "length", "examples"])
    assert len(both) == len(stored) == rows
    if release == FIRST:  # these two ended on an untrained row, which has since been corrected
        both = both.query("variant not in ('clamp', 'interpolate') or length == 28")
    assert list(both.loss_y) == pytest.approx(list(both.loss_x), 1e-4)


@pytest.mark.parametrize("release", [SECOND, THIRD, FOURTH])
def test_stored_runs_give_the_same_logits(release):
    copy_study(release)
    for run, expected in pinned(release, "logits").items():
        close(logits(run), expected, 1e-4)


def test_a_saved_layer_still_loads():
    saved = load_file(folder(THIRD) / "layer.safetensors")
    x = saved.pop("x")
    y = saved.pop("y")
    layer = posx.Attention(8, 2, with_old_defaults("shaw", 16), 16, layer=2, kv_heads=1, gate=True)
    layer.load_state_dict(saved)
    close(layer(x), y)


@pytest.mark.parametrize("plugin", ["fading.py", "sigmoid.py", "mine.py", "first.py"])
def test_a_released_plug_in_passes_its_checks(cli, plugin):
    copy_study(SECOND)
    cli("check", plugin, "--device", "cpu")


@pytest.mark.parametrize("plugin", pinned(SECOND, "attended"))
def test_a_released_plug_in_attends_as_it_did(plugin):
    copy_study(SECOND)
    close(attended(plugin), pinned(SECOND, "attended")[plugin])


@pytest.mark.parametrize("command", pinned(SECOND, "keys"))
def test_no_key_of_a_commands_json_has_gone(cli, command):
    copy_study(SECOND)
    now = keys_in(cli(*command.split(), "--json").json)
    assert set(pinned(SECOND, "keys")[command]) <= now


def test_no_flag_or_argument_has_gone():
    commands = typer.main.get_command(app).commands
    surface = pinned(THIRD, "surface")
    for name, flags in surface["flags"].items():
        assert set(flags) <= {flag for option in commands[name].params for flag in option.opts}
    for name, arguments in surface["python"].items():
        assert name in posx.__all__ and getattr(posx, name) is not None
        if arguments:
            now = inspect.signature(getattr(posx, name)).parameters.values()
            spelled = [f"{p.name}:{p.kind.name}" for p in now]
            positional = [argument for argument in arguments if "KEYWORD_ONLY" not in argument]
            assert spelled[: len(positional)] == positional and set(arguments) <= set(spelled)
