"""The pool on boxes with pretend GPUs. Its workers are processes, and most are stand-ins."""

import json
import queue
from pathlib import Path

import pytest

from posx import devices
from posx.errors import PosxError
from posx.jobs import pool, worker
from posx.jobs.signals import StopFlag
from posx.jobs.slots import Slot
from posx.training.cost import PROCESS_BYTES
from tests.helpers import jobs_in, tiny

GIB = 2**30
STAND_IN = Path(__file__).with_name("stand_in.py").read_text()


class Box:
    def __init__(self, runs=12, **config):
        rates = [0.001 * (n + 1) for n in range(runs)]
        self.jobs = jobs_in(tiny(grid={"train.lr": rates}, **config))
        self.names = [job.name for job in self.jobs]
        self.events = []

    def sweep(self, conditions, each=2, stack=1, slots=None, **faults):
        gpus = {str(gpu): condition for gpu, condition in enumerate(conditions)}
        box = {
            "gpus": gpus,
            "memory": 80 * GIB,
            "crashing": [],
            "too_large": [],
        }
        Path("box.json").write_text(json.dumps({**box, **faults}))
        slots = slots or [Slot("cuda", 1, gpu, stack, optional=True) for gpu in [*gpus] * each]
        return pool.Pool(slots, 1, self.events.append).run(self.jobs, StopFlag())

    @property
    def notes(self):
        return [event.text for event in self.events if event.kind == "note"]

    @property
    def done(self):
        return sorted(event.run for event in self.events if event.kind == "done")

    @property
    def orders(self):
        return [json.loads(line) for line in Path("orders").read_text().splitlines()]

    @property
    def states(self):
        return [job.status().state for job in self.jobs]


@pytest.fixture
def box(monkeypatch):
    monkeypatch.setattr(worker, "_START", STAND_IN)
    return Box()


@pytest.mark.parametrize("stack", [1, None])
@pytest.mark.parametrize("condition", ["full", "crashes", "fills up", "falls off", "flaky"])
def test_one_bad_gpu_of_two_costs_no_run(box, condition, stack):
    assert box.sweep([condition, "good"], stack=stack) == {}
    assert box.done == sorted(box.names)
    assert 1 <= len(box.notes) <= 3 and not any("GPU 1" in note for note in box.notes)


def test_a_gpu_that_hangs_is_dropped(box, monkeypatch):
    monkeypatch.setattr(pool, "_START_SECONDS", 3)
    assert box.sweep(["hangs", "good"], each=1) == {}
    assert box.done == sorted(box.names)
    assert len(box.notes) == 1 and "did not start" in box.notes[0]


def test_an_exclusive_gpu_keeps_one_worker(box):
    assert box.sweep(["exclusive"], each=4) == {}
    assert box.done == sorted(box.names)
    assert len(box.notes) == 1 and "busy or unavailable" in box.notes[0]


@pytest.mark.parametrize("condition", ["full", "fills up", "flaky"])
def test_a_lone_worker_moves_to_a_spare_gpu(box, condition):
    slot = Slot("cuda", 1, "0", spare_gpus=("1", "2"))
    assert box.sweep([condition, condition, "good"], slots=[slot]) == {}
    assert box.done == sorted(box.names) and box.orders[-1][0] == "2"


def test_no_usable_gpu_is_one_error_and_no_failed_run(box):
    with pytest.raises(PosxError, match=r"no worker can run .*GPU \d: .*out of memory.*GPU \d"):
        box.sweep(["full"] * 2)
    assert set(box.states) == {"pending"}


@pytest.mark.parametrize("gpus", [1, 3])
@pytest.mark.parametrize("fault", ["crashing", "too_large"])
def test_runs_that_fail_on_every_gpu_fail_alone(box, fault, gpus):
    bad = box.names[:3]
    assert sorted(box.sweep(["good"] * gpus, **{fault: bad})) == sorted(bad)
    assert box.done == sorted(box.names[3:])
    assert box.states[:3] == ["failed"] * 3
    tries = [gpu for gpu, names in box.orders if names == bad[:1]]
    assert len(tries) == len(set(tries)) == gpus


