"""Digests of settings that outlive releases."""

import hashlib
import json
from typing import Any


def canonical(value: Any) -> Any:
    """Equal values become the same (10000.0 is 10000), and keys that are null or false drop out.

    So a key added in a later release changes no digest, provided that null or false means
    "as before".
    """
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if item is not None and item is not False}
        return {key: canonical(item) for key, item in kept.items()}
    if isinstance(value, list | tuple):
        return [canonical(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def digest(value: Any) -> str:
    text = json.dumps(canonical(value), sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def describe_options(options: dict[str, Any]) -> str:
    """`base=500, log_scale`: how a label spells settings."""
    return ", ".join(
        key if value is True else f"{key}={spell(value)}" for key, value in options.items()
    )


def spell(value: Any) -> str:
    value = canonical(value)
    return value if isinstance(value, str) else json.dumps(value)


def training_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The part of a resolved config that decides the weights."""
    kept = {key: value for key, value in settings.items() if key not in ("label", "eval", "recipe")}
    unhashed = ("checkpoint_every", "log_every")
    kept["train"] = {key: value for key, value in settings["train"].items() if key not in unhashed}
    for kind in ("encoding", "task"):
        if kept[kind]["name"].endswith(".py"):
            # A plug-in is known by its source, not its path. To its own options, false and null
            # may mean different things.
            own = {
                key: "false" for key, v in kept[kind].items() if v is False and key != "log_scale"
            }
            kept[kind] = {**kept[kind], **own, "name": "plug-in"}
    return kept
