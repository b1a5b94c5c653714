"""One cell's values, each checked alone, over the defaults of its recipe."""

from dataclasses import dataclass
from typing import Any

from posx.config.components import Component, PluginFinder, read_component
from posx.config.methods import Methods, read_methods
from posx.config.pretrained import KEY as PRETRAINED
from posx.config.recipes import DEFAULT_RECIPE
from posx.config.sections import (
    SECTION_KEYS,
    SECTIONS,
    EvalSettings,
    ModelSettings,
    TopLevel,
    TrainSettings,
    read_section,
)
from posx.config.validation import validate
from posx.errors import OptionError, printable

_PARTS = ("encoding", "task", *SECTIONS, "grid", "slurm", "report")


@dataclass(frozen=True)
class Settings:
    recipe: int
    label: str | None
    seed: int
    encoding: Component
    task: Component
    model: ModelSettings
    train: TrainSettings
    eval: EvalSettings
    methods: Methods
    written: list[str]  # the keys of its sections that the config itself gives, such as train.lr


def read_settings(values: dict[str, Any], find_plugin: PluginFinder) -> Settings:
    """Raises OptionError."""
    rest = {key: value for key, value in values.items() if key not in _PARTS}
    top = validate(TopLevel, "", rest, [*_PARTS, *SECTION_KEYS])
    recipe = top.recipe or DEFAULT_RECIPE
    sections = {name: read_section(name, values.get(name), recipe) for name in SECTIONS}
    written = [
        f"{name}.{key}"
        for name in SECTIONS
        for key, value in (values.get(name) or {}).items()
        if value is not None
    ]
    spec = values.get("encoding", {})
    if sections["model"].pretrained:
        _refuse_training_keys(spec, written)
        spec = {}
    return Settings(
        recipe=recipe,
        label=" ".join(printable(top.label or "").split()) or None,
        seed=top.seed,
        encoding=read_component("encoding", spec, find_plugin),
        task=read_component("task", values.get("task", {}), find_plugin),
        methods=read_methods(sections["eval"].extend, find_plugin),
        written=written,
        **sections,
    )


def _refuse_training_keys(encoding: Any, written: list[str]) -> None:
    if encoding not in (None, {}, {"name": "pretrained"}):  # which is how a run stores it
        problem = "a pretrained model has its own; remove this, or change that with eval.extend"
        raise OptionError("encoding", problem)
    for key in written:
        is_for_training = not key.startswith("eval.") or key == "eval.every"
        if is_for_training and key not in (PRETRAINED, "train.length", "train.precision"):
            raise OptionError(key, "posx scores a pretrained model as it is, so remove this")
