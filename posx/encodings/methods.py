"""Test-time methods: classes whose hooks take the place of a trained encoding's.

A method is written for the built-in encoding that it subclasses, or for any. Its `super()` reaches
the trained encoding's own code, and `self.options` has that encoding's options beside its own.
"""

import inspect
from collections.abc import Mapping
from copy import deepcopy
from functools import cache
from numbers import Integral
from typing import Any, NamedTuple

from pydantic import ValidationError

from posx.encodings import ENCODINGS
from posx.encodings.base import WEIGHT_HOOKS, Encoding, Sizes, classes_above, hooks_of, in_layer
from posx.encodings.learned import Clamp, Interpolate
from posx.encodings.mix import Mix
from posx.encodings.plan import LayerPlan, attends, combine, layer_plans, plan_layers, plan_of_hooks
from posx.encodings.rope_methods import (
    NTK,
    Dynamic,
    JetLong,
    Linear,
    Llama3,
    ReRoPE,
    SelfExtend,
    WindowWithSinks,
    YaRN,
)
from posx.errors import InputError, OptionError, suggest


class Window(Encoding):
    """Hides the keys that are further back than any in training."""

    Options = WindowWithSinks.Options  # type: ignore[assignment]

    @property
    def attention_window(self) -> int:  # type: ignore[override]
        return self.method_options["size"] or self.trained_length


METHODS: dict[str, type[Encoding]] = {
    "linear": Linear,
    "ntk": NTK,
    "yarn": YaRN,
    "dynamic": Dynamic,
    "llama3": Llama3,
    "rerope": ReRoPE,
    "self_extend": SelfExtend,
    "jet_long": JetLong,
    "clamp": Clamp,
    "interpolate": Interpolate,
    "window": Window,
}


class Method(NamedTuple):
    cls: type[Encoding]
    options: dict[str, Any]  # checked, and with their defaults


def target_of(method: type[Encoding]) -> type[Encoding]:
    """The built-in class that a method is written for. Encoding itself stands for any."""
    built_in = set(ENCODINGS.values())
    return next((base for base in method.__mro__ if base in built_in), Encoding)


def option_names(method: type[Encoding]) -> list[str]:
    """Those that the method declares itself."""
    own = classes_above(method.Options, target_of(method).Options)
    declared = {name for kind in own for name in inspect.get_annotations(kind)}
    return [name for name in method.Options.model_fields if name in declared]


def read_method(method: type[Encoding], given: Mapping[str, Any]) -> Method:
    """Raises OptionError."""
    names = option_names(method)
    for key in given:
        if key not in names:
            hint = suggest(key, names) if names else "this method has none"
            raise OptionError(key, f"unknown option; {hint}")
    try:
        options = method.Options.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        problem = first["msg"].replace("Input should be", "must be")
        raise OptionError(".".join(map(str, first["loc"][:1])), problem) from error
    own = {name: getattr(options, name) for name in names}
    return Method(WindowWithSinks if method is Window and own["sinks"] else method, own)


def check_fit(method: Method, sizes: Sizes) -> None:
    """Raises OptionError for options that can't work at this training length."""
    if method.cls is not SelfExtend or method.options["group"]:
        return
    if (method.options["near"] or 1) > sizes.max_distance:
        problem = f"self_extend needs a `near` below the training length, {sizes.train_length}"
        raise OptionError("", problem)


def applies(method: type[Encoding], cls: type[Encoding], options: Any, layers: int) -> bool:
    """Whether the method would change an encoding of this class, or any part of such a mix."""
    plans = plan_layers(cls, options, layers)
    on_weights = not hooks_of(method, target_of(method)).isdisjoint(WEIGHT_HOOKS)
    if (on_weights or method.attention_window is not None) and not attends(plans):
        return False
    parts = options.parts if issubclass(cls, Mix) else []
    suited = [part for part in parts if _suits(method, part.cls, options)]
    if on_weights and target_of(method) is not Encoding:
        # Where attention is replaced, that part would get only half of the method.
        replaced = [plan.layer for plan in plans if not plan.attends]
        if any(in_layer(part.options, layer) for part in suited for layer in replaced):
            return False
    return bool(suited) or _suits(method, cls, options)


