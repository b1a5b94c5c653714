"""The Python interface: a function for each command, which returns what its --json prints.

As in the command line, each function imports the rest of posx only when it runs, so that `report`
works without torch.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from operator import index
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from posx.errors import warn
from posx.jobs.events import ignore
from posx.store.folders import Results

if TYPE_CHECKING:
    from pandas import DataFrame

    from posx.config.grid import Overrides
    from posx.config.study import ConfigSource, OverrideSource
    from posx.encodings.base import Encoding
    from posx.jobs.commands import Outcome
    from posx.store.runs import Run

Lengths = int | str | Sequence[int | str] | None
Spec = str | Path | Mapping[str, Any]  # an encoding or a task, as a config names it

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _uses_torch(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """The result is the same whatever the caller has set in torch, which is left as it was."""

    @wraps(function)
    def pinned(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        from posx import torch_state

        with torch_state.pinned():
            return function(*arguments, **keywords)

    return pinned


@_uses_torch
def train(
    config: ConfigSource,
    overrides: OverrideSource = None,
    *,
    out: str | Path = "results",
    device: str = "auto",
    threads: int | None = None,
    force: bool = False,
    trust_code: bool = False,
) -> DataFrame:
    """Train one run. Returns its row at the training length, with the run's `path`."""
    from posx.config.study import load_study
    from posx.jobs import commands
    from posx.jobs.slots import Resources
    from posx.reports.rows import to_frame

    study, resources = load_study(config, overrides, trust_code), Resources(device, threads=threads)
    folder, row = commands.train(study, Results(Path(out)), resources, force, ignore)
    return to_frame([row]).assign(path=str(folder.path))


@_uses_torch
def evaluate(
    runs: str | Path | Sequence[str | Path] = (),
    lengths: Lengths = None,
    overrides: OverrideSource = None,
    *,
    extend: str | Sequence[str] | None = None,
    all_runs: bool = False,
    out: str | Path = "results",
    device: str = "auto",
    trust_code: bool = False,
) -> DataFrame:
    """Score runs (by default the one trained last), and rewrite the tables."""
    from posx.jobs import commands

    folders = commands.choose_runs(Results(Path(out)), _several(runs), all_runs)
    changes = _with_scoring(overrides, lengths, extend)
    return _rows_of(commands.evaluate(folders, changes, device, trust_code, ignore))


@_uses_torch
def sweep(
    config: ConfigSource = "sweep.yaml",
    overrides: OverrideSource = None,
    *,
    lengths: Lengths = None,
    extend: str | Sequence[str] | None = None,
    out: str | Path = "results",
    device: str = "auto",
    workers: int | None = None,
    runs_per_gpu: int | None = None,
    threads: int | None = None,
    stack: int | None = None,
    dry_run: bool = False,
    force: bool = False,
    figures: bool = False,
    slurm: bool = False,
    wait: bool = True,
    trust_code: bool = False,
) -> DataFrame:
    """Train and score a grid, and rewrite the tables.

    With `dry_run`, or on Slurm without `wait`, it returns each run's state in place of its rows.
    """
    import pandas as pd

    from posx.config.study import load_study
    from posx.jobs import commands
    from posx.jobs.slots import Resources

    study = load_study(config, _with_scoring(overrides, lengths, extend), trust_code)
    results, resources = (
        Results(Path(out)),
        Resources(device, workers, runs_per_gpu, threads, stack),
    )
    if not dry_run:
        how = {"force": force, "on_slurm": slurm, "wait": wait, "with_figures": figures}
        rows = _rows_of(commands.sweep(study, results, resources, ignore, **how))
        if wait:
            return rows
    return pd.DataFrame(commands.sweep_state(study, results, force and dry_run))


