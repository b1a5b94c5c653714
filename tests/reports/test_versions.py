"""Rows of earlier formats, recipes and score revisions."""

import json
from pathlib import Path

import pandas as pd
import pytest

from posx.config import recipes
from posx.config.identity import PLAIN, Variant
from posx.reports.rows import read_csv, to_csv
from posx.store import migrate
from posx.store.migrate import parse_variant
from tests.helpers import ROOT
from tests.reports.made_up import (
    DATA,
    cells,
    made_up_folder,
    made_up_rows,
    markdown,
    merged,
)

TASK = {"name": "x", "end_token": False, "unique": True, "pairs": 8, "filler": "a", "sizes": [1]}


@pytest.mark.parametrize(
    ("text", "variant"),
    [
        ("plain", PLAIN),
        ("yarn", Variant("yarn")),
        ("end_token", Variant(task={"end_token": True})),
        ("unique=false", Variant(task={"unique": False})),
        ("eval.seed=3", Variant(seed=3)),
        (
            "ntk, end_token, pairs=4, eval.seed=2",
            Variant("ntk", {"end_token": True, "pairs": 4}, 2),
        ),
        ("filler=7, sizes=[1, 2]", Variant(task={"filler": "7", "sizes": [1, 2]})),
        ("filler=a, b=c, pairs=null", Variant(task={"filler": "a, b=c", "pairs": None})),
    ],
)
def test_a_variant_of_format_1_is_read_back(text, variant):
    assert parse_variant(text, TASK) == variant and str(variant) == text


def test_a_csv_of_format_1_gains_the_new_columns_after_its_own():
    released = ROOT / "tests/data/release-0.1.0/study/results/results.csv"
    Path("new.csv").write_text(to_csv(read_csv(released)))
    old, new = pd.read_csv(released), pd.read_csv("new.csv")
    old["settings"] = [json.dumps({"recipe": 1, **json.loads(text)}) for text in old.settings]
    pd.testing.assert_frame_equal(new.iloc[:, : len(old.columns)], old)
    found = new.fillna({"extension": ""}).groupby("variant").first()
    assert tuple(found.loc["yarn", ["extension", "task_options"]]) == ("yarn", "{}")
    assert tuple(found.loc["pairs=4", ["extension", "task_options"]]) == ("", '{"pairs": 4}')
    assert set(new.score_revision) == {1} and read_csv(Path("new.csv")) == read_csv(released)


def test_a_new_rows_variant_is_never_parsed():
    rows = made_up_rows([1], variant=Variant("end_token"))  # an extension, despite its name
    Path("new.csv").write_text(to_csv(rows))
    assert read_csv(Path("new.csv"))[0].scored_as == Variant("end_token")


def test_decimal_commas_are_read():
    path = DATA / "excel-decimal-comma.csv"
    expected = pd.read_csv(path, sep=";", decimal=",")
    found = pd.DataFrame(map(vars, read_csv(path)))
    for column in ("token_accuracy", "exact_chance", "validation_loss", "train_seconds"):
        assert list(found[column]) == pytest.approx(list(expected[column]), rel=1e-12, abs=0)


@pytest.fixture
def recipe_9(monkeypatch):
    first = recipes.RECIPES[1]
    train = {**first["train"], "steps": 100, "lr": 0.5, "warmup_steps": 5}
    monkeypatch.setitem(recipes.RECIPES, 9, {**first, "train": train})


def test_recipes_are_labelled_by_number_and_by_their_departures(cli, add_run, recipe_9):
    for overrides in ({}, {"train.lr": 0.5}, {"recipe": 9}, {"recipe": 9, "train.steps": 4500}):
        add_run([1, 1], overrides)
    assert list(cells().index) == [
        "rope, recipe=1",
        "rope, recipe=1, train.lr=0.5",
        "rope, recipe=9",
        "rope, recipe=9, train.steps=4500",
    ]
    text = markdown(cli)
    assert "- rope, recipe=9: train.steps=100, train.lr=0.5, train.warmup_steps=5" in text
    assert list(cells(where="recipe=9").index) == [
        "rope, train.steps=100",
        "rope, train.steps=4500",
    ]


@pytest.fixture
def correct(monkeypatch):
    def add(**options):
        fix = migrate.Correction(50, "of a slip", lambda s: s.encoding["name"] == "rope", **options)
        monkeypatch.setattr(migrate, "CORRECTIONS", [fix])

    return add


def test_an_outdated_score_is_never_averaged_or_paired(cli, add_run, correct):
    correct()
    add_run([1, 0.75], score_revision=49)
    add_run([1, 0.25], {"seed": 1})
    add_run([1, 0.75], {"encoding.base": 5}, score_revision=1)
    for seed in (0, 1):
        add_run([1, 0.5], {"seed": seed, "encoding": "t5"}, score_revision=1)
    found = cells(baseline="rope")
    assert found.by_seed.to_dict() == {"t5": {0: 0.5, 1: 0.5}, "rope": {1: 0.25}}
    assert found.difference_mean["t5"] == 0.25
    text = markdown(cli)
    assert "| rope(base=5) | outdated | outdated | 0/0 | - |" in text and "0.750" not in text
    assert "4 outdated scores left out, because of a slip. Score again with" in text
    stored = pd.read_csv("results/results.csv").dropna(subset="outdated")
    assert list(stored.exact_match) == [1, 0.75] * 2 and set(stored.outdated) == {"of a slip"}


@pytest.mark.parametrize("chance_only", [False, True])
def test_an_outdated_row_loses_a_merge_even_with_more_examples(correct, chance_only):
    correct(chance_only=chance_only)
    old, new = made_up_rows([1], score_revision=1, examples=999), made_up_rows([0.5])
    assert merged(old + new) == merged(new + old) == new


def test_a_correction_of_chance_withholds_only_that(cli, add_run, correct):
    correct(chance_only=True)
    add_run([1, 0.75], score_revision=1)
    add_run([1], {"encoding": "t5"}, chance=0.25)
    text = markdown(cli)
    assert "| rope | 1.000 | 0.750 | 1/1 | 64 |" in text and "| chance | 0.250 | outdated |" in text


def test_a_stored_score_with_no_revision_has_the_first(cli, correct):
    correct()
    (path,) = made_up_folder([1]).path.glob("scores/*")
    score = json.loads(path.read_text())
    path.write_text(json.dumps({key: score[key] for key in score.keys() - {"revision"}}))
    assert "| rope | outdated |" in markdown(cli)
