"""From a file or a mapping, with overrides, to validated configs."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from posx.config import init_from
from posx.config.components import (
    Component,
    PluginFinder,
    check_nothing_is_shadowed,
    read_component,
)
from posx.config.data import moved, with_fingerprint, with_other_data
from posx.config.evaluation import parse_length, with_eval
from posx.config.grid import Overrides, expand
from posx.config.identity import spell
from posx.config.init_from import Origin
from posx.config.parse import COMPONENTS, Node, read_file, read_override
from posx.config.plugins import RUN_RECORD, Plugin, describe_error, lies_in_a_run, plugin_line
from posx.config.presets import expanded, find_config
from posx.config.pretrained import KEY as PRETRAINED
from posx.config.pretrained import ModelCard
from posx.config.recipes import RECIPES
from posx.config.resolve import ParentFinder, Resolvers, resolve
from posx.config.run_config import Config, readable_name
from posx.config.sections import ReportSettings, SlurmSettings, TopLevel
from posx.config.validation import located_in, validate
from posx.errors import InputError, OptionError, PosxError, unwarned, warn
from posx.options import parse_number

# The stored runs that a label, the start of a name, or a run's own folder may mean.
RunFinder = Callable[[str | Path], list[Config]]
# Takes a folder, or a name on the hub.
ModelFinder = Callable[[str | Path], ModelCard]
ConfigSource = str | Path | Mapping[str, Any]
# `key=value` as on the command line, or values by dotted key.
OverrideSource = Iterable[str | tuple[str, Node]] | Mapping[str, Any] | None

log = logging.getLogger("posx")


@dataclass(frozen=True)
class Study:
    cells: list[Config]
    slurm: SlurmSettings
    report: ReportSettings | None  # None if the config has no such section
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
    find_model: ModelFinder | None = None,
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
        report = validate(ReportSettings, "report", first["report"]) if "report" in first else None
    resolver = CellResolver(config_path, trust_code, find_runs, find_model and cache(find_model))
    configs = resolver.resolve_all(cells)
    _warn_of_unused(tree, cells, configs)
    trained = (cell for cell, config in zip(cells, configs, strict=True) if not config.pretrained)
    if any(cell.plain().get("recipe") is None for cell in trained):
        _note_no_recipe(config_path and config_path.resolve())
    return Study(configs, slurm, report, tree, changes, resolver.resolve_all)


def override_eval(config: Config, overrides: OverrideSource, trust_code: bool = False) -> Config:
    """A trained run's config, with other scoring keys.

    `task.path` says where its data now is. Any other data there is scored in rows of its own.
    `model.pretrained` names the folder in which its pretrained model now is.
    """
    tree, other_data = Node({}, "eval"), []
    for key, node in read_overrides(overrides):
        if key == "task.path":
            if not config.task.reads_data:
                continue
            path = _locate(node, key, str(node.value))
            if there := moved(config, path):
                config = there
            else:
                other_data.append({"path": path})
        elif key == PRETRAINED:
            if card := config.pretrained:
                place = {"name": _locate(node, key, str(node.value)), "revision": None}
                model = config.model.model_copy(
                    update={"pretrained": card.model_copy(update=place)}
                )
                config = replace(config, model=model)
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
        given = {**config.eval.to_dict(), "extend": config.eval.extend, **changes}
        config = with_eval(config, given, CellResolver(None, trust_code).plugin_finder(tree))
        config = replace(config, eval=replace(config.eval, task=config.eval.task + other_data))
        return with_other_data(config, partial(_locate, tree, "eval.task"))


def load_parts(parts: dict[str, Node], overrides: OverrideSource = None) -> Config:
    """The default config with these keys set, for commands that take no file."""
    # Nothing is trained, so no batch can be too large.
    base = {"recipe": 1, "train": {"batch_size": 1}}
    return load_study(base, [*parts.items(), *read_overrides(overrides)]).cells[0]


def read_length(length: int | str, train_length: int) -> int:
    """The value of a command's --length."""
    with located_in(Node(length, f"--length {length}")):
        return parse_length(str(length), train_length)


class _NoParent(Exception):
    pass


