"""The sections of a config, with their types and bounds. recipes.py has the defaults."""

import math
import re
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from posx import limits
from posx.config.pretrained import ModelCard
from posx.config.recipes import RECIPES, over_recipe
from posx.config.validation import validate
from posx.errors import suggest
from posx.options import Options
from posx.tasks.metrics import METRICS

_GPUS = re.compile(r"(?:gpu:)?(?:(?P<type>[\w.+-]+):)?(?P<count>\d{1,4})", re.ASCII)
# sbatch's options that have a key of their own, which posx also reads.
_OWN_KEYS = {
    "partition": "partition",
    "account": "account",
    "time": "time",
    "mem": "memory",
    "cpus-per-task": "cpus",
    "cpus-per-gpu": "cpus",
    **dict.fromkeys(["gpus", "gpus-per-node", "gpus-per-task"], "gpus"),
}
# With any of these changed, posx would lose track of its jobs, or run each one twice.
_RESERVED = (
    "array clusters error job-name no-requeue nodes ntasks ntasks-per-gpu ntasks-per-node "
    "open-mode output parsable quiet requeue signal test-only wait wrap"
).split()


class ModelSettings(Options):
    layers: int = Field(ge=1, le=1024)
    width: int = Field(ge=1, le=65_536)
    heads: int = Field(ge=1, le=1024)
    ff_ratio: int = Field(ge=1, le=64)
    qk_norm: bool
    init_std: float | None = Field(None, gt=0)
    canon: bool = False
    gate: bool = False
    sink: bool = False
    pretrained: str | ModelCard | None = None  # as written, and then as found


class Parent(Options):
    """What a run keeps of the run that it starts from, so that it opens without that one."""

    run: str
    encoding: str  # its label
    family: str  # a hash of its settings but the seed
    seed: int
    length: int  # the longest that it or any ancestor trained on
    steps: int  # its own and its ancestors'
    same_encoding: bool  # as its child, which then takes over the encoding's parameters too
    sized_for: int  # the training length that its encoding was built for
    label: str | None = None  # its own, or "" if it has none
    inherited: list[str] | None = None  # otherwise, the encoding's parameters that the child takes
    # Where the text that it and its ancestors trained on is, by each corpus's fingerprint.
    corpora: dict[str, dict[str, str]] = Field(default_factory=dict)


class TrainSettings(Options):
    length: int = Field(ge=2, le=limits.LENGTH)
    min_length: int | None = Field(None, ge=1, le=limits.LENGTH)
    steps: int = Field(ge=1, le=10**9)
    batch_size: int = Field(ge=1, le=limits.EXAMPLES)
    optimizer: Literal["muon", "adamw"]
    lr: float = Field(gt=0)
    muon_ratio: float = Field(gt=0)
    weight_decay: float = Field(ge=0)
    clip: float = Field(ge=0)
    warmup_steps: int = Field(ge=0)
    decay_share: float = Field(ge=0, le=1)
    growth_share: float = Field(ge=0, le=1)
    length_skew: float = Field(ge=0.1, le=10)
    start_length: int | None = Field(None, ge=1, le=limits.LENGTH)
    growth_power: float | None = Field(None, ge=0.1, le=10)
    shared_lengths: bool = False
    curriculum: bool = False
    average: float | None = Field(None, gt=0, lt=1)
    stop_at: float | None = Field(None, gt=0, le=1)
    init_from: str | Parent | None = None  # as written, and then as found
    extend: str | None = None
    precision: Literal["auto", "float32", "bf16"]
    checkpoint_every: int = Field(ge=1)
    log_every: int = Field(ge=1)


def split_methods(text: str) -> list[str]:
    """At commas and spaces outside brackets. A path may hold spaces."""
    separators = "," if ".py" in text.lower() else r",\s"
    return re.findall(rf"(?:\s*\([^)]*\)?|[^{separators}])+", text)


