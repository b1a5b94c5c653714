"""What a run's JSON files hold. Every reader checks a file against these before trusting it."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from posx.config.identity import ScoreRequest
from posx.tasks.metrics import METRICS, NATS_PER_BIT, USUAL_METRICS

FORMAT_VERSION = 4  # migrate.py reads the earlier ones


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Score(_Record):
    run: str
    request: ScoreRequest
    examples: int = Field(ge=1)  # the number that were really used
    status: Literal["ok", "nonfinite"]
    reason: str | None = None
    token_accuracy: float | None = Field(None, ge=0, le=1)
    exact_match: float | None = Field(None, ge=0, le=1)
    loss: float | None = None
    chance: float
    exact_chance: float
    device: str
    revision: int  # the score revision that computed it
    baseline: str | None = None  # the name of a simple model
    baseline_loss: float | None = None  # its loss on the same targets
    # With fixed targets: the loss that the context saves, beside one cut to the training length.
    context_gain: float | None = None
    context_gain_error: float | None = None  # its standard error over examples
    loss_by_position: list[tuple[float, float]] | None = None
    # The versions of those that its plug-ins import. None if it came from untested plug-ins.
    packages: dict[str, str | None] | None = None
    outdated: str | None = None  # what has since been found wrong with those plug-ins
    by_depth: list[tuple[float, int, int]] | None = None  # a depth, needles found, and hidden
    data: str | None = None  # what the task read, if that is not the run's own


class Provenance(_Record):
    posx: str
    torch: str
    python: str
    device: str
    hardware: str
    threads: int
    precision: Literal["float32", "bf16"]
    tf32: bool | None = None
    stack: int | None = None  # how many runs began as one model, which changes the rounding
    started: str


class Trained(_Record):
    steps: int
    seconds: float
    validation_loss: float | None  # None for a pretrained model
    weights: str | None = None  # their checksum
    parameters: int | None = None
    cpu_seconds: float | None = None  # the steps' processor time, summed over threads
    operations: float | None = None  # the steps' arithmetic, estimated from the model's sizes
    parent_weights: str | None = None  # the checksum of those that it started from


class Failure(_Record):
    status: Literal["failed", "diverged"]
    reason: str


class CurvePoint(_Record):
    step: int
    loss: float
    lr: float


class ValidationPoint(_Record):
    """A score during training, on the validation stream."""

    step: int
    length: int
    examples: int
    token_accuracy: float
    exact_match: float
    loss: float

    @property
    def bits_per_byte(self) -> float:
        return self.loss / NATS_PER_BIT


def check_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The keys that a report needs. The full check needs torch."""
    needed: list[tuple[str, str, Any]] = [
        ("encoding", "name", str),
        ("task", "name", str),
        ("train", "length", int),
        ("eval", "lengths", list),
        ("eval", "examples", int | str),
        ("eval", "seed", int),
    ]
    for section, key, kind in needed:
        part = settings.get(section)
        if not isinstance(part, dict) or not isinstance(part.get(key), kind):
            raise ValueError(f"{section}.{key} is missing")
    if not isinstance(settings.get("seed"), int):
        raise ValueError("seed is missing")
    if not isinstance(settings.get("label"), str | None):
        raise ValueError("label is not text")
    if not isinstance(settings.get("recipe"), int):
        raise ValueError("recipe is not a number")
    return settings


def check_metrics(keys: list[str]) -> list[str]:
    if not keys or not set(keys) <= METRICS.keys():
        raise ValueError(f"the metrics are not among {', '.join(METRICS)}")
    return keys


class RunRecord(_Record):
    format_version: int
    name: str
    settings: Annotated[dict[str, Any], AfterValidator(check_settings)]
    code: dict[str, int | str]
    encoding_label: str
    task_label: str
    note: str = ""
    metrics: Annotated[list[str], AfterValidator(check_metrics)] = USUAL_METRICS
    data: str | None = None  # what the task read
    packages: dict[str, str | None] = {}  # that its plug-ins import, and their versions
    provenance: Provenance | None = None  # null until training starts
    trained: Trained | None = None
    failure: Failure | None = None
