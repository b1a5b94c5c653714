"""The Python interface. train, evaluate and sweep return the rows that their commands do."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from posx import devices, experiments
from posx.building import Run, new_encoding, open_run, stored_config
from posx.config.components import fit_encoding, read_component
from posx.config.loader import ConfigSource, OverrideSource, load_study, read_overrides
from posx.encodings.base import Encoding
from posx.errors import warn
from posx.events import ignore
from posx.plugins import Plugin
from posx.reports import refresh
from posx.reports.rows import to_frame
from posx.runs import Results
from posx.sweeps.slots import Resources

if TYPE_CHECKING:
    from pandas import DataFrame


def build_encoding(
    spec: str | Mapping[str, Any],
    width: int,
    heads: int,
    layers: int,
    train_length: int,
    *,
    seed: int = 0,
    max_position: int | None = None,
) -> Encoding:
    """The encoding that a config's `encoding:` value names, as it starts a run of this seed."""
    component = read_component(
        "encoding",
        dict(spec) if isinstance(spec, Mapping) else str(spec),
        lambda _, name: Plugin.read(Path(name)),
    )
    component, sizes = fit_encoding(
        component,
        width=width,
        heads=heads,
        layers=layers,
        train_length=train_length,
        max_position=max_position,
    )
    return new_encoding(component, sizes, seed)


def load_run(path: str | Path, *, device: str = "cpu", trust_code: bool = False) -> Run:
    """A trained run, with its `config`, `model`, `name` and `path`."""
    folder = Results(Path("results")).find(path)
    return open_run(folder, stored_config(folder, trust_code), devices.choose_device(device))


def train(
    config: ConfigSource,
    overrides: OverrideSource = None,
    *,
    out: str | Path = "results",
    device: str = "auto",
    threads: int | None = None,
    force: bool = False,
    trust_code: bool = False,
) -> "DataFrame":
    """Train one run. Returns its row at the training length, with the run's `path`."""
    study = load_study(config, overrides, trust_code)
    resources = Resources(device, threads=threads)
    folder, row = experiments.train(study, Results(Path(out)), resources, force, ignore)
    return to_frame([row]).assign(path=str(folder.path))


def evaluate(
    runs: str | Path | Sequence[str | Path] = (),
    lengths: int | str | Sequence[int | str] | None = None,
    overrides: OverrideSource = None,
    *,
    out: str | Path = "results",
    device: str = "auto",
    trust_code: bool = False,
) -> "DataFrame":
    """Score runs (by default the one trained last), and rewrite the tables."""
    results = Results(Path(out))
    references = [runs] if isinstance(runs, str | Path) else list(runs)
    changes = read_overrides(overrides)
    if lengths is not None:
        changes += read_overrides({"eval.lengths": lengths})
    folders = experiments.choose_runs(results, references, every=False)
    outcome = experiments.evaluate(folders, changes, device, trust_code, ignore)
    for owner in {folder.results for folder in folders if folder.results}:
        refresh(owner)
    return _rows_of(outcome)


def sweep(
    config: ConfigSource = "sweep.yaml",
    overrides: OverrideSource = None,
    *,
    out: str | Path = "results",
    device: str = "auto",
    workers: int | None = None,
    runs_per_gpu: int | None = None,
    threads: int | None = None,
    force: bool = False,
    trust_code: bool = False,
) -> "DataFrame":
    """Train and score a grid on this machine, and rewrite the tables."""
    study, results = load_study(config, overrides, trust_code), Results(Path(out))
    resources = Resources(device, workers, runs_per_gpu, threads)
    outcome = experiments.sweep(study, results, resources, ignore, force=force)
    refresh(results)
    return _rows_of(outcome)


def _rows_of(outcome: experiments.Outcome) -> "DataFrame":
    for run, reason in outcome.failures.items():
        warn(f"{run} failed: {reason}")
    return to_frame(outcome.rows)
