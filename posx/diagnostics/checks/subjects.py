"""`posx check`: which encodings and tasks to test, and what each check found."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from posx.config.components import is_plugin, names_a_task
from posx.config.load import OverrideSource, load_parts
from posx.config.parse import Node
from posx.config.plugins import Plugin
from posx.config.presets import expanded
from posx.config.resolve import Config
from posx.diagnostics.checks import attempt
from posx.diagnostics.checks.encodings import CHECKS, check_encoding
from posx.diagnostics.checks.tasks import TASK_CHECKS, TaskSubject
from posx.encodings import ENCODINGS
from posx.encodings.base import Encoding
from posx.errors import InputError, warn
from posx.tasks.base import Task

_SAMPLE_MIX = {"name": "mix", "parts": [{"name": "rope", "window": 8, "layers": [0]}, "alibi"]}


class Subject(NamedTuple):
    kind: str  # "encoding" or "task"
    config: Config

    @property
    def label(self) -> str:
        return str(getattr(self.config, self.kind).label)


def subjects(specs: Sequence[object], overrides: OverrideSource) -> list[Subject]:
    """By default, each built-in encoding that the settings suit."""
    found, refusals = [], {}
    for spec in specs or ENCODINGS:
        given = _SAMPLE_MIX if spec == "mix" else spec
        for kind in _kinds(given):
            base = {"eval.lengths": Node("1x", "")} if kind == "task" else {}
            parts = {**base, kind: Node.of(given, "posx check")}
            try:
                found.append(Subject(kind, load_parts(parts, overrides)))
            except InputError as error:
                refusals[str(spec)] = error
    for name, refusal in refusals.items():
        if specs or not found:
            raise refusal
        warn(f"{name} is not checked: {refusal}")
    return found


def run_checks(subject: Subject, device: torch.device) -> Iterator[dict[str, Any]]:
    """Each result as it comes, since a check of a slow plug-in can take minutes."""
    if subject.kind == "task":
        checks = {
            name: partial(check, TaskSubject(subject.config)) for name, check in TASK_CHECKS.items()
        }
    else:
        checks = {name: partial(check_encoding, subject.config, device, name) for name in CHECKS}
    for name, check in checks.items():
        passed, detail = attempt(check)
        yield {subject.kind: subject.label, "check": name, "passed": passed, "detail": detail}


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
            Plugin.read(Path(expanded(str(name).strip()))).load(base)
            kinds.append(kind)
    return kinds or ["encoding"]
