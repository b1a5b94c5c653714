"""From a config to its runs, with all that it names: plug-ins, data, models and parents."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

from posx.config import init_from
from posx.config.components import refuse_misleading
from posx.config.evaluation import with_eval
from posx.config.identity import is_named
from posx.config.load import ConfigSource, OverrideSource, read_config, read_overrides
from posx.config.methods import read_methods
from posx.config.parse import Node, expanded
from posx.config.plugins import RUN_RECORD, Plugin, describe_error, lies_in_a_run, plugin_line
from posx.config.pretrained import KEY as PRETRAINED
from posx.config.pretrained import ModelCard
from posx.config.resolve import resolve
from posx.config.run_config import Config
from posx.config.sections import ReportSettings, SlurmSettings, read_section
from posx.config.settings import Settings, read_settings
from posx.config.unused import check_all_used
from posx.config.validation import located_in
from posx.errors import FileError, InputError, OptionError
from posx.model.pretrained.files import describe
from posx.store.data import moved, with_fingerprint, with_other_data
from posx.store.folders import Results, RunFolder
from posx.store.runs import stored_config

ModelFinder = Callable[[str | Path], ModelCard]  # takes a folder, or a name on the hub


@dataclass(frozen=True)
class Study:
    cells: list[Config]
    slurm: SlurmSettings
    report: ReportSettings | None  # None if the config has no such section


@dataclass(frozen=True)
class _Cell:
    tree: Node  # which knows each value's file and line
    settings: Settings


@dataclass(frozen=True)
class _Parent:
    config: Config
    folder: str | None = None  # None for a run of the same grid


def load_study(
    source: ConfigSource,
    overrides: OverrideSource = None,
    out: Path | None = None,
    trust_code: bool = False,
    find_model: ModelFinder = describe,
) -> Study:
    """Checks every cell of the grid, and writes nothing. Parents may be runs in `out`."""
    file = read_config(source, overrides)
    plugins = _Plugins(trust_code, is_stored=bool(file.path and lies_in_a_run(file.path)))
    stored_recipe = _recipe_of_run(file.path)
    cells = []
    for tree in file.cells:
        with _errors_in(tree):
            values = {**stored_recipe, **tree.plain()}
            cells.append(_Cell(tree, read_settings(values, partial(plugins.find, tree))))
    # Only now, so that no mistake in the config waits for a model to download.
    find_once = cache(find_model)
    cells = [_with_files(cell, find_once) for cell in cells]
    configs = _resolve_all(cells, partial(_stored_parent, out, trust_code))
    if not plugins.is_stored:
        check_all_used(file, configs)
        for cell, config in zip(cells, configs, strict=True):
            with _errors_in(cell.tree):
                refuse_misleading(config.encoding, config.sizes)
    return Study(configs, file.slurm, file.report)


def load_parts(parts: dict[str, Node], overrides: OverrideSource = None) -> Config:
    """The default config with these keys set, for commands that take no file."""
    changes = [*parts.items(), *read_overrides(overrides)]
    for key, node in changes:
        if key == PRETRAINED:
            raise InputError(f"{node.where}: this command doesn't take it; use `posx sweep`")
    # Nothing is trained, so no batch can be too large.
    return load_study({"train": {"batch_size": 1}}, changes).cells[0]


def override_eval(config: Config, overrides: OverrideSource, trust_code: bool = False) -> Config:
    """A trained run's config, with other scoring keys.

    `task.path` says where its data now is. Any other data there is scored in rows of its own.
    `model.pretrained` names the folder in which its pretrained model now is.
    """
    tree = Node({}, "eval")
    other_data = []
    for key, node in read_overrides(overrides):
        if key == "eval" or key.startswith("eval."):
            tree = tree.assign(key, node)
        elif key not in ("task.path", PRETRAINED):
            raise InputError(
                f"{node.where}: {key}: only scoring keys, such as eval.examples, can change "
                "after training; for the rest, train again"
            )
        elif key == PRETRAINED and config.pretrained:
            place = {"name": _absolute(node, key, str(node.value)), "revision": None}
            card = config.pretrained.model_copy(update=place)
            config = replace(config, model=config.model.model_copy(update={"pretrained": card}))
        elif key == "task.path" and config.task.reads_data:
            path = _absolute(node, key, str(node.value))
            if there := moved(config, path):
                config = there
            else:
                other_data.append({"path": path})
    changes = tree.plain().get("eval") or {}
    if not isinstance(changes, dict):
        raise InputError(f"{tree.nearest(['eval']).where}: name a key, such as eval.examples")
    with _errors_in(tree):
        settings = read_section("eval", {**config.eval.to_dict(), **changes}, config.recipe)
        find_plugin = partial(_Plugins(trust_code).find, tree)
        methods = read_methods(settings.extend, find_plugin)
        config = with_eval(config, settings, methods)
        config = replace(config, eval=replace(config.eval, task=config.eval.task + other_data))
        return with_other_data(config, partial(_absolute, tree, "eval.task"))


@dataclass
class _Plugins:
    """Reads each file once, so that every cell gets the same text while it is being edited."""

    trust_code: bool
    is_stored: bool = False  # the config is a run's own, and so may be someone else's
    _read: dict[Path, Plugin] = field(default_factory=dict)

    def find(self, tree: Node, key: str, name: str) -> Plugin:
        path = _beside(tree, f"{key}.name", name)
        if path not in self._read:
            plugin = Plugin.read(path)
            if self.is_stored or lies_in_a_run(path):
                plugin.require_trust(self.trust_code)
            self._read[path] = plugin
        return self._read[path]


def _recipe_of_run(config_path: Path | None) -> dict[str, int]:
    """A run's own config.yaml names that run, whatever the default recipe is now."""
    if config_path and config_path.name == "config.yaml":
        with suppress(FileError):
            return {"recipe": RunFolder(config_path.parent).read_record().settings["recipe"]}
    return {}


