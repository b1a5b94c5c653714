"""Sweeps as Slurm job arrays. The state comes from squeue and the run folders, never from sacct."""

import math
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from posx.config.identity import short_hash
from posx.config.sections import SlurmSettings, minutes_in
from posx.errors import PosxError, counted, warn
from posx.jobs import plan, sbatch
from posx.jobs.plan import Job
from posx.jobs.pool import Pool
from posx.jobs.progress import Event, Listener
from posx.jobs.signals import Interrupted, StopFlag, stop_on_signals
from posx.jobs.slots import Resources, count_workers, describe_slots, make_slots
from posx.jobs.state import record_loss
from posx.jobs.worker import SLURM_WARNING
from posx.store import files
from posx.store.folders import Results
from posx.training.cost import core_seconds

_BUNDLE_SECONDS = 600
_MAX_ARRAY = 1000  # Slurm's default MaxArraySize
# A login node can't see the GPUs. This only plans the jobs: each sizes its stacks to what it gets.
_ASSUMED_GPU_BYTES = 40 * 2**30
_LONGEST_POLL_SECONDS = 30
_NFS_SECONDS = 65  # NFS can hide another machine's new file for 60
_LOCAL_FILE_SYSTEMS = {"btrfs", "ext3", "ext4", "overlay", "tmpfs", "xfs", "zfs"}


@dataclass(frozen=True)
class Bundle:
    """What one Slurm job does: a small local sweep."""

    jobs: list[dict[str, Any]]
    resources: Resources

    def __call__(self) -> None:
        jobs = [Job.from_message(message) for message in self.jobs]
        try:
            with stop_on_signals(SLURM_WARNING) as stop:
                slots = make_slots(self.resources, len(jobs))
                _log_event(Event("note", text=f"Using {describe_slots(slots)}"))
                Pool(slots, self.resources.threads, _log_event).run(jobs, stop)
        except PosxError as error:  # the run folders are the only way to tell whoever is watching
            for job in jobs:
                if not job.status().reason:
                    record_loss(job, str(error))
            raise
        except Interrupted:
            # All is saved. After its warning, submitit's own handler requeues the job;
            # after SIGTERM, Slurm has already decided whether to.
            if signal.SIGUSR2 in stop.signals:
                signal.raise_signal(signal.SIGUSR2)
            sys.exit(128 + signal.SIGTERM)

    def checkpoint(self) -> Any:
        """submitit requeues what this returns. The run folders hold all of the progress."""
        return sbatch.import_submitit().helpers.DelayedSubmission(self)


def bundle(jobs: list[Job], settings: SlurmSettings, resources: Resources) -> list[list[Job]]:
    """Whole stacks: one for each of a job's workers, and more if they are short.

    A scheduler can take longer to start a job than a short run takes to train.
    """
    cpus = sbatch.cpus_for(settings, resources)
    gpus = 0 if resources.device == "cpu" else settings.gpu_count
    workers = count_workers(resources, cpus, gpus)
    size = resources.stack or (len(jobs) if gpus else 1)
    grouped = plan.group_stacks(jobs, min(size, settings.runs_per_job or size))
    if gpus and not resources.stack:
        share = _ASSUMED_GPU_BYTES * gpus // workers
        grouped = [part for stack in grouped for part in plan.cut_to_fit(stack, share)]

    if settings.runs_per_job:
        each = settings.runs_per_job // max(map(len, grouped))
    else:
        budget = min(_BUNDLE_SECONDS, minutes_in(settings.time) * 60 / 2) * cpus
        together = max if gpus else sum  # on a GPU, a stack takes about as long as one run
        longest = max(
            together(core_seconds(job.config, job.requests) for job in stack) for stack in grouped
        )
        each = max(workers, int(budget / longest))
    each = max(each, math.ceil(len(grouped) / _MAX_ARRAY))
    return [
        [job for stack in grouped[start : start + each] for job in stack]
        for start in range(0, len(grouped), each)
    ]


def _log_event(event: Event) -> None:
    if event.kind in ("done", "failed", "note"):
        print(event.kind, event.run, event.text, flush=True)


def queued_runs(results: Results) -> dict[str, str]:
    """The Slurm job, such as `812_3 (running)`, of each run that is queued or running."""
    job_ids = _read_job_ids(results)
    if not job_ids or not shutil.which("squeue"):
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
    return {run: f"{job} ({states[job].lower()})" for run, job in job_ids.items() if job in states}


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
        logs = _job_ids_path(results).parent
        cpus = sbatch.cpus_for(settings, resources)
        ids = sbatch.submit_array(bundles, _job_name(results), logs, settings, cpus)
        placed = {job.name: id for id, group in zip(ids, groups, strict=True) for job in group}
        files.write_json(_job_ids_path(results), {**_read_job_ids(results), **placed})
    array = ids[0].split("_")[0]
    text = f"{counted(len(fresh), 'run')} as Slurm job {array}, in {counted(len(ids), 'part')}"
    listener(Event("note", text=f"Submitted {text}"))


def watch(jobs: list[Job], results: Results, listener: Listener, stop: StopFlag) -> dict[str, str]:
    """Wait for the jobs, and return the reason for each failure. Stopping leaves them queued."""
    failures = {}
    pause = 0.5
    lag = _file_lag(results.path)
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
        now = time.monotonic()
        unfinished = []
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
                    number = _read_job_ids(results).get(job.name)
                    logs = _job_ids_path(results).parent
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
    return f"posx-{short_hash(str(results.path.resolve()))}"


def _job_ids_path(results: Results) -> Path:
    return results.path / "slurm" / "jobs.json"


def _read_job_ids(results: Results) -> dict[str, str]:
    """The Slurm job that each run was last given to."""
    path = _job_ids_path(results)
    job_ids = files.read_json(path) if path.exists() else {}
    if not isinstance(job_ids, dict):
        raise files.damaged(path, "expected runs and their jobs")
    return job_ids
