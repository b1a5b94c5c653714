"""The `eval:` section: reading its lengths, methods and task options."""

import re
from dataclasses import replace
from itertools import pairwise
from typing import Any

from posx import limits
from posx.config.methods import KEY as EXTEND
from posx.config.methods import Methods, method_named
from posx.config.parse import Node
from posx.config.run_config import Config, Evaluation
from posx.config.sections import EvalSettings
from posx.config.validation import located_in, under
from posx.encodings.methods import check_fit
from posx.errors import OptionError, suggest
from posx.options import parse_number
from posx.tasks import TASKS
from posx.tasks.base import Task
from posx.tasks.needle import Needle

_DEFAULT_MULTIPLES = (1, 2, 4, 8, 16, 32)


def with_eval(config: Config, settings: EvalSettings, methods: Methods) -> Config:
    """The same run, with this as its `eval:` section."""
    task = config.build_task()
    trained = config.longest_trained
    positions = config.longest_input
    if settings.lengths is None:
        multiples = _DEFAULT_MULTIPLES[: 3 if config.pretrained else None]
        lengths = [trained * multiple for multiple in multiples]
        lengths = [length for length in lengths if length <= min(task.max_length, positions)]
    else:
        with under("eval.lengths"):
            lengths = sorted({trained, *parse_lengths(settings.lengths, trained)})
    for length in lengths or [trained]:
        check_length("eval.lengths", length, task, config.task.name)
    if isinstance(task, Needle) and settings.examples in range(len(task.options.depths)):
        raise OptionError("eval.examples", "give at least one needle for each of task.depths")
    if config.pretrained:
        config.pretrained.check_length(lengths[-1], "eval.lengths")
    if lengths[-1] > positions:
        raise OptionError(
            "eval.lengths",
            f"{lengths[-1]} tokens can't get distinct positions out of encoding.randomized, "
            f"{positions}; raise that, or score shorter lengths",
        )
    plugins = {name: plugin for name, plugin in methods.items() if plugin}
    with under(EXTEND):
        for name, plugin in methods.items():
            check_fit(method_named(name, plugin), config.sizes)
    with under("eval.task"):
        overrides = [_resolve_override(config, options, lengths) for options in settings.task]
    evaluation = Evaluation(
        lengths, settings.examples, settings.seed, list(methods), overrides, settings.every, plugins
    )
    return replace(config, eval=evaluation)


def check_length(key: str, length: int, task: Task, name: str) -> None:
    if length < task.min_length:
        raise OptionError(key, f"{length} is too short for {name}; use {task.min_length} or more")
    if length > task.max_length:
        raise OptionError(
            key,
            f"{length} is too long for {name} with these options; "
            f"use {task.max_length} or less, or give the task more symbols",
        )


def _resolve_override(
    config: Config, options: dict[str, Any], lengths: list[int]
) -> dict[str, Any]:
    own = config.task.cls.Options.model_fields
    known = {key for cls in TASKS.values() for key in cls.Options.model_fields} | set(own)
    for key in options:
        if key not in known:
            raise OptionError(key, f"unknown key; {suggest(key, own)}")
    if not config.task.takes(options):
        return options  # for another task of the same sweep
    if "path" in options and config.task.reads_data and not options["path"]:
        raise OptionError("path", "name the data to score on")
    task = config.build_task(options)
    if task.vocabulary() != config.build_task().vocabulary():
        raise OptionError("", "this changes the vocabulary, so set it under `task:` and train")
    check_length("", lengths[-1], task, config.task.name)
    checked = {key: task.options.model_dump(mode="json")[key] for key in sorted(options)}
    if "path" in options and config.task.reads_data:
        checked["path"] = options["path"]  # with its hash, if it has one
    return checked


def read_length(length: int | str, train_length: int) -> int:
    """The value of a command's --length."""
    with located_in(Node(length, f"--length {length}")):
        return parse_length(str(length), train_length)


def parse_length(text: str, train_length: int) -> int:
    word = text.strip().lower()
    unit = {"k": 1024, "x": train_length}.get(word[-1:])
    number = parse_number(word[:-1] if unit else word)
    if number is None or number <= 0:
        raise OptionError("", f"'{text}' is no length; write 512, 2k or 4x")
    length = number * (unit or 1)
    if length > limits.LENGTH:
        raise OptionError("", f"{text} is past the limit of {limits.LENGTH:,} tokens")
    if length != int(length):
        raise OptionError("", f"{text} is not a whole number of tokens")
    return int(length)


def parse_lengths(texts: list[str], train_length: int) -> list[int]:
    if not 0 < len(texts) <= limits.LENGTHS:
        raise OptionError("", f"give from 1 to {limits.LENGTHS:,} lengths, such as 512,2048")
    for before, after in pairwise(texts):
        if re.fullmatch(r"\d{1,3},0\d\d", f"{before},{after}"):
            raise OptionError("", f"commas separate lengths; did you mean {before}{after}?")
    return sorted({parse_length(text, train_length) for text in texts})
