import math
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from posx.encodings.base import Block, Encoding, Sizes, of_layer
from posx.encodings.defaults import scaled_defaults
from posx.errors import OptionError


class FIRE(Encoding):
    """Adds MLP(ln(1 + c r) / ln(1 + c max(L0, i))). Each layer has its own MLP, c and L0."""

    class Options(Encoding.Options):
        hidden: int = Field(32, ge=1, le=1024)
        threshold: float | None = Field(None, gt=0)  # where L0 starts

    point = "score"
    relative = True
    learned = True
    shift_exception = "it divides each distance by a function of the query's position"
    paper = "Li et al. 2024, arXiv:2310.04418"
    cache_lookback = 0

    def __init__(self, options: Any, sizes: Sizes) -> None:
        super().__init__(options, sizes)
        # Stored as logarithms, to stay positive.
        self.log_c = nn.Parameter(torch.full((sizes.layers,), math.log(0.1)))
        self.log_threshold = nn.Parameter(torch.full((sizes.layers,), math.log(options.threshold)))
        self.mlps = nn.ModuleList(
            nn.Sequential(
                nn.Linear(1, options.hidden),
                nn.ReLU(inplace=True),
                nn.Linear(options.hidden, sizes.heads, bias=False),  # softmax ignores a constant
            )
            for _ in range(sizes.layers)
        )

    @classmethod
    def resolve(cls, options: Options, sizes: Sizes) -> dict[str, Any]:
        return {} if options.threshold else scaled_defaults("fire", sizes.train_length)

    @classmethod
    def check_training(cls, options: Any, sizes: Sizes) -> None:
        if options.threshold >= sizes.max_position:
            problem = f"a threshold of {options.threshold:g} is never passed in training"
            raise OptionError("threshold", f"{problem}; use less than {sizes.max_position}")

    def score(self, block: Block) -> Tensor:
        c = of_layer(self.log_c, block.layer).float().exp()
        reach = torch.maximum(
            block.query_positions, of_layer(self.log_threshold, block.layer).float().exp()
        )
        share = torch.log1p(c * block.distance) / torch.log1p(c * reach)  # [B|1, 1, Q, K]
        bias = self.mlps[block.layer](share[:, 0, :, :, None].to(self.log_c.dtype))
        return bias.permute(0, 3, 1, 2)
