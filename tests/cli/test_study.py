"""posx runs, rm, predict, schema, init and eval --find-break."""

import itertools
import json
import os
import random
import re
import subprocess
import sys
import time
from pathlib import Path

import jsonschema
import pytest
import torch
import torch.nn.functional as F
import yaml

import posx
from posx.cli.app import app
from posx.config.load import SCHEMA_FILE, preset_files
from posx.jobs.find_break import bracket
from posx.training.trainer import Trainer
from tests.helpers import documented, environment, interrupt_at, python, tiny, weights, write_config


def test_runs_and_progress_lines_name_what_differs(cli):
    grid = {"encoding": ["alibi", {"name": "rope", "base": 5}, "rope"], "train.lr": [0.01, 1e30]}
    err = cli("sweep", "--config", write_config(tiny(grid=grid)), "--tables-only", expect=1).err
    assert "(encoding.base=5, train.lr=0.01): done" in err and " (train.lr=0.01): done" in err
    listed = posx.runs("train.lr=0.01")
    assert sorted(listed.differs) == ["", "encoding.base=10000", "encoding.base=5"]
    model = posx.load_run(listed.path[0]).model
    assert (
        listed.parameters[0] == sum(p.numel() for p in model.parameters()) and listed.steps[0] == 6
    )
    Path(listed.path[0], "run.json").write_text("{")
    states = [line.split()[1] for line in cli("runs").out.splitlines()[1:]]
    assert sorted(states) == [*["diverged"] * 3, "done", "done", "unreadable"]
    python("import sys, posx.cli; assert not posx.cli.run(['runs']) and 'torch' not in sys.modules")


def test_where_picks_runs_for_eval(cli, swept):
    rows = cli(
        "eval", "--where", "task=recall", "--where", "seed=1", "--lengths", 50, "--json"
    ).json
    assert {row["run"][:-13] for row in rows} == {"alibi-recall-s1", "rope-recall-s1"}


def test_rm_asks_first(cli, swept, monkeypatch):
    assert "pass --yes" in cli("rm", "rope-copy-s0", expect=2).err
    assert "name the runs" in cli("rm", "--yes", expect=2).err
    assert "several runs" in cli("rm", "rope-copy-s0", "alibi", "--yes", expect=2).err
    assert cli("rm", "--failed", "--json").json == []
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    for agreed, left in ((False, 8), (True, 6)):
        monkeypatch.setattr("posx.cli.results.confirm", lambda *_, agreed=agreed, **__: agreed)
        cli("rm", "--where", "task=copy", "--where", "seed=1", expect=int(not agreed))
        assert len(weights(swept)) == left
    assert "copy-s1" not in (swept / "results.csv").read_text()
    assert "copy-s1" in next(swept.glob("backups/*/results.csv")).read_text()


def test_rm_takes_only_failed_runs_and_never_a_folder_that_is_no_run(cli, swept):
    cli("train", "--config", write_config(tiny()), "--set", "train.lr=1e30", expect=1)
    assert len(posx.remove(failed=True)) == 1 and len(posx.runs()) == 8
    Path("mine").mkdir()
    Path("mine/run.json").write_text("{}")
    cli("rm", "mine", "--yes", expect=1)
    assert Path("mine/run.json").exists()


def test_predict_and_the_search_for_a_break_on_a_model_that_copies(cli):
    run = posx.train(
        {"recipe": 2, "encoding": "learned", "train": {"length": 10, "steps": 200}}
    ).run[0]
    found = cli("predict", run, "7 3 5 9", "--json").json
    assert (found["prompt"], found["answer"], found["correct"]) == (
        "BOS 7 3 5 9 SEP",
        "7 3 5 9",
        True,
    )
    assert posx.load_run(run).predict("bos 7,3,5,9 SEP 7")["answer"] == "3 5 9"
    assert "Wrong. It read 41 tokens" in cli("predict", run, *range(20)).out
    assert "'64' is no symbol" in cli("predict", run, "7 64", expect=2).err

    (edge,) = cli("eval", "--find-break", "--json").json
    assert (
        edge["fails_at"] == edge["holds_at"] + 1
        and edge["holds_score"] >= 0.9 > edge["fails_score"]
    )
    assert set(posx.report(figures=False).length) == {10}
    assert posx.evaluate(lengths=edge["fails_at"]).exact_match[1] == edge["fails_score"]
    assert "≥11" in cli("eval", "--find-break", "--lengths", 11).out


