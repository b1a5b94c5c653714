# first.py
import numpy as np

import posx


class First(posx.Task):
    """At the last token, give the first."""

    class Options(posx.Options):
        vocab: int = 16

    min_length = 2

    def __init__(self, options):
        super().__init__(options)
        self.vocab_size = options.vocab

    def generate(self, length, random):
        tokens = random.integers(self.vocab_size, length)  # [random.count, length]
        targets = np.full_like(tokens, posx.UNSCORED)
        targets[:, -1] = tokens[:, 0]
        return tokens, targets

    def curriculum(self, length, random, train_length):
        tokens, targets = self.generate(length, random)
        if length < train_length / 2:  # short examples use half of the symbols
            tokens //= 2
            targets[:, -1] = tokens[:, 0]
        return tokens, targets

    def source(self, tokens):
        return 0

    def chance(self, length):
        return 1 / self.vocab_size
