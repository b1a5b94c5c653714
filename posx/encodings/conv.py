from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from posx import limits
from posx.encodings.base import Encoding, Sizes
from posx.errors import OptionError, warn


class Conv(Encoding):
    """Adds a trained causal convolution of the embeddings, so each token holds its last few."""

    class Options(Encoding.Options):
        kernel: int = Field(8, ge=2, le=1024)

    point = "embedding"
    relative = True
    learned = True
    paper = "Mohamed et al. 2019, arXiv:1904.11660"

    def __init__(self, options: Options, sizes: Sizes) -> None:
        super().__init__(options, sizes)
        # [D out, kernel, D in], oldest token first. Stored at the embeddings' scale, since it
        # shares their learning rate.
        self.filters = nn.Parameter(torch.randn(sizes.width, options.kernel, sizes.width))

    @classmethod
    def resolve(cls, options: Options, sizes: Sizes) -> dict[str, Any]:
        if (count := cls.parameter_count(options, sizes)) > limits.PARAMETERS:
            raise OptionError(
                "kernel",
                f"{count:,} parameters, past the limit of {limits.PARAMETERS:,}; "
                "lower kernel or model.width",
            )
        if options.kernel > sizes.train_length:
            warn(
                f"conv: distances {sizes.train_length}..{options.kernel - 1} stay untrained; "
                f"lower kernel from {options.kernel} to train.length or less"
            )
        return {}

    @classmethod
    def parameter_count(cls, options: Any, sizes: Sizes) -> int:
        return options.kernel * sizes.width**2

    def embed(self, x: Tensor, positions: Tensor) -> Tensor:
        # A matrix product, since by default cuDNN rounds a float32 convolution to TF32.
        kernel, length = self.options.kernel, x.shape[1]
        padded = F.pad(x, (0, 0, kernel - 1, 0))
        windows = torch.cat([padded[:, tap : tap + length] for tap in range(kernel)], dim=-1)
        filters = self.filters.flatten(1)
        return x + F.linear(windows, filters * filters.shape[1] ** -0.5)
