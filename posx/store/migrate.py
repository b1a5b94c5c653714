"""All that posx knows of its earlier releases: their files, and their faults of scoring.

Stored data comes in through four doors, `record`, `score`, `row` and `tensors`, and leaves them as
this release would have written it. The files themselves stay as they are.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from posx.config.identity import PLAIN, Variant, card_of, describe_options
from posx.encodings.defaults import scaled_defaults
from posx.errors import FileError
from posx.store.records import FORMAT_VERSION, check_settings

Fields = dict[str, Any]


class NewerFormat(FileError):
    exit_code = 2


def record(stored: Fields, where: str) -> Fields:
    """A run.json. Its `format_version` stays that of the release that wrote it."""
    _refuse_newer(stored.get("format_version"), where)
    if not isinstance(stored.get("settings"), dict):
        return stored
    migrated = {**stored, "settings": _settings(stored["settings"])}
    with suppress(KeyError, TypeError, AttributeError):  # the reader says what is damaged
        migrated["encoding_label"] = _label(stored["encoding_label"], stored["settings"])
    return migrated


def score(stored: Fields) -> Fields:
    if not isinstance(stored.get("request"), dict):
        return stored
    # Format 1 had no revisions, and never ended a test early.
    return {"revision": 1, "examples": stored["request"].get("examples"), **stored}


def row(stored: Fields, where: str) -> Fields:
    """The cells of a line of results.csv that are not empty. Raises ValueError for odd ones."""
    version = stored.get("format_version", "")
    if version.isdecimal():
        _refuse_newer(int(version), where)
    if not {"variant", "settings"} <= stored.keys():
        return stored
    settings = check_settings(_settings(json.loads(stored["settings"])))
    added: Fields = {"score_revision": 1}
    # By the columns, since `format_version` is the run's, and stays 1 in a new file.
    if "task_options" not in stored:
        variant = parse_variant(stored["variant"], settings["task"])
        added["extension"] = variant.extend
        added["task_options"] = json.dumps(variant.task)
        added["eval_seed"] = variant.seed
    if version == "1" and "train_seconds" in stored:  # no run stopped early
        added["steps"] = settings["train"].get("steps")
    if "label" in stored and not settings.get("label"):
        stored = {**stored, "label": _label(stored["label"], settings)}
    return {**added, **stored, "settings": json.dumps(settings)}


def tensors(values: Fields, notes: Fields) -> tuple[Fields, Fields]:
    """Weights or a checkpoint, with its notes. None stands for what was not recorded."""
    added = {
        "validation": [],
        "stopped_early": False,
        "cpu_seconds": None,
        "parent_weights": None,
    }
    return values, {**added, **notes}


def _settings(stored: Fields) -> Fields:
    """Format 1 named no recipe, since there was only one."""
    return {"recipe": 1, **stored}


def _label(label: str, settings: Fields) -> str:
    """A label leaves out the defaults of its day. Those that have changed since must be shown."""
    encoding = settings["encoding"]
    start = 0
    for part in encoding.get("parts") or [encoding]:
        defaults = scaled_defaults(part["name"], settings["train"]["length"])
        found = re.compile(rf"\b{re.escape(part['name'])}\b(?:\((.*?)\))?").search(label, start)
        if not defaults or not found:
            continue
        shown = found[1] or ""
        missing = {
            key: part[key]
            for key, default in defaults.items()
            if part.get(key, default) != default and f"{key}=" not in shown
        }
        options = ", ".join(filter(None, [shown, describe_options(missing)]))
        whole = f"{part['name']}({options})" if options else part["name"]
        label = label[: found.start()] + whole + label[found.end() :]
        start = found.start() + len(whole)
    return label


def _refuse_newer(version: object, where: str) -> None:
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise NewerFormat(
            f"{where} has format {version}, and this posx reads up to format {FORMAT_VERSION}; "
            "upgrade posx"
        )


def parse_variant(text: str, trained_task: Fields) -> Variant:
    """The inverse of `str(Variant)`, which is all that a row of format 1 has. Raises ValueError.

    The task's own options tell a flag such as `end_token` from a method such as `yarn`, and a
    comma between options from one inside a value.
    """
    if text == "plain":
        return PLAIN
    keys = [key for key in [*trained_task, "eval.seed"] if key != "name"]
    parts = re.split(f", (?=(?:{'|'.join(map(re.escape, keys))})(?:=|, |$))", text)
    method = None
    options = {}
    seed = 0
    for place, part in enumerate(parts):
        key, equals, value = part.partition("=")
        if key == "eval.seed":
            seed = int(value)
        elif key in keys:
            options[key] = _option(value, trained_task[key]) if equals else True
        elif place == 0 and not equals:
            method = part
        else:
            raise ValueError(f"the variant names {key}, which is no option of the task")
    return Variant(method, options, seed)


def _option(text: str, trained: Any) -> Any:
    if not isinstance(trained, str):
        with suppress(ValueError):
            return json.loads(text)
    return text


@dataclass(frozen=True)
class StoredScore:
    """What both a score's file and its row say, from which to tell whether a fault touched it."""

    revision: int
    settings: Fields
    variant: Variant
    length: int
    examples: int
    token_accuracy: float | None
    exact_match: float | None
    chance: float | None = None
    data: str | None = None  # the run's description of what its task read

    @property
    def encoding(self) -> Fields:
        return self.settings["encoding"]

    @property
    def task(self) -> Fields:
        """As it was scored."""
        return {**self.settings["task"], **self.variant.task}


