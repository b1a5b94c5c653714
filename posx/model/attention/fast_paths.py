"""Ways to compute the reference attention in memory linear in length.

Each takes the whole sequence's block, v [B, H, T, d] and the queries to take at a time, and
returns [B, H, Q, d].
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from posx.encodings.base import Block
from posx.encodings.plan import LayerPlan
from posx.model.attention import context
from posx.model.attention.reference import (
    attend_plainly,
    hiding_mask,
    is_noisy,
    logits_of,
    mix_values,
    scaled_queries,
    weights_of,
)

# Never cuDNN's kernel. It gives NaN gradients with a mask at some lengths (pytorch/pytorch#196678),
# and takes up to a second to plan each new shape, of which a run has dozens.
_BIAS_KERNELS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_CAUSAL_KERNELS = [SDPBackend.FLASH_ATTENTION, *_BIAS_KERNELS]
_NEGLIGIBLE = 32  # in logits: a million such keys together weigh less than float32 rounds away
_SHORTEST_TRIMMED = 512
_ALIGNMENT = 8  # of a head's width, for a GPU's kernels
# The kernel behind scaled_dot_product_attention, which alone also returns the denominator.
_cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


def causal(block: Block, v: Tensor, plan: LayerPlan) -> Tensor:
    """No bias, and a query for every token: `is_causal` would misalign fewer."""
    q = scaled_queries(block, plan)
    with sdpa_kernel(_CAUSAL_KERNELS) if q.is_cuda else nullcontext():
        if block.sink is None:
            return F.scaled_dot_product_attention(
                q, block.k, v, dropout_p=block.dropout, is_causal=True
            )
        # The sink is a first token of value 0, which every query meets in one more dimension.
        width = q.shape[-1]
        room = (0, _ALIGNMENT, 1, 0)
        q = F.pad(q * width**-0.5, room, value=1)
        k = F.pad(block.k, room)
        k[:, :, 0, width] = block.sink
        out = F.scaled_dot_product_attention(
            q, k, F.pad(v, room), dropout_p=block.dropout, is_causal=True, scale=1
        )
        return out[:, :, 1:, :width]


def for_one_query(block: Block, v: Tensor, plan: LayerPlan) -> Tensor:
    """Decoding, which needs no mask. k and v may have fewer heads than q."""
    length = v.shape[2]
    if plan.window and plan.window < length:
        block = block.part(block.queries, slice(length - plan.window, length))
        v = v[:, :, block.keys]
    bias = plan.encoding.score(block)
    return _on_shared_keys(scaled_queries(block, plan), block.k, v, bias, dropout=0)


def near_and_far_for_one_query(near: Block, far: Block, v: Tensor, plan: LayerPlan) -> Tensor:
    """Decoding under `FarPositions`. Heads that share keys stand as one head's queries."""

    def products(block: Block) -> Tensor:
        q = scaled_queries(block, plan)
        return q.reshape(*v.shape[:2], -1, q.shape[-1]) @ block.k.mT

    logits = plan.encoding.choose(near, products(near), products(far)) * near.q.shape[-1] ** -0.5
    weights = (logits + hiding_mask(near, plan)).softmax(-1)
    return (weights @ v).reshape(*near.q.shape[:3], -1)


def on_uneven_rows(
    block: Block, v: Tensor, plan: LayerPlan, query_ids: Tensor, back: Tensor
) -> Tensor:
    """Decoding for examples whose keys end at different places, with a bias by distance or none.

    `query_ids` is [B|1, Q], and `back` [B, 1, Q, K] counts the tokens from each query to each key.
    """
    hidden = back < 0
    if plan.window:
        hidden |= back >= plan.window
    mask = torch.zeros_like(hidden, dtype=v.dtype).masked_fill_(hidden, -torch.inf)
    if "score" in plan.hooks:
        ids = torch.cat([x.expand(len(v), -1) for x in (block.positions, query_ids)], dim=1)
        queries = slice(block.keys.stop, ids.shape[1])
        bias = plan.encoding.score(replace(block, positions=ids, queries=queries))
        mask = mask if bias is None else mask + bias
    with sdpa_kernel(_BIAS_KERNELS) if v.is_cuda else nullcontext():
        return _on_shared_keys(block.q, block.k, v, mask, block.dropout)


