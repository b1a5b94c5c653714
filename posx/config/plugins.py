"""Users' own encodings, tasks and methods: loading their code, and deciding whether it may run."""

import builtins
import hashlib
import importlib
import linecache
import os
import re
import sys
import traceback
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from posx.config import imports
from posx.errors import FileError, InputError, PosxError, warn

RUN_RECORD = "run.json"  # marks a folder as a stored run, whose code may be someone else's
_PACKAGE_PREFIX = "posx_plugin_"
# Ways to run code that no import statement shows.
_LOADERS = ("import_module", "spec_from_file_location", "SourceFileLoader", "runpy", "exec")


class Unsound(InputError):
    """A plug-in whose scores would be wrong, or can't be shown to be right."""

    def __init__(self, name: str, problem: str, method: str | None = None) -> None:
        super().__init__(f"{name} {problem}")
        self.reason = f"its plug-in {problem}"
        self.method = method  # if only the scores under this are in doubt


@dataclass(frozen=True)
class Plugin:
    """A file and the user's modules that it imports, as they were read. Edits don't reach it."""

    path: str
    source: str
    modules: dict[str, str] = field(default_factory=dict, hash=False)  # by paths from its folder

    @classmethod
    def read(cls, path: Path, stored: bool = False) -> "Plugin":
        """A run's stored copy has all of its modules beside it."""
        source = imports.read_source(path)
        return cls(str(path), source, imports.users_modules(path, source, only_beside=stored))

    @property
    def sha256(self) -> str:
        parts = [self.source, *(f"{file}\0{text}" for file, text in sorted(self.modules.items()))]
        return hashlib.sha256("\0".join(parts).encode()).hexdigest()

    @property
    def packages(self) -> dict[str, str | None]:
        """The version of each other package that it imports, or None if that is not installed."""
        names = {
            name.partition(".")[0]
            for file, text in {"": self.source, **self.modules}.items()
            for name, relative in imports.imported_names(text, file)
            if not relative
        }
        others = sorted(n for n in names if not imports.is_platform(n) and not self.has_module(n))
        return {name: imports.installed_version(name) for name in others}

    @property
    def identifiers(self) -> set[object]:
        return set().union(*map(imports.identifiers, [self.source, *self.modules.values()]))

    def has_module(self, name: str) -> bool:
        stem = name.replace(".", "/")
        return any(file == f"{stem}.py" or file.startswith(f"{stem}/") for file in self.modules)

    def load(self, base: type) -> Any:
        """Execute the code, and return the one subclass of `base` that the file defines."""
        module = _execute(self)
        defined = {
            value
            for value in vars(module).values()
            if isinstance(value, type)
            and issubclass(value, base)
            and value.__module__ == module.__name__
        }
        leaves = [cls for cls in defined if not any(cls in c.__mro__[1:] for c in defined)]
        if len(leaves) != 1:
            raise InputError(
                f"{self.path} must define one subclass of posx.{base.__name__}, not {len(leaves)}"
            )
        return leaves[0]

    def require_loadable(self, trained_with: Mapping[str, str | None]) -> None:
        """For a stored plug-in. It may lack only a package that it is known to have lacked."""
        for name, version in self.packages.items():
            if version is None and name not in trained_with:
                raise Unsound(
                    self.path,
                    f"imports {name}, which was not stored with the run and is no installed "
                    "package; install it, or train again from your own file",
                )
            if version is None and trained_with[name]:
                raise FileError(
                    f"{self.path} imports {name}, which is not installed; "
                    f"the run was trained with version {trained_with[name]}"
                )
        try:
            _execute(self)
        except InputError as error:
            raise FileError(f"its stored code does not load: {error}") from error

    def remember(self) -> None:
        """Note that this user has run this code, somewhere that no results folder can supply."""
        try:
            write_marker("trusted", self.sha256)
        except OSError as error:
            warn(f"can't note that you trust {self.path} ({error}); eval will need --trust-code")

    def require_trust(self, trust_code: bool) -> None:
        if not (trust_code or has_marker("trusted", self.sha256)):
            others = f" and {', '.join(self.modules)} beside it" if self.modules else ""
            raise InputError(
                f"{self.path} is stored code that you have not run before; "
                f"read it{others}, then pass --trust-code"
            )