@pytest.mark.parametrize(
    ("task", "typed", "expected"),
    [
        ("reverse", "7 3 5", "5 3 7"),
        ("sort", "7 3 7", "3 7 7"),
        ("addition", "7 5 + 6 8", "3 4 1"),
        ("parity", "1 0 1", "1 1 0"),
        ("recall", "k1 v4 v9 k6 v7 SEP k6", "v7"),
        ("flipflop", "w 1 i 0 r", "1"),
        ("mqmtar", "7 2 : 5 9 _ 7 4 : 1 3 _ ? 7 4 ? 7 2", "1 3 5 9"),
        ("recall", "k1", None),
    ],
)
def test_each_task_reads_its_own_symbols(task, typed, expected):
    run = posx.load_run(posx.train(tiny(steps=1, task=task), {"train.length": 36}).path[0])
    assert run.predict(typed)["expected"] == expected


@pytest.mark.parametrize("edge", [64, 65, 127, 128, 1000, 4095])
def test_the_search_brackets_the_edge(edge):
    holds, fails = bracket(lambda length: length <= edge, 64, 4096)
    assert holds <= edge < fails <= max(holds + 1, 1.03 * holds)
    assert bracket(lambda _: True, 64, 100) == (100, None) and bracket(
        lambda _: False, 64, 100
    ) == (None, 64)


def test_the_schema_accepts_the_presets_and_the_docs_and_catches_slips(cli):
    schema = cli("schema").json
    assert schema == json.loads(SCHEMA_FILE.read_text()), f"run: posx schema > {SCHEMA_FILE}"
    texts = [path.read_text() for path in preset_files()]
    assert all("$schema=./posx.schema.json" in text for text in texts)
    texts += [documented("encodings.md", name) for name in ("mixed.yaml", "tuned.yaml")]
    for text in [
        *texts,
        documented("reports.md", "paper.yaml"),
        documented("plugins.md", "mine.yaml"),
    ]:
        jsonschema.validate(yaml.safe_load(text), schema)
    for slip in ("train: {step: 3}", "encoding: {name: alibi, base: 5}", "task: cpy", "seed: x"):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(yaml.safe_load(slip), schema)


def test_a_new_study_has_a_sound_template_and_keeps_its_results_in_git(cli):
    cli("init")
    cli("check", "mine.py", "--set", "train.length=16", "--set", "model.width=16")
    assert "18 pending" in cli("sweep", "--config", "mine.yaml", "--dry-run").out
    subprocess.run(["git", "init", "-q"], check=True)
    paths = ["results/results.csv", "results/report.md", "configs/posx.schema.json"]
    ignored = subprocess.run(["git", "check-ignore", *paths], capture_output=True, text=True)
    assert ignored.stdout.split() == ["results/report.md"] and Path(paths[2]).exists()


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("posx sw", "sweep"),
        ("posx train --config ro", "rope.yaml"),
        ("posx rm rope-copy-s1", "rope-copy-s1-"),
    ],
)
def test_the_shell_completes(swept, typed, expected):
    words = {
        "COMP_WORDS": typed,
        "COMP_CWORD": str(typed.count(" ")),
        "_POSX_COMPLETE": "complete_bash",
    }
    command = [sys.executable, "-m", "posx"]
    done = subprocess.run(command, env=environment() | words, capture_output=True, text=True)
    assert done.stdout.startswith(expected) and done.stdout.count(os.linesep) == 1


def test_help_groups_every_command(cli):
    out = cli("--help").out
    listed = re.findall(r"^  (\w+)", out[out.index("Run an") :], re.M)
    assert listed[:3] == ["train", "eval", "sweep"] and len(listed) == len(app.registered_commands)


