from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from posx.encodings.base import Block, Encoding, Sizes, block_tokens, of_layer
from posx.encodings.positions import check_separators, coordinates

_SEGMENTS = 3  # with biases of their own: the query's, and the two before it
_GAIN = 8  # on the table, so that the biases grow faster than q.k


class Coupled(Encoding):
    """Adds two trained biases: by c_j - c_i (aligned), and by c_j - (n_i - c_i) (mirrored).

    c is a token's column, and n the last column of the segment before its own. Both biases also
    depend on how many segments back the key is. Offsets past `radius` share one entry.
    """

    class Options(Encoding.Options):
        radius: int = Field(2, ge=0, le=32)
        # Hide a key unless one of its offsets is within the radius, at most two segments back.
        band: bool = True

    point = "score"
    relative = True
    ignores_positions = True
    learned = True
    paper = "after Cho et al. 2024, arXiv:2405.20671"
    note = "told where the task's separators are"

    def __init__(self, options: Options, sizes: Sizes) -> None:
        super().__init__(options, sizes)
        self.far = 2 * options.radius + 1  # the entry after those of -radius..radius
        shape = (sizes.layers, sizes.heads, _SEGMENTS, self.far + 1)
        self.aligned = nn.Parameter(torch.zeros(shape))
        self.mirrored = nn.Parameter(torch.zeros(shape))

    @classmethod
    def check_training(cls, options: Any, sizes: Sizes) -> None:
        does = "see only" if options.band else "tell apart only"
        check_separators("coupled", sizes, f"{does} the last {options.radius + 1} tokens")

    @classmethod
    def is_sparse(cls, options: Options) -> bool:
        return options.band

    def prepare(self, block: Block) -> tuple[Tensor, Tensor, Tensor]:
        return coordinates(block_tokens(block, "coupled"), self.sizes.separators)

    def score(self, block: Block) -> Tensor:
        column, segment, previous = (x[:, block.queries, None] for x in block.prepared)
        key_column, key_segment, _ = (x[:, None, block.keys] for x in block.prepared)
        aligned = self._entry(key_column - column)
        mirrored = self._entry(key_column - (previous - column))
        back = (segment - key_segment).clamp(min=0)
        if self.options.band:
            hidden = (back >= _SEGMENTS) | ((aligned == self.far) & (mirrored == self.far))
            return self._bias(block, back, aligned, mirrored, hidden)
        # Far keys grow in number, so the bias must grow to outweigh them.
        order = torch.arange(block.queries.start, block.queries.stop, device=back.device)
        bias = self._bias(block, back.clamp(max=_SEGMENTS - 1), aligned, mirrored)
        return bias * (order[:, None] + 2).log() / 3

    def sparse_score(self, block: Block) -> tuple[Tensor, Tensor]:
        columns, _, previous = block.prepared
        device = columns.device
        radius = self.options.radius
        own = columns[:, block.queries, None, None]
        mirror = previous[:, block.queries, None, None] - own
        # The columns near either centre [B, Q, 1, 2 * far], to be looked up in each segment.
        offsets = torch.arange(-radius, radius + 1, device=device)
        wanted = torch.cat([own + offsets, mirror + offsets], dim=-1)
        aligned = self._entry(wanted - own)
        mirrored = self._entry(wanted - mirror)
        repeated = (torch.arange(2 * self.far, device=device) >= self.far) & (aligned < self.far)

        first, last = _segment_bounds(columns, block.queries)
        keys = first + wanted
        hidden = (keys > last) | (repeated | (wanted < 0))
        back = torch.arange(_SEGMENTS, device=device)[:, None]
        bias = self._bias(block, back, aligned, mirrored, hidden)
        return keys.masked_fill(hidden, 0).flatten(2), bias.flatten(3)

    def _entry(self, offset: Tensor) -> Tensor:
        radius = self.options.radius
        return (offset + radius).masked_fill(offset.abs() > radius, self.far)

    def _bias(
        self,
        block: Block,
        back: Tensor,
        aligned: Tensor,
        mirrored: Tensor,
        hidden: Tensor | None = None,
    ) -> Tensor:
        """Indices [B, ...] -> [B, H, ...], by one lookup in a table of all the sums."""
        sums = of_layer(self.aligned, block.layer)[..., None]
        sums = sums + of_layer(self.mirrored, block.layer)[..., None, :]
        table = F.pad(_GAIN * sums.flatten(1), (0, 1), value=-torch.inf)
        index = back * (self.far + 1) ** 2 + (aligned * (self.far + 1) + mirrored)
        if hidden is not None:
            index = index.masked_fill(hidden, table.shape[1] - 1)
        # gather, since the gradient of table[index] varies from run to run on several threads.
        bias = table.gather(1, index.reshape(1, -1).expand(len(table), -1))
        return bias.unflatten(1, index.shape).transpose(0, 1)


def _segment_bounds(columns: Tensor, queries: slice) -> tuple[Tensor, Tensor]:
    """The first and last token [B, Q, 3, 1] of each query's own segment so far, and of the two
    before it. A segment before the start ends before it begins.
    """
    last = torch.arange(queries.start, queries.stop, device=columns.device).expand(len(columns), -1)
    firsts = []
    lasts = []
    for _ in range(_SEGMENTS):
        first = last.clamp(min=0) - columns.gather(1, last.clamp(min=0))
        firsts.append(first)
        lasts.append(last)
        last = first - 1
    return torch.stack(firsts, dim=2)[..., None], torch.stack(lasts, dim=2)[..., None]
