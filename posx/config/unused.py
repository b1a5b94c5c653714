"""Values that a newly read config gives, and that would change nothing."""

from collections.abc import Callable, Iterator
from typing import Any

from posx.config.identity import spell
from posx.config.load import ConfigFile
from posx.config.parse import COMPONENTS, Node
from posx.config.recipes import RECIPES
from posx.config.run_config import Config
from posx.config.validation import located_in
from posx.errors import OptionError, warn
from posx.options import parse_number


def _has_no_growth(config: Config) -> bool:
    return not config.train.growth_share


def _ignores_start_length(config: Config) -> bool:
    """One that is null, or the shortest length itself, asks for no start of its own."""
    train = config.train
    return _has_no_growth(config) and train.start_length not in (None, train.min_length)


# The keys of `train:` that can do nothing, each with the reason and its test.
_IDLE: dict[str, tuple[str, Callable[[Config], bool]]] = {
    "muon_ratio": ("under optimizer: adamw", lambda config: config.train.optimizer == "adamw"),
    "start_length": ("unless train.growth_share lets lengths grow", _ignores_start_length),
    "growth_power": ("unless train.growth_share lets lengths grow", _has_no_growth),
    "stop_at": (
        "on a task with no exact match",
        lambda config: "exact_match" not in config.build_task().report_metrics,
    ),
}


def check_all_used(file: ConfigFile, configs: list[Config]) -> None:
    """Such a value would rename the run, and give it a row of its own, so it is refused."""
    labels: dict[str, str | None] = {}
    notes: list[str] = []
    first = file.cells[0].plain()
    for cell, config in zip(file.cells, configs, strict=True):
        values = cell.plain()
        with located_in(cell):
            _check_training_keys(values.get("train") or {}, config, configs)
            if (label := labels.setdefault(config.name, config.label)) != config.label:
                raise OptionError("label", f"this is the same run as '{label}'; keep one label")
            for section in ("slurm", "report"):
                if values.get(section) != first.get(section):
                    raise OptionError(section, "these settings can't vary over a grid")
        notes += _dropped_options(file.tree, values, config)
        if config.pretrained and _spelled(values.get("seed") or 0) != "0":
            notes.append("seed does nothing for a pretrained model; set eval.seed in its place")
    for note in dict.fromkeys(notes):
        warn(note)


def _check_training_keys(written: dict[str, Any], config: Config, study: list[Config]) -> None:
    """A value that a whole grid shares need suit only some of its runs."""
    for key, (reason, is_idle) in _IDLE.items():
        value = getattr(config.train, key)
        default = RECIPES[config.recipe]["train"].get(key)
        if key not in written or value == default or not is_idle(config):
            continue
        is_shared = all(getattr(other.train, key) == value for other in study)
        if not is_shared or all(map(is_idle, study)):
            raise OptionError(f"train.{key}", f"this does nothing {reason}; remove it")


def _dropped_options(tree: Node, cell: dict[str, Any], config: Config) -> Iterator[str]:
    """Naming an encoding or a task, in a grid or with --set, drops the file's options."""
    for kind in COMPONENTS:
        written = tree.value[kind].value if kind in tree.value else None
        if not isinstance(written, dict):
            continue
        kept = cell.get(kind)
        options = getattr(config, kind).options.model_dump(mode="json")
        for key, node in written.items():
            if key == "name" or (isinstance(kept, dict) and key in kept):
                continue
            if key in options:
                lost = _spelled(node.plain()) != _spelled(options[key])
            else:  # an option of another encoding is meant to go with it
                lost = "name" not in written
            if lost:
                yield (
                    f"{node.where}: {kind}.{key} does not apply, since naming the {kind} again "
                    f"drops these options; to keep it, put {kind}.{key} under `grid:` or in --set"
                )


def _spelled(value: Any) -> str:
    number = parse_number(value) if isinstance(value, str) else None
    return spell(value if number is None else number).lower()
