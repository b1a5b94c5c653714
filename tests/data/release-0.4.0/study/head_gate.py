# head_gate.py
from torch import nn

import posx


class HeadGate(posx.RoPE):
    """RoPE, and each token turns each head's output up or down."""

    learned = True

    def __init__(self, options, sizes):
        super().__init__(options, sizes)
        self.gates = nn.ModuleList(nn.Linear(sizes.width, sizes.heads) for _ in range(sizes.layers))

    def adjust_output(self, block, output):
        gate = self.gates[block.layer](block.inputs[:, block.queries]).sigmoid()  # [B, Q, H]
        return output * gate.mT[..., None]
