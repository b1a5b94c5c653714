"""Causal attention under any encoding: picks the fastest path that the encoding's claims allow."""

import torch
from torch import Tensor

from posx.encodings.base import Encoding
from posx.model import fast_paths, pace
from posx.model.reference import open_block

# Query-key pairs in one block, over all examples and heads. On a CPU, blocks are sized for the
# cache. On a GPU, for few launches, and far below the 2^32 pairs past which a bias is misread.
_CPU_PAIRS = 2**21
_GPU_PAIRS = 2**26
_LONGEST_CPU_CALL = 2**14  # tokens; past this, one call could not be stopped for many seconds
_STRIP_ROWS = 192
_BAND_ROWS = 64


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
    block = open_block(q, k, encoding, layer, positions, inputs)
    batch, heads, length, head_width = k.shape
    needs_weights = encoding.overrides("value")
    unbiased = not needs_weights and not encoding.overrides("score")
    # Elsewhere torch falls back to a kernel that holds all T x T scores.
    fused = pace.current().fused and (q.is_cpu or (q.is_cuda and head_width % 8 == 0))
    pairs = (_CPU_PAIRS if q.is_cpu else _GPU_PAIRS) * pace.current().share
    # A GPU's kernel takes one mask for all examples, if they share it.
    shared = encoding.distance_only and positions is None and not needs_weights
    masks = 1 if shared and q.is_cuda and fused else batch
    rows = block_size or max(8 if q.is_cpu else 1, int(pairs) // (masks * heads * length))
    if not pace.current().fused:
        return fast_paths.in_blocks(block, v, encoding, rows)

    if q.is_cpu and length > _LONGEST_CPU_CALL and not torch.is_grad_enabled():
        fused = False
    if unbiased and fused and q.shape[2] == length and block_size is None:
        return fast_paths.causal(block, v, encoding)
    # The shortcuts lean on the CPU's fused kernel, and lose to one dense block in training.
    if q.is_cpu and not torch.is_grad_enabled():
        consecutive = positions is None
        if unbiased or (consecutive and encoding.distance_only and not needs_weights):
            return fast_paths.on_strip(block, v, encoding, block_size or _STRIP_ROWS)
        reach = encoding.constant_past
        if consecutive and reach is not None and length > 4 * reach:
            return fast_paths.in_band(block, v, encoding, block_size or _BAND_ROWS)
    return fast_paths.in_blocks(block, v, encoding, rows)
