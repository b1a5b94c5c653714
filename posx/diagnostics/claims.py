"""The checks that scores rest on: causality, and the claims that make attention fast."""

import math
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, cycle, product, takewhile
from typing import cast

import torch
from torch import Tensor

from posx.config.plugins import Plugin
from posx.config.run_config import Config
from posx.diagnostics import CheckFailed
from posx.diagnostics.subject import (
    TOLERANCE,
    Subject,
    gap,
    random_block,
    require_same,
    same_draws,
)
from posx.encodings.base import Block, Encoding
from posx.encodings.methods import apply_method
from posx.encodings.plan import LayerPlan, attends
from posx.errors import InputError, warn
from posx.model.attention.cache import Cache
from posx.model.attention.dispatch import attend_block
from posx.model.attention.reference import attend_plainly, opened

_PAIRS = 2**18  # of queries and keys in one example, over all heads and layers
_WIDEST = 128
_LENGTHS = (1, 7, 33)
_GATHERED_LENGTH = 150  # past that from which attention gathers the keys of `sparse_score`
_CHUNKS = (3, 1, 1, 37, 2, 1, 19)
_CACHE_WINDOW = 8
_MIXES_QUERIES = (
    "it mixes queries across tokens, or counts them from the block's start, but a block may hold "
    "only some queries; read other tokens from block.inputs, and places from block.queries"
)
# What to doubt when a path differs from the reference.
_CLAIMS = {
    "by_distance": "distance_only is true",
    "band": "constant_past is true",
    "sparse": "sparse_score agrees with score",
    "near_and_far": "far_product agrees with replace_product",
}


def require_causal(config: Config) -> None:
    """Raises InputError if a plug-in encoding or a user's test-time method sees the future."""
    paths = [part.plugin.path for part in config.encoding.members("").values() if part.plugin]
    suspects: dict[str, Plugin | None] = {" or ".join(paths): None} if paths else {}
    suspects |= {method.path: method for method in config.eval.methods.values()}
    for name, method in suspects.items():
        leaks = _sees_the_future(config, method)
        if leaks is None:
            warn(f"{name} fails on random tokens, so its causality is untested; try `posx check`")
        elif leaks:
            raise InputError(
                f"{name} sees the future: a later token changes an earlier output, so its scores "
                "would mean nothing. Pad convolutions on the left only, and take no mean or "
                "other statistic over the sequence"
            )


