from typing import Any

import torch
from torch import Tensor

from posx.encodings.base import Block, Encoding, Sizes
from posx.encodings.nape import BiasedHeads


class HardALiBi(Encoding):
    """Head h = 1..m sees only distances below h. The other heads have no encoding."""

    class Options(BiasedHeads):
        pass

    point = "score"
    relative = True
    paper = "Jelassi et al. 2024, arXiv:2402.01032"
    distance_only = True

    @classmethod
    def resolve(cls, options: Options, sizes: Sizes) -> dict[str, Any]:
        return options.resolve(sizes)

    def score(self, block: Block) -> Tensor:
        head = torch.arange(1, self.sizes.heads + 1, device=block.q.device)[:, None, None]
        hidden = (head <= self.options.biased_heads) & (block.distance >= head)
        return torch.zeros_like(hidden, dtype=torch.float32).masked_fill(hidden, -torch.inf)
