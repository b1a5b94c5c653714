"""The contract of a positional encoding.

Shapes: B examples, H heads, T tokens, Q queries, K keys, D model width, d head width.
`B|1` is a dimension that may be broadcast.
"""

import inspect
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import BeforeValidator, Field
from torch import Tensor, nn

from posx import limits, options
from posx.errors import InputError, OptionError

# The hooks that no fused kernel can stand in for.
REWRITING_HOOKS = ("replace_product", "adjust_logits", "replace_softmax")
WEIGHT_HOOKS = ("score", "value", *REWRITING_HOOKS)
LAYER_HOOKS = (
    *("before_sublayer", "query_key", "prepare", *WEIGHT_HOOKS),
    *("replace_attention", "advance_state", "adjust_output"),
)
# A hook that another stands in for by default.
_IMPLIED_BY = {"embed": "embed_tokens", "replace_attention": "advance_state"}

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

    @property
    def head_width(self) -> int:
        return self.width // self.heads


@dataclass(frozen=True)
class Block:
    """Some queries and keys of one layer. Keys later than a query are masked afterwards."""

    layer: int
    q: Tensor  # [B, H, Q, d]
    k: Tensor  # [B, H, K, d]
    positions: Tensor  # [B|1, T], of the whole sequence
    queries: slice  # which of the T tokens are this block's queries
    keys: slice
    inputs: Tensor | None = None  # [B, T, D], the layer's normalised input, whole
    prepared: Any = None  # what `prepare` returned for this layer
    v: Tensor | None = None  # [B, H, K, d]
    tokens: Tensor | None = None  # [B, T], of the whole sequence
    sink: Tensor | None = None  # [H], a logit that joins each softmax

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
        order = torch.arange(self.keys.start, self.keys.stop, device=self.q.device)
        return (
            torch.arange(self.queries.start, self.queries.stop, device=order.device)[:, None]
            - order
        )

    def part(self, queries: slice, keys: slice) -> "Block":
        """The block of these tokens, which are counted from the start of the sequence."""
        if (queries, keys) == (self.queries, self.keys):
            return self
        q = self.q[:, :, queries.start - self.queries.start : queries.stop - self.queries.start]
        if keys == self.keys:
            return replace(self, q=q, queries=queries)
        own = slice(keys.start - self.keys.start, keys.stop - self.keys.start)
        v = None if self.v is None else self.v[:, :, own]
        return replace(self, q=q, k=self.k[:, :, own], v=v, queries=queries, keys=keys)


@dataclass(frozen=True)
class Extension:
    """How a trained encoding is stretched, and to which length. It never follows the input."""

    method: str
    length: int


def _read_layers(given: Any) -> Any:
    listed = [given] if isinstance(given, int) else given
    whole = isinstance(listed, list) and all(isinstance(layer, int) for layer in listed)
    return sorted(set(listed)) if whole else listed


def _read_entmax(given: Any) -> Any:
    return (1.5 if given else None) if isinstance(given, bool) else given


