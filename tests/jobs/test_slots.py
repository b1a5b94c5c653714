import numpy as np
import pytest
import torch

from posx import devices
from posx.errors import InputError
from posx.jobs.slots import Resources, fit_in_memory, make_slots
from posx.training.cost import PROCESS_BYTES


@pytest.fixture(autouse=True)
def box(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(devices, "usable_cores", lambda: 16)
    monkeypatch.setattr(devices, "host_memory", lambda: 2**40)


def test_workers_share_the_cores():
    assert [slot.cores for slot in make_slots(Resources("cpu"), runs=40)] == [1] * 16
    assert [slot.cores for slot in make_slots(Resources("cpu", threads=8), runs=6)] == [8, 8]


def test_workers_spread_over_the_visible_gpus():
    def gpus(device, runs_per_gpu, runs=6):
        return [slot.gpu for slot in make_slots(Resources(device, None, runs_per_gpu), runs)]

    assert gpus("auto", 2) == ["2", "5", "2", "5"]
    assert gpus("cuda:1", 2) == ["5", "5"]
    assert gpus("auto", None, runs=3) == ["2", "5", "2"]


def test_a_gpu_with_no_worker_is_a_spare_unless_one_was_named():
    assert make_slots(Resources(workers=1), runs=6)[0].spare_gpus == ("5",)
    assert make_slots(Resources("cuda:0"), runs=1)[0].spare_gpus == ()


def test_runs_stack_on_a_gpu_and_on_a_cpu_only_when_asked():
    choices = [Resources(), Resources("cpu"), Resources(stack=1), Resources("cpu", stack=4)]
    assert [make_slots(resources, runs=6)[0].stack for resources in choices] == [None, 1, 1, 4]


def test_default_workers_fit_in_memory_and_explicit_ones_are_honoured(monkeypatch):
    monkeypatch.setattr(devices, "host_memory", lambda: 7 * PROCESS_BYTES)
    slots = make_slots(Resources("cpu"), runs=40)
    assert len(slots) == 6  # the sweep's own process is the seventh
    assert len(fit_in_memory(slots, 2 * PROCESS_BYTES)) == 2
    assert len(fit_in_memory(slots, 2**50)) == 1
    assert len(fit_in_memory(make_slots(Resources("cpu", workers=9), runs=40), 2**50)) == 9


@pytest.mark.parametrize("name", ["workers", "runs_per_gpu", "threads", "stack"])
def test_counts_from_python_are_checked(name):
    for count in (0, -1, 1.5, "2", True):
        with pytest.raises(InputError, match=f"{name}: expected a whole number of at least 1"):
            Resources(**{name: count})
    assert type(getattr(Resources(**{name: np.int64(2)}), name)) is int
