"""The one path of train, eval and sweep: whatever the jobs lack, parents first."""

from functools import partial
from typing import Literal

from posx import devices
from posx.config.plugins import describe_error
from posx.config.sections import SlurmSettings
from posx.errors import counted
from posx.jobs import preflight, slurm, state
from posx.jobs.executor import Executor
from posx.jobs.plan import Job, generations
from posx.jobs.pool import Pool
from posx.jobs.progress import Event, Listener
from posx.jobs.signals import StopFlag, stop_on_signals
from posx.jobs.slots import Resources, Slot, describe_slots, make_slots

Place = Literal["here", "workers"] | SlurmSettings  # "here" is this process
Failures = dict[str, str]  # the reason, by each run's name


def execute(
    jobs: list[Job], place: Place, resources: Resources, listener: Listener, wait: bool = True
) -> Failures:
    """Without `wait`, it returns once Slurm has the jobs that can start."""
    with stop_on_signals() as stop:
        statuses = [state.reopen(job) for job in jobs]
        if place != "here":
            done = sum(status.state == "done" for status in statuses)
            listener(Event("planned", completed=done, total=len(jobs)))
        failures = {}
        for job, status in zip(jobs, statuses, strict=True):
            if status.reason:
                failures[job.name] = status.reason
                if status.state == "diverged":
                    # Not --force, which would discard every other run of a sweep too.
                    failures[job.name] += f" (to train it again, delete {job.folder.path})"
                listener(Event("failed", job.name, failures[job.name]))

        slots: list[Slot] = []
        waiting = [job for job in jobs if job.name not in failures]
        later = len(waiting)
        for generation in generations(waiting):
            later -= len(generation)
            # Asked only now, since training a parent again can outdate its children.
            needed = [job for job in generation if job.status().state != "done"]
            failures |= _fail_orphans(needed, listener)
            ready = [job for job in needed if job.name not in failures]
            if not ready:
                continue
            if place == "here":
                failures |= _in_this_process(ready, resources, listener, stop)
            elif place == "workers":
                if not slots:
                    slots = make_slots(resources, len(jobs))
                    listener(Event("note", text=f"Using {describe_slots(slots)}"))
                failures |= Pool(slots, resources.threads, listener).run(ready, stop)
            else:
                results = ready[0].folder.results
                assert results
                slurm.submit(ready, results, place, resources, listener)
                if later:
                    text = f"{counted(later, 'run')} left to submit after the parents end"
                    listener(Event("note", text=text))
                if not wait:
                    break
                listener(Event("note", text="Watching. Ctrl-C or logging out leaves it running."))
                failures |= slurm.watch(ready, results, listener, stop)
    return failures


def _fail_orphans(jobs: list[Job], listener: Listener) -> Failures:
    """Those that can't start, since their parents have failed."""
    failures = {}
    for job in jobs:
        problem = preflight.lacking_parent(job)
        if problem and preflight.remaining(job).trains:
            failures[job.name] = state.record_loss(job, problem).reason
            listener(Event("failed", job.name, problem))
    return failures


def _in_this_process(
    jobs: list[Job], resources: Resources, listener: Listener, stop: StopFlag
) -> Failures:
    device = devices.choose_device(resources.device)
    executor = Executor(device, resources.threads, listener, stop)
    failures = {}
    for job in jobs:
        if preflight.remaining(job).trains and not job.config.pretrained:
            listener(Event("note", job.name, f"training on {device}"))
        try:
            executor.when_free(partial(executor.complete, job))
        except Exception as error:
            failures[job.name] = describe_error(error)
            listener(Event("failed", job.name, failures[job.name]))
        else:
            listener(Event("done", job.name))
    return failures
