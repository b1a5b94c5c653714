"""A job is one run and the scores wanted of it. Doing it again does only what is missing."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch

from posx import devices
from posx.building import open_run
from posx.config.resolved import Config, restore
from posx.errors import Diverged, FileError, PosxError, warn
from posx.events import Event, Listener
from posx.plugins import Plugin, describe_error
from posx.records import Failure, ScoreRequest
from posx.runs import NewerFormat, Results, RunFolder
from posx.scoring import score
from posx.stopping import StopFlag
from posx.training import train_run

State = Literal["done", "pending", "started", "unscored", "failed", "diverged", "unreadable"]
# Tokens in a step times width squared. Below this for each thread, more threads gain little.
_WORK_PER_THREAD = 2**23


@dataclass(frozen=True)
class Job:
    config: Config
    requests: list[ScoreRequest]

    @property
    def name(self) -> str:
        return self.config.name

    def to_message(self) -> dict[str, Any]:
        """Plain values for another process. They carry each plug-in's source, not just its path."""
        return {
            "settings": self.config.to_dict(),
            "plugins": {kind: vars(plugin) for kind, plugin in self.config.plugins.items()},
            "requests": [vars(request) for request in self.requests],
        }

    @classmethod
    def from_message(cls, message: dict[str, Any]) -> "Job":
        plugins = {kind: Plugin(**fields) for kind, fields in message["plugins"].items()}
        requests = [ScoreRequest(**fields) for fields in message["requests"]]
        return cls(restore(message["settings"], plugins), requests)


def plan(configs: Iterable[Config]) -> list[Job]:
    """One job for each distinct run, with every score that any of its cells asks for."""
    jobs: dict[str, Job] = {}
    for config in configs:
        job = jobs.get(config.name, Job(config, []))
        requests = list(dict.fromkeys([*job.requests, *config.score_requests()]))
        jobs[config.name] = replace(job, requests=requests)
    return list(jobs.values())


def inspect(job: Job, folder: RunFolder) -> tuple[State, str]:
    """How far the job has got, and why if it failed. Writes nothing."""
    if not folder.exists():
        return "pending", ""
    try:
        record = folder.read_record()
    except FileError as error:
        return "unreadable", str(error)
    if record.trained:
        scores = [folder.read_score(request, record.name) for request in job.requests]
        if all(scores):
            reasons = [found.reason for found in scores if found and found.reason]
            return ("diverged", reasons[0]) if reasons else ("done", "")
    if record.failure:
        return record.failure.status, record.failure.reason
    return ("unscored" if record.trained else "started"), ""


def default_threads(config: Config, cores: int) -> int:
    """One for a tiny model on any machine, so that train, sweep and Slurm give the same weights."""
    work = config.train.batch_size * config.train.length * config.model.width**2
    return max(1, min(cores, work // _WORK_PER_THREAD))


def register(job: Job, folder: RunFolder) -> None:
    """Make the run's folder, or bring its label and scoring settings up to date. Needs the lock."""
    if folder.exists():
        folder.update(settings=job.config.to_dict())
    else:
        folder.create(job.config)
    for plugin in job.config.plugins.values():
        plugin.remember()


def discard(folder: RunFolder) -> None:
    """What --force does first. Needs the lock."""
    if not folder.exists():
        return
    try:
        folder.read_record()
    except NewerFormat:
        raise
    except FileError:
        pass
    folder.remove()


def execute(
    job: Job,
    results: Results,
    device: torch.device,
    threads: int,
    listener: Listener,
    stop: StopFlag,
) -> None:
    """Train and score. Raises Busy if another process has the run, and PosxError if it fails."""
    folder = results.run(job.name)
    with folder.locked():
        folder.remove_leftovers()
        register(job, folder)
        record = folder.read_record()
        if record.failure and record.failure.status == "diverged":
            raise Diverged(record.failure.reason)
        try:
            folder.update(failure=None)
            if not record.trained:
                train_run(job.config, folder, device, threads, listener, stop)
            with devices.using_threads(threads):
                score_missing(job, folder, device, listener, stop)
        except Exception as error:
            reason = describe_error(error)
            record_failure(folder, "diverged" if isinstance(error, Diverged) else "failed", reason)
            raise PosxError(reason) from error
    state, reason = inspect(job, folder)
    if state != "done":
        raise PosxError(reason)


def record_failure(folder: RunFolder, status: Literal["failed", "diverged"], reason: str) -> None:
    try:
        folder.update(failure=Failure(status=status, reason=reason))
    except FileError as error:
        warn(f"the failure itself was not recorded: {error}")


def score_missing(
    job: Job, folder: RunFolder, device: torch.device, listener: Listener, stop: StopFlag
) -> None:
    name = folder.read_record().name
    missing = [request for request in job.requests if not folder.read_score(request, name)]
    if not missing:
        return
    run = open_run(folder, job.config, device)
    # Roughly in proportion to time, so that the time left is believable.
    costs = [request.length * (request.length + 1024) for request in missing]
    total = sum(cost * request.examples for cost, request in zip(costs, missing, strict=True))

    def report(request: ScoreRequest, before: int, cost: int, examples: int) -> None:
        if examples < request.examples:
            stop.check()
        listener(
            Event("scoring", name, f"length {request.length}", before + cost * examples, total)
        )

    finished = 0
    for request, cost in zip(missing, costs, strict=True):
        stop.check()
        folder.write_score(score(run, request, partial(report, request, finished, cost)))
        finished += cost * request.examples
