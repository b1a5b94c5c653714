"""One run's config, with every default filled in and every value checked."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from posx import limits
from posx.config import evaluation, init_from
from posx.config.components import Component, PluginFinder, fit_encoding, read_component
from posx.config.evaluation import Evaluation, check_length
from posx.config.identity import (
    DATA_KEY,
    TRAINING_REVISION,
    ScoreRequest,
    digest,
    training_settings,
)
from posx.config.plugins import Plugin
from posx.config.recipes import over_recipe
from posx.config.sections import EvalSettings, ModelSettings, Parent, TopLevel, TrainSettings
from posx.config.validation import under, validate
from posx.encodings.base import Sizes
from posx.errors import FileError, InputError, OptionError, printable, suggest, unwarned
from posx.tasks.base import Task
from posx.tasks.metrics import METRICS

SECTIONS: dict[str, Any] = {"model": ModelSettings, "train": TrainSettings, "eval": EvalSettings}
_SECTION_KEYS = [f"{name}.{key}" for name, kind in SECTIONS.items() for key in kind.model_fields]


@dataclass(frozen=True)
class Resolvers:
    """How a config reaches the things that it names."""

    find_plugin: PluginFinder
    # Takes what `train.init_from` says, and the child's seed, task and encoding.
    find_parent: "Callable[[str, int, Component, Component], Config] | None" = None
    locate_data: Callable[[str], str] = str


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
    data: str | None = None  # the fingerprint of any data that the task reads
    folder: str | None = None  # of a stored run that another starts from
    parent_folder: str | None = None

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
            "eval": self.eval.to_dict(),
        }

    @property
    def components(self) -> dict[str, Component]:
        return {**self.encoding.members("encoding"), "task": self.task}

    @property
    def plugins(self) -> dict[str, Plugin]:
        return {key: part.plugin for key, part in self.components.items() if part.plugin}

    @property
    def code(self) -> dict[str, int | str]:
        """What trains the run: revision numbers, and digests of plug-ins and of data."""
        return {
            "training": TRAINING_REVISION,
            **{key: part.cls.revision for key, part in self.components.items()},
            **{key: plugin.sha256 for key, plugin in self.plugins.items()},
            **({DATA_KEY: self.data} if self.data else {}),
        }

    @cached_property
    def name(self) -> str:
        readable = f"{self.encoding.name[:32]}-{self.task.name[:32]}-s{self.seed}"
        fingerprint = digest(training_settings(self.to_dict(), self.code))
        return f"{re.sub(r'[^A-Za-z0-9_-]', '_', readable).lstrip('-')}-{fingerprint}"

    @property
    def parent(self) -> Parent | None:
        return self.train.init_from if isinstance(self.train.init_from, Parent) else None

    @property
    def longest_trained(self) -> int:
        """Over this run and all that it starts from. Only a longer test is extrapolation."""
        return max(self.train.length, self.parent.length if self.parent else 0)

    @property
    def parameter_count(self) -> int:
        own = self.encoding.cls.parameter_count(self.encoding.options, self.sizes)
        return _parameter_count(self.model, self.build_task()) + own

    def build_task(self, overrides: dict[str, Any] | None = None) -> Task:
        return _build_task(self.task, overrides or {})

    def with_eval(self, data: dict[str, Any], find_plugin: PluginFinder) -> "Config":
        """The same run, with these scoring keys changed."""
        given = {**self.eval.to_dict(), "extend": self.eval.extend, **data}
        settings = _read_section("eval", given, self.recipe)
        return replace(self, eval=evaluation.resolve_eval(self, settings, find_plugin))

    def with_data_at(self, path: str) -> "Config":
        return replace(self, task=self.task.with_options(path=path))

    def plain_request(self, length: int) -> ScoreRequest:
        return ScoreRequest(length, self.eval.examples, self.eval.seed)

    def score_requests(self) -> list[ScoreRequest]:
        return evaluation.score_requests(self)

    def left_out(self) -> list[str]:
        return evaluation.left_out(self)


def resolve(data: dict[str, Any], around: Resolvers) -> Config:
    """Raises OptionError."""
    parts = ("encoding", "task", *SECTIONS)
    rest = {key: value for key, value in data.items() if key not in parts}
    top = validate(TopLevel, "", rest, [*parts, "grid", "slurm", "report", *_SECTION_KEYS])
    recipe = top.recipe or 1
    model, train = (_read_section(name, data.get(name), recipe) for name in ("model", "train"))
    task = read_component("task", data.get("task", {}), around.find_plugin)
    if task.reads_data and getattr(task.options, "path", None):
        task = task.with_options(path=around.locate_data(task.options.path))
    encoding, parent = (
        read_component("encoding", data.get("encoding", {}), around.find_plugin),
        None,
    )
    if isinstance(train.init_from, str):
        assert around.find_parent
        parent = around.find_parent(train.init_from, top.seed, task, encoding)
        encoding = init_from.with_defaults_of(parent.encoding, encoding)
        # A trained model needs no easy start.
        growth = train.growth_share if "growth_share" in data["train"] else 0
        train = train.model_copy(
            update={"init_from": init_from.summary(parent, encoding), "growth_share": growth}
        )
    encoding, sizes = fit_encoding(
        encoding,
        width=model.width,
        heads=model.heads,
        layers=model.layers,
        train_length=_length_to_size_for(train, encoding),
    )
    with under("task"):
        built = _build_task(task, {})
    _check_size(model, train, built, encoding, sizes)
    train = train.model_copy(update={"min_length": _shortest_length(train, built, task.name)})
    label = " ".join(printable(top.label or "").split()) or None
    nothing = Evaluation([], 0, 0, [], [])
    config = Config(encoding, task, label, top.seed, model, train, nothing, sizes, recipe)
    if parent:
        init_from.check_fit(parent, config)
        config = replace(config, parent_folder=parent.folder)
    settings = _read_section("eval", data.get("eval"), recipe)
    return replace(config, eval=evaluation.resolve_eval(config, settings, around.find_plugin))


def restore(
    settings: dict[str, Any], plugins: dict[str, Plugin], data: str | None = None
) -> Config:
    """The inverse of `Config.to_dict`. It needs neither the run's data nor its parent."""
    with unwarned():
        return replace(resolve(settings, Resolvers(lambda key, _: plugins[key])), data=data)


