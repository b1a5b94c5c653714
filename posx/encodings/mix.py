import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic import Field
from torch import Tensor, nn

from posx.encodings.base import LAYER_HOOKS, NO_OPTIONS, Block, Encoding, Sizes, State
from posx.encodings.cope import CoPE
from posx.encodings.gated_delta import GatedDelta
from posx.encodings.path import PaTH
from posx.encodings.pope import PoPE
from posx.encodings.positions import stay_in_trained_range
from posx.encodings.shaw import Shaw
from posx.encodings.xl import TransformerXL
from posx.errors import InputError, OptionError

_READ_HEADS = (CoPE, PaTH, PoPE, Shaw, TransformerXL)


class Mix(Encoding):
    """Several encodings at once, each in its own layers or in all."""

    class Options(Encoding.Options):
        # As written at first. The config loader then gives each a `cls` and its `options`.
        parts: list[Any] = Field(default_factory=list, exclude=True)

    def __init__(self, options: Options, sizes: Sizes) -> None:
        super().__init__(options, sizes)
        parts = [part.cls(part.options, sizes) for part in options.parts]
        self.parts: Any = nn.ModuleList(parts)
        placed = [part for part in parts if part.point]
        self.point = placed[0].point if placed else None
        self.relative = all(part.relative for part in placed)
        self.learned = any(part.learned for part in parts)
        self.shift_exception = "; ".join(filter(None, (part.shift_exception for part in parts)))
        self.extensions = tuple(dict.fromkeys(m for part in parts for m in part.extensions))

    @classmethod
    def resolve(cls, options: Options, sizes: Sizes) -> dict[str, Any]:
        whole = cls.outline(options, sizes)
        for layer in range(sizes.layers):
            here = [member.at_layer(layer) for member in whole.parts]
            rivals = {
                "replace q.k": [e.overrides("replace_product") for e in here],
                "replace attention": [e.overrides("replace_attention") for e in here],
                "replace the softmax": [
                    e.overrides("replace_softmax") or e.uses_entmax for e in (whole, *here)
                ],
                "scale by log length": [e.log_scale is not None for e in (whole, *here)],
            }
            widening = any(isinstance(e, PoPE) for e in here)
            reading = [e for e in here if isinstance(e, _READ_HEADS)]
            if not isinstance(whole.at_layer(layer), _Together):
                continue
            recurrent = any(isinstance(e, GatedDelta) for e in here)
            if recurrent and any(e.overrides("query_key") for e in here):
                problem = f"gated_delta makes its own q and k in layer {layer}"
                raise OptionError("parts", f"{problem}; keep the others out of it with `layers`")
            if widening and len(reading) > 1:
                problem = f"PoPE widens q and k, so it can't share layer {layer} with their readers"
                raise OptionError("parts", problem)
            for what, claims in rivals.items():
                if sum(map(bool, claims)) > 1:
                    raise OptionError("parts", f"in layer {layer}, only one of them can {what}")
        return {}

    @classmethod
    def outline(cls, options: Options, sizes: Sizes) -> Any:
        empty: Any = super().outline(options, sizes)
        empty.parts = [part.cls.outline(part.options, sizes) for part in options.parts]
        return empty

    @classmethod
    def applicable_extensions(cls, options: Options) -> tuple[str, ...]:
        offered = (
            m for part in options.parts for m in part.cls.applicable_extensions(part.options)
        )
        return () if stay_in_trained_range(options) else tuple(dict.fromkeys(offered))

    @classmethod
    def parameter_count(cls, options: Options, sizes: Sizes) -> int:
        return sum(part.cls.parameter_count(part.options, sizes) for part in options.parts)

    def overrides(self, hook: str) -> bool:
        if hook.startswith("embed") and getattr(type(self), hook) is getattr(Mix, hook):
            return any(part.overrides(hook) for part in self.parts)
        return super().overrides(hook)

    def embed(self, x: Tensor, positions: Tensor) -> Tensor:
        for part in self.parts:
            x = part.embed(x, positions)
        return x

    def embed_tokens(self, x: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:
        if type(self).embed is not Mix.embed:  # under a test-time method
            return self.embed(x, positions)
        for part in self.parts:
            x = part.embed_tokens(x, positions, tokens)
        return x

    @property
    def cache_lookback(self) -> int | None:  # type: ignore[override]
        return _lookback([part for part in self.parts if part.overrides("embed")])

    def at_layer(self, layer: int) -> Encoding:
        if (own := super().at_layer(layer)) is not self:
            return own
        return _Together(self, [part.at_layer(layer) for part in self.parts])

    def load_parent_state(self, state: dict[str, Tensor]) -> None:
        for index, part in enumerate(self.parts):
            prefix = f"parts.{index}."
            own = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
            part.load_parent_state(own)
        grown = {key: value for key, value in self.state_dict().items() if key != "log_scale"}
        super().load_parent_state({**state, **grown})


def _lookback(parts: Sequence[Encoding]) -> int | None:
    """One part may read what another has already mixed."""
    each = [part.cache_lookback for part in parts]
    return None if None in each else sum(filter(None, each))


class _Together(Encoding):
    """A mix in one layer. Changes to q, k and logits apply in order, and added terms add up."""

    def __init__(self, mix: Mix, parts: Sequence[Encoding]) -> None:
        super().__init__(NO_OPTIONS, mix.sizes)
        self._having = {
            hook: [(n, part) for n, part in enumerate(parts) if part.overrides(hook)]
            for hook in (*LAYER_HOOKS, "sparse_score")
        }
        every = [mix, *parts]
        self.attention_window = min(filter(None, (e.attention_window for e in every)), default=None)
        self.uses_entmax = any(e.uses_entmax for e in every)
        self.logit_noise_std = math.hypot(*(e.logit_noise_std for e in every))
        self.training = mix.training
        self.log_scale = next((e.log_scale for e in every if e.log_scale is not None), None)
        self.cache_lookback = _lookback(self._parts(*LAYER_HOOKS))
        self.turns_keys_once = all(part.turns_keys_once for part in parts)
        self.distance_only = all(part.distance_only for part in self._parts("score"))
        reaches = [part.constant_past for part in self._parts("score", "value")]
        self.constant_past = None if None in reaches else max(filter(None, reaches), default=None)

    def overrides(self, hook: str) -> bool:
        # A test-time method's hooks count too.
        changed = getattr(type(self), hook) is not getattr(_Together, hook)
        return changed or bool(self._having.get(hook))

    def before_sublayer(self, x: Tensor, layer: int, sublayer: str) -> Tensor:
        for part in self._parts("before_sublayer"):
            x = part.before_sublayer(x, layer, sublayer)
        return x

    def query_key(self, block: Block) -> tuple[Tensor, Tensor]:
        for part in self._parts("query_key"):
            q, k = part.query_key(block)
            block = replace(block, q=q, k=k)
        return block.q, block.k

    def prepare(self, block: Block) -> dict[int, Any]:
        return {n: part.prepare(block) for n, part in self._having["prepare"]}

    def replace_product(self, block: Block) -> Tensor:
        found = [part.replace_product(own) for part, own in self._each("replace_product", block)]
        if len(found) > 1:
            raise InputError(f"in layer {block.layer} of this mix, two parts replace q.k")
        return found[0] if found else super().replace_product(block)

    def score(self, block: Block) -> Tensor | None:
        return _total([part.score(own) for part, own in self._each("score", block)])

    def adjust_logits(self, block: Block, logits: Tensor) -> Tensor:
        for part, own in self._each("adjust_logits", block):
            logits = part.adjust_logits(own, logits)
        return logits

    def replace_softmax(self, block: Block, logits: Tensor) -> Tensor:
        for part, own in self._each("replace_softmax", block):
            return part.replace_softmax(own, logits)
        return super().replace_softmax(block, logits)

    def value(self, block: Block, weights: Tensor) -> Tensor | None:
        return _total([part.value(own, weights) for part, own in self._each("value", block)])

    def replace_attention(self, block: Block) -> Tensor:
        ((part, own),) = self._each("replace_attention", block)
        return part.replace_attention(own)

    def advance_state(self, block: Block, state: State | None) -> tuple[Tensor, State]:
        ((part, own),) = self._each("advance_state", block)
        return part.advance_state(own, state)

    def adjust_output(self, block: Block, output: Tensor) -> Tensor:
        for part, own in self._each("adjust_output", block):
            output = part.adjust_output(own, output)
        return output

    def sparse_score(self, block: Block) -> tuple[Tensor, Tensor] | None:
        biased = self._each("score", block)
        return biased[0][0].sparse_score(biased[0][1]) if len(biased) == 1 else None

    def far_product(self, block: Block) -> tuple[int, Tensor, Tensor] | None:
        found = self._each("replace_product", block)
        return found[0][0].far_product(found[0][1]) if len(found) == 1 else None

    def _parts(self, *hooks: str) -> list[Encoding]:
        return list({n: part for hook in hooks for n, part in self._having[hook]}.values())

    def _each(self, hook: str, block: Block) -> list[tuple[Encoding, Block]]:
        """The parts that have this hook, each with what its own `prepare` gave."""
        prepared = block.prepared or {}
        return [(p, replace(block, prepared=prepared.get(n))) for n, p in self._having[hook]]


def _total(terms: list[Tensor | None]) -> Tensor | None:
    given = [term for term in terms if term is not None]
    return sum(given[1:], given[0]) if given else None
