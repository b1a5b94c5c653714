"""Real processes and real signals."""

import json
import os
import pty
import signal
import sys
from pathlib import Path

import pytest

import posx
from tests.helpers import (
    ROOT,
    alive,
    checkpoints,
    children,
    python,
    snapshot,
    start,
    tiny,
    wait_for,
    weights,
    write_config,
)

LONG = tiny(steps=250, grid={"encoding": ["t5", "learned"]})
SWEEP = ("sweep", "--config", "config.yaml", "--device", "cpu", "--tables-only")

FAULTY = """
import os, signal, sys, posx

class Faulty(posx.Encoding):
    class Options(posx.Encoding.Options):
        fault: str = "none"

    def embed(self, x, positions):
        print("noise on stdout")
        if "posx.commands.experiment" in sys.modules:  # the check of causality, and no worker
            return x
        with open("pids", "a") as file:
            print(os.getpid(), file=file)
        if self.options.fault == "diverge":
            return x * float("nan")
        if self.options.fault == "raise" and os.path.exists("bad day"):
            raise MemoryError("out of memory")
        if self.options.fault == "die" and os.path.exists("bad day"):
            os.kill(os.getpid(), signal.SIGKILL)
        return x
"""


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    out = tmp_path_factory.mktemp("uninterrupted")
    for encoding in LONG["grid"]["encoding"]:
        posx.train(LONG, {"encoding": encoding}, out=out, device="cpu")
    return weights(out)


def saved_steps():
    from safetensors import safe_open

    return [json.loads(safe_open(path, "pt").metadata()["posx"])["step"] for path in checkpoints()]


def test_every_way_of_stopping_resumes_to_the_same_weights(uninterrupted):
    write_config({**LONG, "train": {**LONG["train"], "checkpoint_every": 1}})
    reached = 0
    for victim, number, code in [
        ("sweep", signal.SIGINT, 130),
        ("sweep", signal.SIGTERM, 130),
        ("sweep", signal.SIGKILL, -9),
        ("both", signal.SIGKILL, -9),
    ]:
        sweep = start(*SWEEP, "--workers", "1")
        wait_for(lambda reached=reached: sum(saved_steps()) not in (0, reached))
        workers = children(sweep.pid)
        for pid in workers if victim == "both" else ():
            os.kill(pid, number)
        os.killpg(sweep.pid, number)
        assert sweep.wait(60) == code and workers
        if code != 130:
            wait_for(lambda workers=workers: not any(map(alive, workers)), seconds=20)
        assert not any(map(alive, workers))
        reached = sum(saved_steps())
    assert len(weights("results")) < 2
    write_config(LONG)  # with fewer checkpoints, which are most of the time
    assert start(*SWEEP).wait(120) == 0
    assert weights("results") == uninterrupted
    assert "resuming from step" in Path("log").read_text()
    assert "Traceback" not in Path("log").read_text()
    assert not list(Path("results").rglob("*.tmp"))


def test_a_dropped_terminal_saves_and_stops():
    write_config({**LONG, "train": {**LONG["train"], "steps": 10**6, "checkpoint_every": 10**6}})
    ours, theirs = pty.openpty()
    take_terminal = (
        "import fcntl, os, sys, termios\n"
        "fcntl.ioctl(0, termios.TIOCSCTTY)\n"
        "os.execv(sys.argv[1], sys.argv[1:])"
    )
    prefix = ("env", "TERM=xterm", sys.executable, "-c", take_terminal)
    sweep = start(
        *SWEEP, "--workers", "1", prefix=prefix, stdin=theirs, stdout=theirs, stderr=theirs
    )
    os.close(theirs)
    screen = b""
    while b"loss" not in screen:
        screen += os.read(ours, 4096)
    assert b"0/2 runs" in screen and b"\x1b[" in screen
    workers = children(sweep.pid)
    os.close(ours)
    assert sweep.wait(60) == 130
    assert saved_steps()[0] >= 50 and not any(map(alive, workers))


