"""Length extrapolation experiments for positional encodings.

The names in `__all__` are the whole Python interface; every submodule is private.
"""

from importlib import import_module
from typing import Any

from posx.encodings import CLASS_HOMES as _ENCODING_HOMES

__version__ = "0.4.0"

_TASKS = "Addition Copy FlipFlop MQAR MQMTAR Needle Parity Recall Reverse Sort Text Zoology"
# Imported on first use, so that `posx --help` and `posx report` never load torch.
_HOMES = {
    "Attention": "posx.model.attention.layer",
    "Cache": "posx.model.attention.cache",
    "Block": "posx.encodings.base",
    "Encoding": "posx.encodings.base",
    "Options": "posx.options",
    "PosxError": "posx.errors",
    "Stream": "posx.tasks.streams",
    "Task": "posx.tasks.base",
    "UNSCORED": "posx.tasks.base",
    "attend": "posx.model.attention.dispatch",
    "build_encoding": "posx.commands.explore",
    "catalogue": "posx.commands.explore",
    "check": "posx.commands.explore",
    "coordinates": "posx.encodings.positions",
    "evaluate": "posx.commands.experiment",
    "export": "posx.commands.extension",
    "extend": "posx.commands.extension",
    "figures": "posx.commands.report",
    "init": "posx.commands.scaffold",
    "load_run": "posx.commands.explore",
    "remove": "posx.commands.runs",
    "report": "posx.commands.report",
    "runs": "posx.commands.runs",
    "schema": "posx.commands.explore",
    "sample": "posx.commands.explore",
    "show": "posx.commands.explore",
    "sweep": "posx.commands.experiment",
    "train": "posx.commands.experiment",
    **_ENCODING_HOMES,
    **dict.fromkeys(_TASKS.split(), "posx.tasks"),
}
__all__ = list(_HOMES)
_RETURN_FRAMES = ("check", "evaluate", "report", "runs", "sweep", "train")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'posx' has no attribute {name!r}")
    value = getattr(import_module(_HOMES[name]), name)
    if name in _RETURN_FRAMES:
        return import_module("posx.commands").returning_frame(value)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
