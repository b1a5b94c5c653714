"""Sweeps as Slurm job arrays. The state comes from squeue and the run folders, never from sacct."""

import os
import shutil
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import psutil

from posx.config.identity import digest
from posx.config.sections import SlurmSettings
from posx.errors import PosxError, counted, warn
from posx.jobs.plan import Job
from posx.jobs.progress import Event, Listener
from posx.jobs.signals import StopFlag
from posx.jobs.slots import Resources
from posx.jobs.slurm import sbatch
from posx.jobs.slurm.bundles import Bundle, bundle
from posx.jobs.state import record_loss
from posx.store import files
from posx.store.folders import Results

_LONGEST_POLL_SECONDS = 30
_NFS_SECONDS = 65  # NFS can hide another machine's new file for 60
_LOCAL_FILE_SYSTEMS = {"btrfs", "ext3", "ext4", "overlay", "tmpfs", "xfs", "zfs"}


def queued_runs(results: Results) -> dict[str, str]:
    """The Slurm job, such as `812_3 (running)`, of each run that is queued or running."""
    ledger = _read_ledger(results)
    if not ledger or not shutil.which("squeue"):
        return {}
    # A hidden partition, or a filter such as SQUEUE_STATES, would make a live job look lost.
    command = ["squeue", "--all", "--noheader", "--array", "--format=%i %T"]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("SQUEUE_")}
    reply = subprocess.run(
        [*command, f"--name={_job_name(results)}"], capture_output=True, text=True, env=environment
    )
    if reply.returncode:
        raise PosxError(f"squeue failed, so posx can't tell what is queued: {reply.stderr.strip()}")
    states = dict(line.split()[:2] for line in reply.stdout.splitlines() if line.strip())
    return {run: f"{job} ({states[job].lower()})" for run, job in ledger.items() if job in states}


def submit(
    jobs: list[Job],
    results: Results,
    settings: SlurmSettings,
    resources: Resources,
    listener: Listener,
) -> None:
    """Queue those of the jobs that are not queued already."""
    if resources.device == "auto":  # a job that was given a GPU must not fall back to the CPU
        resources = replace(resources, device="cuda" if settings.gpu_count else "cpu")
    with results.locked("slurm"):
        queued = queued_runs(results)
        fresh = [job for job in jobs if job.name not in queued]
        if len(fresh) < len(jobs):
            listener(Event("note", text=f"{counted(len(jobs) - len(fresh), 'run')} already queued"))
        if not fresh:
            return
        groups = bundle(fresh, settings, resources)
        bundles = [Bundle([job.to_message() for job in group], resources) for group in groups]
        logs, cpus = _ledger_path(results).parent, sbatch.cpus_for(settings, resources)
        ids = sbatch.submit_array(bundles, _job_name(results), logs, settings, cpus)
        placed = {job.name: id for id, group in zip(ids, groups, strict=True) for job in group}
        files.write_json(_ledger_path(results), {**_read_ledger(results), **placed})
    runs, parts, array = counted(len(fresh), "run"), counted(len(ids), "part"), ids[0].split("_")[0]
    listener(Event("note", text=f"Submitted {runs} as Slurm job {array}, in {parts}"))


def watch(jobs: list[Job], results: Results, listener: Listener, stop: StopFlag) -> dict[str, str]:
    """Wait for the jobs, and return the reason for each failure. Stopping leaves them queued."""
    failures, pause, lag = {}, 0.5, _file_lag(results.path)
    left_queue_at: dict[str, float] = {}
    while jobs:
        wake = time.monotonic() + pause
        while time.monotonic() < wake:
            stop.check()
            time.sleep(0.1)
        pause = min(pause * 1.2, _LONGEST_POLL_SECONDS)
        try:
            queued = queued_runs(results)
        except PosxError as error:
            warn(str(error))
            continue
        now, unfinished = time.monotonic(), []
        left_queue_at = {
            job.name: left_queue_at.get(job.name, now) for job in jobs if job.name not in queued
        }
        for job in jobs:
            state, reason = job.status()
            if state not in ("done", "diverged"):
                # Even a failure is not final yet, since the job may try the run on another GPU.
                if job.name in queued or now - left_queue_at[job.name] < lag:
                    unfinished.append(job)
                    continue
                if not reason:
                    number = _read_ledger(results).get(job.name)
                    logs = _ledger_path(results).parent
                    why = f"Slurm job {number} ended first; see {logs}/{number}_*"
                    state, reason = record_loss(job, why)
            if state == "done":
                listener(Event("done", job.name))
            else:
                failures[job.name] = reason
                listener(Event("failed", job.name, reason))
        jobs = unfinished
    return failures


def _file_lag(folder: Path) -> float:
    """How long a file that a node wrote in this folder may take to show here."""
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    folder = folder.resolve()
    kind = next((kinds[path] for path in (folder, *folder.parents) if path in kinds), "")
    return 0 if kind in _LOCAL_FILE_SYSTEMS else _NFS_SECONDS


def _job_name(results: Results) -> str:
    return f"posx-{digest(str(results.path.resolve()))}"


def _ledger_path(results: Results) -> Path:
    return results.path / "slurm" / "jobs.json"


def _read_ledger(results: Results) -> dict[str, str]:
    """The Slurm job that each run was last given to."""
    path = _ledger_path(results)
    ledger = files.read_json(path) if path.exists() else {}
    if not isinstance(ledger, dict):
        raise files.damaged(path, "expected runs and their jobs")
    return ledger
