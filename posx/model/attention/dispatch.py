"""Causal attention under any encoding: takes the planned path wherever a call allows it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from posx.encodings.base import Block, Encoding
from posx.encodings.plan import LayerPlan, layer_plans
from posx.encodings.positions import require_none_drawn
from posx.errors import InputError
from posx.model.attention import context, fast_paths
from posx.model.attention.reference import is_noisy, open_block

# Query-key pairs in one block, over all examples and heads. On a CPU, blocks are sized for the
# cache. On a GPU, for few launches, and far below the 2^32 pairs past which a bias is misread.
_CPU_PAIRS = 2**21
_GPU_PAIRS = 2**26
_COMPILED_PAIRS = 2**29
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
    _check_encoding(encoding, q, layer)
    _check_shapes(q, k, v, positions, inputs, tokens)
    if positions is None:
        require_none_drawn(encoding.options, training=False)
    plan = layer_plans(encoding)[layer]
    if not plan.attends and q.shape[2] < k.shape[2]:
        raise InputError(f"{type(encoding).__name__} replaces attention, and needs all T queries")
    block = open_block(q, k, plan, positions=positions, inputs=inputs, v=v, tokens=tokens)
    return attend_block(block, plan, positions is None, block_size)


def reads_only_distance(plan: LayerPlan) -> bool:
    """Whether a layer needs nothing of earlier tokens but rotated keys, values and positions."""
    simple = plan.path in ("plain", "by_distance")
    return simple and plan.turns_keys_once and plan.hooks.isdisjoint(["prepare", "adjust_output"])


def decodes_fused(block: Block) -> bool:
    """Whether the block can take `for_one_query`, if its layer `reads_only_distance`."""
    return block.q.shape[2] == 1 and _takes_shortcuts(block)


def _takes_shortcuts(block: Block) -> bool:
    """They lean on the CPU's fused kernel, and lose to one dense block in training."""
    scoring_on_cpu = block.q.is_cpu and not torch.is_grad_enabled()
    plain = block.sink is None and not block.dropout
    return scoring_on_cpu and plain and context.current().fused


def attend_block(
    block: Block, plan: LayerPlan, consecutive: bool, block_size: int | None = None
) -> Tensor:
    """[B, H, Q, d] for a whole sequence's block, whose positions may be known to rise by one."""
    v = block.v
    assert v is not None
    if decodes_fused(block) and reads_only_distance(plan):
        return fast_paths.for_one_query(block, v, plan)
    extra = block.q.shape[-1] - v.shape[-1]
    if not plan.attends:
        out = plan.encoding.replace_attention(block)
    elif extra > 0 and "value" not in plan.hooks:  # fused kernels need values as wide as keys
        out = _by_fastest_path(block, F.pad(v, (0, extra)), plan, consecutive, block_size)
        out = out[..., :-extra]
    else:
        out = _by_fastest_path(block, v, plan, consecutive, block_size)
    return plan.encoding.adjust_output(block, out)


def _check_encoding(encoding: Encoding, q: Tensor, layer: int) -> None:
    if not isinstance(encoding, Encoding):
        raise InputError(f"expected an encoding from posx.build_encoding, not {encoding!r}")
    sizes = encoding.sizes
    if q.ndim != 4 or (q.shape[1], q.shape[3]) != (sizes.heads, sizes.head_width):
        raise InputError(
            f"expected q [B, {sizes.heads}, Q, {sizes.head_width}], with the encoding's heads "
            f"before the tokens, not {list(q.shape)}"
        )
    if not 0 <= layer < sizes.layers:
        raise InputError(f"layer: this encoding has layers 0 to {sizes.layers - 1}, not {layer}")