def _with_files(cell: _Cell, find_model: ModelFinder) -> _Cell:
    """With the full path of its data, and the card of its pretrained model."""
    task = cell.settings.task
    model = cell.settings.model
    if task.reads_data and getattr(task.options, "path", None):
        task = task.with_options(path=_absolute(cell.tree, "task.path", task.options.path))
    if isinstance(name := model.pretrained, str):
        path = Path(_absolute(cell.tree, PRETRAINED, name))
        with _errors_in(cell.tree):
            if not path.is_dir() and (path.exists() or name.startswith((".", "/", "~"))):
                raise OptionError(PRETRAINED, f"{path} is no folder; give the one with config.json")
            try:
                card = find_model(path if path.is_dir() else name)
            except InputError as error:
                raise OptionError(PRETRAINED, str(error)) from error
        card = card.model_copy(update={"length_given": "train.length" in cell.settings.written})
        model = model.model_copy(update={"pretrained": card})
    return replace(cell, settings=replace(cell.settings, task=task, model=model))


def _resolve_all(cells: list[_Cell], stored: Callable[[_Cell], _Parent]) -> list[Config]:
    """A parent anywhere in the same grid is preferred to a stored run."""
    configs = {
        index: _resolve(cell, None)
        for index, cell in enumerate(cells)
        if not isinstance(cell.settings.train.init_from, str)
    }
    while waiting := {n: cell for n, cell in enumerate(cells) if n not in configs}:
        in_grid = list(configs.values())
        parents = {}
        for index, cell in waiting.items():
            with _errors_in(cell.tree):
                if found := init_from.choose(cell.settings, in_grid):
                    parents[index] = _Parent(found)
        if not parents:
            labels = {cell.settings.label for cell in waiting.values()}
            # One that waits for another of these cells goes last.
            index = min(waiting, key=lambda n: waiting[n].settings.train.init_from in labels)
            with _errors_in(waiting[index].tree):
                parents[index] = stored(waiting[index])
        for index, parent in parents.items():
            configs[index] = _resolve(cells[index], parent)
    return [configs[index] for index in range(len(cells))]


def _stored_parent(out: Path | None, trust_code: bool, cell: _Cell) -> _Parent:
    """By the path of its folder, or by its label or name in the results folder."""
    reference = str(cell.settings.train.init_from)
    for path in (_beside(cell.tree, init_from.KEY, reference), expanded(reference)):
        if (path / RUN_RECORD).is_file():
            return _Parent(stored_config(RunFolder(path), trust_code), str(path.resolve()))
    named = [
        _Parent(stored_config(folder, trust_code), str(folder.path.resolve()))
        for folder in (Results(out).runs() if out else [])
        if _answers_to(folder, reference)
    ]
    chosen = init_from.choose(cell.settings, [parent.config for parent in named])
    for parent in named:
        if parent.config is chosen:
            return parent
    seed = cell.settings.seed
    which = f"with seed {seed} " if any(parent.config.seed != seed for parent in named) else ""
    raise OptionError(
        init_from.KEY,
        f"no run '{reference}' {which}is in this config or in the results folder; "
        "train it first, or give the path of its folder",
    )


def _answers_to(folder: RunFolder, reference: str) -> bool:
    """By its record, since opening its config would run its plug-ins."""
    with suppress(FileError):
        record = folder.read_record()
        return is_named(record.name, reference) or record.settings.get("label") == reference
    return False


def _resolve(cell: _Cell, parent: _Parent | None) -> Config:
    with _errors_in(cell.tree):
        if parent:
            config = resolve(init_from.with_parent(cell.settings, parent.config))
            config = replace(init_from.fitted(parent.config, config), parent_folder=parent.folder)
        else:
            config = resolve(cell.settings)
        return with_other_data(with_fingerprint(config), partial(_absolute, cell.tree, "eval.task"))


@contextmanager
def _errors_in(tree: Node) -> Iterator[None]:
    """Names the config's line, or the plug-in's if its code raised the error."""
    with located_in(tree):
        try:
            yield
        except (Exception, SystemExit) as error:
            if plugin_line(error) is None:
                raise
            raise InputError(describe_error(error)) from error


def _beside(tree: Node, key: str, name: str) -> Path:
    """A path is relative to the file that names it."""
    return tree.nearest(key.split(".")).folder / expanded(name.replace("\\", "/"))


def _absolute(tree: Node, key: str, name: str) -> str:
    return str(_beside(tree, key, name).resolve())
