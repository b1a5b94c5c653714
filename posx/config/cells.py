"""From the cells of a grid to configs, by finding the files and runs that they name."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from posx.config import lineage
from posx.config.components import Component, PluginFinder
from posx.config.data import with_fingerprint
from posx.config.plugins import RUN_RECORD, Plugin, describe_error, lies_in_a_run, plugin_line
from posx.config.presets import expanded
from posx.config.resolved import Config, Surroundings, resolve
from posx.config.tree import Node
from posx.config.validation import located_in
from posx.errors import InputError, OptionError

# The stored runs that a label, the start of a name, or a run's own folder may mean.
RunFinder = Callable[[str | Path], list[Config]]


class _NoParent(OptionError):
    pass


@dataclass
class CellResolver:
    config_path: Path | None
    trust_code: bool
    find_runs: RunFinder = lambda *_: []
    # So that every cell gets the same text, even if the file is being edited.
    _plugins: dict[Path, Plugin] = field(default_factory=dict)

    def resolve_all(self, cells: list[Node]) -> list[Config]:
        """A parent anywhere in the same grid is preferred to a stored run."""
        done: dict[int, Config] = {}
        while waiting := [index for index in range(len(cells)) if index not in done]:
            known, before = list(done.values()), len(done)
            for in_store in (False, True):
                for index in waiting:
                    if config := self._resolve(cells[index], known, in_store):
                        done[index] = config
                if len(done) > before:
                    break
            else:
                self._resolve(cells[waiting[0]], known, in_store=True, insist=True)
        return [done[index] for index in range(len(cells))]

    def plugin_finder(self, cell: Node) -> PluginFinder:
        def find(key: str, name: str) -> Plugin:
            path = _beside(cell, f"{key}.name", name)
            if path not in self._plugins:
                plugin = Plugin.read(path)
                if lies_in_a_run(path) or (self.config_path and lies_in_a_run(self.config_path)):
                    plugin.require_trust(self.trust_code)
                self._plugins[path] = plugin
            return self._plugins[path]

        return find

    def _resolve(
        self, cell: Node, known: list[Config], in_store: bool, insist: bool = False
    ) -> Config | None:
        """None if its parent is not to be found yet."""
        around = Surroundings(
            self.plugin_finder(cell),
            partial(self._find_parent, cell, known, in_store),
            lambda path: str(_beside(cell, "task.path", path).resolve()),
        )
        with located_in(cell):
            try:
                return with_fingerprint(resolve(cell.without("slurm", "report").plain(), around))
            except _NoParent:
                if insist:
                    raise
                return None
            except (Exception, SystemExit) as error:
                if plugin_line(error) is None:
                    raise
                raise InputError(describe_error(error)) from error

    def _find_parent(
        self,
        cell: Node,
        known: list[Config],
        in_store: bool,
        reference: str,
        seed: int,
        task: Component,
        encoding: Component,
    ) -> Config:
        for path in (_beside(cell, lineage.KEY, reference), expanded(reference)):
            if (path / RUN_RECORD).is_file() and (found := self.find_runs(path)):
                return found[0]
        found = self.find_runs(reference) if in_store else known
        named = [config for config in found if lineage.is_named(config, reference)]
        if parent := lineage.choose(reference, named, seed, task, encoding):
            return parent
        which = f"with seed {seed} " if any(config.seed != seed for config in named) else ""
        raise _NoParent(
            lineage.KEY,
            f"no run '{reference}' {which}is in this config or in the results folder; "
            "train it first, or give the path of its folder",
        )


def _beside(cell: Node, key: str, name: str) -> Path:
    """A path is relative to the file that names it."""
    return cell.nearest(key.split(".")).folder / expanded(name.replace("\\", "/"))
