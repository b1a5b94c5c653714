"""Tests of the encoding contract, for encodings and test-time methods, built in or not."""

from collections.abc import Callable
from copy import deepcopy
from itertools import product

import torch
from safetensors.torch import load, save
from torch import Tensor

from posx import devices
from posx.diagnostics import CheckFailed
from posx.diagnostics.claims import cache_matches, fast_paths_match, is_causal
from posx.diagnostics.subject import TOLERANCE, Subject, gap, reads_tokens, require_same
from posx.encodings.base import Encoding
from posx.encodings.methods import apply_method, built_in_methods
from posx.encodings.mix import Mix
from posx.encodings.nope import NoPE
from posx.model.build import new_encoding

_BF16_TOLERANCE = 0.02  # of the output's norm; rounding alone moves it by about 0.003
_LONG_LENGTH = 4096
_FAR_POSITION = 2**17
_POINTS = ("embedding", "query_key", "score", "mixing")


def _causal(subject: Subject) -> None:
    is_causal(subject)
    length = 2 * subject.config.train.length + 1
    tokens = subject.tokens(length)
    for kept, gradients in product((1, 7, length // 2), (False, True)):
        with torch.set_grad_enabled(gradients):
            whole = subject.model(tokens)[:, :kept]
            require_same(subject.model(tokens[:, :kept]), whole, "the length changes early outputs")


@torch.no_grad()
def _stateless(subject: Subject) -> None:
    short = subject.tokens(8)
    first = subject.model(short)
    alone = subject.model(short[1:])
    subject.model(subject.tokens(4 * subject.config.train.length))
    subject.shifted(short, 1000)
    require_same(subject.model(short), first, "the same input gives another output later")
    require_same(alone, first[1:], "one example of a batch changes another's output")


@torch.no_grad()
def _differs_from_nope(subject: Subject) -> str | None:
    config = subject.config
    if config.encoding.cls is NoPE:
        return "it is the control"
    control = deepcopy(subject.model)
    control.encoding = NoPE(config.encoding.options, config.sizes)
    control.encoding.log_scale = subject.model.encoding.log_scale
    tokens = subject.tokens(config.train.length)
    if gap(subject.model(tokens), control(tokens)) <= TOLERANCE:
        raise CheckFailed("it acts as nope; is a hook misnamed, or a bias the same for all keys?")
    return None


def _require_finite(values: Tensor, case: str) -> None:
    if not values.isfinite().all():
        raise CheckFailed(f"NaN or infinity {case}")


def _finite(subject: Subject) -> None:
    model = subject.model
    short = subject.tokens(129)
    with torch.no_grad():
        _require_finite(model(subject.tokens(_LONG_LENGTH, count=1)), f"at length {_LONG_LENGTH}")
        _require_finite(subject.shifted(short, _FAR_POSITION), f"at position {_FAR_POSITION}")
        _require_finite(deepcopy(model).bfloat16()(short), "after .to(bfloat16)")
    with devices.autocast("bf16", subject.device):
        output = model(short)
    _require_finite(output, "under bf16 autocast")
    output.backward(torch.randn_like(output))
    for parameter in model.parameters():
        if parameter.grad is not None:
            _require_finite(parameter.grad, "in a gradient under bf16 autocast")


@torch.no_grad()
def _close_in_bf16(subject: Subject) -> None:
    """Past 256, bf16 can't tell neighbouring positions apart, so they must stay in float32."""
    tokens = subject.tokens(600, count=1)
    exact = subject.model(tokens)[:, 256:]
    with devices.autocast("bf16", subject.device):
        rounded = subject.model(tokens)[:, 256:].float()
    moved = ((rounded - exact).norm() / exact.norm()).item()
    if not moved <= _BF16_TOLERANCE:
        raise CheckFailed(
            f"bf16 autocast moves the output by {moved:.1%}; keep positions and angles in float32"
        )


@torch.no_grad()
def _methods_take_effect(subject: Subject) -> str | None:
    if any(plan.window for plan in subject.plans):
        return "its window may hide the distances that a method changes"
    config = subject.config
    length = 4 * config.train.length
    tokens = subject.tokens(length)
    plain = subject.model(tokens)
    trained = subject.model.encoding
    for name in built_in_methods(config.encoding.cls, config.encoding.options, config.model.layers):
        subject.model.encoding = apply_method(trained, name, length)
        if name != "window" and torch.equal(subject.model(tokens), plain):
            raise CheckFailed(f"the method {name} applies to its base class, and changes nothing")
    return None


@torch.no_grad()
def _changes_long_inputs(subject: Subject) -> None:
    tokens = subject.tokens(4 * subject.config.train.length)
    changed = subject.model(tokens)
    subject.model.encoding = subject.plain
    if torch.equal(subject.model(tokens), changed):
        raise CheckFailed("it changes no output of a long input; is a hook misnamed?")


@torch.no_grad()
def _save_and_load(subject: Subject) -> None:
    config = subject.config
    tokens = subject.tokens(2 * config.train.length)
    expected = subject.model(tokens)
    state = subject.model.encoding.state_dict()
    saved = save({key: value.cpu().contiguous().clone() for key, value in state.items()})
    other = new_encoding(config.encoding, config.sizes, config.seed + 1).eval()
    other.load_state_dict(load(saved))
    subject.model.encoding = other.to(subject.device)
    fault = "another output after loading; make each random tensor a parameter or a buffer"
    require_same(subject.model(tokens), expected, fault)


@torch.no_grad()
def _relative_or_absolute(subject: Subject) -> str | None:
    encoding = subject.model.encoding
    if type(encoding) in (NoPE, Mix) and encoding.point is None:
        return "it has no one point"
    if encoding.point not in _POINTS:
        raise CheckFailed(f"declare point = {' or '.join(map(repr, _POINTS))}")
    if encoding.relative and encoding.shift_exception:
        return f"exception declared: {encoding.shift_exception}"
    tokens = subject.tokens(33)
    plain = subject.model(tokens)
    moved = max(gap(subject.shifted(tokens, shift), plain) for shift in (1, 17, 300))
    if encoding.relative and not moved <= TOLERANCE:
        raise CheckFailed(f"declared relative, but shifting all positions moves it by {moved:.2g}")
    if not encoding.relative and moved <= TOLERANCE:
        if reads_tokens(encoding, subject.task):
            return "it takes positions from the tokens, so a shift of ids tests nothing"
        raise CheckFailed("declared absolute, but it ignores a shift; set relative = True")
    return None


def _fixed_or_learned(subject: Subject) -> None:
    encoding = subject.model.encoding
    own = {
        name: parameter
        for name, parameter in encoding.named_parameters()
        if parameter.requires_grad and not name.endswith("log_scale")
    }
    if encoding.learned and not own:
        raise CheckFailed("declared learned, but it has no trainable parameters")
    if own and not encoding.learned:
        raise CheckFailed("declared fixed, but it has trainable parameters")
    output = subject.model(subject.tokens(subject.config.train.length))
    output.backward(torch.randn_like(output))
    idle = [name for name, p in own.items() if p.grad is None or not p.grad.any()]
    # An encoding that keeps to some layers still has parameters for the others.
    in_some = any(m.options.layers for m in encoding.modules() if isinstance(m, Encoding))
    if idle and (len(idle) == len(own) or not in_some):
        raise CheckFailed(f"declared learned, but {idle[0]} gets no gradient")


ENCODING_CHECKS: dict[str, Callable[[Subject], str | None]] = {
    "causal": _causal,
    "stateless": _stateless,
    "fast paths": fast_paths_match,
    "not nope": _differs_from_nope,
    "finite": _finite,
    "save/load": _save_and_load,
    "shift": _relative_or_absolute,
    "learned": _fixed_or_learned,
    "bf16": _close_in_bf16,
    "extend": _methods_take_effect,
    "cache": cache_matches,
}
METHOD_CHECKS = {
    **{name: ENCODING_CHECKS[name] for name in ("causal", "stateless", "fast paths")},
    "has an effect": _changes_long_inputs,
    **{name: ENCODING_CHECKS[name] for name in ("finite", "bf16", "cache")},
}
