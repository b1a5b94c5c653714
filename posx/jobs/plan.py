"""A job is one run and the scores that are wanted of it. Some jobs can train as one stack."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from posx.config.identity import ScoreRequest, across_seeds, short_hash
from posx.config.plugins import Plugin
from posx.config.resolve import restore
from posx.config.run_config import Config
from posx.store.folders import Results, RunFolder, Status
from posx.training import cost

_LARGEST_STACK = 64
_MEMORY_SHARE = 0.5  # the estimate is rough, and the allocator keeps blocks of every shape


@dataclass(frozen=True)
class Job:
    config: Config
    requests: list[ScoreRequest]
    folder: RunFolder
    score_only: bool = False  # it trains nothing, and leaves the run's record as it is

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def parent_folder(self) -> RunFolder | None:
        if not self.config.parent:
            return None
        beside = self.folder.path.parent / self.config.parent.run
        return RunFolder(Path(self.config.parent_folder or beside))

    def status(self) -> Status:
        return self.folder.status(self.requests, self.parent_folder)

    def to_message(self) -> dict[str, Any]:
        """Plain values for another process. They carry each plug-in's source, not just its path."""
        config = self.config
        return {
            "settings": config.to_dict(),
            "plugins": {key: vars(plugin) for key, plugin in config.plugins.items()},
            "methods": {name: vars(plugin) for name, plugin in config.eval.methods.items()},
            "code": config.code,
            "parent_folder": config.parent_folder,
            "requests": [vars(request) for request in self.requests],
            "folder": str(self.folder.path.absolute()),
            "score_only": self.score_only,
        }

    @classmethod
    def from_message(cls, message: dict[str, Any]) -> "Job":
        plugins = {key: Plugin(**fields) for key, fields in message["plugins"].items()}
        methods = {name: Plugin(**fields) for name, fields in message["methods"].items()}
        config = restore(message["settings"], plugins, message["code"])
        config = replace(_with_methods(config, methods), parent_folder=message["parent_folder"])
        requests = [ScoreRequest(**fields) for fields in message["requests"]]
        return cls(config, requests, RunFolder(Path(message["folder"])), message["score_only"])


def plan(configs: Iterable[Config], results: Results) -> list[Job]:
    """One job for each distinct run, with every score that any of its cells asks for."""
    jobs: dict[str, Job] = {}
    for config in configs:
        job = jobs.get(config.name, Job(config, [], results.run(config.name)))
        requests = list(dict.fromkeys([*job.requests, *config.score_requests()]))
        merged = _with_methods(job.config, config.eval.methods)
        jobs[config.name] = replace(job, config=merged, requests=requests)
    return list(jobs.values())


def generations(jobs: list[Job]) -> list[list[Job]]:
    """Each job comes in a later list than its parent, if that is among them."""
    found = []
    while jobs:
        names = {job.name for job in jobs}
        waiting = {job.name for job in jobs if job.config.parent and job.config.parent.run in names}
        found.append([job for job in jobs if job.name not in waiting])
        jobs = [job for job in jobs if job.name in waiting]
    return found


def _with_methods(config: Config, methods: dict[str, Plugin]) -> Config:
    if methods.keys() <= config.eval.methods.keys():
        return config
    return replace(config, eval=replace(config.eval, methods={**config.eval.methods, **methods}))


def group_stacks(jobs: list[Job], size: int) -> list[list[Job]]:
    """Stacks of at most `size`, as even as can be, in the order of their first jobs."""
    alike: dict[str, list[Job]] = defaultdict(list)
    for job in jobs:
        alike[_shared_settings(job) if size > 1 and not _is_noisy(job) else job.name].append(job)
    return [part for stack in alike.values() for part in cut(stack, math.ceil(len(stack) / size))]


def cut_to_fit(stack: list[Job], memory_bytes: int) -> list[list[Job]]:
    return cut(stack, math.ceil(len(stack) / default_stack_size(stack[0], memory_bytes)))


def cut(stack: list[Job], parts: int) -> list[list[Job]]:
    """Evenly, and in order."""
    return [stack[len(stack) * n // parts : len(stack) * (n + 1) // parts] for n in range(parts)]


def default_stack_size(job: Job, memory_bytes: int) -> int:
    each = sum(cost.training_bytes(job.config, stacked=True).values())
    return max(1, min(_LARGEST_STACK, int(_MEMORY_SHARE * memory_bytes / max(1, each))))


def _is_noisy(job: Job) -> bool:
    """A stack could not give each run the random numbers that it draws alone."""
    members = job.config.encoding.members("encoding").values()
    return any(member.options.logit_noise for member in members)


def _shared_settings(job: Job) -> str:
    settings = across_seeds(job.config.to_dict(), job.config.code)
    train = {**settings["train"], "lr": None, "weight_decay": None}
    # Runs of a stack need the same length at each step.
    seed = None if job.config.train.shared_lengths else job.config.seed
    return short_hash({**settings, "train": train, "seed": seed})
