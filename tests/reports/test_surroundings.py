"""The user's own files and settings, and stored files that hold odd things."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from posx.store import outputs
from tests.helpers import ROOT, environment, snapshot
from tests.reports.made_up import DATA, made_up_folder

TABLES = ["results.csv", "results.json", "summary.json", "report.md", "report.tex"]


def copies():
    return [path.read_bytes() for path in Path("results").glob("results-*.csv")]


def test_scores_that_were_deleted_are_kept_in_a_copy(cli):
    folder = made_up_folder([1, 0.5])
    cli("report", "--tables-only")
    before = Path("results/results.csv").read_bytes()
    shutil.rmtree(folder.path / "scores")
    assert "2 scores that the new table lacks" in cli("report", "--tables-only").err
    assert "warning" not in cli("report", "--tables-only").err and copies() == [before]


@pytest.mark.parametrize(("weights", "copied"), [("aa", 0), ("bb", 1)])
def test_a_copy_is_made_for_other_weights_and_not_for_a_larger_test(cli, weights, copied):
    folder = made_up_folder([1], {"eval.examples": 8})
    cli("report", "--tables-only")
    shutil.rmtree(folder.path)
    made_up_folder([1, 1], weights=weights)
    cli("report", "--tables-only")
    assert len(copies()) == copied


def test_a_column_that_the_user_added_is_kept_in_a_copy(cli, add_run):
    add_run([1])
    pd.read_csv("results/results.csv").assign(mine="x").to_csv("results/results.csv", index=False)
    before = Path("results/results.csv").read_bytes()
    cli("report", "--tables-only")
    assert copies() == [before]


def test_files_that_posx_did_not_write_are_kept(cli):
    made_up_folder([1, 0.5], out=".")
    Path("figures").mkdir()
    pictures = ["figures/copy-64-exact_match.png", "figures/mine.png", "figures/index.txt"]
    for name in [*TABLES, "report.html", *pictures]:
        Path(name).write_text("mine\n")
    before = snapshot()
    reply = cli("report", "--out", ".")
    assert reply.err.count("left as it is") == 8 and "posx-report.md, " in reply.err
    assert "| rope | 1.000 | 0.500 |" in Path("posx-report.md").read_text()
    written = set(snapshot())
    assert "left as it is" not in cli("report", "--out", ".").err
    assert before.items() <= snapshot().items() and set(snapshot()) == written
    shutil.rmtree("runs")
    assert len(cli("report", "--out", ".", "--json", "--tables-only").json) == 2


def test_a_released_folders_reports_and_figures_are_rewritten(cli):
    shutil.copytree(ROOT / "tests/data/release-0.1.0/record", "results")
    figure = Path("results/figures/copy-64-exact_match.png")
    figure.write_bytes(b"old")
    assert "left as it is" not in cli("report").err
    assert figure.read_bytes().startswith(b"\x89PNG") and not list(Path().rglob("posx-*"))


def test_printed_formats_are_utf_8_under_any_locale(add_run):
    add_run([1], {"label": "θ β"})
    command = [sys.executable, "-m", "posx", "report", "--tables-only", "--format"]
    for name, file in (("csv", "results.csv"), ("md", "report.md")):
        variables = {**environment(), "PYTHONIOENCODING": "cp1252"}
        printed = subprocess.run([*command, name], capture_output=True, env=variables).stdout
        assert printed == Path("results", file).read_bytes() and "θ β".encode() in printed


def edit(folder, key, value):
    record = part = json.loads((folder.path / "run.json").read_text())
    *sections, last = key.split(".")
    for section in sections:
        part = part[section]
    part[last] = value
    (folder.path / "run.json").write_text(json.dumps(record))


@pytest.mark.parametrize("source", ["folder", "csv"])
def test_control_characters_reach_no_output(cli, source):
    label = "\x1b[31mred\x00\x9b\x07\u202e!"
    if source == "folder":
        made_up_folder([1])
        folder = made_up_folder([1], {"train.lr": 1})
        for key in ("label", "train.optimizer", "encoding.layout", "task.extra"):
            edit(folder, f"settings.{key}", label + "\ud800")
        edit(folder, "note", label)
        edit(folder, "failure", {"status": "failed", "reason": label})
    else:
        Path("results").mkdir()
        text = (DATA / "merge-box1.csv").read_text().replace(",rope,copy,", f",{label},copy,")
        Path("results/results.csv").write_text(text, "utf-8")
    reply = cli("report")
    written = [Path("results", name).read_text("utf-8") for name in [*TABLES, "report.html"]]
    labels = [cell["label"] for cell in json.loads(written[2])["cells"]]
    for text in [reply.out, reply.err, *written, *labels]:
        assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]", text)
    assert "[31mred !" in reply.out


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("settings.label", 5),
        ("settings.eval.lengths", ["long"]),
        ("settings.eval.lengths", [-1]),
        ("settings.eval.examples", "many"),
        ("settings.train.length", 0),
        ("settings.recipe", "two"),
    ],
)
def test_a_run_with_an_odd_value_is_named_and_the_others_report(cli, key, value):
    made_up_folder([1])
    folder = made_up_folder([], {"seed": 1})
    edit(folder, key, value)
    reply = cli("report", "--json", "--tables-only")
    assert [row["seed"] for row in reply.json] == [0]
    assert f"{folder.path.name}/run.json is damaged" in reply.err


@pytest.mark.parametrize("value", [5, None, "x", [{"a": 1}], {"a": [None]}, float("nan")])
def test_a_setting_that_reports_do_not_know_is_only_a_label(cli, value):
    made_up_folder([1])
    for seed, key in enumerate(["model", "train.lr", "encoding.base", "later"], 1):
        edit(made_up_folder([1], {"seed": seed}), f"settings.{key}", value)
    flags = ["--baseline", "rope", "--json", "--tables-only"]
    assert len(cli("report", *flags).json) == 5


@pytest.mark.parametrize(
    ("flags", "changes"), [(["--metric", "loss"], False), (["--where", "seed=0"], True)]
)
def test_a_look_at_the_results_deletes_no_table_and_names_those_it_changes(cli, flags, changes):
    for seed, task in ((0, "copy"), (1, "copy"), (1, "recall")):
        made_up_folder([1, seed], {"seed": seed, "task": task})
    cli("report", "--tables-only")
    before = snapshot("results/tables")
    err = cli("report", "--tables-only", *flags).err
    after = snapshot("results/tables")
    changed = [path for path in before if after[path] != before[path]]
    assert all(path.name in err for path in changed) and (changed or not changes)
    err = cli("report", "--tables-only").err
    assert snapshot("results/tables") == before
    assert all(path.name in err for path in after.keys() - before.keys())


def test_a_look_keeps_the_other_figures_as_posxs_own(recwarn):
    folder, first, second = Path("figures"), "copy-64-exact_match.png", "copy-64-loss.png"
    outputs.write_set(folder, {first: b"1"})
    outputs.write_set(folder, {second: b"2"}, temporary=True)
    assert (folder / first).exists() and not recwarn.list
    outputs.write_set(folder, {first: b"3"})
    assert (folder / first).read_bytes() == b"3" and not (folder / second).exists()
    assert second in str(recwarn.pop().message)


def test_a_look_at_another_folder_deletes_no_table_of_this_one(cli):
    made_up_folder([1, 0])
    made_up_folder([1, 0], {"task": "recall"})
    made_up_folder([1, 1], {"encoding": "t5"}, out="theirs")
    cli("report", "--tables-only")
    before = snapshot("results/tables")
    assert "copy-64-exact_match.tex" in cli("report", "theirs", "--tables-only").err
    assert snapshot("results/tables").keys() == before.keys()


def test_eval_names_the_report_that_it_wrote_and_not_the_users_own(cli, swept):
    (swept / "report.md").write_text("mine\n")
    last = cli("eval", "rope-copy-s0").err.splitlines()[-1]
    assert last == "Wrote results/results.csv, results/posx-report.md"
