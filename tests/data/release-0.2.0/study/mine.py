"""Your own encoding. Try `posx check mine.py`, and then `make sweep CONFIG=mine.yaml`."""

import torch

import posx


class Mine(posx.Encoding):
    """Subtracts strength[head] x distance^power from each score."""

    class Options(posx.Encoding.Options):
        power: float = 0.5

    point, relative, learned = "score", True, True

    def __init__(self, options, sizes):
        super().__init__(options, sizes)
        self.log_strength = torch.nn.Parameter(torch.linspace(0, -3, sizes.heads))

    def score(self, block):
        # block.distance is [B or 1, 1, Q, K], and the result must broadcast to [B, H, Q, K].
        return -self.log_strength.exp()[:, None, None] * block.distance**self.options.power

    # The other hooks are embed, query_key, prepare, replace_product, adjust_logits,
    # replace_softmax and value.
