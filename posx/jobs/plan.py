"""A job is one run and the scores that are wanted of it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from posx.config.plugins import Plugin
from posx.config.requests import ScoreRequest
from posx.config.resolved import Config, restore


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
