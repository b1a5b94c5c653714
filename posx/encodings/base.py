"""The contract of a positional encoding.

Shapes: B examples, H heads, T tokens, Q queries, K keys, D model width, d head width.
`B|1` is a dimension that may be broadcast.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import BeforeValidator, Field
from torch import Tensor, nn

from posx import limits, options
from posx.errors import InputError

if TYPE_CHECKING:
    from posx.encodings.plan import LayerPlan

EMBEDDING_HOOKS = ("embed", "embed_tokens")
REWRITING_HOOKS = ("replace_product", "adjust_logits", "replace_softmax")  # no kernel has these
WEIGHT_HOOKS = ("score", "value", *REWRITING_HOOKS)
LAYER_HOOKS = (
    *("before_sublayer", "query_key", "prepare", *WEIGHT_HOOKS),
    *("replace_attention", "advance_state", "adjust_output"),
)

State = tuple[Tensor, ...]  # of a recurrent layer, each with the batch first


@dataclass(frozen=True)
class Sizes:
    """All that an encoding knows of the model."""

    width: int
    heads: int
    layers: int
    train_length: int
    max_position: int  # the highest position id that training uses
    max_distance: int  # the longest distance, in position ids, that training uses
    separators: tuple[int, ...] = ()  # the tokens at which the task's segments start
    given_head_width: int | None = None

    @property
    def head_width(self) -> int:
        return self.given_head_width or self.width // self.heads


@dataclass(frozen=True, kw_only=True)
class Block:
    """Some queries and keys of one layer. Keys later than a query are masked afterwards."""

    layer: int
    q: Tensor  # [B, H, Q, d]
    k: Tensor  # [B, H, K, d]
    v: Tensor | None = None  # [B, H, K, d]
    queries: slice  # which of the T tokens are this block's queries
    keys: slice
    # These three are of the whole sequence.
    positions: Tensor  # [B|1, T]
    tokens: Tensor | None = None  # [B, T]
    inputs: Tensor | None = None  # [B, T, D], the layer's normalised input
    sink: Tensor | None = None  # [H], a logit that joins each softmax
    dropout: float = 0  # of the weights, which attention applies itself
    prepared: Any = None  # what `prepare` returned for this layer

    @property
    def query_positions(self) -> Tensor:
        """[B|1, 1, Q, 1]"""
        return self.positions[:, None, self.queries, None]

    @property
    def key_positions(self) -> Tensor:
        """[B|1, 1, 1, K]"""
        return self.positions[:, None, None, self.keys]

    @property
    def distance(self) -> Tensor:
        """[B|1, 1, Q, K] integers, from each query back to each key; 0 for a later key."""
        return (self.query_positions - self.key_positions).clamp_min_(0)

    @property
    def tokens_back(self) -> Tensor:
        """[Q, K]: like `distance`, but by token order, and negative for a later key."""
        queries = torch.arange(self.queries.start, self.queries.stop, device=self.q.device)
        keys = torch.arange(self.keys.start, self.keys.stop, device=self.q.device)
        return queries[:, None] - keys

    def part(self, queries: slice, keys: slice) -> "Block":
        """The block of these tokens, which are counted from the start of the sequence."""
        if _same(queries, self.queries) and _same(keys, self.keys):
            return self
        q = self.q[:, :, queries.start - self.queries.start : queries.stop - self.queries.start]
        if _same(keys, self.keys):
            return replace(self, q=q, queries=queries)
        own = slice(keys.start - self.keys.start, keys.stop - self.keys.start)
        v = None if self.v is None else self.v[:, :, own]
        return replace(self, q=q, k=self.k[:, :, own], v=v, queries=queries, keys=keys)


def _same(ours: slice, theirs: slice) -> bool:
    """Comparing the slices themselves would make torch.compile fix their lengths."""
    return ours.start == theirs.start and ours.stop == theirs.stop


def _read_layers(given: Any) -> Any:
    listed = [given] if isinstance(given, int) else given
    whole = isinstance(listed, list) and all(isinstance(layer, int) for layer in listed)
    return sorted(set(listed)) if whole else listed


def _read_entmax(given: Any) -> Any:
    if isinstance(given, bool):
        return 1.5 if given else None
    return given


class Encoding(nn.Module):
    """Overrides the hooks that its formula needs. Hooks keep no state between calls."""

    class Options(options.Options):
        """The options that go with any encoding."""

        log_scale: bool = False
        random_offset: int | None = Field(None, ge=2, le=limits.LENGTH)
        randomized: int | None = Field(None, ge=2, le=limits.LENGTH)
        fixed_log_scale: float | None = Field(None, gt=0, le=1000)
        window: int | None = Field(None, ge=1, le=limits.LENGTH)
        layers: Annotated[list[int] | None, BeforeValidator(_read_layers)] = None
        entmax: Annotated[Literal[1.5] | None, BeforeValidator(_read_entmax)] = None  # type: ignore[valid-type]
        logit_noise: float | None = Field(None, gt=0, le=100)

    # What it is. `posx check` tests these claims.
    point: Literal["embedding", "query_key", "score", "mixing"] | None = None
    relative: bool = False
    learned: bool = False
    shift_exception: str = ""  # why a relative encoding still notices a shift
    ignores_positions: bool = True  # it goes by the tokens' order, and reads no position id
    paper: ClassVar[str] = ""
    note: ClassVar[str] = ""  # printed under tables that show its plain scores
    revision: ClassVar[int] = 1  # raise it when the same options would train differently

    # What makes it fast. A claim lapses where a subclass or a mixin changes the hooks behind it.
    distance_only: bool = False  # `score` depends on nothing but layer, head and distance
    constant_past: int | None = None  # `score` and `value` treat all keys this far back alike
    cache_lookback: int | None = 0  # tokens that hooks read before a query's keys; None for all
    turns_keys_once: bool = True  # `query_key` goes by each token alone, alike in every head

    # Only for a test-time method, whose hooks take the place of a trained encoding's.
    test_length: int
    trained_length: int  # the longest that the model was trained at, in any stage
    method_options: dict[str, Any]  # of a built-in one
    attention_window: int | None = None  # narrows the window of each layer

    plans: "tuple[LayerPlan, ...]" = ()  # kept here by `layer_plans`

    def __init__(self, options: Any, sizes: Sizes) -> None:
        super().__init__()
        self.options = options
        self.sizes = sizes
        self.log_scale: nn.Parameter | None = None
        if options.log_scale:
            # Start as plain attention for a query half way along a training example.
            start = 1 / torch.tensor(sizes.train_length / 2).log1p()
            self.log_scale = nn.Parameter(start.repeat(sizes.layers, sizes.heads))
        elif options.fixed_log_scale:
            beta = torch.full((sizes.layers, sizes.heads), float(options.fixed_log_scale))
            self.log_scale = nn.Parameter(beta, requires_grad=False)

    @classmethod
    def resolve(cls, options: Any, sizes: Sizes) -> dict[str, Any]:
        """Check the options against the sizes, and return the defaults that derive from them."""
        return {}

    @classmethod
    def check_training(cls, options: Any, sizes: Sizes) -> None:
        """Raises OptionError where training would leave part of the formula untrained or idle."""

    @classmethod
    def applies_to(cls, trained: "type[Encoding]", options: Any) -> bool:
        """Whether this test-time method suits an encoding of its base class, with these options."""
        return True

    @classmethod
    def is_sparse(cls, options: Any) -> bool:
        """Whether its `sparse_score`, if it has one, holds under these options."""
        return True

    def embed(self, x: Tensor, positions: Tensor) -> Tensor:
        """x [B, T, D] and positions [T] or [B, T] -> [B, T, D], once, before the first layer."""
        return x

    def embed_tokens(self, x: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:
        """`embed`, for an encoding that also reads the tokens [B, T]."""
        return self.embed(x, positions)

    def before_sublayer(self, x: Tensor, layer: int, sublayer: str) -> Tensor:
        """The normalised input [B, T, D] of "attention" or "feed_forward" -> the same."""
        return x

    def query_key(self, block: Block) -> tuple[Tensor, Tensor]:
        """The queries [B, H, Q, d] and keys [B, H, T, d] to use in place of the block's."""
        return block.q, block.k

    def prepare(self, block: Block) -> Any:
        """Work on the whole sequence, done once a layer. Later hooks get it as `block.prepared`."""
        return None

    def replace_product(self, block: Block) -> Tensor:
        """[B, H, Q, K] in place of q.k, before the division by sqrt(d)."""
        return block.q @ block.k.mT

    def score(self, block: Block) -> Tensor | None:
        """A bias that broadcasts to [B, H, Q, K], added to q.k / sqrt(d) as it is."""
        return None

    def adjust_logits(self, block: Block, logits: Tensor) -> Tensor:
        """[B, H, Q, K] -> the same. A row has every key that its query sees, and -inf elsewhere."""
        return logits

    def replace_softmax(self, block: Block, logits: Tensor) -> Tensor:
        """Whole rows of logits [B, H, Q, K] -> weights, which must be 0 where a logit is -inf."""
        return logits.softmax(-1)

    def value(self, block: Block, weights: Tensor) -> Tensor | None:
        """A term [B, H, Q, d] added to the output, given the weights [B, H, Q, K]."""
        return None

    def replace_attention(self, block: Block) -> Tensor:
        """[B, H, T, d] in place of attention itself. The block has every token's query."""
        return self.advance_state(block, None)[0]

    def advance_state(self, block: Block, state: State | None) -> tuple[Tensor, State]:
        """A recurrent layer's output [B, H, T, d] on a block of new tokens, and its next state."""
        raise NotImplementedError

    def adjust_output(self, block: Block, output: Tensor) -> Tensor:
        """[B, H, Q, d] -> the same, once a layer, before the output projection."""
        return output

    def sparse_score(self, block: Block) -> tuple[Tensor, Tensor] | None:
        """Where `score` hides all but n keys: their indices [B|1, Q, n], and bias [B|1, H|1, Q, n].

        A bias of -inf marks a slot that is unused, or that repeats another.
        """
        return None

    def far_product(self, block: Block) -> tuple[int, Tensor, Tensor] | None:
        """Where `replace_product` is q.k up to some distance: that, and the q and k past it.

        If that k is shorter than the block's, the later keys are hidden past the distance.
        """
        return None

    def extended(self, method: "str | type[Encoding]", length: int, **options: Any) -> "Encoding":
        """A copy under a test-time method, for inputs of up to `length` tokens."""
        from posx.encodings.methods import apply_method  # methods are subclasses of this class

        return apply_method(self, method, length, options)

    def load_parent_state(self, state: dict[str, Tensor]) -> None:
        """Train on from a run of this encoding. Raises RuntimeError if its tensors don't fit."""
        state = dict(state)
        # A log-length scale can be added or dropped, and a fixed one keeps its own value.
        for key in state.keys() - self.state_dict().keys():
            if key.endswith("log_scale"):
                del state[key]
        for key, own in self.named_parameters():
            if key.endswith("log_scale") and (key not in state or not own.requires_grad):
                state[key] = own
        self.load_state_dict(state)


