"""The `eval:` section: which scores are wanted of a run."""

import re
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

from posx import limits
from posx.config.components import PluginFinder, is_plugin
from posx.config.identity import Examples, ScoreRequest, describe_options
from posx.config.plugins import Plugin
from posx.config.sections import EvalSettings
from posx.config.validation import under
from posx.encodings import ENCODINGS
from posx.encodings.base import Encoding
from posx.encodings.methods import WINDOW, target_of
from posx.errors import InputError, OptionError, suggest
from posx.options import parse_number
from posx.tasks import TASKS
from posx.tasks.base import Task

if TYPE_CHECKING:
    from posx.config.resolve import Config

_DEFAULT_MULTIPLES = (1, 2, 4, 8, 16, 32)


@dataclass(frozen=True)
class Evaluation:
    lengths: list[int]
    examples: Examples
    seed: int
    extend: list[str]
    task: list[dict[str, Any]]
    every: int | None = None
    # Users' test-time methods, by their names in `extend`: the file's stem, @, and its digest.
    methods: dict[str, Plugin] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """Without users' methods, so that nothing runs their code again unasked."""
        kept = {key: value for key, value in vars(self).items() if key != "methods"}
        return {**kept, "extend": [name for name in self.extend if name not in self.methods]}


def resolve_eval(config: "Config", settings: EvalSettings, find_plugin: PluginFinder) -> Evaluation:
    task, trained = config.build_task(), config.longest_trained
    positions = config.encoding.options.randomized or limits.LENGTH
    if settings.lengths is None:
        lengths = [trained * multiple for multiple in _DEFAULT_MULTIPLES]
        lengths = [length for length in lengths if length <= min(task.max_length, positions)]
    else:
        with under("eval.lengths"):
            lengths = sorted({trained, *parse_lengths(settings.lengths, trained)})
    for length in lengths or [trained]:
        check_length("eval.lengths", length, task, config.task.name)
    if lengths[-1] > positions:
        raise OptionError(
            "eval.lengths",
            f"{lengths[-1]} tokens can't get distinct positions out of encoding.randomized, "
            f"{positions}; raise that, or score shorter lengths",
        )
    found = dict(_read_method(config, word.strip(), find_plugin) for word in settings.extend)
    methods = {name: plugin for name, plugin in found.items() if plugin}
    with under("eval.task"):
        overrides = [_resolve_override(config, options, lengths) for options in settings.task]
    return Evaluation(
        lengths, settings.examples, settings.seed, list(found), overrides, settings.every, methods
    )


def score_requests(config: "Config") -> list[ScoreRequest]:
    """Every score that `eval` asks of this run, the training length first."""
    lengths = dict.fromkeys([config.longest_trained, *config.eval.lengths])
    plain = [config.plain_request(length) for length in lengths]
    extensions = [name for name in config.eval.extend if _applies(name, config)]
    trained = config.task.options.model_dump(mode="json")
    overrides = [
        {key: value for key, value in options.items() if value != trained[key]}
        for options in config.eval.task
        if options.keys() <= trained.keys()
    ]
    return [
        *plain,
        *(replace(request, extend=method) for method in extensions for request in plain),
        *(
            replace(request, task=options)
            for options in filter(None, overrides)
            for request in plain
            if config.build_task(options).min_length <= request.length
        ),
    ]


def left_out(config: "Config") -> list[str]:
    """Says which of the variants that `eval` asks for don't apply to this run."""
    notes, task = [], config.task.name
    if methods := [name for name in config.eval.extend if not _applies(name, config)]:
        tuned = f" as trained under {config.train.extend}" if config.train.extend else ""
        notes.append(
            f"extend {', '.join(methods)} does not apply to {config.encoding.label}{tuned}"
        )
    for options in config.eval.task:
        spelled = f"eval.task {describe_options(options)}"
        if not options.keys() <= config.task.cls.Options.model_fields.keys():
            notes.append(f"{spelled} does not apply to {task}")
        elif (least := config.build_task(options).min_length) > min(config.eval.lengths):
            notes.append(f"{spelled} does not apply to {task} below length {least}")
    return notes


def check_length(key: str, length: int, task: Task, name: str) -> None:
    if length < task.min_length:
        raise OptionError(key, f"{length} is too short for {name}; use {task.min_length} or more")
    if length > task.max_length:
        raise OptionError(
            key,
            f"{length} is too long for {name} with these options; "
            f"use {task.max_length} or less, or give the task more symbols",
        )


def _applies(method: str, config: "Config") -> bool:
    encoding = config.encoding
    if plugin := config.eval.methods.get(method):
        target = target_of(plugin.load(Encoding))
        return any(issubclass(part.cls, target) for part in (encoding, *encoding.parts))
    if method == WINDOW and WINDOW not in encoding.cls.extensions:
        return True
    return not config.train.extend and method in encoding.cls.applicable_extensions(
        encoding.options
    )


def _read_method(config: "Config", word: str, find: PluginFinder) -> tuple[str, Plugin | None]:
    if word in config.eval.methods:
        return word, config.eval.methods[word]
    if is_plugin(word):
        try:
            plugin = find("eval.extend", word)
            _check_method(plugin.load(Encoding), plugin.path)
        except InputError as error:
            raise OptionError("eval.extend", str(error)) from error
        return f"{Path(plugin.path).stem}@{plugin.sha256[:6]}", plugin
    classes = [*ENCODINGS.values(), *(m.cls for m in (config.encoding, *config.encoding.parts))]
    known = [*dict.fromkeys(method for cls in classes for method in cls.extensions), WINDOW]
    if word.lower() not in known:
        raise OptionError("eval.extend", f"unknown '{word.lower()}'; {suggest(word, known)}")
    return word.lower(), None


def _check_method(cls: Any, path: str) -> None:
    target: Any = target_of(cls)
    if cls.__init__ is not target.__init__ or cls.Options is not target.Options:
        raise InputError(
            f"{path}: a test-time method takes over a trained encoding, so it can't have "
            "`__init__` or `Options`; keep its constants in the class"
        )


def _resolve_override(
    config: "Config", options: dict[str, Any], lengths: list[int]
) -> dict[str, Any]:
    own = config.task.cls.Options.model_fields
    known = {key for cls in TASKS.values() for key in cls.Options.model_fields} | set(own)
    for key in options:
        if key not in known:
            raise OptionError(key, f"unknown key; {suggest(key, own)}")
    if not options.keys() <= own.keys():
        return options  # for another task of the same sweep
    if "path" in options and config.task.reads_data:
        raise OptionError("path", "a run is scored on the held-out part of its own data only")
    task = config.build_task(options)
    if task.vocabulary() != config.build_task().vocabulary():
        raise OptionError("", "this changes the vocabulary, so set it under `task:` and train")
    check_length("", lengths[-1], task, config.task.name)
    return {key: task.options.model_dump(mode="json")[key] for key in sorted(options)}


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
