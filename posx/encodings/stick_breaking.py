from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from posx.encodings.base import Block, Encoding, Sizes, of_layer


class StickBreaking(Encoding):
    """Has no softmax: from the nearest back, each key takes sigmoid(z) of the weight that is left.

    A query does not see itself, and what no key takes goes to a trained vector.
    """

    point = "score"
    relative = True
    ignores_positions = True
    learned = True
    paper = "Tan et al. 2024, arXiv:2410.17980"
    cache_lookback = 0

    def __init__(self, options: Any, sizes: Sizes) -> None:
        super().__init__(options, sizes)
        self.remainder = nn.Parameter(torch.zeros(sizes.layers, sizes.heads, 1, sizes.head_width))

    def replace_softmax(self, block: Block, logits: Tensor) -> Tensor:
        z = logits.float().masked_fill(block.tokens_back == 0, -torch.inf)
        passed_on = F.logsigmoid(-z).flip(-1).cumsum(-1).flip(-1)  # by each key and the nearer ones
        return (F.logsigmoid(z) + F.pad(passed_on[..., 1:], (0, 1))).exp()

    def value(self, block: Block, weights: Tensor) -> Tensor:
        return (1 - weights.sum(-1, keepdim=True)) * of_layer(self.remainder, block.layer)
