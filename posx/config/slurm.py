"""The `slurm:` section of a config."""

import math
import re
from typing import Any

from pydantic import Field, field_validator

from posx.options import Options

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
