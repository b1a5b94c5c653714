"""From settings to a config: fitting their values together, and filling in those that follow."""

from dataclasses import replace
from typing import Any

from posx import limits
from posx.config import init_from
from posx.config.components import Component, fit_encoding
from posx.config.evaluation import check_length, with_eval
from posx.config.identity import DATA_KEY
from posx.config.plugins import Plugin
from posx.config.pretrained import ModelCard
from posx.config.run_config import Config, Evaluation, backbone_parameters, build_task
from posx.config.sections import ModelSettings, Parent, TrainSettings
from posx.config.settings import Settings, read_settings
from posx.config.validation import under
from posx.encodings.base import NO_OPTIONS, Encoding, Sizes
from posx.encodings.methods import built_in_methods
from posx.encodings.rope import RoPE
from posx.errors import OptionError, suggest, unwarned
from posx.tasks.base import Task
from posx.tasks.metrics import BITS_PER_BYTE
from posx.tasks.needle import Needle
from posx.tasks.text import Text

_UNSET = Evaluation([], 0, 0, [], [])
_PRETRAINED_SCORED = 512  # bytes of text; a large model's pass is too slow to spend on 32


def resolve(settings: Settings) -> Config:
    """Any parent or pretrained model must have been found already. Raises OptionError."""
    card = settings.model.pretrained
    config = _pretrained_run(settings, card) if isinstance(card, ModelCard) else _own_run(settings)
    return with_eval(config, settings.eval, settings.methods)


def restore(stored: dict[str, Any], plugins: dict[str, Plugin], code: dict[str, Any]) -> Config:
    """From a config's `to_dict()`, `plugins` and `code`. It needs no data and no parent."""
    with unwarned():
        config = resolve(read_settings(stored, lambda key, _: plugins[key]))
    return replace(config, data=code.get(DATA_KEY), training_revision=code["training"])


def _own_run(settings: Settings) -> Config:
    model = settings.model
    train = settings.train
    with under("task"):
        task = build_task(settings.task, {})
    if isinstance(task, Needle):
        raise OptionError(
            "task",
            "needle is laid out in a pretrained model's own tokens, so only `posx sweep` or "
            "`posx train` with model.pretrained can make it; a tiny model has recall instead",
        )
    encoding, sizes = fit_encoding(
        settings.encoding,
        width=model.width,
        heads=model.heads,
        layers=model.layers,
        train_length=_length_to_size_for(train, settings.encoding, model.layers),
        separators=task.separators,
        sink=model.sink,
    )
    _check_size(model, train, task, encoding, sizes)
    shortest = _shortest_length(train, task, settings.task.name)
    return Config(
        encoding=encoding,
        task=settings.task,
        label=settings.label,
        seed=settings.seed,
        model=model,
        train=train.model_copy(update={"min_length": shortest}),
        eval=_UNSET,
        sizes=sizes,
        recipe=settings.recipe,
    )


def _pretrained_run(settings: Settings, card: ModelCard) -> Config:
    """A run of no steps, whose sizes are near enough to the model's for estimates and checks."""
    length = settings.train.length if "train.length" in settings.written else card.length
    if not length:
        raise OptionError("train.length", f"give the length that {card.label} was trained at")
    card.check_length(length, "train.length")
    task = settings.task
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
    # Not auto, since in bf16 pythia-70m's log-probabilities move by 0.8.
    precision = settings.train.precision.replace("auto", "float32")
    no_steps = {"length": length, "steps": 0, "precision": precision}
    last = length - 1
    return Config(
        encoding=encoding,
        task=task,
        label=settings.label,
        seed=0,
        model=settings.model.model_copy(update={**shape, "ff_ratio": 4}),
        train=settings.train.model_copy(update=no_steps),
        eval=_UNSET,
        sizes=Sizes(card.width, card.heads, card.layers, length, last, last, built.separators),
        recipe=settings.recipe,
    )


def _length_to_size_for(train: TrainSettings, encoding: Component, layers: int) -> int:
    parent = train.init_from if isinstance(train.init_from, Parent) else None
    if not train.extend:
        return max(train.length, parent.length if parent else 0)
    methods = built_in_methods(encoding.cls, encoding.options, layers)
    offered = [name for name in methods if name != "window"]  # which is an encoding's own option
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
    own = encoding.parameter_count(sizes)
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
