"""Where configs are found."""

import os.path
from pathlib import Path

from posx.errors import InputError, suggest

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries a copy of configs/ inside the package.
PRESETS = _PACKAGE / "presets" if (_PACKAGE / "presets").is_dir() else _PACKAGE.parent / "configs"
SCHEMA_FILE = PRESETS / "posx.schema.json"  # what `posx schema` prints; each preset points to it
_SUFFIXES = ("", ".yaml", ".yml", ".json")


def preset_files() -> list[Path]:
    return sorted(PRESETS.glob("*.yaml"))


def expanded(name: str | Path) -> Path:
    """With `~` as the home folder. Unlike `Path.expanduser`, it does not fail if there is none."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def find_config(name: str | Path) -> Path:
    """That path, else the one in ./configs, else the preset."""
    given = expanded(name)
    for folder in (Path(), Path("configs"), PRESETS):
        for suffix in _SUFFIXES:
            path = folder / f"{given}{suffix}"
            if path.exists() and not path.is_dir():
                return path
    nearby = [*Path().glob("*.y*ml"), *Path("configs").glob("*.y*ml"), *preset_files()]
    hint = suggest(given.name, dict.fromkeys(path.name for path in nearby))
    raise InputError(f"--config {name}: no such file here, in ./configs or among presets; {hint}")
