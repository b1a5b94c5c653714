"""Habits from other tools, which would otherwise get an error that does not say what to type."""

import os.path
import re
from itertools import pairwise

from posx.errors import InputError

_SETTING = re.compile(r"[+~]*([A-Za-z_][\w.]*=.*)", re.S)
_DOTTED_FLAG = re.compile(r"--(\w+\.[\w.]+)(=.*)?", re.S)
_LENGTH = re.compile(r"[\d.,]+[kKxX]?,?")
_TAKE_SETTINGS = ("--set", "--where", "--out", "--config", "--baseline")


def check_for_slips(arguments: list[str]) -> None:
    if arguments[:1] == ["predict"]:  # whose input can be any text
        return
    for place, (before, word) in enumerate(pairwise(arguments), 1):
        if os.path.exists(word) or before in _TAKE_SETTINGS:  # noqa: PTH110 (it never raises)
            continue
        if setting := _SETTING.fullmatch(word):
            flag = "--where" if arguments[0] in ("report", "runs", "rm") else "--set"
            raise InputError(f"{word}: write {flag} {setting[1]}, with one {flag} for each key")
        if dotted := _DOTTED_FLAG.fullmatch(word):
            raise InputError(f"{word}: write --set {dotted[1]}{dotted[2] or '=VALUE'}")
        if arguments[place - 2] == "--lengths" and _LENGTH.fullmatch(word):
            listed = f"{before.rstrip(',')},{word.rstrip(',')}"
            raise InputError(f"{word}: join lengths with commas, as in --lengths {listed}")
