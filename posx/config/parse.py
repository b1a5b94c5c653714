"""From the bytes of a YAML or JSON file to a tree, however the file was saved.

Scalars stay text. YAML 1.1 would read `1e-3` as text, `010` as 8, `no` as false and `1:30` as 90,
so each field converts its own value.
"""

import json
import os.path
from collections.abc import KeysView, Mapping, Sequence, ValuesView
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import chardet
import yaml

from posx import limits
from posx.errors import InputError

COMPONENTS = ("encoding", "task")
# A label's few letters are too little to tell more code pages apart.
_CHARSETS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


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


def expanded(name: str | Path) -> Path:
    """With `~` as the home folder. Unlike `Path.expanduser`, it does not fail if there is none."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def decode(content: bytes, path: Path) -> str:
    found = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_CHARSETS)
    try:
        return content.decode(found["encoding"] or "utf-8")
    except UnicodeError as error:
        raise InputError(
            f"{path}: this is not text that posx can read; save it as UTF-8"
        ) from error


def read_file(path: Path) -> Node:
    try:
        with path.open("rb") as file:
            content = file.read(limits.CONFIG_BYTES + 1)
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}") from error
    if len(content) > limits.CONFIG_BYTES:
        raise InputError(f"{path}: a config may have at most {limits.CONFIG_BYTES:,} bytes")
    tree = _Parser(str(path), path.parent, numbered=True).parse(decode(content, path))
    if tree.value is None:
        raise InputError(f"{path}:1: the file is empty; write at least `encoding: rope`")
    if not isinstance(tree.value, dict):
        raise InputError(f"{tree.where}: expected `key: value` lines, such as `encoding: rope`")
    return tree


def read_override(text: str) -> tuple[str, Node]:
    """`train.steps=200` -> its key and value."""
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise InputError(f"--set {text}: write KEY=VALUE, such as train.steps=200")
    key = key.strip()
    where = f"--set {text}"
    if key == "label" and value.strip()[:1] not in ("", "'", '"') and value.strip() != "null":
        return key, Node(value.strip(), where)
    return key, _Parser(where, Path(), numbered=False).parse(value)


class _Parser:
    def __init__(self, name: str, folder: Path, numbered: bool) -> None:
        self.name = name
        self.folder = folder
        self.numbered = numbered
        self.nodes = 0

    def parse(self, text: str) -> Node:
        # Text pasted from a web page can have no-break spaces, which look like any other.
        text = _without_harmless_tabs(text.replace("\u00a0", " "))
        try:
            self._check_depth(text)
            documents = list(yaml.compose_all(text, Loader=yaml.SafeLoader))
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error) from error
        except yaml.reader.ReaderError as error:
            line = text.count("\n", 0, error.position)
            raise InputError(f"{self._at(line)}: remove the control character here") from error
        trees = [self._convert(document, 0) for document in documents]
        trees = [tree for tree in trees if tree.value is not None]
        if len(trees) > 1:
            raise InputError(f"{trees[1].where}: a second document; keep one config in a file")
        return trees[0] if trees else Node(None, self._at(0), self.folder)

    def _check_depth(self, text: str) -> None:
        # Composing recurses, and is slow on a huge file, so look at the flat events first.
        depth = 0
        for count, event in enumerate(yaml.parse(text, Loader=yaml.SafeLoader)):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            self._check_size(count, depth, event.start_mark.line if event.start_mark else 0)

    def _check_size(self, nodes: int, depth: int, line: int) -> None:
        if depth > limits.CONFIG_DEPTH:
            raise InputError(
                f"{self._at(line)}: nested more than {limits.CONFIG_DEPTH} deep, "
                "or an alias contains itself"
            )
        if nodes > limits.CONFIG_NODES:
            raise InputError(
                f"{self._at(line)}: more than {limits.CONFIG_NODES:,} values, with aliases expanded"
            )

    def _convert(self, node: yaml.Node, depth: int, line: int | None = None) -> Node:
        line = node.start_mark.line if line is None else line
        self.nodes += 1
        self._check_size(self.nodes, depth, line)
        if not node.tag.startswith("tag:yaml.org,2002:") or "python/" in node.tag:
            raise InputError(f"{self._at(line)}: remove the tag {node.tag}")
        value: object
        if isinstance(node, yaml.MappingNode):
            value = self._convert_mapping(node, depth)
        elif isinstance(node, yaml.SequenceNode):
            value = [self._convert(item, depth + 1) for item in node.value]
        else:
            value = None if node.tag.endswith(":null") else _join_surrogates(node.value)
        return Node(value, self._at(line), self.folder)

    def _convert_mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        lines: dict[str, int] = {}
        for key, item in node.value:
            line = key.start_mark.line
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{self._at(line)}: a key must be a name, such as `steps`")
            child = self._convert(item, depth + 1, line)
            if key.tag.endswith(":merge"):
                for source in child.value if isinstance(child.value, list) else [child]:
                    if not isinstance(source.value, dict):
                        raise InputError(f"{self._at(line)}: << needs the alias of a mapping")
                    merged = {**source.value, **merged}
            elif key.value in lines:
                raise InputError(
                    f"{self._at(line)}: {key.value}: repeated, on lines {lines[key.value] + 1} "
                    f"and {line + 1}; keep one"
                )
            else:
                lines[key.value] = line
                own[key.value] = child
        return {**merged, **own}

    def _syntax_error(self, error: yaml.MarkedYAMLError) -> InputError:
        line = error.problem_mark.line if error.problem_mark else 0
        if "\\t" in str(error.problem):
            return InputError(f"{self._at(line)}: YAML allows no tabs here; use spaces")
        context = ""
        if error.context and error.context_mark and self.numbered:
            context = f" ({error.context} from line {error.context_mark.line + 1})"
        return InputError(f"{self._at(line)}: not valid YAML: {error.problem}{context}")

    def _at(self, line: int) -> str:
        return f"{self.name}:{line + 1}" if self.numbered else self.name


def _without_harmless_tabs(text: str) -> str:
    """PyYAML refuses tabs that mean nothing: in JSON, before a comment, at the end of a line."""
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        lines = []
        for line in text.replace("\r\n", "\n").replace("\r", "\n").split("\n"):
            body = line.lstrip(" \t")
            indent = line[: len(line) - len(body)] if body[:1] not in ("", "#") else ""
            lines.append(indent + body.replace("\t", " "))
        return "\n".join(lines)
    return text.replace("\t", " ")


def _join_surrogates(text: str) -> str:
    """JSON spells an emoji as two escapes, which PyYAML leaves apart."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
