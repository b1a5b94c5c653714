"""Attention as a module, for posx's own transformer and for anyone else's."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from posx.config.components import encoding_from
from posx.encodings.base import Block, Encoding, causal_conv
from posx.encodings.learned import Learned
from posx.encodings.positions import require_none_drawn
from posx.errors import InputError
from posx.model.attention.cache import Cache, NewTokens
from posx.model.attention.decoding import attend_with_memory
from posx.model.attention.dispatch import attend_block
from posx.model.attention.reference import opened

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


class Attention(nn.Module):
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
        _check_sizes(width, heads, kv_heads, layer)
        self.encoding = _encoding_for(encoding, width, heads, layer, train_length, separators)
        own = self.encoding.at_layer(layer)
        self.encoding.check_layers(sink)
        self.width, self.head_width, self.layer = width, width // heads, layer
        self.qk_norm, self.embed_input = qk_norm, embed_input
        widths = [width, *[kv_heads * self.head_width] * 2]
        self.query, self.key, self.value = (nn.Linear(width, n, bias=False) for n in widths)
        self.output = nn.Linear(width, width, bias=False)
        self.canon = nn.ModuleList(map(Canon, [width, *widths])) if canon else None
        self.gate = nn.Linear(width, width, bias=False) if gate else None
        has_sink = sink and not own.overrides("replace_attention")
        self.sink = nn.Parameter(torch.zeros(heads)) if has_sink else None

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
        new = self._checked(x, positions, tokens, mask, cache)
        if new.mask is not None:  # so that a NaN in the padding reaches no gradient either
            x = x.masked_fill(~new.mask[..., None], 0)
        if self.embed_input and self.layer == 0:
            x = embedded(self.encoding, x, new, self, within_table=True)
        own = self.encoding.at_layer(self.layer)
        mixed = self.mix(*self.split_heads(x, own, new), partial(self.attend, own, new), new)
        return self.output(mixed)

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
        new = self._checked(x, positions, tokens, mask, cache)
        return embedded(self.encoding, x, new, self, within_table=True)

    def split_heads(
        self, x: Tensor, own: Encoding, new: NewTokens, last: int | None = None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """[B, T, D] -> q [B, H, last, d], k and v [B, G, T, d], and the input that gave them."""
        x = self.before_sublayer(x, own, new, "attention")
        if self.canon is None:
            return *self.as_heads(self.query(tail(x, last)), self.key(x), self.value(x)), x
        x = self.canon[0](x, new)
        projections = zip(self.canon[1:], (self.query, self.key, self.value), strict=True)  # type: ignore[call-overload]
        q, k, v = (canon(linear(x), new) for canon, linear in projections)
        return *self.as_heads(tail(q, last), k, v), x

    def as_heads(self, *parts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = (part.unflatten(-1, (-1, self.head_width)).transpose(1, 2) for part in parts)
        if self.qk_norm:
            q, k = (F.rms_norm(part, part.shape[-1:]).to(v.dtype) for part in (q, k))
        return q, k, v

    def before_sublayer(self, x: Tensor, own: Encoding, new: NewTokens, sublayer: str) -> Tensor:
        if not own.overrides("before_sublayer"):
            return x

        def hook(x: Tensor) -> Tensor:
            return own.before_sublayer(x, self.layer, sublayer)

        return new.run_local(self, f"before {sublayer}", hook, x, own.cache_lookback)

    def mix(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        inputs: Tensor,
        attention: Callable[..., Tensor],
        new: NewTokens,
    ) -> Tensor:
        """[B, Q, D], before the output projection."""
        mixed = attention(q, k, v, inputs=inputs, tokens=new.tokens, sink=self.sink)
        mixed = mixed.transpose(1, 2).flatten(2)
        if self.gate is None:
            return mixed
        return mixed * self.gate(tail(inputs, q.shape[2])).sigmoid()

    def attend(
        self,
        own: Encoding,
        new: NewTokens,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        inputs: Tensor,
        block_size: int | None = None,
        **_: Any,
    ) -> Tensor:
        """[B, H, Q, d]"""

        def unpadded(new: NewTokens, q: Tensor, k: Tensor, v: Tensor, inputs: Tensor) -> Tensor:
            count = k.shape[2]
            ids, spans = (
                new.position_ids(q, count),
                (slice(count - q.shape[2], count), slice(0, count)),
            )
            block = Block(
                self.layer,
                q,
                k,
                ids.view(-1, count),
                *spans,
                inputs,
                None,
                v,
                new.tokens,
                self.sink,
            )
            if new.memory is None:
                return attend_block(opened(block, own), own, new.consecutive, block_size)
            return attend_with_memory(block, own, new, block_size)

        if new.mask is None and new.cache is None:
            return unpadded(new, q, k, v, inputs)

        def by_token(new: NewTokens, inputs: Tensor, *heads: Tensor) -> Tensor:
            q, k, v = (x.transpose(1, 2) for x in heads)
            return unpadded(new, q, k, v, inputs).transpose(1, 2).flatten(2)

        heads = (x.transpose(1, 2) for x in (q, k, v))
        mixed = new.run(self, "attention", by_token, inputs, *heads)
        return mixed.unflatten(-1, (q.shape[1], -1)).transpose(1, 2)

    def _checked(
        self,
        x: Tensor,
        positions: Tensor | None,
        tokens: Tensor | None,
        mask: Tensor | None,
        cache: Cache | None,
    ) -> NewTokens:
        if x.ndim != 3 or x.shape[2] != self.width or not x.shape[1]:
            raise InputError(f"expected x [B, T, {self.width}] with T >= 1, not {list(x.shape)}")
        batch, length = x.shape[:2]
        for name, given in (("positions", positions), ("tokens", tokens), ("mask", mask)):
            if given is None:
                continue
            shared = name == "positions" and given.shape in ((length,), (1, length))
            if given.shape != (batch, length) and not shared:
                only = ", for the new tokens only" if cache else ""
                raise InputError(
                    f"expected {name} [{batch}, {length}]{only}, not {list(given.shape)}"
                )
            if given.is_floating_point():
                kind = "True on real tokens" if name == "mask" else "whole numbers"
                raise InputError(f"expected {name} to be {kind}, not {given.dtype}")
        if not isinstance(cache, Cache | None):
            raise InputError(f"expected cache to be a posx.Cache, not {type(cache).__name__}")
        if positions is None:
            require_none_drawn(self.encoding.options, self.training)
        ids = None if positions is None else positions.long()
        return NewTokens(ids, tokens, None if mask is None else mask.bool(), cache)


def embedded(
    encoding: Encoding, x: Tensor, new: NewTokens, owner: nn.Module, within_table: bool = False
) -> Tensor:
    """[B, T, D] -> the same. `within_table` refuses positions that a table has no row for."""
    if not encoding.overrides("embed"):
        return x
    if new.tokens is None and encoding.overrides("embed_tokens"):
        raise InputError(f"{type(encoding).__name__} reads the tokens: pass tokens=[B, T]")

    def step(part: NewTokens, x: Tensor) -> Tensor:
        count, keep = x.shape[1], encoding.cache_lookback
        if within_table:
            ids = part.position_ids(x, count)
            # Without a cache, the padding is still there, after the real tokens.
            if new.mask is not None and new.cache is None:
                ids = ids * (torch.arange(count, device=x.device) < new.mask.sum(1, keepdim=True))
            _require_rows(encoding, ids)
        ids, whole = part.position_ids(x, count, keep), part.with_earlier("x", x, keep)
        if (tokens := part.tokens_with_earlier(keep)) is None:
            return tail(encoding.embed(whole, ids), count)
        return tail(encoding.embed_tokens(whole, ids, tokens), count)

    return new.run(owner, "embed", step, x)


def tail(x: Tensor, last: int | None) -> Tensor:
    """[B, T, ...] -> [B, last, ...]"""
    return x if last is None or last == x.shape[1] else x[:, -last:].contiguous()


def _require_rows(encoding: Encoding, ids: Tensor) -> None:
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


def _check_sizes(width: int, heads: int, kv_heads: int, layer: int) -> None:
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
