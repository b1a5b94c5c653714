"""From one cell's values to its config, with every default filled in and every value checked."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from posx import limits
from posx.config import init_from
from posx.config.components import Component, PluginFinder, fit_encoding, read_component
from posx.config.data import check_unchanged
from posx.config.evaluation import check_length, with_eval
from posx.config.plugins import Plugin
from posx.config.pretrained import KEY as PRETRAINED
from posx.config.pretrained import ModelCard
from posx.config.run_config import Config, Evaluation, backbone_parameters, build_task
from posx.config.sections import (
    SECTION_KEYS,
    SECTIONS,
    ModelSettings,
    Parent,
    TopLevel,
    TrainSettings,
    read_section,
)
from posx.config.validation import under, validate
from posx.encodings.base import NO_OPTIONS, Encoding, Sizes
from posx.encodings.rope import RoPE
from posx.errors import OptionError, printable, suggest, unwarned, warn
from posx.tasks.base import Task
from posx.tasks.metrics import BITS_PER_BYTE
from posx.tasks.text import Text

__all__ = ["Config", "Resolvers", "check_unchanged", "resolve", "restore"]

_UNSET = Evaluation([], 0, 0, [], [])
_PRETRAINED_SCORED = 512  # bytes of text; a large model's pass is too slow to spend on 32

# Takes what `train.init_from` says, and the child's seed, task and encoding.
ParentFinder = Callable[[str, int, Component, Component], init_from.Origin]


@dataclass(frozen=True)
class Resolvers:
    """How a config reaches the things that it names."""

    find_plugin: PluginFinder
    find_parent: ParentFinder | None = None
    locate_data: Callable[[str], str] = str
    find_model: Callable[[str], ModelCard] | None = None


def resolve(data: dict[str, Any], around: Resolvers) -> Config:
    """Raises OptionError."""
    parts = ("encoding", "task", *SECTIONS)
    rest = {key: value for key, value in data.items() if key not in parts}
    top = validate(TopLevel, "", rest, [*parts, "grid", "slurm", "report", *SECTION_KEYS])
    recipe = top.recipe or 1
    model, train = (read_section(name, data.get(name), recipe) for name in ("model", "train"))
    task = read_component("task", data.get("task", {}), around.find_plugin)
    if task.reads_data and getattr(task.options, "path", None):
        task = task.with_options(path=around.locate_data(task.options.path))
    label = " ".join(printable(top.label or "").split()) or None
    if model.pretrained:
        if isinstance(model.pretrained, str) and not around.find_model:
            raise OptionError(PRETRAINED, "this command doesn't take it; use `posx sweep`")
        _refuse_training_keys(data)
        if top.seed:
            warn("seed does nothing for a pretrained model; for other examples, set eval.seed")
        config = _pretrained_run(model, train, "length" in _given(data, "train"), task, around)
        config = replace(config, label=label, recipe=top.recipe or config.recipe)
        return with_eval(config, data.get("eval"), around.find_plugin)
    encoding = read_component("encoding", data.get("encoding", {}), around.find_plugin)
    origin = None
    if isinstance(train.init_from, str):
        assert around.find_parent
        origin = around.find_parent(train.init_from, top.seed, task, encoding)
        encoding = init_from.with_defaults_of(origin.encoding, encoding)
        # A trained model needs no easy start.
        growth = train.growth_share if "growth_share" in data["train"] else 0
        train = train.model_copy(update={"init_from": origin.summary, "growth_share": growth})
    with under("task"):
        built = build_task(task, {})
    encoding, sizes = fit_encoding(
        encoding,
        width=model.width,
        heads=model.heads,
        layers=model.layers,
        train_length=_length_to_size_for(train, encoding),
        separators=built.separators,
        sink=model.sink,
    )
    _check_size(model, train, built, encoding, sizes)
    train = train.model_copy(update={"min_length": _shortest_length(train, built, task.name)})
    config = Config(encoding, task, label, top.seed, model, train, _UNSET, sizes, recipe)
    if origin and origin.parent:
        init_from.check_fit(origin.parent, config)
        config = replace(config, parent_folder=origin.parent.folder)
    return with_eval(config, data.get("eval"), around.find_plugin)


def restore(
    settings: dict[str, Any], plugins: dict[str, Plugin], data: str | None = None
) -> Config:
    """The inverse of `Config.to_dict`. It needs neither the run's data nor its parent."""
    with unwarned():
        return replace(resolve(settings, Resolvers(lambda key, _: plugins[key])), data=data)


def _given(data: dict[str, Any], section: str) -> list[str]:
    return [key for key, value in (data.get(section) or {}).items() if value is not None]


def _refuse_training_keys(data: dict[str, Any]) -> None:
    if data.get("encoding") not in (None, {"name": "pretrained"}):  # which is how a run stores it
        problem = "a pretrained model has its own; remove this, or change that with eval.extend"
        raise OptionError("encoding", problem)
    keys = [f"{section}.{key}" for section in ("model", "train") for key in _given(data, section)]
    keys += ["eval.every"] * (
        isinstance(data.get("eval"), dict) and "every" in _given(data, "eval")
    )
    for key in keys:
        if key not in (PRETRAINED, "train.length", "train.precision"):
            raise OptionError(key, "posx scores a pretrained model as it is, so remove this")


def _pretrained_run(
    model: ModelSettings, train: TrainSettings, has_length: bool, task: Component, around: Resolvers
) -> Config:
    """A run of no steps, whose sizes are near enough to the model's for estimates and checks."""
    card = model.pretrained
    if not isinstance(card, ModelCard):
        assert card and around.find_model
        card = around.find_model(card)
    if not (length := train.length if has_length else card.length):
        raise OptionError("train.length", f"give the length that {card.label} was trained at")
    card.check_length(length, "train.length")
    is_text = issubclass(task.cls, Text) and task.cls.generate is Text.generate
    if is_text and "scored" not in task.options.model_fields_set:
        task = task.with_options(scored=min(_PRETRAINED_SCORED, length // 2))
    with under("task"):
        built = build_task(task, {})
    if not is_text and (isinstance(built, Text) or BITS_PER_BYTE.key in built.report_metrics):
        raise OptionError("task", "a pretrained model reads text only as {name: text, path: ...}")
    check_length("train.length", length, built, task.name)
    encoding = Component("pretrained", Encoding, NO_OPTIONS)
    if card.rope:
        encoding = replace(encoding, cls=RoPE, options=RoPE.Options.model_validate({}))
    shape = card.model_dump(include={"layers", "width", "heads"})
    model = model.model_copy(update={**shape, "ff_ratio": 4, "pretrained": card})
    # Not auto, since in bf16 pythia-70m's log-probabilities move by 0.8.
    precision = train.precision.replace("auto", "float32")
    train = train.model_copy(update={"length": length, "steps": 0, "precision": precision})
    last = length - 1
    sizes = Sizes(card.width, card.heads, card.layers, length, last, last, built.separators)
    return Config(encoding, task, None, 0, model, train, _UNSET, sizes, recipe=2)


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


def _check_size(
    model: ModelSettings, train: TrainSettings, task: Task, encoding: Component, sizes: Sizes
) -> None:
    backbone = backbone_parameters(model, task)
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
