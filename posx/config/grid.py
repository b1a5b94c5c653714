"""From a config with a grid, and overrides, to one tree for each cell."""

import math
from dataclasses import replace
from itertools import product

from posx import limits
from posx.config.parse import Node
from posx.errors import InputError

Overrides = list[tuple[str, Node]]
_LIST_KEYS = ("eval.lengths", "eval.extend", "eval.task")


def expand(tree: Node, overrides: Overrides) -> list[Node]:
    base = tree.without("grid")
    grids = [_overridden(axes, overrides) for axes in _grids(tree.value.get("grid"))]
    count = sum(math.prod(len(values) for values in axes.values()) for axes, _ in grids)
    if count > limits.GRID_CELLS:
        raise InputError(
            f"{tree.nearest(['grid']).where}: grid: {count:,} cells, "
            f"past the limit of {limits.GRID_CELLS:,}"
        )
    cells = []
    for axes, fixed in grids:
        for values in product(*axes.values()):
            # Short keys first, so that `encoding: rope` does not undo `encoding.base: 500`.
            settings = [*zip(axes, values, strict=True), *fixed]
            cell = base
            for key, value in sorted(settings, key=lambda setting: setting[0].count(".")):
                cell = cell.assign(key, value)
            cells.append(cell)
    return cells


def _grids(grid: Node | None) -> list[dict[str, list[Node]]]:
    if grid is None or not grid.value:
        return [{}]
    grids = []
    for one in grid.value if isinstance(grid.value, list) else [grid]:
        if not isinstance(one.value, dict):
            raise InputError(f"{one.where}: grid: expected `key: [values]`, such as `seed: [0, 1]`")
        grids.append(_axes(one, ""))
    return grids


def _axes(grid: Node, prefix: str) -> dict[str, list[Node]]:
    axes: dict[str, list[Node]] = {}
    for key, node in grid.value.items():
        nested = key in ("model", "train", "eval") and isinstance(node.value, dict)
        for name, values in (_axes(node, f"{key}.") if nested else {prefix + key: None}).items():
            if name in axes:
                raise InputError(f"{node.where}: grid: {name} is repeated; keep one")
            axes[name] = values or _values(name, node)
    return axes


def _values(key: str, node: Node) -> list[Node]:
    if isinstance(node.value, str) and "," in node.value and key not in ("label", *_LIST_KEYS):
        return [replace(node, value=part.strip()) for part in node.value.split(",")]
    if node.value == []:
        raise InputError(f"{node.where}: grid: {key} has no values; list at least one")
    return node.value if isinstance(node.value, list) else [node]


def _overridden(
    axes: dict[str, list[Node]], overrides: Overrides
) -> tuple[dict[str, list[Node]], Overrides]:
    """An override replaces the axis of its key, and under `grid.` it adds one."""
    axes = dict(axes)
    fixed: Overrides = []
    for key, node in overrides:
        axis = key.removeprefix("grid.")
        # It beats any axis or earlier override of the keys that it names, or of keys under them.
        inner = [f"{axis}.{name}" for name in node.value] if isinstance(node.value, dict) else []
        for name in inner:
            axes.pop(name, None)
        beaten = tuple(f"{name}." for name in inner)
        fixed = [(k, value) for k, value in fixed if not f"{k}.".startswith(beaten)]
        if key != axis:
            fixed = [(k, value) for k, value in fixed if k != axis]
        if key != axis or (axis in axes and axis not in _LIST_KEYS):
            axes[axis] = _values(axis, node)
        else:
            axes.pop(axis, None)
            fixed.append((key, node))
    return axes, fixed
