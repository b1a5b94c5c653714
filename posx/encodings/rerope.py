from dataclasses import replace

import torch
from torch import Tensor

from posx.encodings.base import Block, Encoding


class ReRoPE(Encoding):
    """A test-time method: RoPE at distance min(r, L / 2) (Su 2023, github.com/bojone/rerope)."""

    def prepare(self, block: Block) -> tuple[Tensor, Tensor, int]:
        """Turns the turned queries [B, H, Q, d] on to the cap, and the keys [B, H, T, d] to 0."""
        q, _ = self.query_key(replace(block, positions=self._cap() - block.positions))
        _, k = self.query_key(replace(block, positions=-block.positions))
        return q, k, block.queries.start

    def replace_product(self, block: Block) -> Tensor:
        q, k, first = block.prepared
        far = q[:, :, block.queries.start - first : block.queries.stop - first]
        return torch.where(
            block.distance < self._cap(), block.q @ block.k.mT, far @ k[:, :, block.keys].mT
        )

    def _cap(self) -> int:
        return (self.sizes.max_distance + 1) // 2
