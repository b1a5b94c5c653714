"""Against a real Slurm with no accounting: `.ci/with-slurm make test-slurm`."""

import signal
import subprocess
import time
from pathlib import Path

import pytest

import posx
from posx.config.slurm import SlurmSettings
from posx.config.study import load_study
from posx.jobs.plan import plan
from posx.jobs.slurm import bundle
from tests.helpers import checkpoints, documented, start, tiny, wait_for, weights, write_config

SWEEP = ("sweep", "--config", "config.yaml", "--slurm", "--tables-only")


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def queue():
    return slurm("squeue", "--noheader", "--array", "--format=%i").split()


@pytest.fixture
def cluster():
    yield
    for job in queue():
        if str(Path.cwd()) in slurm("scontrol", "show", "job", job):
            slurm("scancel", job)


def test_short_runs_share_a_job_and_long_ones_do_not():
    short, long = (
        plan(load_study({"train": {"steps": n}, "grid": {"seed": range(9)}}).cells)
        for n in (10, 10**6)
    )
    assert len(bundle(short, SlurmSettings(), cpus=1)) == 1
    assert len(bundle(long, SlurmSettings(), cpus=1)) == 9
    assert [len(jobs) for jobs in bundle(short, SlurmSettings(runs_per_job=4), 1)] == [4, 4, 1]


def test_without_slurm_the_flag_is_explained(cli, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "sbatch is not on the PATH" in cli("sweep", "--slurm", expect=2).err


@pytest.mark.slurm
def test_an_array_gives_the_local_scores_and_is_never_queued_twice(cli, cluster):
    Path("kerple.py").write_text(documented("plugins.md", "kerple.py"))
    grid = {"encoding": ["t5", "./kerple.py"], "seed": [0, 1]}
    write_config(tiny(grid=grid, slurm={"runs_per_job": 2, "time": "5m"}))
    local = cli(
        "sweep", "--config", "config.yaml", "--device", "cpu", "--tables-only", "--json"
    ).json

    flags = (*SWEEP, "--out", "on slurm", "--json", "--partition", "main", "--array-limit", 1)
    assert {state["state"] for state in cli(*flags, "--no-wait").json} == {"queued"}
    jobs = queue()
    assert len(jobs) == 2 and "TimeLimit=00:05:00" in slurm("scontrol", "show", "job", jobs[0])
    assert "ArrayTaskThrottle=1" in slurm("scontrol", "show", "job", jobs[0])
    reply = cli(*flags)
    assert "4 runs are already queued" in reply.err and "Submitted" not in reply.err
    for ours, theirs in zip(reply.json, local, strict=True):
        assert {**ours, "train_seconds": 0} == {**theirs, "train_seconds": 0}
    assert weights("on slurm") == weights("results")


@pytest.mark.slurm
@pytest.mark.parametrize("preempt", [("scontrol", "requeue"), ("scancel", "--signal=USR2")])
def test_a_preempted_job_resumes_after_the_user_logs_out(cli, cluster, preempt):
    config = write_config(tiny(steps=2000))
    watcher = start(*SWEEP)
    wait_for(checkpoints)
    watcher.send_signal(signal.SIGHUP)
    assert watcher.wait(30) == 130
    (job,) = queue()
    slurm(*preempt, job)
    wait_for(lambda: "PENDING" in slurm("squeue", "--job", job, "--format=%T"))
    time.sleep(2)  # Slurm refuses to launch a job in the second in which it stopped it
    slurm("scontrol", "update", f"JobId={job}", "StartTime=now")  # or Slurm waits two minutes
    assert "Submitted" not in cli(*SWEEP).err
    assert "resuming from step" in next(Path("results/slurm").glob("*.out")).read_text()
    posx.train(config, out="local", device="cpu")
    assert weights("results") == weights("local")


@pytest.mark.slurm
def test_a_cancelled_job_is_a_named_failure(cli, cluster):
    write_config(tiny(steps=10**6))
    watcher = start(*SWEEP)
    wait_for(checkpoints)
    (job,) = queue()
    slurm("scancel", job)
    assert watcher.wait(90) == 1
    assert f"Slurm job {job} ended first" in Path("results/report.md").read_text()
    assert "Submitted 1 runs" in cli(*SWEEP, "--no-wait").err


@pytest.mark.slurm
def test_a_refused_job_is_explained(cli, cluster):
    write_config(tiny())
    assert "partition" in cli(*SWEEP, "--partition", "absent", expect=2).err


@pytest.mark.slurm
def test_force_discards_runs_only_if_slurm_takes_the_job(cli, cluster):
    posx.train(write_config(tiny()), device="cpu")
    before = weights("results")
    assert "partition" in cli(*SWEEP, "--force", "--partition", "absent", expect=2).err
    assert weights("results") == before != {}
    assert "Submitted 1 runs" in cli(*SWEEP, "--force", "--no-wait").err