NO_OPTIONS = Encoding.Options.model_validate({})


def classes_above(cls: type, base: type = Encoding) -> list[type]:
    """Those whose code `cls` adds to that of `base`, mixins included."""
    return [kind for kind in cls.__mro__ if kind not in base.__mro__]


def hooks_of(cls: type, base: type = Encoding) -> set[str]:
    """The hooks that `cls` changes in `base`."""
    defined = {name for kind in classes_above(cls, base) for name in vars(kind)}
    hooks = defined.intersection([*EMBEDDING_HOOKS, *LAYER_HOOKS])
    # A subclass can take a hook away again, with `score = posx.Encoding.score`.
    hooks = {hook for hook in hooks if getattr(cls, hook) is not getattr(Encoding, hook)}
    if "embed_tokens" in hooks:
        hooks.add("embed")
    if "advance_state" in hooks:
        hooks.add("replace_attention")
    return hooks


def in_layer(options: Any, layer: int) -> bool:
    return options.layers is None or layer in options.layers


def of_layer(table: Tensor, layer: int) -> Tensor:
    """[layers|1, ...] -> [...]. A layer that built its own encoding holds only its own row."""
    return table[layer if len(table) > 1 else 0]


def layer_input(block: Block, reader: str) -> Tensor:
    """[B, T, D]"""
    if block.inputs is None:
        raise InputError(f"{reader} reads the layer's input: pass inputs=[B, T, D] to attend")
    return block.inputs


def block_tokens(block: Block, reader: str) -> Tensor:
    """[B, T]"""
    if block.tokens is None:
        raise InputError(f"{reader} reads the tokens: pass tokens=[B, T]")
    return block.tokens


def causal_conv(x: Tensor, taps: Tensor, earlier: Tensor | None = None) -> Tensor:
    """Depthwise: x [B, T, C] and taps [n, C], oldest first. `earlier` [B, n - 1, C] precedes x."""
    count = len(taps)
    padded = F.pad(x, (0, 0, count - 1, 0)) if earlier is None else torch.cat([earlier, x], dim=1)
    total = x * taps[-1]
    for tap in range(count - 1):
        total = torch.addcmul(total, padded[:, tap : tap + x.shape[1]], taps[tap])
    return total
