"""The definition of attention. Every fast path is tested against `attend_plainly`."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from posx.encodings.base import Block, of_layer
from posx.encodings.plan import LayerPlan
from posx.errors import InputError

_NEWTON_STEPS = 10  # enough for float32, at a million keys


def whole_block(q: Tensor, k: Tensor, layer: int, positions: Tensor | None, **others: Any) -> Block:
    """The whole sequence, whose last tokens have the queries. `others` are fields of `Block`."""
    length = k.shape[2]
    if positions is None:
        positions = torch.arange(length, device=q.device)
    return Block(
        layer=layer,
        q=q,
        k=k,
        queries=slice(length - q.shape[2], length),
        keys=slice(0, length),
        positions=positions.reshape(-1, length),
        **others,
    )


def open_block(
    q: Tensor, k: Tensor, plan: LayerPlan, *, positions: Tensor | None = None, **others: Any
) -> Block:
    return opened(whole_block(q, k, plan.layer, positions, **others), plan)


def opened(block: Block, plan: LayerPlan, rotated: bool = False) -> Block:
    """With keys for each head, and after the once-a-layer hooks. `rotated` skips `query_key`."""
    shared = block.q.shape[1] // block.k.shape[1]  # by neighbouring heads
    if shared > 1:
        v = None if block.v is None else block.v.repeat_interleave(shared, dim=1)
        block = replace(block, k=block.k.repeat_interleave(shared, dim=1), v=v)
    if "query_key" in plan.hooks and not rotated:
        q, k = plan.encoding.query_key(block)
        block = replace(block, q=q, k=k)
    if "prepare" in plan.hooks:
        block = replace(block, prepared=plan.encoding.prepare(block))
    return block


def is_noisy(plan: LayerPlan) -> bool:
    # The mode alone would not do: an encoding that is built to be scored or drawn starts in it.
    return plan.logit_noise > 0 and plan.encoding.training and torch.is_grad_enabled()


def scaled_queries(block: Block, plan: LayerPlan) -> Tensor:
    """[B, H, Q, d]"""
    return _log_scaled(block.q, block, plan)


def _log_scaled(x: Tensor, block: Block, plan: LayerPlan) -> Tensor:
    """x [B, H, Q, n] times the log-length scale, which must not touch any bias."""
    if not plan.log_scaled:
        return x
    visible = torch.arange(block.queries.start + 1, block.queries.stop + 1, device=x.device)
    if plan.window:
        visible = visible.clamp(max=plan.window)
    gain = of_layer(plan.scaled_by.log_scale, block.layer)[:, None, None] * visible[:, None].log1p()
    return x * gain.to(x.dtype)


def hiding_mask(block: Block, plan: LayerPlan) -> Tensor:
    """[1, 1, Q, K]: -inf for a key that is later or past the window, by token order."""
    shape = (1, 1, block.q.shape[2], block.k.shape[2])
    own = block.queries.start - block.keys.start
    hidden = torch.full(shape, -torch.inf, device=block.q.device, dtype=block.q.dtype)
    if plan.window:
        return hidden.triu(own + 1) + hidden.tril(own - plan.window)
    return hidden.triu_(own + 1)


def logits_of(block: Block, plan: LayerPlan, causal: bool = True) -> Tensor:
    """[B, H, Q, K]"""
    if "replace_product" in plan.hooks:
        products = _log_scaled(plan.encoding.replace_product(block), block, plan)
    else:
        products = scaled_queries(block, plan) @ block.k.mT
    logits = products * block.q.shape[-1] ** -0.5
    if (bias := plan.encoding.score(block)) is not None:
        logits = logits + bias
    if is_noisy(plan):
        logits = logits + plan.logit_noise * torch.randn(logits.shape, device=logits.device)
    hidden = hiding_mask(block, plan) < (0 if causal else -torch.inf)
    logits = logits.masked_fill(hidden, -torch.inf)
    if "adjust_logits" in plan.hooks:
        logits = plan.encoding.adjust_logits(block, logits).masked_fill(hidden, -torch.inf)
    return logits


def weights_of(block: Block, logits: Tensor, plan: LayerPlan) -> Tensor:
    """[B, H, Q, K] -> the same."""
    weights = _normalised(block, logits, plan)
    return F.dropout(weights, block.dropout) if block.dropout else weights


def _normalised(block: Block, logits: Tensor, plan: LayerPlan) -> Tensor:
    if "replace_softmax" in plan.hooks:
        if block.sink is not None:
            raise InputError("this model has a sink, which needs the softmax that is replaced")
        return plan.encoding.replace_softmax(block, logits)
    if block.sink is not None:
        sink = block.sink[:, None, None].to(logits.dtype).expand(*logits.shape[:-1], 1)
        logits = torch.cat([logits, sink], dim=-1)
    weights = entmax(logits) if plan.entmax else logits.softmax(-1)
    return weights if block.sink is None else weights[..., :-1]


def mix_values(block: Block, weights: Tensor, v: Tensor, plan: LayerPlan) -> Tensor:
    """weights [B, H, Q, K] and v [B, H, K, d] -> [B, H, Q, d]"""
    weights = weights.to(v.dtype)
    term = plan.encoding.value(block, weights)
    return weights @ v if term is None else weights @ v + term


def attend_plainly(block: Block, v: Tensor, plan: LayerPlan, causal: bool = True) -> Tensor:
    """[B, H, Q, d], in memory quadratic in length, and before `adjust_output`."""
    if "replace_attention" in plan.hooks:
        return plan.encoding.replace_attention(block)
    weights = weights_of(block, logits_of(block, plan, causal), plan)
    return mix_values(block, weights, v, plan)


def entmax(logits: Tensor) -> Tensor:
    """[..., K] -> max(0, z / 2 - tau)^2, with the tau that makes each row add up to 1."""
    half = logits.float() / 2
    fixed = half.detach()
    # The norm of the excess is convex in tau, so Newton's method rises to the root from below.
    tau = fixed.amax(-1, keepdim=True) - 1
    for _ in range(_NEWTON_STEPS):
        excess = (fixed - tau).relu_()
        norm = torch.linalg.vector_norm(excess, dim=-1, keepdim=True)
        tau = tau + norm * (norm - 1) / excess.sum(-1, keepdim=True)
    # One more step, which moves nothing, gives tau its exact gradient.
    excess = (half - tau).relu()
    step = (excess.square().sum(-1, keepdim=True) - 1) / (2 * excess.detach().sum(-1, keepdim=True))
    return (half - tau - step).relu().square()
