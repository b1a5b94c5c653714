"""Users' words as plain text, and names as papers spell them."""

import re

from posx.encodings import CLASS_NAMES

# Control characters, line separators, overrides of the writing direction, and lone surrogates.
_UNPRINTABLE = re.compile(
    "[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]+"
)
_SPELLINGS = {
    **CLASS_NAMES,
    "xl": "Transformer-XL",
    "hard_alibi": "Hard-ALiBi",
    "stick_breaking": "Stick-breaking",
    "yarn": "YaRN",
    "ntk": "NTK",
    "rerope": "ReRoPE",
}
# A whole item of a label, and so neither an option nor its value.
_NAME = re.compile(r"(?:^|(?<=\()|(?<=, ))\w+(?=$|[(),])")


def plain(text: str) -> str:
    """One line that can't steer a terminal or break a file."""
    cleaned, count = _UNPRINTABLE.subn(" ", text)
    return cleaned.strip() if count else text


def file_stem(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.]+", "-", text).strip("-.")[:80] or "figure"


def paper_spelling(label: str) -> str:
    return _NAME.sub(lambda match: _SPELLINGS.get(match[0], match[0]), label)
