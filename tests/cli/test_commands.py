import json
import subprocess
import sys
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

from tests.helpers import ROOT, SIX, python

ROW_KEYS = (
    "run task encoding variant seed train_length length examples status token_accuracy "
    "exact_match chance solved settings"
).split()


def test_help_imports_nothing_heavy():
    out = python(
        "import sys, posx.cli; assert posx.cli.run(['--help']) == 0\n"
        "assert not {'torch', 'numpy', 'pandas', 'pydantic', 'rich'} & set(sys.modules)"
    )
    assert all(
        name in out for name in "train eval sweep report init list sample show check".split()
    )


def test_train_then_eval_as_users_type_them(cli):
    quick = ("--set", "train.steps=3", "--set", "eval.examples=2")
    trained = cli("train", "--config", "rope.yaml", *quick, "--json").json
    assert trained["steps"] == 3 and Path(trained["run"]).parent == Path("results/runs")
    cli("train", "--config", "alibi.yaml", *quick)
    assert "NOT solved" in cli("train", "--config", "rope.yaml", *quick).out

    out = cli("eval", "--lengths", "512,2048").out
    assert all(word in out for word in ("64*", "512", "2048", "rope †")) and "alibi" not in out
    rows = cli("eval", "--lengths", "2k", "--json").json
    assert [row["length"] for row in rows] == [64, 2048] and set(ROW_KEYS) <= set(rows[0])
    assert json.loads(rows[0]["settings"])["train"]["steps"] == 3
    assert "| alibi †" in Path("results/report.md").read_text()
    assert len(Path("results/results.csv").read_text().splitlines()) == 5


def test_list_draws_the_grid(cli):
    found = {e["name"]: (e["cell"], e["point"]) for e in cli("list", "--json").json["encodings"]}
    assert [found[name] for name in SIX] == [
        ("absolute, fixed", "embedding"),
        ("absolute, learned", "embedding"),
        ("relative, learned", "query_key"),
        ("relative, learned", "score"),
        ("relative, fixed", "query_key"),
        ("relative, fixed", "score"),
    ]
    out = cli("list").out
    assert "alibi (score)" in out and "flipflop" in out
    assert all(f"{name}.yaml" in out for name in SIX)


def test_sample_shows_targets_under_tokens(cli):
    tokens, targets = cli("sample", "--length", 6).out.strip().splitlines()
    _, bos, a, b, separator, *again = tokens.split()
    assert (bos, separator, again) == ("BOS", "SEP", [a, b])
    assert targets.split() == ["targets", ".", ".", ".", a, b, "."]


def test_a_wheel_sets_up_a_study_anywhere_and_keeps_edits(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall("site")
    assert Path("site/posx/reports/render/page.html").exists()
    Path("study/configs").mkdir(parents=True)
    Path("study/configs/sweep.yaml").write_text("seed: 7")
    posx = f"env PYTHONPATH={tmp_path / 'site'} {sys.executable} -m posx"
    subprocess.run([*posx.split(), "init", "study"], check=True)
    assert Path("study/configs/rope.yaml").read_text() == (ROOT / "configs/rope.yaml").read_text()
    command = [
        "make",
        "-C",
        "study",
        "sweep",
        f"POSX={posx}",
        "ARGS=--dry-run",
        "CONFIG=sweep.yaml",
    ]
    assert "rope-copy-s7-" in subprocess.run(command, capture_output=True, text=True).stdout
