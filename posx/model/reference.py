"""The definition of attention. Every fast path is tested against `attend_plainly`."""

from dataclasses import replace

import torch
from torch import Tensor

from posx.encodings.base import Block, Encoding
from posx.errors import InputError


def open_block(
    q: Tensor,
    k: Tensor,
    encoding: Encoding,
    layer: int = 0,
    positions: Tensor | None = None,
    inputs: Tensor | None = None,
) -> Block:
    """The whole sequence as one block, after the encoding's once-a-layer hooks."""
    if q.ndim != 4 or k.ndim != 4 or q.shape[2] > k.shape[2]:
        raise InputError(
            f"expected q [B, H, Q, d] and k [B, H, T, d] with Q <= T, "
            f"not {list(q.shape)} and {list(k.shape)}"
        )
    length = k.shape[2]
    if positions is None:
        positions = torch.arange(length, device=q.device)
    elif positions.shape[-1] != length:
        raise InputError(f"expected positions [T] or [B, T] with T = {length}")
    queries, keys = slice(length - q.shape[2], length), slice(0, length)
    block = Block(layer, q, k, positions.reshape(-1, length), queries, keys, inputs)
    if encoding.overrides("query_key"):
        q, k = encoding.query_key(block)
        block = replace(block, q=q, k=k)
    if encoding.overrides("prepare"):
        block = replace(block, prepared=encoding.prepare(block))
    return block


def scaled_queries(block: Block, encoding: Encoding) -> Tensor:
    """[B, H, Q, d]: the queries times the log-length scale, which must not touch any bias."""
    if encoding.log_scale is None:
        return block.q
    visible = torch.arange(block.queries.start + 1, block.queries.stop + 1, device=block.q.device)
    gain = encoding.log_scale[block.layer, :, None, None] * visible[:, None].log1p()
    return block.q * gain.to(block.q.dtype)


def future_mask(block: Block) -> Tensor:
    """[1, 1, Q, K]: -inf where the key comes later, by token order and not by position id."""
    shape = (1, 1, block.q.shape[2], block.k.shape[2])
    hidden = torch.full(shape, -torch.inf, device=block.q.device, dtype=block.q.dtype)
    return hidden.triu_(block.queries.start - block.keys.start + 1)


def logits_of(block: Block, encoding: Encoding, causal: bool = True) -> Tensor:
    """[B, H, Q, K]"""
    logits = scaled_queries(block, encoding) @ block.k.mT * block.q.shape[-1] ** -0.5
    if (bias := encoding.score(block)) is not None:
        logits = logits + bias
    return logits.masked_fill(future_mask(block) < 0, -torch.inf) if causal else logits


def mix_values(block: Block, weights: Tensor, v: Tensor, encoding: Encoding) -> Tensor:
    """weights [B, H, Q, K] and v [B, H, K, d] -> [B, H, Q, d]"""
    weights = weights.to(v.dtype)
    term = encoding.value(block, weights)
    return weights @ v if term is None else weights @ v + term


def attend_plainly(block: Block, v: Tensor, encoding: Encoding, causal: bool = True) -> Tensor:
    """[B, H, Q, d], in memory quadratic in length."""
    return mix_values(block, logits_of(block, encoding, causal).softmax(-1), v, encoding)
