from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from posx.encodings.base import Encoding, Sizes
from posx.errors import OptionError

_CPU_PIECE = 1024  # tokens at a time in scoring, since their windows hold `kernel` copies of each


class Conv(Encoding):
    """Adds a trained causal convolution of the embeddings, so each token holds its last few."""

    class Options(Encoding.Options):
        kernel: int = Field(8, ge=2, le=1024)

    point = "embedding"
    relative = True
    ignores_positions = True
    learned = True
    paper = "Mohamed et al. 2019, arXiv:1904.11660"

    def __init__(self, options: Options, sizes: Sizes) -> None:
        super().__init__(options, sizes)
        # [D out, kernel, D in], oldest token first. Stored at the embeddings' scale, since it
        # shares their learning rate.
        self.filters = nn.Parameter(torch.randn(sizes.width, options.kernel, sizes.width))

    @classmethod
    def check_training(cls, options: Any, sizes: Sizes) -> None:
        if options.kernel > sizes.train_length:
            untrained = f"distances {sizes.train_length}..{options.kernel - 1} stay untrained"
            raise OptionError("kernel", f"{untrained}; use at most {sizes.train_length}")

    @property
    def cache_lookback(self) -> int:  # type: ignore[override]
        return self.options.kernel - 1

    def embed(self, x: Tensor, positions: Tensor) -> Tensor:
        earlier = self.options.kernel - 1
        length = x.shape[1]
        padded = F.pad(x, (0, 0, earlier, 0))
        if torch.is_grad_enabled() or not x.is_cpu or length <= _CPU_PIECE:
            return x + self._convolve(padded)
        starts = range(0, length, _CPU_PIECE)
        pieces = [self._convolve(padded[:, at : at + _CPU_PIECE + earlier]) for at in starts]
        return x + torch.cat(pieces, dim=1)

    def _convolve(self, padded: Tensor) -> Tensor:
        """[B, kernel - 1 + T, D] -> [B, T, D]"""
        # A matrix product, since by default cuDNN rounds a float32 convolution to TF32.
        kernel = self.options.kernel
        length = padded.shape[1] - kernel + 1
        windows = torch.cat([padded[:, tap : tap + length] for tap in range(kernel)], dim=-1)
        filters = self.filters.flatten(1)
        return F.linear(windows, filters * filters.shape[1] ** -0.5)
