import os
import types
from pathlib import Path

import psutil
import pytest
import torch

from posx import devices
from tests.helpers import python

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
GIB = 2**30


@pytest.fixture
def host(monkeypatch):
    """96 cores and 512 GiB, with the cgroup files that the test writes."""
    for name in [name for name in os.environ if name.startswith(("SLURM_", "LOKY_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(os, "cpu_count", lambda: 96)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(96)), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(total=512 * GIB))
    monkeypatch.setattr(devices, "_OWN_CGROUPS", Path("cgroup"))
    monkeypatch.setattr(devices, "_CGROUP_ROOT", Path("groups"))


def test_cores_heed_a_quota_the_affinity_and_slurm(host, monkeypatch):
    quota = "joblib.externals.loky.backend.context._cpu_count_cgroup"
    monkeypatch.setattr(quota, lambda _: 4)
    assert devices.usable_cores() == 4
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {7, 8, 9})
    assert devices.usable_cores() == 3
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "2")
    assert devices.usable_cores() == 2


@pytest.mark.parametrize(
    ("groups", "files", "gib"),
    [
        (None, {}, 512),
        ("0::/", {"memory.max": "max"}, 512),
        ("0::/", {"memory.max": 4 * GIB}, 4),
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 8 * GIB}, 8),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, 512),
        # Docker shows the host's path, and mounts the container's group at the root.
        ("4:memory:/docker/1f", {"memory/memory.limit_in_bytes": 2 * GIB}, 2),
        ("4:memory:/a\n3:cpu:/b", {"memory/b/memory.limit_in_bytes": GIB}, 512),
    ],
)
def test_memory_heeds_cgroups(host, groups, files, gib):
    if groups:
        Path("cgroup").write_text(groups)
    for name, limit in files.items():
        Path("groups", name).parent.mkdir(parents=True, exist_ok=True)
        Path("groups", name).write_text(f"{limit}\n")
    assert devices.usable_memory(CPU) == gib * GIB


@pytest.mark.parametrize(
    ("variables", "gib"),
    [
        ({"MEM_PER_NODE": 8192}, 8),
        ({"MEM_PER_NODE": 0}, 512),  # --mem=0 asks for the whole node
        ({"MEM_PER_CPU": 1024, "CPUS_ON_NODE": 3}, 3),
    ],
)
def test_memory_heeds_slurm(host, monkeypatch, variables, gib):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert devices.usable_memory(CPU) == gib * GIB


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux enforces it")
def test_ulimit_bounds_one_process_and_not_the_pool():
    code = """
import psutil, torch
from posx import devices
process, before = psutil.Process(), devices.host_memory()
process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 2**28,) * 2)
print(devices.usable_memory(torch.device("cpu")) - process.memory_info().rss)
print(devices.host_memory() - before)
"""
    spare, change = map(int, python(code).split())
    assert spare == pytest.approx(2**28, rel=0.1) and change == 0


@pytest.mark.parametrize(
    ("setting", "capability", "operations", "precision"),
    [
        ("auto", 9, 4.5e8, "float32"),  # the default model
        ("auto", 8, 1e12, "bf16"),
        ("auto", 7, 1e12, "float32"),
        ("bf16", 9, 0, "bf16"),
        ("float32", 9, 1e12, "float32"),
    ],
)
def test_bf16_is_for_large_steps_on_gpus_that_have_it(
    monkeypatch, setting, capability, operations, precision
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (capability, 0))
    assert devices.choose_precision(setting, CUDA, operations) == precision
    assert devices.choose_precision("auto", CUDA) == "float32"
    assert devices.choose_precision("auto", CPU, operations) == "float32"


def test_a_working_device_passes_its_check(device):
    assert devices.check_device(torch.device(device)) > 0
