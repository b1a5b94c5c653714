"""Length extrapolation experiments for positional encodings.

The names in `__all__` are the whole Python interface; every submodule is private.
"""

from importlib import import_module
from typing import Any

from posx.encodings import CLASS_HOMES as _ENCODING_HOMES

__version__ = "0.3.0"

_TASKS = "Addition Copy FlipFlop MQAR MQMTAR Parity Recall Reverse Sort Text Zoology"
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
    "build_encoding": "posx.api",
    "catalogue": "posx.api",
    "check": "posx.api",
    "coordinates": "posx.encodings.structure",
    "evaluate": "posx.api",
    "figures": "posx.api",
    "init": "posx.api",
    "load_run": "posx.api",
    "remove": "posx.api",
    "report": "posx.api",
    "runs": "posx.api",
    "schema": "posx.api",
    "sample": "posx.api",
    "show": "posx.api",
    "sweep": "posx.api",
    "train": "posx.api",
    **_ENCODING_HOMES,
    **dict.fromkeys(_TASKS.split(), "posx.tasks"),
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'posx' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
