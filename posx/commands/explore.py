"""list, sample, show and check: the commands that train nothing."""

import inspect
from dataclasses import dataclass
from typing import Any

from posx.config.load import OverrideSource, load_parts, read_length
from posx.config.parse import Node
from posx.config.presets import preset_files
from posx.encodings import ENCODINGS
from posx.encodings.base import Encoding
from posx.errors import InputError
from posx.tasks import TASKS
from posx.tasks.base import Task
from posx.tasks.streams import Stream
from posx.training.batches import generate, testing

_MOST_TOKENS = 2**26


def catalogue() -> dict[str, list[dict[str, Any]]]:
    encodings = [
        {
            "name": name,
            "point": cls.point,
            "cell": cls.point and _cell(cls.relative, cls.learned),
            "options": [
                k for k in cls.Options.model_fields if k not in Encoding.Options.model_fields
            ],
            "extend": list(cls.extensions),
            "summary": _summary(cls),
            "paper": cls.paper,
        }
        for name, cls in ENCODINGS.items()
    ]
    tasks = [
        {"name": name, "options": list(cls.Options.model_fields), "summary": _summary(cls)}
        for name, cls in TASKS.items()
    ]
    presets = [
        {"name": path.name, "summary": path.read_text("utf-8").splitlines()[0].lstrip("# ")}
        for path in preset_files()
    ]
    return {"encodings": encodings, "tasks": tasks, "presets": presets}


def _cell(relative: bool, learned: bool) -> str:
    return f"{'relative' if relative else 'absolute'}, {'learned' if learned else 'fixed'}"


def _summary(cls: type) -> str:
    return (inspect.getdoc(cls) or "").splitlines()[0]


@dataclass(frozen=True)
class Samples:
    task: Task
    examples: list[dict[str, list[int]]]  # each has `tokens` and `targets`


def sample(
    task: object, length: int | str, count: int, seed: int, overrides: OverrideSource
) -> Samples:
    size = read_length(length, train_length=64)
    if not 0 < count * size <= _MOST_TOKENS:
        raise InputError(f"--count {count}: from 1 example to {_MOST_TOKENS:,} tokens in all")
    parts = {
        "task": Node.of(task, f"--task {task}"),
        "train.length": Node(size, f"--length {length}"),
    }
    built = load_parts(parts, overrides).build_task()
    tokens, targets = generate(built, size, Stream(*testing(seed), size, count=count))
    pairs = zip(tokens.tolist(), targets.tolist(), strict=True)
    return Samples(built, [{"tokens": row, "targets": answers} for row, answers in pairs])
