"""Users' own encodings and tasks: loading their source, and deciding whether it may run."""

import hashlib
import importlib.util
import linecache
import os
import sys
import traceback
import types
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from posx import limits
from posx.errors import InputError, PosxError, warn

RUN_RECORD = "run.json"  # marks a folder as a stored run, whose code may be someone else's
_MODULE_PREFIX = "posx_plugin_"


@dataclass(frozen=True)
class Plugin:
    """The text of a file as it was read. Later edits to the file don't reach it."""

    path: str
    source: str

    @classmethod
    def read(cls, path: Path) -> "Plugin":
        try:
            with path.open("rb") as file:
                content = file.read(limits.CONFIG_BYTES + 1)
            if len(content) > limits.CONFIG_BYTES:
                raise InputError(f"{path} is larger than {limits.CONFIG_BYTES:,} bytes")
            return cls(str(path), importlib.util.decode_source(content))
        except OSError as error:
            raise InputError(f"can't read {path}: {error.strerror}") from error
        except (SyntaxError, UnicodeError) as error:
            raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from error

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.source.encode()).hexdigest()

    def load(self, base: type) -> Any:
        """Execute the source, and return the one subclass of `base` that it defines."""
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

    def remember(self) -> None:
        """Note that this user has run this source, somewhere that no results folder can supply."""
        try:
            self._marker.parent.mkdir(parents=True, exist_ok=True)
            self._marker.touch()
        except OSError as error:
            warn(f"can't note that you trust {self.path} ({error}); eval will need --trust-code")

    def require_trust(self, trust_code: bool) -> None:
        with suppress(OSError):
            trust_code = trust_code or self._marker.exists()
        if not trust_code:
            raise InputError(
                f"{self.path} is stored code that you have not run before; "
                "read it, then pass --trust-code"
            )

    @property
    def _marker(self) -> Path:
        try:
            state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
        except RuntimeError:
            raise OSError("there is no home folder; set HOME or XDG_STATE_HOME") from None
        return Path(state) / "posx" / "trusted" / self.sha256


@cache
def _execute(plugin: Plugin) -> types.ModuleType:
    module = types.ModuleType(f"{_MODULE_PREFIX}{plugin.sha256[:12]}")
    module.__file__ = plugin.path
    sys.modules[module.__name__] = module  # dataclasses and pydantic look a class's module up here
    lines = plugin.source.splitlines(keepends=True)
    linecache.cache[plugin.path] = (len(plugin.source), None, lines, plugin.path)
    try:
        exec(compile(plugin.source, plugin.path, "exec"), vars(module))
    except SyntaxError as error:
        raise InputError(f"{plugin.path}:{error.lineno}: SyntaxError: {error.msg}") from error
    except (Exception, SystemExit) as error:
        raise InputError(describe_error(error)) from error
    return module


def lies_in_a_run(path: Path) -> bool:
    return any((folder / RUN_RECORD).exists() for folder in path.resolve().parents[:2])


def plugin_line(error: BaseException) -> str | None:
    """`file:line` of the last line of a plug-in that the error passed through."""
    places = [
        f"{frame.f_code.co_filename}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").startswith(_MODULE_PREFIX)
    ]
    return places[-1] if places else None


def describe_error(error: BaseException) -> str:
    """One message for any error, which points at the user's own line if it came from a plug-in."""
    text = str(error) if isinstance(error, PosxError) else f"{type(error).__name__}: {error}"
    place = plugin_line(error)
    return f"{place}: {text}" if place else text
