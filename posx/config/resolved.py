"""One run's config, with every default filled in and every value checked."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from posx import limits
from posx.config.components import Component, PluginFinder, fit_encoding, read_component
from posx.config.identity import describe_options, digest, training_settings
from posx.config.lengths import parse_lengths
from posx.config.plugins import Plugin
from posx.config.recipes import over_recipe
from posx.config.requests import Examples, ScoreRequest
from posx.config.revisions import TRAINING_REVISION
from posx.config.schema import EvalSettings, ModelSettings, TopLevel, TrainSettings
from posx.config.validation import under, validate
from posx.encodings import ENCODINGS
from posx.encodings.base import Sizes
from posx.errors import OptionError, printable, suggest, unwarned
from posx.tasks import TASKS
from posx.tasks.base import Task

_SECTIONS: dict[str, Any] = {"model": ModelSettings, "train": TrainSettings, "eval": EvalSettings}
_SECTION_KEYS = [f"{name}.{key}" for name, kind in _SECTIONS.items() for key in kind.model_fields]
_DEFAULT_MULTIPLES = (1, 2, 4, 8, 16, 32)


@dataclass(frozen=True)
class Evaluation:
    lengths: list[int]
    examples: Examples
    seed: int
    extend: list[str]
    task: list[dict[str, Any]]
    every: int | None = None


@dataclass(frozen=True)
class Config:
    encoding: Component
    task: Component
    label: str | None
    seed: int
    model: ModelSettings
    train: TrainSettings
    eval: Evaluation
    sizes: Sizes
    recipe: int  # where the defaults came from; the values are in the name, and this is not

    def to_dict(self) -> dict[str, Any]:
        """Plain values, which are valid as a config."""
        return {
            "recipe": self.recipe,
            "encoding": self.encoding.to_dict("encoding"),
            "task": self.task.to_dict("task"),
            "label": self.label,
            "seed": self.seed,
            "model": self.model.model_dump(),
            "train": self.train.model_dump(),
            "eval": dict(vars(self.eval)),
        }

    @property
    def plugins(self) -> dict[str, Plugin]:
        components = {"encoding": self.encoding, "task": self.task}
        return {kind: part.plugin for kind, part in components.items() if part.plugin}

    @property
    def code(self) -> dict[str, int | str]:
        """Which code trains the run: revision numbers, and a digest of each plug-in's source."""
        return {
            "training": TRAINING_REVISION,
            "encoding": self.encoding.cls.revision,
            "task": self.task.cls.revision,
            **{kind: plugin.sha256 for kind, plugin in self.plugins.items()},
        }

    @cached_property
    def name(self) -> str:
        readable = f"{self.encoding.name[:32]}-{self.task.name[:32]}-s{self.seed}"
        fingerprint = digest({**training_settings(self.to_dict()), "code": self.code})
        return f"{re.sub(r'[^A-Za-z0-9_-]', '_', readable).lstrip('-')}-{fingerprint}"

    @property
    def parameter_count(self) -> int:
        own = self.encoding.cls.parameter_count(self.encoding.options, self.sizes)
        return _parameter_count(self.model, self.build_task()) + own

    def build_task(self, overrides: dict[str, Any] | None = None) -> Task:
        return _build_task(self.task, overrides or {})

    def with_eval(self, data: dict[str, Any]) -> "Config":
        """The same run, with these scoring keys changed."""
        return replace(self, eval=_resolve_eval(self, {**vars(self.eval), **data}))

    def plain_request(self, length: int) -> ScoreRequest:
        return ScoreRequest(length, self.eval.examples, self.eval.seed)

    def score_requests(self) -> list[ScoreRequest]:
        """Every score that `eval` asks of this run, the training length first."""
        lengths = dict.fromkeys([self.train.length, *self.eval.lengths])
        plain = [self.plain_request(length) for length in lengths]
        extensions, overrides = self._variants_that_apply()
        return [
            *plain,
            *(replace(request, extend=method) for method in extensions for request in plain),
            *(
                replace(request, task=options)
                for options in overrides
                for request in plain
                if self.build_task(options).min_length <= request.length
            ),
        ]

    def left_out(self) -> list[str]:
        """Says which of the variants that `eval` asks for don't apply to this run."""
        extensions, _ = self._variants_that_apply()
        notes = []
        if methods := [method for method in self.eval.extend if method not in extensions]:
            notes.append(f"extend {', '.join(methods)} does not apply to {self.encoding.label}")
        for options in self.eval.task:
            spelled = f"eval.task {describe_options(options)}"
            if not options.keys() <= self.task.cls.Options.model_fields.keys():
                notes.append(f"{spelled} does not apply to {self.task.name}")
            elif (least := self.build_task(options).min_length) > min(self.eval.lengths):
                notes.append(f"{spelled} does not apply to {self.task.name} below length {least}")
        return notes

    def _variants_that_apply(self) -> tuple[list[str], list[dict[str, Any]]]:
        trained = self.task.options.model_dump(mode="json")
        offered = self.encoding.cls.applicable_extensions(self.encoding.options)
        extensions = [name for name in self.eval.extend if name in offered]
        overrides = [
            {key: value for key, value in options.items() if value != trained[key]}
            for options in self.eval.task
            if options.keys() <= trained.keys()
        ]
        return extensions, [options for options in overrides if options]


