"""Revision numbers, which keep old weights and old scores from passing for new ones.

Each encoding and task also has a `revision`, for a change to its own formula or examples.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from posx.config.requests import Variant

# Raise it when the same config would train differently: old runs then keep their own names.
TRAINING_REVISION = 1


@dataclass(frozen=True)
class Correction:
    """A mended fault of scoring. The scores that it applies to are computed again."""

    revision: int  # the first that has the fix
    fault: str
    # Takes the stored settings of the encoding and of the task as it was scored, and the variant.
    applies: Callable[[dict[str, Any], dict[str, Any], Variant], bool]
    chance_only: bool = False  # the model's own scores were right


CORRECTIONS = [
    Correction(
        2,
        "the extension of learned positions ended on a row that was never trained",
        lambda encoding, _, variant: encoding["name"] == "learned" and bool(variant.extend),
    ),
    Correction(
        2,
        "the extension did not reach an encoding that the plug-in wraps",
        lambda encoding, _, variant: encoding["name"].endswith(".py") and bool(variant.extend),
    ),
    Correction(
        2,
        "the chance level was not that of the best simple guess",
        lambda _, task, __: (
            task["name"] in ("flipflop", "mqar")
            or (
                task["name"] in ("copy", "reverse")
                and bool(task.get("unique") or task.get("end_token"))
            )
        ),
        chance_only=True,
    ),
]


def score_revision() -> int:
    """What a score that is computed now is stored with."""
    return max((correction.revision for correction in CORRECTIONS), default=1)


def missed_corrections(
    revision: int, settings: dict[str, Any], variant: Variant
) -> list[Correction]:
    """What is wrong with a score of this revision. Nothing, unless it is out of date."""
    encoding, task = settings["encoding"], {**settings["task"], **variant.task}
    return [c for c in CORRECTIONS if c.revision > revision and c.applies(encoding, task, variant)]
