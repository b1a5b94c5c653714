# fading.py
import torch

import posx


class Fading(posx.Encoding):
    """Adds strength[head] x exp(-decay x distance) to each score."""

    class Options(posx.Encoding.Options):
        decay: float = 1.0

    point, relative, learned = "score", True, True
    distance_only = True

    def __init__(self, options, sizes):
        super().__init__(options, sizes)
        self.log_strength = torch.nn.Parameter(torch.zeros(sizes.heads, 1, 1))

    def score(self, block):
        return self.log_strength.exp() * torch.exp(-self.options.decay * block.distance)
