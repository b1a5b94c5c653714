"""The commands that train nothing and read no table."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from operator import index
from pathlib import Path
from typing import Any

import torch.nn.functional as F

from posx import devices
from posx.commands import several
from posx.config.components import encoding_from
from posx.config.evaluation import read_length
from posx.config.json_schema import config_schema
from posx.config.load import OverrideSource, preset_files
from posx.config.parse import Node
from posx.diagnostics.check import run_checks, targets
from posx.diagnostics.claims import require_sound
from posx.encodings import ENCODINGS
from posx.encodings.base import Encoding, classes_above
from posx.encodings.methods import METHODS, target_of
from posx.encodings.positions import coordinates as coordinates_of
from posx.errors import InputError
from posx.model.build import new_encoding
from posx.store.folders import Results
from posx.store.runs import Run, open_run, stored_config
from posx.study import load_parts
from posx.tasks import TASKS
from posx.tasks.base import UNSCORED, Task
from posx.training.batches import held_out_batch, testing

Spec = str | Path | type | Mapping[str, Any]  # an encoding or a task, as a config names it

_MOST_TOKENS = 2**26


def schema() -> dict[str, Any]:
    """The JSON Schema of a config."""
    return config_schema()


def catalogue() -> dict[str, list[dict[str, Any]]]:
    """The `encodings`, `tasks` and `presets` that `posx list` shows."""
    encodings = [
        {
            "name": name,
            "point": cls.point,
            "cell": cls.point and _quadrant(cls.relative, cls.learned),
            "options": [
                k for k in cls.Options.model_fields if k not in Encoding.Options.model_fields
            ],
            "extend": _methods_for(cls),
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


def _methods_for(cls: type) -> list[str]:
    """Apart from those that go with any encoding."""
    targets = {name: target_of(method) for name, method in METHODS.items()}
    return [name for name, kind in targets.items() if kind in classes_above(cls)]


def _quadrant(relative: bool, learned: bool) -> str:
    return f"{'relative' if relative else 'absolute'}, {'learned' if learned else 'fixed'}"


def _summary(cls: type) -> str:
    return (inspect.getdoc(cls) or "").splitlines()[0]


class Samples(list[dict[str, list[int]]]):
    task: Task  # which can spell their tokens


@devices.pinned()
def sample(
    task: Spec = "copy",
    length: int | str = 32,
    overrides: OverrideSource = None,
    *,
    count: int = 1,
    seed: int = 0,
    coordinates: bool = False,
) -> Samples:
    """A task's test examples, each with its `tokens` and the `targets` that count.

    `coordinates` adds the `columns` and `segments` into which the task's separators cut them.
    """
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
    if coordinates:
        columns, segments, _ = coordinates_of(batch.tokens, built.separators)
        fields |= {"columns": columns, "segments": segments}
    samples = Samples({key: rows[n].tolist() for key, rows in fields.items()} for n in range(count))
    samples.task = built
    return samples


def check(
    encodings: Spec | Sequence[Spec] = (), overrides: OverrideSource = None, *, device: str = "auto"
) -> Iterator[dict[str, Any]]:
    """Test encodings, methods or tasks, by default each built-in encoding. A row is one check."""
    with devices.pinned():
        chosen = devices.choose_device(device)
        for target in targets(several(encodings), overrides):
            yield from run_checks(target, chosen)


@devices.pinned()
def load_run(
    path: str | Path, *, out: str | Path = "results", device: str = "cpu", trust_code: bool = False
) -> Run:
    """A trained run, with its `config`, `model`, `name`, `path` and `predict`."""
    folder = Results(Path(out)).find(path)
    config = stored_config(folder, trust_code)
    require_sound(config)
    return open_run(folder, config, devices.choose_device(device))


def build_encoding(
    spec: Spec,
    width: int,
    heads: int,
    layers: int,
    train_length: int,
    *,
    seed: int = 0,
    head_width: int | None = None,
    max_position: int | None = None,
    separators: Sequence[int] = (),
) -> Encoding:
    """The encoding that a config's `encoding:` value names, as it starts a run of this seed."""
    component, sizes = encoding_from(
        spec,
        width=index(width),
        heads=index(heads),
        layers=index(layers),
        train_length=index(train_length),
        head_width=head_width,
        max_position=max_position,
        separators=separators,
    )
    return new_encoding(component, sizes, seed)


@devices.pinned()
def show(
    subject: str | Path,
    overrides: OverrideSource = None,
    *,
    length: int | str | None = None,
    width: int | None = None,
    positions: Sequence[int | str] | None = None,
    shift: int | None = None,
    out: str | Path = "results",
    device: str = "auto",
    trust_code: bool = False,
) -> dict[str, Any]:
    """Draw an encoding, or find out why a run fails. Returns the measurements and the `files`."""
    from posx.diagnostics.show import show  # which imports matplotlib

    return show(
        str(subject),
        Path(out),
        length=length,
        width=width,
        positions=positions,
        shift=shift,
        overrides=overrides,
        device=device,
        trust_code=trust_code,
    )
