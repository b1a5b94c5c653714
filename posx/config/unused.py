"""Values that a newly read config gives, and that would change nothing."""

from collections.abc import Iterator
from typing import Any

from posx.config.identity import spell
from posx.config.load import ConfigFile
from posx.config.parse import COMPONENTS, Node
from posx.config.run_config import Config
from posx.errors import warn
from posx.options import parse_number


def check_all_used(file: ConfigFile, configs: list[Config]) -> None:
    for note in dict.fromkeys(_unused(file, configs)):
        warn(note)


def _unused(file: ConfigFile, configs: list[Config]) -> Iterator[str]:
    labels: dict[str, str | None] = {}
    first = file.cells[0].plain()
    uses_muon = any(config.train.optimizer == "muon" for config in configs)
    for cell, config in zip(file.cells, configs, strict=True):
        values = cell.plain()
        yield from _dropped_options(file.tree, values, config)
        if "muon_ratio" in (values.get("train") or {}) and not uses_muon:
            where = cell.nearest(["train", "muon_ratio"]).where
            yield f"{where}: train.muon_ratio does nothing under optimizer: adamw"
        if labels.setdefault(config.name, config.label) != config.label:
            yield f"label '{config.label}' is not used: its run is that of another label"
        for section in ("slurm", "report"):
            if values.get(section) != first.get(section):
                yield f"{section} settings can't vary over a grid; the first are used"
        if config.train.stop_at and "exact_match" not in config.build_task().report_metrics:
            yield f"train.stop_at is an exact match, which {config.task.name} won't reach"
        if config.pretrained and _spelled(values.get("seed") or 0) != "0":
            yield "seed does nothing for a pretrained model; for other examples, set eval.seed"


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
