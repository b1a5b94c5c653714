import numpy as np
from pydantic import Field

from posx import limits, options
from posx.tasks.base import Task
from posx.tasks.copy import BOS, FIRST_SYMBOL, SEP, framed, lay_out, symbol_name
from posx.tasks.streams import Integers, Stream


class Sort(Task):
    """Write a string of random symbols in rising order.

    tokens   BOS  7  3  7  SEP  3  7  7
    targets   .   .  .  .   3   7  7  .
    """

    class Options(options.Options):
        vocab: int = Field(32, ge=2, le=limits.VOCAB)

    min_length = 4
    separators = (BOS, SEP)

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.vocab_size = FIRST_SYMBOL + options.vocab

    def generate(self, length: int, random: Stream) -> tuple[Integers, Integers]:
        string = FIRST_SYMBOL + random.integers(self.options.vocab, length // 2 - 1)
        return lay_out(string, np.sort(string, axis=1), length)

    def source(self, tokens: list[int]) -> int:
        separator = tokens.index(SEP)
        return sorted(range(1, separator), key=tokens.__getitem__)[len(tokens) - separator - 1]

    def chance(self, length: int) -> float:
        """Of the better of two guesses: the last symbol again, or the next one up."""
        n = length // 2 - 1
        vocab = self.options.vocab
        absent = (1 - 1 / vocab) ** n
        both_absent = (1 - 2 / vocab) ** n
        repeats = n - vocab * (1 - absent)
        successors = (vocab - 1) * (1 - 2 * absent + both_absent)
        return (max(repeats, successors) + 1 - absent) / n  # the first guess is the lowest symbol

    def as_prompt(self, typed: list[int]) -> tuple[list[int], int]:
        return framed(typed, lambda n: n)

    def token_name(self, token: int) -> str:
        return symbol_name(token)
