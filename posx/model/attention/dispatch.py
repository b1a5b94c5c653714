"""Causal attention under any encoding: picks the fastest path that the encoding's claims allow."""

import torch
import torch.nn.functional as F
from torch import Tensor

from posx.encodings.base import WEIGHT_HOOKS, Block, Encoding
from posx.encodings.positions import require_none_drawn
from posx.errors import InputError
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
_SPLIT_ROWS = 256
_SHORTEST_GATHERED = 128  # tokens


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
    tokens: Tensor | None = None,
) -> Tensor:
    """q [B, H, Q, d] and k, v [B, H, T, d] -> [B, H, Q, d]. The queries are the last Q tokens'.

    `positions` [T] or [B, T] defaults to 0..T-1, and only then are distance shortcuts taken.
    `inputs` [B, T, D] and `tokens` [B, T] are for encodings that read them.
    `block_size` is the number of queries to take at a time. k and v may have fewer heads than q.
    """
    _check_shapes(q, k, v, positions, inputs, tokens)
    if positions is None:
        require_none_drawn(encoding.options, training=False)
    own = encoding.at_layer(layer)
    if own.overrides("replace_attention") and q.shape[2] < k.shape[2]:
        raise InputError(f"{type(encoding).__name__} replaces attention, and needs all T queries")
    block = open_block(q, k, own, layer, positions, inputs, v=v, tokens=tokens)
    return attend_block(block, own, positions is None, block_size)


def reads_only_distance(encoding: Encoding) -> bool:
    """Whether a layer needs nothing of earlier tokens but turned keys, values and positions."""
    biased = encoding.distance_only or not encoding.overrides("score")
    others = any(
        map(encoding.overrides, ("prepare", "value", "replace_attention", "adjust_output"))
    )
    return encoding.turns_keys_once and biased and not (others or rewrites_attention(encoding))


def decodes_fused(q: Tensor, sink: Tensor | None) -> bool:
    """Whether these queries can take `for_one_query`, if their layer `reads_only_distance`."""
    lean = q.shape[2] == 1 and q.is_cpu and sink is None and not torch.is_grad_enabled()
    return lean and context.current().fused


def attend_block(
    block: Block, encoding: Encoding, consecutive: bool, block_size: int | None = None
) -> Tensor:
    """[B, H, Q, d] for a whole sequence's block, whose positions may be known to rise by one."""
    v = block.v
    assert v is not None
    if decodes_fused(block.q, block.sink) and reads_only_distance(encoding):
        return fast_paths.for_one_query(block, v, encoding)
    extra = block.q.shape[-1] - v.shape[-1]
    if encoding.overrides("replace_attention"):
        out = encoding.replace_attention(block)
    elif extra > 0 and not encoding.overrides("value"):  # fused kernels need values as wide as keys
        out = _by_fastest_path(block, F.pad(v, (0, extra)), encoding, consecutive, block_size)
        out = out[..., :-extra]
    else:
        out = _by_fastest_path(block, v, encoding, consecutive, block_size)
    return encoding.adjust_output(block, out)


def _check_shapes(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor | None,
    inputs: Tensor | None,
    tokens: Tensor | None,
) -> None:
    fits = q.ndim == k.ndim == v.ndim == 4 and k.shape[:3] == v.shape[:3] and len(q) == len(k)
    if not fits or q.shape[2] > k.shape[2] or q.shape[1] % k.shape[1]:
        raise InputError(
            "expected q [B, H, Q, d] and k, v [B, H, T, d] with Q <= T, where k and v may have "
            f"heads that divide H; not {list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
        )
    length = k.shape[2]
    if positions is not None and positions.shape[-1] != length:
        raise InputError(f"expected positions [T] or [B, T] with T = {length}")
    for name, given, rank in (("inputs [B, T, D]", inputs, 3), ("tokens [B, T]", tokens, 2)):
        if given is not None and (given.ndim != rank or given.shape[1] != length):
            raise InputError(
                f"expected {name} for all T = {length} tokens, not {list(given.shape)}"
            )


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
    # The shortcuts lean on the CPU's fused kernel, and lose to one dense block in training.
    shortcuts = q.is_cpu and not torch.is_grad_enabled() and block.sink is None
    if rewritten and shortcuts and consecutive and window == length and _splits(block, encoding):
        return fast_paths.near_and_far(block, v, encoding, block_size or _SPLIT_ROWS)
    if not (needs_weights or unbiased) and (count := _count_named_keys(block, encoding)):
        rows = block_size or max(1, int(pairs) // (2 * batch * heads * count * head_width))
        return fast_paths.on_named_keys(block, v, encoding, rows)
    if rewritten or not context.current().fused:
        return fast_paths.in_blocks(block, v, encoding, rows)

    if q.is_cpu and length > _LONGEST_CPU_CALL and not torch.is_grad_enabled():
        fused = False
    if unbiased and fused and q.shape[2] == length == window and block_size is None:
        return fast_paths.causal(block, v, encoding)
    if shortcuts:
        if unbiased or (consecutive and encoding.distance_only and not needs_weights):
            rows = block_size or min(_STRIP_ROWS, max(_WINDOW_ROWS, window))
            return fast_paths.on_strip(block, v, encoding, rows)
        reach = encoding.constant_past
        if consecutive and reach is not None and window == length > 4 * reach:
            return fast_paths.in_band(block, v, encoding, block_size or _BAND_ROWS)
    return fast_paths.in_blocks(block, v, encoding, rows)


def _splits(block: Block, encoding: Encoding) -> bool:
    """Whether its `far_product` is all that sets it apart from plain attention."""
    hooks = [hook for hook in WEIGHT_HOOKS if encoding.overrides(hook)]
    plain = hooks == ["replace_product"] and not encoding.uses_entmax
    return plain and encoding.far_product(block) is not None


def _count_named_keys(block: Block, encoding: Encoding) -> int | None:
    """For each query, if they are few enough that gathering them pays."""
    length = block.keys.stop
    if length <= _SHORTEST_GATHERED or not encoding.overrides("sparse_score"):
        return None
    named = encoding.sparse_score(block.part(slice(length - 1, length), block.keys))
    return named[0].shape[-1] if named and 2 * named[0].shape[-1] < length else None
