import math
from collections.abc import Callable

import numpy as np
from pydantic import Field, field_validator

from posx import limits, options
from posx.errors import OptionError
from posx.tasks.base import Task, blank_examples
from posx.tasks.streams import Integers, Stream

PAD, BOS, SEP, END = range(4)
FIRST_SYMBOL = 4
_HARD_SHARE = 0.75
_FEWEST_SYMBOLS = 6  # in a hard string
_MOST_SYMBOLS = 16


class Copy(Task):
    """Repeat a string of random symbols.

    tokens   BOS  7  3  7  SEP  7  3  7  PAD
    targets   .   .  .  .   7   3  7  .   .
    """

    class Options(options.Options):
        vocab: int = Field(64, ge=2, le=limits.VOCAB)
        unique: bool = False
        end_token: bool = False
        repetitive: bool | None = None

        @field_validator("repetitive")
        @classmethod
        def _off_is_null(cls, on: bool | None) -> bool | None:
            """In the name of a run whose task is a user's subclass, false and null differ."""
            return on or None

    min_length = 4
    separators = (BOS, SEP)

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.vocab_size = FIRST_SYMBOL + options.vocab
        if options.unique:
            self.max_length = 2 * options.vocab + 3
        if options.unique and options.repetitive:
            raise OptionError("repetitive", "unique symbols can't repeat; choose one of the two")

    def generate(self, length: int, random: Stream) -> tuple[Integers, Integers]:
        n = length // 2 - 1
        if self.options.repetitive:
            symbols = _two_phrases(self.options.vocab, n, random)
        elif self.options.unique:
            symbols = random.distinct(self.options.vocab, n)
        else:
            symbols = random.integers(self.options.vocab, n)
        return self._lay_out(symbols, length)

    def curriculum(
        self, length: int, random: Stream, train_length: int
    ) -> tuple[Integers, Integers]:
        """Most strings draw on a few symbols, so that matching one or two tokens is not enough."""
        n = length // 2 - 1
        vocab = self.options.vocab
        if self.options.unique or vocab <= _FEWEST_SYMBOLS:
            return self.generate(length, random)
        most = min(vocab, _MOST_SYMBOLS)
        sizes = _FEWEST_SYMBOLS * ((most + 1) / _FEWEST_SYMBOLS) ** random.uniform(1)
        picks = (random.uniform(n) * sizes.astype(int)).astype(int)
        hard = np.take_along_axis(random.distinct(vocab, most), picks, axis=1)
        usual = random.integers(vocab, n)
        symbols = np.where(random.uniform(1) < _HARD_SHARE, hard, usual)
        if self.options.repetitive:  # only half, since few of their tokens teach anything
            symbols = np.where(random.uniform(1) < 0.5, _two_phrases(vocab, n, random), symbols)
        return self._lay_out(symbols, length)

    def _lay_out(self, symbols: Integers, length: int) -> tuple[Integers, Integers]:
        string = FIRST_SYMBOL + symbols
        tokens, targets = lay_out(string, self.answer(string), length)
        if self.options.end_token:
            targets[:, 2 * string.shape[1] + 1] = END
        return tokens, targets

    def answer(self, string: Integers) -> Integers:
        return string

    def source(self, tokens: list[int]) -> int:
        return len(tokens) - tokens.index(SEP)

    def solve(self, tokens: list[int]) -> int:
        token = tokens[self.source(tokens)]
        return token if token >= FIRST_SYMBOL else END

    # A guess knows where END goes. With unique symbols, it picks among those still to be written.
    # In a repetitive string it knows both phrases, and tosses a coin where one begins.

    def chance(self, length: int) -> float:
        n = length // 2 - 1
        ends = int(self.options.end_token)
        if self.options.repetitive:
            return 1 - _phrase_count(n) / 2 / (n + ends)
        if self.options.unique:
            return (sum(1 / left for left in range(1, n + 1)) + ends) / (n + ends)
        return (n / self.options.vocab + ends) / (n + ends)

    def exact_chance(self, length: int) -> float:
        n = length // 2 - 1
        if self.options.repetitive:
            return 0.5 ** _phrase_count(n)
        if self.options.unique:
            return math.exp(-math.lgamma(n + 1))
        return self.options.vocab**-n

    def as_prompt(self, typed: list[int]) -> tuple[list[int], int]:
        return framed(typed, lambda n: n + int(self.options.end_token))

    def token_name(self, token: int) -> str:
        return symbol_name(token)


class Reverse(Copy):
    """Write a string of random symbols backwards.

    tokens   BOS  7  3  5  SEP  5  3  7
    targets   .   .  .  .   5   3  7  .
    """

    def answer(self, string: Integers) -> Integers:
        return string[:, ::-1]

    def source(self, tokens: list[int]) -> int:
        return 2 * tokens.index(SEP) - len(tokens)


def _two_phrases(vocab: int, n: int, random: Stream) -> Integers:
    """[B, n]: two phrases of about √n symbols, which differ throughout, in random order.

    Both the phrases and their number grow with n, so no fixed context tells what comes next.
    """
    first = random.integers(vocab, math.isqrt(n))
    second = (first + 1 + random.integers(vocab - 1, math.isqrt(n))) % vocab
    is_second = random.integers(2, _phrase_count(n))[..., None]
    return np.where(is_second, second[:, None], first[:, None]).reshape(random.count, -1)[:, :n]


def _phrase_count(n: int) -> int:
    return math.ceil(n / math.isqrt(n))


def lay_out(question: Integers, answer: Integers, length: int) -> tuple[Integers, Integers]:
    """BOS, the question, SEP, the answer, and pads. The answer's last token need not fit."""
    start = question.shape[1] + 2
    count = answer.shape[1]
    tokens, targets = blank_examples(len(question), length, PAD)
    tokens[:, 0] = BOS
    tokens[:, 1 : start - 1] = question
    tokens[:, start - 1] = SEP
    tokens[:, start : start + count] = answer[:, : length - start]
    targets[:, start - 1 : start - 1 + count] = answer
    return tokens, targets


def framed(typed: list[int], answer_length: Callable[[int], int]) -> tuple[list[int], int]:
    """Between BOS and SEP, unless they were typed. Anything after SEP starts the answer."""
    tokens = list(typed)
    if tokens[0] != BOS:
        tokens.insert(0, BOS)
    if SEP not in tokens:
        tokens.append(SEP)
    separator = tokens.index(SEP)
    answered = len(tokens) - separator - 1
    return tokens, max(1, answer_length(separator - 1) - answered)


def symbol_name(token: int) -> str:
    if token < FIRST_SYMBOL:
        return ("PAD", "BOS", "SEP", "END")[token]
    return str(token - FIRST_SYMBOL)