def _sees_the_future(config: Config, method: Plugin | None) -> bool | None:
    """On a narrow model and a short input, unless the plug-in only works at its own sizes."""
    full = config.eval.lengths[-1] if method else config.train.length
    narrow = _narrowed(config)
    short = min(full, max(16, math.isqrt(_PAIRS // (narrow.sizes.heads * narrow.sizes.layers))))
    for sized, length in product((narrow, config), (short, full)):
        with suppress(Exception, SystemExit), same_draws(), torch.inference_mode(False):
            subject = Subject(sized, torch.device("cpu"))
            if method:
                trained = subject.model.encoding
                subject.model.encoding = apply_method(trained, method.load(Encoding), full)
            return bool(leak(subject, length))
    return None


def _narrowed(config: Config) -> Config:
    if config.sizes.width <= _WIDEST:
        return config
    heads = min(config.sizes.heads, 4)
    shape = {"heads": heads, "width": 16 * heads}
    sizes = replace(config.sizes, heads=heads, width=16 * heads)
    return replace(config, model=config.model.model_copy(update=shape), sizes=sizes)


def leak(subject: Subject, length: int) -> float:
    """How far later tokens move an earlier output, in training or in scoring; 0 if they don't."""
    kept = torch.tensor([1, 2, 7, length // 2, length // 2 + 1, length - 1], device=subject.device)
    kept = kept.clamp(max=length - 1)[:, None]
    early = torch.arange(length, device=subject.device) < kept
    tokens = subject.tokens(length, len(kept))
    changed = torch.where(early, tokens, subject.tokens(length, len(kept)))
    # The very next token always changes, and in every other example it becomes a separator.
    following = (tokens.gather(1, kept) + 1) % subject.task.vocab_size
    for row, separator in zip((0, 2, 4), cycle(subject.task.separators)):
        following[row] = separator
    changed.scatter_(1, kept, following)

    def outputs(given: Tensor) -> Tensor:
        with same_draws(subject.device):
            return subject.model(given).detach()[early].nan_to_num(0, 0, 0)

    for training in (True, False):
        with torch.set_grad_enabled(training):
            subject.model.train(training)
            plain = outputs(tokens)
            moved = gap(outputs(changed), plain)
            # Noise that no seed controls is not a leak.
            if moved > TOLERANCE and gap(outputs(tokens), plain) <= TOLERANCE:
                return moved
    return 0


def fast_paths_match(subject: Subject) -> None:
    for plan in subject.plans:
        if not plan.attends:  # it has only its own path
            continue
        longest = min(1025, max(_GATHERED_LENGTH, 4 * (plan.constant_past or 0) + 10))
        for length in (*_LENGTHS[plan.layer % 2 :: 2], longest):
            tokens = subject.tokens(length)
            uneven = torch.rand(2, 3 * length).argsort()[:, :length].sort().values.to(tokens.device)
            # The positions, the number of queries, and how many of them to take at a time.
            cases = [(None, length, None), (None, length, 5), (None, (length + 2) // 3, 13)]
            for positions, queries, rows in [*cases, (uneven, (length + 1) // 2, 24)]:
                block = random_block(plan, tokens, positions)
                block = replace(block, sink=subject.model.layers[plan.layer].sink)
                _compare_paths(block, plan, queries, rows, consecutive=positions is None)


def _compare_paths(
    raw: Block, plan: LayerPlan, queries: int, rows: int | None, consecutive: bool
) -> None:
    length = raw.keys.stop
    vectors = [cast(Tensor, x).requires_grad_() for x in (raw.q, raw.k, raw.v, raw.inputs)]

    def last(count: int) -> Block:
        return opened(raw.part(slice(length - count, length), raw.keys), plan)

    def reference(block: Block) -> Tensor:
        return plan.encoding.adjust_output(block, attend_plainly(block, vectors[2], plan))

    # Always for every query, so that a hook which mistakes where a block starts is caught.
    expected = reference(last(length))[:, :, -queries:]
    if not expected.isfinite().all():
        raise CheckFailed(f"NaN or infinity at length {length}; does every query see some key?")
    require_same(reference(last(1)), expected[:, :, -1:], _MIXES_QUERIES)
    claim = _CLAIMS.get(plan.path, "hooks take the keys' places from block.keys")
    fault = f"from the reference at length {length}; check that {claim}"
    with torch.no_grad():
        actual = attend_block(last(queries), plan, consecutive, rows)
    require_same(actual, expected, f"scoring differs {fault}")
    actual = attend_block(last(queries), plan, consecutive, rows)
    require_same(actual, expected, f"training differs {fault}")
    leaves = [*vectors, *(p for p in plan.encoding.parameters() if p.requires_grad)]
    direction = torch.randn(expected.shape).to(expected.device)
    ours = torch.autograd.grad(actual, leaves, direction, materialize_grads=True)
    theirs = torch.autograd.grad(expected, leaves, direction, materialize_grads=True)
    for our, their in zip(ours, theirs, strict=True):
        require_same(our, their, f"gradients differ {fault}")


@torch.no_grad()
def cache_matches(subject: Subject) -> None:
    """Under a window the cache drops old tokens, which is what tests `cache_lookback`."""
    model = subject.model
    length = min(max(_GATHERED_LENGTH, 2 * subject.config.train.length), 4 * _GATHERED_LENGTH)
    tokens = subject.tokens(length)
    uneven = list(takewhile(lambda stop: stop < length, accumulate(cycle(_CHUNKS))))
    splits = {
        "token by token": tokens[:, : 5 * _CACHE_WINDOW].split(1, dim=1),
        "in chunks": tokens.tensor_split(uneven, dim=1),
    }
    encodings = [model.encoding]
    if attends(subject.plans):
        encodings.append(apply_method(model.encoding, "window", length, None, _CACHE_WINDOW))
    for encoding in encodings:
        model.encoding = encoding
        expected = model(tokens)
        for how, pieces in splits.items():
            cache = Cache()
            decoded = torch.cat([model(piece, cache=cache) for piece in pieces], dim=1)
            fault = (
                f"decoding {how} differs from one full pass; check any cache_lookback, "
                "turns_keys_once or advance_state, and that no hook reads the input's length"
            )
            require_same(decoded, expected[:, : decoded.shape[1]], fault)
