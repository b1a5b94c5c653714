# sigmoid.py
import torch

import posx


class Sigmoid(posx.Encoding):
    """Weighs each key by sigmoid(z - ln(1 + distance)), whatever the other keys score."""

    point, relative = "score", True

    def replace_softmax(self, block, logits):
        return torch.sigmoid(logits - torch.log1p(block.distance))