@dataclass(frozen=True)
class Correction:
    """A mended fault of scoring. The scores that it applies to are outdated."""

    revision: int  # the first that has the fix
    fault: str
    applies: Callable[[StoredScore], bool]
    chance_only: bool = False  # the model's own scores were right
    unproven: bool = False  # so reports use the score until a command computes it again


def _had_a_weak_guess(stored: StoredScore) -> bool:
    task = stored.task
    if task["name"] in ("copy", "reverse"):
        return bool(task.get("unique") or task.get("end_token"))
    return task["name"] in ("flipflop", "mqar")


def _is_of_text(stored: StoredScore) -> bool:
    return stored.task["name"] == "text" and stored.encoding["name"] != "pretrained"


def _had_odd_text(stored: StoredScore) -> bool:
    """Any but the run's own .txt file, with no doubt noted after its name, size and hash."""
    is_plain = str(stored.task.get("path")).endswith(".txt") and "); " not in (stored.data or "")
    return _is_of_text(stored) and not is_plain


def _ended_on_too_few(stored: StoredScore) -> bool:
    """`eval.examples: auto` gave up after 16 to 63 examples, on a model that beat a guess."""
    if stored.settings["eval"]["examples"] != "auto" or card_of(stored.settings):
        return False
    first_round = max(16, 2**15 // stored.length)
    ended = stored.examples == first_round < 64 and stored.exact_match == 0
    beats_a_guess = (stored.token_accuracy or 0) > (stored.chance or 0) + 0.1
    return ended and beats_a_guess


CORRECTIONS = [
    Correction(
        2,
        "the extension of learned positions ended on a row that was never trained",
        lambda stored: stored.encoding["name"] == "learned" and bool(stored.variant.extend),
    ),
    Correction(
        2,
        "the extension did not reach an encoding that the plug-in wraps",
        lambda stored: stored.encoding["name"].endswith(".py") and bool(stored.variant.extend),
    ),
    Correction(
        2,
        "the chance level was not that of the best simple guess",
        _had_a_weak_guess,
        chance_only=True,
    ),
    Correction(
        3, "the test repeated training text, or may not have been the text meant", _had_odd_text
    ),
    Correction(3, "a few examples may repeat training text", _is_of_text, unproven=True),
    Correction(
        3, "the test ended on too few examples to show that none is right", _ended_on_too_few
    ),
    # A stored run says too little of its tokenizer and config to spare the scores that were right.
    Correction(
        3,
        "the pretrained model may not have had its tokenizer's input, or its config's RoPE",
        lambda stored: stored.encoding["name"] == "pretrained",
    ),
]


def score_revision() -> int:
    """What a score that is computed now is stored with."""
    return max(correction.revision for correction in CORRECTIONS)


def missed_corrections(stored: StoredScore) -> list[Correction]:
    """What is wrong with this score. Nothing, unless it is outdated."""
    return [fix for fix in CORRECTIONS if fix.revision > stored.revision and fix.applies(stored)]
