from collections.abc import Sequence
from itertools import product
from typing import Annotated, Any

import numpy as np
from pydantic import Field, field_validator

from posx import options
from posx.tasks.base import Task
from posx.tasks.streams import Stream
from posx.tasks.text import Text

_PLACES = [
    f"{first} {second}"
    for first, second in product(
        "harbour garden mountain river castle forest village island desert valley".split(),
        "gate tower bridge station library cellar museum theatre factory kitchen".split(),
    )
]
_CODES = range(10_000, 100_000)
_LEAST_TOKENS = 12  # in a fact, under any tokenizer


class Needle(Task):
    """Find a fact that is hidden in real text, for a pretrained model.

    ... The secret access code of the harbour gate is 48213. ...
    The secret access code of the harbour gate is

    The prompt ends as the fact began, since a small model can't follow a question. The examples
    are laid out in the model's own tokens, by `TokenizedNeedle`.
    """

    class Options(options.Options):
        path: str | None = Field(None, min_length=1)
        field: str | None = Field(None, min_length=1)
        # From 0, at the start of the text, to 1. The examples take them in turn.
        depths: list[Annotated[float, Field(ge=0, le=1)]] = Field([0.1, 0.5, 0.9], min_length=1)
        decoys: int = Field(0, ge=0, lt=len(_PLACES))  # facts about other places

        @field_validator("depths", mode="wrap")
        @classmethod
        def _in_order(cls, given: Any, read: Any) -> list[float]:
            listed = given.split(",") if isinstance(given, str) else given
            return sorted(set(read(listed if isinstance(listed, list | tuple) else [listed])))

    vocab_size = Text.vocab_size
    report_metrics = ("exact_match",)

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.min_length = _LEAST_TOKENS * (options.decoys + 2)
        corpus = {"path": options.path, "field": options.field}
        self.haystack = Text(Text.Options.model_validate(corpus))

    def facts(self, random: Stream) -> list[list[tuple[float, str, int]]]:
        """For each example, the needle and then its decoys, as a depth, a prompt and a code."""
        count = 1 + self.options.decoys
        places = random.distinct(len(_PLACES), count)
        codes = random.distinct(len(_CODES), count)
        depths = random.uniform(count)
        depths[:, 0] = np.take(
            self.options.depths, random.first + np.arange(random.count), mode="wrap"
        )
        return [
            [
                (depth, f"\nThe secret access code of the {_PLACES[place]} is", _CODES[code])
                for depth, place, code in zip(*example, strict=True)
            ]
            for example in zip(depths, places, codes, strict=True)
        ]

    def by_depth(self, found: Sequence[bool]) -> list[tuple[float, int, int]]:
        """Each depth with its needles that were found, and all of its needles."""
        depths = self.options.depths
        own = [found[first :: len(depths)] for first in range(len(depths))]
        return [(depth, sum(hits), len(hits)) for depth, hits in zip(depths, own, strict=True)]

    def exact_chance(self, length: int) -> float:
        return 1 / len(_CODES)

    def data_fingerprint(self) -> str:
        return self.haystack.data_fingerprint()

    def describe_data(self) -> str:
        return self.haystack.describe_data()

    def longest_in_data(self) -> int:
        """The model never trained on any part of the corpus, so the largest is the haystack."""
        return len(self.haystack.corpus.span("train"))
