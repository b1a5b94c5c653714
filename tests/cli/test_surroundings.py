"""Pipes, full disks, missing homes and habits from other tools: the result, or one line."""

import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

import posx
from posx.study import load_study
from tests.helpers import start, tiny, write_config


def test_a_reader_that_leaves_costs_no_file(swept):
    (swept / "results.csv").unlink()
    gone, pipe = os.pipe()
    os.close(gone)
    command = ("sweep", "--config", write_config(tiny()), "--tables-only")
    assert start(*command, stdout=pipe).wait(60) == 0
    assert (swept / "results.csv").exists()
    assert "Error" not in Path("log").read_text()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_under_stdout_is_one_line(swept):
    with Path("/dev/full").open("w") as full:
        assert start("report", "--tables-only", stdout=full).wait(60) == 1
    log = Path("log").read_text()
    assert "error: can't write the output: No space left" in log and "Traceback" not in log


def test_ctrl_c_while_starting_is_quiet():
    process = start("train", "--config", "rope.yaml", stderr=subprocess.PIPE)
    maps = Path(f"/proc/{process.pid}/maps")
    while maps.exists() and "libtorch" not in maps.read_text():
        time.sleep(0.01)
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=60)[1] == b"" and process.returncode == 130


def test_an_unreadable_folder_is_one_line(cli, monkeypatch):
    stat = os.stat  # root may read any folder, so the refusal is simulated

    def refuse(path, **options):
        if "private" in str(path):
            raise PermissionError(13, "Permission denied", str(path))
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", refuse)
    train = ("train", "--config", write_config(tiny()))
    for command, code in ((train, 2), (("report",), 2), (("eval",), 1)):
        assert "Permission denied" in cli(*command, "--out", "private/x", expect=code).err


def test_no_home_folder_costs_only_the_note_of_trust(cli, monkeypatch):
    for name in ("HOME", "XDG_STATE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    Path("mine.py").write_text("import posx\nclass Mine(posx.Encoding): pass")
    reply = cli("train", "--config", write_config(tiny(encoding="./mine.py")))
    assert "no home folder" in reply.err
    assert "--trust-code" in cli("eval", expect=2).err
    assert "no such file" in cli("train", "--config", "~/absent.yaml", expect=2).err


@pytest.mark.parametrize(
    ("command", "hint"),
    [
        ("train --config rope.yaml train.steps=200", "write --set train.steps=200"),
        ("sweep --set seed=1 +train.lr=1", "write --set train.lr=1"),
        ("train --config rope.yaml --train.steps 200", "write --set train.steps=VALUE"),
        ("report task=copy", "write --where task=copy"),
        ("eval --lengths 512 2048", "--lengths 512,2048"),
        ("sweep --lengths 512, 2k", "--lengths 512,2k"),
        ("sweep --set train.lr=[1,2]", "--set grid.train.lr=[...]"),
        ("train", "--config"),
    ],
)
def test_a_habit_gets_the_hint_that_fixes_it(cli, command, hint):
    assert hint in cli(*command.split(), expect=2).err


def test_numpy_values_work_wherever_plain_ones_do():
    grid = {"train.lr": np.logspace(-3, -2, 2), "seed": np.arange(1)}
    cells = load_study({"grid": grid, "model": {"qk_norm": np.True_, "width": np.int32(32)}}).cells
    plain = {"grid": {"train.lr": [0.001, 0.01]}, "model": {"qk_norm": True, "width": 32}}
    assert [cell.name for cell in cells] == [cell.name for cell in load_study(plain).cells]
    posx.train(tiny(), {"seed": np.int64(3)}, threads=np.int64(1))
    assert list(posx.evaluate(lengths=2 ** np.arange(5, 7)).length) == [28, 32, 64]
    assert len(posx.build_encoding("alibi", *np.array([12, 6, 1, 8])).slopes("cpu")) == 6


def test_control_characters_in_a_label_become_spaces(cli):
    reply = cli("train", "--config", write_config(tiny(label="\x1b[31mred\0")))
    assert reply.out.startswith("[31mred on copy")
    assert "\x1b" not in cli("train", "--config", write_config({"\x1b[2J": 1}), expect=2).err
