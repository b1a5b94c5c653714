"""The settings that decide a run's weights, as flat dotted keys."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache
from typing import Any, TypeVar

from posx.config.identity import across_seeds, canonical, spell
from posx.config.recipes import RECIPES
from posx.reports.text import plain

Item = TypeVar("Item")
Settings = dict[str, Any]

ENCODING_KEYS = ("encoding", "code.encoding")
TASK_KEYS = ("task", "code.task")
FINE_TUNING_KEYS = ("train.init_from", "train.extend")  # which labels put in words


@cache
def parsed(text: str) -> dict[str, Any]:
    """A row's column of JSON. Shared between callers, who must not change it."""
    return json.loads(text)


def training(stored: dict[str, Any], code: dict[str, Any]) -> Settings:
    """All that decides the weights but the seed."""
    return flatten(canonical(across_seeds(stored, code)))


def named(stored: dict[str, Any], code: dict[str, Any]) -> Settings:
    """`training`, with the names of the recipe, the encoding and the task."""
    return {
        **training(stored, code),
        "encoding": stored["encoding"]["name"],
        "task": stored["task"]["name"],
        "recipe": stored["recipe"],
    }


def flatten(settings: dict[str, Any], prefix: str = "") -> Settings:
    flat: Settings = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def recipe_defaults(number: int) -> Settings:
    """Empty for a later release's recipe, so that none of its settings goes unsaid."""
    return flatten(canonical(RECIPES.get(number, {})))


def is_under(key: str, sections: Iterable[str]) -> bool:
    return f"{key}.".startswith(tuple(f"{section}." for section in sections))


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def fingerprint(settings: Settings, without: Sequence[str] = ()) -> str:
    """Equal for settings that differ only in these keys, or in keys under them."""
    if without:
        settings = {key: value for key, value in settings.items() if not is_under(key, without)}
    return json.dumps(settings, sort_keys=True)


def differing_keys(several: Sequence[Settings]) -> list[str]:
    """A run that never started has no precision, which is not another precision."""
    keys = dict.fromkeys(key for settings in several for key in settings)
    if len({settings.get("precision") for settings in several} - {None}) < 2:
        keys.pop("precision", None)
    return [key for key in keys if len({repr(settings.get(key)) for settings in several}) > 1]


def spell_setting(settings: Settings, key: str) -> str:
    """`train.lr=0.01`. The start of a plug-in's hash is enough to tell versions apart."""
    value = "off" if settings.get(key) is None else spell(settings[key])
    return plain(f"{key}={value[:8] if key.startswith('code.') else value}")


def grouped(items: Iterable[Item], by: Callable[[Item], Hashable]) -> list[list[Item]]:
    """The items that share a key, in the order in which they came."""
    groups = defaultdict(list)
    for item in items:
        groups[by(item)].append(item)
    return list(groups.values())
