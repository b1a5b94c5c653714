import math
from collections.abc import Callable

import numpy as np
from pydantic import Field

from posx import limits, options
from posx.errors import OptionError
from posx.tasks.base import Task, blank_examples
from posx.tasks.streams import Integers, Stream

PAD, BOS, SEP, END = range(4)
FIRST_SYMBOL = 4
_HARD_SHARE = 0.75
_FEWEST_SYMBOLS, _MOST_SYMBOLS = 6, 16  # in a hard string


class Copy(Task):
    """Repeat a string of random symbols.

    tokens   BOS  7  3  7  SEP  7  3  7  PAD
    targets   .   .  .  .   7   3  7  .   .
    """

    class Options(options.Options):
        vocab: int = Field(64, ge=2, le=limits.VOCAB)
        unique: bool = False
        end_token: bool = False
        repetitive: options.Switch = None

    min_length = 4
    separators = (BOS, SEP)

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.vocab_size = FIRST_SYMBOL + options.vocab
        if options.unique:
            self.max_length = 2 * options.vocab + 3
        if options.unique and self._repetitive:
            raise OptionError("repetitive", "unique symbols can't repeat; choose one of the two")

    @property
    def _repetitive(self) -> bool:
        return bool(getattr(self.options, "repetitive", None))  # a subclass's options may lack it

    def generate(self, length: int, random: Stream) -> tuple[Integers, Integers]:
        if self._repetitive:
            return self._lay_out(_two_phrases(self.options.vocab, length // 2 - 1, random), length)
        draw = random.distinct if self.options.unique else random.integers
        return self._lay_out(draw(self.options.vocab, length // 2 - 1), length)

    def curriculum(
        self, length: int, random: Stream, train_length: int
    ) -> tuple[Integers, Integers]:
        """Most strings draw on a few symbols, so that matching one or two tokens is not enough."""
        n, vocab = length // 2 - 1, self.options.vocab
        if self.options.unique or vocab <= _FEWEST_SYMBOLS:
            return self.generate(length, random)
        most = min(vocab, _MOST_SYMBOLS)
        sizes = _FEWEST_SYMBOLS * ((most + 1) / _FEWEST_SYMBOLS) ** random.uniform(1)
        picks = (random.uniform(n) * sizes.astype(int)).astype(int)
        hard = np.take_along_axis(random.distinct(vocab, most), picks, axis=1)
        usual = random.integers(vocab, n)
        symbols = np.where(random.uniform(1) < _HARD_SHARE, hard, usual)
        if self._repetitive:  # only half, since few of their tokens teach anything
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
        n, ends = length // 2 - 1, int(self.options.end_token)
        if self._repetitive:
            return 1 - _phrase_count(n) / 2 / (n + ends)
        if self.options.unique:
            return (sum(1 / left for left in range(1, n + 1)) + ends) / (n + ends)
        return (n / self.options.vocab + ends) / (n + ends)

    def exact_chance(self, length: int) -> float:
        n = length // 2 - 1
        if self._repetitive:
            return 0.5 ** _phrase_count(n)
        return math.exp(-math.lgamma(n + 1)) if self.options.unique else self.options.vocab**-n

    def as_prompt(self, typed: list[int]) -> tuple[list[int], int]:
        return framed(typed, lambda n: n + self.options.end_token)

    def token_name(self, token: int) -> str:
        return symbol_name(token)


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
    start, count = question.shape[1] + 2, answer.shape[1]
    tokens, targets = blank_examples(len(question), length, PAD)
    tokens[:, 0], tokens[:, 1 : start - 1], tokens[:, start - 1] = BOS, question, SEP
    tokens[:, start : start + count] = answer[:, : length - start]
    targets[:, start - 1 : start - 1 + count] = answer
    return tokens, targets


def framed(typed: list[int], answer_length: Callable[[int], int]) -> tuple[list[int], int]:
    """Between BOS and SEP, unless they were typed. Anything after SEP starts the answer."""
    tokens = [BOS] * (typed[0] != BOS) + typed + [SEP] * (SEP not in typed)
    separator = tokens.index(SEP)
    return tokens, max(1, answer_length(separator - 1) - (len(tokens) - separator - 1))


def symbol_name(token: int) -> str:
    return (
        ("PAD", "BOS", "SEP", "END")[token] if token < FIRST_SYMBOL else str(token - FIRST_SYMBOL)
    )
