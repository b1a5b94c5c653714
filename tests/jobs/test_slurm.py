"""Against a real Slurm with no accounting: `.ci/with-slurm make test-slurm`."""

import os
import re
import shutil
import signal
import subprocess
import time
import types
from pathlib import Path

import pytest
import torch

import posx
from posx.config.sections import SlurmSettings
from posx.errors import InputError
from posx.jobs import slurm as posx_slurm
from posx.jobs.signals import StopFlag
from posx.jobs.slots import Resources
from posx.jobs.slurm import bundle
from posx.store.folders import Results
from posx.study import load_study
from tests.helpers import (
    ROOT,
    checkpoints,
    documented,
    jobs_in,
    start,
    tiny,
    wait_for,
    weights,
    write_config,
)

SWEEP = ("sweep", "--config", "config.yaml", "--slurm", "--tables-only")


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def queue():
    return slurm("squeue", "--all", "--noheader", "--array", "--format=%i").split()


@pytest.fixture
def cluster(monkeypatch):
    # Without it, Slurm's programs would look for whatever cluster this machine belongs to.
    assert "SLURM_CONF" in os.environ, "run these tests through .ci/with-slurm"
    monkeypatch.setenv("PYTHONPATH", str(ROOT))  # the jobs must run this checkout, too
    yield
    monkeypatch.delenv("SQUEUE_STATES", raising=False)
    for job in queue():
        if str(Path.cwd()) in slurm("scontrol", "show", "job", job):
            slurm("scancel", job)


def sizes(config, resources=None, overrides=None, **settings):
    jobs = jobs_in(config, overrides)
    bundles = bundle(jobs, SlurmSettings(**settings), resources or Resources())
    assert sorted(job.name for jobs in bundles for job in jobs) == sorted(job.name for job in jobs)
    return [len(jobs) for jobs in bundles]


def test_short_runs_share_a_job_and_long_ones_do_not():
    short, long = ({"train": {"steps": n}, "grid": {"seed": range(9)}} for n in (10, 10**6))
    assert sizes(short) == [9]
    assert sizes(long) == [1] * 9
    assert sizes(long, cpus=4) == sizes(short, runs_per_job=4) == [4, 4, 1]


def test_jobs_fill_their_gpus():
    assert min(sizes("gpu.yaml", Resources(stack=1), gpus=1)[:-1]) >= 4
    assert min(sizes("gpu.yaml", Resources(stack=1), gpus="a100:2")[:-1]) >= 8
    assert min(sizes("gpu.yaml", gpus=1)[:-1]) >= 4 * 3  # at least the learning rates stack


@pytest.mark.parametrize(
    ("resources", "settings"),
    [
        (Resources(runs_per_gpu=1), {"gpus": 1}),
        (Resources(stack=3), {}),
        (Resources(), {"gpus": 1, "runs_per_job": 4}),
    ],
)
def test_runs_that_can_stack_share_a_job(resources, settings):
    grid = {"train.lr": [0.01, 0.02, 0.03], "encoding": ["rope", "alibi"]}
    jobs = jobs_in({"train": {"steps": 10**6}, "grid": grid})
    bundles = bundle(jobs, SlurmSettings(**settings), resources)
    assert [[job.name.split("-")[0] for job in jobs] for jobs in bundles] == [
        ["rope"] * 3,
        ["alibi"] * 3,
    ]


