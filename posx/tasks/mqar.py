import numpy as np
from pydantic import Field

from posx import limits, options
from posx.tasks.base import blank_examples
from posx.tasks.recall import BLANK, FIRST_KEY, SEP, KeyValueTask
from posx.tasks.streams import Integers, Stream

_LATE_SHARE = 0.75  # of the training length
_FEW_SYMBOLS = 6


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
        keys = self._draw_keys(self.options.keys, self._pairs(length), random)
        return self._lay_out(keys, length, random)

    def curriculum(
        self, length: int, random: Stream, train_length: int
    ) -> tuple[Integers, Integers]:
        """Queries fill half of a long example and most of a short one, which so has few pairs.

        Near the training length, every other example has the real layout, and every other one has
        keys that share symbols, so that matching a key's last token is not enough.
        """
        slots = length // self.span
        pairs = min(max(2, round(slots / 2 * length / train_length)), self.key_count)
        if length < max(self.min_length, _LATE_SHARE * train_length):
            return self._lay_out(self._draw_keys(self.options.keys, pairs, random), length, random)
        easy = self._lay_out(self._confusable_keys(pairs, random), length, random)
        real = self._lay_out(self._confusable_keys(self._pairs(length), random), length, random)
        is_real = random.uniform(1) < 0.5
        return np.where(is_real, real[0], easy[0]), np.where(is_real, real[1], easy[1])

    def _draw_keys(self, symbols: int, pairs: int, random: Stream) -> Integers:
        """[B, pairs, key_tokens] of distinct keys, over the first `symbols` symbols."""
        numbers = random.distinct(symbols**self.options.key_tokens, pairs)[..., None]
        return numbers // symbols ** np.arange(self.options.key_tokens) % symbols

    def _confusable_keys(self, pairs: int, random: Stream) -> Integers:
        usual = self._draw_keys(self.options.keys, pairs, random)
        few = min(_FEW_SYMBOLS, self.options.keys)
        if self.options.key_tokens == 1 or few**self.options.key_tokens < pairs:
            return usual
        symbols = random.distinct(self.options.keys, few)[:, None]
        alike = np.take_along_axis(symbols, self._draw_keys(few, pairs, random), axis=2)
        return np.where(random.uniform(1)[..., None] < 0.5, alike, usual)

    def _lay_out(self, symbols: Integers, length: int, random: Stream) -> tuple[Integers, Integers]:
        """Queries fill the room that these keys' pairs leave."""
        keys = FIRST_KEY + symbols
        pairs = symbols.shape[1]
        queries = length // self.span - pairs
        values = self.first_value + random.integers(self.options.values, pairs)
        asked = np.arange(random.count)[:, None], random.integers(pairs, queries)

        stored = np.concatenate([keys, values[..., None]], axis=2)
        questions = np.insert(keys[asked], 0, SEP, axis=2)
        tokens, targets = blank_examples(random.count, length, BLANK)
        tokens[:, length % self.span :] = np.hstack([stored, questions]).reshape(random.count, -1)
        targets[:, length - 1 - self.span * (queries - 1) :: self.span] = values[asked]
        return tokens, targets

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
