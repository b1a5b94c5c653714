"""What a run's JSON files hold. Every reader checks a file against these before trusting it."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from posx.identity import describe_options, digest

FORMAT_VERSION = 1
SOLVED_AT = 0.9


@dataclass(frozen=True)
class ScoreRequest:
    """Everything that a score depends on, apart from the run."""

    length: int
    examples: int
    seed: int
    extend: str | None = None
    task: dict[str, Any] | None = field(default=None, hash=False)

    @property
    def key(self) -> str:
        # As a list, since an option that is switched off would drop out of a mapping's digest.
        task = self.task and sorted(self.task.items())
        return f"{self.length}-{digest({**vars(self), 'task': task})}"

    @property
    def variant(self) -> str:
        changes = [self.extend, describe_options(self.task or {})]
        if self.seed:
            changes.append(f"eval.seed={self.seed}")
        return ", ".join(filter(None, changes)) or "plain"


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Score(_Record):
    run: str
    request: ScoreRequest
    status: Literal["ok", "nonfinite"]
    reason: str | None = None
    token_accuracy: float | None = Field(None, ge=0, le=1)
    exact_match: float | None = Field(None, ge=0, le=1)
    loss: float | None = None
    chance: float
    exact_chance: float
    device: str


class Provenance(_Record):
    posx: str
    torch: str
    python: str
    device: str
    hardware: str
    threads: int
    precision: Literal["float32", "bf16"]
    started: str


class Trained(_Record):
    steps: int
    seconds: float
    validation_loss: float


class Failure(_Record):
    status: Literal["failed", "diverged"]
    reason: str


class CurvePoint(_Record):
    step: int
    loss: float
    lr: float


def check_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The keys that a report needs. The full check needs torch."""
    needed = [
        ("encoding", "name", str),
        ("task", "name", str),
        ("train", "length", int),
        ("eval", "lengths", list),
        ("eval", "examples", int),
        ("eval", "seed", int),
    ]
    for section, key, kind in needed:
        part = settings.get(section)
        if not isinstance(part, dict) or not isinstance(part.get(key), kind):
            raise ValueError(f"{section}.{key} is missing")
    if not isinstance(settings.get("seed"), int):
        raise ValueError("seed is missing")
    return settings


class RunRecord(_Record):
    format_version: int
    name: str
    settings: Annotated[dict[str, Any], AfterValidator(check_settings)]
    code: dict[str, int | str]
    encoding_label: str
    task_label: str
    note: str = ""
    provenance: Provenance | None = None  # null until training starts
    trained: Trained | None = None
    failure: Failure | None = None


def training_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The part of a resolved config that decides the weights."""
    kept = {key: value for key, value in settings.items() if key not in ("label", "eval")}
    unhashed = ("checkpoint_every", "log_every")
    kept["train"] = {key: value for key, value in settings["train"].items() if key not in unhashed}
    for kind in ("encoding", "task"):
        if kept[kind]["name"].endswith(".py"):
            # A plug-in is known by its source, not its path. To its own options, false and null
            # may mean different things.
            own = {
                key: "false" for key, v in kept[kind].items() if v is False and key != "log_scale"
            }
            kept[kind] = {**kept[kind], **own, "name": "plug-in"}
    return kept
