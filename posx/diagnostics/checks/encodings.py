"""Tests of the encoding contract, for built-in encodings and plug-ins alike."""

from collections.abc import Callable
from copy import deepcopy
from itertools import accumulate, cycle, product, takewhile
from typing import cast, get_args

import torch
from safetensors.torch import load, save
from torch import Tensor

from posx import devices
from posx.config.resolve import Config
from posx.diagnostics.checks import Broken
from posx.diagnostics.checks.causality import TOLERANCE, gap, leak
from posx.diagnostics.random_inputs import random_tokens, randomize, reads_tokens
from posx.encodings.base import Block, Encoding
from posx.encodings.methods import WINDOW, extend
from posx.encodings.mix import Mix
from posx.encodings.nope import NoPE
from posx.model.attention.cache import Cache
from posx.model.attention.dispatch import attend_block
from posx.model.attention.reference import attend_plainly, open_block
from posx.model.build import new_encoding, new_model, seeded

_BF16_TOLERANCE = 0.02  # of the logits' norm; rounding alone moves them by about 0.003
_LENGTHS = (1, 7, 33, 129)
_GATHERED_LENGTH = 150  # past that from which attention gathers the keys of `sparse_score`
_CHUNKS = (3, 1, 1, 37, 2, 1, 19)
_CACHE_WINDOW = 8
_LONG_LENGTH = 4096
_FAR_POSITION = 2**17
_MIXES_QUERIES = (
    "it mixes queries across tokens, or counts them from the block's start, but a block may hold "
    "only some queries; read other tokens from block.inputs, and places from block.queries"
)


class _Subject:
    """A model whose encoding has random parameters, since a table of zeros passes anything."""

    def __init__(self, config: Config, device: torch.device) -> None:
        self.config, self.device = config, device
        self.model = new_model(config).eval()
        self.task = config.build_task()
        randomize(self.model.encoding)
        self.encoding = self.model.to(device).encoding

    def tokens(self, length: int, count: int = 2) -> Tensor:
        return random_tokens(self.task, count, length).to(self.device)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape).to(self.device).requires_grad_()

    def block(self, layer: int, length: int, positions: Tensor | None = None) -> Block:
        """A random sequence, before any hook."""
        sizes, whole = self.config.sizes, slice(0, length)
        q, k, v = (self.normal(2, sizes.heads, length, sizes.head_width) for _ in range(3))
        ids = torch.arange(length, device=self.device)[None] if positions is None else positions
        inputs, sink = self.normal(2, length, sizes.width), self.model.layers[layer].sink
        return Block(layer, q, k, ids, whole, whole, inputs, None, v, self.tokens(length), sink)

    def shifted(self, tokens: Tensor, shift: int) -> Tensor:
        positions = shift + torch.arange(tokens.shape[1], device=self.device)
        return self.model(tokens, positions=positions)


def check_encoding(config: Config, device: torch.device, name: str) -> str | None:
    with seeded("check", name):
        return CHECKS[name](_Subject(config, device))


def _require_same(ours: Tensor, theirs: Tensor, fault: str) -> None:
    if not (moved := gap(ours, theirs)) <= TOLERANCE:  # NaN fails too
        raise Broken(f"{fault} (by {moved:.2g})")


