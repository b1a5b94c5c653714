import math
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from posx import limits
from posx.encodings.base import Block, Encoding, Sizes
from posx.encodings.defaults import T5_BUCKETS, scaled_defaults
from posx.errors import OptionError


class T5(Encoding):
    """Adds a trained bias for each head and bucket of distances. All layers share one table."""

    class Options(Encoding.Options):
        buckets: int | None = Field(None, ge=2, le=4096)
        max_distance: int | None = Field(None, ge=2, le=limits.LENGTH)
        # Noise sets the heads apart. At 1.5, some seeds never grow a previous-token head.
        init_std: float = Field(0.5, ge=0)

    point = "score"
    relative = True
    learned = True
    paper = "Raffel et al. 2020, arXiv:1910.10683"
    distance_only = True

    bucket_of: Tensor

    def __init__(self, options: Any, sizes: Sizes) -> None:
        super().__init__(options, sizes)
        self.table = nn.Parameter(options.init_std * torch.randn(options.buckets, sizes.heads))
        distances = range(options.max_distance + 1)
        buckets = [bucket(r, options.buckets, options.max_distance) for r in distances]
        self.register_buffer("bucket_of", torch.tensor(buckets), persistent=False)

    @classmethod
    def resolve(cls, options: Options, sizes: Sizes) -> dict[str, Any]:
        default = scaled_defaults("t5", sizes.train_length)["max_distance"]
        max_distance = options.max_distance or max(default, options.buckets or 0)
        buckets = options.buckets or min(T5_BUCKETS, max_distance)
        if max_distance <= buckets // 2:
            raise OptionError("max_distance", f"use more than half of buckets, {buckets // 2}")
        return {"buckets": buckets, "max_distance": max_distance}

    @classmethod
    def check_training(cls, options: Any, sizes: Sizes) -> None:
        reached = bucket(sizes.max_distance, options.buckets, options.max_distance)
        if reached < options.buckets - 1:
            raise OptionError(
                "max_distance",
                f"buckets {reached + 1}..{options.buckets - 1} stay untrained, since training "
                f"reaches no distance past {sizes.max_distance}; lower max_distance and buckets",
            )

    def score(self, block: Block) -> Tensor:
        # F.embedding, since the gradient of table[index] varies from run to run on several threads.
        by_distance = F.embedding(self.bucket_of, self.table).T  # [H, max_distance + 1]
        index = block.distance.clamp_max_(self.options.max_distance)
        bias = by_distance.gather(1, index.view(1, -1).expand(self.sizes.heads, -1))
        return bias.view(self.sizes.heads, len(index), *index.shape[2:]).transpose(0, 1)


def bucket(distance: int, buckets: int, max_distance: int) -> int:
    """Half of the buckets hold one distance each. The rest widen on a log scale."""
    exact = buckets // 2
    if distance < exact:
        return distance
    share = math.log(distance / exact) / math.log(max_distance / exact)
    # The 1e-9 keeps a distance that lies exactly on an edge from rounding down.
    return min(buckets - 1, exact + int(share * (buckets - exact) + 1e-9))
