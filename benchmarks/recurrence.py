"""gated_delta: its chunked form against transformers', and its scoring against attention's."""

from functools import partial

import torch
import torch.nn.functional as F
from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

from benchmarks.timing import default_config, fastest, in_turns, print_table, ratio, spread
from posx import devices
from posx.encodings.gated_delta import chunked_delta_rule
from posx.model.build import new_model
from posx.training.batches import held_out_batch

SHAPES = [(16, 4, 64, 16), (4, 4, 256, 16), (4, 4, 256, 64)]  # the first is the default model's
THEIR_CHUNKS = (16, 32, 64)  # the last is their default
LENGTHS = (1024, 4096, 16_384)


def run(device):
    with devices.using_threads(1):
        against_transformers(device)
        against_attention(device)


def against_transformers(device):
    rows = []
    for shape in SHAPES:
        times = in_turns(_rules(shape, device), device, 15)
        row = [" x ".join(map(str, shape)), spread(times["posx"])]
        best = fastest(times, THEIR_CHUNKS)
        for chunk in (THEIR_CHUNKS[-1], best):
            row += [spread(times[chunk]), f"{ratio(times[chunk], times['posx']):.2f}x"]
        rows.append([*row, best])
    header = ["B x H x T x d", "posx, ms", "transformers, ms", "ratio"]
    header += ["at its best chunk, ms", "ratio", "its best chunk"]
    print_table("The chunked delta rule, forward and backward, one thread", header, rows)


def _rules(shape, device):
    """Each gets the same numbers, already in the layout that it takes."""
    batch, heads, _, width = shape
    q, k, v = F.normalize(torch.randn(3, *shape, device=device), dim=-1)
    decay, step = torch.randn(2, *shape[:3], device=device)
    given = q, k, v, -F.softplus(decay - 1), step.sigmoid()
    ours = [x.clone().requires_grad_() for x in given]
    theirs = [x.transpose(1, 2).contiguous().requires_grad_() for x in given]

    def scaled_as_theirs(q, *rest):
        return chunked_delta_rule(q * width**-0.5, *rest, q.new_zeros(batch, heads, width, width))

    def both_passes(rule, inputs):
        out = rule(*inputs)[0]
        torch.autograd.grad(out, inputs, torch.ones_like(out))

    return {"posx": partial(both_passes, scaled_as_theirs, ours)} | {
        chunk: partial(both_passes, partial(torch_chunk_gated_delta_rule, chunk_size=chunk), theirs)
        for chunk in THEIR_CHUNKS
    }


@torch.inference_mode()
def against_attention(device):
    rows = []
    for length in LENGTHS:
        contenders = {name: _scoring(name, length, device) for name in ("gated_delta", "nope")}
        delta, nope = in_turns(contenders, device, 5).values()
        each = spread(delta, per=length / 1024)
        rows.append(
            [f"{length:,}", spread(delta), each, spread(nope), f"{ratio(nope, delta):.1f}x"]
        )
    header = ["tokens", "gated_delta, ms", "ms for 1,024 tokens", "nope, ms", "ratio"]
    print_table("Scoring one copy example with the default model, one thread", header, rows)


def _scoring(name, length, device):
    config = default_config(name, "copy")
    batch = held_out_batch(config, config.build_task(), length, ("test", 0), 1).to(device)
    model = new_model(config).to(device).eval()
    return partial(model, batch.tokens, last=batch.targets.shape[1])
