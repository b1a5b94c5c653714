"""Attention as a module, for posx's own transformer and for anyone else's."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from posx.config.components import encoding_from
from posx.encodings.base import Encoding, causal_conv
from posx.encodings.plan import LayerPlan, layer_plans, refuse_ignored
from posx.encodings.positions import require_none_drawn
from posx.errors import InputError
from posx.model.attention.cache import Cache, NewTokens
from posx.model.attention.steps import attend_heads, before_sublayer, embedded, tail

_CANON_TAPS = 4


class Canon(nn.Module):
    """Adds a causal depthwise convolution (Allen-Zhu 2025, Physics of Language Models 4.1)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        # Not a matrix, so that Muon and weight decay leave it alone.
        self.taps = nn.Parameter(torch.empty(_CANON_TAPS, 1, width).uniform_(-0.5, 0.5))

    def forward(self, x: Tensor, new: NewTokens) -> Tensor:
        """[B, T, C] -> the same."""

        def mix(x: Tensor) -> Tensor:
            return x + causal_conv(x, self.taps[:, 0].to(x.dtype))

        return new.run_local(self, "canon", mix, x, _CANON_TAPS - 1)


class Heads(nn.Module):
    """The parameters of an attention layer, apart from its encoding's."""

    def _add_parameters(
        self,
        width: int,
        heads: int,
        kv_heads: int,
        plan: LayerPlan,
        *,
        qk_norm: bool,
        canon: bool,
        gate: bool,
        sink: bool,
    ) -> None:
        self.head_width = width // heads
        self.qk_norm = qk_norm
        widths = [width, kv_heads * self.head_width, kv_heads * self.head_width]
        self.query, self.key, self.value = (nn.Linear(width, n, bias=False) for n in widths)
        self.output = nn.Linear(width, width, bias=False)
        self.canon = nn.ModuleList(map(Canon, [width, *widths])) if canon else None
        self.gate = nn.Linear(width, width, bias=False) if gate else None
        self.sink = nn.Parameter(torch.zeros(heads)) if sink and plan.attends else None

    def _split_heads(
        self, x: Tensor, plan: LayerPlan, new: NewTokens, last: int | None = None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """[B, T, D] -> q [B, H, last, d], k and v [B, G, T, d], and the input that gave them."""
        x = before_sublayer(x, plan, new, self, "attention")
        if self.canon is None:
            return *self._as_heads(self.query(tail(x, last)), self.key(x), self.value(x)), x
        x = self.canon[0](x, new)
        projections = zip(self.canon[1:], (self.query, self.key, self.value), strict=True)
        q, k, v = (canon(linear(x), new) for canon, linear in projections)
        return *self._as_heads(tail(q, last), k, v), x

    def _as_heads(self, *parts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = (part.unflatten(-1, (-1, self.head_width)).transpose(1, 2) for part in parts)
        if self.qk_norm:
            q, k = (F.rms_norm(part, part.shape[-1:]).to(v.dtype) for part in (q, k))
        return q, k, v

    def _join_heads(self, mixed: Tensor, inputs: Tensor) -> Tensor:
        """[B, H, Q, d] -> [B, Q, H * d], before the output projection."""
        mixed = mixed.transpose(1, 2).flatten(2)
        if self.gate is None:
            return mixed
        return mixed * self.gate(tail(inputs, mixed.shape[1])).sigmoid()


class Attention(Heads):
    """Causal self-attention under any encoding, from [B, T, D] to [B, T, D].

    `encoding` is what a config's `encoding:` takes, or an `Encoding` that several layers share,
    each with its own `layer`. One that acts on the embeddings is added to the input of layer 0.
    To add it to the residual stream instead, pass `embed_input=False` and call `embed`.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        encoding: Any = "rope",
        train_length: int | None = None,
        *,
        kv_heads: int | None = None,
        layer: int = 0,
        separators: Sequence[int] = (),
        qk_norm: bool = False,
        canon: bool = False,
        gate: bool = False,
        sink: bool = False,
        embed_input: bool = True,
    ) -> None:
        super().__init__()
        kv_heads = heads if kv_heads is None else kv_heads
        _require_sizes(width, heads, kv_heads, layer)
        self.encoding = _encoding_for(encoding, width, heads, layer, train_length, separators)
        plans = layer_plans(self.encoding)
        refuse_ignored(plans, sink)
        self._add_parameters(
            width, heads, kv_heads, plans[layer], qk_norm=qk_norm, canon=canon, gate=gate, sink=sink
        )
        self.width = width
        self.layer = layer
        self.embed_input = embed_input

    def forward(
        self,
        x: Tensor,
        *,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
        cache: Cache | None = None,
        tokens: Tensor | None = None,
    ) -> Tensor:
        """`mask` [B, T] is False on padding. With a `cache`, all of these hold only new tokens."""
        new = self._checked(x, NewTokens(positions, tokens, mask, cache))
        if new.mask is not None:  # so that a NaN in the padding reaches no gradient either
            x = x.masked_fill(~new.mask[..., None], 0)
        if self.embed_input and self.layer == 0:
            x = embedded(self.encoding, x, new, self, within_table=True)
        plan = layer_plans(self.encoding)[self.layer]
        q, k, v, inputs = self._split_heads(x, plan, new)
        mixed = attend_heads(q, k, v, plan, new, self, inputs=inputs, sink=self.sink)
        return self.output(self._join_heads(mixed, inputs))

    def embed(
        self,
        x: Tensor,
        *,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
        cache: Cache | None = None,
        tokens: Tensor | None = None,
    ) -> Tensor:
        """The embeddings [B, T, D] with whatever the encoding adds to them."""
        if self.embed_input and self.layer == 0:
            raise InputError("this layer embeds its own input; build it with embed_input=False")
        new = self._checked(x, NewTokens(positions, tokens, mask, cache))
        return embedded(self.encoding, x, new, self, within_table=True)

    def _checked(self, x: Tensor, new: NewTokens) -> NewTokens:
        if new.positions is None:
            require_none_drawn(self.encoding.options, self.training)
        return _checked_tokens(self.width, x, new)


def _checked_tokens(width: int, x: Tensor, new: NewTokens) -> NewTokens:
    positions = new.positions
    tokens = new.tokens
    mask = new.mask
    cache = new.cache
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


def _require_sizes(width: int, heads: int, kv_heads: int, layer: int) -> None:
    for name, size in (("width", width), ("heads", heads), ("kv_heads", kv_heads)):
        if not isinstance(size, Integral) or size < 1:
            raise InputError(f"{name}: expected a whole number of at least 1, not {size!r}")
    if width % heads:
        raise InputError(f"heads: {heads} does not divide width {width}")
    if heads % kv_heads:
        raise InputError(f"kv_heads: {kv_heads} does not divide the {heads} heads")
    if layer < 0:
        raise InputError(f"layer: layers count from 0, not {layer}")


def _encoding_for(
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
