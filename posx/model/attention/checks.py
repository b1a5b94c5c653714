"""Reading what a user passes to `posx.Attention`, with a message for each slip."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from posx.config.components import encoding_from
from posx.encodings.base import Encoding
from posx.encodings.learned import Learned
from posx.errors import InputError
from posx.model.attention.cache import Cache, NewTokens


def checked_tokens(width: int, x: Tensor, new: NewTokens) -> NewTokens:
    positions, tokens, mask, cache = new.positions, new.tokens, new.mask, new.cache
    if x.ndim != 3 or x.shape[2] != width or not x.shape[1]:
        raise InputError(f"expected x [B, T, {width}] with T >= 1, not {list(x.shape)}")
    batch, length = x.shape[:2]
    for name, given in (("positions", positions), ("tokens", tokens), ("mask", mask)):
        if given is None:
            continue
        shared = name == "positions" and given.shape in ((length,), (1, length))
        if given.shape != (batch, length) and not shared:
            only = ", for the new tokens only" if cache else ""
            raise InputError(f"expected {name} [{batch}, {length}]{only}, not {list(given.shape)}")
        if given.is_floating_point():
            kind = "True on real tokens" if name == "mask" else "whole numbers"
            raise InputError(f"expected {name} to be {kind}, not {given.dtype}")
    if not isinstance(cache, Cache | None):
        raise InputError(f"expected cache to be a posx.Cache, not {type(cache).__name__}")
    ids = None if positions is None else positions.long()
    return NewTokens(ids, tokens, None if mask is None else mask.bool(), cache)


def require_rows(encoding: Encoding, ids: Tensor) -> None:
    for table in encoding.modules():
        if isinstance(table, Learned) and not table.extension:
            last = table.sizes.max_position
            fits = ((ids >= 0) & (ids <= last)).all()
            problem = (
                f"the learned table has positions 0 to {last}, and this input is past them; "
                'raise train_length, or use encoding.extended("interpolate", length)'
            )
            if torch.compiler.is_compiling():
                torch._assert_async(fits, problem)
            elif not fits:
                raise InputError(problem)


def require_sizes(width: int, heads: int, kv_heads: int, layer: int) -> None:
    for name, size in (("width", width), ("heads", heads), ("kv_heads", kv_heads)):
        if not isinstance(size, Integral) or size < 1:
            raise InputError(f"{name}: expected a whole number of at least 1, not {size!r}")
    if width % heads:
        raise InputError(f"heads: {heads} does not divide width {width}")
    if heads % kv_heads:
        raise InputError(f"kv_heads: {kv_heads} does not divide the {heads} heads")
    if layer < 0:
        raise InputError(f"layer: layers count from 0, not {layer}")


def encoding_for(
    given: Any,
    width: int,
    heads: int,
    layer: int,
    train_length: int | None,
    separators: Sequence[int],
) -> Encoding:
    if not isinstance(given, Encoding):
        if train_length is None:
            raise InputError("train_length: give the longest length that the model will train at")
        component, sizes = encoding_from(
            given,
            width=width,
            heads=heads,
            layers=_layers_named(given, layer),
            train_length=train_length,
            separators=tuple(separators),
        )
        return component.cls(component.options, sizes)
    sizes = given.sizes
    if (sizes.width, sizes.heads) != (width, heads) or layer >= sizes.layers:
        raise InputError(
            f"this encoding was built for width {sizes.width}, {sizes.heads} heads and "
            f"{sizes.layers} layers; not width {width}, {heads} heads and layer {layer}"
        )
    if train_length not in (None, sizes.train_length) or tuple(separators) not in (
        (),
        sizes.separators,
    ):
        raise InputError(
            "give train_length and separators to build_encoding, for a shared encoding"
        )
    return given


def _layers_named(spec: Any, layer: int) -> int:
    """How many layers a model has at least, if it has this one and those that `spec` lists."""
    if not isinstance(spec, Mapping):
        return layer + 1
    listed = spec.get("layers") or []
    named = [
        n + 1 for n in (listed if isinstance(listed, Sequence) else [listed]) if isinstance(n, int)
    ]
    return max(
        [layer + 1, *named, *(_layers_named(part, layer) for part in spec.get("parts") or [])]
    )
