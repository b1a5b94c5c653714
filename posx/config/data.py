"""Tying a run to the data that its task reads."""

from dataclasses import replace

from posx.config.resolved import Config
from posx.errors import FileError, InputError, OptionError


def with_fingerprint(config: Config) -> Config:
    """For a config that has just been read. Raises OptionError."""
    if not config.task.reads_data:
        return config
    try:
        config = replace(config, data=str(config.build_task().data_fingerprint()))
    except InputError as error:
        raise OptionError("task.path", str(error)) from error
    if problem := _too_short(config, config.eval.lengths[-1]):
        raise OptionError("task.path", problem)
    return config


def check_unchanged(config: Config, longest: int) -> None:
    """Before a run trains or is scored, which may be long after its config was read."""
    if not config.task.reads_data:
        return
    task = config.build_task()
    try:
        now = str(task.data_fingerprint())
    except InputError as error:
        advice = "if the data has moved, pass --set task.path=NEW"
        raise FileError(f"{config.name} needs its data: {error}; {advice}") from error
    if now != config.data:
        raise FileError(
            f"{config.name} was trained on other data than {task.describe_data() or 'its task has'}"
            "; restore the data to score it, or train a new run"
        )
    if problem := _too_short(config, longest):
        raise InputError(problem)


def _too_short(config: Config, length: int) -> str | None:
    task = config.build_task()
    if length <= (most := task.longest_in_data()):
        return None
    return (
        f"{task.describe_data() or 'the data'} is too short: its held-out parts have room for "
        f"{max(0, most)} tokens, not {length}; use more data, or lower eval.lengths"
    )
