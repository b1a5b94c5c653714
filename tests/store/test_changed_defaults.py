"""Shaw, T5 and CoPE had other defaults until 0.3.0, and their labels left those out."""

import json
from pathlib import Path

import pandas as pd
import pytest

import posx
from posx.store import migrate
from posx.study import load_study
from tests.helpers import tiny


def cell(encoding, length=64):
    return load_study({"encoding": encoding, "train": {"length": length}}).cells[0]


def label_when_read(config, stored_label):
    record = {"settings": config.to_dict(), "encoding_label": stored_label}
    return migrate.record(record, "run.json")["encoding_label"]


@pytest.mark.parametrize(
    ("encoding", "stored", "read"),
    [
        ({"name": "shaw", "clip": 32}, "shaw", "shaw(clip=32)"),
        ({"name": "shaw", "clip": 8}, "shaw(clip=8)", "shaw(clip=8)"),
        ({"name": "cope", "positions": 16}, "cope", "cope(positions=16)"),
        (
            {"name": "t5", "buckets": 16, "max_distance": 32},
            "t5",
            "t5(buckets=16, max_distance=32)",
        ),
        (
            {"name": "t5", "buckets": 8, "max_distance": 32},
            "t5(buckets=8)",
            "t5(buckets=8, max_distance=32)",
        ),
        (
            {
                "name": "mix",
                "parts": [
                    "alibi",
                    {"name": "shaw", "clip": 8, "layers": [0]},
                    {"name": "shaw", "clip": 32, "layers": [1]},
                ],
            },
            "mix(alibi, shaw(layers=[0], clip=8), shaw(layers=[1]))",
            "mix(alibi, shaw(layers=[0], clip=8), shaw(layers=[1], clip=32))",
        ),
    ],
)
def test_an_old_label_shows_the_default_that_it_left_out(encoding, stored, read):
    config = cell(encoding)
    assert label_when_read(config, stored) == read == config.encoding_label


@pytest.mark.parametrize("length", [8, 16, 64, 100, 512])
@pytest.mark.parametrize("name", ["shaw", "t5", "fire", "cope"])
def test_todays_defaults_stay_out_of_a_label(name, length):
    assert label_when_read(cell(name, length), name) == name


def test_an_old_run_is_never_named_or_averaged_as_one_with_todays_default():
    old = tiny(encoding={"name": "shaw", "clip": 14}, seed=1)
    record = Path(posx.train(old).path[0], "run.json")
    record.write_text(json.dumps({**json.loads(record.read_text()), "encoding_label": "shaw"}))
    assert set(posx.report(figures=False).label) == {"shaw(clip=14)"}

    posx.train(tiny(encoding="shaw"))
    posx.report(figures=False)
    pd.read_csv("results/results.csv").assign(label="shaw").to_csv("old.csv", index=False)
    for source in ("results", "old.csv"):
        found = posx.report(source, out="again", figures=False)
        seeds = {row.label: list(row.by_seed) for row in found.itertuples()}
        assert seeds == {"shaw": [0], "shaw(clip=14)": [1]}
