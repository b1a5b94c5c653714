"""train, eval and sweep, from start to end."""

import json
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from posx import devices
from posx.config.load import (
    ConfigSource,
    OverrideSource,
    Study,
    load_study,
    override_eval,
    read_overrides,
)
from posx.config.plugins import describe_error
from posx.config.sections import ReportSettings
from posx.errors import FileError, InputError, counted, unwarned, warn
from posx.jobs import preflight, state
from posx.jobs.executor import Executor
from posx.jobs.find_break import find_breaks
from posx.jobs.local.pool import Pool
from posx.jobs.plan import Job, generations, plan
from posx.jobs.progress import Event, Listener
from posx.jobs.signals import StopFlag, stop_on_signals
from posx.jobs.slots import Resources, describe_slots, make_slots
from posx.jobs.slurm import queue, sbatch
from posx.model.pretrained.files import describe
from posx.reports.build import refresh, select
from posx.reports.data.rows import Row, requested_rows, verdict
from posx.reports.data.settings import what_differs
from posx.reports.document import Document
from posx.reports.tables import headline
from posx.store.files import Busy
from posx.store.folders import Results, RunFolder
from posx.store.runs import run_finder, stored_config
from posx.training.cost import PROCESS_BYTES, default_threads

_Result = TypeVar("_Result")


def _read_study(
    config: ConfigSource, overrides: OverrideSource, results: Results, trust_code: bool
) -> Study:
    return load_study(config, overrides, trust_code, run_finder(results, trust_code), describe)


@dataclass
class Outcome:
    rows: list[Row] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)  # the reason for each run
    breaks: list[dict[str, Any]] = field(default_factory=list)
    states: list[dict[str, Any]] | None = None  # in place of rows, if it waited for none
    written: dict[Results, list[Path]] = field(default_factory=dict)  # each folder's report files

    def document(self) -> Document:
        """All of its rows, under the names, order and baseline that their folder keeps."""
        with unwarned():
            first = next(iter(self.written), None)
            options = first.read_report_settings() if first else ReportSettings()
            return select(self.rows, options.model_copy(update={"where": [], "best": None}), {})

    def write_reports(self, folders: Iterable[Results | None], with_figures: bool) -> None:
        for results in filter(None, dict.fromkeys(folders)):
            document = refresh(results, with_figures)
            self.written[results] = document.written
            for problem in document.problems:
                warn(problem)


@devices.pinned()
def train(
    source: ConfigSource,
    overrides: OverrideSource,
    out: Path,
    resources: Resources,
    listener: Listener,
    *,
    force: bool,
    trust_code: bool,
) -> tuple[RunFolder, Row]:
    """Train the config's one run, and score it at its training length."""
    results = Results(out)
    study = _read_study(source, overrides, results, trust_code)
    distinct = plan(study.cells)
    if len(distinct) > 1:
        raise InputError(
            f"grid: this config has {len(distinct)} runs; use `posx sweep`, "
            "or pick one with --set, such as --set seed=1"
        )
    config = distinct[0].config
    job = Job(config, [config.plain_request(config.longest_trained)])
    device, folder = devices.choose_device(resources.device), results.run(job.name)
    threads = resources.threads or default_threads(config, devices.usable_cores())
    work = preflight.check_study(study, [job], results, force)
    preflight.check_cost(work, device, threads, listener)
    if force:
        state.discard([folder])
    results.mark_latest(job.name)
    results.keep_report_settings(study.report)
    if config.pretrained:
        listener(Event("note", job.name, f"pretrained, so only scoring on {device}"))
    elif state.inspect(job, folder).state == "done":
        listener(Event("note", job.name, "already trained; pass --force to train it again"))
    else:
        listener(Event("note", job.name, f"training on {device}"))
    with stop_on_signals() as stop:
        executor = Executor(device, threads, listener, stop)
        _when_free(partial(executor.complete, job, folder), listener, stop)
    listener(Event("done", job.name))
    for other in results.runs() if work[0].trains else ():
        if other.parent() == folder:
            other.warn_if_stale()
    return folder, requested_rows(folder, job.requests)[0]


@devices.pinned()
def evaluate(
    folders: Sequence[RunFolder],
    overrides: OverrideSource,
    device_name: str,
    listener: Listener,
    *,
    find_break: bool,
    trust_code: bool,
) -> Outcome:
    """Store any missing scores and rewrite the tables. Of several runs, a bad one fails alone.

    With `find_break`, the only score that the tables gain is the one at the training length.
    """
    device, changes = devices.choose_device(device_name), read_overrides(overrides)
    outcome, planned, searches = Outcome(), [], {}
    for folder in dict.fromkeys(folders):
        try:
            config = override_eval(stored_config(folder, trust_code), changes, trust_code)
            requests = config.score_requests()
            if find_break:
                capped = any(key == "eval.lengths" for key, _ in changes)
                searches[folder] = (
                    Job(config, requests),
                    config.eval.lengths[-1] if capped else None,
                )
            planned.append((folder, Job(config, requests[:1] if find_break else requests)))
        except FileError as error:
            if len(folders) == 1:
                raise
            outcome.failures[folder.path.name] = str(error)
            listener(Event("failed", folder.path.name, str(error)))
    preflight.say_what_is_left_out([job.config for _, job in planned])
    listener = _with_differences(listener, [job for _, job in planned])
    scoring = [preflight.remaining(job, folder)._replace(trains=False) for folder, job in planned]
    preflight.check_causality(scoring)
    preflight.check_cost(scoring, device, devices.usable_cores(), listener)

    with stop_on_signals() as stop:
        executor = Executor(device, devices.usable_cores(), listener, stop)
        for folder, job in planned:
            try:
                _when_free(partial(executor.score, job, folder), listener, stop)
                reason = state.inspect(job, folder).reason
                if find_break and not reason:
                    search = partial(find_breaks, *searches[folder], folder, executor)
                    outcome.breaks += _when_free(search, listener, stop)
            except (Exception, SystemExit) as error:
                reason = describe_error(error)
            if reason:
                outcome.failures[folder.path.name] = reason
            listener(Event("failed" if reason else "done", folder.read_record().name, reason))
            outcome.rows += requested_rows(folder, job.requests, reason)
    outcome.write_reports((folder.results for folder in folders), with_figures=False)
    return outcome