def built_in_methods(cls: type[Encoding], options: Any, layers: int) -> list[str]:
    """The names of those that apply."""
    return [name for name, method in METHODS.items() if applies(method, cls, options, layers)]


def apply_method(
    encoding: Encoding,
    method: str | type[Encoding],
    length: int,
    options: Mapping[str, Any] | None = None,
    trained_length: int | None = None,
) -> Encoding:
    """A copy of the encoding under the method, for a test of this length."""
    name = method if isinstance(method, str) else method.__name__
    if isinstance(method, str):
        if method not in METHODS:
            raise InputError(f"unknown method '{name}'; {suggest(name, METHODS)}")
        method = METHODS[method]
    if not isinstance(length, Integral) or length < 1:
        raise InputError(f"length: expected a whole number of at least 1, not {length!r}")
    method, own_options = read_method(method, options or {})
    check_fit(Method(method, own_options), encoding.sizes)
    if not applies(method, type(encoding), encoding.options, encoding.sizes.layers):
        raise InputError(f"{name} does not apply to this {type(encoding).__name__}")
    if method is not Window and any(hasattr(part, "test_length") for part in encoding.modules()):
        raise InputError(f"this encoding is under a method already; apply {name} to the plain one")

    copy = deepcopy(encoding)
    if target_of(method) is Encoding:
        # It also reaches the layers in which the encoding does nothing.
        changed = {copy, *(plan.encoding for plan in layer_plans(copy))}
    else:
        changed = {part for part in copy.modules() if _suits(method, type(part), copy.options)}
    before = {part: layer_plans(part) for part in copy.modules() if part in changed}
    for part in changed:
        _hand_over(part, method, own_options)
        part.trained_length = trained_length or encoding.sizes.train_length
        # A window may go over the method that a run was trained under, which keeps its length.
        vars(part).setdefault("test_length", length)
    for part, plans in before.items():
        part.plans = tuple(
            _under(method, plan) if plan.encoding in changed else plan for plan in plans
        )
    if copy not in changed:  # a mix, whose plans follow from its parts'
        copy.plans = ()
    layer_plans(copy)
    return copy


def _suits(method: type[Encoding], kind: Any, options: Any) -> bool:
    """`options` are the whole encoding's, since the parts of a mix share their positions."""
    return issubclass(kind, target_of(method)) and method.applies_to(kind, options)


def _hand_over(trained: Encoding, method: type[Encoding], options: dict[str, Any]) -> None:
    # A built-in method keeps its options apart, since a plug-in may have one of the same name.
    if method in (*METHODS.values(), WindowWithSinks):
        trained.method_options = getattr(trained, "method_options", {}) | options
    elif shared := options.keys() & vars(trained.options).keys():
        raise InputError(
            f"{method.__name__} and {type(trained).__name__} both have an option "
            f"`{min(shared)}`; rename one"
        )
    else:
        trained.options = trained.options.model_copy(update=options)
    trained.__class__ = _joined(method, type(trained))  # type: ignore[arg-type]


def _under(method: type[Encoding], plan: LayerPlan) -> LayerPlan:
    encoding = plan.encoding
    own = plan_of_hooks(method, target_of(method), encoding.options, plan.layer, encoding)
    return combine([plan, own], encoding).narrowed(encoding.attention_window)


@cache
def _joined(method: Any, trained: Any) -> Any:
    """A class with the method's hooks, whose `super()` reaches the trained encoding's."""
    if issubclass(trained, method):
        return trained
    return method if issubclass(method, trained) else type(method.__name__, (method, trained), {})
