"""The three steps at which an encoding acts on the tokens of one call, with any mask or cache.

`owner` is the module for which a cache keeps the earlier tokens.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from posx.encodings.base import Block, Encoding
from posx.encodings.learned import Clamp, Learned
from posx.encodings.plan import LayerPlan, layer_plans
from posx.encodings.rope_methods import FarPositions
from posx.errors import InputError
from posx.model.attention.cache import NewTokens, Step
from posx.model.attention.dispatch import attend_block, decodes_fused, reads_only_distance
from posx.model.attention.fast_paths import (
    for_one_query,
    near_and_far_for_one_query,
    on_uneven_rows,
)
from posx.model.attention.reference import is_noisy, opened, whole_block

_MOST_UNEVEN_QUERIES = 64  # in one call with a mask for each example, which holds all their scores


def embedded(
    encoding: Encoding, x: Tensor, new: NewTokens, owner: nn.Module, within_table: bool = False
) -> Tensor:
    """[B, T, D] -> the same. `within_table` refuses positions that a table has no row for."""
    plan = layer_plans(encoding)[0]
    if "embed" not in plan.hooks:
        return x
    if new.tokens is None and "embed_tokens" in plan.hooks:
        raise InputError(f"{type(encoding).__name__} reads the tokens: pass tokens=[B, T]")

    def work(part: NewTokens, x: Tensor) -> Tensor:
        count = x.shape[1]
        if within_table:
            ids = part.position_ids(count, x.device)
            _require_rows(encoding, ids if part.mask is None else ids * part.mask)
        ids = part.position_ids(count, x.device, with_earlier=True)
        whole = part.with_earlier("x", x)
        if "embed_tokens" not in plan.hooks:
            return tail(encoding.embed(whole, ids), count)
        tokens = part.tokens_with_earlier()
        assert tokens is not None
        return tail(encoding.embed_tokens(whole, ids, tokens), count)

    return new.run(Step(owner, "embed", encoding, plan.embed_lookback), work, x)


def _require_rows(encoding: Encoding, ids: Tensor) -> None:
    for table in encoding.modules():
        if isinstance(table, Learned) and not isinstance(table, Clamp):
            last = table.sizes.max_position
            require(
                (ids >= 0) & (ids <= last),
                f"the learned table has positions 0 to {last}, and this input is past them; "
                'raise train_length, or use encoding.extended("interpolate", length)',
            )


def require(conditions: Tensor, problem: str) -> None:
    """Also under torch.compile, where a branch on a tensor would break the graph."""
    if torch.compiler.is_compiling():
        torch._assert_async(conditions.all(), problem)
    elif not conditions.all():
        raise InputError(problem)


def before_sublayer(
    x: Tensor, plan: LayerPlan, new: NewTokens, owner: nn.Module, sublayer: str
) -> Tensor:
    """[B, T, D] -> the same."""
    if "before_sublayer" not in plan.hooks:
        return x

    def hook(x: Tensor) -> Tensor:
        return plan.encoding.before_sublayer(x, plan.layer, sublayer)

    step = Step(owner, f"before {sublayer}", plan.encoding, plan.cache_lookback)
    return new.run_local(step, hook, x)


def attend_heads(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: LayerPlan,
    new: NewTokens,
    owner: nn.Module,
    *,
    inputs: Tensor,
    sink: Tensor | None = None,
    dropout: float = 0,
    block_size: int | None = None,
) -> Tensor:
    """q [B, H, Q, d], k and v [B, G, T, d] and the layer's inputs [B, T, D] -> [B, H, Q, d]"""

    def attend(part: NewTokens, q: Tensor, k: Tensor, v: Tensor, inputs: Tensor) -> Tensor:
        ids = part.position_ids(k.shape[2], k.device)
        given: dict[str, Any] = {"tokens": part.tokens, "sink": sink, "dropout": dropout}
        block = whole_block(q, k, plan.layer, ids, inputs=inputs, v=v, **given)
        if part.group is None:
            return attend_block(opened(block, plan), plan, part.consecutive, block_size)
        return _attend_with_memory(block, plan, part, block_size)

    if new.mask is None and new.cache is None:
        return attend(new, q, k, v, inputs)

    def by_token(part: NewTokens, inputs: Tensor, *heads: Tensor) -> Tensor:
        k, v, q = (x.transpose(1, 2) for x in heads)
        return attend(part, q, k, v, inputs).transpose(1, 2)

    keep = None
    if plan.path == "recurrent":
        keep = 0
    elif plan.window and plan.cache_lookback is not None:
        keep = plan.window - 1 + plan.cache_lookback
    masks_rows = (
        reads_only_distance(plan)
        and not (plan.log_scaled or is_noisy(plan) or sink is not None)
        and q.shape[2] <= _MOST_UNEVEN_QUERIES
    )
    step = Step(owner, "attention", plan.encoding, keep, plan.path == "recurrent", masks_rows)
    heads = (x.transpose(1, 2) for x in (k, v, q))
    if reads_only_distance(plan):  # it needs no inputs, so don't move them
        inputs = inputs[..., :1]
    return new.run(step, by_token, inputs, *heads).transpose(1, 2)


