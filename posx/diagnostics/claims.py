"""The checks that scores rest on: causality, and the claims that make attention fast.

A plug-in must pass them before it trains or scores. `posx check` runs them among its others.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, cycle, takewhile
from typing import cast

import torch
from torch import Tensor

import posx
from posx.config.identity import ScoreRequest, short_hash
from posx.config.plugins import Plugin, Unsound, describe_error, has_marker, write_marker
from posx.config.run_config import Config
from posx.diagnostics import CheckFailed
from posx.diagnostics.subject import (
    TOLERANCE,
    Subject,
    gap,
    longest_tested,
    random_block,
    random_tokens,
    require_same,
    same_draws,
)
from posx.encodings.base import LAYER_HOOKS, Block, Encoding
from posx.encodings.methods import apply_method
from posx.encodings.mix import Mix
from posx.encodings.plan import LayerPlan, attends, claim_holds
from posx.model.attention.cache import Cache
from posx.model.attention.dispatch import attend_block
from posx.model.attention.reference import attend_plainly, opened
from posx.model.build import new_encoding

_WIDEST = 128
_TOKENS = 4096  # in one pass of the test of causality
_GATHERED_LENGTH = 150  # past that from which attention gathers the keys of `sparse_score`
_LONG_TOLERANCE = 10 * TOLERANCE  # a bias in the thousands is rounded coarsely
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


def require_sound(config: Config, requests: Sequence[ScoreRequest] = ()) -> None:
    """Test the encoding, alone and under each method, wherever the user's code is part of that."""
    lengths = sorted({*config.eval.lengths, *(request.length for request in requests)})
    config = replace(config, seed=0, eval=replace(config.eval, lengths=lengths))
    own = [part.plugin for part in config.encoding.members("").values() if part.plugin]
    for method in dict.fromkeys([None, *(request.extend for request in requests)]):
        users_method = config.eval.methods.get(method or "")
        plugins = [*own, users_method] if users_method else own
        if not plugins:
            continue
        key = _key(config, method, plugins)
        if has_marker("checked", key):
            continue
        name = " or ".join(plugin.path for plugin in plugins)
        if method and not users_method:
            name += f" under {method}"
        try:
            is_complete = _test(config, method)
        except CheckFailed as fault:
            raise Unsound(name, f"would give wrong scores: {fault}", method) from fault
        except (Exception, SystemExit) as error:
            raise Unsound(name, f"fails when tested: {describe_error(error)}", method) from error
        if is_complete:
            with suppress(OSError):  # it is then tested again next time
                write_marker("checked", key)


def inherits_a_void_claim(config: Config) -> bool:
    """Whether it has one of the claims that untested scores relied on, and that plans now drop."""
    for part in new_encoding(config.encoding, config.sizes, seed=0).modules():
        if not isinstance(part, Encoding) or isinstance(part, Mix):
            continue
        cls = type(part)
        author = next(kind for kind in cls.__mro__ if "score" in vars(kind))
        is_mixed_in = part.distance_only and not issubclass(author, Encoding)
        if is_mixed_in and not claim_holds(cls, "distance_only", ["score"]):
            return True
        if part.constant_past and not claim_holds(cls, "constant_past", ["score", "value"]):
            return True
    return False


def _key(config: Config, method: str | None, plugins: list[Plugin]) -> str:
    """A hash of all that the result depends on."""
    settings = config.to_dict()
    train = config.train
    code = [[plugin.sha256, plugin.packages] for plugin in plugins]
    lengths = [train.min_length, train.length, config.longest_trained, longest_tested(config)]
    # As text, since the hash of a mapping leaves out what is null or false.
    model = repr([settings["encoding"], settings["task"], settings["model"], config.sizes])
    versions = [posx.__version__, torch.__version__, config.code]
    return short_hash([versions, code, model, lengths, train.extend, method])


@torch.inference_mode(False)
def _test(config: Config, method: str | None) -> bool:
    """Whether the task's data was there to test on."""
    with same_draws():
        subject = _small_subject(config, method)
        is_causal(subject)
        fast_paths_match(subject)
        if any(map(_has_claims_about_the_cache, subject.plans)):
            cache_matches(subject)
    return subject.has_examples or bool(config.pretrained)


def _small_subject(config: Config, method: str | None) -> Subject:
    """With all of the model's layers, and narrow heads unless the plug-in needs its own."""
    cpu = torch.device("cpu")
    if config.sizes.width > _WIDEST:
        heads = 2 if config.pretrained else config.sizes.heads
        width = heads * min(16, config.sizes.head_width)
        model = config.model.model_copy(update={"heads": heads, "width": width, "ff_ratio": 1})
        sizes = replace(config.sizes, heads=heads, width=width)
        with suppress(Exception, SystemExit):
            return Subject(replace(config, model=model, sizes=sizes), method, cpu)
    return Subject(config, method, cpu)


def _has_claims_about_the_cache(plan: LayerPlan) -> bool:
    keeps_keys = "query_key" in plan.hooks and plan.turns_keys_once
    drops_inputs = "embed" in plan.hooks and plan.embed_lookback is not None
    drops_keys = not plan.hooks.isdisjoint(LAYER_HOOKS) and plan.cache_lookback is not None
    return keeps_keys or drops_inputs or drops_keys