class Encoding(nn.Module):
    """Overrides the hooks that its formula needs. Hooks keep no state between calls."""

    class Options(options.Options):
        """The options that go with any encoding."""

        log_scale: bool = False
        random_offset: int | None = Field(None, ge=2, le=limits.LENGTH)
        randomized: int | None = Field(None, ge=2, le=limits.LENGTH)
        fixed_log_scale: float | None = Field(None, gt=0, le=1000)
        # Read these four with `common_option`.
        window: int | None = Field(None, ge=1, le=limits.LENGTH)
        layers: Annotated[list[int] | None, BeforeValidator(_read_layers)] = None
        entmax: Annotated[Literal[1.5] | None, BeforeValidator(_read_entmax)] = None  # type: ignore[valid-type]
        logit_noise: float | None = Field(None, gt=0, le=100)

    # What it is. `posx check` tests these claims.
    point: Literal["embedding", "query_key", "score", "mixing"] | None = None
    relative: bool = False
    learned: bool = False
    shift_exception: str = ""  # why a relative encoding still notices a shift
    paper: ClassVar[str] = ""
    note: ClassVar[str] = ""  # printed under tables that show its plain scores
    extensions: tuple[str, ...] = ()
    revision: ClassVar[int] = 1  # raise it when the same options would train differently

    # What makes it fast.
    distance_only: bool = False  # `score` depends on nothing but layer, head and distance
    constant_past: int | None = None  # `score` and `value` treat all keys this far back alike
    cache_lookback: int | None = 0  # tokens that hooks read before a query's keys; None for all
    turns_keys_once: bool = True  # `query_key` goes by each token alone, alike in every head

    test_length: int  # only in a test-time method

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # A parent's claims and shortcuts were about the parent's hooks.
        if "score" in vars(cls) and "distance_only" not in vars(cls):
            cls.distance_only = False
        for hook, shortcut in (("score", "sparse_score"), ("replace_product", "far_product")):
            if _changes_before_claiming(cls, {hook}, shortcut):
                setattr(cls, shortcut, getattr(Encoding, shortcut))
        if _changes_before_claiming(cls, {"query_key"}, "turns_keys_once"):
            cls.turns_keys_once = False
        reading = {"embed", "embed_tokens", *LAYER_HOOKS} - {"advance_state"}
        if vars(cls).get("distance_only"):
            reading.remove("score")
        if _changes_before_claiming(cls, reading, "cache_lookback"):
            cls.cache_lookback = None

    def __init__(self, options: Any, sizes: Sizes) -> None:
        super().__init__()
        self.attention_window: int | None = common_option(options, "window")
        self.only_in_layers: list[int] | None = common_option(options, "layers")
        self.uses_entmax = bool(common_option(options, "entmax"))
        self.logit_noise_std: float = common_option(options, "logit_noise") or 0
        self.options = options
        self.sizes = sizes
        self.extension: Extension | None = None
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
    def applicable_extensions(cls, options: Any) -> tuple[str, ...]:
        """Those of its `extensions` that change anything under these options."""
        return cls.extensions

    @classmethod
    def parameter_count(cls, options: Any, sizes: Sizes) -> int:
        """So that a model which can't fit is refused before it is built.

        A plug-in counts as its built-in base, since its own code may not suit the meta device.
        """
        base = next(kind for kind in cls.__mro__ if kind.__module__.startswith("posx.encodings."))
        if not base.learned:  # type: ignore[attr-defined]
            return 0
        with torch.device("meta"):
            named = base(options, sizes).named_parameters()
        return sum(parameter.numel() for name, parameter in named if name != "log_scale")

    @classmethod
    def outline(cls, options: Any, sizes: Sizes) -> "Encoding":
        """A stand-in with no tables of its own, which only says what applies in each layer."""
        empty = cls.__new__(cls)
        Encoding.__init__(empty, options, sizes)
        return empty

    @classmethod
    def has_hook(cls, hook: str) -> bool:
        if getattr(cls, hook) is not getattr(Encoding, hook):
            return True
        return hook in _IMPLIED_BY and cls.has_hook(_IMPLIED_BY[hook])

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
        """Where `replace_product` is q.k up to some distance: that, and the q and k past it."""
        return None

    def overrides(self, hook: str) -> bool:
        return self.has_hook(hook)

    def in_layers(self) -> Iterator["Encoding"]:
        return map(self.at_layer, range(self.sizes.layers))

    @property
    def attends(self) -> bool:
        """Whether any layer keeps attention itself."""
        return not all(own.overrides("replace_attention") for own in self.in_layers())

    def check_layers(self, sink: bool = False) -> None:
        """Raises OptionError for anything that a layer would have to ignore."""
        for layer, own in enumerate(self.in_layers()):
            if own.overrides("replace_attention"):
                settings = {
                    "window": own.attention_window,
                    "log-length scale": own.log_scale is not None,
                    "entmax": own.uses_entmax,
                    "logit_noise": own.logit_noise_std,
                    **{f"`{hook}` hook": own.overrides(hook) for hook in WEIGHT_HOOKS},
                }
                if unused := [name for name, is_set in settings.items() if is_set]:
                    problem = f"attention is replaced in layer {layer}, so it has no {unused[0]}"
                    raise OptionError("", f"{problem}; keep that to other layers with `layers`")
            elif sink and own.overrides("replace_softmax"):
                raise OptionError("", f"the softmax is replaced in layer {layer}, so drop the sink")
        if sink and not self.attends:
            raise OptionError("", "no layer has a softmax, so drop the sink")

    def at_layer(self, layer: int) -> "Encoding":
        """What attention uses in this layer, so that each layer keeps its own fast path."""
        if self.only_in_layers is None or layer in self.only_in_layers:
            return self
        return Encoding(NO_OPTIONS, self.sizes)

    def extended(self, method: str, length: int) -> "Encoding":
        """A copy that is stretched to `length` by one of its `extensions`."""
        if method not in self.extensions:
            raise InputError(f"{type(self).__name__} has no extension '{method}'")
        # Itself, and any encoding that it wraps.
        parts = [p for p in self.modules() if isinstance(p, Encoding) and method in p.extensions]
        stretched, twins = copy_as(self, {part: part.class_under(method) for part in parts})
        for twin in twins:
            twin.extension = Extension(method, length)
        return stretched

    def class_under(self, method: str) -> "type[Encoding]":
        """For an extension that needs other hooks."""
        return type(self)

    def load_parent_state(self, state: dict[str, Tensor]) -> None:
        """Train on from a run of this encoding. Raises RuntimeError if its tensors don't fit."""
        own = self.state_dict()
        # A log-length scale can be added or dropped, and a fixed one keeps its own value.
        fresh = {key for key, p in self.named_parameters() if not p.requires_grad}
        scales = {key for key in own.keys() ^ state.keys() if key.endswith("log_scale")}
        kept = {key: own[key] for key in (scales | fresh) & own.keys() if key.endswith("log_scale")}
        self.load_state_dict({**{k: v for k, v in state.items() if k not in scales}, **kept})


