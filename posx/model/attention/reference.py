"""The definition of attention. Every fast path is tested against `attend_plainly`.

`encoding` here is always what `Encoding.at_layer` gave for the block's layer.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from posx.encodings.base import REWRITING_HOOKS, Block, Encoding
from posx.errors import InputError

_NEWTON_STEPS = 10  # enough for float32, at a million keys


def whole_block(q: Tensor, k: Tensor, layer: int, positions: Tensor | None, **others: Any) -> Block:
    """The whole sequence, whose last tokens have the queries. `others` are fields of `Block`."""
    length = k.shape[2]
    ids = torch.arange(length, device=q.device) if positions is None else positions
    queries, keys = slice(length - q.shape[2], length), slice(0, length)
    return Block(layer, q, k, ids.reshape(-1, length), queries, keys, **others)


def open_block(
    q: Tensor,
    k: Tensor,
    encoding: Encoding,
    layer: int = 0,
    positions: Tensor | None = None,
    inputs: Tensor | None = None,
    **others: Any,
) -> Block:
    return opened(whole_block(q, k, layer, positions, inputs=inputs, **others), encoding)


def opened(block: Block, encoding: Encoding, turned: bool = False) -> Block:
    """With keys for each head, and after the once-a-layer hooks. `turned` skips `query_key`."""
    if (shared := block.q.shape[1] // block.k.shape[1]) > 1:  # by neighbouring heads
        v = None if block.v is None else block.v.repeat_interleave(shared, dim=1)
        block = replace(block, k=block.k.repeat_interleave(shared, dim=1), v=v)
    if encoding.overrides("query_key") and not turned:
        q, k = encoding.query_key(block)
        block = replace(block, q=q, k=k)
    if encoding.overrides("prepare"):
        block = replace(block, prepared=encoding.prepare(block))
    return block


def rewrites_attention(encoding: Encoding) -> bool:
    """Whether the weights are anything but a softmax of q.k and a bias."""
    hooked = any(map(encoding.overrides, REWRITING_HOOKS))
    return hooked or encoding.uses_entmax or _is_noisy(encoding)


def _is_noisy(encoding: Encoding) -> bool:
    # The mode alone would not do: an encoding that is built to be scored or drawn starts in it.
    return encoding.logit_noise_std > 0 and encoding.training and torch.is_grad_enabled()


def scaled_queries(block: Block, encoding: Encoding) -> Tensor:
    """[B, H, Q, d]"""
    return _log_scaled(block.q, block, encoding)


def _log_scaled(x: Tensor, block: Block, encoding: Encoding) -> Tensor:
    """x [B, H, Q, n] times the log-length scale, which must not touch any bias."""
    if encoding.log_scale is None:
        return x
    visible = torch.arange(block.queries.start + 1, block.queries.stop + 1, device=x.device)
    if encoding.attention_window:
        visible = visible.clamp(max=encoding.attention_window)
    gain = encoding.log_scale[block.layer, :, None, None] * visible[:, None].log1p()
    return x * gain.to(x.dtype)


def hiding_mask(block: Block, encoding: Encoding) -> Tensor:
    """[1, 1, Q, K]: -inf for a key that is later or past the window, by token order."""
    shape, own = (1, 1, block.q.shape[2], block.k.shape[2]), block.queries.start - block.keys.start
    hidden = torch.full(shape, -torch.inf, device=block.q.device, dtype=block.q.dtype)
    if window := encoding.attention_window:
        return hidden.triu(own + 1) + hidden.tril(own - window)
    return hidden.triu_(own + 1)


def logits_of(block: Block, encoding: Encoding, causal: bool = True) -> Tensor:
    """[B, H, Q, K]"""
    if encoding.overrides("replace_product"):
        products = _log_scaled(encoding.replace_product(block), block, encoding)
    else:
        products = scaled_queries(block, encoding) @ block.k.mT
    logits = products * block.q.shape[-1] ** -0.5
    if (bias := encoding.score(block)) is not None:
        logits = logits + bias
    if _is_noisy(encoding):
        logits = logits + encoding.logit_noise_std * torch.randn(logits.shape, device=logits.device)
    hidden = hiding_mask(block, encoding) < (0 if causal else -torch.inf)
    logits = logits.masked_fill(hidden, -torch.inf)
    if encoding.overrides("adjust_logits"):
        logits = encoding.adjust_logits(block, logits).masked_fill(hidden, -torch.inf)
    return logits


def weights_of(block: Block, logits: Tensor, encoding: Encoding) -> Tensor:
    """[B, H, Q, K] -> the same."""
    if encoding.overrides("replace_softmax"):
        if block.sink is not None:
            raise InputError("this model has a sink, which needs the softmax that is replaced")
        return encoding.replace_softmax(block, logits)
    if block.sink is not None:
        sink = block.sink[:, None, None].to(logits.dtype).expand(*logits.shape[:-1], 1)
        logits = torch.cat([logits, sink], dim=-1)
    weights = entmax(logits) if encoding.uses_entmax else logits.softmax(-1)
    return weights if block.sink is None else weights[..., :-1]


def mix_values(block: Block, weights: Tensor, v: Tensor, encoding: Encoding) -> Tensor:
    """weights [B, H, Q, K] and v [B, H, K, d] -> [B, H, Q, d]"""
    weights = weights.to(v.dtype)
    term = encoding.value(block, weights)
    return weights @ v if term is None else weights @ v + term


def attend_plainly(block: Block, v: Tensor, encoding: Encoding, causal: bool = True) -> Tensor:
    """[B, H, Q, d], in memory quadratic in length, and before `adjust_output`."""
    if encoding.overrides("replace_attention"):
        return encoding.replace_attention(block)
    weights = weights_of(block, logits_of(block, encoding, causal), encoding)
    return mix_values(block, weights, v, encoding)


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
