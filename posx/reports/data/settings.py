"""The settings that decide a run's weights, as one flat mapping with dotted keys."""

import json
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from posx.config.identity import across_seeds, canonical, spell
from posx.config.recipes import RECIPES
from posx.reports.text import plain

Settings = dict[str, Any]

ENCODING_KEYS = ("encoding", "code.encoding")
TASK_KEYS = ("task", "code.task")


@cache
def parsed(text: str) -> dict[str, Any]:
    """A row's column of JSON. Shared between callers, who must not change it."""
    return json.loads(text)


@cache
def training(settings: str, code: str) -> Settings:
    """All that decides the weights but the seed, from a row's columns. Shared likewise."""
    return flatten(canonical(across_seeds(parsed(settings), parsed(code))))


def flatten(settings: dict[str, Any], prefix: str = "") -> Settings:
    flat: Settings = {}
    for key, value in settings.items():
        flat |= (
            flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat


def recipe_defaults(number: int) -> Settings:
    """Empty for a later release's recipe, so that none of its settings goes unsaid."""
    return flatten(canonical(RECIPES.get(number, {})))


def is_under(key: str, sections: Iterable[str]) -> bool:
    return f"{key}.".startswith(tuple(f"{section}." for section in sections))


def fingerprint(settings: Settings, without: Sequence[str] = ()) -> str:
    """Equal for settings that differ only in these keys, or in keys under them."""
    if without:
        settings = {key: value for key, value in settings.items() if not is_under(key, without)}
    return json.dumps(settings, sort_keys=True)


def differing_keys(several: Sequence[Settings]) -> list[str]:
    keys = dict.fromkeys(key for settings in several for key in settings)
    return [key for key in keys if len({repr(settings.get(key)) for settings in several}) > 1]


def spell_setting(settings: Settings, key: str) -> str:
    """`train.lr=0.01`. The start of a plug-in's digest is enough to tell versions apart."""
    value = "off" if settings.get(key) is None else spell(settings[key])
    return plain(f"{key}={value[:8] if key.startswith('code.') else value}")