def _on_shared_keys(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, dropout: float) -> Tensor:
    """k and v may have fewer heads than q. Those that share them stand as one head's queries."""
    batch, groups, length, _ = k.shape
    if bias is not None:
        bias = bias.to(q.dtype).expand(*q.shape[:3], length)
    if groups == q.shape[1]:
        return F.scaled_dot_product_attention(q, k, v, attn_mask=bias, dropout_p=dropout)
    if bias is not None:
        bias = bias.reshape(batch, groups, -1, length)
    grouped = q.reshape(batch, groups, -1, q.shape[-1])
    out = F.scaled_dot_product_attention(grouped, k, v, attn_mask=bias, dropout_p=dropout)
    return out.reshape(*q.shape[:3], -1)


def in_blocks(block: Block, v: Tensor, plan: LayerPlan, rows: int) -> Tensor:
    """Any encoding and any positions: asks the encoding for each block's bias."""

    def attend_to(queries: slice) -> Tensor:
        window = plan.window or queries.stop
        keys = slice(max(0, queries.start - window + 1), queries.stop)
        part = block.part(queries, keys)
        values = v if part is block else v[:, :, keys]
        if plan.rewrites or is_noisy(plan):
            return attend_plainly(part, values, plan)
        q = scaled_queries(part, plan)
        bias = plan.encoding.score(part)
        mask = hiding_mask(part, plan)
        # A GPU kernel misreads a float32 mask beside bf16 queries (pytorch/pytorch#191612).
        mask = mask if bias is None else mask + bias.to(q.dtype)
        trained = mask.requires_grad or (part.sink is not None and torch.is_grad_enabled())
        # The CPU's fused kernel has no gradient for a mask.
        fused = context.current().fused and not (q.is_cpu and trained)
        if "value" in plan.hooks or not fused:
            logits = ((q * q.shape[-1] ** -0.5) @ part.k.mT).add_(mask)
            return mix_values(part, weights_of(part, logits, plan), values, plan)
        k = part.k
        if part.sink is not None:  # a key of zeros, whose logit is all in the mask
            mask = mask.expand(-1, len(part.sink), -1, -1)
            sink = part.sink[:, None, None].to(q.dtype).expand(*mask.shape[:-1], 1)
            mask = torch.cat([mask, sink], dim=-1)
            k = F.pad(k, (0, 0, 0, 1))
            values = F.pad(values, (0, 0, 0, 1))
        with sdpa_kernel(_BIAS_KERNELS) if q.is_cuda else nullcontext():
            return F.scaled_dot_product_attention(
                q, k, values, attn_mask=mask.contiguous(), dropout_p=block.dropout
            )

    return _each_block(block, rows, attend_to)


def on_named_keys(block: Block, v: Tensor, plan: LayerPlan, rows: int) -> Tensor:
    """An encoding whose `sparse_score` names a few keys for each query, in linear time."""
    batch, heads, length = v.shape[:3]
    k, v = (x.transpose(1, 2).flatten(0, 2) for x in (block.k, v))  # a row for each token's head
    first_rows = length * torch.arange(batch, device=v.device)[:, None, None]
    head = torch.arange(heads, device=v.device)[:, None, None]

    def attend_to(queries: slice) -> Tensor:
        part = block.part(queries, block.keys)
        keys, bias = plan.encoding.sparse_score(part)
        back = torch.arange(queries.start, queries.stop, device=v.device)[:, None] - keys
        hidden = (keys < 0) | (back < 0) | (back >= (plan.window or length))
        chosen = (first_rows + keys.clamp(0, length - 1))[:, None] * heads + head  # [B, H, Q, n]
        q = scaled_queries(part, plan)[..., None, :]
        logits = (q @ F.embedding(chosen, k).mT)[..., 0, :] * q.shape[-1] ** -0.5 + bias
        weights = weights_of(part, logits.masked_fill(hidden[:, None], -torch.inf), plan)
        return (weights.to(v.dtype)[..., None, :] @ F.embedding(chosen, v))[..., 0, :]

    return _each_block(block, rows, attend_to)


