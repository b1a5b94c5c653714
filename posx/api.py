"""The Python interface: a function for each command, which returns what its --json prints.

As in the command line, each function imports the rest of posx only when it runs, so that `report`
works without torch.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from operator import index
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from posx.errors import warn
from posx.jobs.progress import Listener, ignore
from posx.store.folders import Results

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

    from posx.commands.experiment import Outcome
    from posx.config.grid import Overrides
    from posx.config.load import ConfigSource, OverrideSource
    from posx.encodings.base import Encoding
    from posx.store.runs import Run

Lengths = int | str | Sequence[int | str] | None
Words = str | Sequence[str]
Spec = str | Path | type | Mapping[str, Any]  # an encoding or a task, as a config names it

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _uses_torch(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """The result is the same whatever the caller has set in torch, which is left as it was."""

    @wraps(function)
    def pinned(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        from posx import devices

        with devices.pinned():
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
    progress: bool | None = None,
) -> DataFrame:
    """Train one run. Returns its row at the training length, with the run's `path`."""
    from posx.commands import experiment
    from posx.jobs.slots import Resources
    from posx.reports.data.io import to_frame

    results, resources = Results(Path(out)), Resources(device, threads=threads)
    study = experiment.read_study(config, overrides, results, trust_code)
    with _listening(progress, force) as listener:
        folder, row = experiment.train(study, results, resources, force, listener)
    return to_frame([row]).assign(path=str(folder.path))


@_uses_torch
def evaluate(
    runs: str | Path | Sequence[str | Path] = (),
    lengths: Lengths = None,
    overrides: OverrideSource = None,
    *,
    extend: str | Sequence[str] | None = None,
    all_runs: bool = False,
    where: Words = (),
    find_break: bool = False,
    out: str | Path = "results",
    device: str = "auto",
    trust_code: bool = False,
    progress: bool | None = None,
) -> DataFrame:
    """Score runs (by default the one trained last), and rewrite the tables.

    With `find_break`, a row gives a length that a run `holds_at`, and one that it `fails_at`.
    """
    import pandas as pd

    from posx.commands import experiment, results

    folders = results.choose_runs(Results(Path(out)), _several(runs), all_runs, _several(where))
    changes = _with_scoring(overrides, lengths, extend)
    with _listening(progress) as listener:
        outcome = experiment.evaluate(folders, changes, device, trust_code, listener, find_break)
    rows = _rows_of(outcome)
    return pd.DataFrame(outcome.breaks) if find_break else rows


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
    progress: bool | None = None,
) -> DataFrame:
    """Train and score a grid, and rewrite the tables.

    With `dry_run`, or on Slurm without `wait`, it returns each run's state in place of its rows.
    """
    import pandas as pd

    from posx.commands import experiment
    from posx.jobs.slots import Resources

    results, changes = Results(Path(out)), _with_scoring(overrides, lengths, extend)
    study = experiment.read_study(config, changes, results, trust_code)
    resources = Resources(device, workers, runs_per_gpu, threads, stack)
    if not dry_run:
        how = {"force": force, "on_slurm": slurm, "wait": wait, "with_figures": figures}
        with _listening(progress, force) as listener:
            rows = _rows_of(experiment.sweep(study, results, resources, listener, **how))
        if wait:
            return rows
    return pd.DataFrame(experiment.sweep_state(study, results, force and dry_run))


def report(
    *sources: str | Path,
    out: str | Path = "results",
    where: str | Sequence[str] = (),
    config: ConfigSource | None = None,
    overrides: OverrideSource = None,
    best: str | None = None,
    baseline: str | None = None,
    metrics: Words = (),
    x: str | None = None,
    intervals: bool = False,
    tensorboard: bool = False,
    figures: bool = True,
    trust_code: bool = False,
) -> DataFrame:
    """Write the report. Returns a row for each mean: its interval, seeds and any difference."""
    import pandas as pd

    from posx.commands import results

    look = {"where": _several(where), "best": best, "baseline": baseline, "x": x}
    asked = {
        **look,
        "metrics": _several(metrics),
        "intervals": intervals,
        "tensorboard": tensorboard,
    }
    paths = [Path(source) for source in sources]
    document = results.report(paths, Path(out), asked, config, overrides, trust_code, figures)
    return pd.DataFrame(document.summary())


