"""Stacks from the job's side: folders, failures, and resuming."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load

import posx
from posx.jobs.executor import Executor
from posx.jobs.plan import default_stack_size, group_stacks
from posx.jobs.signals import Interrupted, stop_on_signals
from posx.jobs.state import locked
from posx.store.files import Busy
from posx.store.folders import Results
from posx.training.stack import Stack
from tests.helpers import close, interrupt_at, jobs_in, start, tiny, weights, write_config

GENTLE = {"train.lr": 0.002}  # at a high rate, training amplifies rounding


def jobs_of(overrides=GENTLE, steps=20, **changes):
    config = tiny(steps, **{"recipe": 2, "grid": {"seed": [0, 1, 2]}, **changes})
    return jobs_in(config, overrides)


def together(jobs, out="results"):
    """Each job's error, and the notes."""
    events = []
    with stop_on_signals() as stop:
        executor = Executor(torch.device("cpu"), 1, events.append, stop)
        there = [replace(job, folder=Results(Path(out)).run(job.name)) for job in jobs]
        errors = [error for _, error in executor.complete_together(there)]
    return errors, [event.text for event in events if event.kind == "note"]


def assert_as_if_alone(jobs):
    for job in jobs:
        together([job], "alone")
        ours, theirs = (load(weights(out)[job.name]) for out in ("results", "alone"))
        for key, tensor in ours.items():
            close(tensor, theirs[key].double(), 1e-4)


def test_only_seeds_rates_and_weight_decay_share_a_stack():
    grid = {"seed": [0, 1], "train.lr": [1, 2], "train.weight_decay": [0, 1], "train.clip": [1, 2]}
    jobs = jobs_of({}, grid=grid)
    assert [len(stack) for stack in group_stacks(jobs, 16)] == [8, 8]
    assert [len(stack) for stack in group_stacks(jobs, 7)] == [4] * 4
    assert group_stacks(jobs, 1) == [[job] for job in jobs]
    for stack in group_stacks(jobs_of({"recipe": 1}, grid=grid), 16):  # seeds differ in lengths
        assert len({(job.config.seed, job.config.train.clip) for job in stack}) == 1


def test_runs_with_logit_noise_train_alone():
    noisy = {"name": "nope", "logit_noise": 1}
    for encoding in (noisy, {"name": "mix", "parts": ["rope", noisy]}):
        jobs = jobs_of(encoding=encoding)
        assert group_stacks(jobs, 16) == [[job] for job in jobs]


def test_a_stack_is_sized_to_memory():
    (small,), (large,) = (jobs_of({"model.width": width}, grid={}) for width in (64, 2048))
    assert default_stack_size(small, 80 * 10**9) > default_stack_size(large, 80 * 10**9) > 1
    assert default_stack_size(large, 10**9) == 1


def test_a_killed_stack_resumes_in_another_grouping(monkeypatch):
    jobs, sizes, advance = jobs_of(), [], Stack.advance
    for stopped, step in ((jobs[:2], 13), (jobs[2:], 4)):
        with monkeypatch.context() as patch, pytest.raises(Interrupted):
            interrupt_at(patch, step)
            together(stopped)
    monkeypatch.setattr(Stack, "advance", lambda s: (sizes.append(len(s.trainers)), advance(s)))
    assert together(jobs[::-1])[0] == [None] * 3
    assert sizes == [2] * 7  # the two that stopped at the same step
    assert_as_if_alone(jobs)


def test_a_run_that_diverges_or_is_held_elsewhere_costs_only_itself():
    jobs = jobs_of({"train.log_every": 5}, grid={"train.lr": [0.002, 1e30, 0.001, 0.003]})
    with locked(Results(Path("results")).run(jobs[3].name)):
        errors, notes = together(jobs)
    assert errors[0] is errors[2] is None and notes == []
    assert "lower train.lr" in str(errors[1]) and isinstance(errors[3], Busy)
    assert_as_if_alone([jobs[0], jobs[2]])


