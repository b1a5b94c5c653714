"""Tests of the encoding contract, for built-in encodings and plug-ins alike."""

from collections.abc import Callable
from copy import deepcopy
from itertools import product

import torch
from safetensors.torch import load, save
from torch import Tensor

from posx import devices
from posx.config.resolve import Config
from posx.diagnostics.checks import Broken
from posx.diagnostics.checks.causality import TOLERANCE, gap, leak, random_tokens, randomize
from posx.diagnostics.checks.causality import require_causal as require_causal
from posx.encodings.base import Encoding
from posx.encodings.mix import Mix
from posx.encodings.nope import NoPE
from posx.model.attention.dispatch import attend
from posx.model.attention.reference import attend_plainly, open_block
from posx.model.build import new_encoding, new_model, seeded

_BF16_TOLERANCE = 0.02  # of the logits' norm; rounding alone moves them by about 0.003
_LENGTHS = (1, 7, 33, 129)
_LONG_LENGTH = 4096
_FAR_POSITION = 2**17
_MIXES_QUERIES = (
    "it mixes queries across tokens, or counts them from the block's start, but a block may hold "
    "only some queries; read other tokens from block.inputs, and places from block.queries"
)
_SOME_KEYS = "; a block may hold only some keys, so take their places from block.keys"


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
    # Long enough for the shortcut of an encoding that is constant past some distance.
    layers = map(subject.encoding.at_layer, range(subject.config.model.layers))
    past_band = min(4 * max(own.constant_past or 0 for own in layers) + 9, 1025)
    for length in sorted({*_LENGTHS, past_band, past_band + 1}):  # the length picks the layer
        uneven = torch.rand(2, 3 * length).argsort()[:, :length].sort().values.to(subject.device)
        _compare_paths(subject, length, length, None, None)
        _compare_paths(subject, length, length, 5, None)
        _compare_paths(subject, length, (length + 2) // 3, 13, None)
        _compare_paths(subject, length, (length + 1) // 2, 24, uneven)


def _compare_paths(
    subject: _Subject, length: int, queries: int, block_size: int | None, positions: Tensor | None
) -> None:
    encoding, sizes = subject.encoding, subject.config.sizes
    q, k, v = (subject.normal(2, sizes.heads, length, sizes.head_width) for _ in range(3))
    inputs, layer = subject.normal(2, length, sizes.width), length % sizes.layers
    # Always for every query, so that a hook which mistakes where a block starts is caught.
    own = encoding.at_layer(layer)
    expected = attend_plainly(open_block(q, k, own, layer, positions, inputs), v, own)
    expected = expected[:, :, -queries:]
    alone = attend_plainly(open_block(q[:, :, -1:], k, own, layer, positions, inputs), v, own)
    _require_same(alone, expected[:, :, -1:], _MIXES_QUERIES)

    def fast() -> Tensor:
        options = {"positions": positions, "inputs": inputs}
        return attend(q[:, :, -queries:], k, v, encoding, layer, block_size=block_size, **options)

    case = f"from the reference at length {length}, in blocks of {block_size or 'default size'}"
    claims = [claim for claim in ("distance_only", "constant_past") if getattr(own, claim)]
    hint = f"; is {' or '.join(claims)} true of it?" if claims else _SOME_KEYS
    with torch.no_grad():
        _require_same(fast(), expected, f"scoring differs {case}{hint}")
    actual = fast()
    _require_same(actual, expected, f"training differs {case}{hint}")
    leaves = [q, k, v, inputs, *(p for p in encoding.parameters() if p.requires_grad)]
    direction = torch.randn(expected.shape).to(subject.device)
    ours, theirs = (
        torch.autograd.grad(out, leaves, direction, materialize_grads=True)
        for out in (actual, expected)
    )
    for our, their in zip(ours, theirs, strict=True):
        _require_same(our, their, f"gradients differ {case}")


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
    if encoding.point not in ("embedding", "query_key", "score"):
        raise Broken('declare point = "embedding", "query_key" or "score"')
    if encoding.relative and encoding.shift_exception:
        return f"exception declared: {encoding.shift_exception}"
    with torch.no_grad():
        plain = subject.model(tokens)
        moved = max(gap(subject.shifted(tokens, shift), plain) for shift in (1, 17, 300))
    if encoding.relative and not moved <= TOLERANCE:
        raise Broken(f"declared relative, but a shift of all positions moves logits by {moved:.2g}")
    if not encoding.relative and moved <= TOLERANCE:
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
}
