"""The `slurm:` section of a config."""

import math
import re

from pydantic import Field, field_validator

from posx.options import Options


class SlurmSettings(Options):
    partition: str | None = None
    account: str | None = None
    time: str = "60"
    gpus: int = Field(0, ge=0, le=64)
    cpus: int | None = Field(None, ge=1, le=1024)
    memory: str | None = None
    array_limit: int = Field(64, ge=1)
    runs_per_job: int | None = Field(None, ge=1)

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
