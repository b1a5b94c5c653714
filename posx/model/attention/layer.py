"""Attention as a module, for posx's own transformer and for anyone else's."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from posx.config.components import encoding_from
from posx.encodings.base import Encoding, causal_conv
from posx.encodings.plan import LayerPlan, attends, layer_plans, refuse_ignored
from posx.encodings.positions import require_none_drawn
from posx.errors import InputError
from posx.model.attention.cache import Cache, NewTokens, Step
from posx.model.attention.own_tables import (
    OtherLayers,
    bucket_ranges,
    freeze_unused,
    require_same_ranges,
)
from posx.model.attention.steps import attend_heads, before_sublayer, embedded, require, tail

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

        return new.run_local(Step(self, "canon", None, _CANON_TAPS - 1), mix, x)


class Heads(nn.Module):
    """The parameters of an attention layer, apart from its encoding's."""

    def _add_parameters(
        self,
        width: int,
        heads: int,
        kv_heads: int,
        head_width: int,
        plan: LayerPlan,
        *,
        qk_norm: bool,
        canon: bool,
        gate: bool,
        sink: bool,
    ) -> None:
        self.head_width = head_width
        self.qk_norm = qk_norm
        inner = heads * head_width
        widths = [inner, kv_heads * head_width, kv_heads * head_width]
        self.query, self.key, self.value = (nn.Linear(width, n, bias=False) for n in widths)
        self.output = nn.Linear(inner, width, bias=False)
        self.canon = nn.ModuleList(map(Canon, [width, *widths])) if canon else None
        self.gate = nn.Linear(width, inner, bias=False) if gate else None
        self.sink = nn.Parameter(torch.zeros(heads)) if sink and plan.attends else None

    def extra_repr(self) -> str:
        return f"head_width={self.head_width}, qk_norm={self.qk_norm}"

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

    encoding: Encoding
    width: int
    heads: int
    layer: int
    dropout: float
    embed_input: bool

    max_distances: Tensor | None

    def __init__(
        self,
        width: int,
        heads: int,
        encoding: Any = "rope",
        train_length: int | None = None,
        *,
        kv_heads: int | None = None,
        head_width: int | None = None,
        dropout: float = 0,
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
        _require_sizes(width, heads, kv_heads, head_width, layer)
        if not isinstance(dropout, Real) or not 0 <= dropout < 1:
            raise InputError(f"dropout: expected a share from 0 to below 1, not {dropout!r}")
        self.width = width
        self.heads = heads
        self.layer = layer
        self.dropout = float(dropout)
        self.embed_input = embed_input
        self._other_layers: OtherLayers | None = None
        if isinstance(encoding, Encoding):
            _require_as_built(encoding, train_length, separators)
            self.head_width = head_width or encoding.sizes.head_width
            self.encoding = encoding
            freeze_unused(encoding, layer)
        else:
            if head_width is None and width % heads:
                raise InputError(f"heads: {heads} does not divide width {width}; give head_width")
            self.head_width = head_width or width // heads
            self.encoding = self._own_encoding(encoding, train_length, separators)
            self._other_layers = OtherLayers.removed_from(self.encoding, layer)
        self.register_buffer("max_distances", bucket_ranges(self.encoding))
        plans = layer_plans(self.encoding)
        refuse_ignored(plans, sink)
        if dropout and not attends(plans):
            raise InputError("dropout: this encoding replaces attention, so it has no weights")
        options = {"qk_norm": qk_norm, "canon": canon, "gate": gate, "sink": sink}
        self._add_parameters(width, heads, kv_heads, self.head_width, plans[layer], **options)

    def _own_encoding(
        self, spec: Any, train_length: int | None, separators: Sequence[int]
    ) -> Encoding:
        if train_length is None:
            raise InputError("train_length: give the longest length that the model will train at")
        component, sizes = encoding_from(
            spec,
            width=self.width,
            heads=self.heads,
            head_width=self.head_width,
            layers=_layers_named(spec, self.layer),
            train_length=train_length,
            separators=tuple(separators),
        )
        return component.cls(component.options, sizes)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "encoding":
            self._require_fit(value)
            layer_plans(value)  # now, since torch.compile can't trace the planning
        super().__setattr__(name, value)

    def _require_fit(self, encoding: Any) -> None:
        if not isinstance(encoding, Encoding):
            raise InputError(f"expected an encoding from posx.build_encoding, not {encoding!r}")
        sizes = encoding.sizes
        fits = (sizes.width, sizes.heads, sizes.head_width) == (
            self.width,
            self.heads,
            self.head_width,
        )
        if not fits or self.layer >= sizes.layers:
            raise InputError(
                f"this encoding was built for width {sizes.width}, {sizes.heads} heads of "
                f"{sizes.head_width} and {sizes.layers} layers; not width {self.width}, "
                f"{self.heads} heads of {self.head_width} and layer {self.layer}"
            )

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *others: Any) -> None:
        if self._other_layers is not None:
            self._other_layers.remove_from_state(state, f"{prefix}encoding.", self.encoding)
        if self.max_distances is not None and f"{prefix}key.weight" in state:
            key = f"{prefix}max_distances"
            require_same_ranges(state.get(key), self.encoding)
            state[key] = self.max_distances
        super()._load_from_state_dict(state, prefix, *others)

    def forward(
        self,
        x: Tensor,
        *,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
        cache: Cache | None = None,
        tokens: Tensor | None = None,
        documents: Tensor | None = None,
    ) -> Tensor:
        """`mask` [B, T] is False on padding, and each run of one id in `documents` [B, T] is
        attended alone. With a `cache`, the other arguments hold only new tokens.
        """
        new = self._checked(x, NewTokens(positions, tokens, mask, cache), documents)
        return _run(self._attend, x, new, documents)

    def embed(
        self,
        x: Tensor,
        *,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
        cache: Cache | None = None,
        tokens: Tensor | None = None,
        documents: Tensor | None = None,
    ) -> Tensor:
        """The embeddings [B, T, D] with whatever the encoding adds to them."""
        if self.embed_input and self.layer == 0:
            raise InputError("this layer embeds its own input; build it with embed_input=False")
        if self.layer > 0 and self._other_layers is not None:
            raise InputError("only layer 0 has the encoding of the embeddings; call its embed")
        new = self._checked(x, NewTokens(positions, tokens, mask, cache), documents)
        return _run(self._embed, x, new, documents)

    def _embed(self, x: Tensor, new: NewTokens) -> Tensor:
        return embedded(self.encoding, _without_padding(x, new.mask), new, self, within_table=True)

    def _attend(self, x: Tensor, new: NewTokens) -> Tensor:
        x = _without_padding(x, new.mask)
        if self.embed_input and self.layer == 0:
            x = embedded(self.encoding, x, new, self, within_table=True)
        plan = self.encoding.plans[self.layer]
        q, k, v, inputs = self._split_heads(x, plan, new)
        dropout = self.dropout if self.training else 0
        mixed = attend_heads(
            q, k, v, plan, new, self, inputs=inputs, sink=self.sink, dropout=dropout
        )
        return self.output(self._join_heads(mixed, inputs))

    def _checked(self, x: Tensor, new: NewTokens, documents: Tensor | None) -> NewTokens:
        if x.ndim != 3 or x.shape[2] != self.width or not x.numel():
            raise InputError(f"expected x [B, T, {self.width}] with T >= 1, not {list(x.shape)}")
        if new.cache is not None and not isinstance(new.cache, Cache):
            raise InputError(f"expected cache to be a posx.Cache, not {type(new.cache).__name__}")
        if new.cache is not None and documents is not None:
            raise InputError("a cache holds one document in each row; pad them, and pass mask=")
        given = {"positions": new.positions, "tokens": new.tokens, "mask": new.mask}
        for name, values in {**given, "documents": documents}.items():
            if values is not None:
                _require_by_token(name, values, x, new.cache is not None)
        if new.positions is None:
            require_none_drawn(self.encoding.options, self.training)
        else:
            new.positions = new.positions.long()
        if new.mask is not None and new.mask.dtype != torch.bool:
            problem = "expected mask to be true or false; to pack documents, pass documents="
            require((new.mask == 0) | (new.mask == 1), problem)
            new.mask = new.mask.bool()
        return new


