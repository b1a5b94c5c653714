import torch
from torch import Tensor

from posx.encodings.base import Encoding


class Binary(Encoding):
    """Adds bit c of the position to dimension c: the jagged ancestor of the sinusoids."""

    point = "embedding"
    cache_lookback = 0

    def embed(self, x: Tensor, positions: Tensor) -> Tensor:
        # Bit 63, the sign, is 0, and a longer shift is undefined.
        places = torch.arange(self.sizes.width, device=x.device).clamp(max=63)
        return x + ((positions[..., None] >> places) & 1).to(x.dtype)
