"""posx loses no file of the user's, and keeps a paper's paths current."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import posx
from posx.store import outputs
from tests.helpers import ROOT, snapshot, write_config
from tests.reports.made_up import made_up_folder

TABLE = Path("results/tables/copy-64-exact_match.tex")


def backups(name):
    return [path.read_bytes() for path in sorted(Path("results/backups").glob(f"*/{name}"))]


def report(cli, *arguments):
    return cli("report", "--tables-only", *arguments).err


def test_a_copy_of_a_table_stays_and_an_edit_is_moved(cli):
    made_up_folder([1, 0.5])
    report(cli)
    final = shutil.copy(TABLE, TABLE.with_name("final.tex"))
    edited = TABLE.read_bytes() + b"% mine\n"
    TABLE.write_bytes(edited)
    made_up_folder([1, 0.7], {"seed": 1})
    assert f"tables/{TABLE.name} to results/backups/1" in report(cli)
    assert backups(f"tables/{TABLE.name}") == [edited]
    assert "0.500" in Path(final).read_text() and "0.600" in TABLE.read_text()
    assert "warning" not in report(cli)


def test_only_unedited_files_go_when_they_are_out_of_date():
    folder = Path("results")
    outputs.write(folder, dict.fromkeys(["figures/a", "figures/b", "tables/c"], "old"))
    for name in ("b", "mine"):
        (folder / "figures" / name).write_text("mine")
    outputs.write(folder, {"figures/d": "new"}, replaces=["figures"])
    assert {path.name for path in folder.glob("*/*")} == {"b", "mine", "c", "d"}


@pytest.mark.parametrize("record", ["", "[]", '{"../mine": 1, "/": null}'])
def test_a_damaged_record_costs_no_file(record):
    folder = Path("results")
    outputs.write(folder, {"tables/a": "old"})
    (folder / ".posx-outputs.json").write_text(record)
    with pytest.warns(UserWarning, match="moved tables/a"):
        outputs.write(folder, {"tables/a": "new"}, replaces=["tables"])
    assert backups("tables/a") == [b"old"] and (folder / "tables/a").read_text() == "new"


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        (["--where", "seed=0"], "seed=0"),
        (["--metric", "loss"], "metrics=loss"),
        (["--baseline", "rope", "--where", "task=copy"], "baseline=rope+task=copy"),
        (["--config", "one.yaml"], "one"),
        (["theirs"], "theirs"),
    ],
)
def test_a_view_has_its_own_folder_which_a_plain_report_leaves(cli, flags, name):
    for seed, task in ((0, "copy"), (1, "copy"), (1, "recall")):
        made_up_folder([1, seed], {"seed": seed, "task": task})
    made_up_folder([1, 1], {"encoding": "t5"}, out="theirs")
    write_config({"recipe": 1}, "one.yaml")
    report(cli)
    before = snapshot("results")
    assert f"Wrote results/views/{name}/" in report(cli, *flags)
    after = snapshot("results")
    assert before.items() < after.items()
    report(cli)
    assert snapshot("results") == after


def test_views_whose_names_read_alike_have_different_folders():
    for label, base in (("a b", 2), ("a/b", 3)):
        made_up_folder([1], {"label": label, "encoding.base": base})
        posx.report(where=f"label={label}", figures=False)
    assert len(list(Path("results/views").glob("*/report.md"))) == 2


@pytest.mark.parametrize(
    "section", [{"where": {"seed": 0}}, {"best": "train.lr"}], ids=["where", "best"]
)
def test_a_configs_filter_covers_its_own_report_alone(cli, section):
    for seed, lr in ((0, 0.01), (1, 0.01), (0, 0.02)):
        made_up_folder([1], {"seed": seed, "train.lr": lr})
    config = {"recipe": 1, "train": {"lr": 0.01}, "grid": {"seed": [0, 1]}, "report": section}
    report(cli, "--config", write_config(config))
    assert len(cli("report", "--tables-only", "--json").json) == 3


@pytest.mark.parametrize("gone", ["scores", "."])
def test_scores_that_were_deleted_are_kept_in_a_backup(cli, gone):
    made_up_folder([1], {"seed": 1})
    folder = made_up_folder([1, 0.5])
    report(cli)
    before = Path("results/results.csv").read_bytes()
    shutil.rmtree(folder.path / gone)
    assert "moved results.csv" in report(cli)
    assert "warning" not in report(cli) and backups("results.csv") == [before]


@pytest.mark.parametrize(("weights", "copied"), [("aa", 0), ("bb", 1)])
def test_a_backup_is_made_for_other_weights_and_not_for_a_larger_test(cli, weights, copied):
    folder = made_up_folder([1], {"eval.examples": 8})
    report(cli)
    shutil.rmtree(folder.path)
    made_up_folder([1, 1], weights=weights)
    report(cli)
    assert len(backups("results.csv")) == copied


def test_a_column_that_the_user_added_is_kept_in_a_backup(cli, add_run):
    add_run([1])
    report(cli)
    pd.read_csv("results/results.csv").assign(mine="x").to_csv("results/results.csv", index=False)
    before = Path("results/results.csv").read_bytes()
    report(cli)
    assert backups("results.csv") == [before]


def test_the_users_own_files_of_the_same_names_stay_in_place(cli):
    made_up_folder([1, 0.5], out=".")
    for name in ("results.csv", "summary.json", "report.md", "report.tex"):
        Path(name).write_text("mine\n")
    before = snapshot()
    assert report(cli, "--out", ".").count("left as it is") == 4
    assert "| rope | 1.000 | 0.500 |" in Path("posx-report.md").read_text()
    written = set(snapshot())
    assert "warning" not in report(cli, "--out", ".")
    assert before.items() <= snapshot().items() and set(snapshot()) == written
    shutil.rmtree("runs")
    assert len(cli("report", "--out", ".", "--json", "--tables-only").json) == 2


def test_a_folder_with_no_record_keeps_its_paths_and_loses_nothing(cli):
    shutil.copytree(ROOT / "tests/data/release-0.1.0/record", "results")
    Path("results/report.html").write_text("old")
    before = {path: content for path, content in snapshot("results").items() if content}
    outputs.write(Path("results"), {"show/rope.png": "as `posx show` writes it"})
    report(cli)
    cli("report")
    assert not list(Path().rglob("posx-*"))
    for path, content in before.items():
        assert path.read_bytes() != content
        assert backups(path.relative_to("results")) == [content]
    assert "warning" not in cli("report").err
