from pydantic import Field
from torch import Tensor

from posx.encodings.base import Encoding
from posx.encodings.waves import sinusoids


class Sinusoidal(Encoding):
    """Adds p[2c] = sin(i / base^(2c/D)) and p[2c+1] = the cosine."""

    class Options(Encoding.Options):
        base: float = Field(10000, gt=1)

    point = "embedding"
    paper = "Vaswani et al. 2017, arXiv:1706.03762"
    cache_lookback = 0

    def embed(self, x: Tensor, positions: Tensor) -> Tensor:
        return x + sinusoids(positions, self.sizes.width, self.options.base).to(x.dtype)
