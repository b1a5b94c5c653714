"""What posx has to offer, and a new folder to use it in."""

import inspect
from pathlib import Path
from typing import Any

from posx import files
from posx.config.presets import preset_files
from posx.runs import Results

_MAKEFILE = """\
# `make sweep` uses the GPUs if there are any. CONFIG names another sweep, and ARGS adds flags.
CONFIG ?= sweep.yaml
POSX ?= posx

.PHONY: sweep demo report
sweep:
\t$(POSX) sweep --config "$(CONFIG)" $(ARGS)

demo:
\t$(POSX) sweep --config demo.yaml --out results/demo $(ARGS)

report:
\t$(POSX) report $(ARGS)
"""


def create_study(folder: Path) -> tuple[list[Path], list[Path]]:
    """The files that were written, and those that were there already."""
    Results(folder / "configs").check_usable()
    contents = {folder / "configs" / path.name: path.read_text("utf-8") for path in preset_files()}
    contents |= {folder / "Makefile": _MAKEFILE, folder / ".gitignore": "/results/\n"}
    kept = [path for path in contents if path.exists()]
    written = [path for path in contents if path not in kept]
    for path in written:
        files.write_atomically(path, contents[path])
    return written, kept


def catalogue() -> dict[str, list[dict[str, Any]]]:
    from posx.encodings import ENCODINGS  # imports torch, which `posx init` does without
    from posx.encodings.base import Encoding
    from posx.tasks import TASKS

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
