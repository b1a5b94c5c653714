import math
from functools import cache
from typing import Literal

import numpy as np
from pydantic import Field

from posx import limits, options
from posx.tasks.base import Task, blank_examples
from posx.tasks.streams import Integers, Stream

BLANK, COLON, ASK, SEP = range(4)
FIRST_SYMBOL = 4
_PAIR = 5  # tokens, and a blank follows each pair
_POOL = 10_000  # the paper's keys, and its values


class MQMTAR(Task):
    """Recall with keys and values of two tokens each, whose answers all come at the end.

    tokens   _ 7 2 : 5 9 _ 7 4 : 1 3 _ ? 7 4 ? 7 2 SEP 1 3 5   (Vasylenko et al. 2025,
    targets  . . . . . . . . . . . . . . . . . . .  1  3 5 9    arXiv:2506.16640)

    With `layout: paper`, the answer is `? 1 3 ? 5 9 END`, each pair lies in a cell of its own, and
    keys and values are distinct draws from pools. The paper's lengths leave out the questions and
    the answer, so its 64 is 89 here.
    """

    class Options(options.Options):
        vocab: int = Field(256, ge=2, le=limits.VOCAB)
        queries: int = Field(4, ge=1, le=1024)
        layout: Literal["paper"] | None = None

    separators = (SEP,)

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.as_paper = options.layout == "paper"
        self.end = FIRST_SYMBOL + options.vocab
        self.vocab_size = self.end + 1 if self.as_paper else self.end
        self.min_length = 15 + self._tail(options.queries)
        self.min_curriculum_length = 8 + self._tail(1)
        if not self.as_paper:
            self.max_length = min(limits.LENGTH, int(7.5 * options.vocab**2) + 5 * options.queries)

    def _tail(self, queries: int) -> int:
        """The tokens of the questions and the answer."""
        return 6 * queries + 1 if self.as_paper else 5 * queries

    def _pairs(self, length: int, queries: int) -> int:
        """Four fifths of the context, at six tokens a pair."""
        return min((length - self._tail(queries)) * 4 // 30, self._key_count)

    @property
    def _key_count(self) -> int:
        return min(_POOL, self.options.vocab**2) if self.as_paper else self.options.vocab**2

    def generate(self, length: int, random: Stream) -> tuple[Integers, Integers]:
        queries = self.options.queries
        pairs = self._usual_pairs(self._pairs(length, queries), random)
        return self._lay_out(pairs, queries, length, random)

    def curriculum(
        self, length: int, random: Stream, train_length: int
    ) -> tuple[Integers, Integers]:
        """Short examples ask less, and three in four have pairs that are hard to tell apart.

        Among a handful of ordinary pairs, any one token tells them apart. Among thousands, only
        a whole key does, and a value can look like one.
        """
        vocab = self.options.vocab
        queries = max(1, min(self.options.queries, (length - 8) // 10))
        count = self._pairs(length, queries)
        usual = self._usual_pairs(count, random)
        few = min(vocab, math.isqrt(count) + 2)
        symbols = random.distinct(vocab, few)[:, None]
        alike = np.take_along_axis(symbols, self._draw(few, count, random), axis=2)
        first, second = np.divmod(random.distinct(max(vocab, count), count), vocab)
        shared = (first + random.integers(vocab, 1)) % vocab
        same_first = np.dstack([shared, second, usual[..., 2:]])
        kinds = [usual, alike, same_first, same_first[..., [1, 0, 2, 3]]]
        pairs = np.choose(random.integers(len(kinds), 1)[..., None], kinds)
        return self._lay_out(pairs, queries, length, random)

    def _usual_pairs(self, pairs: int, random: Stream) -> Integers:
        vocab = self.options.vocab
        size = self._key_count
        if not self.as_paper:
            return self._draw(vocab, pairs, random)
        drawn = [pool[random.distinct(size, pairs)] for pool in _pools(vocab, size, random.split)]
        return np.dstack([half for numbers in drawn for half in np.divmod(numbers, vocab)])

    def _draw(self, symbols: int, pairs: int, random: Stream) -> Integers:
        """[B, pairs, 4]: a key, which no other pair has, and then its value."""
        keys = np.stack(np.divmod(random.distinct(symbols**2, pairs), symbols), axis=2)
        return np.dstack([keys, random.integers(symbols, 2 * pairs).reshape(keys.shape)])

    def _lay_out(
        self, symbols: Integers, queries: int, length: int, random: Stream
    ) -> tuple[Integers, Integers]:
        count, pairs, _ = symbols.shape
        keys, values = np.dsplit(FIRST_SYMBOL + symbols, 2)
        context = length - self._tail(queries)
        rows = np.arange(count)[:, None]
        if self.as_paper:
            starts = _starts_in_cells(context, pairs, random)
        else:
            starts = _starts_anywhere(context, pairs, random)
        places = starts[..., None] + np.arange(_PAIR)
        asked = rows, random.integers(pairs, queries)

        tokens, targets = blank_examples(count, length, BLANK)
        tokens[rows[..., None], places] = np.insert(np.dstack([keys, values]), 2, COLON, axis=2)
        questions = _marked(keys[asked])
        answers = values[asked].reshape(count, -1)
        if self.as_paper:
            answers = np.insert(_marked(values[asked]), 3 * queries, self.end, axis=1)
        tokens[:, context:] = np.hstack([questions, np.insert(answers[:, :-1], 0, SEP, axis=1)])
        targets[:, -answers.shape[1] :] = answers
        return tokens, targets

    def source(self, tokens: list[int]) -> int:
        markers = 1 if self.as_paper else 0  # before each value of the answer
        query, part = divmod(len(tokens) - 1 - tokens.index(SEP), 2 + markers)
        marker = tokens.index(ASK) + 3 * query
        half = part - markers
        if half < 0:  # after the last question, this is SEP
            return marker
        wanted = [*tokens[marker + 1 : marker + 3], COLON]
        return next(at for at in range(marker) if tokens[at : at + 3] == wanted) + 3 + half

    def solve(self, tokens: list[int]) -> int:
        token = tokens[self.source(tokens)]
        return self.end if token == SEP else token

    def chance(self, length: int) -> float:
        """A value's first token from any pair, and its second from a value that starts alike."""
        queries = self.options.queries
        vocab = self.options.vocab
        pairs = self._pairs(length, queries)
        if not self.as_paper:
            among_alike = (1 - (1 - 1 / vocab) ** pairs) * vocab / pairs
            return sum(right + (1 - right) / vocab for right in (1 / pairs, among_alike)) / 2
        # No two values are equal, and a guess knows the markers and END.
        first = 1 / pairs + (1 - 1 / pairs) / (vocab + 1)
        absent = math.prod(1 - pairs / (vocab**2 - n) for n in range(vocab))
        second = (1 - absent) * vocab / pairs
        return (queries * (first + second + 1) + 1) / (3 * queries + 1)

    def exact_chance(self, length: int) -> float:
        return self._pairs(length, self.options.queries) ** -float(self.options.queries)

    def as_prompt(self, typed: list[int]) -> tuple[list[int], int]:
        tokens = typed if SEP in typed else [*typed, SEP]
        separator = tokens.index(SEP)
        queries = tokens[:separator].count(ASK)
        whole = self._tail(queries) - 3 * queries
        return tokens, max(1, whole - (len(tokens) - separator - 1))

    def token_name(self, token: int) -> str:
        if token == self.end:
            return "END"
        return ("_", ":", "?", "SEP")[token] if token < FIRST_SYMBOL else str(token - FIRST_SYMBOL)


@cache
def _pools(vocab: int, size: int, split: str) -> Integers:
    """[2, size]: the keys and the values. As in the paper's code, each split has its own."""
    return Stream("mqmtar pools", split, count=2).distinct(vocab**2, size)


def _marked(symbols: Integers) -> Integers:
    return np.insert(symbols, 0, ASK, axis=2).reshape(len(symbols), -1)


def _starts_anywhere(context: int, pairs: int, random: Stream) -> Integers:
    """Places each pair and its blank as if they were one token, then makes room for the rest."""
    starts = np.sort(random.distinct(context - _PAIR * pairs, pairs), axis=1)
    return starts + _PAIR * np.arange(pairs)


def _starts_in_cells(context: int, pairs: int, random: Stream) -> Integers:
    """A cell keeps a random few of the cell - 1 blanks before its pair, and cell - 3 after it.

    What the cells leave of the context comes first, so that no distance grows.
    """
    cell = context // pairs
    order = random.uniform(pairs * (2 * cell - 4)).reshape(random.count, pairs, -1).argsort(axis=2)
    before = (order[..., : cell - _PAIR - 1] < cell - 1).sum(axis=2)
    return context % pairs + cell * np.arange(pairs) + before
