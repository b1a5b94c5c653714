import numpy as np
from pydantic import Field

from posx import limits, options
from posx.tasks.base import blank_examples
from posx.tasks.recall import BLANK, FIRST_KEY, SEP, KeyValueTask
from posx.tasks.streams import Integers, Stream


class MQAR(KeyValueTask):
    """Multi-query associative recall: pairs fill the context, so a longer one holds more.

    tokens   _  k1 k5 v4  k5 k2 v7  SEP k5 k2  SEP k1 k5      (key_tokens: 2)
    targets  .  .  .  .   .  .  .    .  .  v7   .  .  v4
    """

    class Options(options.Options):
        key_tokens: int = Field(3, ge=1, le=5)
        queries: int = Field(4, ge=1, le=limits.LENGTH)
        keys: int = Field(32, ge=2, le=4096)
        values: int = Field(32, ge=2, le=limits.VOCAB)

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.span = options.key_tokens + 1  # of a pair, and of a query with its SEP
        self.key_count = options.keys**options.key_tokens
        self.min_length = self.span * (options.queries + 2)
        self.min_curriculum_length = 3 * self.span
        self.max_length = min(limits.LENGTH, self.span * (options.queries + self.key_count + 1) - 1)

    def generate(self, length: int, random: Stream) -> tuple[Integers, Integers]:
        pairs, queries, base = self._pairs(length), self.options.queries, self.options.keys
        numbers = random.distinct(self.key_count, pairs)[..., None]
        keys = FIRST_KEY + numbers // base ** np.arange(self.span - 1) % base
        values = self.first_value + random.integers(self.options.values, pairs)
        asked = np.arange(random.count)[:, None], random.integers(pairs, queries)

        stored = np.concatenate([keys, values[..., None]], axis=2)
        questions = np.insert(keys[asked], 0, SEP, axis=2)
        tokens, targets = blank_examples(random.count, length, BLANK)
        tokens[:, length % self.span :] = np.hstack([stored, questions]).reshape(random.count, -1)
        targets[:, length - 1 - self.span * (queries - 1) :: self.span] = values[asked]
        return tokens, targets

    def curriculum(
        self, length: int, random: Stream, train_length: int
    ) -> tuple[Integers, Integers]:
        """Half of each example is queries, so that a short one has few pairs and many targets."""
        slots = length // self.span
        queries = max(slots // 2, slots - self.key_count)
        return self._with(queries=queries).generate(length, random)

    def source(self, tokens: list[int]) -> int:
        size = self.options.key_tokens
        return next(
            place
            for place, token in enumerate(tokens)
            if token >= self.first_value and tokens[place - size : place] == tokens[-size:]
        )

    def chance(self, length: int) -> float:
        # The value of a pair picked at random: the right pair, or another with the same value.
        pairs = self._pairs(length)
        return 1 / pairs + (1 - 1 / pairs) / self.options.values

    def exact_chance(self, length: int) -> float:
        """Of giving one pair's value for every query. Other pairs may happen to share it."""
        from scipy.special import bdtr  # a tenth of the import time of scipy.stats

        pairs = self._pairs(length)
        others = np.arange(pairs)
        odds = np.diff(bdtr(others, pairs - 1, 1 / self.options.values), prepend=0)
        return float(odds @ ((others + 1) / pairs) ** self.options.queries)

    def _pairs(self, length: int) -> int:
        return length // self.span - self.options.queries
