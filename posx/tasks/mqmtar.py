import math

import numpy as np
from pydantic import Field

from posx import limits, options
from posx.tasks.base import Task, blank_examples
from posx.tasks.streams import Integers, Stream

BLANK, COLON, ASK, SEP = range(4)
FIRST_SYMBOL = 4
_PAIR = 5  # tokens, and a blank follows each pair


class MQMTAR(Task):
    """Recall with keys and values of two tokens each, whose answers all come at the end.

    tokens   _ 7 2 : 5 9 _ 7 4 : 1 3 _ ? 7 4 ? 7 2 SEP 1 3 5   (Vasylenko et al. 2025,
    targets  . . . . . . . . . . . . . . . . . . .  1  3 5 9    arXiv:2506.16640)
    """

    class Options(options.Options):
        vocab: int = Field(256, ge=2, le=limits.VOCAB)
        queries: int = Field(4, ge=1, le=1024)

    separators = (SEP,)

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.vocab_size = FIRST_SYMBOL + options.vocab
        self.min_length, self.min_curriculum_length = 15 + 5 * options.queries, 13
        self.max_length = min(limits.LENGTH, int(7.5 * options.vocab**2) + 5 * options.queries)

    def generate(self, length: int, random: Stream) -> tuple[Integers, Integers]:
        queries = self.options.queries
        pairs = self._draw(self.options.vocab, _pairs(length, queries), random)
        return self._lay_out(pairs, queries, length, random)

    def curriculum(
        self, length: int, random: Stream, train_length: int
    ) -> tuple[Integers, Integers]:
        """Short examples ask less, and three in four have pairs that are hard to tell apart.

        Among a handful of ordinary pairs, any one token tells them apart. Among thousands, only
        a whole key does, and a value can look like one.
        """
        vocab, queries = self.options.vocab, max(1, min(self.options.queries, (length - 8) // 10))
        count = min(_pairs(length, queries), vocab**2)
        usual, few = self._draw(vocab, count, random), min(vocab, math.isqrt(count) + 2)
        symbols = random.distinct(vocab, few)[:, None]
        alike = np.take_along_axis(symbols, self._draw(few, count, random), axis=2)
        first, second = np.divmod(random.distinct(max(vocab, count), count), vocab)
        shared = (first + random.integers(vocab, 1)) % vocab
        same_first = np.dstack([shared, second, usual[..., 2:]])
        kinds = [usual, alike, same_first, same_first[..., [1, 0, 2, 3]]]
        pairs = np.choose(random.integers(len(kinds), 1)[..., None], kinds)
        return self._lay_out(pairs, queries, length, random)

    def _draw(self, symbols: int, pairs: int, random: Stream) -> Integers:
        """[B, pairs, 4]: a key, which no other pair has, and then its value."""
        keys = np.stack(np.divmod(random.distinct(symbols**2, pairs), symbols), axis=2)
        return np.dstack([keys, random.integers(symbols, 2 * pairs).reshape(keys.shape)])

    def _lay_out(
        self, symbols: Integers, queries: int, length: int, random: Stream
    ) -> tuple[Integers, Integers]:
        (keys, values), (count, pairs, _) = np.dsplit(FIRST_SYMBOL + symbols, 2), symbols.shape
        context, rows = length - 5 * queries, np.arange(count)[:, None]
        # Place each pair and its blank as if they were one token, then make room for the rest.
        starts = np.sort(random.distinct(context - _PAIR * pairs, pairs), axis=1)
        places = (starts + _PAIR * np.arange(pairs))[..., None] + np.arange(_PAIR)
        asked = rows, random.integers(pairs, queries)

        tokens, targets = blank_examples(count, length, BLANK)
        tokens[rows[..., None], places] = np.insert(np.dstack([keys, values]), 2, COLON, axis=2)
        questions = np.insert(keys[asked], 0, ASK, axis=2).reshape(count, -1)
        answers = values[asked].reshape(count, -1)
        tokens[:, context:] = np.hstack([questions, np.insert(answers[:, :-1], 0, SEP, axis=1)])
        targets[:, -2 * queries :] = answers
        return tokens, targets

    def source(self, tokens: list[int]) -> int:
        query, half = divmod(len(tokens) - 1 - tokens.index(SEP), 2)
        start = tokens.index(ASK) + 3 * query + 1
        wanted = [*tokens[start : start + 2], COLON]
        return next(at for at in range(start) if tokens[at : at + 3] == wanted) + 3 + half

    def chance(self, length: int) -> float:
        return sum(self._guesses(length)) / 2

    def exact_chance(self, length: int) -> float:
        return _pairs(length, self.options.queries) ** -float(self.options.queries)

    def _guesses(self, length: int) -> list[float]:
        """A value's first token from any pair, and its second from a value that starts alike."""
        pairs, vocab = _pairs(length, self.options.queries), self.options.vocab
        among_alike = (1 - (1 - 1 / vocab) ** pairs) * vocab / pairs
        return [right + (1 - right) / vocab for right in (1 / pairs, among_alike)]

    def as_prompt(self, typed: list[int]) -> tuple[list[int], int]:
        tokens = typed + [SEP] * (SEP not in typed)
        return tokens, max(1, 2 * tokens.count(ASK) - (len(tokens) - tokens.index(SEP) - 1))

    def token_name(self, token: int) -> str:
        return ("_", ":", "?", "SEP")[token] if token < FIRST_SYMBOL else str(token - FIRST_SYMBOL)


def _pairs(length: int, queries: int) -> int:
    """Four fifths of the context, at six tokens a pair."""
    return (length - 5 * queries) * 4 // 30
