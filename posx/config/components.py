"""The encoding and the task that a config names, built in or from a user's file."""

import inspect
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from posx.config.identity import describe_options
from posx.config.parse import Node
from posx.config.plugins import Plugin
from posx.config.validation import under, validate
from posx.encodings import ENCODINGS, positions
from posx.encodings.base import EMBEDDING_HOOKS, Encoding, Sizes, classes_above, hooks_of
from posx.encodings.methods import METHODS
from posx.encodings.mix import Mix
from posx.encodings.plan import LayerPlan, claim_holds, plan_layers, refuse_ignored
from posx.errors import InputError, OptionError, suggest, warn
from posx.options import Options
from posx.tasks import TASKS
from posx.tasks.base import Task

# Takes the key that names the file, such as "task" or "encoding.parts.0", and the path as spelled.
PluginFinder = Callable[[str, str], Plugin]

_BUILT_IN: dict[str, Mapping[str, type]] = {"encoding": ENCODINGS, "task": TASKS}
_BASES = {"encoding": Encoding, "task": Task}
_DEFAULTS = {"encoding": "rope", "task": "copy"}
_OTHER_NAMES = {
    "rotary": "rope",
    "ape": "learned",
    "absolute": "learned",
    "relative": "shaw",
    "zoology_mqar": "zoology",
    "lm": "text",
}
_APPLIED_BY_ATTENTION = ("window", "layers", "entmax", "logit_noise")
_OPTIONS_BY_NAME = {
    **dict.fromkeys(["p_rope", "prope"], "name: rope, proportion: 0.75"),
    "entmax": "name: nope, entmax: 1.5",
    "window": "name: rope, window: 16",
}


@dataclass(frozen=True)
class Component:
    name: str
    cls: Any
    options: Any
    plugin: Plugin | None = None
    derived: dict[str, Any] = field(default_factory=dict)  # the defaults that came from the sizes

    @property
    def label(self) -> str:
        """The name, and the options that are not at their defaults."""
        defaults = {
            key: spec.get_default(call_default_factory=True)
            for key, spec in self.cls.Options.model_fields.items()
        }
        changed = {
            key: value
            for key, value in self.options.model_dump(mode="json").items()
            if getattr(self.options, key) != {**defaults, **self.derived}[key]
        }
        if self.reads_data and changed.get("path"):
            changed["path"] = Path(changed["path"]).name
        inside = [part.label for part in self.parts]
        if changed:
            inside.append(describe_options(changed))
        return f"{self.name}({', '.join(inside)})" if inside else self.name

    @property
    def parts(self) -> "list[Component]":
        return self.options.parts if self.cls is Mix else []

    def members(self, key: str) -> "dict[str, Component]":
        """Itself and any parts, by their keys in a config."""
        return {key: self, **{f"{key}.parts.{n}": part for n, part in enumerate(self.parts)}}

    @property
    def reads_data(self) -> bool:
        return issubclass(self.cls, Task) and self.cls.data_fingerprint is not Task.data_fingerprint

    def takes(self, options: Mapping[str, Any]) -> bool:
        return options.keys() <= self.cls.Options.model_fields.keys()

    def with_options(self, **changes: Any) -> "Component":
        return replace(self, options=self.options.model_copy(update=changes))

    def plans(self, sizes: Sizes) -> tuple[LayerPlan, ...]:
        """What an encoding does in each layer, without building it."""
        return plan_layers(self.cls, self.options, sizes.layers)

    def parameter_count(self, sizes: Sizes) -> int:
        """An encoding's, so that a model which can't fit is refused before it is built.

        A plug-in counts as its built-in base, since its own code may not suit the meta device.
        """
        if self.parts:
            return sum(part.parameter_count(sizes) for part in self.parts)
        base = next(kind for kind in self.cls.__mro__ if kind.__module__.startswith("posx."))
        if not base.learned:
            return 0
        with torch.device("meta"):
            named = base(self.options, sizes).named_parameters()
        return sum(parameter.numel() for name, parameter in named if name != "log_scale")

    def to_dict(self, kind: str) -> dict[str, Any]:
        """As a config spells it, with a plug-in at the place where a run stores it."""
        name = f"./{kind}/{self.name}.py" if self.plugin else self.name
        parts = [part.to_dict(key) for key, part in self.members(kind).items() if key != kind]
        own = {"name": name, **self.options.model_dump(mode="json")}
        return {**own, "parts": parts} if parts else own