def near_and_far(block: Block, v: Tensor, plan: LayerPlan, rows: int) -> Tensor:
    """An encoding with a `far_product`, at consecutive positions: two fused passes, merged."""
    reach, far_q, far_k = plan.encoding.far_product(block)
    near = block
    far = replace(block, q=far_q, k=far_k)
    if block.q.shape[2] > rows:  # a copy pays only if several blocks read it
        near = replace(near, k=near.k.contiguous())
        far = replace(far, k=far_k.contiguous())
        v = v.contiguous()

    def side(whole: Block, queries: slice, keys: slice, is_near: bool) -> tuple[Tensor, Tensor]:
        part = whole.part(queries, keys)
        own = queries.start - keys.start
        hidden = v.new_full((part.q.shape[2], part.k.shape[2]), -torch.inf)
        if is_near:
            mask = hidden.triu(own + 1) + hidden.tril(own - reach)
        else:
            mask = hidden.triu_(own - reach + 1)
        return _cpu_attention(scaled_queries(part, plan), part.k, v[:, :, keys], attn_mask=mask)

    def attend_to(queries: slice) -> Tensor:
        out, total = side(near, queries, slice(max(0, queries.start - reach), queries.stop), True)
        first = max(queries.start, reach)  # of the queries that have far keys
        far_keys = min(queries.stop - reach, far_k.shape[2])
        if far_keys > 0:
            far_out, far_total = side(far, slice(first, queries.stop), slice(0, far_keys), False)
            share = (far_total - total[:, :, first - queries.start :]).sigmoid()
            out[:, :, first - queries.start :].lerp_(far_out, share[..., None].to(v.dtype))
        return out

    return _each_block(block, rows, attend_to)


def on_strip(block: Block, v: Tensor, plan: LayerPlan, rows: int) -> Tensor:
    """A bias that depends on distance alone, or none, at consecutive positions.

    With a block's queries in reverse order, its mask at (i, j) depends only on i + j. So every
    mask is a view with strides (1, 1) of one row: the last query's bias, followed by -inf.
    """
    heads, length = v.shape[1:3]
    strip = v.new_zeros(1, heads, 1, length)
    if (bias := plan.encoding.score(block.part(slice(length - 1, length), block.keys))) is not None:
        strip = strip + bias.to(v.dtype)
    window = min(length, plan.window or length)
    strip[..., : length - window] = -torch.inf
    strip = F.pad(strip[0, :, 0], (0, min(rows, length)), value=-torch.inf).contiguous()
    k = block.k.contiguous()
    v = v.contiguous()
    q = scaled_queries(block, plan)
    offset = block.queries.start
    spans = [(slice(0, heads), window)]  # heads, and how far back they look
    if bias is not None and window > _SHORTEST_TRIMMED:
        reaches = _reaches(q, k, strip[:, :length])
        if min(reaches) < length // 2:
            spans = [(slice(head, head + 1), reach) for head, reach in enumerate(reaches)]

    def attend_to(queries: slice) -> Tensor:
        flipped = q[:, :, queries.start - offset : queries.stop - offset].flip(2)
        outputs = []
        for some, reach in spans:
            keys = slice(max(0, queries.start - reach), queries.stop)
            shape = (1, some.stop - some.start, flipped.shape[2], keys.stop - keys.start)
            start = some.start * strip.shape[1] + length - shape[3]
            mask = strip.as_strided(shape, (0, strip.shape[1], 1, 1), start)
            parts = flipped[:, some], k[:, some, keys], v[:, some, keys]
            outputs.append(F.scaled_dot_product_attention(*parts, attn_mask=mask))
        return torch.cat(outputs, dim=1).flip(2)

    return _each_block(block, rows, attend_to)


