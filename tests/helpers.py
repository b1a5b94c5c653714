import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
import yaml

import posx
from posx.encodings import ENCODINGS
from posx.jobs.plan import plan
from posx.store.folders import Results
from posx.study import load_study
from posx.training.trainer import Trainer

ROOT = Path(__file__).resolve().parent.parent
SIX = ["sinusoidal", "learned", "shaw", "t5", "rope", "alibi"]
MIX = {"name": "mix", "parts": [{"name": "rope", "window": 8, "layers": [0]}, "shaw", "fox"]}
# Each built-in encoding, and each option that takes a path of its own through attention.
SPECS = [
    *(MIX if name == "mix" else name for name in ENCODINGS),
    {"name": "alibi", "entmax": 1.5},
    {"name": "t5", "window": 5, "log_scale": True},
]
REPLACING = ["gated_delta", "pointer"]  # these take the place of attention itself
STARTED = []  # the processes of this test, which are killed after it


def tiny(steps=6, **changes):
    """A config that trains in a moment."""
    return {
        "model": {"width": 16, "heads": 2},
        "train": {"length": 28, "steps": steps, "batch_size": 2, "checkpoint_every": 10},
        "eval": {"lengths": [40], "examples": 8},
        **changes,
    }


def jobs_in(config, overrides=None, out="results"):
    return plan(load_study(config, overrides).cells, Results(Path(out)))


def write_config(config, name="config.yaml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(yaml.safe_dump(config, sort_keys=False))
    return name


def encoding_of(spec, width=16, heads=2, layers=2, train_length=32, randomised=True):
    encoding = posx.build_encoding(spec, width, heads, layers, train_length, separators=[1])
    with torch.no_grad():
        for parameter in encoding.parameters() if randomised else ():
            parameter.add_(0.3 * torch.randn_like(parameter))
    return encoding


def close(actual, expected, tolerance=1e-5):
    expected = torch.as_tensor(expected, dtype=torch.float64)
    torch.testing.assert_close(actual.double(), expected, atol=tolerance, rtol=tolerance)


def weights(out):
    """The bytes of each finished run's weights, by its name."""
    return {path.parent.name: path.read_bytes() for path in Path(out).glob("runs/*/weights.*")}


def snapshot(folder="."):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def python(code, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=environment(),
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def start(*arguments, prefix=(), **options):
    """posx as a process of its own, with its messages in ./log."""
    with Path("log").open("a") as log:
        options = {"stdout": log, "stderr": log, "start_new_session": True, **options}
        command = [*prefix, sys.executable, "-m", "posx", *arguments]
        STARTED.append(subprocess.Popen(command, env=environment(), **options))
        return STARTED[-1]


def environment():
    return {**os.environ, "PYTHONPATH": str(ROOT)}


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, Path("log").exists() and Path("log").read_text()
        time.sleep(0.01)
    return found


def interrupt_at(monkeypatch, step, number=signal.SIGINT):
    """Signal this process as soon as any run has taken this step."""
    log_and_validate = Trainer.log_and_validate

    def then_signal(trainer, progress):
        if trainer.step == step:
            signal.raise_signal(number)
        log_and_validate(trainer, progress)

    monkeypatch.setattr(Trainer, "log_and_validate", then_signal)


def checkpoints(out="results"):
    return list(Path(out).glob("runs/*/checkpoint.safetensors"))


def children(pid):
    listed = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True, text=True).stdout
    return [int(child) for child in listed.split()]


def alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


def documented(page, name):
    """The code block of a page under docs/ whose first line is `# name`."""
    text = (ROOT / "docs" / page).read_text()
    return re.search(rf"```\w+\n(# {re.escape(name)}\n.*?)```", text, re.S)[1]