def resolve(data: dict[str, Any], find_plugin: PluginFinder) -> Config:
    """Raises OptionError."""
    parts = ("encoding", "task", *_SECTIONS)
    rest = {key: value for key, value in data.items() if key not in parts}
    top = validate(TopLevel, "", rest, [*parts, "grid", "slurm", *_SECTION_KEYS])
    recipe = top.recipe or 1
    model, train = (_read_section(name, data.get(name), recipe) for name in ("model", "train"))
    task = read_component("task", data.get("task", {}), find_plugin)
    encoding, sizes = fit_encoding(
        read_component("encoding", data.get("encoding", {}), find_plugin),
        width=model.width,
        heads=model.heads,
        layers=model.layers,
        train_length=train.length,
    )
    with under("task"):
        built = _build_task(task, {})
    _check_length("train.length", train.length, built, task.name)
    _check_size(model, train, built, encoding, sizes)
    least = (train.curriculum and built.min_curriculum_length) or built.min_length
    shortest = train.min_length or least
    if shortest < least:
        _check_length("train.min_length", shortest, built, task.name)
    if shortest > train.length:
        raise OptionError("train.min_length", f"use at most train.length, {train.length}")
    train = train.model_copy(update={"min_length": shortest})
    label = " ".join(printable(top.label or "").split()) or None
    nothing = Evaluation([], 0, 0, [], [])
    unscored = Config(encoding, task, label, top.seed, model, train, nothing, sizes, recipe)
    return replace(unscored, eval=_resolve_eval(unscored, data.get("eval")))


def restore(settings: dict[str, Any], plugins: dict[str, Plugin]) -> Config:
    """The inverse of `Config.to_dict`."""
    with unwarned():
        return resolve(settings, lambda kind, _: plugins[kind])


def _read_section(name: str, data: Any, recipe: int) -> Any:
    return validate(_SECTIONS[name], name, over_recipe(recipe, name, data), _SECTION_KEYS)


def _build_task(task: Component, overrides: dict[str, Any]) -> Task:
    options = task.options
    if overrides:
        options = validate(task.cls.Options, "", {**options.model_dump(), **overrides})
    built: Task = task.cls(options)
    for attribute in ("vocab_size", "min_length"):
        if not isinstance(getattr(built, attribute, None), int):
            raise OptionError("", f"{task.name} must set {attribute} to a whole number")
    return built


def _resolve_eval(config: Config, data: Any) -> Evaluation:
    settings = _read_section("eval", data, config.recipe)
    task, trained = config.build_task(), config.train.length
    positions = config.encoding.options.randomized or limits.LENGTH
    if settings.lengths is None:
        lengths = [trained * multiple for multiple in _DEFAULT_MULTIPLES]
        lengths = [length for length in lengths if length <= min(task.max_length, positions)]
    else:
        with under("eval.lengths"):
            lengths = sorted({trained, *parse_lengths(settings.lengths, trained)})
    for length in lengths:
        _check_length("eval.lengths", length, task, config.task.name)
    if lengths[-1] > positions:
        raise OptionError(
            "eval.lengths",
            f"{lengths[-1]} tokens can't get distinct positions out of encoding.randomized, "
            f"{positions}; raise that, or score shorter lengths",
        )

    methods = list(dict.fromkeys(method.strip().lower() for method in settings.extend))
    classes = [*ENCODINGS.values(), config.encoding.cls]
    known = dict.fromkeys(method for cls in classes for method in cls.extensions)
    for method in methods:
        if method not in known:
            raise OptionError("eval.extend", f"unknown '{method}'; {suggest(method, known)}")
    with under("eval.task"):
        overrides = [_resolve_override(config, options, lengths) for options in settings.task]
    return Evaluation(lengths, settings.examples, settings.seed, methods, overrides, settings.every)


def _resolve_override(
    config: Config, options: dict[str, Any], lengths: list[int]
) -> dict[str, Any]:
    own = config.task.cls.Options.model_fields
    known = {key for cls in TASKS.values() for key in cls.Options.model_fields} | set(own)
    for key in options:
        if key not in known:
            raise OptionError(key, f"unknown key; {suggest(key, own)}")
    if not options.keys() <= own.keys():
        return options  # for another task of the same sweep
    task = config.build_task(options)
    if task.vocabulary() != config.build_task().vocabulary():
        raise OptionError("", "this changes the vocabulary, so set it under `task:` and train")
    _check_length("", lengths[-1], task, config.task.name)
    return {key: task.options.model_dump(mode="json")[key] for key in sorted(options)}


def _check_length(key: str, length: int, task: Task, name: str) -> None:
    if length < task.min_length:
        raise OptionError(key, f"{length} is too short for {name}; use {task.min_length} or more")
    if length > task.max_length:
        raise OptionError(
            key,
            f"{length} is too long for {name} with these options; "
            f"use {task.max_length} or less, or give the task more symbols",
        )


def _parameter_count(model: ModelSettings, task: Task) -> int:
    """Without the encoding's."""
    layer = (4 + 2 * model.ff_ratio) * model.width + 2
    return (model.layers * layer + 2 * task.vocab_size + 1) * model.width


def _check_size(
    model: ModelSettings, train: TrainSettings, task: Task, encoding: Component, sizes: Sizes
) -> None:
    backbone = _parameter_count(model, task)
    own = encoding.cls.parameter_count(encoding.options, sizes)
    if backbone + own > limits.PARAMETERS:
        key, fix = ("encoding", "its sizes") if own > backbone else ("model.width", "width")
        raise OptionError(
            key,
            f"{backbone + own:,} parameters, past the limit of {limits.PARAMETERS:,}; "
            f"lower {fix} or model.layers",
        )
    if train.batch_size * train.length > limits.STEP_TOKENS:
        raise OptionError(
            "train.batch_size", f"batch_size x length may be at most {limits.STEP_TOKENS:,} tokens"
        )