def _when_free(work: Callable[[], _Result], listener: Listener, stop: StopFlag) -> _Result:
    told = False
    while True:
        try:
            return work()
        except Busy as busy:
            if not told:
                listener(Event("note", text=f"{busy}; waiting for it"))
            told = True
            time.sleep(0.2)
            stop.check()


@devices.pinned()
def sweep(
    source: ConfigSource,
    overrides: OverrideSource,
    out: Path,
    resources: Resources,
    listener: Listener,
    *,
    dry_run: bool,
    force: bool,
    on_slurm: bool,
    wait: bool,
    with_figures: bool,
    trust_code: bool,
) -> Outcome:
    """Do whatever the grid's runs still lack, and rewrite the tables."""
    results = Results(out)
    study = _read_study(source, overrides, results, trust_code)
    planned = plan(study.cells)
    preflight.say_what_is_left_out(study.cells)
    if dry_run:
        preflight.say_if_trained_under_another_recipe(study, planned, results)
        return Outcome(states=_states(planned, results, force))
    if not wait and not on_slurm:
        raise InputError("only a sweep on Slurm can return without waiting")
    if on_slurm:
        sbatch.check_available()
        if force:  # so that a refusal costs no run
            sbatch.check_accepted(study.slurm, resources)
    slots = [] if on_slurm else make_slots(resources, len(planned))
    work = preflight.check_study(study, planned, results, force)
    if not on_slurm:  # whose nodes are not like this machine
        preflight.check_cost(work, devices.choose_device(resources.device), len(slots), listener)
    if force:
        state.discard(results.run(job.name) for job in planned)

    results.keep_report_settings(study.report)
    outcome = Outcome()
    listener = _with_differences(_with_scores(listener, planned, results), planned)
    with stop_on_signals() as stop:
        needed = _still_needed(planned, results, outcome, listener)
        if needed and not on_slurm:
            listener(Event("note", text=f"Using {describe_slots(slots)}"))
        later = len(needed)
        for generation in generations(needed):
            later -= len(generation)
            ready = _with_parents(generation, results, outcome, listener)
            if ready and on_slurm:
                queue.submit(ready, results, study.slurm, resources, listener)
                if later:
                    text = f"{counted(later, 'run')} left to submit after the parents end"
                    listener(Event("note", text=text))
                if not wait:
                    break
                listener(Event("note", text="Watching. Ctrl-C or logging out leaves it running."))
                outcome.failures |= queue.watch(ready, results, listener, stop)
            elif ready:
                outcome.failures |= Pool(results, slots, resources.threads, listener).run(
                    ready, stop
                )
    for job in planned:
        reason = outcome.failures.get(job.name, "")
        with suppress(FileError):  # named already, as this run's failure
            if results.run(job.name).exists():
                outcome.rows += requested_rows(results.run(job.name), job.requests, reason)
    if not wait:
        outcome.states = _states(planned, results)
    elif results.runs():
        outcome.write_reports([results], with_figures)
    return outcome


def _states(planned: list[Job], results: Results, force: bool = False) -> list[dict[str, Any]]:
    """The state of each run, and the estimated cost of the rest. Writes nothing."""
    queued, states = queue.queued_runs(results), []
    for job in planned:
        folder = results.run(job.name)
        found, detail = folder.status(job.requests)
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


def verdict_on(row: Row) -> str:
    """The end of a line about a run's score at its training length."""
    return {True: ", solved", False: ", NOT solved", None: ""}[verdict([row])]


def _with_scores(listener: Listener, planned: list[Job], results: Results) -> Listener:
    """Adds the score at the training length to the event that a run is done."""
    jobs = {job.name: job for job in planned}

    def relay(event: Event) -> None:
        if event.kind == "done":
            with suppress(FileError):
                (row,) = requested_rows(results.run(event.run), jobs[event.run].requests[:1])
                event = replace(event, text=f"{headline(row)} at {row.length}{verdict_on(row)}")
        listener(event)

    return relay


def _with_differences(listener: Listener, planned: list[Job]) -> Listener:
    runs = [(json.dumps(job.config.to_dict()), json.dumps(job.config.code)) for job in planned]
    differs = dict(zip((job.name for job in planned), what_differs(runs), strict=True))
    return lambda event: listener(replace(event, differs=differs.get(event.run, "")))
