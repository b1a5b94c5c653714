"""`posx check`: which encodings and tasks to test, and what each check found."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from posx.config.components import is_plugin, names_a_task
from posx.config.load import OverrideSource
from posx.config.parse import Node, expanded
from posx.config.plugins import Plugin, describe_error
from posx.config.run_config import Config
from posx.diagnostics import CheckFailed
from posx.diagnostics.encoding_checks import ENCODING_CHECKS
from posx.diagnostics.subject import Subject, same_draws
from posx.diagnostics.task_checks import TASK_CHECKS
from posx.encodings import ENCODINGS
from posx.encodings.base import Encoding
from posx.errors import InputError, warn
from posx.study import load_parts
from posx.tasks.base import Task

_SAMPLE_MIX = {"name": "mix", "parts": [{"name": "rope", "window": 8, "layers": [0]}, "alibi"]}


def subjects(specs: Sequence[object], overrides: OverrideSource) -> list[tuple[str, Config]]:
    """Each one's kind, and a config that has it. By default, each built-in encoding."""
    found = []
    refusals = {}
    for spec in specs or ENCODINGS:
        for kind in _kinds(spec):
            parts = {kind: Node.of(_SAMPLE_MIX if spec == "mix" else spec, "posx check")}
            if kind == "task":
                parts["eval.lengths"] = Node("1x", "")
            try:
                found.append((kind, load_parts(parts, overrides)))
            except InputError as error:
                refusals[str(spec)] = error
    for name, refusal in refusals.items():
        if specs or not found:
            raise refusal
        warn(f"{name} is not checked: {refusal}")
    return found


def _kinds(spec: object) -> list[str]:
    """A file may hold one of each. Whatever is wrong with it, loading it as an encoding says so."""
    name = spec.get("name") if isinstance(spec, Mapping) else spec
    if isinstance(name, type):
        return ["task" if issubclass(name, Task) else "encoding"]
    if not is_plugin(str(name)):
        return ["task" if names_a_task(str(name)) else "encoding"]
    kinds = []
    for kind, base in (("encoding", Encoding), ("task", Task)):
        with suppress(InputError):
            Plugin.read(expanded(str(name).strip())).load(base)
            kinds.append(kind)
    return kinds or ["encoding"]


def run_checks(kind: str, config: Config, device: torch.device) -> Iterator[dict[str, Any]]:
    """Each result as it comes, since a check of a slow plug-in can take minutes."""
    for name in TASK_CHECKS if kind == "task" else ENCODING_CHECKS:
        passed, detail = run_check(kind, name, config, device)
        label = getattr(config, kind).label
        yield {kind: label, "check": name, "passed": passed, "detail": detail}


def run_check(kind: str, name: str, config: Config, device: torch.device) -> tuple[bool, str]:
    """Whether it passed, and any remark."""
    try:
        if kind == "task":
            return True, TASK_CHECKS[name](config) or ""
        with same_draws(device):
            return True, ENCODING_CHECKS[name](Subject(config, device)) or ""
    except CheckFailed as fault:
        return False, str(fault)
    except (Exception, SystemExit) as error:
        return False, describe_error(error)