def figures(
    *sources: str | Path,
    out: str | Path = "results",
    where: Words = (),
    config: ConfigSource | None = None,
    overrides: OverrideSource = None,
    best: str | None = None,
    metrics: Words = (),
    x: str | None = None,
    intervals: bool = False,
    trust_code: bool = False,
) -> dict[str, Figure]:
    """The report's figures, to restyle and save, by the names of their files. Writes nothing."""
    from posx.commands.results import view_of
    from posx.reports import read_report
    from posx.reports.plots.figures import draw

    asked = {"where": _several(where), "best": best, "x": x, "intervals": intervals}
    paths, asked["metrics"] = [Path(source) for source in sources], _several(metrics)
    view = view_of(paths, Path(out), asked, config, overrides, trust_code)
    return {
        name: found.figure for name, found in draw(*read_report(paths, Path(out), view)).items()
    }


def runs(where: Words = (), *, out: str | Path = "results") -> DataFrame:
    """A row for each run: its `state`, `score`, cost, and the settings in which it `differs`."""
    import pandas as pd

    from posx.reports.data.select_runs import list_runs

    return pd.DataFrame(list_runs(Results(Path(out)), _several(where)))


def remove(
    runs: str | Path | Sequence[str | Path] = (),
    *,
    failed: bool = False,
    where: Words = (),
    out: str | Path = "results",
) -> list[str]:
    """Delete runs, without asking, and return their names."""
    from posx.commands import results

    folders = results.runs_to_remove(Results(Path(out)), _several(runs), failed, _several(where))
    results.remove(folders)
    return [folder.path.name for folder in folders]


def schema() -> dict[str, Any]:
    """The JSON Schema of a config."""
    from posx.config.json_schema import config_schema

    return config_schema()


def init(folder: str | Path = ".") -> dict[str, list[str]]:
    """Write the presets and a Makefile for a new study. Returns the files `written` and `kept`."""
    from posx.commands.scaffold import create_study

    return create_study(Path(folder))


def catalogue() -> dict[str, list[dict[str, Any]]]:
    """The `encodings`, `tasks` and `presets` that `posx list` shows."""
    from posx.commands.explore import catalogue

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
    from posx.commands import explore

    return explore.sample(task, length, count, seed, overrides).examples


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
    """Test encodings or tasks, by default each built-in encoding. A row is one check."""
    import pandas as pd

    from posx.devices import choose_device
    from posx.diagnostics.checks.subjects import run_checks, subjects

    tested, chosen = subjects(_several(encodings), overrides), choose_device(device)
    return pd.DataFrame([found for subject in tested for found in run_checks(subject, chosen)])


@_uses_torch
def load_run(
    path: str | Path, *, out: str | Path = "results", device: str = "cpu", trust_code: bool = False
) -> Run:
    """A trained run, with its `config`, `model`, `name`, `path` and `predict`."""
    from posx.devices import choose_device
    from posx.store.runs import open_run, stored_config

    folder = Results(Path(out)).find(path)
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
    from posx.config.parse import Node
    from posx.config.plugins import Plugin
    from posx.model.build import new_encoding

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


def _listening(progress: bool | None, forced: bool = False) -> AbstractContextManager[Listener]:
    """By default, progress is shown where someone is watching: at a terminal or in a notebook."""
    if progress is None:
        progress = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    if not progress:
        return nullcontext(ignore)
    from posx.jobs.progress import showing_progress

    return showing_progress(forced)


def _several(value: Any) -> list[Any]:
    return [value] if isinstance(value, str | Path | Mapping | type) else list(value)


def _with_scoring(overrides: OverrideSource, lengths: Lengths, extend: object) -> Overrides:
    from posx.config.load import read_overrides

    keys = {"eval.lengths": lengths, "eval.extend": extend}
    given = {key: value for key, value in keys.items() if value is not None}
    return read_overrides(overrides) + read_overrides(given)


def _rows_of(outcome: Outcome) -> DataFrame:
    from posx.reports.data.io import to_frame

    for run, reason in outcome.failures.items():
        warn(f"{run} failed: {reason}")
    return to_frame(outcome.rows)
