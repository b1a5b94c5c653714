"""From a file or a mapping, with overrides, to validated configs."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from posx.config.grid import Overrides, expand
from posx.config.lengths import parse_length
from posx.config.notes import note_if_no_recipe, warn_of_unused
from posx.config.plugins import Plugin, describe_error, lies_in_a_run, plugin_line
from posx.config.presets import expanded, find_config
from posx.config.reader import read_file, read_override
from posx.config.resolved import Config, resolve
from posx.config.slurm import SlurmSettings
from posx.config.tree import Node
from posx.config.validation import located_in, validate
from posx.errors import InputError, unwarned

ConfigSource = str | Path | Mapping[str, Any]
# `key=value` as on the command line, or values by dotted key.
OverrideSource = Iterable[str | tuple[str, Node]] | Mapping[str, Any] | None

log = logging.getLogger("posx")


@dataclass(frozen=True)
class Study:
    cells: list[Config]
    slurm: SlurmSettings
    tree: Node
    overrides: Overrides
    resolve_cell: Callable[[Node], Config]

    def under_earlier_recipes(self) -> Iterator[tuple[int, list[Config]]]:
        """Each earlier recipe that the config is valid under, newest first, with its cells."""
        for number in reversed(range(1, min(cell.recipe for cell in self.cells))):
            cells = expand(self.tree, [*self.overrides, ("recipe", Node(number, "recipe"))])
            try:
                with unwarned():
                    configs = [self.resolve_cell(cell) for cell in cells]
            except InputError:
                continue
            yield number, configs


def read_overrides(overrides: OverrideSource) -> Overrides:
    if isinstance(overrides, Mapping):
        return [(key, Node.of(value, "overrides")) for key, value in overrides.items()]
    items = [overrides] if isinstance(overrides, str) else () if overrides is None else overrides
    return [read_override(item) if isinstance(item, str) else item for item in items]


def load_study(
    source: ConfigSource, overrides: OverrideSource = None, trust_code: bool = False
) -> Study:
    """Validates every cell of the grid, and writes nothing."""
    config_path = None
    if isinstance(source, Mapping):
        tree = Node.of(dict(source), "config")
    else:
        config_path = find_config(source)
        log.info("Config: %s", config_path)
        tree = read_file(config_path)
    # As in Compose files, x- keys are a place to keep anchors.
    tree = tree.without(*(key for key in tree.value if key.startswith("x-")))

    @cache  # so that every cell gets the same text, even if the file is being edited
    def read_plugin(path: Path) -> Plugin:
        plugin = Plugin.read(path)
        if lies_in_a_run(path) or (config_path and lies_in_a_run(config_path)):
            plugin.require_trust(trust_code)
        return plugin

    def resolve_cell(cell: Node) -> Config:
        def find_plugin(kind: str, name: str) -> Plugin:
            folder = cell.nearest([kind, "name"]).folder
            return read_plugin(folder / expanded(name.replace("\\", "/")))

        with located_in(cell):
            try:
                return resolve(cell.without("slurm").plain(), find_plugin)
            except (Exception, SystemExit) as error:
                if plugin_line(error) is None:
                    raise
                raise InputError(describe_error(error)) from error

    changes = read_overrides(overrides)
    cells = expand(tree, changes)
    with located_in(cells[0]):
        slurm = validate(SlurmSettings, "slurm", cells[0].plain().get("slurm"))
    configs = [resolve_cell(cell) for cell in cells]
    warn_of_unused(tree, cells, configs)
    note_if_no_recipe(cells)
    return Study(configs, slurm, tree, changes, resolve_cell)


def override_eval(config: Config, overrides: OverrideSource) -> Config:
    """A trained run's config, with other scoring keys."""
    tree = Node({}, "eval")
    for key, node in read_overrides(overrides):
        if key != "eval" and not key.startswith("eval."):
            raise InputError(
                f"{node.where}: {key}: only scoring keys, such as eval.examples, can change "
                "after training; for the rest, train again"
            )
        tree = tree.assign(key, node)
    changes = tree.plain().get("eval") or {}
    if not isinstance(changes, dict):
        raise InputError(f"{tree.nearest(['eval']).where}: name a key, such as eval.examples")
    with located_in(tree):
        return config.with_eval(changes)


def load_parts(parts: dict[str, Node], overrides: OverrideSource = None) -> Config:
    """The default config with these keys set, for commands that take no file."""
    # Nothing is trained, so no batch can be too large.
    base = {"recipe": 1, "train": {"batch_size": 1}}
    return load_study(base, [*parts.items(), *read_overrides(overrides)]).cells[0]


def read_length(length: int | str, train_length: int) -> int:
    """The value of a command's --length."""
    with located_in(Node(length, f"--length {length}")):
        return parse_length(str(length), train_length)
