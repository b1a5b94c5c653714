"""Gated DeltaNet: a recurrent layer in place of attention.

Each head has a d x d memory S, which maps keys to values. A token shrinks it by the factor a,
and then moves what it holds for the key k toward the value v, by the step b:

    S_t = a_t (I - b_t k_t k_t') S_(t-1) + b_t k_t v_t'        output_t = S_t' q_t

`delta_rule` is that definition. `chunked_delta_rule` gives the same from N chunks of C tokens.
"""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from posx.encodings.base import Block, Encoding, Sizes, State, causal_conv, layer_input
from posx.encodings.waves import without_autocast

_EPSILON = 1e-6
_CPU_CHUNK = 16  # a CPU wants little work
_GPU_CHUNK = 64  # and a GPU few steps
_CPU_TOKENS = 4096  # at a time, over all examples, so that the work fits the processor's cache

# The step b, from a sigmoid. At 2 a token reflects the memory, which is how it can count parity.
# A sigmoid never quite gets there, and the shortfall builds up with length; a clipped one does.
_STEPS = {
    "sigmoid": lambda share: share,
    "doubled": lambda share: 2 * share,
    "clipped": lambda share: (2.4 * share - 0.2).clamp(0, 2),
}


class GatedDelta(Encoding):
    """Replaces attention by the gated delta rule, over a short convolution of q, k and v."""

    class Options(Encoding.Options):
        kernel: int = Field(4, ge=1, le=64)
        decay: bool = True
        beta: Literal["sigmoid", "doubled", "clipped"] = "sigmoid"

    point = "mixing"
    relative = True
    ignores_positions = True
    learned = True
    paper = "Yang et al. 2024, arXiv:2412.06464"

    def __init__(self, options: Any, sizes: Sizes) -> None:
        super().__init__(options, sizes)
        layers = options.layers or range(sizes.layers)
        self.mixers = nn.ModuleDict({str(layer): _Mixer(options, sizes) for layer in layers})

    def advance_state(self, block: Block, state: State | None) -> tuple[Tensor, State]:
        mixer = self.mixers[str(block.layer)]
        x = layer_input(block, "gated_delta")
        span = max(4, _CPU_TOKENS // len(x) // _CPU_CHUNK) * _CPU_CHUNK
        if not x.is_cpu or x.shape[1] <= span:
            return mixer(block.q, block.k, block.v, x, state)
        assert block.v is not None
        outputs = []
        for piece in zip(*(t.split(span, -2) for t in (block.q, block.k, block.v, x)), strict=True):
            out, state = mixer(*piece, state)
            outputs.append(out)
        assert state is not None
        return torch.cat(outputs, dim=2), state


class _Mixer(nn.Module):
    """One layer's parameters, and all between its projections of q, k and v and of the output."""

    def __init__(self, options: GatedDelta.Options, sizes: Sizes) -> None:
        super().__init__()
        self.options = options
        width = sizes.width
        heads = sizes.heads
        inner = heads * sizes.head_width
        bound = options.kernel**-0.5
        self.taps = nn.Parameter(torch.empty(options.kernel, 3 * inner).uniform_(-bound, bound))
        self.step = nn.Linear(width, heads, bias=False)
        self.gate = nn.Linear(width, inner, bias=False)
        self.gain = nn.Parameter(torch.ones(sizes.head_width))
        if options.decay:
            self.decay = nn.Linear(width, heads, bias=False)
            # Heads start by remembering from 20 tokens down to 1.
            self.decay_bias = nn.Parameter(torch.linspace(-3, 1, heads))
            self.log_rate = nn.Parameter(torch.zeros(heads))

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, x: Tensor, state: State | None
    ) -> tuple[Tensor, State]:
        """q, k, v [B, H, T, d] and the layer's input x [B, T, D] -> [B, H, T, d].

        The state is the memory [B, H, d, d] and the convolution's last inputs [B, kernel - 1, 3D].
        """
        batch, heads, length, width = q.shape
        joined = torch.cat([part.transpose(1, 2) for part in (q, k, v)], dim=2).flatten(2)
        # Rounding builds up in the memory, so the recurrence never runs below float32.
        exact = torch.promote_types(v.dtype, torch.float32)
        memory, earlier = state or (
            v.new_zeros(batch, heads, width, width, dtype=exact),
            joined.new_zeros(batch, len(self.taps) - 1, joined.shape[-1]),
        )
        mixed = F.silu(causal_conv(joined, self.taps, earlier)).to(exact)
        newest = joined[:, max(0, length - earlier.shape[1]) :]
        earlier = torch.cat([earlier[:, length:], newest], dim=1)
        q, k, v = (part.transpose(1, 2) for part in mixed.unflatten(-1, (3, heads, -1)).unbind(2))

        b = _STEPS[self.options.beta](self.step(x).to(exact).sigmoid())
        log_a = torch.zeros_like(b)
        if self.options.decay:
            log_a = -self.log_rate.exp() * F.softplus(self.decay(x).to(exact) + self.decay_bias)
        with without_autocast(x):
            q = _unit(q) * width**-0.5
            k = _unit(k)
            out, memory = chunked_delta_rule(q, k, v, log_a.mT, b.mT, memory)

        gate = F.silu(self.gate(x)).unflatten(-1, (heads, width)).transpose(1, 2)
        out = F.rms_norm(out, (width,), eps=_EPSILON) * self.gain * gate
        return out.to(joined.dtype), (memory, earlier)