class EvalSettings(Options):
    lengths: list[str] | None = None  # as written: 512, 2k or 4x
    examples: Annotated[int, Field(ge=1, le=limits.EXAMPLES)] | Literal["auto"]
    every: int | None = Field(None, ge=1)
    seed: int = Field(ge=0, lt=2**63)
    extend: list[Any] = Field(default_factory=list)  # names, or mappings of `name` and options
    task: list[dict[str, Any]] = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _take_one_for_many(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = dict(data)
        for key in ("lengths", "extend", "task"):
            if isinstance(value := data.get(key), str):
                words = value.replace(",", " ").split()
                data[key] = split_methods(value) if key == "extend" else words
            elif value is not None and not isinstance(value, list | tuple):
                data[key] = [value]
        if isinstance(lengths := data.get("lengths"), list | tuple):
            data["lengths"] = [str(length) for length in lengths]
        return data


SECTIONS: dict[str, Any] = {"model": ModelSettings, "train": TrainSettings, "eval": EvalSettings}
SECTION_KEYS = [f"{name}.{key}" for name, kind in SECTIONS.items() for key in kind.model_fields]


def read_section(name: str, data: Any, recipe: int) -> Any:
    return validate(SECTIONS[name], name, over_recipe(recipe, name, data), SECTION_KEYS)


class TopLevel(Options):
    """The keys of a config that are not sections."""

    label: str | None = Field(None, max_length=200, coerce_numbers_to_str=True)
    seed: int = Field(0, ge=0, lt=2**63)
    recipe: int | None = None

    @field_validator("recipe")
    @classmethod
    def _check_recipe(cls, number: int | None) -> int | None:
        if number is not None and number not in RECIPES:
            known = ", ".join(map(str, RECIPES))
            raise ValueError(f"this posx has no recipe {number}; choose from {known}, or upgrade")
        return number


class ReportSettings(Options):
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


class SlurmSettings(Options):
    partition: str | None = None
    account: str | None = None
    time: str = "60"
    gpus: int | str = 0  # a count, or a type and a count
    cpus: int | None = Field(None, ge=1, le=1024)
    memory: str | None = None
    array_limit: int = Field(64, ge=1)
    runs_per_job: int | None = Field(None, ge=1)
    sbatch: dict[str, str | bool] = Field(default_factory=dict)  # any other option, by long name

    @property
    def gpu_count(self) -> int:
        return int(str(self.gpus).rpartition(":")[2])

    @field_validator("gpus", mode="plain")
    @classmethod
    def _read_gpus(cls, gpus: Any) -> int | str:
        match = _GPUS.fullmatch(str(gpus).strip())
        if not match or int(match["count"]) > 64:
            raise ValueError("write a count up to 64, or a type and a count such as a100:2")
        return f"{match['type']}:{match['count']}" if match["type"] else int(match["count"])

    @field_validator("sbatch", mode="plain")
    @classmethod
    def _read_sbatch(cls, options: Any) -> dict[str, str | bool]:
        if not isinstance(options, dict | None):
            raise ValueError("expected sbatch's options and their values, such as {qos: high}")
        return dict(_read_option(*option) for option in (options or {}).items())

    @field_validator("time")
    @classmethod
    def _check_time(cls, time: str) -> str:
        minutes_in(time)
        return time

    @field_validator("partition", "account", "memory")
    @classmethod
    def _check_word(cls, word: str | None) -> str | None:
        if word is not None and not re.fullmatch(r"[\w.,@+-]+", word):
            raise ValueError("use only letters, digits and . , @ + - _")
        return word


def _read_option(key: str, value: Any) -> tuple[str, str | bool]:
    """True stands for an option that takes no value, and false for one that is left out."""
    name = key.removeprefix("--").replace("_", "-")
    if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
        raise ValueError(f"{key!r} is not the long name of an option, such as qos or mail-user")
    if name in _OWN_KEYS:
        raise ValueError(f"in place of {name}, set slurm.{_OWN_KEYS[name]}")
    if name in _RESERVED:
        raise ValueError(f"{name} can't be set, because posx relies on it to run and find its jobs")
    text = "false" if value is None else str(value)
    if isinstance(value, list | dict) or not text or not text.isprintable():
        raise ValueError(f"{name} needs one line of text, or true if it takes no value")
    if name == "gres" and re.search(r"(^|,)gpu\b", text):
        raise ValueError("ask for GPUs with slurm.gpus, such as a100:2")
    return name, {"true": True, "false": False}.get(text.lower(), text)


def minutes_in(time: str) -> int:
    """Reads `90`, `90m`, `4h`, `2d`, and Slurm's `H:MM:SS` and `D-HH:MM:SS`."""
    minutes = 0.0
    if match := re.fullmatch(r"(\d{1,6}(?:\.\d+)?) *([mhd]?)", time.strip().lower()):
        minutes = float(match[1]) * {"": 1, "m": 1, "h": 60, "d": 1440}[match[2]]
    elif match := re.fullmatch(r"(?:(\d{1,3})-)?(\d{1,4}):(\d\d):(\d\d)", time.strip()):
        days, hours, whole_minutes, seconds = (int(part or 0) for part in match.groups())
        minutes = days * 1440 + hours * 60 + whole_minutes + seconds / 60
    if not minutes:
        # 1:30 is 90 seconds to Slurm and 90 minutes to most people.
        raise ValueError(f"can't tell how long '{time}' is; write 90m, 4h or 1:30:00")
    return math.ceil(minutes)
