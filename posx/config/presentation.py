"""The `report:` section of a config: how a results folder's tables are shown."""

from typing import Any

from pydantic import Field, field_validator

from posx.errors import suggest
from posx.options import Options
from posx.tasks.metrics import METRICS


class Presentation(Options):
    baseline: str | None = None
    best: str | None = None
    where: list[str] = Field(default_factory=list)
    order: list[str] = Field(default_factory=list)  # labels or encodings, which come first
    names: dict[str, str] = Field(default_factory=dict)  # what to call a label, encoding or task
    highlight: list[str] = Field(default_factory=list)  # by default, plug-ins
    metrics: list[str] = Field(default_factory=list)  # by default, each task's own
    x: str | None = None
    intervals: bool = False
    tensorboard: bool = False

    @field_validator("where", "order", "highlight", "metrics", mode="before")
    @classmethod
    def _take_one_for_many(cls, given: Any) -> Any:
        if isinstance(given, dict):  # `where: {task: copy, seed: [0, 1]}`
            listed = {k: v if isinstance(v, list) else [v] for k, v in given.items()}
            return [f"{key}={','.join(map(str, values))}" for key, values in listed.items()]
        return [given] if isinstance(given, str) else given

    @field_validator("metrics")
    @classmethod
    def _check_metrics(cls, keys: list[str]) -> list[str]:
        keys = [key.strip().lower() for listed in keys for key in listed.split(",")]
        for key in keys:
            if key not in METRICS:
                raise ValueError(f"unknown metric '{key}'; {suggest(key, METRICS)}")
        return keys