def _attend_with_memory(
    block: Block, plan: LayerPlan, new: NewTokens, block_size: int | None
) -> Tensor:
    """[B, H, Q, d], for a block of only the new tokens, before any hook."""
    group = new.group
    values = block.v
    inputs = block.inputs
    assert group is not None and values is not None and inputs is not None
    if plan.path == "recurrent":
        block = opened(block, plan)
        out, group.new_state = plan.encoding.advance_state(block, group.state())
        return plan.encoding.adjust_output(block, out)

    def with_earlier(name: str, heads: Tensor) -> Tensor:
        return group.extend(name, heads.transpose(1, 2)).transpose(1, 2)

    count = block.k.shape[2]
    queries = block.q.shape[2]
    q, k = plan.encoding.query_key(block) if plan.turns_keys_once else (block.q, block.k)
    if not plan.attends:
        q = with_earlier("q", q)
    rotated = replace(block, q=q, k=k)
    k = with_earlier("k", k)
    v = with_earlier("v", values)
    ids = group.ids(count, q.device, with_earlier=True)
    whole = whole_block(q, k, block.layer, ids, v=v, sink=block.sink, dropout=block.dropout)
    if group.earlier is None:
        own = group.order(count, q.device, with_earlier=False)[:, -queries:]
        back = (
            own[:, None, :, None] - group.order(count, q.device, with_earlier=True)[:, None, None]
        )
        return on_uneven_rows(whole, v, plan, block.positions[:, -queries:], back)
    if _keeps_far_keys(plan):
        far_q, far_k, _ = plan.encoding.prepare(rotated)
        far = replace(whole, q=far_q, k=with_earlier("far k", far_k))
        if decodes_fused(whole):
            return near_and_far_for_one_query(whole, far, v, plan)
    elif not reads_only_distance(plan):
        inputs = new.with_earlier("inputs", inputs)
        whole = replace(whole, inputs=inputs, tokens=new.tokens_with_earlier())
    elif decodes_fused(whole):
        return for_one_query(whole, v, plan)
    whole = opened(whole, plan, plan.turns_keys_once)
    return attend_block(whole, plan, new.consecutive, block_size)[:, :, -queries:]


def _keeps_far_keys(plan: LayerPlan) -> bool:
    """Whether each key can be rotated to its far position once, and not at every step."""
    alone = plan.path == "near_and_far" and "adjust_output" not in plan.hooks
    return alone and isinstance(plan.encoding, FarPositions) and not is_noisy(plan)


def tail(x: Tensor, last: int | None) -> Tensor:
    """[B, T, ...] -> [B, last, ...]"""
    return x if last is None or last == x.shape[1] else x[:, -last:].contiguous()
