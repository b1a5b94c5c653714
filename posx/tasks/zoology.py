import math

import numpy as np
from pydantic import Field

from posx import limits, options
from posx.errors import OptionError
from posx.tasks.base import UNSCORED, Task
from posx.tasks.streams import Integers, Stream


class Zoology(Task):
    """Zoology's MQAR: the pairs come first, and each key is asked once, in random filler.

    tokens   k3 v9 k1 v4  k1 v7 k6 k2 k3 v5      (Arora et al. 2023, arXiv:2312.04927)
    targets  .  .  .  .   v4 .  .  .  v9 .
    """

    class Options(options.Options):
        pairs: int = Field(4, ge=1, le=limits.LENGTH)
        vocab: int = Field(8192, ge=4, le=limits.VOCAB)
        power: float = Field(0.01, gt=0, le=10)  # 1 spreads the queries evenly

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.vocab_size = options.vocab
        self.first_value = options.vocab // 2
        if options.pairs >= self.first_value:
            raise OptionError("pairs", f"{options.pairs} pairs need a vocab above twice as many")
        self.min_length = 4 * options.pairs
        self.min_curriculum_length = 4

    def generate(self, length: int, random: Stream) -> tuple[Integers, Integers]:
        return self._examples(self.options.pairs, length, random)

    def curriculum(
        self, length: int, random: Stream, train_length: int
    ) -> tuple[Integers, Integers]:
        """Short examples hold as many pairs as fit. So do half of the long ones."""
        dense = self._examples(min(length // 4, self.first_value - 1), length, random)
        if length < max(self.min_length, 0.75 * train_length):
            return dense
        real = self.generate(length, random)
        is_real = random.uniform(1) < 0.5
        return np.where(is_real, real[0], dense[0]), np.where(is_real, real[1], dense[1])

    def _examples(self, pairs: int, length: int, random: Stream) -> tuple[Integers, Integers]:
        keys = 1 + random.distinct(self.first_value - 1, pairs)
        values = self.first_value + random.distinct(self.vocab_size - self.first_value, pairs)
        # The first to ring of exponential clocks are a weighted draw without replacement.
        weights = np.arange(1, length // 2 - pairs + 1) ** (self.options.power - 1)
        gaps = np.argsort(-np.log1p(-random.uniform(len(weights))) / weights, axis=1)[:, :pairs]

        tokens = random.integers(self.vocab_size, length)
        targets = np.full_like(tokens, UNSCORED)
        tokens[:, 0 : 2 * pairs : 2] = keys
        tokens[:, 1 : 2 * pairs : 2] = values
        asked = np.arange(random.count)[:, None], 2 * (pairs + gaps)
        tokens[asked] = keys
        targets[asked] = values
        return tokens, targets

    def source(self, tokens: list[int]) -> int:
        return tokens.index(tokens[-1]) + 1

    def chance(self, length: int) -> float:
        return 1 / self.options.pairs

    def exact_chance(self, length: int) -> float:
        """Of giving the values in a random order."""
        return math.exp(-math.lgamma(self.options.pairs + 1))

    def token_name(self, token: int) -> str:
        return f"k{token}" if token < self.first_value else f"v{token - self.first_value}"
