from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from posx.encodings.base import Block, Encoding, Sizes, layer_input
from posx.encodings.waves import widest_float


class FoX(Encoding):
    """Forgetting attention: adds the sum over t = j+1..i of log sigmoid(w[head].x_t + b[head])."""

    point = "score"
    relative = True
    ignores_positions = True
    learned = True
    paper = "Lin et al. 2025, arXiv:2503.02130"
    cache_lookback = 0

    def __init__(self, options: Any, sizes: Sizes) -> None:
        super().__init__(options, sizes)
        self.gates = nn.ModuleList(nn.Linear(sizes.width, sizes.heads) for _ in range(sizes.layers))

    def prepare(self, block: Block) -> Tensor:
        """[B, H, T] prefix sums. In float32 they would err by 0.002 at 32,768 tokens."""
        logits = self.gates[block.layer](layer_input(block, "fox")).mT
        return F.logsigmoid(logits.to(widest_float(logits.device))).cumsum(-1)

    def score(self, block: Block) -> Tensor:
        # Measured from the block's first query, nearby tokens' sums are small enough for float32.
        origin = block.prepared[:, :, block.queries.start, None]
        at_queries = (block.prepared[:, :, block.queries] - origin).float()
        at_keys = (block.prepared[:, :, block.keys] - origin).float()
        return at_queries[..., None] - at_keys[..., None, :]
