from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from posx import limits, options
from posx.tasks.base import Task
from posx.tasks.corpus import Corpus, open_corpus
from posx.tasks.streams import Integers, Stream

_CONTINUATION = 64  # bytes


class Text(Task):
    """Predict the next byte of real text.

    tokens   d  e  f  _  f  (
    targets  e  f  _  f  (  x
    """

    class Options(options.Options):
        path: str | None = Field(None, min_length=1)
        scored: int = Field(32, ge=1, le=limits.LENGTH)  # bytes at the end of a held-out example
        # Files or folders inside `path`. By default, each part is 5% of the bytes.
        validation: str | None = Field(None, min_length=1)
        test: str | None = Field(None, min_length=1)

    vocab_size = 256
    min_curriculum_length = 2
    report_metrics = ("bits_per_byte",)
    baseline_name = "bigram"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.fixed_targets = options.scored
        self.min_length = max(2, options.scored)

    @cached_property
    def corpus(self) -> Corpus:
        return open_corpus(self.options.path, self.options.validation, self.options.test)

    def ends(self, random: Stream) -> list[int]:
        """The end is drawn, and not the start, so that a longer example only adds context."""
        return random.integers(len(self.corpus.span(random.split)), 1)[:, 0].tolist()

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
