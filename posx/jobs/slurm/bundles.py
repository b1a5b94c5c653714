"""Which runs share a Slurm job, and what that job does."""

import signal
import sys
from dataclasses import dataclass
from typing import Any

from posx.config.sections import SlurmSettings, minutes_in
from posx.errors import PosxError
from posx.jobs import plan
from posx.jobs.local.pool import Pool
from posx.jobs.local.worker import SLURM_WARNING
from posx.jobs.plan import Job
from posx.jobs.progress import Event
from posx.jobs.signals import Interrupted, stop_on_signals
from posx.jobs.slots import Resources, count_workers, describe_slots, make_slots
from posx.jobs.slurm.sbatch import cpus_for, import_submitit
from posx.jobs.state import record_loss
from posx.training.cost import core_seconds

_BUNDLE_SECONDS = 600
_MAX_ARRAY = 1000  # Slurm's default MaxArraySize
# A login node can't see the GPUs. This only plans the jobs: each sizes its stacks to what it gets.
_ASSUMED_GPU_BYTES = 40 * 2**30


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
        return import_submitit().helpers.DelayedSubmission(self)


def bundle(jobs: list[Job], settings: SlurmSettings, resources: Resources) -> list[list[Job]]:
    """Whole stacks: one for each of a job's workers, and more if they are short.

    A scheduler can take longer to start a job than a short run takes to train.
    """
    cpus = cpus_for(settings, resources)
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
    each = max(each, -(-len(grouped) // _MAX_ARRAY))
    return [
        [job for stack in grouped[start : start + each] for job in stack]
        for start in range(0, len(grouped), each)
    ]


def _log_event(event: Event) -> None:
    if event.kind in ("done", "failed", "note"):
        print(event.kind, event.run, event.text, flush=True)
