from posx import options
from posx.tasks.base import Task
from posx.tasks.copy import BOS, FIRST_SYMBOL, SEP, framed, lay_out, symbol_name
from posx.tasks.streams import Integers, Stream


class Parity(Task):
    """Say whether a string of bits has an odd number of ones, by writing each prefix's parity.

    tokens   BOS  1  0  1  SEP  1  1  0
    targets   .   .  .  .   1   1  0  .
    """

    class Options(options.Options):
        scratchpad: bool = True

    vocab_size = FIRST_SYMBOL + 2
    min_length = 4
    separators = (BOS, SEP)

    def generate(self, length: int, random: Stream) -> tuple[Integers, Integers]:
        bits = random.integers(2, length // 2 - 1 if self.options.scratchpad else length - 2)
        parities = FIRST_SYMBOL + bits.cumsum(1) % 2
        answer = parities if self.options.scratchpad else parities[:, -1:]
        return lay_out(FIRST_SYMBOL + bits, answer, length)

    def source(self, tokens: list[int]) -> int:
        """The last bit that counts."""
        separator = tokens.index(SEP)
        return len(tokens) - separator if self.options.scratchpad else separator - 1

    def solve(self, tokens: list[int]) -> int:
        return FIRST_SYMBOL + tokens[1 : self.source(tokens) + 1].count(FIRST_SYMBOL + 1) % 2

    def chance(self, length: int) -> float:
        return 0.5

    def as_prompt(self, typed: list[int]) -> tuple[list[int], int]:
        return framed(typed, lambda n: n if self.options.scratchpad else 1)

    def token_name(self, token: int) -> str:
        return symbol_name(token)
