"""`posx sweep`, from start to end."""

from contextlib import suppress
from typing import Any

from posx import devices
from posx.config.study import Study
from posx.errors import FileError, InputError
from posx.jobs import preflight, slurm, state
from posx.jobs.commands import Outcome
from posx.jobs.events import Event, Listener
from posx.jobs.narration import with_differences, with_scores
from posx.jobs.plan import Job, generations, plan
from posx.jobs.pool import Pool
from posx.jobs.signals import stop_on_signals
from posx.jobs.slots import Resources, describe_slots, make_slots
from posx.reports.rows import requested_rows
from posx.store.folders import Results
from posx.training.cost import PROCESS_BYTES


def sweep(
    study: Study,
    results: Results,
    resources: Resources,
    listener: Listener,
    *,
    force: bool = False,
    on_slurm: bool = False,
    wait: bool = True,
    with_figures: bool = False,
) -> Outcome:
    """Do whatever the study's runs still lack, and rewrite the tables."""
    if not wait and not on_slurm:
        raise InputError("only a sweep on Slurm can return without waiting")
    planned = plan(study.cells)
    results.check_usable()
    if on_slurm:
        slurm.check_available()
        if force:  # so that a refusal costs no run
            slurm.check_accepted(study.slurm, resources)
    slots = [] if on_slurm else make_slots(resources, len(planned))
    preflight.say_what_is_left_out(study.cells)
    preflight.check_tasks(planned)
    preflight.check_parents(planned, results, force)
    preflight.say_if_trained_under_another_recipe(study, planned, results)
    if not on_slurm:  # whose nodes are not like this machine
        work = [preflight.remaining(job, results.run(job.name), force) for job in planned]
        preflight.check_cost(work, devices.choose_device(resources.device), len(slots), listener)
    if force:
        state.discard(results.run(job.name) for job in planned)

    results.keep_presentation(study.report)
    outcome = Outcome()
    listener = with_differences(with_scores(listener, planned, results), planned)
    with stop_on_signals() as stop:
        needed = _still_needed(planned, results, outcome, listener)
        if needed and not on_slurm:
            listener(Event("note", text=f"Using {describe_slots(slots)}"))
        later = len(needed)
        for generation in generations(needed):
            later -= len(generation)
            ready = _with_parents(generation, results, outcome, listener)
            if ready and on_slurm:
                slurm.submit(ready, results, study.slurm, resources, listener)
                if later:
                    text = (
                        f"{later} runs wait for their parents: a sweep submits them once those end"
                    )
                    listener(Event("note", text=text))
                if not wait:
                    break
                listener(Event("note", text="Watching. Ctrl-C or logging out leaves it running."))
                outcome.failures |= slurm.watch(ready, results, listener, stop)
            elif ready:
                outcome.failures |= Pool(results, slots, resources.threads, listener).run(
                    ready, stop
                )
    for job in planned:
        reason = outcome.failures.get(job.name, "")
        with suppress(FileError):  # named already, as this run's failure
            if results.run(job.name).exists():
                outcome.rows += requested_rows(results.run(job.name), job.requests, reason)
    if wait and results.runs():
        outcome.write_reports([results], with_figures)
    return outcome


def sweep_state(study: Study, results: Results, force: bool = False) -> list[dict[str, Any]]:
    """The state of each of the study's runs, and the estimated cost of the rest. Writes nothing."""
    planned, queued, states = plan(study.cells), slurm.queued_runs(results), []
    preflight.say_what_is_left_out(study.cells)
    preflight.say_if_trained_under_another_recipe(study, planned, results)
    for job in planned:
        folder = results.run(job.name)
        found, detail = state.inspect(job, folder)
        entry: dict[str, Any] = {"run": job.name, "state": found, "detail": detail}
        if job.name in queued and found not in ("done", "diverged"):
            entry |= {"state": "queued", "detail": queued[job.name]}
        if force and folder.exists():
            entry["detail"] = "--force would discard it"
        work = preflight.remaining(job, folder, force)
        memory = PROCESS_BYTES + sum(preflight.needs(*work).values())
        states.append(
            {**entry, "core_seconds": round(preflight.core_seconds(*work)), "bytes": memory}
        )
    return states


def _still_needed(
    planned: list[Job], results: Results, outcome: Outcome, listener: Listener
) -> list[Job]:
    """The jobs that a worker could take further."""
    statuses = [state.reopen(job, results.run(job.name)) for job in planned]
    done = sum(status.state == "done" for status in statuses)
    listener(Event("planned", completed=done, total=len(planned)))
    needed = []
    for job, status in zip(planned, statuses, strict=True):
        if status.reason:
            # Not --force, which would discard every other run of the sweep too.
            advice = f" (to train it again, delete {results.run(job.name).path})"
            outcome.failures[job.name] = status.reason + advice * (status.state == "diverged")
            listener(Event("failed", job.name, outcome.failures[job.name]))
        elif status.state != "done":
            needed.append(job)
    return needed


def _with_parents(
    jobs: list[Job], results: Results, outcome: Outcome, listener: Listener
) -> list[Job]:
    """Those that can start. The others fail, since their parents have."""
    for job in jobs:
        folder = results.run(job.name)
        problem = preflight.lacking_parent(job, results)
        if problem and preflight.remaining(job, folder).trains:
            outcome.failures[job.name] = state.record_loss(job, folder, problem).reason
            listener(Event("failed", job.name, problem))
    return [job for job in jobs if job.name not in outcome.failures]
