"""From a file or a mapping, with overrides, to validated configs."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from posx.config.cells import CellResolver, RunFinder
from posx.config.grid import Overrides, expand
from posx.config.lengths import parse_length
from posx.config.notes import note_if_no_recipe, warn_of_unused
from posx.config.presentation import Presentation
from posx.config.presets import expanded, find_config
from posx.config.reader import read_file, read_override
from posx.config.resolved import Config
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
    report: Presentation | None  # None if the config has no such section
    tree: Node
    overrides: Overrides
    resolve_cells: Callable[[list[Node]], list[Config]]

    def under_earlier_recipes(self) -> Iterator[tuple[int, list[Config]]]:
        """Each earlier recipe that the config is valid under, newest first, with its cells."""
        for number in reversed(range(1, min(cell.recipe for cell in self.cells))):
            cells = expand(self.tree, [*self.overrides, ("recipe", Node(number, "recipe"))])
            try:
                with unwarned():
                    configs = self.resolve_cells(cells)
            except InputError:
                continue
            yield number, configs


def read_overrides(overrides: OverrideSource) -> Overrides:
    if isinstance(overrides, Mapping):
        return [(key, Node.of(value, "overrides")) for key, value in overrides.items()]
    items = [overrides] if isinstance(overrides, str) else () if overrides is None else overrides
    return [read_override(item) if isinstance(item, str) else item for item in items]


def load_study(
    source: ConfigSource,
    overrides: OverrideSource = None,
    trust_code: bool = False,
    find_runs: RunFinder = lambda *_: [],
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
    changes = read_overrides(overrides)
    cells = expand(tree, changes)
    with located_in(cells[0]):
        first = cells[0].plain()
        slurm = validate(SlurmSettings, "slurm", first.get("slurm"))
        report = validate(Presentation, "report", first["report"]) if "report" in first else None
    resolver = CellResolver(config_path, trust_code, find_runs)
    configs = resolver.resolve_all(cells)
    warn_of_unused(tree, cells, configs)
    note_if_no_recipe(cells)
    return Study(configs, slurm, report, tree, changes, resolver.resolve_all)


def override_eval(config: Config, overrides: OverrideSource, trust_code: bool = False) -> Config:
    """A trained run's config, with other scoring keys, or with its data in another place."""
    tree = Node({}, "eval")
    for key, node in read_overrides(overrides):
        if key == "task.path":
            moved = str(expanded(str(node.value)).resolve())
            config = config.with_data_at(moved) if config.task.reads_data else config
        elif key == "eval" or key.startswith("eval."):
            tree = tree.assign(key, node)
        else:
            raise InputError(
                f"{node.where}: {key}: only scoring keys, such as eval.examples, can change "
                "after training; for the rest, train again"
            )
    changes = tree.plain().get("eval") or {}
    if not isinstance(changes, dict):
        raise InputError(f"{tree.nearest(['eval']).where}: name a key, such as eval.examples")
    with located_in(tree):
        return config.with_eval(changes, CellResolver(None, trust_code).plugin_finder(tree))


def load_parts(parts: dict[str, Node], overrides: OverrideSource = None) -> Config:
    """The default config with these keys set, for commands that take no file."""
    # Nothing is trained, so no batch can be too large.
    base = {"recipe": 1, "train": {"batch_size": 1}}
    return load_study(base, [*parts.items(), *read_overrides(overrides)]).cells[0]


def read_length(length: int | str, train_length: int) -> int:
    """The value of a command's --length."""
    with located_in(Node(length, f"--length {length}")):
        return parse_length(str(length), train_length)
