"""The data that a task reads, which runs and scores know by its content."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from posx.config.identity import digest
from posx.config.run_config import DATA_TAG, Config
from posx.config.validation import under
from posx.errors import FileError, InputError, OptionError
from posx.tasks.base import Task
from posx.tasks.streams import SPLITS
from posx.tasks.text import Text


def with_fingerprint(config: Config) -> Config:
    """For a config that has just been read. Raises OptionError."""
    if not config.task.reads_data:
        return config
    with under("task"):
        return replace(config, data=_inspect(config.build_task(), config.eval.lengths[-1]))


def with_other_data(config: Config, locate: Callable[[str], str]) -> Config:
    """Ends each new path in `eval.task` with the hash of what is there. Raises OptionError."""

    def tagged(options: dict[str, Any]) -> dict[str, Any]:
        path = options.get("path")
        if not config.task.takes(options) or (path and DATA_TAG.search(path)):
            return options
        if not path:
            if options.keys() & set(SPLITS):
                _inspect(config.build_task(options), config.eval.lengths[-1])
            return options
        options = {**options, "path": locate(path)}
        if issubclass(config.task.cls, Text) and Path(options["path"]).is_file():
            # These name files in the run's own folder.
            options |= {k: None for k, v in config.task.options if v and k in SPLITS}
        fingerprint = _inspect(config.build_task(options), config.eval.lengths[-1])
        if fingerprint == config.data:
            return {key: value for key, value in options.items() if key != "path"}
        return {**options, "path": options["path"] + _tag(fingerprint)}

    if not config.task.reads_data:
        return config
    with under("eval.task"):
        return replace(config, eval=replace(config.eval, task=[*map(tagged, config.eval.task)]))


def moved(config: Config, path: str) -> Config | None:
    """The run with its data at this path, or None if that is not its data."""
    there = replace(config, task=config.task.with_options(path=path))
    try:
        return there if str(there.build_task().data_fingerprint()) == config.data else None
    except InputError:
        return None


def check_unchanged(config: Config, length: int, overrides: dict[str, Any] | None = None) -> None:
    """Before a run trains or is scored, which may be long after its config was read."""
    if not config.task.reads_data:
        return
    other = (overrides or {}).get("path")
    task = config.build_task(overrides if other else None)
    try:
        now = str(task.data_fingerprint())
    except InputError as error:
        advice = "if the data has moved, pass --set task.path=NEW"
        raise FileError(f"{config.name} needs its data: {error}; {advice}") from error
    if other and not other.endswith(_tag(now)):
        raise FileError(f"{other} has changed; to score it as it is, name it without the hash")
    if not other and now != config.data:
        raise FileError(
            f"{config.name} was trained on other data than {task.describe_data() or 'its task has'}"
            "; restore the data to score it, or train a new run"
        )
    _check_room(task, length)


def _tag(fingerprint: str) -> str:
    return f"@{digest(fingerprint)[:8]}"


def _inspect(task: Task, longest: int) -> str:
    """The data's fingerprint, once it is known to be long enough."""
    try:
        fingerprint = str(task.data_fingerprint())
        _check_room(task, longest)
    except OptionError:
        raise
    except InputError as error:
        raise OptionError("path", str(error)) from error
    return fingerprint


def _check_room(task: Task, length: int) -> None:
    if length > (most := task.longest_in_data()):
        raise InputError(
            f"{task.describe_data() or 'the data'} is too short: its held-out parts have room for "
            f"{max(0, most)} tokens, not {length}; use more data, or lower eval.lengths"
        )