def test_nohup_survives_a_hangup_and_two_commands_share_the_work(uninterrupted):
    write_config(LONG)
    both = [start(*SWEEP, "--workers", "1", prefix=prefix) for prefix in (["nohup"], [])]
    wait_for(checkpoints)
    os.killpg(both[0].pid, signal.SIGHUP)
    assert [sweep.wait(120) for sweep in both] == [0, 0]
    assert weights("results") == uninterrupted
    log = Path("log").read_text()
    assert "resuming" not in log and "\x1b" not in log
    assert len(Path("results/results.csv").read_text().splitlines()) == 5


def test_what_the_tests_start_hears_signals_under_nohup_in_the_background():
    child = "import signal as s; print([s.getsignal(n) is s.SIG_IGN for n in (s.SIGHUP, s.SIGINT)])"
    suite = (
        "import signal, sys\n"
        "for number in (signal.SIGHUP, signal.SIGINT): signal.signal(number, signal.SIG_IGN)\n"
        "from tests import conftest, helpers\n"
        "print(helpers.python(sys.argv[1]))"
    )
    assert python(suite, child).strip() == "[False, False]"


def test_a_failure_costs_only_its_own_run_and_a_rerun_does_only_that(cli):
    Path("faulty.py").write_text(FAULTY)
    Path("copy.py").write_text("raise SystemExit('shadows the standard library')")
    Path("bad day").touch()
    faults = ["none", "raise", "diverge", "die", "other"]
    write_config(tiny(encoding="./faulty.py", grid={"encoding.fault": faults}))
    reply = cli(*SWEEP, "--workers", 1, "--json", expect=1)
    statuses = [row["status"] for row in reply.json if row["length"] == 28]
    assert statuses == ["ok", "failed", "diverged", "failed", "ok"]
    assert reply.err.index("faulty.py:17: MemoryError") < reply.err.index("[3/5]")
    assert len(set(Path("pids").read_text().split())) == 2  # a worker is reused until it dies
    report = Path("results/report.md").read_text()
    assert "killed by SIGKILL" in report and "MemoryError" in report and "diverged" in report

    Path("bad day").unlink()
    before, states = snapshot(), cli(*SWEEP, "--dry-run", "--json").json
    assert [state["state"] for state in states] == ["done", "failed", "diverged", "failed", "done"]
    assert snapshot() == before
    reply = cli(*SWEEP, "--workers", 1, "--json", expect=1)
    assert [row["status"] for row in reply.json].count("ok") == 8
    trained = {line.split()[1] for line in reply.err.splitlines() if ": done" in line}
    assert trained == {states[1]["run"], states[3]["run"]}


def test_a_finished_sweep_starts_no_worker(cli, swept, monkeypatch):
    monkeypatch.setattr("posx.jobs.pool.Worker", None)
    config = write_config(tiny(grid={"encoding": ["rope", "alibi"], "seed": [0, 1]}))
    reply = cli("sweep", "--config", config, "--tables-only")
    assert "4 runs: 4 done, 0 to do" in reply.err and "copy, trained at 28" in reply.out


def test_a_dry_run_writes_nothing(cli):
    assert "36 runs: 36 pending" in cli("sweep", "--dry-run").out
    assert snapshot() == {}


def test_stacked_runs_pass_through_real_workers(cli):
    write_config(tiny(grid={"train.lr": [0.01, 0.02, 0.03], "encoding": ["rope", "alibi"]}))
    reply = cli(*SWEEP, "--workers", 1, "--stack", 2, "--json")
    assert [row["status"] for row in reply.json] == ["ok"] * 12
    assert reply.err.count(": done") == len(set(weights("results").values())) == 6


def test_a_worker_finds_posx_when_it_is_no_longer_on_the_path(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setattr(sys, "path", [p for p in sys.path if Path(p) != ROOT])
    assert list(posx.sweep(tiny(), device="cpu", workers=1).status) == ["ok", "ok"]