def is_causal(subject: Subject) -> None:
    trained = min(subject.config.train.length, subject.longest)
    examples = subject.tokens(trained, count=8)
    with torch.no_grad():
        if not subject.model(examples[:1]).isfinite().all():
            raise CheckFailed(f"NaN or infinity at length {trained}; does each query see some key?")
    _compare_futures(subject, examples, training=False)
    if not subject.method:
        _compare_futures(subject, examples, training=True)
    longer = min(subject.longest, max(2048, 2 * trained))
    _compare_futures(subject, subject.tokens(longer, count=8), training=False)
    # A task may always have its separators in the same places, and random tokens don't.
    scrambled = random_tokens(subject.task, 8, min(trained, 64)).to(subject.device)
    try:
        _compare_futures(subject, scrambled, training=False)
    except CheckFailed:
        raise
    except (Exception, SystemExit):  # a plug-in need only take the task's own examples
        return


def _compare_futures(subject: Subject, examples: Tensor, training: bool) -> None:
    """At many places, an example goes on as another does. Nothing before that may change."""
    length = examples.shape[1]
    count = max(2, min(length - 1, _TOKENS // length))
    cuts = 1 + torch.randperm(length - 1, device=subject.device)[:count]
    if count < length - 1:
        cuts[0] = length - 1 - length // 16  # most tasks have their answers at the end
    own = examples[torch.arange(len(cuts)) % len(examples)]
    # Of the other examples, one whose very next token differs.
    differs = examples[:, cuts] != own.gather(1, cuts[:, None]).T
    other = examples[differs.int().argmax(0)]
    early = torch.arange(length, device=subject.device) < cuts[:, None]

    def outputs(tokens: Tensor) -> Tensor:
        with same_draws(subject.device), torch.set_grad_enabled(training):
            output = subject.model.train(training)(tokens).detach()
        subject.model.eval()
        return output[early].nan_to_num(0, 0, 0)

    plain = outputs(own)
    if gap(outputs(own.where(early, other)), plain) <= TOLERANCE:
        return
    if gap(outputs(own), plain) > TOLERANCE:
        raise CheckFailed(
            "the same input gives another output, so its causality can't be tested. Keep no state "
            "between calls, and draw from torch's own generator"
        )
    raise CheckFailed(
        f"it sees the future, since a later token changes an earlier output at length {length}. "
        "Pad convolutions on the left only, and take no mean or other statistic over the sequence"
    )


def fast_paths_match(subject: Subject) -> None:
    shortest = max(subject.task.min_length, subject.config.train.min_length or 0)
    lengths = {min(_GATHERED_LENGTH, length) for length in (shortest, subject.longest)}
    for plan in subject.plans:
        if not plan.attends:  # it has only its own path
            continue
        sink = subject.model.layers[plan.layer].sink
        for length in sorted(lengths):
            tokens = subject.tokens(length)
            uneven = torch.rand(2, 3 * length).argsort()[:, :length].sort().values.to(tokens.device)
            # The positions, the number of queries, and how many of them to take at a time.
            cases = [(None, length, None), (None, length - length // 3, 13)]
            for positions, queries, rows in [*cases, (uneven, (length + 1) // 2, 24)]:
                block = replace(random_block(plan, tokens, positions), sink=sink)
                _compare_paths(block, plan, queries, rows, consecutive=positions is None)
        if plan.path in _CLAIMS:
            block = random_block(plan, subject.tokens(subject.longest, count=1))
            _compare_rows(replace(block, sink=sink), plan)


def _difference(plan: LayerPlan, length: int) -> str:
    claim = _CLAIMS.get(plan.path, "hooks take the keys' places from block.keys")
    return f"from the reference attention at length {length}; check that {claim}"


@torch.no_grad()
def _compare_rows(raw: Block, plan: LayerPlan) -> None:
    """On a long input, the reference can afford only some of the queries."""
    length = raw.keys.stop
    block = opened(raw, plan)
    actual = attend_block(block, plan, consecutive=True).nan_to_num(0, 0, 0)
    fault = f"scoring differs {_difference(plan, length)}"
    for stop in range(length, 0, -max(1, length // 24)):
        part = block.part(slice(max(0, stop - 4), stop), slice(0, stop))
        expected = _reference(part, plan).nan_to_num(0, 0, 0)
        require_same(actual[:, :, part.queries], expected, fault, _LONG_TOLERANCE)


def _reference(block: Block, plan: LayerPlan) -> Tensor:
    return plan.encoding.adjust_output(block, attend_plainly(block, cast(Tensor, block.v), plan))


def _compare_paths(
    raw: Block, plan: LayerPlan, queries: int, rows: int | None, consecutive: bool
) -> None:
    length = raw.keys.stop
    vectors = [cast(Tensor, x).requires_grad_() for x in (raw.q, raw.k, raw.v, raw.inputs)]

    def last(count: int) -> Block:
        return opened(raw.part(slice(length - count, length), raw.keys), plan)

    # Always for every query, so that a hook which mistakes where a block starts is caught.
    expected = _reference(last(length), plan)[:, :, -queries:]
    if not expected.isfinite().all():  # as its scores at this length will say
        return
    require_same(_reference(last(1), plan), expected[:, :, -1:], _MIXES_QUERIES)
    fault = _difference(plan, length)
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
    length = min(subject.longest, max(_GATHERED_LENGTH, min(2 * subject.config.train.length, 600)))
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
        if not expected.isfinite().all():
            continue
        for how, pieces in splits.items():
            cache = Cache()
            decoded = torch.cat([model(piece, cache=cache) for piece in pieces], dim=1)
            fault = (
                f"decoding {how} differs from one full pass; check any cache_lookback, "
                "turns_keys_once or advance_state, and that no hook reads the input's length"
            )
            require_same(decoded, expected[:, : decoded.shape[1]], fault)
