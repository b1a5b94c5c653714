"""From bytes to text, for configs and CSV files alike."""

import re
from pathlib import Path

from charset_normalizer import from_bytes

from posx.errors import InputError

_CHARSETS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def decode(content: bytes, path: Path) -> str:
    # These files are not prose, so the library's test of how natural a reading looks is turned off.
    readings = from_bytes(content, cp_isolation=_CHARSETS, threshold=99, preemptive_behaviour=False)
    if not readings:
        raise InputError(f"{path}: this is not text that posx can read; save it as UTF-8")
    return min(map(str, readings), key=_strangeness)


def _strangeness(text: str) -> tuple[bool, float]:
    """Keys and numbers are ASCII. The library's own ranking takes UTF-8 `β→∞` for cp1252."""
    return "\0" in text, len(re.findall(r"[^ -~\s]", text, re.ASCII)) / max(1, len(text))
