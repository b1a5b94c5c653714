import numpy as np
from pydantic import Field

from posx import options
from posx.errors import OptionError
from posx.tasks.base import UNSCORED, Task, blank_examples
from posx.tasks.streams import Integers, Stream

ZERO, ONE, WRITE, READ, IGNORE, BLANK = range(6)


class FlipFlop(Task):
    """At each read, give the bit of the last write (Liu et al. 2023, arXiv:2306.00946).

    tokens   w  1  i  0  r  _  w  0  i  1  r  _
    targets  .  .  .  .  1  .  .  .  .  .  0  .

    A read's answer is never shown, so an earlier read can't stand in for the write.
    """

    class Options(options.Options):
        write_rate: float = Field(0.1, ge=0, le=1)
        read_rate: float = Field(0.1, ge=0, le=1)

    vocab_size = 6
    min_length = 4

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        if options.write_rate + options.read_rate > 1:
            raise OptionError("write_rate", "write_rate and read_rate must add up to 1 or less")

    def generate(self, length: int, random: Stream) -> tuple[Integers, Integers]:
        n = length // 2
        draws = random.uniform(n)
        bits = random.integers(2, n)
        operations = np.where(draws < self.options.write_rate, WRITE, IGNORE)
        operations[draws >= 1 - self.options.read_rate] = READ
        operations[:, 0] = WRITE
        operations[:, -1] = READ
        last_write = np.maximum.accumulate(np.where(operations == WRITE, np.arange(n), 0), axis=1)
        reads = operations == READ

        tokens, targets = blank_examples(random.count, length, BLANK)
        tokens[:, 0 : 2 * n : 2] = operations
        tokens[:, 1 : 2 * n : 2] = np.where(reads, BLANK, bits)
        stored = np.take_along_axis(bits, last_write, 1)
        targets[:, 0 : 2 * n : 2] = np.where(reads, stored, UNSCORED)
        return tokens, targets

    def source(self, tokens: list[int]) -> int:
        return len(tokens) - tokens[::-1].index(WRITE)

    def chance(self, length: int) -> float:
        return 0.5

    def exact_chance(self, length: int) -> float:
        """Of always answering 0: a half for each write that is read, however often it is."""
        write = self.options.write_rate
        read = self.options.read_rate
        # One operation's effect on the odds that the last write is unread, and that it was read.
        step = np.array([[1 - read, write], [read / 2, 1 - write]])
        unread, was_read = np.linalg.matrix_power(step, length // 2 - 2)[:, 0]
        return float(unread / 2 + was_read)

    def token_name(self, token: int) -> str:
        return "01wri_"[token]