@pytest.mark.parametrize(
    "hook",
    [
        "return x * 2 if x.sum() > 0 else x",
        "return torch.dropout(x, 0.1, self.training)",
        "return x + self.hidden",  # a stack would give every seed the first one's
    ],
)
def test_a_plugin_that_cannot_be_stacked_trains_alone_with_one_note(hook):
    Path("mine.py").write_text(
        "import posx, torch\n"
        "class Mine(posx.Encoding):\n"
        "    def __init__(self, options, sizes):\n"
        "        super().__init__(options, sizes)\n"
        "        self.hidden = torch.randn(sizes.width)\n"
        f"    def embed(self, x, positions): {hook}"
    )
    jobs = jobs_of(encoding="./mine.py")
    errors, (note,) = together(jobs)
    assert errors == [None] * 3 and note.startswith("mine on copy trains one run at a time: ")
    assert_as_if_alone(jobs)


def test_a_stack_that_fails_part_way_goes_on_alone_from_its_checkpoints(monkeypatch):
    update = Stack._update

    def then_fail(stack, gradients, rates, count):
        update(stack, gradients, rates, count)
        if count == 15:
            raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(Stack, "_update", then_fail)
    errors, notes = together(jobs_of())
    assert errors == [None] * 3 and "out of memory" in notes[0]
    assert notes[1:] == ["resuming from step 10"] * 3
    assert_as_if_alone(jobs_of())


def test_a_sweep_stacks_when_asked():
    config = tiny(recipe=2, grid={"seed": [0, 1, 2]})
    rows = posx.sweep(config, stack=3, workers=1, device="cpu")
    assert set(rows.status) == {"ok"} and rows.run.nunique() == 3
    assert [began["stack"] for began in provenance()] == [3] * 3


def provenance(out="results"):
    records = [json.loads(path.read_text()) for path in sorted(Path(out).glob("runs/*/run.json"))]
    return [record["provenance"] for record in records]


def test_a_run_that_joins_a_stack_part_way_says_so(monkeypatch):
    jobs = jobs_of()
    for job in jobs:
        with monkeypatch.context() as patch, pytest.raises(Interrupted):
            interrupt_at(patch, 4)
            together([job])
    together(jobs)
    assert [began["stack"] for began in provenance()] == [3] * 3


def test_on_a_cpu_a_name_has_one_set_of_weights_whatever_trains_it(monkeypatch):
    """The model is wide enough for threads to change the rounding."""
    monkeypatch.setattr("posx.devices.usable_cores", lambda: 4)
    config = tiny(3, model={"width": 128}, grid={"seed": range(8)})
    config["train"] |= {"batch_size": 32, "length": 40, "start_length": 40}
    torch.set_num_threads(4)
    posx.sweep(config, out="swept", device="cpu", workers=1)
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        interrupt_at(patch, 1)
        posx.train(config, {"seed": 1}, device="cpu")
    torch.set_num_threads(2)
    posx.train(config, {"seed": 1}, device="cpu")
    assert len(weights("results").items() & weights("swept").items()) == 1
    assert {(began["stack"], began["threads"]) for began in provenance("swept")} == {(1, 1)}


COUNTS_THREADS = """
import posx, torch

class Counts(posx.Encoding):
    def embed(self, x, positions):
        if x.shape[1] == 41:
            print("threads", torch.get_num_threads())
        return x
"""


@pytest.mark.parametrize("command", ["eval", "sweep"])
def test_scoring_honours_omp_num_threads(command, monkeypatch):
    Path("counts.py").write_text(COUNTS_THREADS)
    config = write_config(tiny(encoding="./counts.py"))
    posx.train(config, device="cpu")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    flags = ["--config", config, "--tables-only"] if command == "sweep" else []
    assert start(command, *flags, "--lengths", "41", "--device", "cpu").wait(120) == 0
    assert set(re.findall(r"threads (\d+)", Path("log").read_text())) == {"1"}
