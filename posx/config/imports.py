"""What a plug-in imports: the user's own modules, and installed packages. It executes nothing."""

import ast
import importlib.util
import pkgutil
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.machinery import FileFinder, ModuleSpec, SourceFileLoader
from pathlib import Path

from posx import limits
from posx.errors import InputError

# Never the user's own, even where they are editable installs.
_PLATFORM = {"posx", "torch", "numpy"}


def read_source(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(limits.CONFIG_BYTES + 1)
        if len(content) > limits.CONFIG_BYTES:
            raise InputError(f"{path} is larger than {limits.CONFIG_BYTES:,} bytes")
        return importlib.util.decode_source(content)
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}") from error
    except (SyntaxError, UnicodeError) as error:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def _nodes(source: str) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # which executing it reports
        return []


def imported_names(source: str, file: str = "") -> Iterator[tuple[str, bool]]:
    """Each dotted name that may be a module, and whether it was given by a relative import.

    `file` is the source's path from the plug-in's folder, which is where such names start.
    """
    folders = file.split("/")[:-1]
    for node in _nodes(source):
        if isinstance(node, ast.Import):
            yield from ((alias.name, False) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(folders) + 1:
            start = folders[: len(folders) + 1 - node.level] if node.level else []
            for alias in node.names:
                yield ".".join(filter(None, [*start, node.module, alias.name])), node.level > 0


def identifiers(source: str) -> set[object]:
    """The names in its code, and not in its comments or strings."""
    fields = ("id", "attr", "name", "module")
    return {getattr(node, field, None) for node in _nodes(source) for field in fields}


def users_modules(path: Path, source: str, only_beside: bool) -> dict[str, str]:
    """The text of each module of the user's that this file imports, at any depth.

    The keys are the paths that they would have beside it, such as "lib/waves.py".
    """
    modules: dict[str, str] = {}
    specs: dict[str, ModuleSpec | None] = {}
    # A file that is named after a package means the package, and not itself.
    names = [found for found in imported_names(source) if found[0].split(".")[0] != path.stem]
    while names:
        name, relative = names.pop()
        package, _, last = name.rpartition(".")
        if package and package not in specs:
            names += [(name, relative), (package, relative)]
            continue
        if specs.get(name):
            continue
        if package:
            parent = specs[package]
            folders = list(parent.submodule_search_locations or []) if parent else []
            spec = _find_in(folders, last)
            if last == "*":
                names += [(f"{package}.{m.name}", relative) for m in pkgutil.iter_modules(folders)]
        elif relative:
            spec = _find_in([str(path.parent)], name)
        else:
            spec = _find_top(name, path.parent, only_beside)
        specs[name] = spec
        if spec and spec.origin and spec.origin.endswith(".py"):
            ending = ".py" if spec.submodule_search_locations is None else "/__init__.py"
            file = name.replace(".", "/") + ending
            modules[file] = read_source(Path(spec.origin))
            names += imported_names(modules[file], file)
    return dict(sorted(modules.items()))


def _find_in(folders: list[str], name: str) -> ModuleSpec | None:
    # New finders, since those of sys.path remember which files a folder had.
    finders = (FileFinder(folder, (SourceFileLoader, [".py"])) for folder in folders)
    return next(filter(None, (finder.find_spec(name) for finder in finders)), None)


def _find_top(name: str, folder: Path, only_beside: bool) -> ModuleSpec | None:
    """Beside the plug-in, or beside the package that holds it, or wherever Python finds it."""
    if is_platform(name):
        return None
    root = folder.resolve()
    while not only_beside and (root / "__init__.py").exists() and root != root.parent:
        root = root.parent
    spec = _find_in([str(place) for place in (folder, root) if not _version_in(place, name)], name)
    if spec and spec.origin:  # a mere folder of that name gives way to a package
        return spec
    if installed_version(name):
        return None
    return spec if spec or only_beside else find_on_path(name)


def is_platform(name: str) -> bool:
    return name in sys.stdlib_module_names or name in _PLATFORM


def find_on_path(name: str) -> ModuleSpec | None:
    if name != "__main__":
        with suppress(ValueError):  # a module that was made by hand
            return importlib.util.find_spec(name)
    return ModuleSpec(name, None, origin="this process")


def installed_version(name: str) -> str | None:
    """Of the package that gives this top-level module. An editable install's code has none."""
    spec = find_on_path(name)
    places = spec and [*(spec.submodule_search_locations or []), spec.origin]
    return _version_in(Path(places[0]).parent, name) if places and places[0] else None


@cache
def _version_in(folder: Path, name: str) -> str | None:
    for package in metadata.distributions(path=[str(folder)]):
        files = package.read_text("RECORD")
        if files is None and folder.name.endswith("-packages"):  # as Debian installs them
            files = package.read_text("top_level.txt") or package.name.lower()
        if re.search(rf"^{re.escape(name)}([/.]|$)", files or "", re.MULTILINE):
            return package.version
    return None
