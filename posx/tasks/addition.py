import numpy as np

from posx.tasks.base import Task
from posx.tasks.copy import BOS, END, FIRST_SYMBOL, SEP, framed, lay_out, symbol_name
from posx.tasks.streams import Integers, Stream

PLUS = END  # which this task has no other use for


class Addition(Task):
    """Add two numbers of equal length, written with the lowest digit first.

    tokens   BOS  7  5  +  6  8  SEP  3  4      (57 + 86 = 143)
    targets   .   .  .  .  .  .   3   4  1
    """

    vocab_size = FIRST_SYMBOL + 10
    min_length = 6
    separators = (BOS, PLUS, SEP)

    def generate(self, length: int, random: Stream) -> tuple[Integers, Integers]:
        n = length // 3 - 1
        return self._lay_out(random.integers(10, n), random.integers(10, n), length)

    def curriculum(
        self, length: int, random: Stream, train_length: int
    ) -> tuple[Integers, Integers]:
        """Half of the numbers are rich in zeros.

        Otherwise neither digit alone says anything of the sum's, so finding one earns nothing.
        """
        n = length // 3 - 1
        return self._lay_out(_with_zeros(n, random), _with_zeros(n, random), length)

    def _lay_out(self, first: Integers, second: Integers, length: int) -> tuple[Integers, Integers]:
        n = first.shape[1]
        sums = np.pad(first + second, ((0, 0), (0, 1)))
        # A carry leaves a column if the nearest one at or below it that is not 9 overflows.
        deciding = np.maximum.accumulate(np.where(sums != 9, np.arange(n + 1), 0), axis=1)
        sums[:, 1:] += (np.take_along_axis(sums, deciding, 1) > 9)[:, :-1]
        question = np.insert(FIRST_SYMBOL + np.hstack([first, second]), n, PLUS, axis=1)
        return lay_out(question, FIRST_SYMBOL + sums % 10, length)

    def source(self, tokens: list[int]) -> int:
        """The first number's digit in this column."""
        return min(len(tokens) - tokens.index(SEP), tokens.index(PLUS) - 1)

    def solve(self, tokens: list[int]) -> int:
        plus = tokens.index(PLUS)
        separator = tokens.index(SEP)
        total = sum(
            (token - FIRST_SYMBOL) * 10**place
            for number in (tokens[1:plus], tokens[plus + 1 : separator])
            for place, token in enumerate(number)
        )
        return FIRST_SYMBOL + total // 10 ** (len(tokens) - separator - 1) % 10

    def chance(self, length: int) -> float:
        n = length // 3 - 1
        no_last_carry = (1 + 10.0**-n) / 2
        return (n / 10 + no_last_carry) / (n + 1)

    def exact_chance(self, length: int) -> float:
        return 10.0 ** -(length // 3 - 1)  # of the likeliest sum, which is all nines

    def as_prompt(self, typed: list[int]) -> tuple[list[int], int]:
        return framed(typed, lambda n: n // 2 + 1)

    def token_name(self, token: int) -> str:
        return "+" if token == PLUS else symbol_name(token)


def _with_zeros(n: int, random: Stream) -> Integers:
    """[B, n]: digits, of which half of the examples keep only a random share."""
    digits = random.integers(10, n)
    kept = random.uniform(n) < 2 * random.uniform(1)
    return np.where(kept, digits, 0)