def read_component(key: str, spec: Any, find_plugin: PluginFinder) -> Component:
    """`spec` is a name, a path, a class, or a mapping of `name` and options."""
    kind = key.partition(".")[0]
    options = dict(spec) if isinstance(spec, dict) else {"name": spec}
    given = options.pop("name", _DEFAULTS[kind])
    name = _named(given, key)
    plugin = None
    if isinstance(name, str) and is_plugin(name):
        try:
            plugin = find_plugin(key, name.strip())
            cls = plugin.load(_BASES[kind])
        except InputError as error:
            raise OptionError(key, str(error)) from error
        if isinstance(given, type) and cls.__name__ != given.__name__:
            raise OptionError(
                key, f"{name} stands for {cls.__name__}; give {given.__name__} a file"
            )
        name = Path(plugin.path).stem
        _check_options_class(kind, cls, plugin)
    else:
        name = _built_in_name(key, name)
        cls = _BUILT_IN[kind][name]
    try:
        read = validate(cls.Options, key, options, ["name"])
    except OptionError as error:
        # In a grid, one line may set an option for several of them.
        if error.key.removeprefix(f"{key}.") in options.keys() - cls.Options.model_fields.keys():
            raise OptionError(error.key, f"{error.problem} (for {name})") from error
        raise
    if cls is Mix:
        read = read.model_copy(update={"parts": _read_parts(key, read.parts, find_plugin)})
    return Component(name, cls, read, plugin)


def _read_parts(key: str, specs: list[Any], find_plugin: PluginFinder) -> list[Component]:
    if key != "encoding":
        raise OptionError(key, "a mix can't hold a mix; list all of the parts in one")
    if not specs:
        raise OptionError(key, "list its parts, as in `{name: mix, parts: [rope, alibi]}`")
    parts = [read_component(f"{key}.parts.{n}", spec, find_plugin) for n, spec in enumerate(specs)]
    for index, part in enumerate(parts):
        for option in positions.OPTIONS:
            if getattr(part.options, option):
                place = f"{key}.parts.{index}.{option}"
                raise OptionError(place, "the parts share their positions, so set this on the mix")
    return parts


def _named(given: Any, key: str) -> Any:
    """A class stands for its name or its file. A run must store code that it can load again."""
    kind = key.partition(".")[0]
    if isinstance(given, _BASES[kind]):
        raise OptionError(key, "give the class or its file, and any options beside it as `name`")
    if not isinstance(given, type):
        return given
    for name, cls in _BUILT_IN[kind].items():
        if cls is given:
            return name
    module = None if given.__module__ == "__main__" else sys.modules.get(given.__module__)
    if module and "<locals>" not in given.__qualname__ and getattr(module, "__file__", None):
        return inspect.getsourcefile(module)
    raise OptionError(
        key,
        f"{given.__name__} has no file of its own for posx to store with the run. Start its "
        "notebook cell with `%%writefile mine.py` and its imports, or save it as mine.py, "
        f'and pass "{kind}": "./mine.py"',
    )


def names_an_encoding(text: str) -> bool:
    return _normalised(text) in ENCODINGS or is_plugin(text)


def names_a_task(text: str) -> bool:
    return _normalised(text) in TASKS


def is_plugin(name: str) -> bool:
    return name.strip().lower().endswith(".py")


def _normalised(name: Any) -> str:
    return re.sub(r"[-\s]+", "_", str(name).strip().lower())


