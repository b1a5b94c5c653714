"""The encoding and the task that a config names, built in or from a user's file."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from posx.config.identity import describe_options
from posx.config.plugins import Plugin
from posx.config.validation import under, validate
from posx.encodings import ENCODINGS
from posx.encodings.base import Encoding, Sizes
from posx.errors import InputError, OptionError, suggest
from posx.options import Options
from posx.tasks import TASKS
from posx.tasks.base import Task

# Takes "encoding" or "task", and the path as the config spells it.
PluginFinder = Callable[[str, str], Plugin]

_BUILT_IN: dict[str, Mapping[str, type]] = {"encoding": ENCODINGS, "task": TASKS}
_BASES = {"encoding": Encoding, "task": Task}
_DEFAULTS = {"encoding": "rope", "task": "copy"}
_OTHER_NAMES = {"rotary": "rope", "ape": "learned", "absolute": "learned", "relative": "shaw"}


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
        return f"{self.name}({describe_options(changed)})" if changed else self.name

    def to_dict(self, kind: str) -> dict[str, Any]:
        """As a config spells it, with a plug-in at the place where a run stores it."""
        name = f"./{kind}/{self.name}.py" if self.plugin else self.name
        return {"name": name, **self.options.model_dump(mode="json")}


def read_component(kind: str, spec: Any, find_plugin: PluginFinder) -> Component:
    """`spec` is a name, a path, or a mapping of `name` and options."""
    options = dict(spec) if isinstance(spec, dict) else {"name": spec}
    name = options.pop("name", _DEFAULTS[kind])
    plugin = None
    if isinstance(name, str) and _is_plugin(name):
        try:
            plugin = find_plugin(kind, name.strip())
            cls = plugin.load(_BASES[kind])
        except InputError as error:
            raise OptionError(kind, str(error)) from error
        name = Path(plugin.path).stem
        _check_options_class(kind, cls, plugin)
    else:
        name = _built_in_name(kind, name)
        cls = _BUILT_IN[kind][name]
    return Component(name, cls, validate(cls.Options, kind, options, ["name"]), plugin)


def fit_encoding(
    encoding: Component,
    *,
    width: int,
    heads: int,
    layers: int,
    train_length: int,
    max_position: int | None = None,
) -> tuple[Component, Sizes]:
    """Check the encoding against the model's sizes, and fill in the defaults that follow them."""
    options = encoding.options
    if width % heads:
        fitting = [n for n in range(1, min(width, 64) + 1) if width % n == 0]
        nearest = min(fitting, key=lambda n: abs(n - heads))
        raise OptionError("model.heads", f"{heads} does not divide width {width}; try {nearest}")
    with under("encoding"):
        if options.random_offset and options.randomized:
            raise OptionError("randomized", "choose this or random_offset, not both")
        if options.log_scale and options.fixed_log_scale:
            raise OptionError("fixed_log_scale", "choose this or log_scale, not both")
        span = options.random_offset or options.randomized or train_length
        if span < train_length:
            raise OptionError(
                "random_offset" if options.random_offset else "randomized",
                f"this is how many positions training uses, so give {train_length} "
                "(train.length) or more",
            )
        last = span - 1 if max_position is None else max_position
        longest = last if options.randomized else train_length - 1
        sizes = Sizes(width, heads, layers, train_length, last, longest)
        resolved = options.model_copy(update=encoding.cls.resolve(options, sizes))
    return replace(encoding, options=resolved, derived=_derived_defaults(encoding, sizes)), sizes


def _derived_defaults(encoding: Component, sizes: Sizes) -> dict[str, Any]:
    fields = encoding.cls.Options.model_fields
    unset = {key: None for key, spec in fields.items() if spec.default is None}
    return dict(encoding.cls.resolve(encoding.options.model_copy(update=unset), sizes))


def names_an_encoding(text: str) -> bool:
    return _normalised(text) in ENCODINGS or _is_plugin(text)


def _is_plugin(name: str) -> bool:
    return name.strip().lower().endswith(".py")


def _normalised(name: Any) -> str:
    return re.sub(r"[-\s]+", "_", str(name).strip().lower())


def _built_in_name(kind: str, name: Any) -> str:
    word = _normalised(name)
    if isinstance(name, str) and word in _BUILT_IN[kind]:
        return word
    if kind == "encoding" and word in ("", "no", "none", "null", "off", "false"):
        raise OptionError(kind, "for no encoding at all, write 'nope'")
    if name is None:
        raise OptionError(kind, f"this has no value; {suggest('', _BUILT_IN[kind])}")
    if isinstance(name, list):
        raise OptionError(kind, f"give one {kind}; to run several, list them under `grid:`")
    hint = suggest(_OTHER_NAMES.get(word, word), _BUILT_IN[kind])
    for owner, cls in ENCODINGS.items() if kind == "encoding" else ():
        if word in cls.extensions:
            hint = f"it extends a trained {owner} run, so write `eval: {{extend: {word}}}`"
    raise OptionError(kind, f"unknown {kind} '{name}'; {hint}")


def _check_options_class(kind: str, cls: Any, plugin: Plugin) -> None:
    base, spelled = (
        (Encoding.Options, "Encoding.Options") if kind == "encoding" else (Options, "Options")
    )
    if not issubclass(cls.Options, base):
        raise OptionError(kind, f"{plugin.path}: write `class Options(posx.{spelled}):`")
