"""Test-time methods as a config or a table writes them: `yarn(factor=4)`, or a name and options."""

import json
import re
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from posx import limits
from posx.config.components import PluginFinder, is_plugin
from posx.config.identity import canonical
from posx.config.parse import read_override
from posx.config.plugins import Plugin
from posx.encodings.base import Encoding
from posx.encodings.methods import METHODS, Method, option_names, read_method, target_of
from posx.errors import InputError, OptionError, suggest
from posx.options import Options

KEY = "eval.extend"
# By the names that tables print. A user's has its file, and is named by its stem and hash.
Methods = dict[str, Plugin | None]

_QUOTED = r'"(?:\\.|[^"\\])*"'
_WITH_OPTIONS = re.compile(rf"(.*?)\s*\(((?:{_QUOTED}|[^()\"])*)\)", re.S)


def read_methods(entries: list[Any], find_plugin: PluginFinder) -> Methods:
    """An option with a list of values gives a method for each. Raises OptionError."""
    methods: Methods = {}
    for entry in _rejoined(entries):
        try:
            methods |= _read_entry(entry, find_plugin)
        except InputError as error:
            raise OptionError(KEY, str(error)) from error
    return methods


def method_named(name: str, plugin: Plugin | None = None) -> Method:
    """For a name that `read_methods` gave."""
    word, options = split_name(name)
    return read_method(plugin.load(Encoding) if plugin else METHODS[word], options)


def split_name(text: str) -> tuple[str, dict[str, Any]]:
    """`yarn(factor=4)` -> its name and options."""
    match = _WITH_OPTIONS.fullmatch(text.strip())
    if not match:
        return text.strip(), {}
    # With colons for its equals signs, it is YAML.
    pairs = re.sub(rf"({_QUOTED})|\s*=", lambda found: found[1] or ": ", match[2])
    try:
        return match[1], read_override(f"options={{{pairs}}}")[1].plain()
    except InputError as error:
        raise _unreadable(text) from error


def _unreadable(text: str) -> InputError:
    return InputError(f"can't read {text}; write options as in yarn(factor=4), each once")


def _rejoined(entries: list[Any]) -> list[Any]:
    """In YAML's [a, b] form, a comma between two options ends the entry."""
    whole: list[Any] = []
    for entry in entries:
        last = whole[-1] if whole else None
        if isinstance(last, str) and last.count("(") > last.count(")"):
            whole[-1] = f"{last}, {entry}"
        else:
            whole.append(entry)
    return whole


def _read_entry(entry: Any, find_plugin: PluginFinder) -> Methods:
    given = dict(entry) if isinstance(entry, dict) else {"name": entry}
    text = given.pop("name", None)
    if not isinstance(text, str):
        raise InputError("name each method, as in yarn(factor=4) or {name: yarn, factor: 4}")
    word, options = split_name(text)
    options |= given
    plugin = None
    if is_plugin(word):
        plugin = find_plugin(KEY, word)
        cls = plugin.load(Encoding)
        check_method(cls, plugin.path)
        name = f"{Path(plugin.path).stem}@{plugin.sha256[:6]}"
    else:
        name = word.lower().replace("-", "_")
        if "(" in name:
            raise _unreadable(text)
        if name not in METHODS:
            raise InputError(f"unknown '{name}'; {suggest(name, METHODS)}")
        cls = METHODS[name]
    try:
        return {name + _spelled(method): plugin for method in _each_value(cls, options)}
    except OptionError as error:
        raise InputError(f"{word}: {error}") from error


def check_method(cls: Any, path: str) -> None:
    target: Any = target_of(cls)
    if cls.__init__ is not target.__init__:
        raise InputError(
            f"{path}: a test-time method takes over a trained encoding, so it can't have "
            "`__init__`; keep its constants in the class, or in its `Options`"
        )
    if not issubclass(cls.Options, Options):
        raise InputError(f"{path}: write `class Options(posx.Options):`")
    for name in option_names(cls):
        if name in target.Options.model_fields:
            raise InputError(f"{path}: the encoding has an option `{name}` too; rename this one")


def _each_value(cls: Any, options: dict[str, Any]) -> Iterator[Method]:
    choices = []
    for key, value in options.items():
        field = cls.Options.model_fields.get(key)
        takes_a_list = field and re.search(r"list|tuple|Sequence", str(field.annotation))
        choices.append(value if isinstance(value, list) and not takes_a_list else [value])
        if not choices[-1]:
            raise OptionError(key, "the list is empty; give it a value")
    for count, values in enumerate(product(*choices)):
        if count == limits.METHODS:
            raise OptionError("", f"these lists give more than {limits.METHODS} methods")
        yield read_method(cls, dict(zip(options, values, strict=True)))


def _spelled(method: Method) -> str:
    """Without the options that have their defaults, so that one method has one name."""
    fields = method.cls.Options.model_fields
    pairs = []
    for key, value in method.options.items():
        if value != fields[key].get_default(call_default_factory=True):
            is_word = isinstance(value, str) and value.isidentifier() and value.lower() != "null"
            pairs.append(f"{key}={value if is_word else json.dumps(canonical(value))}")
    return f"({', '.join(pairs)})" if pairs else ""