@dataclass
class CellResolver:
    config_path: Path | None
    trust_code: bool
    find_runs: RunFinder = lambda *_: []
    find_model: ModelFinder | None = None
    # So that every cell gets the same text, even if the file is being edited.
    _plugins: dict[Path, Plugin] = field(default_factory=dict)

    def resolve_all(self, cells: list[Node]) -> list[Config]:
        """A parent anywhere in the same grid is preferred to a stored run."""
        done: dict[int, Config] = {}
        while waiting := [index for index in range(len(cells)) if index not in done]:
            in_grid, before = list(done.values()), len(done)
            missing: dict[int, str] = {}
            for attempt in (
                partial(self._resolve_among, in_grid),
                partial(self._resolve_among, None),
                self._resolve_without_parent,
            ):
                for index in waiting:
                    try:
                        done[index] = attempt(cells[index])
                    except _NoParent as error:
                        missing[index] = str(error) or missing[index]
                if len(done) > before:
                    break
            else:
                with located_in(cells[waiting[0]]):
                    raise OptionError(init_from.KEY, missing[waiting[0]])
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

    def _resolve_among(self, runs: list[Config] | None, cell: Node) -> Config:
        """With a parent from these runs, or else from the results folder."""

        def find(reference: str, seed: int, task: Component, encoding: Component) -> Origin:
            for path in (_beside(cell, init_from.KEY, reference), expanded(reference)):
                if (path / RUN_RECORD).is_file() and (found := self.find_runs(path)):
                    return init_from.origin_of(found[0], encoding)
            found = self.find_runs(reference) if runs is None else runs
            named = [run for run in found if init_from.answers_to(run, reference)]
            if parent := init_from.choose(reference, named, seed, task, encoding):
                return init_from.origin_of(parent, encoding)
            which = f"with seed {seed} " if any(run.seed != seed for run in named) else ""
            raise _NoParent(
                f"no run '{reference}' {which}is in this config or in the results folder; "
                "train it first, or give the path of its folder"
            )

        return self._resolve(cell, find)

    def _resolve_without_parent(self, cell: Node) -> Config:
        """The one stored child that has this cell's settings, which knows enough of its parent."""
        values = cell.plain()
        found: dict[str, Config] = {}  # by their parents
        encoding, task = (
            read_component(kind, values.get(kind, {}), self.plugin_finder(cell))
            for kind in COMPONENTS
        )
        seed = validate(TopLevel, "", {"seed": values.get("seed") or 0}).seed
        with suppress(PosxError), unwarned():
            for child in self.find_runs(readable_name(encoding, task, seed)):
                if child.parent and init_from.started_from(child, values["train"]["init_from"]):
                    origin = Origin(child.parent, child.encoding)
                    with suppress(InputError):
                        config = self._resolve(cell, partial(lambda origin, *_: origin, origin))
                        if config.name == child.name:
                            found[child.parent.run] = config
        if len(found) != 1:
            raise _NoParent
        ((parent, config),) = found.items()
        log.warning("%s started from %s, which is no longer there.", config.name, parent)
        return config

    def _card(self, cell: Node, name: str) -> ModelCard:
        assert self.find_model
        path = _beside(cell, PRETRAINED, name).resolve()
        if not path.is_dir() and (path.exists() or name.startswith((".", "/", "~"))):
            raise OptionError(PRETRAINED, f"{path} is no folder; give the one with config.json")
        try:
            return self.find_model(path if path.is_dir() else name)
        except InputError as error:
            raise OptionError(PRETRAINED, str(error)) from error

    def _resolve(self, cell: Node, find_parent: ParentFinder) -> Config:
        locate = partial(_locate, cell, "task.path")
        find_model = partial(self._card, cell) if self.find_model else None
        around = Resolvers(self.plugin_finder(cell), find_parent, locate, find_model)
        with located_in(cell):
            try:
                config = with_fingerprint(resolve(cell.without("slurm", "report").plain(), around))
                check_nothing_is_shadowed(config.encoding)
                return with_other_data(config, partial(_locate, cell, "eval.task"))
            except (Exception, SystemExit) as error:
                if plugin_line(error) is None:
                    raise
                raise InputError(describe_error(error)) from error


def _beside(cell: Node, key: str, name: str) -> Path:
    """A path is relative to the file that names it."""
    return cell.nearest(key.split(".")).folder / expanded(name.replace("\\", "/"))


def _locate(cell: Node, key: str, name: str) -> str:
    return str(_beside(cell, key, name).resolve())


@cache
def _note_no_recipe(config_path: Path | None) -> None:
    """Once for each file, and once for all configs that are given in Python."""
    log.warning(
        "This config names no recipe, so it uses recipe 1. Add `recipe: %d` for the newest "
        "defaults, which train new runs, or `recipe: 1` to keep these.",
        max(RECIPES),
    )


def _warn_of_unused(tree: Node, cells: list[Node], configs: list[Config]) -> None:
    notes: dict[str, None] = {}
    labels: dict[str, str | None] = {}
    plain = [cell.plain() for cell in cells]
    for cell, values, config in zip(cells, plain, configs, strict=True):
        notes |= dict.fromkeys(_dropped_options(tree, values, config))
        typed = values.get("train") or {}
        if "muon_ratio" in typed and all(other.train.optimizer == "adamw" for other in configs):
            where = cell.nearest(["train", "muon_ratio"]).where
            notes[f"{where}: train.muon_ratio does nothing under optimizer: adamw"] = None
        if labels.setdefault(config.name, config.label) != config.label:
            notes[f"label '{config.label}' is not used: its run is that of another label"] = None
        for section in ("slurm", "report"):
            if values.get(section) != plain[0].get(section):
                notes[f"{section} settings can't vary over a grid; the first are used"] = None
        if config.train.stop_at and "exact_match" not in config.build_task().report_metrics:
            notes[f"train.stop_at is an exact match, which {config.task.name} won't reach"] = None
    for note in notes:
        warn(note)


def _dropped_options(tree: Node, cell: dict[str, Any], config: Config) -> list[str]:
    """Naming an encoding or a task, in a grid or with --set, drops the file's options."""
    notes = []
    for kind in COMPONENTS:
        written = tree.value[kind].value if kind in tree.value else None
        kept, options = cell.get(kind), getattr(config, kind).options.model_dump(mode="json")
        if not isinstance(written, dict):
            continue
        for key, node in written.items():
            if key == "name" or (isinstance(kept, dict) and key in kept):
                continue
            if key in options:
                lost = _spelled(node.plain()) != _spelled(options[key])
            else:  # an option of another encoding is meant to go with it
                lost = "name" not in written
            if lost:
                notes.append(
                    f"{node.where}: {kind}.{key} does not apply, since naming the {kind} again "
                    f"drops these options; to keep it, put {kind}.{key} under `grid:` or in --set"
                )
    return notes


def _spelled(value: Any) -> str:
    number = parse_number(value) if isinstance(value, str) else None
    return spell(value if number is None else number).lower()
