"""The three steps at which an encoding acts on the tokens of one call, with any mask or cache.

`owner` is the module for which a cache keeps the earlier tokens.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from posx.encodings.base import Block, Encoding
from posx.encodings.learned import Clamp, Learned
from posx.encodings.plan import LayerPlan, layer_plans
from posx.errors import InputError
from posx.model.attention.cache import NewTokens
from posx.model.attention.dispatch import attend_block, decodes_fused, reads_only_distance
from posx.model.attention.fast_paths import for_one_query
from posx.model.attention.reference import opened, whole_block


def embedded(
    encoding: Encoding, x: Tensor, new: NewTokens, owner: nn.Module, within_table: bool = False
) -> Tensor:
    """[B, T, D] -> the same. `within_table` refuses positions that a table has no row for."""
    plan = layer_plans(encoding)[0]
    if "embed" not in plan.hooks:
        return x
    if new.tokens is None and "embed_tokens" in plan.hooks:
        raise InputError(f"{type(encoding).__name__} reads the tokens: pass tokens=[B, T]")

    def step(part: NewTokens, x: Tensor) -> Tensor:
        count = x.shape[1]
        keep = plan.embed_lookback
        if within_table:
            ids = part.position_ids(x, count)
            # Without a cache, the padding is still there, after the real tokens.
            if new.mask is not None and new.cache is None:
                ids = ids * (torch.arange(count, device=x.device) < new.mask.sum(1, keepdim=True))
            _require_rows(encoding, ids)
        ids = part.position_ids(x, count, keep)
        whole = part.with_earlier("x", x, keep)
        tokens = part.tokens_with_earlier(keep)
        if tokens is None:
            return tail(encoding.embed(whole, ids), count)
        return tail(encoding.embed_tokens(whole, ids, tokens), count)

    return new.run(owner, "embed", step, x)


def _require_rows(encoding: Encoding, ids: Tensor) -> None:
    for table in encoding.modules():
        if isinstance(table, Learned) and not isinstance(table, Clamp):
            last = table.sizes.max_position
            fits = ((ids >= 0) & (ids <= last)).all()
            problem = (
                f"the learned table has positions 0 to {last}, and this input is past them; "
                'raise train_length, or use encoding.extended("interpolate", length)'
            )
            if torch.compiler.is_compiling():
                torch._assert_async(fits, problem)
            elif not fits:
                raise InputError(problem)


def before_sublayer(
    x: Tensor, plan: LayerPlan, new: NewTokens, owner: nn.Module, sublayer: str
) -> Tensor:
    """[B, T, D] -> the same."""
    if "before_sublayer" not in plan.hooks:
        return x

    def hook(x: Tensor) -> Tensor:
        return plan.encoding.before_sublayer(x, plan.layer, sublayer)

    return new.run_local(owner, f"before {sublayer}", hook, x, plan.cache_lookback)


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
    block_size: int | None = None,
) -> Tensor:
    """q [B, H, Q, d], k and v [B, G, T, d] and the layer's inputs [B, T, D] -> [B, H, Q, d]"""

    def unpadded(new: NewTokens, q: Tensor, k: Tensor, v: Tensor, inputs: Tensor) -> Tensor:
        ids = new.position_ids(q, k.shape[2])
        block = whole_block(q, k, plan.layer, ids, inputs=inputs, v=v, tokens=new.tokens, sink=sink)
        if new.memory is None:
            return attend_block(opened(block, plan), plan, new.consecutive, block_size)
        return _attend_with_memory(block, plan, new, block_size)

    if new.mask is None and new.cache is None:
        return unpadded(new, q, k, v, inputs)

    def by_token(new: NewTokens, inputs: Tensor, *heads: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in heads)
        return unpadded(new, q, k, v, inputs).transpose(1, 2).flatten(2)

    heads = (x.transpose(1, 2) for x in (q, k, v))
    mixed = new.run(owner, "attention", by_token, inputs, *heads)
    return mixed.unflatten(-1, (q.shape[1], -1)).transpose(1, 2)


def _attend_with_memory(
    block: Block, plan: LayerPlan, new: NewTokens, block_size: int | None
) -> Tensor:
    """[B, H, Q, d], for a block of only the new tokens, before any hook."""
    memory = new.memory
    assert memory is not None and block.v is not None and block.inputs is not None
    if plan.path == "recurrent":
        block = opened(block, plan)
        out, memory.state = plan.encoding.advance_state(block, memory.state)
        return plan.encoding.adjust_output(block, out)

    keep = None
    if plan.window and plan.cache_lookback is not None:
        keep = plan.window - 1 + plan.cache_lookback
    q, k = plan.encoding.query_key(block) if plan.turns_keys_once else (block.q, block.k)
    if not plan.attends:
        q = new.with_earlier("q", q, None, dim=2)
    k = new.with_earlier("k", k, keep, dim=2)
    v = new.with_earlier("v", block.v, keep, dim=2)
    ids = new.position_ids(q, block.k.shape[2], keep)
    whole = whole_block(q, k, block.layer, ids, v=v, sink=block.sink)
    if not reads_only_distance(plan):
        inputs = new.with_earlier("inputs", block.inputs, keep)
        whole = replace(whole, inputs=inputs, tokens=new.tokens_with_earlier(keep))
    elif decodes_fused(q, block.sink):
        return for_one_query(whole, v, plan)
    whole = opened(whole, plan, plan.turns_keys_once)
    return attend_block(whole, plan, new.consecutive, block_size)[:, :, -block.q.shape[2] :]


def tail(x: Tensor, last: int | None) -> Tensor:
    """[B, T, ...] -> [B, last, ...]"""
    return x if last is None or last == x.shape[1] else x[:, -last:].contiguous()
