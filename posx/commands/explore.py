"""list, sample, check, show and predict: the commands that train nothing."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.nn.functional as F

from posx import devices
from posx.config.load import OverrideSource, load_parts, read_length
from posx.config.parse import Node
from posx.config.presets import preset_files
from posx.diagnostics.checks.subjects import run_checks, subjects
from posx.encodings import ENCODINGS
from posx.encodings.base import Encoding
from posx.encodings.structure import coordinates
from posx.errors import InputError
from posx.store.folders import Results
from posx.store.runs import Run, open_run, stored_config
from posx.tasks import TASKS
from posx.tasks.base import UNSCORED, Task
from posx.training.batches import held_out_batch, testing

_MOST_TOKENS = 2**26


def catalogue() -> dict[str, list[dict[str, Any]]]:
    encodings = [
        {
            "name": name,
            "point": cls.point,
            "cell": cls.point and _quadrant(cls.relative, cls.learned),
            "options": [
                k for k in cls.Options.model_fields if k not in Encoding.Options.model_fields
            ],
            "extend": list(cls.extensions),
            "summary": _summary(cls),
            "paper": cls.paper,
        }
        for name, cls in ENCODINGS.items()
    ]
    tasks = [
        {"name": name, "options": list(cls.Options.model_fields), "summary": _summary(cls)}
        for name, cls in TASKS.items()
    ]
    presets = [
        {"name": path.name, "summary": path.read_text("utf-8").splitlines()[0].lstrip("# ")}
        for path in preset_files()
    ]
    return {"encodings": encodings, "tasks": tasks, "presets": presets}


def _quadrant(relative: bool, learned: bool) -> str:
    return f"{'relative' if relative else 'absolute'}, {'learned' if learned else 'fixed'}"


def _summary(cls: type) -> str:
    return (inspect.getdoc(cls) or "").splitlines()[0]


@dataclass(frozen=True)
class Samples:
    task: Task
    examples: list[dict[str, list[int]]]  # `tokens` and `targets`, and any `columns` and `segments`


@devices.pinned()
def sample(
    task: object,
    length: int | str,
    count: int,
    seed: int,
    overrides: OverrideSource,
    with_coordinates: bool,
) -> Samples:
    """The first examples of the test at this length, with the targets that count."""
    size = read_length(length, train_length=64)
    if not 0 < count * size <= _MOST_TOKENS:
        raise InputError(f"--count {count}: from 1 example to {_MOST_TOKENS:,} tokens in all")
    parts = {
        "task": Node.of(task, f"--task {task}"),
        "train.length": Node(size, f"--length {length}"),
    }
    config = load_parts(parts, overrides)
    built = config.build_task()
    batch = held_out_batch(config, built, size, testing(seed), count)
    counted = batch.targets[:, -(built.fixed_targets or size) :]
    targets = F.pad(counted, (size - counted.shape[1], 0), value=UNSCORED)
    fields = {"tokens": batch.tokens, "targets": targets}
    if with_coordinates:
        fields["columns"], fields["segments"], _ = coordinates(batch.tokens, built.separators)
    examples = [{key: rows[n].tolist() for key, rows in fields.items()} for n in range(count)]
    return Samples(built, examples)


@devices.pinned()
def check(
    specs: Sequence[object],
    overrides: OverrideSource,
    device_name: str,
    on_finding: Callable[[dict[str, Any]], None] = lambda _: None,
) -> list[dict[str, Any]]:
    device, findings = devices.choose_device(device_name), []
    for subject in subjects(specs, overrides):
        for finding in run_checks(subject, device):
            on_finding(finding)
            findings.append(finding)
    return findings


@devices.pinned()
def show(subject: str, out: Path, **options: Any) -> dict[str, Any]:
    from posx.diagnostics.show import show  # which imports matplotlib

    return show(subject, out, **options)


@devices.pinned()
def load_run(reference: str | Path, out: Path, device_name: str, trust_code: bool) -> Run:
    folder = Results(out).find(reference)
    return open_run(folder, stored_config(folder, trust_code), devices.choose_device(device_name))
