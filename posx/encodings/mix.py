from dataclasses import replace
from itertools import permutations
from typing import Any

from pydantic import Field
from torch import Tensor, nn

from posx.encodings.base import Block, Encoding, Sizes, State, hooks_of, in_layer
from posx.encodings.cope import CoPE
from posx.encodings.gated_delta import GatedDelta
from posx.encodings.path import PaTH
from posx.encodings.pope import PoPE
from posx.encodings.shaw import Shaw
from posx.encodings.xl import TransformerXL
from posx.errors import OptionError

_READ_HEADS = (CoPE, PaTH, PoPE, Shaw, TransformerXL)


class Mix(Encoding):
    """Several encodings at once, each in its own layers or in all.

    Changes to q, k and logits apply in order, and added terms add up.
    """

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
        reasons = [part.shift_exception for part in parts]
        if self.reads_rotated_heads(options, sizes):
            reasons.append("one part reads the q and k that another has rotated")
        self.shift_exception = "; ".join(filter(None, reasons))

    @staticmethod
    def reads_rotated_heads(options: Options, sizes: Sizes) -> bool:
        """Then it notices a shift of all positions, even if no part does alone."""
        for layer in options.layers or range(sizes.layers):
            here = [part for part in options.parts if in_layer(part.options, layer)]
            for rotating, other in permutations(here, 2):
                reads = issubclass(other.cls, _READ_HEADS)
                if reads and "query_key" in hooks_of(rotating.cls):
                    return True
        return False

    @classmethod
    def resolve(cls, options: Options, sizes: Sizes) -> dict[str, Any]:
        for layer in options.layers or range(sizes.layers):
            here = [part.cls for part in options.parts if in_layer(part.options, layer)]
            recurrent = any(issubclass(kind, GatedDelta) for kind in here)
            if recurrent and any("query_key" in hooks_of(kind) for kind in here):
                problem = f"gated_delta makes its own q and k in layer {layer}"
                raise OptionError("parts", f"{problem}; keep the others out of it with `layers`")
            readers = [kind for kind in here if issubclass(kind, _READ_HEADS)]
            if len(readers) > 1 and any(issubclass(kind, PoPE) for kind in readers):
                problem = f"PoPE widens q and k, so it can't share layer {layer} with their readers"
                raise OptionError("parts", problem)
        return {}

    def load_parent_state(self, state: dict[str, Tensor]) -> None:
        for index, part in enumerate(self.parts):
            prefix = f"parts.{index}."
            own = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
            part.load_parent_state(own)
        grown = {key: value for key, value in self.state_dict().items() if key != "log_scale"}
        super().load_parent_state({**state, **grown})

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

    def before_sublayer(self, x: Tensor, layer: int, sublayer: str) -> Tensor:
        for part in self._having("before_sublayer", layer):
            x = part.before_sublayer(x, layer, sublayer)
        return x

    def query_key(self, block: Block) -> tuple[Tensor, Tensor]:
        for part in self._having("query_key", block.layer):
            q, k = part.query_key(block)
            block = replace(block, q=q, k=k)
        return block.q, block.k

    def prepare(self, block: Block) -> dict[Encoding, Any]:
        return {part: part.prepare(block) for part in self._having("prepare", block.layer)}

    def replace_product(self, block: Block) -> Tensor:
        for part, own in self._each("replace_product", block):
            return part.replace_product(own)
        return super().replace_product(block)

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
        ((part, own),) = self._each("sparse_score", block)
        return part.sparse_score(own)

    def far_product(self, block: Block) -> tuple[int, Tensor, Tensor] | None:
        ((part, own),) = self._each("far_product", block)
        return part.far_product(own)

    def _having(self, hook: str, layer: int) -> list[Encoding]:
        return [part for part in self.parts if hook in part.plans[layer].hooks]

    def _each(self, hook: str, block: Block) -> list[tuple[Encoding, Block]]:
        """The parts that have this hook, each with what its own `prepare` gave."""
        prepared = block.prepared or {}
        parts = self._having(hook, block.layer)
        return [(part, replace(block, prepared=prepared.get(part))) for part in parts]


def _total(terms: list[Tensor | None]) -> Tensor | None:
    given = [term for term in terms if term is not None]
    return sum(given[1:], given[0]) if given else None
