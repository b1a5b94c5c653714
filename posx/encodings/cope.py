from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from posx import limits
from posx.encodings.base import Block, Encoding, Sizes, of_layer
from posx.encodings.defaults import scaled_defaults
from posx.errors import OptionError


class CoPE(Encoding):
    """Counts the keys that a query's gates let through, and adds q.e[count].

    Each layer has its own table e, which its heads share.
    """

    class Options(Encoding.Options):
        positions: int | None = Field(None, ge=2, le=limits.LENGTH)

    point = "score"
    relative = True
    ignores_positions = True
    learned = True
    paper = "Golovneva et al. 2024, arXiv:2405.18719"
    cache_lookback = 0

    def __init__(self, options: Any, sizes: Sizes) -> None:
        super().__init__(options, sizes)
        self.table = nn.Parameter(torch.zeros(sizes.layers, options.positions, sizes.head_width))

    @classmethod
    def resolve(cls, options: Options, sizes: Sizes) -> dict[str, Any]:
        return {} if options.positions else scaled_defaults("cope", sizes.train_length)

    @classmethod
    def check_training(cls, options: Any, sizes: Sizes) -> None:
        if options.positions > sizes.train_length + 1:
            untrained = f"counts {sizes.train_length + 1}..{options.positions - 1} stay untrained"
            raise OptionError("positions", f"{untrained}; use at most {sizes.train_length + 1}")

    def adjust_logits(self, block: Block, logits: Tensor) -> Tensor:
        last = self.options.positions - 1
        counts = logits.float().sigmoid().flip(-1).cumsum(-1).flip(-1).clamp(max=last)
        below = counts.detach().nan_to_num().long().clamp(max=last - 1)  # NaN, once a run diverges
        by_count = (block.q @ of_layer(self.table, block.layer).T).float()  # [B, H, Q, positions]
        lower = by_count.gather(-1, below)
        upper = by_count.gather(-1, below + 1)
        return logits + torch.lerp(lower, upper, counts - below)
