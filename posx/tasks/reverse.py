from posx.tasks.copy import SEP, Copy
from posx.tasks.streams import Integers


class Reverse(Copy):
    """Write a string of random symbols backwards.

    tokens   BOS  7  3  5  SEP  5  3  7
    targets   .   .  .  .   5   3  7  .
    """

    def answer(self, string: Integers) -> Integers:
        return string[:, ::-1]

    def source(self, tokens: list[int]) -> int:
        return 2 * tokens.index(SEP) - len(tokens)
