from typing import Any, Literal

import numpy as np
from pydantic import Field

from posx import limits, options
from posx.errors import OptionError
from posx.tasks.base import Task, blank_examples
from posx.tasks.streams import Integers, Stream

BLANK, SEP = range(2)
FIRST_KEY = 2


class KeyValueTask(Task):
    """The vocabulary that recall and mqar share: a blank, SEP, the keys, then the values."""

    separators = (SEP,)

    def __init__(self, options: Any) -> None:
        super().__init__(options)
        self.first_value = FIRST_KEY + options.keys
        self.vocab_size = self.first_value + options.values

    def token_name(self, token: int) -> str:
        if token >= self.first_value:
            return f"v{token - self.first_value}"
        return f"k{token - FIRST_KEY}" if token >= FIRST_KEY else ("_", "SEP")[token]


class Recall(KeyValueTask):
    """Give the value that followed a key, however much filler lies between.

    tokens   v9  k1  v4  v2  k6  v7  v4  SEP  k6  k1  k6
    targets  .   .   .   .   .   .   .    .   v7  v4  v7
    """

    class Options(options.Options):
        pairs: int = Field(8, ge=1, le=limits.LENGTH)
        queries: int = Field(8, ge=1, le=limits.LENGTH)
        keys: int = Field(32, ge=1, le=limits.VOCAB)
        values: int = Field(32, ge=2, le=limits.VOCAB)
        filler: Literal["random", "blank"] = "random"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        if options.pairs > min(options.keys, options.values):
            raise OptionError(
                "pairs", f"{options.pairs} pairs need as many keys and values; raise those too"
            )
        self.min_length = 2 * options.pairs + 1 + options.queries
        self.min_curriculum_length = min(5, self.min_length)

    def generate(self, length: int, random: Stream) -> tuple[Integers, Integers]:
        pairs = self.options.pairs
        queries = self.options.queries
        context = length - queries - 1
        keys = FIRST_KEY + random.distinct(self.options.keys, pairs)
        values = self.first_value + random.distinct(self.options.values, pairs)
        # Place each pair as if it were one token, then make room for the values.
        places = np.sort(random.distinct(context - pairs, pairs), axis=1) + np.arange(pairs)
        asked = random.integers(pairs, queries)

        tokens, targets = blank_examples(random.count, length, BLANK)
        if self.options.filler == "random":
            tokens[:, :context] = self.first_value + random.integers(self.options.values, context)
        rows = np.arange(random.count)[:, None]
        tokens[rows, places] = keys
        tokens[rows, places + 1] = values
        tokens[:, context] = SEP
        tokens[:, -queries:] = keys[rows, asked]
        targets[:, -queries:] = values[rows, asked]
        return tokens, targets

    def curriculum(
        self, length: int, random: Stream, train_length: int
    ) -> tuple[Integers, Integers]:
        """A short example has fewer pairs, which a model learns to look up much sooner."""
        whole_from = min(train_length, self.min_length + self.options.pairs)
        share = min(1, (length - 1) / (whole_from - 1))
        pairs = max(1, int(share * self.options.pairs))
        queries = max(1, min(int(share * self.options.queries), length - 1 - 2 * pairs))
        easier = self.options.model_copy(update={"pairs": pairs, "queries": queries})
        return type(self)(easier).generate(length, random)

    def source(self, tokens: list[int]) -> int:
        return tokens.index(tokens[-1]) + 1

    def chance(self, length: int) -> float:
        return 1 / self.options.pairs
