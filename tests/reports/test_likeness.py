"""Only like is compared with like."""

from pathlib import Path

import pandas as pd
import pytest

from posx.config.identity import Variant
from posx.errors import PosxWarning
from tests.helpers import write_config
from tests.reports.made_up import (
    DATA,
    cells,
    made_up_folder,
    made_up_rows,
    markdown,
    merged,
)


def test_a_baseline_is_paired_on_the_same_test():
    stored = pd.read_csv(DATA / "baseline-switch.csv").query("variant == 'end_token'")
    means = stored.groupby("encoding").exact_match.mean()
    table = cells(DATA / "baseline-switch.csv", length=6, baseline="rope")
    found = table.loc["t5(buckets=2) + end_token"]
    assert found.baseline == "rope + end_token"
    assert found.difference_mean == means["t5"] - means["rope"] == 0


def test_a_baseline_that_lacks_the_test_is_not_paired(cli, add_run):
    add_run([1, 1])
    for variant in (Variant(), Variant(task={"end_token": True}), Variant(seed=1)):
        add_run([1, 0], {"encoding": "t5"}, variant)
    assert list(cells(baseline="rope").baseline.dropna().index) == ["t5"]
    assert "t5 + end_token has no single rope row" in markdown(cli, "--baseline", "rope")


def test_each_version_of_a_task_has_a_table(cli):
    stored = pd.read_csv(DATA / "edited-task.csv")
    text = markdown(cli, DATA / "edited-task.csv", "--baseline", "rope")
    assert stored.code.nunique() == 2 and "minus rope" not in text
    for code, rows in stored.groupby("code"):
        title = f"## first, code.task={code.split(chr(34))[-2][:8]}, trained at 16: token accuracy"
        table = text.partition(title)[2].partition("###")[0]
        assert f"| chance | {rows.chance.iloc[0]:.3f} |" in table
        assert {name for name in ("rope", "alibi") if f"| {name} " in table} == set(rows.encoding)


def test_a_baseline_trained_under_other_settings_is_named(cli, add_run):
    add_run([1, 1], {"train.steps": 400})
    add_run([1, 0], {"encoding": "t5"})
    add_run([1, 0], {"encoding": "alibi", "train.steps": 400})
    unlike = "train.steps=4500 against train.steps=400"
    assert f"was not trained as its baseline was: {unlike}." in markdown(cli, "--baseline", "rope")
    assert list(cells(baseline="rope").other_settings.dropna()) == [unlike]


def test_a_baseline_alone_gives_one_line_and_no_empty_table(cli, add_run):
    add_run([1, 1])
    reply = cli("report", "--baseline", "rope", "--tables-only")
    assert reply.err.count("no other row to compare") == 1
    assert reply.out == cli("report", "--tables-only").out


def test_a_difference_counts_only_the_seeds_that_were_paired(cli, add_run):
    for seed, theirs in enumerate([[1, 1], [1], [None, None]]):
        add_run([1, 1], {"seed": seed, "encoding": "t5"})
        add_run(theirs, {"seed": seed})
    assert "| 0.000 n=1 | 2 |" in markdown(cli, "--baseline", "rope")


@pytest.mark.parametrize("order", [(1, 2), (2, 1)])
def test_a_merge_keeps_one_set_of_weights(cli, order):
    paths = [DATA / f"merge-box{number}.csv" for number in order]
    reply = cli("report", *paths, "--json", "--tables-only")
    first = pd.read_csv(paths[0])
    assert [row["length"] for row in reply.json] == list(first.length)
    assert [row["loss"] for row in reply.json] == pytest.approx(list(first.loss))
    assert "different weights" in reply.err


@pytest.mark.parametrize("digits", [3, 9, 15])
def test_a_spreadsheets_rounding_does_not_make_other_weights(cli, digits):
    stored = pd.read_csv(DATA / "merge-box1.csv")
    stored.assign(length=[16, 24]).to_csv("rounded.csv", index=False, float_format=f"%.{digits}g")
    reply = cli("report", DATA / "merge-box1.csv", "rounded.csv", "--json", "--tables-only")
    assert [row["length"] for row in reply.json] == [16, 20, 24] and "warning" not in reply.err


def test_the_checksum_decides_where_there_is_one():
    first = made_up_rows([1], weights="aa", validation_loss=0.5)
    assert len(merged(first + made_up_rows([1, 1], weights="aa", validation_loss=0.7))) == 2
    with pytest.warns(PosxWarning, match="different weights"):
        assert merged(first + made_up_rows([1, 1], weights="bb", validation_loss=0.5)) == first


def test_a_merge_does_not_prefer_the_training_that_was_lucky():
    diverged = made_up_rows([None, None])
    with pytest.warns(PosxWarning, match="different weights"):
        assert merged(diverged + made_up_rows([1, 1], validation_loss=0.1)) == diverged


@pytest.mark.parametrize("precision", [None, "float32"])
def test_a_run_that_one_source_never_finished_gives_way(precision):
    trained = made_up_rows([1, 1], validation_loss=0.1)
    assert (
        merged(made_up_rows([None] * 3, status="pending", precision=precision) + trained) == trained
    )


def test_the_test_that_is_kept_decides_whether_a_run_is_solved():
    rows = merged(made_up_rows([0.95, 0.5], examples=20) + made_up_rows([0.8]))
    assert [(row.examples, row.solved) for row in rows] == [(256, False), (20, False)]


def test_reach_uses_the_lengths_that_all_seeds_have(cli, add_run):
    for seed in range(3):
        add_run([1] * (6 if seed == 0 else 5), {"seed": seed})
    assert "| 1.000 n=1 | 3/3 | ≥1024 |" in markdown(cli)


def test_the_set_up_gives_what_differs_between_tables(cli, add_run):
    add_run([1], {"train.steps": 800, "encoding": "shaw"})
    add_run([1], {"train.steps": 400, "encoding": "shaw", "task": "recall", "train.length": 32})
    set_up = markdown(cli).partition("## Set-up")[2].strip().splitlines()
    lines = dict(line[2:].split(": ", 1) for line in set_up)
    assert "train.steps=800" in lines["copy, trained at 64"]
    assert "train.steps=400" in lines["recall, trained at 32"]
    assert "encoding.clip=12" in lines["copy, trained at 64"]
    assert "encoding.clip=6" in lines["recall, trained at 32"]


def test_config_says_how_much_is_missing(cli):
    made_up_folder([1, 1])
    made_up_folder([1], {"seed": 1})
    config = write_config({"recipe": 1, "eval": {"lengths": [128]}, "grid": {"seed": [0, 1, 2, 3]}})
    reply = cli("report", "--config", config, "--tables-only")
    lack = "lacks 2 of the config's 4 runs and 1 score of its trained runs"
    assert lack in reply.err and lack in Path("results/views/config/report.md").read_text()
    whole = cli("report", "--config", config, "--set", "seed=0", "--tables-only")
    assert "lacks" not in whole.err