def _changes_before_claiming(cls: type, hooks: set[str], claim: str) -> bool:
    """Whether a hook is newer than the claim, which was then about other code."""
    for kind in cls.__mro__:
        if claim in vars(kind):
            return False
        if hooks & vars(kind).keys():
            return True
    return False


def copy_as(
    encoding: Encoding, classes: dict[Encoding, type[Encoding]]
) -> tuple[Encoding, list[Encoding]]:
    """A deep copy in which these parts have these classes, and the copies of those parts."""
    twins = [kind.__new__(kind) for kind in classes.values()]
    copies: dict[int, Any] = dict(zip(map(id, classes), twins, strict=True))
    for part, twin in zip(classes, twins, strict=True):
        vars(twin).update(deepcopy(vars(part), copies))
    return deepcopy(encoding, copies), twins


NO_OPTIONS = Encoding.Options.model_validate({})


def common_option(given: Any, key: str) -> Any:
    """None if the encoding has an option of its own by this name, as an older plug-in may."""
    own = (kind for kind in type(given).__mro__ if kind is not Encoding.Options)
    return (
        None
        if any(key in inspect.get_annotations(kind) for kind in own)
        else getattr(given, key, None)
    )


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
    count, length = len(taps), x.shape[1]
    padded = F.pad(x, (0, 0, count - 1, 0)) if earlier is None else torch.cat([earlier, x], dim=1)
    total = x * taps[-1]
    for tap in range(count - 1):
        total = torch.addcmul(total, padded[:, tap : tap + length], taps[tap])
    return total
