"""How papers spell the names that configs write in lower case."""

import re

from posx.encodings import CLASS_NAMES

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


def paper_spelling(label: str) -> str:
    return _NAME.sub(lambda match: _SPELLINGS.get(match[0], match[0]), label)
