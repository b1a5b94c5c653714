"""Sweeps as Slurm job arrays. The state comes from squeue and the run folders, never from sacct."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from posx.config.identity import digest
from posx.config.slurm import SlurmSettings, minutes_in
from posx.errors import InputError, PosxError, warn
from posx.jobs.events import Event, Listener
from posx.jobs.plan import Job
from posx.jobs.pool import Pool
from posx.jobs.signals import Interrupted, StopFlag, stop_on_signals
from posx.jobs.slots import RUNS_PER_GPU, Resources, make_slots
from posx.jobs.state import inspect, record_loss
from posx.jobs.worker import SLURM_WARNING
from posx.store import files
from posx.store.folders import Results
from posx.training.cost import core_seconds

_BUNDLE_SECONDS = 600
_WARNING_SECONDS = 30  # before the time limit; saving takes far less
_MAX_TIMEOUTS = 20
_MAX_ARRAY = 1000  # Slurm's default MaxArraySize
_LONGEST_POLL_SECONDS = 30
_REFUSED = "Slurm refused the job; check the slurm settings."


@dataclass(frozen=True)
class Bundle:
    """What one Slurm job does: a small local sweep."""

    jobs: list[dict[str, Any]]
    results: Path
    resources: Resources

    def __call__(self) -> None:
        results = Results(self.results)
        jobs = [Job.from_message(message) for message in self.jobs]
        try:
            with stop_on_signals(SLURM_WARNING) as stop:
                slots = make_slots(self.resources, len(jobs))
                Pool(results, slots, self.resources.threads, _log_event).run(jobs, stop)
        except InputError as error:
            for job in jobs:
                record_loss(job, results.run(job.name), str(error))
            raise
        except Interrupted:
            # All is saved. After its warning, submitit's own handler requeues the job;
            # after SIGTERM, Slurm has already decided whether to.
            if signal.SIGUSR2 in stop.signals:
                signal.raise_signal(signal.SIGUSR2)
            sys.exit(128 + signal.SIGTERM)

    def checkpoint(self) -> Any:
        """submitit requeues what this returns. The run folders hold all of the progress."""
        return _submitit().helpers.DelayedSubmission(self)


def check_available() -> None:
    _submitit()
    if not shutil.which("sbatch"):
        raise InputError("--slurm: sbatch is not on the PATH; run this on a cluster's login node")


def check_accepted(settings: SlurmSettings, resources: Resources) -> None:
    """Ask Slurm whether it would take a job of this size. Queues nothing."""
    request = _request(settings, _cpus(settings, resources))
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in request.items() if value]
    command = ["sbatch", "--test-only", *flags, "--wrap=true"]
    reply = subprocess.run(command, capture_output=True, text=True)
    if reply.returncode:
        raise InputError(f"{_REFUSED} {reply.stderr.strip()}")


def queued_runs(results: Results) -> dict[str, str]:
    """The Slurm job, such as `812_3 (running)`, of each run that is queued or running."""
    ledger = _read_ledger(results)
    if not ledger or not shutil.which("squeue"):
        return {}
    command = ["squeue", "--noheader", "--array", "--format=%i %T", f"--name={_job_name(results)}"]
    reply = subprocess.run(command, capture_output=True, text=True)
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
        resources = replace(resources, device="cuda" if settings.gpus else "cpu")
    cpus = _cpus(settings, resources)
    with results.locked("slurm"):
        queued = queued_runs(results)
        fresh = [job for job in jobs if job.name not in queued]
        if len(fresh) < len(jobs):
            listener(Event("note", text=f"{len(jobs) - len(fresh)} runs are already queued"))
        if not fresh:
            return
        groups = bundle(fresh, settings, cpus)
        bundles = [
            Bundle([job.to_message() for job in group], results.path.resolve(), resources)
            for group in groups
        ]
        ids = _sbatch(bundles, results, settings, cpus)
        placed = {job.name: id for id, group in zip(ids, groups, strict=True) for job in group}
        files.write_json(_ledger_path(results), {**_read_ledger(results), **placed})
    text = f"Submitted {len(fresh)} runs as Slurm job {ids[0].split('_')[0]}, in {len(ids)} parts"
    listener(Event("note", text=text))


def bundle(jobs: list[Job], settings: SlurmSettings, cpus: int) -> list[list[Job]]:
    """Short runs share a Slurm job, since a scheduler can take longer than they do."""
    budget = min(_BUNDLE_SECONDS, minutes_in(settings.time) * 60 / 2) * cpus
    longest = max(core_seconds(job.config, job.requests) for job in jobs)
    size = settings.runs_per_job or max(1, int(budget / longest))
    size = max(size, -(-len(jobs) // _MAX_ARRAY))
    return [jobs[start : start + size] for start in range(0, len(jobs), size)]


def watch(jobs: list[Job], results: Results, listener: Listener, stop: StopFlag) -> dict[str, str]:
    """Wait for the jobs, and return the reason for each failure. Stopping leaves them queued."""
    failures, pause = {}, 0.5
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
        unfinished = []
        for job in jobs:
            state, reason = inspect(job, results.run(job.name))
            if job.name not in queued and state in ("pending", "started", "unscored"):
                number = _read_ledger(results).get(job.name)
                logs = _ledger_path(results).parent
                why = f"Slurm job {number} ended first; see {logs}/{number}_*"
                state, reason = record_loss(job, results.run(job.name), why)
            if state == "done":
                listener(Event("done", job.name))
            elif reason:
                failures[job.name] = reason
                listener(Event("failed", job.name, reason))
            else:
                unfinished.append(job)
        jobs = unfinished
    return failures


def _cpus(settings: SlurmSettings, resources: Resources) -> int:
    for_gpus = settings.gpus * (resources.runs_per_gpu or RUNS_PER_GPU)
    return settings.cpus or max(resources.threads or 1, for_gpus)


def _request(settings: SlurmSettings, cpus: int) -> dict[str, Any]:
    """What a job asks for, under the names that sbatch and submitit share."""
    return {
        "partition": settings.partition,
        "account": settings.account,
        "time": minutes_in(settings.time),
        "gres": f"gpu:{settings.gpus}" if settings.gpus else None,
        "cpus_per_task": cpus,
        "mem": settings.memory,
    }


def _sbatch(
    bundles: list[Bundle], results: Results, settings: SlurmSettings, cpus: int
) -> list[str]:
    submitit = _submitit()
    executor = submitit.SlurmExecutor(_ledger_path(results).parent, max_num_timeout=_MAX_TIMEOUTS)
    executor.update_parameters(
        job_name=_job_name(results),
        **_request(settings, cpus),
        array_parallelism=settings.array_limit,
        signal_delay_s=_WARNING_SECONDS,
        stderr_to_stdout=True,
        wckey=None,
        additional_parameters={"requeue": True},
        srun_args=[f"--cpus-per-task={cpus}"],  # some versions of srun don't inherit it
    )
    # Inside an allocation, its SLURM_ variables would confuse the new jobs. This one finds Slurm.
    kept = {name: os.environ[name] for name in ["SLURM_CONF"] if name in os.environ}
    try:
        with submitit.helpers.clean_env() if "SLURM_JOB_ID" in os.environ else nullcontext():
            os.environ.update(kept)
            return [job.job_id for job in executor.submit_array(bundles)]
    except submitit.core.utils.FailedJobError as error:
        raise InputError(f"{_REFUSED} {error}") from error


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


def _log_event(event: Event) -> None:
    if event.kind in ("done", "failed", "note"):
        print(event.kind, event.run, event.text, flush=True)


def _submitit() -> Any:
    try:
        import submitit
    except ImportError:
        raise InputError("--slurm needs submitit; run `pip install submitit`") from None
    return submitit
