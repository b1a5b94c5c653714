# grouped.py
from dataclasses import replace

import posx


class Grouped(posx.RoPE):
    """Lets neighbouring tokens share a position, so that all of them fit in the trained range."""

    def query_key(self, block):
        size = -(-self.test_length // self.sizes.train_length)
        return super().query_key(replace(block, positions=block.positions // size))