def _length_to_size_for(train: TrainSettings, encoding: Component) -> int:
    parent = train.init_from if isinstance(train.init_from, Parent) else None
    if not train.extend:
        return max(train.length, parent.length if parent else 0)
    offered = encoding.cls.applicable_extensions(encoding.options)
    if train.extend not in offered:
        hint = suggest(train.extend, offered)
        raise OptionError("train.extend", f"{encoding.label} has no '{train.extend}'; {hint}")
    if not parent:
        raise OptionError("train.extend", f"this stretches a trained run, so set {init_from.KEY}")
    if max(train.length, parent.length) <= parent.sized_for:
        problem = f"this stretches to train.length, so raise that past {parent.sized_for}"
        raise OptionError("train.extend", problem)
    return parent.sized_for


def _shortest_length(train: TrainSettings, task: Task, name: str) -> int:
    check_length("train.length", train.length, task, name)
    least = (train.curriculum and task.min_curriculum_length) or task.min_length
    shortest = train.min_length or least
    if shortest < least:
        check_length("train.min_length", shortest, task, name)
    if shortest > train.length:
        raise OptionError("train.min_length", f"use at most train.length, {train.length}")
    return shortest


def _read_section(name: str, data: Any, recipe: int) -> Any:
    return validate(SECTIONS[name], name, over_recipe(recipe, name, data), _SECTION_KEYS)


def _build_task(task: Component, overrides: dict[str, Any]) -> Task:
    options = task.options
    if overrides:
        options = validate(task.cls.Options, "", {**options.model_dump(), **overrides})
    built: Task = task.cls(options)
    for attribute in ("vocab_size", "min_length"):
        if not isinstance(getattr(built, attribute, None), int):
            raise OptionError("", f"{task.name} must set {attribute} to a whole number")
    if not built.report_metrics or not set(built.report_metrics) <= METRICS.keys():
        raise OptionError(
            "", f"{task.name}'s report_metrics must list some of {', '.join(METRICS)}"
        )
    return built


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
