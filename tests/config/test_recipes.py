import json
import shutil
from pathlib import Path

import pytest

import posx
from posx.config import recipes
from posx.study import load_study
from tests.helpers import ROOT, tiny, write_config


@pytest.fixture
def newer(monkeypatch):
    """A later recipe, with other defaults."""
    first = recipes.RECIPES[1]
    changed = {"train": {**first["train"], "lr": 0.5}, "model": {**first["model"], "qk_norm": True}}
    monkeypatch.setitem(recipes.RECIPES, 9, {**first, **changed})


def cell(config):
    return load_study(config).cells[0]


def test_the_values_are_in_the_name_and_the_number_is_not(newer):
    spelled_out = {"recipe": 1, "train": {"lr": 0.5}, "model": {"qk_norm": True}}
    assert cell({"recipe": 9}).name == cell(spelled_out).name != cell({"recipe": 1}).name
    undone = {"recipe": 9, "train": {"lr": 0.02}, "model": {"qk_norm": False}}
    assert cell(undone).name == cell({"recipe": 1}).name == "rope-copy-s0-99b65a5dad5c"


def test_an_old_record_takes_recipe_1_for_the_keys_that_it_lacks(newer):
    shutil.copytree(ROOT / "tests" / "data" / "format-1", "results")
    (path,) = Path("results").glob("runs/*/run.json")
    record = json.loads(path.read_text())
    del record["settings"]["model"]["qk_norm"], record["settings"]["train"]["lr"]
    path.write_text(json.dumps(record))
    config = posx.load_run(path.parent).config
    assert (config.recipe, config.model.qk_norm, config.name) == (1, False, path.parent.name)


def test_a_recipe_is_stored_and_can_be_swept(cli, newer):
    run = posx.load_run(posx.train(tiny(recipe=9)).path[0])
    assert (run.config.recipe, run.config.train.lr) == (9, 0.5)
    assert [c.train.lr for c in load_study({"grid": {"recipe": [1, 9]}}).cells] == [0.02, 0.5]
    reply = cli("train", "--config", write_config({"recipe": 77}), expect=2)
    assert "config.yaml:1: recipe: this posx has no recipe 77" in reply.err


def test_a_stored_config_with_no_recipe_still_names_its_own_run():
    (path,) = (ROOT / "tests" / "data" / "format-1" / "runs").glob("*/config.yaml")
    assert "recipe" not in path.read_text()
    assert cell(path).name == path.parent.name


def test_recipe_2_is_frozen_and_is_the_default():
    assert cell({}).name == cell({"recipe": 2}).name == "rope-copy-s0-51b7445dd41d"
