"""Causal attention under any encoding: picks the fastest path that the encoding's claims allow."""

import torch
import torch.nn.functional as F
from torch import Tensor

from posx.encodings.base import Block, Encoding
from posx.model.attention import context, fast_paths
from posx.model.attention.reference import open_block, rewrites_attention

# Query-key pairs in one block, over all examples and heads. On a CPU, blocks are sized for the
# cache. On a GPU, for few launches, and far below the 2^32 pairs past which a bias is misread.
_CPU_PAIRS = 2**21
_GPU_PAIRS = 2**26
_LONGEST_CPU_CALL = 2**14  # tokens; past this, one call could not be stopped for many seconds
_STRIP_ROWS = 192
_BAND_ROWS = 64
_WINDOW_ROWS = 64


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    encoding: Encoding,
    layer: int = 0,
    *,
    positions: Tensor | None = None,
    inputs: Tensor | None = None,
    block_size: int | None = None,
) -> Tensor:
    """q [B, H, Q, d] and k, v [B, H, T, d] -> [B, H, Q, d]. The queries are the last Q tokens'.

    `positions` [T] or [B, T] defaults to 0..T-1, and only then are distance shortcuts taken.
    `inputs` [B, T, D] is the layer's input, for encodings that read it.
    `block_size` is the number of queries to take at a time.
    """
    encoding = encoding.at_layer(layer)
    block = open_block(q, k, encoding, layer, positions, inputs)
    extra = block.q.shape[-1] - v.shape[-1]
    if extra > 0 and not encoding.overrides("value"):  # fused kernels need values as wide as keys
        wide = _by_fastest_path(
            block, F.pad(v, (0, extra)), encoding, positions is None, block_size
        )
        return wide[..., :-extra]
    return _by_fastest_path(block, v, encoding, positions is None, block_size)


def _by_fastest_path(
    block: Block, v: Tensor, encoding: Encoding, consecutive: bool, block_size: int | None
) -> Tensor:
    q, (batch, heads, length, head_width) = block.q, block.k.shape
    rewritten = rewrites_attention(encoding)
    needs_weights = rewritten or encoding.overrides("value")
    unbiased = not needs_weights and not encoding.overrides("score")
    window = min(length, encoding.attention_window or length)
    # Elsewhere torch falls back to a kernel that holds all T x T scores.
    fused = context.current().fused and (q.is_cpu or (q.is_cuda and head_width % 8 == 0))
    pairs = (_CPU_PAIRS if q.is_cpu else _GPU_PAIRS) * context.current().share
    pairs /= 2 if rewritten else 1  # such hooks hold several values for each pair
    # A GPU's kernel takes one mask for all examples, if they share it.
    shared = encoding.distance_only and consecutive and not needs_weights
    masks = 1 if shared and q.is_cuda and fused else batch
    rows = max(8 if q.is_cpu else 1, int(pairs) // (masks * heads * min(length, 2 * window)))
    if window < length:  # a block reads the windows of all its queries, so keep it near one's size
        rows = min(rows, max(window, _WINDOW_ROWS if q.is_cpu else 16 * _WINDOW_ROWS))
    rows = block_size or rows
    if rewritten or not context.current().fused:
        return fast_paths.in_blocks(block, v, encoding, rows)

    if q.is_cpu and length > _LONGEST_CPU_CALL and not torch.is_grad_enabled():
        fused = False
    if unbiased and fused and q.shape[2] == length == window and block_size is None:
        return fast_paths.causal(block, v, encoding)
    # The shortcuts lean on the CPU's fused kernel, and lose to one dense block in training.
    if q.is_cpu and not torch.is_grad_enabled():
        if unbiased or (consecutive and encoding.distance_only and not needs_weights):
            rows = block_size or min(_STRIP_ROWS, max(_WINDOW_ROWS, window))
            return fast_paths.on_strip(block, v, encoding, rows)
        reach = encoding.constant_past
        if consecutive and reach is not None and window == length > 4 * reach:
            return fast_paths.in_band(block, v, encoding, block_size or _BAND_ROWS)
    return fast_paths.in_blocks(block, v, encoding, rows)
