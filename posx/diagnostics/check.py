"""`posx check`: which encodings, methods and tasks to test, and what each check found."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from posx.config.components import is_plugin, names_a_task
from posx.config.load import OverrideSource
from posx.config.methods import split_name
from posx.config.parse import Node, expanded
from posx.config.plugins import Plugin, describe_error
from posx.config.run_config import Config
from posx.diagnostics import CheckFailed
from posx.diagnostics.encoding_checks import ENCODING_CHECKS, METHOD_CHECKS
from posx.diagnostics.subject import Subject, same_draws
from posx.diagnostics.task_checks import TASK_CHECKS
from posx.encodings import ENCODINGS
from posx.encodings.base import Encoding
from posx.encodings.methods import METHODS, target_of
from posx.encodings.rope_methods import FarPositions, Scaling
from posx.errors import InputError, warn
from posx.study import load_parts
from posx.tasks.base import Task

_SAMPLE_MIX = {"name": "mix", "parts": [{"name": "rope", "window": 8, "layers": [0]}, "alibi"]}
_CHECKS: dict[str, Any] = {
    "encoding": ENCODING_CHECKS,
    "method": METHOD_CHECKS,
    "task": TASK_CHECKS,
}


class Target(NamedTuple):
    kind: str  # "encoding", "method" or "task"
    name: str
    config: Config


def targets(specs: Sequence[object], overrides: OverrideSource) -> list[Target]:
    """By default, each built-in encoding that the settings suit."""
    found = []
    refusals = {}
    for spec in specs or ENCODINGS:
        try:
            for kind, keys in _settings_for(_SAMPLE_MIX if spec == "mix" else spec).items():
                parts = {key: Node.of(value, "posx check") for key, value in keys.items()}
                found += _targets_in(kind, load_parts(parts, overrides))
        except InputError as error:
            refusals[str(spec)] = error
    for name, refusal in refusals.items():
        if specs or not found:
            raise refusal
        warn(f"{name} is not checked: {refusal}")
    return found


def _targets_in(kind: str, config: Config) -> list[Target]:
    if kind == "task":
        return [Target(kind, config.task.label, config)]
    methods = dict.fromkeys(request.extend for request in config.score_requests())
    found = [Target("method", name, config) for name in methods if name]
    if kind == "encoding":
        return [Target(kind, config.encoding.label, config), *found]
    if not found:
        raise InputError("; ".join(config.left_out()))
    return found


def _settings_for(spec: object) -> dict[str, dict[str, object]]:
    """By kind, the keys of a config that has it. A file may hold a task beside another kind."""
    name = spec.get("name") if isinstance(spec, Mapping) else spec
    word = split_name(str(name))[0]
    as_task = {"task": spec, "eval.lengths": "1x"}
    if isinstance(name, type):
        return {"task": as_task} if issubclass(name, Task) else {"encoding": {"encoding": spec}}
    if word in METHODS:
        return {"method": _with_method(METHODS[word], spec)}
    if not is_plugin(word):
        return {"task": as_task} if names_a_task(word) else {"encoding": {"encoding": spec}}
    found: dict[str, dict[str, object]] = {}
    with suppress(InputError):
        plugin = Plugin.read(expanded(word))
        cls = plugin.load(Encoding)
        found = {"encoding": {"encoding": spec}}
        if _is_only_a_method(plugin, cls):
            found = {"method": _with_method(cls, spec)}
    with suppress(InputError):
        Plugin.read(expanded(word)).load(Task)
        found["task"] = as_task
    # Whatever is wrong with the file, loading it as an encoding says so.
    return found or {"encoding": {"encoding": spec}}


def _is_only_a_method(plugin: Plugin, cls: type[Encoding]) -> bool:
    """Whether it needs what only a method has. Any other file can train."""
    needs_length = not plugin.identifiers.isdisjoint(["test_length", "trained_length"])
    has_own_options = not issubclass(cls.Options, Encoding.Options)
    is_like_one = needs_length or has_own_options or issubclass(cls, Scaling | FarPositions)
    return is_like_one and cls.__init__ is target_of(cls).__init__


def _with_method(method: type[Encoding], spec: object) -> dict[str, object]:
    names = {cls: name for name, cls in ENCODINGS.items()}
    return {"encoding": names.get(target_of(method), "rope"), "eval.extend": [spec]}


def run_checks(target: Target, device: torch.device) -> Iterator[dict[str, Any]]:
    """Each result as it comes, since a check of a slow plug-in can take minutes."""
    for name in _CHECKS[target.kind]:
        passed, detail = run_check(target, name, device)
        yield {target.kind: target.name, "check": name, "passed": passed, "detail": detail}


def run_check(target: Target, name: str, device: torch.device) -> tuple[bool, str]:
    """Whether it passed, and any remark."""
    check = _CHECKS[target.kind][name]
    method = target.name if target.kind == "method" else None
    try:
        if target.kind == "task":
            return True, check(target.config) or ""
        with same_draws(device):
            return True, check(Subject(target.config, method, device)) or ""
    except CheckFailed as fault:
        return False, str(fault)
    except (Exception, SystemExit) as error:
        return False, describe_error(error)
