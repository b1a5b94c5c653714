"""train and eval, from start to end. The command line and `api` both call these."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from posx import devices
from posx.config.plugins import describe_error
from posx.config.presentation import Presentation
from posx.config.study import (
    ConfigSource,
    OverrideSource,
    Study,
    load_study,
    override_eval,
    read_overrides,
)
from posx.errors import FileError, InputError, unwarned, warn
from posx.jobs import preflight, state
from posx.jobs.breaking import find_breaks
from posx.jobs.events import Event, Listener
from posx.jobs.execution import Executor
from posx.jobs.narration import with_differences
from posx.jobs.plan import Job, plan
from posx.jobs.signals import StopFlag, stop_on_signals
from posx.jobs.slots import Resources
from posx.reports import refresh, select
from posx.reports.document import Document
from posx.reports.rows import Row, requested_rows
from posx.store.folders import Results, RunFolder
from posx.store.locks import Busy
from posx.store.runs import run_finder, stored_config
from posx.training.cost import default_threads

_Result = TypeVar("_Result")


def read_study(
    config: ConfigSource, overrides: OverrideSource, results: Results, trust_code: bool
) -> Study:
    return load_study(config, overrides, trust_code, run_finder(results, trust_code))


@dataclass
class Outcome:
    rows: list[Row] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)  # the reason for each run
    breaks: list[dict[str, Any]] = field(default_factory=list)
    reported: list[Results] = field(default_factory=list)  # the folders whose tables were rewritten

    def document(self) -> Document:
        """All of its rows, under the names, order and baseline that their folder keeps."""
        with unwarned():
            look = self.reported[0].read_presentation() if self.reported else Presentation()
            return select(self.rows, look.model_copy(update={"where": [], "best": None}), {})

    def write_reports(self, folders: Iterable[Results | None], with_figures: bool) -> None:
        self.reported = [results for results in dict.fromkeys(folders) if results]
        for results in self.reported:
            for problem in refresh(results, with_figures).problems:
                warn(problem)


def train(
    study: Study, results: Results, resources: Resources, force: bool, listener: Listener
) -> tuple[RunFolder, Row]:
    """Train the study's one run, and score it at its training length."""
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
    results.check_usable()
    preflight.check_tasks([job])
    preflight.check_parents([job], results, force)
    preflight.say_if_trained_under_another_recipe(study, [job], results)
    preflight.check_cost([preflight.remaining(job, folder, force)], device, threads, listener)
    if force:
        state.discard([folder])
    results.mark_latest(job.name)
    results.keep_presentation(study.report)
    if state.inspect(job, folder).state == "done":
        listener(Event("note", job.name, "already trained; pass --force to train it again"))
    else:
        listener(Event("note", job.name, f"training on {device}"))
    with stop_on_signals() as stop:
        executor = Executor(device, threads, listener, stop)
        _when_free(partial(executor.complete, job, folder), listener, stop)
    listener(Event("done", job.name))
    return folder, requested_rows(folder, job.requests)[0]


def evaluate(
    folders: Sequence[RunFolder],
    overrides: OverrideSource,
    device_name: str,
    trust_code: bool,
    listener: Listener,
    find_break: bool = False,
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
    listener = with_differences(listener, [job for _, job in planned])
    scoring = [preflight.remaining(job, folder)._replace(trains=False) for folder, job in planned]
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