def _state_folder() -> Path:
    try:
        return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "posx"
    except RuntimeError:
        raise OSError("there is no home folder; set HOME or XDG_STATE_HOME") from None


def write_marker(kind: str, key: str) -> None:
    folder = _state_folder() / kind
    folder.mkdir(parents=True, exist_ok=True)
    (folder / key).touch()


def has_marker(kind: str, key: str) -> bool:
    with suppress(OSError):
        return (_state_folder() / kind / key).exists()
    return False


class _Importer(MetaPathFinder, Loader):
    """Serves a plug-in's texts as a package of its own, so that two versions don't meet."""

    def __init__(self, plugin: Plugin) -> None:
        self.plugin = plugin
        own_hash = hashlib.sha256(os.fsencode(plugin.path) + plugin.sha256.encode()).hexdigest()
        self.package = f"{_PACKAGE_PREFIX}{own_hash[:12]}"
        self.main = f"{self.package}.__main__"

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, inner = name.partition(".")
        if name == self.main:
            return ModuleSpec(name, self, origin=self.plugin.path, loader_state=self.plugin.source)
        if package != self.package or (inner and not self.plugin.has_module(inner)):
            return None
        stem = inner.replace(".", "/")
        is_package = f"{stem}.py" not in self.plugin.modules
        file = f"{stem}/__init__.py" if is_package else f"{stem}.py"
        origin = str(Path(self.plugin.path).parent / file.lstrip("/"))
        source = self.plugin.modules.get(file)
        return ModuleSpec(name, self, origin=origin, loader_state=source, is_package=is_package)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ and module.__spec__.origin
        source = module.__spec__.loader_state
        if source is None:  # a package with no __init__.py
            return
        path = module.__spec__.origin
        module.__file__ = path
        linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": self._import}
        exec(compile(source, path, "exec"), vars(module))

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        """What an import statement in the plug-in's code calls."""
        top = name.partition(".")[0]
        if level or imports.is_platform(top) or top.startswith(_PACKAGE_PREFIX):
            return builtins.__import__(name, globals, locals, fromlist, level)
        if self.plugin.has_module(top):
            return builtins.__import__(name, {"__package__": self.package}, locals, fromlist, 1)
        if not imports.installed_version(top) and (spec := imports.find_on_path(top)):
            raise InputError(
                f"{top} comes from {spec.origin or 'a folder on sys.path'}, and posx can't store "
                f"it; put its source beside {self.plugin.path}, or install it as a package"
            )
        return builtins.__import__(name, globals, locals, fromlist)


@cache
def _execute(plugin: Plugin) -> ModuleType:
    if loaders := plugin.identifiers.intersection(_LOADERS):
        raise InputError(
            f"{plugin.path} or a module of yours uses {loaders.pop()}, so posx can't tell which "
            "code to store with a run; use an import statement"
        )
    importer = _Importer(plugin)
    sys.meta_path.insert(0, importer)  # for good, since a function may import when it is called
    try:
        return importlib.import_module(importer.main)
    except SyntaxError as error:
        raise InputError(f"{error.filename}:{error.lineno}: SyntaxError: {error.msg}") from error
    except (Exception, SystemExit) as error:
        raise InputError(describe_error(error)) from error


def lies_in_a_run(path: Path) -> bool:
    return any((folder / RUN_RECORD).exists() for folder in path.resolve().parents[:2])


def plugin_line(error: BaseException) -> str | None:
    """`file:line` of the last line of a plug-in that the error passed through."""
    places = [
        f"{frame.f_code.co_filename}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").startswith(_PACKAGE_PREFIX)
    ]
    return places[-1] if places else None


def describe_error(error: BaseException) -> str:
    """One message for any error, which points at the user's own line if it came from a plug-in."""
    text = str(error) if isinstance(error, PosxError) else f"{type(error).__name__}: {error}"
    text = re.sub(rf"{_PACKAGE_PREFIX}\w+\.", "", text)
    place = plugin_line(error)
    return f"{place}: {text}" if place else text