def _run(
    work: Callable[[Tensor, NewTokens], Tensor], x: Tensor, new: NewTokens, documents: Tensor | None
) -> Tensor:
    if documents is not None:
        return _untraced(_by_document, recursive=False)(work, x, new, documents)
    if new.cache is not None:
        return _untraced(work)(x, new)
    return work(x, new)


def _untraced(function: Callable, recursive: bool = True) -> Callable:
    """For code whose shapes follow the data, where torch.compile would make a graph each time.

    As a decorator, `disable` would import the compiler, which takes seconds.
    """
    if torch.compiler.is_compiling():
        return torch.compiler.disable(function, recursive)
    return function


def _without_padding(x: Tensor, mask: Tensor | None) -> Tensor:
    """So that a NaN there reaches no real token, and no gradient either."""
    return x if mask is None else torch.where(mask[..., None], x, 0)


def _by_document(
    run: Callable[[Tensor, NewTokens], Tensor],
    x: Tensor,
    new: NewTokens,
    documents: Tensor,
) -> Tensor:
    """x [B, T, D] -> the same, with each document as an example of its own."""
    shape = x.shape[:2]
    flat = x.flatten(0, 1)
    given = [
        None if ids is None else ids.expand(shape).flatten() for ids in (new.positions, new.tokens)
    ]
    outputs = []
    filled = []
    for places, real in _document_batches(documents, new.mask):
        positions, tokens = (None if ids is None else ids[places] for ids in given)
        examples = flat.index_select(0, places.flatten()).view(*places.shape, -1)
        out = run(examples, NewTokens(positions, tokens))
        outputs.append(out.flatten(0, 1).index_select(0, real))
        filled.append(places.flatten()[real])
    if not outputs:  # all is padding
        return run(x, new)
    out = torch.cat(outputs)
    return out.new_zeros(flat.shape).index_copy_(0, torch.cat(filled), out).view(x.shape)


