"""The contract of a positional encoding.

Shapes: B examples, H heads, T tokens, Q queries, K keys, D model width, d head width.
`B|1` is a dimension that may be broadcast.
"""

import inspect
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import BeforeValidator, Field
from torch import Tensor, nn

from posx import limits, options
from posx.errors import InputError

# The hooks that no fused kernel can stand in for.
REWRITING_HOOKS = ("replace_product", "adjust_logits", "replace_softmax")


@dataclass(frozen=True)
class Sizes:
    """All that an encoding knows of the model."""

    width: int
    heads: int
    layers: int
    train_length: int
    max_position: int  # the highest position id that training uses
    max_distance: int  # the longest distance, in position ids, that training uses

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
        k = self.k[:, :, keys.start - self.keys.start : keys.stop - self.keys.start]
        return replace(self, q=q, k=k, queries=queries, keys=keys)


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
    point: Literal["embedding", "query_key", "score"] | None = None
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

    test_length: int  # only in a test-time method

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # A parent's claim was about the parent's `score`.
        if "score" in vars(cls) and "distance_only" not in vars(cls):
            cls.distance_only = False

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
        """Where it can be large, so that a model which can't fit is refused before it is built."""
        return 0

    def embed(self, x: Tensor, positions: Tensor) -> Tensor:
        """x [B, T, D] and positions [T] or [B, T] -> [B, T, D], once, before the first layer."""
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

    def overrides(self, hook: str) -> bool:
        return getattr(type(self), hook) is not getattr(Encoding, hook)

    def at_layer(self, layer: int) -> "Encoding":
        """What attention uses in this layer, so that each layer keeps its own fast path."""
        if self.only_in_layers is None or layer in self.only_in_layers:
            return self
        return Encoding(NO_OPTIONS, self.sizes)

    def extended(self, method: str, length: int) -> "Encoding":
        """A copy that is stretched to `length` by one of its `extensions`."""
        if method not in self.extensions:
            raise InputError(f"{type(self).__name__} has no extension '{method}'")
        stretched = deepcopy(self)
        for part in stretched.modules():  # itself, and any encoding that it wraps
            if isinstance(part, Encoding) and method in part.extensions:
                part._take_extension(Extension(method, length))
        return stretched

    def _take_extension(self, extension: Extension) -> None:
        self.extension = extension

    def load_parent_state(self, state: dict[str, Tensor]) -> None:
        """Train on from a run of this encoding. Raises RuntimeError if its tensors don't fit."""
        own = self.state_dict()
        # A log-length scale can be added or dropped, and a fixed one keeps its own value.
        fresh = {key for key, p in self.named_parameters() if not p.requires_grad}
        scales = {key for key in own.keys() ^ state.keys() if key.endswith("log_scale")}
        kept = {key: own[key] for key in (scales | fresh) & own.keys() if key.endswith("log_scale")}
        self.load_state_dict({**{k: v for k, v in state.items() if k not in scales}, **kept})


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