def test_the_runs_of_a_dead_stack_train_alone(box):
    failures = box.sweep(["good"], each=1, stack=12, crashing=[box.names[9]])
    assert list(failures) == [box.names[9]] and len(box.done) == 11
    assert [len(names) for _, names in box.orders] == [12, 1, 1, 1]
    assert len(box.notes) == 1 and "train alone" in box.notes[0]


@pytest.mark.parametrize(("gpus", "sizes"), [(1, [12]), (3, [4, 4, 4]), (6, [2] * 6)])
def test_stacks_leave_no_gpu_idle(box, gpus, sizes):
    box.sweep(["good"] * gpus, stack=None)
    assert sorted(len(names) for _, names in box.orders) == sizes
    assert len({gpu for gpu, _ in box.orders}) == gpus


def test_stacks_fit_their_share_of_free_memory(box, monkeypatch):
    monkeypatch.setattr("posx.jobs.plan.default_stack_size", lambda job, memory: memory // GIB)
    box.sweep(["good"], each=2, stack=None, memory=11 * GIB)
    assert [len(names) for _, names in box.orders] == [4, 4, 4]


def test_a_stack_size_from_the_user_is_kept(box):
    box.sweep(["good"], each=1, stack=5, memory=GIB)
    assert [len(names) for _, names in box.orders] == [4, 4, 4]


def test_a_gpu_gets_only_the_workers_that_fit(box, monkeypatch):
    monkeypatch.setattr(pool, "peak_bytes", lambda config, requests: 30 * GIB)
    assert box.sweep(["good"], each=4) == {} and box.done == sorted(box.names)
    assert box.notes == [
        "GPU 0 has memory for only 2 of its workers; --runs-per-gpu overrides this"
    ]


def test_the_host_gets_only_the_workers_that_fit(box, monkeypatch):
    monkeypatch.setattr(pool, "peak_bytes", lambda config, requests: PROCESS_BYTES)
    monkeypatch.setattr(devices, "host_memory", lambda: 5 * PROCESS_BYTES)
    assert box.sweep([], slots=[Slot("cpu", 1, optional=True)] * 4) == {}
    assert box.notes == ["There is memory for only 2 of the 4 workers; --workers overrides this"]


FAULTY_ON_GPU_0 = """
import os, posx

class Faulty(posx.Encoding):
    def embed(self, x, positions):
        if os.environ.get("CUDA_VISIBLE_DEVICES") == "0":
            raise RuntimeError("uncorrectable ECC error encountered")
        return x
"""


def test_a_real_worker_finishes_elsewhere_what_failed_on_one_gpu_and_repeats_no_divergence():
    Path("faulty.py").write_text(FAULTY_ON_GPU_0)
    box = Box()
    box.jobs = jobs_in(tiny(encoding="./faulty.py", grid={"train.lr": [0.01, 1e30]}))
    (reason,) = box.sweep([], slots=[Slot("cpu", 1, "0", spare_gpus=("1",))]).values()
    assert box.states == ["done", "diverged"] and "lower train.lr" in reason
    assert len(box.notes) == 1 and "failed on GPU 0" in box.notes[0]


@pytest.mark.parametrize("own", [None, "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_a_gpus_workers_get_expandable_segments_unless_the_user_set_the_allocator(monkeypatch, own):
    names = ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"]
    for name in names:
        monkeypatch.delenv(name, raising=False)
    if own:
        monkeypatch.setenv(own, "backend:native")
    start = f"import json, os; print(json.dumps([os.getenv(name) for name in {names}]))"
    monkeypatch.setattr(worker, "_START", start)
    process = worker.Worker(Slot("cuda", 1, "0"))
    inbox = queue.Queue()
    process.start(inbox)
    values = set(inbox.get(timeout=30)[1]) - {None}
    process.end()
    assert values == {"backend:native" if own else "expandable_segments:True"}