def _built_in_name(key: str, name: Any) -> str:
    kind = key.partition(".")[0]
    word = _normalised(name)
    if isinstance(name, str) and word in _BUILT_IN[kind]:
        return word
    if kind == "encoding" and word in ("", "no", "none", "null", "off", "false"):
        raise OptionError(key, "for no encoding at all, write 'nope'")
    if name is None:
        raise OptionError(key, f"this has no value; {suggest('', _BUILT_IN[kind])}")
    if isinstance(name, list):
        raise OptionError(key, f"give one {kind}; to run several, list them under `grid:`")
    hint = suggest(_OTHER_NAMES.get(word, word), _BUILT_IN[kind])
    if kind == "encoding" and word in _OPTIONS_BY_NAME:
        hint = f"it is an option, so write `encoding: {{{_OPTIONS_BY_NAME[word]}}}`"
    if kind == "encoding" and word in METHODS and word not in _OPTIONS_BY_NAME:
        hint = f"it extends a trained run, so write `eval: {{extend: {word}}}`"
    raise OptionError(key, f"unknown {kind} '{name}'; {hint}")


def _check_options_class(kind: str, cls: Any, plugin: Plugin) -> None:
    base = Encoding.Options if kind == "encoding" else Options
    if issubclass(cls, Mix):
        raise OptionError(kind, f"{plugin.path}: list a mix's parts in the config, not in a class")
    if not issubclass(cls.Options, base):
        raise OptionError(kind, f"{plugin.path}: write `class Options(posx.{base.__qualname__}):`")
    if kind != "encoding":
        return
    for own in classes_above(cls.Options, base):
        for name in inspect.get_annotations(own):
            if name in _APPLIED_BY_ATTENTION:
                raise OptionError(
                    kind,
                    f"{plugin.path} declares `{name}`, which every encoding has and attention "
                    "applies; remove it from `Options` and set it in the config, or rename it",
                )


def refuse_misleading(encoding: Component, sizes: Sizes) -> None:
    """Raises OptionError where a table's row would not show what its label says.

    It is only for newly read configs, so that a stored run with such settings still opens.
    """
    parts = encoding.parts or [encoding]
    with under("encoding"):
        if encoding.options.randomized and all(map(_ignores_positions, parts)):
            problem = f"{encoding.name} reads no position ids"
            raise OptionError("randomized", f"{problem}, so this changes nothing; remove it")
        relative = all(map(_ignores_shifts, parts))
        if encoding.parts:  # what a plug-in reads of the other parts is not known
            relative &= not any(part.plugin for part in parts)
            relative &= not Mix.reads_rotated_heads(encoding.options, sizes)
        if encoding.options.random_offset and relative:
            problem = f"{encoding.name} ignores a shift of all positions"
            raise OptionError("random_offset", f"{problem}, so this changes nothing; remove it")
    for key, member in encoding.members("encoding").items():
        with under(key):
            member.cls.check_training(member.options, sizes)
            _refuse_idle_layers(member, sizes)
    for index, part in enumerate(encoding.parts):
        layers = encoding.options.layers or range(sizes.layers)
        if not any(_acts(part.plans(sizes)[layer]) for layer in layers):
            problem = f"{part.label} does nothing in the layers of this mix; remove it"
            raise OptionError(f"encoding.parts.{index}", problem)


def _ignores_positions(part: Component) -> bool:
    holds = claim_holds(part.cls, "ignores_positions", hooks_of(part.cls))
    return holds and part.cls.ignores_positions


def _ignores_shifts(part: Component) -> bool:
    relative = part.cls.relative and claim_holds(part.cls, "relative", hooks_of(part.cls))
    return _ignores_positions(part) or (relative and not part.cls.shift_exception)


def _acts(plan: LayerPlan) -> bool:
    return any([plan.hooks, plan.window, plan.entmax, plan.logit_noise, plan.log_scaled])