def _document_batches(documents: Tensor, mask: Tensor | None) -> Iterator[tuple[Tensor, Tensor]]:
    """Batches of documents of like length, so that padding them at most doubles the tokens.

    Each has its tokens' places [N, n] in the flattened input, where a document that has ended
    repeats its last, and the indices [m] of those that are no such repeats.
    """
    places = torch.arange(documents.numel(), device=documents.device)
    if mask is not None:
        places = places[mask.flatten()]
    ids = documents.flatten()[places]
    rows = places // documents.shape[1]
    begins = torch.ones_like(places, dtype=torch.bool)
    begins[1:] = (ids[1:] != ids[:-1]) | (rows[1:] != rows[:-1])
    starts = begins.nonzero()[:, 0]
    lengths = starts.diff(append=starts.new_tensor([len(places)]))
    while len(starts):
        longest = int(lengths.max())
        chosen = 2 * lengths > longest
        steps = torch.arange(longest, device=places.device)
        last = lengths[chosen, None] - 1
        real = (steps <= last).flatten().nonzero()[:, 0]
        yield places[starts[chosen, None] + steps.minimum(last)], real
        starts = starts[~chosen]
        lengths = lengths[~chosen]


def _require_by_token(name: str, values: Any, x: Tensor, cached: bool) -> None:
    batch, length = x.shape[:2]
    if not isinstance(values, Tensor):
        raise InputError(f"expected {name} to be a tensor, not {type(values).__name__}")
    shared = name == "positions" and values.shape in ((length,), (1, length))
    if values.shape != (batch, length) and not shared:
        only = ", for the new tokens only" if cached else ""
        raise InputError(f"expected {name} [{batch}, {length}]{only}, not {list(values.shape)}")
    if values.is_floating_point() or (values.dtype == torch.bool and name != "mask"):
        kind = "True on real tokens" if name == "mask" else "whole numbers"
        raise InputError(f"expected {name} to be {kind}, not {values.dtype}")


def _require_sizes(
    width: int, heads: int, kv_heads: int, head_width: int | None, layer: int
) -> None:
    sizes = {"width": width, "heads": heads, "kv_heads": kv_heads}
    if head_width is not None:
        sizes["head_width"] = head_width
    for name, size in sizes.items():
        if not isinstance(size, Integral) or size < 1:
            raise InputError(f"{name}: expected a whole number of at least 1, not {size!r}")
    if heads % kv_heads:
        raise InputError(f"kv_heads: {kv_heads} does not divide the {heads} heads")
    if not isinstance(layer, Integral) or layer < 0:
        raise InputError(f"layer: layers count from 0, not {layer!r}")


def _require_as_built(
    encoding: Encoding, train_length: int | None, separators: Sequence[int]
) -> None:
    same_length = train_length in (None, encoding.sizes.train_length)
    if not same_length or tuple(separators) not in ((), encoding.sizes.separators):
        raise InputError(
            "give train_length and separators to build_encoding, for a shared encoding"
        )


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
