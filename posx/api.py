"""The Python interface: a function for each command, which returns what its --json prints.

As in the command line, each function imports the rest of posx only when it runs, so that `report`
works without torch.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import index
from pathlib import Path
from typing import TYPE_CHECKING, Any

from posx.errors import warn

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
    from posx.jobs.progress import showing_progress
    from posx.jobs.slots import Resources
    from posx.reports.data.io import to_frame

    resources = Resources(device, threads=threads)
    with showing_progress(progress, force) as listener:
        folder, row = experiment.train(
            config, overrides, Path(out), resources, listener, force=force, trust_code=trust_code
        )
    return to_frame([row]).assign(path=str(folder.path))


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
    from posx.commands import experiment, results
    from posx.jobs.progress import showing_progress

    folders = results.choose_runs(Path(out), _several(runs), all_runs, _several(where))
    changes = _with_scoring(overrides, lengths, extend)
    with showing_progress(progress) as listener:
        outcome = experiment.evaluate(
            folders, changes, device, listener, find_break=find_break, trust_code=trust_code
        )
    return _frame_of(outcome, outcome.breaks if find_break else None)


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
    from posx.commands import experiment
    from posx.jobs.progress import showing_progress
    from posx.jobs.slots import Resources

    with showing_progress(progress, force) as listener:
        outcome = experiment.sweep(
            config,
            _with_scoring(overrides, lengths, extend),
            Path(out),
            Resources(device, workers, runs_per_gpu, threads, stack),
            listener,
            dry_run=dry_run,
            force=force,
            on_slurm=slurm,
            wait=wait,
            with_figures=figures,
            trust_code=trust_code,
        )
    return _frame_of(outcome, outcome.states)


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

    asked: dict[str, Any] = {"where": _several(where), "best": best, "baseline": baseline, "x": x}
    asked |= {"metrics": _several(metrics), "intervals": intervals, "tensorboard": tensorboard}
    view = results.view_of(sources, Path(out), asked, config, overrides, trust_code)
    return pd.DataFrame(results.report(view, figures).summary())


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
    from posx.commands import results

    asked = {"where": _several(where), "best": best, "x": x, "intervals": intervals}
    asked["metrics"] = _several(metrics)
    return results.figures(
        results.view_of(sources, Path(out), asked, config, overrides, trust_code)
    )


def runs(where: Words = (), *, out: str | Path = "results") -> DataFrame:
    """A row for each run: its `state`, `score`, cost, and the settings in which it `differs`."""
    import pandas as pd

    from posx.commands import results

    return pd.DataFrame(results.runs(Path(out), _several(where)))


def remove(
    runs: str | Path | Sequence[str | Path] = (),
    *,
    failed: bool = False,
    where: Words = (),
    out: str | Path = "results",
) -> list[str]:
    """Delete runs, without asking, and return their names."""
    from posx.commands import results

    folders = results.runs_to_remove(Path(out), _several(runs), failed, _several(where))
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
    coordinates: bool = False,
) -> list[dict[str, list[int]]]:
    """A task's test examples, each with its `tokens` and `targets`.

    `coordinates` adds the `columns` and `segments` into which the task's separators cut them.
    """
    from posx.commands import explore

    return explore.sample(task, length, count, seed, overrides, coordinates).examples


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
    from posx.commands import explore

    return explore.show(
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


def check(
    encodings: Spec | Sequence[Spec] = (), overrides: OverrideSource = None, *, device: str = "auto"
) -> DataFrame:
    """Test encodings or tasks, by default each built-in encoding. A row is one check."""
    import pandas as pd

    from posx.commands import explore

    return pd.DataFrame(explore.check(_several(encodings), overrides, device))


def load_run(
    path: str | Path, *, out: str | Path = "results", device: str = "cpu", trust_code: bool = False
) -> Run:
    """A trained run, with its `config`, `model`, `name`, `path` and `predict`."""
    from posx.commands import explore

    return explore.load_run(path, Path(out), device, trust_code)


def build_encoding(
    spec: Spec,
    width: int,
    heads: int,
    layers: int,
    train_length: int,
    *,
    seed: int = 0,
    max_position: int | None = None,
    separators: Sequence[int] = (),
) -> Encoding:
    """The encoding that a config's `encoding:` value names, as it starts a run of this seed."""
    from posx.config.components import encoding_from
    from posx.model.build import new_encoding

    component, sizes = encoding_from(
        spec,
        width=index(width),
        heads=index(heads),
        layers=index(layers),
        train_length=index(train_length),
        max_position=max_position,
        separators=separators,
    )
    return new_encoding(component, sizes, seed)


def _several(value: Any) -> list[Any]:
    return [value] if isinstance(value, str | Path | Mapping | type) else list(value)


def _with_scoring(overrides: OverrideSource, lengths: Lengths, extend: object) -> Overrides:
    from posx.config.load import read_overrides

    keys = {"eval.lengths": lengths, "eval.extend": extend}
    given = {key: value for key, value in keys.items() if value is not None}
    return read_overrides(overrides) + read_overrides(given)


def _frame_of(outcome: Outcome, instead: list[dict[str, Any]] | None) -> DataFrame:
    import pandas as pd

    from posx.reports.data.io import to_frame

    for run, reason in outcome.failures.items():
        warn(f"{run} failed: {reason}")
    return to_frame(outcome.rows) if instead is None else pd.DataFrame(instead)
