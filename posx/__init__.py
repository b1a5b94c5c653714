"""Length extrapolation experiments for positional encodings.

The names in `__all__` are the whole Python interface; every submodule is private.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Imported on first use, so that `posx --help` and `posx report` never load torch.
_HOMES = {
    "Block": "posx.encodings.base",
    "Encoding": "posx.encodings.base",
    "Options": "posx.options",
    "PosxError": "posx.errors",
    "Stream": "posx.tasks.streams",
    "Task": "posx.tasks.base",
    "UNSCORED": "posx.tasks.base",
    "attend": "posx.model.attention",
    "build_encoding": "posx.api",
    "catalogue": "posx.api",
    "check": "posx.api",
    "evaluate": "posx.api",
    "init": "posx.api",
    "load_run": "posx.api",
    "report": "posx.api",
    "sample": "posx.api",
    "show": "posx.api",
    "sweep": "posx.api",
    "train": "posx.api",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'posx' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