def _unit(x: Tensor) -> Tensor:
    return x * ((x * x).sum(-1, keepdim=True) + _EPSILON).rsqrt()


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_a: Tensor, b: Tensor, memory: Tensor
) -> tuple[Tensor, Tensor]:
    """q, k, v [B, H, T, d], log_a, b [B, H, T] and S [B, H, d, d] -> outputs, and the last S."""
    outputs = []
    for t in range(q.shape[2]):
        query, key, value = (x[:, :, t, None] for x in (q, k, v))
        memory = log_a[:, :, t, None, None].exp() * memory
        memory = memory + b[:, :, t, None, None] * key.mT @ (value - key @ memory)
        outputs.append(query @ memory)
    return torch.cat(outputs, dim=2), memory


def chunked_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_a: Tensor, b: Tensor, memory: Tensor
) -> tuple[Tensor, Tensor]:
    """The same as `delta_rule`, with one step for each chunk.

    Token t writes u_t = b_t (v_t - what the memory holds for k_t). That depends linearly on the
    earlier writes of its chunk, so one triangular inverse gives all of a chunk's writes at once.
    """
    batch, heads, length, _ = q.shape
    size = min(length, _CPU_CHUNK if q.is_cpu else _GPU_CHUNK)
    q, k, v, log_a, b = (_in_chunks(x, size) for x in (q, k, v, log_a[..., None], b[..., None]))

    identity = torch.eye(size, dtype=q.dtype, device=q.device)
    causal = identity.cumsum(0)  # as a factor, several times as fast as tril
    total = log_a.cumsum(2)
    since_start = total.exp()  # the decay from the start of the chunk to each token
    between = ((total - total.mT) * causal).exp() * causal  # and from each token to later ones
    keys = k.mT.contiguous()
    to_writes = torch.linalg.solve_triangular(
        k @ keys * between * b, identity * b, upper=False, unitriangular=True
    )
    weights = q @ keys * between
    keys_at_end = keys * between[:, :, -1:]
    chunks = q * since_start, k * since_start, v, to_writes, weights, keys_at_end

    memory = memory.flatten(0, 1)
    outputs = []
    for q, k, v, to_write, weight, key_at_end, kept in zip(
        *chunks, since_start[:, :, -1:], strict=True
    ):
        writes = to_write.bmm(v.baddbmm(k, memory, alpha=-1))
        outputs.append(q.bmm(memory).baddbmm(weight, writes))
        memory = (kept * memory).baddbmm(key_at_end, writes)
    out = torch.cat(outputs, dim=1)[:, :length]
    return out.unflatten(0, (batch, heads)), memory.unflatten(0, (batch, heads))


def _in_chunks(x: Tensor, size: int) -> Tensor:
    """[B, H, T, n] -> [N, B * H, C, n]. The zeros after the end leave the memory as it is."""
    if missing := -x.shape[2] % size:
        x = F.pad(x, (0, 0, 0, missing))
    return x.unflatten(2, (-1, size)).movedim(2, 0).contiguous().flatten(1, 2)
