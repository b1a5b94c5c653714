from typing import Any

import torch
from torch import Tensor, nn

from posx.encodings.base import Block, Encoding, Sizes


class KERPLE(Encoding):
    """Subtracts a[head] x ln(1 + b[head] x distance). All layers share a and b."""

    point = "score"
    relative = True
    learned = True
    paper = "Chi et al. 2022, arXiv:2205.09921"
    distance_only = True

    def __init__(self, options: Any, sizes: Sizes) -> None:
        super().__init__(options, sizes)
        # Stored as logarithms, to stay positive. The heads start from local to nearly flat.
        self.log_a = nn.Parameter(torch.linspace(1, -2, sizes.heads)[:, None, None].clone())
        self.log_b = nn.Parameter(torch.zeros(sizes.heads, 1, 1))

    def score(self, block: Block) -> Tensor:
        return -self.log_a.float().exp() * torch.log1p(self.log_b.float().exp() * block.distance)