def _causal(subject: _Subject) -> None:
    model, length = subject.model, 2 * subject.config.train.length + 1
    if moved := leak(model, subject.task, length):
        raise Broken(f"a later token changes an earlier logit (by {moved:.2g})")
    tokens, fault = subject.tokens(length), "the input's length changes earlier logits"
    for kept, gradients in product((1, 7, length // 2), (False, True)):
        with torch.set_grad_enabled(gradients):
            _require_same(model.eval()(tokens[:, :kept]), model(tokens)[:, :kept], fault)


def _stateless(subject: _Subject) -> None:
    short, long = subject.tokens(8), subject.tokens(4 * subject.config.train.length)
    with torch.no_grad():
        first = subject.model(short)
        alone = subject.model(short[1:])
        subject.model(long)
        subject.shifted(short, 1000)
        _require_same(subject.model(short), first, "the same input gives other logits later")
        _require_same(alone, first[1:], "one example of a batch changes another's logits")


def _fast_paths(subject: _Subject) -> None:
    layers = range(subject.config.model.layers)
    cases = {*zip(_LENGTHS, cycle(layers)), *((_shortcut_length(subject, n), n) for n in layers)}
    for length, layer in sorted(cases):
        uneven = torch.rand(2, 3 * length).argsort()[:, :length].sort().values.to(subject.device)
        _compare_paths(subject, layer, length, length, None, None)
        _compare_paths(subject, layer, length, length, 5, None)
        _compare_paths(subject, layer, length, (length + 2) // 3, 13, None)
        _compare_paths(subject, layer, length, (length + 1) // 2, 24, uneven)


def _shortcut_length(subject: _Subject, layer: int) -> int:
    """Long enough that attention acts on the layer's `constant_past` and `sparse_score`."""
    own = subject.encoding.at_layer(layer)
    length = 4 * (own.constant_past or 0) + 10
    if own.overrides("sparse_score"):
        named = own.sparse_score(_opened(subject.block(layer, _GATHERED_LENGTH), own))
        length = max(length, _GATHERED_LENGTH, 2 * named[0].shape[-1] + 1 if named else 0)
    return min(length, 1025)


def _opened(raw: Block, own: Encoding, queries: int = 0) -> Block:
    """After the once-a-layer hooks, which get only the last `queries` queries if that is set."""
    given = raw.q[:, :, -queries:], raw.k, own, raw.layer, raw.positions, raw.inputs
    return open_block(*given, v=raw.v, tokens=raw.tokens, sink=raw.sink)


def _compare_paths(
    subject: _Subject,
    layer: int,
    length: int,
    queries: int,
    block_size: int | None,
    positions: Tensor | None,
) -> None:
    own, raw = subject.encoding.at_layer(layer), subject.block(layer, length, positions)
    if own.overrides("replace_attention"):
        return  # it has only its own path

    def reference(queries: int) -> Tensor:
        block = _opened(raw, own, queries)
        return own.adjust_output(block, attend_plainly(block, cast(Tensor, raw.v), own))

    def fast() -> Tensor:
        return attend_block(_opened(raw, own, queries), own, positions is None, block_size)

    # Always for every query, so that a hook which mistakes where a block starts is caught.
    expected = reference(length)[:, :, -queries:]
    if not expected.isfinite().all():
        raise Broken(f"NaN or infinity at length {length}; does every query see some key?")
    _require_same(reference(1), expected[:, :, -1:], _MIXES_QUERIES)
    case = f"from the reference at length {length}, in blocks of {block_size or 'default size'}"
    doubts = {
        "distance_only is true": own.distance_only and own.overrides("score"),
        "constant_past is true": own.constant_past is not None,
        "sparse_score agrees with score": own.overrides("sparse_score"),
        "hooks take the keys' places from block.keys": True,
    }
    with torch.no_grad():
        _require_same(fast(), expected, f"scoring differs {case}; {_check_that(doubts)}")
    actual = fast()
    _require_same(actual, expected, f"training differs {case}; {_check_that(doubts)}")
    tensors = raw.q, raw.k, raw.v, raw.inputs, *subject.encoding.parameters()
    leaves = [tensor for tensor in tensors if tensor is not None and tensor.requires_grad]
    direction = torch.randn(expected.shape).to(subject.device)
    ours, theirs = (
        torch.autograd.grad(out, leaves, direction, materialize_grads=True)
        for out in (actual, expected)
    )
    for our, their in zip(ours, theirs, strict=True):
        _require_same(our, their, f"gradients differ {case}")


def _check_that(doubts: dict[str, bool]) -> str:
    return "check that " + ", and that ".join(text for text, applies in doubts.items() if applies)


@torch.no_grad()
def _cache(subject: _Subject) -> None:
    """Under a window the cache drops old tokens, which is what tests `cache_lookback`."""
    config, model, trained = subject.config, subject.model, subject.encoding
    length = min(max(_GATHERED_LENGTH, 2 * config.train.length), 4 * _GATHERED_LENGTH)
    tokens = subject.tokens(length)
    uneven = list(takewhile(lambda stop: stop < length, accumulate(cycle(_CHUNKS))))
    methods: dict[str, str | type[Encoding]] = {
        **{name: name for name in (WINDOW, *trained.applicable_extensions(trained.options))},
        **{name: plugin.load(Encoding) for name, plugin in config.eval.methods.items()},
    }
    for name in (None, *methods):
        if name:
            model.encoding = extend(trained, methods[name], length, _CACHE_WINDOW)
        parts = [model.encoding, *model.encoding.in_layers()]
        doubts = {
            "advance_state carries all that it needs in its state": any(
                own.overrides("advance_state") for own in parts
            ),
            "turns_keys_once is true": any(
                own.turns_keys_once and own.overrides("query_key") for own in parts
            ),
            "cache_lookback is enough": any(own.cache_lookback is not None for own in parts),
            "no hook depends on the input's length": True,
        }
        expected, under = model(tokens), f" under {name}" if name else ""
        for how, pieces in {
            "token by token": tokens[:, : 5 * _CACHE_WINDOW].split(1, dim=1),
            "in chunks": tokens.tensor_split(uneven, dim=1),
        }.items():
            cache = Cache()
            decoded = torch.cat([model(piece, cache=cache) for piece in pieces], dim=1)
            fault = f"decoding {how}{under} differs from one full pass; {_check_that(doubts)}"
            _require_same(decoded, expected[:, : decoded.shape[1]], fault)


def _differs_from_nope(subject: _Subject) -> str | None:
    if type(subject.encoding) is NoPE:
        return "it is the control"
    control, tokens = deepcopy(subject.model), subject.tokens(subject.config.train.length)
    control.encoding = NoPE(subject.config.encoding.options, subject.config.sizes)
    control.encoding.log_scale = subject.encoding.log_scale
    with torch.no_grad():
        if gap(subject.model(tokens), control(tokens)) <= TOLERANCE:
            raise Broken(
                "its logits are nope's; is a hook misnamed, or a bias the same for all keys?"
            )
    return None


def _finite(subject: _Subject) -> None:
    short, model = subject.tokens(129), subject.model

    def require_finite(values: Tensor, case: str) -> None:
        if not values.isfinite().all():
            raise Broken(f"NaN or infinity {case}")

    with torch.no_grad():
        require_finite(model(subject.tokens(_LONG_LENGTH, count=1)), f"at length {_LONG_LENGTH}")
        require_finite(subject.shifted(short, _FAR_POSITION), f"at position {_FAR_POSITION}")
        require_finite(deepcopy(model).bfloat16()(short), "after .to(bfloat16)")
    with devices.autocast("bf16", subject.device):
        logits = model(short)
    require_finite(logits, "under bf16 autocast")
    logits.float().square().mean().backward()
    for parameter in model.parameters():
        if parameter.grad is not None:
            require_finite(parameter.grad, "in a gradient under bf16 autocast")


def _close_in_bf16(subject: _Subject) -> None:
    """Past 256, bf16 can't tell neighbouring positions apart, so they must stay in float32."""
    tokens = subject.tokens(600, count=1)
    with torch.no_grad():
        exact = subject.model(tokens)[:, 256:]
        with devices.autocast("bf16", subject.device):
            rounded = subject.model(tokens)[:, 256:].float()
    if not (moved := ((rounded - exact).norm() / exact.norm()).item()) <= _BF16_TOLERANCE:
        raise Broken(
            f"bf16 autocast moves the logits by {moved:.1%}; keep positions and angles in float32"
        )


def _extensions_take_effect(subject: _Subject) -> None:
    config, length = subject.config, 4 * subject.config.train.length
    for part in subject.encoding.modules():  # a window may hide the distances that one changes
        if isinstance(part, Encoding):
            part.attention_window = None
    tokens, stretched = subject.tokens(length), deepcopy(subject.model)
    for method in subject.encoding.applicable_extensions(config.encoding.options):
        stretched.encoding = subject.encoding.extended(method, length)
        with torch.no_grad():
            if torch.equal(stretched(tokens), subject.model(tokens)):
                raise Broken(f"it lists the extension {method}, which changes no logit")


def _save_and_load(subject: _Subject) -> None:
    config, tokens = subject.config, subject.tokens(2 * subject.config.train.length)
    state = {
        key: value.cpu().contiguous().clone()
        for key, value in subject.encoding.state_dict().items()
    }
    twin = deepcopy(subject.model)
    twin.encoding = new_encoding(config.encoding, config.sizes, config.seed + 1).eval()
    twin.encoding.load_state_dict(load(save(state)))
    with torch.no_grad():
        fault = "other logits after loading; make each random tensor a parameter or a buffer"
        _require_same(twin.to(subject.device)(tokens), subject.model(tokens), fault)


def _relative_or_absolute(subject: _Subject) -> str | None:
    encoding, tokens = subject.encoding, subject.tokens(33)
    if type(encoding) in (NoPE, Mix) and encoding.point is None:
        return "it has no cell"
    points = get_args(get_args(Encoding.__annotations__["point"])[0])
    if encoding.point not in points:
        raise Broken(f"declare point = {' or '.join(map(repr, points))}")
    if encoding.relative and encoding.shift_exception:
        return f"exception declared: {encoding.shift_exception}"
    with torch.no_grad():
        plain = subject.model(tokens)
        moved = max(gap(subject.shifted(tokens, shift), plain) for shift in (1, 17, 300))
    if encoding.relative and not moved <= TOLERANCE:
        raise Broken(f"declared relative, but a shift of all positions moves logits by {moved:.2g}")
    if not encoding.relative and moved <= TOLERANCE:
        if reads_tokens(encoding, subject.task):
            return "it takes positions from the tokens, so a shift of ids tests nothing"
        raise Broken("declared absolute, but it ignores a shift of positions; set relative = True")
    return None


def _fixed_or_learned(subject: _Subject) -> None:
    encoding = subject.encoding
    own = {
        name: parameter
        for name, parameter in encoding.named_parameters()
        if parameter.requires_grad and not name.endswith("log_scale")
    }
    if encoding.learned != bool(own):
        claim, fact = ("learned", "no") if encoding.learned else ("fixed", "trainable")
        raise Broken(f"declared {claim}, but it has {fact} parameters")
    logits = subject.model(subject.tokens(subject.config.train.length))
    logits.backward(torch.randn(logits.shape).to(subject.device))
    idle = [name for name, p in own.items() if p.grad is None or not p.grad.any()]
    # An encoding that keeps to some layers still has parameters for the others.
    in_some = any(m.only_in_layers for m in encoding.modules() if isinstance(m, Encoding))
    if idle and (len(idle) == len(own) or not in_some):
        raise Broken(f"declared learned, but {idle[0]} gets no gradient")


CHECKS: dict[str, Callable[[_Subject], str | None]] = {
    "causal": _causal,
    "stateless": _stateless,
    "fast paths": _fast_paths,
    "not nope": _differs_from_nope,
    "finite": _finite,
    "save/load": _save_and_load,
    "shift": _relative_or_absolute,
    "learned": _fixed_or_learned,
    "bf16": _close_in_bf16,
    "extend": _extensions_take_effect,
    "cache": _cache,
}
