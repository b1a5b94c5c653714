"""What `posx list` shows: the encodings, tasks and presets."""

import inspect
from typing import Any

from posx.config.presets import preset_files
from posx.encodings import ENCODINGS
from posx.encodings.base import Encoding
from posx.tasks import TASKS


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
