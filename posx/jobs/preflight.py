"""What is checked before any run starts or is discarded: that the work is sound, and can end."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import torch

from posx import devices
from posx.config.plugins import Unsound, describe_error
from posx.diagnostics.claims import inherits_a_void_claim, require_sound
from posx.errors import FileError, InputError, PosxError, counted, warn
from posx.jobs.plan import Job
from posx.jobs.progress import Event, Listener
from posx.jobs.state import outdate, outdated_if_unsound, untested_scores
from posx.tasks import checked
from posx.tasks.streams import Stream
from posx.training import cost

_LONG_SECONDS = 120


class Work(NamedTuple):
    """What a run still lacks."""

    job: Job  # with only the scores that are missing
    trains: bool

    @property
    def core_seconds(self) -> float:
        if not self.trains and not self.job.requests:
            return 0
        return cost.core_seconds(self.job.config, self.job.requests, None if self.trains else 0)

    @property
    def memory(self) -> dict[str, int]:
        """The bytes of its largest stage, by the keys that would lower them."""
        stages = []
        if self.trains:
            stages.append(cost.training_bytes(self.job.config))
        if self.job.requests:
            stages.append(cost.scoring_bytes(self.job.config, self.job.requests))
        return max(stages, key=lambda stage: sum(stage.values()), default={})

    @property
    def bytes(self) -> int:
        return cost.PROCESS_BYTES + sum(self.memory.values())


def remaining(job: Job, afresh: bool = False) -> Work:
    folder = job.folder
    record = None
    if not afresh and folder.exists():
        with suppress(FileError):
            record = folder.read_record()
    if record is None or not record.trained:
        return Work(job, not job.score_only)
    if not job.score_only and job.status().state == "outdated":
        return Work(job, True)
    if job.config.eval.every and not folder.validation_path.exists():
        warn("eval.every does nothing for a run that is already trained")
    missing = [request for request in job.requests if not folder.read_score(request, record)]
    return Work(replace(job, requests=missing), False)


def check_sound(work: Sequence[Work]) -> None:
    _check_tasks([job for job, _ in work])
    _check_parents(work)


def check_plugins(jobs: Sequence[Job]) -> None:
    """Those of finished runs too, whose scores may be older than these tests."""
    refusals = []
    for job in jobs:
        try:
            with outdated_if_unsound(job.folder):
                require_sound(job.config, job.requests)
        except Unsound as error:
            refusals.append(error)
            continue
        is_old = job.config.plugins and untested_scores(job.folder)
        if is_old and inherits_a_void_claim(job.config):
            outdate(job.folder, "its plug-in inherited a claim about a hook that it replaces")
    if refusals:
        raise refusals[0]


def check_cost(work: Sequence[Work], device: torch.device, cores: int, listener: Listener) -> None:
    limit = devices.usable_memory(device)
    for one in work:
        if one.memory and one.bytes > limit:
            where = "this GPU has" if device.type == "cuda" else "posx can have at most"
            raise InputError(
                f"{one.job.name} needs about {_gigabytes(one.bytes)} of memory, and {where} "
                f"{_gigabytes(limit)}; lower {max(one.memory, key=one.memory.__getitem__)}"
            )
    seconds = sum(one.core_seconds for one in work) / cores
    if device.type == "cpu" and seconds >= _LONG_SECONDS:  # posx has no measured rate for a GPU
        estimate = f"{_duration(seconds)} on {counted(cores, 'core')}"
        if cores < devices.usable_cores() and any(one.trains for one in work):
            estimate += ". A large model trains faster with --threads, which changes the rounding"
        listener(Event("note", text=f"By a rough estimate, this will take {estimate}"))


def lacking_parent(job: Job) -> str | None:
    folder = job.parent_folder
    if not folder:
        return None
    if not folder.exists():
        return f"its parent is not at {folder.path}"
    if folder.status().state == "outdated":
        return f"its parent, {folder.path.name}, is outdated, so train that again first"
    with suppress(FileError):
        if folder.read_record().trained and folder.weights_path.exists():
            return None
    return f"its parent, {folder.path.name}, has no trained weights"


def summary(seconds: float, most_bytes: int) -> str:
    text = f"By a rough estimate, what is left takes {_duration(seconds)} on one CPU core"
    cores = devices.usable_cores()
    if cores > 1:
        text += f" ({_duration(seconds / cores)} if all {cores} here share it)"
    text += f", and the largest run needs {_gigabytes(most_bytes)}"
    limit = devices.usable_memory(torch.device("cpu"))
    if most_bytes > limit:
        text += f", which does not fit in the {_gigabytes(limit)} here"
    return f"{text}."


def _check_tasks(jobs: Sequence[Job]) -> None:
    """Try each task of the user's, so that a mistake does not show only after the training."""
    for job in {(job.config.task.plugin, job.config.task.label): job for job in jobs}.values():
        config = job.config
        if not config.task.plugin or job.score_only:
            continue
        try:
            task = config.build_task()
            length = config.train.length
            checked.generate(task, length, Stream("trial", count=8))
            if config.train.curriculum:
                checked.generate(task, length, Stream("trial", count=8), length)
            for request in job.requests:
                checked.chance(config.build_task(request.task), request.length)
                checked.exact_chance(config.build_task(request.task), request.length)
        except (Exception, SystemExit) as error:
            raise PosxError(describe_error(error)) from error


def _check_parents(work: Sequence[Work]) -> None:
    """A parent must be trained already, or be among the jobs."""
    planned = {job.name for job, _ in work}
    for job, trains in work:
        is_outside = trains and job.config.parent and job.config.parent.run not in planned
        if is_outside and (problem := lacking_parent(job)):
            raise InputError(f"train.init_from: {job.name} can't start: {problem}")


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return f"{max(2, seconds):.0f} seconds"


def _gigabytes(count: int) -> str:
    return f"{count / 1e9:,.1f} GB"