def _reaches(q: Tensor, k: Tensor, strip: Tensor) -> list[int]:
    """For each head, the distance past which its bias [H, T] leaves keys no weight that matters.

    No content can lift such a key to within `_NEGLIGIBLE` of the query's own. Leaving them out also
    spares the CPU their denormal weights, which are many times slower to multiply.
    """
    q_norm, k_norm = (torch.linalg.vector_norm(x, dim=-1).amax((0, 2)) for x in (q, k))
    floor = strip[:, -1] - 2 * q_norm * k_norm * q.shape[-1] ** -0.5 - _NEGLIGIBLE
    negligible = strip < floor[:, None]  # never, where either is NaN
    return (strip.shape[1] - 1 - negligible.int().argmin(1)).tolist()


def in_band(block: Block, v: Tensor, plan: LayerPlan, rows: int) -> Tensor:
    """An encoding that treats all keys past some distance alike, at consecutive positions.

    Among a block's far keys the bias is constant, so they get plain fused attention. Its result
    then joins the nearby keys as one more key, in the place of the nearest far one.
    """
    assert plan.constant_past is not None
    reach = plan.constant_past
    k = block.k.contiguous()
    v = v.contiguous()
    by_symbol = _once_for_each_symbol(block, k, v)

    def attend_far(q: Tensor, count: int) -> tuple[Tensor, Tensor]:
        if by_symbol is None:
            return _attend_unmasked(q, k[:, :, :count], v[:, :, :count])
        # n equal keys weigh as one whose logit is higher by log n.
        ids, keys, values = by_symbol
        repeats = torch.zeros(len(q), keys.shape[2]).scatter_(1, ids[:, :count], 1, reduce="add")
        return _cpu_attention(q, keys, values, attn_mask=repeats.log_()[:, None, None])

    def attend_to(queries: slice) -> Tensor:
        edge = max(0, queries.start - reach)
        near = block.part(queries, slice(edge, queries.stop))
        q = scaled_queries(near, plan)
        far_out, far_total = attend_far(q, edge + 1)
        logits = logits_of(near, plan)
        edge_logit = (q @ k[:, :, edge, :, None])[..., 0] * q.shape[-1] ** -0.5
        logits[..., 0] += far_total - edge_logit
        weights = logits.softmax(-1)
        out = mix_values(near, weights, v[:, :, near.keys], plan)
        return out + weights[..., :1].to(v.dtype) * (far_out - v[:, :, edge, None])

    return _each_block(block, rows, attend_to)


def _once_for_each_symbol(block: Block, k: Tensor, v: Tensor) -> tuple[Tensor, ...] | None:
    """Ids [B, T] into keys and values [B, H, S, d], if these depend on the token alone.

    They usually do in a first layer, whose far keys then take time linear in length.
    """
    plain = k.is_cpu and k.dtype == torch.float32 and not torch.is_grad_enabled()
    if block.layer or block.tokens is None or not plain:
        return None
    symbols, ids = block.tokens.unique(return_inverse=True)
    if ids.shape[1] != k.shape[2] or 3 * len(symbols) > k.shape[2]:
        return None
    index = ids[:, None, :, None].expand_as(k)
    tables = [
        x.new_zeros(*x.shape[:2], len(symbols), x.shape[3]).scatter_(2, index, x) for x in (k, v)
    ]
    same = all(table.gather(2, index).equal(x) for table, x in zip(tables, (k, v), strict=True))
    return (ids, *tables) if same else None


def _attend_unmasked(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The output [B, H, Q, d], and the log of each query's softmax denominator [B, H, Q]."""
    if q.is_cpu and not torch.is_grad_enabled():
        return _cpu_attention(q.contiguous(), k, v)
    logits = q @ k.mT * q.shape[-1] ** -0.5
    return logits.softmax(-1).to(v.dtype) @ v, logits.logsumexp(-1)


def _each_block(block: Block, rows: int, attend_to: Callable[[slice], Tensor]) -> Tensor:
    first = block.queries.start
    end = block.queries.stop
    if end - first <= rows:
        return attend_to(block.queries)
    # Last block first: each then fits in the memory that the one before it freed.
    outputs = []
    for start in reversed(range(first, end, rows)):
        stop = min(start + rows, end)
        outputs.append(attend_to(slice(start, stop)))
        context.current().on_block((stop - start) * stop)
    return torch.cat(outputs[::-1], dim=2)