def _check_shapes(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor | None,
    inputs: Tensor | None,
    tokens: Tensor | None,
) -> None:
    fits = q.ndim == k.ndim == v.ndim == 4 and k.shape[:3] == v.shape[:3] and len(q) == len(k)
    if not fits or q.shape[2] > k.shape[2] or q.shape[1] % k.shape[1] or q.shape[3] != k.shape[3]:
        raise InputError(
            "expected q [B, H, Q, d] and k, v [B, H, T, d] with Q <= T, where k and v may have "
            f"heads that divide H; not {list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
        )
    length = k.shape[2]
    if positions is not None and positions.shape not in ((length,), (1, length), (len(q), length)):
        raise InputError(f"expected positions [T] or [B, T] with T = {length}")
    for name, given, rank in (("inputs [B, T, D]", inputs, 3), ("tokens [B, T]", tokens, 2)):
        if given is not None and (given.ndim != rank or given.shape[:2] != (len(q), length)):
            raise InputError(
                f"expected {name} for all T = {length} tokens, not {list(given.shape)}"
            )


def _by_fastest_path(
    block: Block, v: Tensor, plan: LayerPlan, consecutive: bool, block_size: int | None
) -> Tensor:
    q = block.q
    batch, heads, length, head_width = block.k.shape
    path = "rewritten" if is_noisy(plan) else plan.path
    if torch.compiler.is_compiling() and batch * heads * length**2 <= _COMPILED_PAIRS:
        # One block, since each number of blocks would need a graph of its own.
        if path == "plain" and plan.window is None and q.shape[2] == length:
            return fast_paths.causal(block, v, plan)
        return fast_paths.in_blocks(block, v, plan, length)
    window = min(length, plan.window or length)
    pairs = (_CPU_PAIRS if q.is_cpu else _GPU_PAIRS) * context.current().share
    if path in ("rewritten", "near_and_far"):  # such hooks hold several values for each pair
        pairs /= 2
    # Elsewhere torch falls back to a kernel that holds all T x T scores.
    fused = context.current().fused and (q.is_cpu or (q.is_cuda and head_width % 8 == 0))
    scoring_on_cpu = q.is_cpu and not torch.is_grad_enabled()
    shortcuts = _takes_shortcuts(block)
    whole_rows = consecutive and window == length
    one_call = block_size is None and (length <= _LONGEST_CPU_CALL or not scoring_on_cpu)

    if path == "plain" and fused and one_call and q.shape[2] == length == window:
        return fast_paths.causal(block, v, plan)
    if shortcuts and (path == "plain" or (path == "by_distance" and consecutive)):
        rows = block_size or min(_STRIP_ROWS, max(_WINDOW_ROWS, window))
        return fast_paths.on_strip(block, v, plan, rows)
    if path == "band" and shortcuts and whole_rows and length > 4 * (plan.constant_past or 0):
        return fast_paths.in_band(block, v, plan, block_size or _BAND_ROWS)
    if path == "near_and_far" and shortcuts and whole_rows and plan.encoding.far_product(block):
        return fast_paths.near_and_far(block, v, plan, block_size or _SPLIT_ROWS)
    if path == "sparse" and (count := _count_named_keys(block, plan)):
        rows = block_size or max(1, int(pairs) // (2 * batch * heads * count * head_width))
        return fast_paths.on_named_keys(block, v, plan, rows)

    # A GPU's kernel takes one mask for all examples, if they share it.
    shared = path == "plain" or (path == "by_distance" and consecutive)
    masks = 1 if shared and q.is_cuda and fused else batch
    rows = max(8 if q.is_cpu else 1, int(pairs) // (masks * heads * min(length, 2 * window)))
    if window < length:  # a block reads the windows of all its queries, so keep it near one's size
        rows = min(rows, max(window, _WINDOW_ROWS if q.is_cpu else 16 * _WINDOW_ROWS))
    return fast_paths.in_blocks(block, v, plan, block_size or rows)


def _count_named_keys(block: Block, plan: LayerPlan) -> int | None:
    """For each query, if they are few enough that gathering them pays."""
    length = block.keys.stop
    if length <= _SHORTEST_GATHERED:
        return None
    named = plan.encoding.sparse_score(block.part(slice(length - 1, length), block.keys))
    return named[0].shape[-1] if named and 2 * named[0].shape[-1] < length else None
