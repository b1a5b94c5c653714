"""Fitting an encoding to a model's sizes."""

from dataclasses import replace
from typing import Any

from posx.config.components import Component
from posx.config.validation import under
from posx.encodings.base import Sizes, common_option
from posx.errors import OptionError, warn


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
        return _fitted(encoding, sizes), sizes


def _fitted(encoding: Component, sizes: Sizes) -> Component:
    options, parts = encoding.options, []
    for index, part in enumerate(encoding.parts):
        with under(f"parts.{index}"):
            parts.append(_fitted(part, sizes))
    if parts:
        options = options.model_copy(update={"parts": parts})
    if options.log_scale and options.fixed_log_scale:
        raise OptionError("fixed_log_scale", "choose this or log_scale, not both")
    if common_option(options, "entmax") and encoding.has("replace_softmax"):
        raise OptionError("entmax", f"{encoding.name} already replaces the softmax")
    _check_layers(encoding, sizes)
    resolved = options.model_copy(update=encoding.cls.resolve(options, sizes))
    return replace(encoding, options=resolved, derived=_derived_defaults(encoding, sizes))


def _check_layers(encoding: Component, sizes: Sizes) -> None:
    if (layers := common_option(encoding.options, "layers")) is None:
        return
    if not layers or not 0 <= layers[0] <= layers[-1] < sizes.layers:
        raise OptionError("layers", f"list some of the model's layers, 0 to {sizes.layers - 1}")
    for part in encoding.parts or [encoding]:
        if part.has("embed") and 0 not in layers:
            raise OptionError("layers", f"{part.name} adds to the embeddings, so include layer 0")
        if part.has("embed") and len(layers) < sizes.layers:
            warn(f"{part.name} adds to the embeddings, which reach all layers despite `layers`")


def _derived_defaults(encoding: Component, sizes: Sizes) -> dict[str, Any]:
    fields = encoding.cls.Options.model_fields
    unset = {key: None for key, spec in fields.items() if spec.default is None}
    return dict(encoding.cls.resolve(encoding.options.model_copy(update=unset), sizes))
