from functools import cache, cached_property

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from posx import limits, options
from posx.errors import InputError
from posx.tasks.base import Task
from posx.tasks.corpus import PASSAGE, PASSAGE_STEP, Corpus, open_corpus, passages
from posx.tasks.streams import Integers, Stream

_CONTINUATION = 64  # bytes
# Each look at the training text is a pass over it, so one serves many examples.
_EXAMPLES_AT_ONCE = 256
_REDRAWS_AT_ONCE = 8
_BYTES_AT_ONCE = 2**16
_LEAST_NEW = 0.25  # as a share of the held-out examples


class Text(Task):
    """Predict the next byte of real text.

    tokens   d  e  f  _  f  (
    targets  e  f  _  f  (  x
    """

    class Options(options.Options):
        path: str | None = Field(None, min_length=1)
        scored: int = Field(32, ge=1, le=limits.LENGTH)  # bytes at the end of a held-out example
        # Files or folders inside `path`. By default, those so named, or else 5% of the bytes.
        validation: str | None = Field(None, min_length=1)
        test: str | None = Field(None, min_length=1)
        field: str | None = Field(None, min_length=1)  # in JSON Lines or parquet, if not `text`

    vocab_size = 256
    min_curriculum_length = 2
    report_metrics = ("bits_per_byte",)
    baseline_name = "bigram"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.fixed_targets = options.scored
        self.min_length = max(2, options.scored)
        # The tasks whose training text the model has seen. A config knows of any others.
        self.trained_on: list[Text] = [self]

    @property
    def corpus_options(self) -> dict[str, str]:
        keys = {"path", "validation", "test", "field"}
        return self.options.model_dump(include=keys, exclude_none=True)

    @cached_property
    def corpus(self) -> Corpus:
        return open_corpus(**self.corpus_options)

    def ends(self, random: Stream) -> list[int]:
        """The end is drawn, and not the start, so that a longer example only adds context."""
        drawn = random.integers(len(self.corpus.span(random.split)), 1)[:, 0].tolist()
        if random.split == "train" or not self.trained_on:
            return drawn
        seen = tuple(task.corpus for task in self.trained_on)
        scored = self.options.scored
        ends = []
        for index in range(random.first, random.first + random.count):
            group, place = divmod(index, _EXAMPLES_AT_ONCE)
            in_group = _new_ends(self.corpus, random.split, scored, seen, random.name, group)
            ends.append(in_group[place])
        return ends

    def generate(self, length: int, random: Stream) -> tuple[Integers, Integers]:
        ends = self.ends(random)
        joined = b"".join(self.corpus.window(random.split, end, length + 1) for end in ends)
        windows = np.frombuffer(joined, np.uint8).astype(np.int64).reshape(len(ends), -1)
        return windows[:, :-1], windows[:, 1:]

    def chance(self, length: int) -> float:
        return 1 / self.vocab_size

    def baseline_loss(self, tokens: Integers, targets: Integers) -> NDArray[np.float64]:
        return self.corpus.bigram_losses[tokens, targets]

    def data_fingerprint(self) -> str:
        return self.corpus.fingerprint

    def describe_data(self) -> str:
        corpus = self.corpus
        return f"{corpus.name} ({corpus.size:,} bytes, {corpus.fingerprint[:8]})"

    def longest_in_data(self) -> int:
        return min(len(self.corpus.span(split)) for split in ("validation", "test")) - 1

    def read_typed(self, text: str) -> list[int]:
        return list(text.encode(errors="surrogateescape"))

    def as_prompt(self, typed: list[int]) -> tuple[list[int], int]:
        return typed, _CONTINUATION

    def spell_tokens(self, tokens: list[int]) -> str:
        return bytes(tokens).decode(errors="replace")

    def token_name(self, token: int) -> str:
        if 32 < token < 127:
            return chr(token)
        return {32: "␣", 10: "\\n"}.get(token, f"\\x{token:02x}")


@cache
def _new_ends(
    corpus: Corpus,
    split: str,
    scored: int,
    seen: tuple[Corpus, ...],
    name: tuple[object, ...],
    group: int,
) -> list[int]:
    """For a group of held-out examples. One that repeats training text is drawn again."""
    random = Stream(*name, count=_EXAMPLES_AT_ONCE, first=group * _EXAMPLES_AT_ONCE)
    size = len(corpus.span(split))
    ends = random.integers(size, 1)[:, 0]
    waiting = np.flatnonzero(_repeats(corpus, split, ends, scored, seen))
    if len(waiting) > (1 - _LEAST_NEW) * len(ends):
        raise InputError(
            f"{len(waiting) / len(ends):.0%} of the {split} text of {corpus.name} repeats "
            f"the training text of {' or '.join(other.name for other in seen)}, which leaves too "
            "little to score; remove the copies, or use other text"
        )
    while len(waiting):
        draws = random.integers(size, _REDRAWS_AT_ONCE)[waiting]
        repeats = _repeats(corpus, split, draws.ravel(), scored, seen).reshape(draws.shape)
        ends[waiting] = draws[np.arange(len(draws)), repeats.argmin(axis=1)]
        waiting = waiting[repeats.all(axis=1)]
    return ends.tolist()


def _repeats(
    corpus: Corpus, split: str, ends: Integers, scored: int, seen: tuple[Corpus, ...]
) -> NDArray[np.bool_]:
    """Whether the scored bytes before each end touch a passage that training also has."""
    # A repeat can reach this far past the start, or the end, of a passage that is looked up.
    margin = (PASSAGE - 1) + (PASSAGE_STEP - 1)
    count = min(scored + 2 * margin, len(corpus.span(split)))
    at_once = max(1, _BYTES_AT_ONCE // count)
    repeats = []
    for first in range(0, len(ends), at_once):
        windows = [corpus.window(split, end + margin, count) for end in ends[first:][:at_once]]
        wanted = {passage for window in windows for passage in passages(window)}
        found = {passage for other in seen for passage in other.in_training(wanted)}
        repeats += [not found.isdisjoint(passages(window)) for window in windows]
    return np.array(repeats)
