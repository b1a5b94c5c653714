"""Numbered sets of training settings. A recipe never changes: better ones get a new number.

A key that a recipe lacks is null, and is then no part of a run's name.
"""

from typing import Any

Recipe = dict[str, dict[str, Any]]

_FIRST: Recipe = {
    "model": {"layers": 2, "width": 64, "heads": 4, "ff_ratio": 2, "qk_norm": False},
    "train": {
        "length": 64,
        "steps": 4500,
        "batch_size": 16,
        "optimizer": "muon",
        "lr": 0.02,
        "muon_ratio": 1,
        "weight_decay": 0.1,
        "clip": 1,
        "warmup_steps": 50,
        "decay_share": 0.6,
        "growth_share": 0.05,
        "length_skew": 4,
        "precision": "auto",
        "checkpoint_every": 500,
        "log_every": 50,
    },
    "eval": {"examples": 256, "seed": 0},
}

_SECOND: Recipe = {
    "model": _FIRST["model"],
    "train": {
        **_FIRST["train"],
        "steps": 1200,
        "decay_share": 0.25,
        "length_skew": 8,
        "growth_share": 0.3,
        "start_length": 8,
        "shared_lengths": True,
        "curriculum": True,
        "average": 0.99,
    },
    "eval": {**_FIRST["eval"], "examples": "auto"},
}

RECIPES: dict[int, Recipe] = {1: _FIRST, 2: _SECOND}
DEFAULT_RECIPE = 2


def over_recipe(number: int, section: str, data: Any) -> Any:
    """A section of a config, with the recipe's values for the keys that it does not name."""
    defaults = RECIPES[number][section]
    return {**defaults, **(data or {})} if data is None or isinstance(data, dict) else data
