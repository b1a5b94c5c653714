"""The user's locale, and stored files that hold odd things."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import environment
from tests.reports.made_up import DATA, made_up_folder

TABLES = ["results.csv", "results.json", "summary.json", "report.md", "report.tex"]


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
