"""The settings that decide a run's weights as flat dotted keys, and which of them differ."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from posx.config.identity import across_seeds, canonical, card_of, parent_of, spell
from posx.config.recipes import RECIPES
from posx.reports.text import plain

Settings = dict[str, Any]

ENCODING_KEYS = ("encoding", "code.encoding")
TASK_KEYS = ("task", "code.task")
FINE_TUNING_KEYS = ("train.init_from", "train.extend")  # which labels put in words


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
    """A run that never started has no precision, which is not another precision."""
    keys = dict.fromkeys(key for settings in several for key in settings)
    if len({settings.get("precision") for settings in several} - {None}) < 2:
        keys.pop("precision", None)
    return [key for key in keys if len({repr(settings.get(key)) for settings in several}) > 1]


def named(settings: str, code: str) -> Settings:
    """`training`, with the names of the recipe, the encoding and the task."""
    stored = parsed(settings)
    names = {kind: stored[kind]["name"] for kind in ("encoding", "task")}
    return {**training(settings, code), **names, "recipe": stored["recipe"]}


def distinguishing_keys(
    several: Sequence[Settings], without: Sequence[str] = ()
) -> list[list[str]]:
    """For each of these `named` settings, the keys that tell it from the others.

    What is off by default goes without saying, and among several recipes so do their defaults.
    """
    found: list[list[str]] = [[] for _ in several]
    for scope in ("encoding", "task", "train.min_length", ""):
        alike = defaultdict(list)
        for place, settings in enumerate(several):
            alike[_compared_within(scope, settings)].append(place)
        for places in alike.values():
            keys = differing_keys([several[place] for place in places])
            keys = [key for key in keys if _scope(key) == scope and not is_under(key, without)]
            for place in places:
                found[place] += [key for key in keys if key != "recipe"]
    defaults = {number: recipe_defaults(number) for number in {s["recipe"] for s in several}}
    mixed = len(defaults) > 1 and any(found)
    for settings, keys in zip(several, found, strict=True):
        default = defaults[settings["recipe"]]
        keys[:] = ["recipe"] * mixed + [
            key
            for key in keys
            if settings.get(key) != default.get(key) or (key in default and not mixed)
        ]
    return found


def _scope(key: str) -> str:
    part = key.removeprefix("code.").partition(".")[0]
    return part if part in ("encoding", "task") else key if key == "train.min_length" else ""


def _compared_within(scope: str, settings: Settings) -> str:
    """Options mean something only to their own encoding or task. The least length follows these."""
    if scope == "train.min_length":
        return fingerprint({k: v for k, v in settings.items() if is_under(k, ["task", "recipe"])})
    return settings.get(scope, "")


def what_differs(runs: Sequence[tuple[str, str]]) -> list[str]:
    """For each run's settings and code, as JSON: what its name leaves unsaid among these runs."""
    cards = [card_of(parsed(stored)) for stored, _ in runs]
    texts = [""] * len(runs)
    for pretrained in (False, True):  # which have hardly a setting in common
        kind = [index for index, card in enumerate(cards) if bool(card) == pretrained]
        several = [named(*runs[index]) for index in kind]
        for index, settings, keys in zip(kind, several, distinguishing_keys(several), strict=True):
            stored = parsed(runs[index][0])
            if parent := parent_of(stored):
                settings["train.init_from"] = parent["run"]
            label = stored.get("label") or Path(cards[index].get("name", "")).name
            changes = (spell_setting(settings, key) for key in keys if key != "encoding.weights")
            texts[index] = ", ".join(filter(None, [plain(label), *changes]))
    return texts


def spell_setting(settings: Settings, key: str) -> str:
    """`train.lr=0.01`. The start of a plug-in's digest is enough to tell versions apart."""
    value = "off" if settings.get(key) is None else spell(settings[key])
    return plain(f"{key}={value[:8] if key.startswith('code.') else value}")
