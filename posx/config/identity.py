"""What names a run and a score: hashes of settings, and revision numbers."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from typing import Any, Literal

DATA_KEY = "task.data"  # in a run's `code`: the fingerprint of any data that its task reads


def canonical(value: Any) -> Any:
    """Equal values become the same (10000.0 is 10000), and keys that are null or false drop out.

    So a key added in a later release changes no hash, provided that null or false means
    "as before".
    """
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if item is not None and item is not False}
        return {key: canonical(item) for key, item in kept.items()}
    if isinstance(value, list | tuple):
        return [canonical(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def short_hash(value: Any) -> str:
    text = json.dumps(canonical(value), sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def is_named(name: str, reference: str) -> bool:
    """Whether a run's name starts with these whole parts: s1 is not s10. Its hash may be cut."""
    if not reference or not name.startswith(reference):
        return False
    reaches_hash = len(reference) > name.rfind("-")
    return reaches_hash or reference.endswith("-") or name[len(reference)] == "-"


def describe_options(options: dict[str, Any]) -> str:
    """`base=500, log_scale`: how a label spells settings."""
    return ", ".join(
        key if value is True else f"{key}={spell(value)}" for key, value in options.items()
    )


def spell(value: Any) -> str:
    value = canonical(value)
    return value if isinstance(value, str) else json.dumps(value)


def training_settings(settings: dict[str, Any], code: dict[str, Any]) -> dict[str, Any]:
    """The part of a resolved config that decides the weights, with the code that trains it."""
    kept = {key: value for key, value in settings.items() if key not in ("label", "eval", "recipe")}
    unhashed = ("checkpoint_every", "log_every")
    kept["train"] = {key: value for key, value in settings["train"].items() if key not in unhashed}
    if parent := parent_of(settings):
        kept["train"]["init_from"] = parent["run"]
        kept["train"]["inherited"] = parent.get("inherited")
    kept |= {kind: _without_paths(kept[kind]) for kind in ("encoding", "task")}
    if card := card_of(settings):  # known by its files, not their place
        kept |= {"model": {}, "encoding": {**kept["encoding"], "weights": card["hash"][:12]}}
    if DATA_KEY in code:  # the data is known by its content
        kept["task"] = {**kept["task"], "path": None}
    return {**kept, "code": dict(code)}


def across_seeds(settings: dict[str, Any], code: dict[str, Any]) -> dict[str, Any]:
    """What the seeds of one experiment share. Each may have a parent of its own seed."""
    kept = training_settings(settings, code)
    del kept["seed"]
    kept["train"].pop("inherited", None)  # which follows from the two encodings
    if parent := parent_of(settings):
        shared = "" if parent["seed"] == settings["seed"] else f" seed {parent['seed']}"
        kept["train"]["init_from"] = f"{parent['encoding']}#{parent['family'][:6]}{shared}"
    return kept


def parent_of(settings: dict[str, Any]) -> dict[str, Any] | None:
    return settings["train"].get("init_from")


def card_of(settings: dict[str, Any]) -> dict[str, Any]:
    """Empty unless the run is a pretrained model."""
    model = settings.get("model")
    card = model.get("pretrained") if isinstance(model, dict) else None
    return card if isinstance(card, dict) else {}


def longest_trained(settings: dict[str, Any]) -> int:
    """Over the run and all that it was trained on from."""
    return max(settings["train"]["length"], (parent_of(settings) or {}).get("length", 0))


def _without_paths(component: dict[str, Any]) -> dict[str, Any]:
    if component["name"] == "mix":
        component = {**component, "parts": [_without_paths(part) for part in component["parts"]]}
    if not component["name"].endswith(".py"):
        return component
    # A plug-in is known by its source, not its path. To its own options, false and null may mean
    # different things.
    own = {
        key: "false" for key, value in component.items() if value is False and key != "log_scale"
    }
    return {**component, **own, "name": "plug-in"}


@dataclass(frozen=True)
class Variant:
    """How a score departs from the plain test of the plain model."""

    extend: str | None = None
    task: dict[str, Any] = field(default_factory=dict, hash=False)  # options that were changed
    seed: int = 0

    @property
    def test(self) -> "Variant":
        """The part that decides the examples. An extension changes only the model."""
        return replace(self, extend=None)

    def __str__(self) -> str:
        changes = [self.extend, describe_options(self.task)]
        if self.seed:
            changes.append(f"eval.seed={self.seed}")
        return ", ".join(filter(None, changes)) or "plain"


PLAIN = Variant()
# With "auto", a test ends early where more examples would tell little.
Examples = int | Literal["auto"]
_MOST_AUTO_EXAMPLES = 256


@dataclass(frozen=True)
class ScoreRequest:
    """Everything that a score depends on, apart from the run."""

    length: int
    examples: Examples
    seed: int
    extend: str | None = None
    task: dict[str, Any] | None = field(default=None, hash=False)

    @property
    def key(self) -> str:
        # As a list, since an option that is switched off would drop out of a mapping's hash.
        task = self.task and sorted(self.task.items())
        return f"{self.length}-{short_hash({**vars(self), 'task': task})}"

    @property
    def most_examples(self) -> int:
        return _MOST_AUTO_EXAMPLES if self.examples == "auto" else self.examples

    @property
    def variant(self) -> Variant:
        return Variant(self.extend, self.task or {}, self.seed)


# Raise it when the same config would train differently: old runs then keep their own names.
TRAINING_REVISION = 1
