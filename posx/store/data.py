"""The data that a task reads, which runs and scores know by its content."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from posx.config.identity import short_hash
from posx.config.run_config import DATA_TAG, Config
from posx.config.validation import under
from posx.errors import FileError, InputError, OptionError
from posx.tasks.base import Task
from posx.tasks.streams import SPLITS, Stream
from posx.tasks.text import Text


def with_fingerprint(config: Config) -> Config:
    """For a config that has just been read. Raises OptionError."""
    if not config.task.reads_data:
        return config
    with under("task"), _about_the_path():
        config = replace(config, data=str(config.build_task().data_fingerprint()))
        _check_usable(config, {}, config.eval.lengths[-1])
    return config


def with_other_data(config: Config, locate: Callable[[str], str]) -> Config:
    """Ends each new path in `eval.task` with the hash of what is there. Raises OptionError."""

    def tagged(options: dict[str, Any]) -> dict[str, Any]:
        path = options.get("path")
        if not config.task.takes(options) or (path and DATA_TAG.search(path)):
            return options
        if not path:
            if options.keys() & {*SPLITS, "field"}:
                _check_usable(config, options, config.eval.lengths[-1])
            return options
        options = {**options, "path": locate(path)}
        if issubclass(config.task.cls, Text) and Path(options["path"]).is_file():
            # These name files in the run's own folder.
            options |= {k: None for k, v in config.task.options if v and k in SPLITS}
        fingerprint = str(config.build_task(options).data_fingerprint())
        _check_usable(config, options, config.eval.lengths[-1])
        if fingerprint == config.data:
            return {key: value for key, value in options.items() if key != "path"}
        return {**options, "path": options["path"] + _tag(fingerprint)}

    if not config.task.reads_data:
        return config
    with under("eval.task"), _about_the_path():
        return replace(config, eval=replace(config.eval, task=[*map(tagged, config.eval.task)]))


def moved(config: Config, path: str) -> Config | None:
    """The run with its data at this path, or None if that is not its data."""
    there = replace(config, task=config.task.with_options(path=path))
    return there if _is_as_it_was(there.build_task(), config.data) else None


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
    _check_usable(config, overrides or {}, length)


def _tag(fingerprint: str) -> str:
    return f"@{short_hash(fingerprint)[:8]}"


@contextmanager
def _about_the_path() -> Iterator[None]:
    try:
        yield
    except OptionError:
        raise
    except InputError as error:
        raise OptionError("path", str(error)) from error


def _check_usable(config: Config, overrides: dict[str, Any], length: int) -> None:
    """That the held-out data is long enough, and that enough of it is new to the run."""
    task = config.build_task(overrides)
    most = task.longest_in_data()
    if length > most:
        raise InputError(
            f"{task.describe_data() or 'the data'} is too short: it has room for "
            f"{max(0, most)} tokens, not {length}; use more data, or lower eval.lengths"
        )
    if not isinstance(task, Text):
        return
    for fingerprint, text in config.texts_trained_on().items():
        if not _is_as_it_was(text, fingerprint):
            place = text.options.path or "Python's library"
            raise InputError(
                f"{place} is not the text that the run or its parent trained on, which posx needs "
                "to leave out test text that repeats it; restore it"
            )
    task.ends(Stream("test", config.eval.seed))
    if not overrides:
        task.ends(Stream("validation"))


def _is_as_it_was(task: Task, fingerprint: str | None) -> bool:
    try:
        return str(task.data_fingerprint()) == fingerprint
    except InputError:
        return False