@pytest.mark.parametrize(
    ("text", "gpus", "count"),
    [("2", 2, 2), ("a100:2", "a100:2", 2), ("gpu:1g.10gb:1", "1g.10gb:1", 1), ("gpu:4", 4, 4)],
)
def test_gpus_are_a_count_or_a_type_and_a_count(text, gpus, count):
    settings = load_study({}, [f"slurm.gpus={text}"]).slurm
    assert (settings.gpus, settings.gpu_count) == (gpus, count)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gpus": "a100"}, "such as a100:2"),
        ({"gpus": -1}, "such as a100:2"),
        ({"gpus": 65}, "up to 64"),
        ({"sbatch": "--qos=high"}, "such as {qos: high}"),
        ({"sbatch": {"q": "high"}}, "long name"),
        ({"sbatch": {"comment": "two\nlines"}}, "one line"),
        ({"sbatch": {"exclude": ["a", "b"]}}, "one line"),
        ({"sbatch": {"mem": "4G"}}, "set slurm.memory"),
        ({"sbatch": {"gres": "gpu:1"}}, "slurm.gpus"),
        ({"sbatch": {"job_name": "mine"}}, "job-name can't be set"),
    ],
)
def test_bad_settings_are_explained(settings, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_study({"slurm": settings})


def test_without_slurm_the_flag_is_explained(cli, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "sbatch is not on the PATH" in cli("sweep", "--slurm", expect=2).err


@pytest.mark.slurm
def test_an_array_gives_the_local_scores_and_is_never_queued_twice(cli, cluster):
    Path("fading.py").write_text(documented("plugins.md", "fading.py"))
    grid = {"encoding": ["t5", "./fading.py"], "seed": [0, 1]}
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
    assert "4 runs already queued" in reply.err and "Submitted" not in reply.err
    untimed = {"train_seconds": 0, "cpu_seconds": 0}
    for ours, theirs in zip(reply.json, local, strict=True):
        assert ours | untimed == theirs | untimed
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
    assert "Submitted 1 run " in cli(*SWEEP, "--no-wait").err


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
    assert "Submitted 1 run " in cli(*SWEEP, "--force", "--no-wait").err


def mount(monkeypatch, kind):
    mounts = {"/": "ext4", Path.cwd().resolve(): kind}
    listed = [types.SimpleNamespace(mountpoint=path, fstype=kind) for path, kind in mounts.items()]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: listed)


@pytest.mark.parametrize(("kind", "lost"), [("nfs4", False), ("xfs", True)])
def test_files_that_nfs_shows_late_are_no_failure(monkeypatch, kind, lost):
    mount(monkeypatch, kind)
    posx.train(tiny(), out="node", device="cpu")
    jobs = jobs_in(tiny(), {"eval.lengths": [28]})
    polls = []

    def left_the_queue(results):
        polls.append(results)
        if len(polls) == 2:
            shutil.copytree("node", "results", dirs_exist_ok=True)
        return {}

    monkeypatch.setattr(posx_slurm, "queued_runs", left_the_queue)
    failures = posx_slurm.watch(jobs, Results(Path("results")), [].append, StopFlag())
    assert bool(failures) == lost


def test_files_that_never_show_are_a_failure(monkeypatch):
    mount(monkeypatch, "nfs4")
    monkeypatch.setattr(posx_slurm, "_NFS_SECONDS", 0.1)
    jobs = jobs_in(tiny())
    failures = posx_slurm.watch(jobs, Results(Path("results")), [].append, StopFlag())
    assert "ended first" in failures[jobs[0].name]


@pytest.mark.slurm
def test_options_reach_slurm_as_written_and_beat_the_environment(cli, cluster, monkeypatch):
    comment = r"""it's "$(touch ran)" \n # --partition=absent"""
    options = {"constraint": "fast|fast", "comment": comment, "hold": True, "qos": "normal"}
    write_config(tiny(slurm={"sbatch": {**options, "exclusive": False}}))
    rivals = {"PARTITION": "absent", "CONSTRAINT": "absent", "GRES": "gpu:9", "TIMELIMIT": "7"}
    for name, value in {**rivals, "JOB_NAME": "other", "ACCOUNT": "site"}.items():
        monkeypatch.setenv(f"SBATCH_{name}", value)
    flags = ("--partition", "main", "--gpus", "a100:2", "--time", "9m", "--force")
    assert [run["state"] for run in cli(*SWEEP, *flags, "--no-wait", "--json").json] == ["queued"]
    (job,) = queue()
    shown = slurm("scontrol", "show", "job", job)
    for field in (
        *("Partition=main", "Features=fast|fast", "gpu:a100:2", "TimeLimit=00:09:00"),
        *("CPUs/Task=8", "JobHeldUser", "OverSubscribe=OK", f"Comment={comment}", "Account=site"),
    ):
        assert field in shown
    assert "#SBATCH --qos=normal" in slurm("scontrol", "write", "batch_script", job, "-")
    assert os.environ["SBATCH_PARTITION"] == "absent"


@pytest.mark.slurm
def test_a_hidden_partition_and_squeue_filters_hide_no_job(cli, cluster, monkeypatch):
    write_config(tiny(slurm={"partition": "secret", "sbatch": {"hold": True}}))
    cli(*SWEEP, "--no-wait")
    # Nothing is hidden from root.
    as_user = f'setpriv --reuid=65534 --regid=65534 --clear-groups {shutil.which("squeue")} "$@"'
    Path("squeue").write_text(f"#!/bin/sh\nexec {as_user}\n")
    Path("squeue").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
    assert "secret" not in slurm("squeue") and len(queue()) == 1
    monkeypatch.setenv("SQUEUE_STATES", "RUNNING")
    assert [run["state"] for run in cli(*SWEEP, "--dry-run", "--json").json] == ["queued"]
    assert "1 run already queued" in cli(*SWEEP, "--no-wait").err


@pytest.mark.slurm
@pytest.mark.skipif(torch.cuda.is_available(), reason="the job would find a real GPU")
def test_a_job_whose_gpu_is_unusable_says_so_and_does_not_use_the_cpu(cli, cluster):
    write_config(tiny())
    assert "FAILED: --device cuda" in cli(*SWEEP, "--gpus", "a100:1", expect=1).err
    assert weights("results") == {}


@pytest.mark.slurm
def test_text_and_children_train_on_the_nodes(cli, cluster):
    Path("corpus.txt").write_text(" ".join(f"word{n}" for n in range(800)))
    grid = [{"label": ["base"]}, {"train.init_from": ["base"]}]
    write_config(tiny(task={"name": "text", "path": "corpus.txt", "scored": 8}, grid=grid))
    reply = cli(*SWEEP, "--json")
    assert "after the parents end" in reply.err and len(weights("results")) == 2
    assert all(row["bits_per_byte"] for row in reply.json)
