"""Lengths as people write them: 512, 2k (2,048) or 4x (of the training length)."""

import re
from itertools import pairwise

from posx import limits
from posx.errors import OptionError
from posx.options import parse_number


def parse_length(text: str, train_length: int) -> int:
    word = text.strip().lower()
    unit = {"k": 1024, "x": train_length}.get(word[-1:])
    number = parse_number(word[:-1] if unit else word)
    if number is None or number <= 0:
        raise OptionError("", f"'{text}' is no length; write 512, 2k or 4x")
    length = number * (unit or 1)
    if length > limits.LENGTH:
        raise OptionError("", f"{text} is past the limit of {limits.LENGTH:,} tokens")
    if length != int(length):
        raise OptionError("", f"{text} is not a whole number of tokens")
    return int(length)


def parse_lengths(texts: list[str], train_length: int) -> list[int]:
    if not 0 < len(texts) <= limits.LENGTHS:
        raise OptionError("", f"give from 1 to {limits.LENGTHS:,} lengths, such as 512,2048")
    for before, after in pairwise(texts):
        if re.fullmatch(r"\d{1,3},0\d\d", f"{before},{after}"):
            raise OptionError("", f"commas separate lengths; did you mean {before}{after}?")
    return sorted({parse_length(text, train_length) for text in texts})
