import torch
from pydantic import Field
from torch import Tensor

from posx.encodings.base import Block, Encoding


class ALiBi(Encoding):
    """Subtracts slope[head] x distance from each score."""

    class Options(Encoding.Options):
        slope_scale: float | None = Field(None, gt=0, le=1000)  # multiplies the paper's slopes

    point = "score"
    relative = True
    paper = "Press et al. 2022, arXiv:2108.12409"
    distance_only = True

    def score(self, block: Block) -> Tensor:
        return -self.slopes(block.q.device).view(-1, 1, 1) * block.distance

    def slopes(self, device: torch.device) -> Tensor:
        """[H]. Heads past the largest power of two take the slopes half way between the others'."""
        power = 1 << (self.sizes.heads.bit_length() - 1)
        head = torch.arange(1, self.sizes.heads + 1, device=device)
        if power < self.sizes.heads:
            head = torch.where(head <= power, head, head - power - 0.5)
        scale = getattr(self.options, "slope_scale", None)  # a subclass's `Options` may lack it
        return 2 ** (-8 / power * head) * (scale or 1)
