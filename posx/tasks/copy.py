from pydantic import Field

from posx import limits, options
from posx.tasks.base import Task, blank_examples
from posx.tasks.streams import Integers, Stream

PAD, BOS, SEP, END = range(4)
FIRST_SYMBOL = 4


class Copy(Task):
    """Repeat a string of random symbols.

    tokens   BOS  7  3  7  SEP  7  3  7  PAD
    targets   .   .  .  .   7   3  7  .   .
    """

    class Options(options.Options):
        vocab: int = Field(64, ge=2, le=limits.VOCAB)
        unique: bool = False
        end_token: bool = False

    min_length = 4

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.vocab_size = FIRST_SYMBOL + options.vocab
        if options.unique:
            self.max_length = 2 * options.vocab + 3

    def generate(self, length: int, random: Stream) -> tuple[Integers, Integers]:
        n = length // 2 - 1
        draw = random.distinct if self.options.unique else random.integers
        string = FIRST_SYMBOL + draw(self.options.vocab, n)
        tokens, targets = blank_examples(random.count, length, PAD)
        tokens[:, 0], tokens[:, 1 : n + 1], tokens[:, n + 1] = BOS, string, SEP
        tokens[:, n + 2 : 2 * n + 2] = targets[:, n + 1 : 2 * n + 1] = self.answer(string)
        if self.options.end_token:
            targets[:, 2 * n + 1] = END
        return tokens, targets

    def answer(self, string: Integers) -> Integers:
        return string

    def source(self, tokens: list[int]) -> int:
        return len(tokens) - tokens.index(SEP)

    def solve(self, tokens: list[int]) -> int:
        token = tokens[self.source(tokens)]
        return token if token >= FIRST_SYMBOL else END

    def chance(self, length: int) -> float:
        if not self.options.unique:
            return 1 / self.options.vocab
        # Elimination: a guess among the symbols that are still to be written.
        n = length // 2 - 1
        ends = int(self.options.end_token)
        return (sum(1 / left for left in range(1, n + 1)) + ends) / (n + ends)

    def token_name(self, token: int) -> str:
        names = ("PAD", "BOS", "SEP", "END")
        return names[token] if token < FIRST_SYMBOL else str(token - FIRST_SYMBOL)