def _refuse_idle_layers(encoding: Component, sizes: Sizes) -> None:
    layers = encoding.options.layers
    if layers is None:
        return
    if len(layers) == sizes.layers > 1:  # one layer may be the first step of a grid of depths
        raise OptionError("layers", "these are all of the model's layers; remove this")
    if not any(map(_acts, encoding.plans(sizes))):
        raise OptionError("layers", f"{encoding.name} does nothing in any layer; remove this")
    for part in encoding.parts or [encoding]:
        hooks = hooks_of(part.cls)
        if hooks and hooks.issubset(EMBEDDING_HOOKS):
            raise OptionError(
                "layers",
                f"{part.name} adds to the embeddings, which reach all layers; remove this, and "
                "give any option for some layers to a `nope` beside it in a mix",
            )


def encoding_from(spec: Any, **sizes: Any) -> tuple[Component, Sizes]:
    """What a config's `encoding:` value names, outside a config. `sizes` are `fit_encoding`'s."""
    plain = Node.of(spec, "encoding").plain()
    encoding = read_component("encoding", plain, lambda _, name: Plugin.read(Path(name)))
    encoding, fitted = fit_encoding(encoding, **sizes)
    try:
        # The user's own model gives no table of posx's, and may be trained in other ways.
        for key, member in encoding.members("encoding").items():
            with under(key):
                member.cls.check_training(member.options, fitted)
    except OptionError as error:
        warn(str(error))
    return encoding, fitted


def fit_encoding(
    encoding: Component,
    *,
    width: int,
    heads: int,
    layers: int,
    train_length: int,
    head_width: int | None = None,
    max_position: int | None = None,
    separators: Sequence[int] = (),
    sink: bool = False,
) -> tuple[Component, Sizes]:
    """Check the encoding against the model's sizes, and fill in the defaults that follow them."""
    options = encoding.options
    if head_width is None and width % heads:
        fitting = [n for n in range(1, min(width, 64) + 1) if width % n == 0]
        nearest = min(fitting, key=lambda n: abs(n - heads))
        raise OptionError("model.heads", f"{heads} does not divide width {width}; try {nearest}")
    with under("encoding"):
        last, longest = positions.trained_range(options, train_length)
        if max_position is not None:
            last = max_position
            longest = last if positions.stay_in_trained_range(options) else longest
        sizes = Sizes(
            width, heads, layers, train_length, last, longest, tuple(separators), head_width
        )
        encoding = _fitted(encoding, sizes)
        refuse_ignored(encoding.plans(sizes), sink)
        return encoding, sizes


def _fitted(encoding: Component, sizes: Sizes) -> Component:
    options = encoding.options
    parts = []
    for index, part in enumerate(encoding.parts):
        with under(f"parts.{index}"):
            parts.append(_fitted(part, sizes))
    if parts:
        options = options.model_copy(update={"parts": parts})
    if options.log_scale and options.fixed_log_scale:
        raise OptionError("fixed_log_scale", "choose this or log_scale, not both")
    if options.entmax and encoding.cls is not Mix and "replace_softmax" in hooks_of(encoding.cls):
        raise OptionError("entmax", f"{encoding.name} already replaces the softmax")
    _check_layers(encoding, sizes)
    resolved = options.model_copy(update=encoding.cls.resolve(options, sizes))
    return replace(encoding, options=resolved, derived=_derived_defaults(encoding, sizes))


def _check_layers(encoding: Component, sizes: Sizes) -> None:
    layers = encoding.options.layers
    if layers is None:
        return
    if not layers or not 0 <= layers[0] <= layers[-1] < sizes.layers:
        raise OptionError("layers", f"list some of the model's layers, 0 to {sizes.layers - 1}")
    for part in encoding.parts or [encoding]:
        if "embed" in hooks_of(part.cls) and 0 not in layers:
            raise OptionError("layers", f"{part.name} adds to the embeddings, so include layer 0")


def _derived_defaults(encoding: Component, sizes: Sizes) -> dict[str, Any]:
    fields = encoding.cls.Options.model_fields
    unset = {key: None for key, spec in fields.items() if spec.default is None}
    return dict(encoding.cls.resolve(encoding.options.model_copy(update=unset), sizes))
