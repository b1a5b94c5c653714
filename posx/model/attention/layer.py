"""Attention as a module, for posx's own transformer and for anyone else's."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from posx.encodings.base import Encoding, causal_conv
from posx.encodings.positions import require_none_drawn
from posx.errors import InputError
from posx.model.attention import checks
from posx.model.attention.cache import Cache, NewTokens
from posx.model.attention.decoding import attend_with_memory
from posx.model.attention.dispatch import attend_block
from posx.model.attention.reference import opened, whole_block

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
        checks.require_sizes(width, heads, kv_heads, layer)
        self.encoding = checks.encoding_for(encoding, width, heads, layer, train_length, separators)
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
        new = self._checked(x, NewTokens(positions, tokens, mask, cache))
        if new.mask is not None:  # so that a NaN in the padding reaches no gradient either
            x = x.masked_fill(~new.mask[..., None], 0)
        if self.embed_input and self.layer == 0:
            x = embedded(self.encoding, x, new, self, within_table=True)
        own = self.encoding.at_layer(self.layer)
        mixed = self._mix(*self._split_heads(x, own, new), partial(self._attend, own, new), new)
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
        new = self._checked(x, NewTokens(positions, tokens, mask, cache))
        return embedded(self.encoding, x, new, self, within_table=True)

    def _checked(self, x: Tensor, new: NewTokens) -> NewTokens:
        if new.positions is None:
            require_none_drawn(self.encoding.options, self.training)
        return checks.checked_tokens(self.width, x, new)

    def _split_heads(
        self, x: Tensor, own: Encoding, new: NewTokens, last: int | None = None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """[B, T, D] -> q [B, H, last, d], k and v [B, G, T, d], and the input that gave them."""
        x = self._before_sublayer(x, own, new, "attention")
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

    def _before_sublayer(self, x: Tensor, own: Encoding, new: NewTokens, sublayer: str) -> Tensor:
        if not own.overrides("before_sublayer"):
            return x

        def hook(x: Tensor) -> Tensor:
            return own.before_sublayer(x, self.layer, sublayer)

        return new.run_local(self, f"before {sublayer}", hook, x, own.cache_lookback)

    def _mix(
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

    def _attend(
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
            given = {"inputs": inputs, "v": v, "tokens": new.tokens, "sink": self.sink}
            block = whole_block(q, k, self.layer, new.position_ids(q, k.shape[2]), **given)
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
            checks.require_rows(encoding, ids)
        ids, whole = part.position_ids(x, count, keep), part.with_earlier("x", x, keep)
        if (tokens := part.tokens_with_earlier(keep)) is None:
            return tail(encoding.embed(whole, ids), count)
        return tail(encoding.embed_tokens(whole, ids, tokens), count)

    return new.run(owner, "embed", step, x)


def tail(x: Tensor, last: int | None) -> Tensor:
    """[B, T, ...] -> [B, last, ...]"""
    return x if last is None or last == x.shape[1] else x[:, -last:].contiguous()
