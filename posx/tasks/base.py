"""The contract of a task."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from posx import limits, options
from posx.errors import InputError, suggest
from posx.tasks.streams import Integers, Stream

UNSCORED = -100


class Task:
    """Makes examples of an exact length, and knows their answers by a second route.

    A subclass sets `vocab_size` and `min_length`, and defines `generate`, `chance`, and either
    `source` or `solve`.
    """

    Options: ClassVar[type[options.Options]] = options.Options
    revision: ClassVar[int] = 1  # raise it when the same options would give other examples

    vocab_size: int
    min_length: int
    max_length: int = limits.LENGTH
    min_curriculum_length: int | None = None  # if `curriculum` can go below `min_length`
    separators: tuple[int, ...] = ()  # the tokens that begin a part of an example
    # What its tables show. The first decides whether a run has learned the task.
    report_metrics: tuple[str, ...] = ("exact_match", "token_accuracy")
    # If set, held-out examples get the same random numbers at every length, and only their last
    # this many targets count. The task must then end each example on the same tokens.
    fixed_targets: int | None = None
    baseline_name: str = "baseline"

    def __init__(self, options: Any) -> None:
        self.options = options

    def generate(self, length: int, random: Stream) -> tuple[Integers, Integers]:
        """Tokens and targets, both [random.count, length]. A target is UNSCORED or a token."""
        raise NotImplementedError(f"{type(self).__name__} must define generate")

    def curriculum(
        self, length: int, random: Stream, train_length: int
    ) -> tuple[Integers, Integers]:
        """Training examples that teach the task sooner. Validation and tests never use them.

        Lengths grow during training, so making short examples easier makes early steps easier.
        """
        return self.generate(length, random)

    def source(self, tokens: list[int]) -> int | None:
        """Where the answer stands among these tokens, which end at a scored position."""
        return None

    def solve(self, tokens: list[int]) -> int:
        """The right output after these tokens, worked out from them alone."""
        place = self.source(tokens)
        if place is None:
            raise NotImplementedError(f"{type(self).__name__} must define solve or source")
        return tokens[place]

    def chance(self, length: int) -> float:
        """The token accuracy of a guess."""
        raise NotImplementedError(f"{type(self).__name__} must define chance")

    def exact_chance(self, length: int) -> float | None:
        """The exact match of a guess. None means a fresh guess at each scored token."""
        return None

    def baseline_loss(self, tokens: Integers, targets: Integers) -> NDArray[np.float64] | None:
        """[B, T] in nats: the loss of a simple model, which a run must beat to have learned."""
        return None

    def data_fingerprint(self) -> str | None:
        """A hash of any data that it reads. That is in the run's name, and `path` is then not."""
        return None

    def describe_data(self) -> str:
        return ""

    def longest_in_data(self) -> int:
        return self.max_length

    def token_name(self, token: int) -> str:
        return str(token)

    def vocabulary(self) -> list[str]:
        return [self.token_name(token) for token in range(self.vocab_size)]

    # For `posx predict`.

    def read_typed(self, text: str) -> list[int]:
        exact = {name: token for token, name in enumerate(self.vocabulary())}
        lower_case = {name.lower(): token for name, token in exact.items()}
        if "," not in exact:
            text = text.replace(",", " ")
        tokens = []
        for word in text.split():
            token = exact.get(word, lower_case.get(word.lower()))
            if token is None:
                hint = suggest("", self.vocabulary())
                raise InputError(
                    f"'{word}' is no symbol of this task; put spaces between them, and {hint}"
                )
            tokens.append(token)
        return tokens

    def as_prompt(self, typed: list[int]) -> tuple[list[int], int]:
        """With any markers that a user would leave out, and the number of tokens in the answer."""
        return typed, 1

    def spell_tokens(self, tokens: list[int]) -> str:
        return " ".join(map(self.token_name, tokens))


def blank_examples(count: int, length: int, token: int) -> tuple[Integers, Integers]:
    """Tokens that are all `token` and targets that are all unscored, both [count, length]."""
    shape = (count, length)
    return np.full(shape, token, dtype=np.int64), np.full(shape, UNSCORED, dtype=np.int64)
