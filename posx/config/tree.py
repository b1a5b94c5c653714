"""A config before validation: plain values that remember where each was written."""

from collections.abc import KeysView, Mapping, Sequence, ValuesView
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from posx import limits
from posx.errors import InputError

COMPONENTS = ("encoding", "task")


@dataclass(frozen=True)
class Node:
    value: Any  # a dict of nodes, a list of nodes, or a scalar
    where: str  # "rope.yaml:3" or "--set seed=1"
    folder: Path = Path()  # what a plug-in's path is relative to

    @classmethod
    def of(cls, value: Any, where: str, depth: int = 0) -> "Node":
        if depth > limits.CONFIG_DEPTH:
            raise InputError(f"{where}: nested more than {limits.CONFIG_DEPTH} deep")
        if hasattr(value, "tolist"):  # NumPy's, pandas' and torch's arrays and numbers
            value = value.tolist()
        if isinstance(value, Mapping):
            value = {str(key): cls.of(item, where, depth + 1) for key, item in value.items()}
        elif isinstance(value, list | tuple | range | KeysView | ValuesView):
            value = [cls.of(item, where, depth + 1) for item in value]
        elif isinstance(value, Path):
            value = str(value)
        return cls(value, where)

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.plain() for node in self.value]
        return self.value

    def nearest(self, path: Sequence[str]) -> "Node":
        """The node at this path, or the last one on the way there."""
        if path and isinstance(self.value, dict) and path[0] in self.value:
            return self.value[path[0]].nearest(path[1:])
        return self

    def without(self, *keys: str) -> "Node":
        return replace(self, value={k: node for k, node in self.value.items() if k not in keys})

    def assign(self, key: str, new: "Node") -> "Node":
        """A copy with the dotted key set. A section is merged; naming a component replaces it."""
        path = key.split(".")
        if not all(path) or len(path) > limits.CONFIG_DEPTH:
            raise InputError(f"{new.where}: '{key}' is no key; write one like train.steps")
        if path[0] in COMPONENTS and path[0] in self.value:
            old = self.value[path[0]]
            if len(path) == 1 and isinstance(new.value, dict) and "name" in new.value:
                return replace(self, value={**self.value, key: new})
            if not isinstance(old.value, dict):
                spelled_out = replace(old, value={"name": old})
                return replace(self, value={**self.value, path[0]: spelled_out})._put(path, new)
        return self._put(path, new)

    def _put(self, path: list[str], new: "Node") -> "Node":
        children = self.value if isinstance(self.value, dict) else {}
        if not path:
            mergeable = isinstance(new.value, dict)
            return replace(new, value={**children, **new.value}) if mergeable else new
        child = children.get(path[0], replace(new, value=None))
        return replace(self, value={**children, path[0]: child._put(path[1:], new)})
