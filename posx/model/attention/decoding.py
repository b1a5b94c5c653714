"""Attention from new tokens to the earlier ones, keeping no more than the encoding needs."""

from dataclasses import replace

from torch import Tensor

from posx.encodings.base import Block, Encoding
from posx.model.attention.cache import NewTokens
from posx.model.attention.dispatch import attend_block, decodes_fused, reads_only_distance
from posx.model.attention.fast_paths import for_one_query
from posx.model.attention.reference import opened, whole_block


def attend_with_memory(
    block: Block, own: Encoding, new: NewTokens, block_size: int | None
) -> Tensor:
    """[B, H, Q, d], for a block of only the new tokens, before any hook."""
    memory, lookback, turned = new.memory, own.cache_lookback, own.turns_keys_once
    v, inputs = block.v, block.inputs
    assert memory is not None and v is not None and inputs is not None
    lean = reads_only_distance(own)
    replaced = not lean and own.overrides("replace_attention")
    if replaced and own.overrides("advance_state") and lookback == 0 and turned:
        block = opened(block, own)
        out, memory.state = own.advance_state(block, memory.state)
        return own.adjust_output(block, out)

    window, (count, queries) = own.attention_window, (block.k.shape[2], block.q.shape[2])
    keep = None if replaced or lookback is None or window is None else window - 1 + lookback
    q, k = own.query_key(block) if turned else (block.q, block.k)
    q = new.with_earlier("q", q, None, dim=2) if replaced else q
    k, v = new.with_earlier("k", k, keep, dim=2), new.with_earlier("v", v, keep, dim=2)
    whole = whole_block(q, k, block.layer, new.position_ids(q, count, keep), v=v, sink=block.sink)
    if lean and decodes_fused(q, block.sink):
        return for_one_query(whole, v, own)
    if not lean:
        inputs = new.with_earlier("inputs", inputs, keep)
        whole = replace(whole, inputs=inputs, tokens=new.tokens_with_earlier(keep))
    out = attend_block(opened(whole, own, turned), own, new.consecutive, block_size)
    return out[:, :, -queries:]