def report(
    *sources: str | Path,
    out: str | Path = "results",
    where: str | Sequence[str] = (),
    config: ConfigSource | None = None,
    overrides: OverrideSource = None,
    best: str | None = None,
    baseline: str | None = None,
    figures: bool = True,
    trust_code: bool = False,
) -> DataFrame:
    """Write the report. Returns a row for each mean: its interval, seeds and any difference."""
    import pandas as pd

    from posx.jobs import reporting

    document = reporting.report(
        [Path(source) for source in sources],
        Path(out),
        where=_several(where),
        config=config,
        overrides=overrides,
        best=best,
        baseline=baseline,
        with_figures=figures,
        trust_code=trust_code,
    )
    return pd.DataFrame(document.summary())


def init(folder: str | Path = ".") -> dict[str, list[str]]:
    """Write the presets and a Makefile for a new study. Returns the files `written` and `kept`."""
    from posx.store.scaffold import create_study

    return create_study(Path(folder))


def catalogue() -> dict[str, list[dict[str, Any]]]:
    """The `encodings`, `tasks` and `presets` that `posx list` shows."""
    from posx.diagnostics.catalogue import catalogue

    return catalogue()


def sample(
    task: Spec = "copy",
    length: int | str = 32,
    overrides: OverrideSource = None,
    *,
    count: int = 1,
    seed: int = 0,
) -> list[dict[str, list[int]]]:
    """A task's test examples, each with its `tokens` and `targets`."""
    from posx.diagnostics import samples

    return samples.sample(task, length, count, seed, overrides).examples


@_uses_torch
def show(
    subject: str | Path,
    overrides: OverrideSource = None,
    *,
    length: int | str | None = None,
    width: int | None = None,
    positions: Sequence[int] | None = None,
    shift: int | None = None,
    out: str | Path = "results",
    device: str = "auto",
    trust_code: bool = False,
) -> dict[str, Any]:
    """Draw an encoding, or find out why a run fails. Returns the measurements and the `files`."""
    from posx.diagnostics.show import show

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


@_uses_torch
def check(
    encodings: Spec | Sequence[Spec] = (), overrides: OverrideSource = None, *, device: str = "auto"
) -> DataFrame:
    """Test that encodings keep the contract, by default all built-in ones. A row is one check."""
    import pandas as pd

    from posx.devices import choose_device
    from posx.diagnostics.checks import run_checks, subjects

    configs, chosen = subjects(_several(encodings), overrides), choose_device(device)
    return pd.DataFrame([vars(found) for config in configs for found in run_checks(config, chosen)])


@_uses_torch
def load_run(path: str | Path, *, device: str = "cpu", trust_code: bool = False) -> Run:
    """A trained run, with its `config`, `model`, `name` and `path`."""
    from posx.devices import choose_device
    from posx.store.runs import open_run, stored_config

    folder = Results(Path("results")).find(path)
    return open_run(folder, stored_config(folder, trust_code), choose_device(device))


def build_encoding(
    spec: Spec,
    width: int,
    heads: int,
    layers: int,
    train_length: int,
    *,
    seed: int = 0,
    max_position: int | None = None,
) -> Encoding:
    """The encoding that a config's `encoding:` value names, as it starts a run of this seed."""
    from posx.config.components import fit_encoding, read_component
    from posx.config.plugins import Plugin
    from posx.config.tree import Node
    from posx.model.building import new_encoding

    plain = Node.of(spec, "build_encoding").plain()
    component, sizes = fit_encoding(
        read_component("encoding", plain, lambda _, name: Plugin.read(Path(name))),
        width=index(width),
        heads=index(heads),
        layers=index(layers),
        train_length=index(train_length),
        max_position=max_position,
    )
    return new_encoding(component, sizes, seed)


def _several(value: Any) -> list[Any]:
    return [value] if isinstance(value, str | Path | Mapping) else list(value)


def _with_scoring(overrides: OverrideSource, lengths: Lengths, extend: object) -> Overrides:
    from posx.config.study import read_overrides

    keys = {"eval.lengths": lengths, "eval.extend": extend}
    given = {key: value for key, value in keys.items() if value is not None}
    return read_overrides(overrides) + read_overrides(given)


def _rows_of(outcome: Outcome) -> DataFrame:
    from posx.reports.rows import to_frame

    for run, reason in outcome.failures.items():
        warn(f"{run} failed: {reason}")
    return to_frame(outcome.rows)
