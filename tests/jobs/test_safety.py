"""No command loses work, and work that can't finish is refused or can be stopped."""

import json
import re
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import posx
from posx.jobs.state import locked
from posx.model.attention.context import attention_context
from posx.model.build import new_model
from posx.store.folders import RunFolder
from posx.study import load_study
from posx.training import cost
from posx.training.batches import held_out_batch
from tests.helpers import (
    checkpoints,
    interrupt_at,
    python,
    snapshot,
    start,
    tiny,
    wait_for,
    weights,
    write_config,
)

FOUR = tiny(grid={"encoding": ["alibi", "rope"], "seed": [0, 1]})


def test_the_advice_after_ctrl_c_under_force_keeps_the_progress(cli, monkeypatch):
    command = ("train", "--config", write_config(tiny(steps=20)))
    with monkeypatch.context() as patch:
        interrupt_at(patch, 13)
        assert "the same command without --force" in cli(*command, "--force", expect=130).err
    assert "resuming from step 13" in cli(*command).err


def test_progress_is_called_saved_only_when_it_is(cli, monkeypatch):
    def impatient(*_):
        for _ in range(3):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr("posx.training.trainer.Trainer.log_and_validate", impatient)
    assert "saved" not in cli("train", "--config", write_config(tiny()), expect=130).err


def test_force_discards_all_of_the_runs_or_none(cli, swept):
    before, last = weights(swept), sorted(swept.glob("runs/rope-copy-*"))[-1]
    with locked(RunFolder(last)):
        reply = cli("sweep", "--config", write_config(FOUR), "--force", expect=1)
    assert last.name in reply.err and weights(swept) == before


def test_one_diverged_run_does_not_bring_the_advice_to_discard_all(cli):
    command = ("sweep", "--config", write_config(tiny(steps=60)), "--set", "train.lr=1e30")
    cli("train", *command[1:], expect=1)
    err = cli(*command, "--tables-only", expect=1).err
    assert "--force" not in err
    shutil.rmtree(re.search(r"delete (\S+)\)", err)[1])
    assert "1 pending" in cli(*command, "--dry-run").out


def test_a_stop_during_the_last_validation_is_saved(cli, monkeypatch):
    command = ("train", "--config", write_config(tiny()), "--device", "cpu")
    cli(*command, "--out", "whole")
    with monkeypatch.context() as patch:
        interrupt_at(patch, 6, signal.SIGTERM)
        assert "Progress is saved" in cli(*command, expect=130).err
    assert checkpoints() and "resuming from step 6" in cli(*command).err
    assert weights("results") == weights("whole")


@pytest.mark.parametrize("encoding", ["rope", "t5"])
def test_a_very_long_example_shows_progress_and_stops_within_seconds(encoding):
    posx.train(tiny(encoding=encoding))
    process = start("eval", "--lengths", "256k", "--device", "cpu")
    wait_for(lambda: "length 262144" in Path("log").read_text())
    assert "this will take" in Path("log").read_text()
    process.send_signal(signal.SIGINT)
    asked = time.monotonic()
    # One example would take minutes. The margin is for a busy machine.
    assert process.wait(60) == 130 and time.monotonic() - asked < 20


def test_work_that_cannot_fit_is_refused_under_a_cap_with_the_key_to_lower():
    cases = {
        "model.width=8192": "lower model.width",
        "train.length=65536": "lower train.length",
        "task.vocab=1048576": "lower the task's vocabulary",
    }
    out = python(
        "import psutil, resource, sys, torch, posx\n"
        "cap = psutil.Process().memory_info().vms + 3 * 10**9\n"
        "resource.setrlimit(resource.RLIMIT_AS, (cap, cap))\n"
        "resource.setrlimit(resource.RLIMIT_CPU, (60, 60))\n"
        "for setting in sys.argv[1:]:\n"
        "    for command in (posx.train, posx.sweep):\n"
        "        try: command('t5.yaml', [setting], device='cpu')\n"
        "        except posx.PosxError as error: print(error)",
        *cases,
    )
    for line, advice in zip(
        out.splitlines(), sorted([*cases.values()] * 2, key=list(cases.values()).index), strict=True
    ):
        assert "GB of memory" in line and advice in line
    assert snapshot() == {}


def test_a_refusal_comes_before_force_discards_anything(cli, swept, monkeypatch):
    monkeypatch.setattr("posx.devices.usable_memory", lambda _: 10**8)
    before = weights(swept)
    assert "memory" in cli("sweep", "--config", write_config(FOUR), "--force", expect=2).err
    assert weights(swept) == before


@pytest.mark.parametrize(
    "settings",
    [
        {"encoding": "t5", "train": {"length": 2048, "batch_size": 4}},
        {"task": {"name": "copy", "vocab": 65_536}},
        {"model": {"width": 1024, "layers": 2}, "train": {"optimizer": "adamw", "batch_size": 1}},
    ],
)
def test_the_estimate_of_memory_is_within_a_factor_of_two_of_the_real_peak(settings):
    config = {**settings, "train": {**settings.get("train", {}), "steps": 1}}
    config["train"]["min_length"] = config["train"].get("length", 64)
    grown = python(
        "import json, re, sys, torch\n"
        "from pathlib import Path\n"
        "from posx.study import load_study\n"
        "from posx.store import tensors\n"
        "from posx.training.trainer import Trainer\n"
        "status = Path('/proc/self/status')\n"
        "peak = lambda: int(re.search(r'VmHWM:\\s*(\\d+)', status.read_text())[1])\n"
        "before, config = peak(), load_study(json.loads(sys.argv[1])).cells[0]\n"
        "trainer = Trainer(config, torch.device('cpu'), 'float32')\n"
        "trainer.advance()\n"
        "tensors.write(Path('checkpoint'), 'run', *trainer.state_dict())\n"
        "print(1024 * (peak() - before))",
        json.dumps(config),
    )
    assert 0.5 < cost.peak_bytes(load_study(config).cells[0], []) / int(grown) < 2


@pytest.mark.parametrize("task", ["copy", "recall"])
@pytest.mark.parametrize("window", [None, 64])
def test_the_estimate_of_scoring_is_near_the_operations_that_torch_counts(task, window):
    local = {"name": "rope", "window": window, "layers": [0]}
    encoding = {"name": "mix", "parts": ["sinusoidal", local]}
    (config,) = load_study({"recipe": 2, "task": task, "encoding": encoding}).cells
    batch = held_out_batch(config, config.build_task(), 2048, ("test", 0), 1)
    # The counter can't see into the CPU's fused kernel.
    with FlopCounterMode(display=False) as counter, attention_context(fused=False), torch.no_grad():
        new_model(config)(batch.tokens, last=batch.targets.shape[1], block_size=16)
    estimate = cost.example_operations(config, config.plain_request(2048))
    assert estimate == pytest.approx(counter.get_total_flops(), rel=0.15)


def test_a_dry_run_estimates_only_what_is_left(cli, swept):
    command = ("sweep", "--config", write_config(FOUR), "--dry-run")
    assert "estimate" not in cli(*command).out
    assert "--force would discard it" in cli(*command, "--force").out
    out = cli(*command, "--set", "train.steps=1e8").out
    assert re.search(r"takes \d+ (hours|days) on one CPU core.* needs 0\.4 GB", out)
    assert (
        "does not fit"
        in cli(*command, "--set", "train={length: 1048576, batch_size: 64}", "--lengths", "1x").out
    )