def test_python_shows_progress_when_asked(capfd):
    posx.train(tiny(recipe=2))
    assert capfd.readouterr().err == ""
    posx.train(tiny(recipe=2, seed=1), progress=True)
    assert "step 6/6" in capfd.readouterr().err


def test_tensorboard_gets_the_stored_curves_once(cli):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    path = posx.train(tiny(), {"train.log_every": 2, "eval.every": 3}).path[0]
    for _ in range(2):
        cli("report", "--tables-only", "--tensorboard")
    (log,) = Path("results/tensorboard").rglob("events.*")
    events = EventAccumulator(str(log)).Reload()
    stored = [json.loads(line) for line in Path(path, "curve.jsonl").read_text().splitlines()]
    logged = {e.step: make_ndarray(e.tensor_proto).item() for e in events.Tensors("train/loss")}
    assert logged == pytest.approx({point["step"]: point["loss"] for point in stored})
    assert [event.step for event in events.Tensors("exact_match/length_40")] == [3, 6]


def test_a_progress_line_cuts_a_long_difference_short(cli):
    parts = [[{"name": "rope", "window": window}] * 6 for window in (4, 8)]
    grid = {"encoding": [{"name": "mix", "parts": each} for each in parts]}
    err = cli("sweep", "--config", write_config(tiny(grid=grid)), "--tables-only").err
    done = [line for line in err.splitlines() if " ...): done" in line]
    assert len(done) == 2 and max(map(len, done)) < 200
    assert min(map(len, posx.runs().differs)) > 200


def test_sample_gives_the_examples_that_a_text_is_scored_on(cli):
    draw = random.Random(0)
    Path("corpus.txt").write_text("".join(draw.choices("abcdefg ", k=20_000)))
    task = {"name": "text", "path": "corpus.txt", "scored": 8}
    config = tiny(task=task, eval={"lengths": [28], "examples": 3})
    row = posx.train(config, device="cpu").iloc[0]
    examples = posx.sample(task, 28, count=3)
    tokens, targets = (torch.tensor([e[key] for e in examples]) for key in ("tokens", "targets"))
    logits = posx.load_run(row.path).model(tokens)
    loss = F.cross_entropy(logits.mT, targets, ignore_index=posx.UNSCORED)
    assert loss.item() == pytest.approx(row.loss, 1e-5)


def test_sample_prints_columns_and_segments(cli):
    lines = [
        line.split() for line in cli("sample", "--length", 7, "--coordinates").out.splitlines()
    ]
    assert lines[0][4] == "SEP"
    assert lines[2:4] == [["columns", *"0120123"], ["segments", *"0001111"]]
    assert posx.sample("copy", 7, coordinates=True)[0]["columns"] == [0, 1, 2, 0, 1, 2, 3]


def test_check_prints_each_result_before_the_next_is_known(cli, capfd, monkeypatch):
    seen = []

    def slow_checks(*_):
        for name in ("first", "second"):
            seen.append(capfd.readouterr().out)
            yield {"encoding": "rope", "check": name, "passed": True, "detail": ""}

    monkeypatch.setattr("posx.commands.explore.run_checks", slow_checks)
    assert "2 of 2 checks passed" in cli("check", "rope").out
    assert seen == ["", "rope: first: ok\n"]


def test_processor_time_leaves_out_waiting_and_survives_a_stop(monkeypatch):
    advance = Trainer.advance
    monkeypatch.setattr(Trainer, "advance", lambda self: (time.sleep(0.1), advance(self)))
    monkeypatch.setattr(time, "process_time", itertools.count(step=0.001).__next__)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at(patch, 2)
        posx.train(tiny(steps=4))
    row = posx.train(tiny(steps=4)).iloc[0]
    assert row.cpu_seconds == pytest.approx(0.004) and row.train_seconds >= 0.4
    assert row.operations == 2 * posx.train(tiny(steps=2)).operations[0] > 0
