"""PaTH, in chunks of C tokens, of which there are N.

With its vectors as the rows of W, any run of a chunk's reflections multiplies out to I - W' S W,
where S is the matching square of one triangular matrix.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from posx.encodings.base import Block, Encoding, Sizes, layer_input, of_layer
from posx.encodings.waves import without_autocast

_CHUNK = 64
_TAPS = 3


class _Chunks(NamedTuple):
    within: Tensor  # [B, H, N, C, C]: the products of each chunk's own queries and keys
    q: Tensor  # [B, H, N, C, d], taken back to the start of its chunk
    k: Tensor  # [B, H, N, C, d], taken on to the end of its chunk
    across: Tensor  # [B, H, N, d, d]: all of a chunk's reflections


class PaTH(Encoding):
    """Scores k_j' H_(j+1) ... H_i q_i, where token t gives the reflection H = I - b w w'."""

    class Options(Encoding.Options):
        rank: int = Field(16, ge=1, le=4096)

    point = "query_key"
    relative = True
    ignores_positions = True
    learned = True
    paper = "Yang et al. 2025, arXiv:2505.16381"
    cache_lookback = _TAPS - 1

    def __init__(self, options: Any, sizes: Sizes) -> None:
        super().__init__(options, sizes)
        layers = sizes.layers
        width = sizes.width
        rank = options.rank
        inner = sizes.heads * sizes.head_width
        self.down = nn.Parameter(torch.randn(layers, width, rank) * width**-0.5)
        self.up = nn.Parameter(torch.randn(layers, rank, inner) * rank**-0.5)
        self.taps = nn.Parameter(torch.randn(layers, _TAPS, inner) * _TAPS**-0.5)  # oldest first
        self.gate = nn.Parameter(torch.randn(layers, width, sizes.heads) * width**-0.5)

    def prepare(self, block: Block) -> _Chunks:
        # In float32, since rounding builds up over a product of thousands of reflections.
        with without_autocast(block.q):
            w, b = self._reflections(layer_input(block, "path").float(), block.layer)
            q = F.pad(block.q, (0, 0, block.queries.start, 0))
            q, k, w, b = (_in_chunks(x.float()) for x in (q, block.k, w, b))
            triangle = torch.linalg.solve_triangular(
                (b * (w @ w.mT)).triu(1),
                b * _identity(b.shape[-2], b),
                upper=True,
                unitriangular=True,
            )
            on_keys = (k @ w.mT).triu(1) @ triangle
            on_queries = (w @ q.mT).triu()
            return _Chunks(
                (k @ q.mT - on_keys @ on_queries).mT,
                q - (triangle @ on_queries).mT @ w,
                k - on_keys @ w,
                _identity(w.shape[-1], w) - w.mT @ triangle @ w,
            )

    def replace_product(self, block: Block) -> Tensor:
        chunks = block.prepared
        size = chunks.q.shape[3]
        rows = []
        first = block.keys.start // size
        for index in range(block.queries.start // size, -(-block.queries.stop // size)):
            own = slice(
                max(0, block.queries.start - index * size), block.queries.stop - index * size
            )
            row = chunks.within[:, :, index, own]
            if index > first:
                with without_autocast(row):
                    keys = chunks.k[:, :, first:index] @ _onward(chunks.across[:, :, first:index])
                    row = torch.cat([chunks.q[:, :, index, own] @ keys.flatten(2, 3).mT, row], -1)
            # A negative padding cuts.
            rows.append(
                F.pad(row, (first * size - block.keys.start, block.keys.stop - (index + 1) * size))
            )
        return torch.cat(rows, dim=2)

    def _reflections(self, x: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        """[B, T, D] -> unit vectors w [B, H, T, d], and strengths b [B, H, T, 1]."""
        down, up, taps, gate = (
            of_layer(p, layer).float() for p in (self.down, self.up, self.taps, self.gate)
        )
        padded = F.pad(x @ down @ up, (0, 0, _TAPS - 1, 0))
        mixed = torch.stack([padded[:, t : t + x.shape[1]] * taps[t] for t in range(_TAPS)]).sum(0)
        w = F.silu(mixed).unflatten(-1, (self.sizes.heads, -1)).transpose(1, 2)
        return F.normalize(w, dim=-1), 2 * (x @ gate).sigmoid().mT[..., None]


def _in_chunks(x: Tensor) -> Tensor:
    """[B, H, T, n] -> [B, H, N, C, n], with zeros after the end."""
    size = min(_CHUNK, x.shape[2])
    return F.pad(x, (0, 0, 0, -x.shape[2] % size)).unflatten(2, (-1, size))


def _onward(across: Tensor) -> Tensor:
    """[B, H, N, d, d]: for each chunk, the product of all later ones, in log2(N) rounds."""
    last = _identity(across.shape[-1], across).expand_as(across[:, :, :1])
    products = torch.cat([across[:, :, 1:], last], dim=2)
    span = 1
    while span < products.shape[2]:
        longer = products[:, :, :-span] @ products[:, :, span:]
        products = torch.cat([longer, products[:, :, -span:]], dim=2)
        span *= 2
    return products


def _identity(size: int, like: Tensor) -> Tensor:
    return torch.eye(size, device=like.device)
