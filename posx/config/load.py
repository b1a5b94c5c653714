"""From a file or a mapping, with overrides, to one tree of values for each cell of its grid."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from posx.config.grid import Overrides, expand
from posx.config.parse import Node, expanded, read_file, read_override
from posx.config.sections import ReportSettings, SlurmSettings
from posx.config.validation import located_in, validate
from posx.errors import InputError, suggest

ConfigSource = str | Path | Mapping[str, Any]
# `key=value` as on the command line, or values by dotted key.
OverrideSource = Iterable[str | tuple[str, Node]] | Mapping[str, Any] | None

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries a copy of configs/ inside the package.
PRESETS = _PACKAGE / "presets" if (_PACKAGE / "presets").is_dir() else _PACKAGE.parent / "configs"
SCHEMA_FILE = PRESETS / "posx.schema.json"  # what `posx schema` prints; each preset points to it
_SUFFIXES = ("", ".yaml", ".yml", ".json")


@dataclass(frozen=True)
class ConfigFile:
    path: Path | None  # None for a mapping
    tree: Node  # as written, before the grid and the overrides
    cells: list[Node]
    slurm: SlurmSettings
    report: ReportSettings | None  # None if the config has no such section


def read_config(source: ConfigSource, overrides: OverrideSource) -> ConfigFile:
    if isinstance(source, Mapping):
        path = None
        tree = Node.of(dict(source), "config")
    else:
        path = find_config(source)
        logging.getLogger("posx").info("Config: %s", path)
        tree = read_file(path)
    # As in Compose files, x- keys are a place to keep anchors.
    tree = tree.without(*(key for key in tree.value if key.startswith("x-")))
    cells = expand(tree, read_overrides(overrides))
    with located_in(cells[0]):
        first = cells[0].plain()
        slurm = validate(SlurmSettings, "slurm", first.get("slurm"))
        report = validate(ReportSettings, "report", first["report"]) if "report" in first else None
    return ConfigFile(path, tree, cells, slurm, report)


def read_overrides(overrides: OverrideSource) -> Overrides:
    if overrides is None:
        return []
    if isinstance(overrides, Mapping):
        return [(key, Node.of(value, "overrides")) for key, value in overrides.items()]
    if isinstance(overrides, str):
        return [read_override(overrides)]
    return [read_override(item) if isinstance(item, str) else item for item in overrides]


def preset_files() -> list[Path]:
    return sorted(PRESETS.glob("*.yaml"))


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
