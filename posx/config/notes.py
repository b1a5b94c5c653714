"""Telling the user of anything in a valid config that will not do what it seems to."""

import logging
from typing import Any

from posx.config.identity import spell
from posx.config.recipes import RECIPES
from posx.config.resolved import Config
from posx.config.tree import COMPONENTS, Node
from posx.errors import warn
from posx.options import parse_number

log = logging.getLogger("posx")


def note_if_no_recipe(cells: list[Node]) -> None:
    if any(cell.plain().get("recipe") is None for cell in cells):
        log.warning(
            "This config names no recipe, so it uses recipe 1. Add `recipe: %d` for the newest "
            "defaults, which train new runs, or `recipe: 1` to keep these.",
            max(RECIPES),
        )


def warn_of_unused(tree: Node, cells: list[Node], configs: list[Config]) -> None:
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
                notes[f"{section} settings can't vary over a grid; the first values are used"] = (
                    None
                )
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
