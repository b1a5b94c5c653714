"""What is checked before any run starts or is discarded: that the work is sound, and can end."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import torch

from posx import devices
from posx.config.identity import digest
from posx.config.load import Study
from posx.config.plugins import describe_error
from posx.config.resolve import Config
from posx.diagnostics.checks.causality import require_causal
from posx.errors import FileError, InputError, PosxError, counted, warn
from posx.jobs.plan import Job, plan
from posx.jobs.progress import Event, Listener
from posx.store.folders import Results, RunFolder
from posx.store.runs import parent_folder
from posx.tasks import checked
from posx.tasks.streams import Stream
from posx.training import cost

_LONG_SECONDS = 120


class Work(NamedTuple):
    """What a run still lacks."""

    job: Job  # with only the scores that are missing
    trains: bool


def check_study(study: Study, jobs: list[Job], results: Results, afresh: bool) -> list[Work]:
    """Returns what is left to do, whose cost is still to be checked against this machine."""
    results.check_usable()
    work = [remaining(job, results.run(job.name), afresh) for job in jobs]
    _check_tasks(jobs)
    _check_parents(work, results)
    check_causality(work)
    say_if_trained_under_another_recipe(study, jobs, results)
    return work


def remaining(job: Job, folder: RunFolder, afresh: bool = False) -> Work:
    try:
        record = None if afresh or not folder.exists() else folder.read_record()
    except PosxError:
        record = None
    if record is None or not record.trained:
        return Work(job, True)
    if job.config.parent:
        folder.warn_if_stale(parent_folder(job.config, folder))
    if job.config.eval.every and not folder.validation_path.exists():
        warn("eval.every does nothing for a run that is already trained")
    missing = [request for request in job.requests if not folder.read_score(request, record)]
    return Work(Job(job.config, missing), False)


def core_seconds(job: Job, trains: bool) -> float:
    if not trains and not job.requests:
        return 0
    return cost.core_seconds(job.config, job.requests, None if trains else 0)


def needs(job: Job, trains: bool) -> dict[str, int]:
    """The bytes of the job's largest stage, by the keys that would lower them."""
    stages = [cost.training_bytes(job.config)] if trains else []
    stages += [cost.scoring_bytes(job.config, job.requests)] if job.requests else []
    return max(stages, key=lambda stage: sum(stage.values()), default={})


def _check_memory(work: Sequence[Work], device: torch.device) -> None:
    limit = devices.usable_memory(device)
    for job, trains in work:
        parts = needs(job, trains)
        if parts and (total := cost.PROCESS_BYTES + sum(parts.values())) > limit:
            where = "this GPU has" if device.type == "cuda" else "posx can have at most"
            raise InputError(
                f"{job.name} needs about {_gigabytes(total)} of memory, and {where} "
                f"{_gigabytes(limit)}; lower {max(parts, key=parts.__getitem__)}"
            )


def _check_tasks(jobs: Sequence[Job]) -> None:
    """Try each task of the user's, so that a slip does not show only after the training."""
    for job in {(job.config.task.plugin, job.config.task.label): job for job in jobs}.values():
        config = job.config
        if not config.task.plugin:
            continue
        try:
            task, length = config.build_task(), config.train.length
            checked.generate(task, length, Stream("trial", count=8))
            if config.train.curriculum:
                checked.generate(task, length, Stream("trial", count=8), length)
            for request in job.requests:
                checked.chance(config.build_task(request.task), request.length)
                checked.exact_chance(config.build_task(request.task), request.length)
        except (Exception, SystemExit) as error:
            raise PosxError(describe_error(error)) from error


def check_causality(work: Sequence[Work]) -> None:
    """Once for each plug-in that is about to train, and each user's method that is to score."""
    suspects = {}
    for job, trains in work:
        config = job.config
        if trains or any(request.extend in config.eval.methods for request in job.requests):
            settings = config.to_dict()
            parts = [settings[key] for key in ("encoding", "task", "model")]
            suspects[digest([*parts, config.code, [*config.eval.methods]])] = config
    for config in suspects.values():
        require_causal(config)


def _check_parents(work: Sequence[Work], results: Results) -> None:
    """A parent must be trained already, or be among the jobs."""
    planned = {job.name for job, _ in work}
    for job, trains in work:
        outside = trains and job.config.parent and job.config.parent.run not in planned
        if outside and (problem := lacking_parent(job, results)):
            raise InputError(f"train.init_from: {job.name} can't start: {problem}")


def lacking_parent(job: Job, results: Results) -> str | None:
    if not job.config.parent:
        return None
    folder = parent_folder(job.config, results.run(job.name))
    if not folder.exists():
        return f"its parent is not at {folder.path}"
    with suppress(FileError):
        if folder.read_record().trained and folder.weights_path.exists():
            return None
    return f"its parent, {job.config.parent.run}, has no trained weights"


def _warning_of_time(work: Sequence[Work], device: torch.device, cores: int) -> str:
    """Nothing for short work, or on a GPU, for which posx has no measured rate."""
    seconds = sum(core_seconds(job, trains) for job, trains in work) / cores
    if device.type != "cpu" or seconds < _LONG_SECONDS:
        return ""
    return f"By a rough estimate, this will take {_duration(seconds)} on {counted(cores, 'core')}"


def summary(seconds: float, most_bytes: int) -> str:
    cores = devices.usable_cores()
    text = f"By a rough estimate, what is left takes {_duration(seconds)} on one CPU core"
    if most_bytes > (limit := devices.usable_memory(torch.device("cpu"))):
        ending = f", which does not fit in the {_gigabytes(limit)} here"
    else:
        ending = ""
    shared = f" ({_duration(seconds / cores)} if all {cores} here share it)" if cores > 1 else ""
    return f"{text}{shared}, and the largest run needs {_gigabytes(most_bytes)}{ending}."


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return f"{max(2, seconds):.0f} seconds"


def _gigabytes(count: int) -> str:
    return f"{count / 1e9:,.1f} GB"


def check_cost(work: list[Work], device: torch.device, cores: int, listener: Listener) -> None:
    _check_memory(work, device)
    if text := _warning_of_time(work, device, cores):
        listener(Event("note", text=text))


def say_if_trained_under_another_recipe(study: Study, planned: list[Job], results: Results) -> None:
    """A preset that moved to a new recipe would otherwise retrain a whole study without a word."""
    if not results.runs() or any(results.run(job.name).exists() for job in planned):
        return
    for recipe, configs in study.under_earlier_recipes():
        if found := sum(results.run(job.name).exists() for job in plan(configs)):
            warn(
                f"{results.path} has {counted(found, 'run')} of this config under recipe {recipe}, "
                f"and none under recipe {planned[0].config.recipe}; to go on with those, pass "
                f"--set recipe={recipe}"
            )
            return


def say_what_is_left_out(configs: list[Config]) -> None:
    for note in dict.fromkeys(note for config in configs for note in config.left_out()):
        warn(note)
