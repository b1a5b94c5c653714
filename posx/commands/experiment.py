"""train, evaluate and sweep. Each makes its jobs, and `_carry_out` does the rest."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from posx import devices
from posx.commands import Words, several
from posx.commands.report import sweep_of
from posx.commands.runs import choose_runs
from posx.config.grid import Overrides
from posx.config.load import ConfigSource, OverrideSource, read_overrides
from posx.config.plugins import Unsound
from posx.config.run_config import Config
from posx.config.sections import ReportSettings, SlurmSettings
from posx.diagnostics.claims import require_sound
from posx.errors import FileError, InputError, PosxError, unwarned, warn
from posx.jobs import preflight, sbatch, state
from posx.jobs.execute import Failures, Place, execute
from posx.jobs.find_break import find_breaks
from posx.jobs.plan import Job, plan
from posx.jobs.progress import Event, Listener, showing_progress
from posx.jobs.slots import Resources
from posx.jobs.slurm import queued_runs
from posx.reports.build import kept_settings, refresh, select
from posx.reports.document import Document
from posx.reports.labels import what_differs
from posx.reports.rows import Row, to_frame
from posx.reports.runs import merge
from posx.reports.sources import requested_rows
from posx.reports.tables import headline
from posx.store.folders import Results
from posx.store.runs import stored_config
from posx.study import load_study, override_eval

if TYPE_CHECKING:
    from pandas import DataFrame

Lengths = int | str | Sequence[int | str] | None


@dataclass
class Outcome:
    rows: list[Row] = field(default_factory=list)
    failures: Failures = field(default_factory=dict)
    instead: list[dict[str, Any]] | None = None  # breaks or states, which stand in for the rows
    path: Path | None = None  # of the run that `train` made
    written: dict[Results, list[Path]] = field(default_factory=dict)  # each folder's report files

    def to_frame(self) -> "DataFrame":
        import pandas as pd

        for run, reason in self.failures.items():
            warn(f"{run} failed: {reason}")
        if self.instead is not None:
            return pd.DataFrame(self.instead)
        frame = to_frame(self.rows)
        return frame.assign(path=str(self.path)) if self.path else frame

    def document(self) -> Document:
        """All of its rows, under the names, order and baseline that their folder keeps."""
        with unwarned():
            first = next(iter(self.written), None)
            options = kept_settings(first) if first else ReportSettings()
            return select(merge(self.rows), options, {})

    def write_reports(self, folders: Sequence[Results | None], with_figures: bool) -> None:
        for results in dict.fromkeys(folders):
            if results and results.runs():
                document = refresh(results, with_figures)
                self.written[results] = document.written
                for problem in document.problems:
                    warn(problem)


@devices.pinned()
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
) -> Outcome:
    """Train one run. Returns its row at the training length, with the run's `path`."""
    resources = Resources(device, threads=threads)
    study = load_study(config, overrides, Path(out), trust_code)
    jobs = plan(study.cells, Results(Path(out)))
    if len(jobs) > 1:
        raise InputError(
            f"grid: this config has {len(jobs)} runs; use `posx sweep`, "
            "or pick one with --set, such as --set seed=1"
        )
    job = replace(jobs[0], requests=jobs[0].requests[:1])
    Results(Path(out)).check_usable()
    if job.folder.exists() and not force:
        job.folder.read_record()  # which says why, if it can't be read
    is_trained = not preflight.remaining(job, force).trains
    with showing_progress(progress, force) as show:

        def listener(event: Event) -> None:
            if event.kind != "failed":  # which is raised below
                show(event)

        if is_trained and not job.config.pretrained:
            listener(Event("note", job.name, "already trained; pass --force to train it again"))
        outcome = _carry_out([job], "here", resources, listener, study.report, force)
    for reason in outcome.failures.values():
        raise PosxError(reason)
    return replace(outcome, path=job.folder.path)


@devices.pinned()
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
    workers: int | None = None,
    threads: int | None = None,
    trust_code: bool = False,
    progress: bool | None = None,
) -> Outcome:
    """Score runs (by default the one trained last), and rewrite the tables.

    With `find_break`, a row gives a length that a run `holds_at`, and one that it `fails_at`.
    """
    resources = Resources(device, workers, threads=threads, stack=1)
    changes = _with_scoring(overrides, lengths, extend)
    folders = choose_runs(Path(out), several(runs), all_runs, several(where))
    with showing_progress(progress) as listener:
        asked = []
        unreadable = {}
        for folder in folders:
            try:
                with state.outdated_if_unsound(folder):
                    config = override_eval(stored_config(folder, trust_code), changes, trust_code)
                    require_sound(config, config.score_requests())
                asked.append(Job(config, config.score_requests(), folder, score_only=True))
            except (FileError, Unsound) as error:
                if len(folders) == 1:
                    raise
                unreadable[folder.path.name] = str(error)
                listener(Event("failed", folder.path.name, str(error)))
        _say_what_is_left_out([job.config for job in asked])
        jobs = asked
        if find_break:  # whose search adds no score to the tables but that at the training length
            jobs = [replace(job, requests=job.requests[:1]) for job in asked]
        outcome = _carry_out(jobs, _place_to_score(jobs, resources), resources, listener)
        if find_break:
            sound = [job for job in asked if job.name not in outcome.failures]
            is_capped = any(key == "eval.lengths" for key, _ in changes)
            outcome.instead, failures = find_breaks(sound, is_capped, resources, listener)
            outcome.failures |= failures
    outcome.failures |= unreadable
    outcome.write_reports([folder.results for folder in folders], with_figures=False)
    return outcome


@devices.pinned()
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
) -> Outcome:
    """Train and score a grid, and rewrite the tables.

    With `dry_run`, or on Slurm without `wait`, it returns each run's state in place of its rows.
    """
    resources = Resources(device, workers, runs_per_gpu, threads, stack)
    results = Results(Path(out))
    study = load_study(config, _with_scoring(overrides, lengths, extend), results.path, trust_code)
    jobs = plan(study.cells, results)
    _say_what_is_left_out(study.cells)
    if dry_run:
        return Outcome(instead=_states(jobs, results, force))
    if not wait and not slurm:
        raise InputError("only a sweep on Slurm can return without waiting")
    place: Place = study.slurm if slurm else "workers"
    with showing_progress(progress, force) as listener:
        outcome = _carry_out(jobs, place, resources, listener, study.report, force, wait)
    if wait:
        outcome.write_reports([results], figures)
        if outcome.rows and study.report and (study.report.where or study.report.best):
            own = refresh(results, figures, sweep_of(study, config, overrides))
            outcome.written[results] += own.written
    else:
        outcome.instead = _states(jobs, results)
    return outcome


def _carry_out(
    jobs: list[Job],
    place: Place,
    resources: Resources,
    listener: Listener,
    report: ReportSettings | None = None,
    force: bool = False,
    wait: bool = True,
) -> Outcome:
    """Nothing is written or discarded until every check has passed."""
    results = next((job.folder.results for job in jobs if not job.score_only), None)
    if results:
        results.check_usable()
    work = [preflight.remaining(job, force) for job in jobs]
    preflight.check_sound(work)
    preflight.check_plugins(jobs)
    if isinstance(place, SlurmSettings):  # whose nodes are not like this machine
        sbatch.check_available()
        if force:
            sbatch.check_accepted(place, resources)
    else:
        cores = min(resources.workers or len(jobs), devices.usable_cores()) or 1
        preflight.check_cost(work, devices.choose_device(resources.device), cores, listener)
    if force:
        state.discard(job.folder for job in jobs)
    if results:
        results.keep_report_settings(report)
        if len(jobs) == 1:
            results.mark_latest(jobs[0].name)

    outcome = Outcome(failures=execute(jobs, place, resources, _described(listener, jobs), wait))
    for job in jobs:
        with suppress(FileError):  # named already, as this run's failure
            if job.folder.exists():
                reason = outcome.failures.get(job.name, "")
                outcome.rows += requested_rows(job.folder, job.requests, reason)
    for row in outcome.rows:
        if row.status == "nonfinite" and row.run not in outcome.failures:
            outcome.failures[row.run] = str(row.reason)
            listener(Event("note", row.run, str(row.reason)))
    return outcome


def _place_to_score(jobs: list[Job], resources: Resources) -> Place:
    """A worker takes seconds to start, and knows a run by its name, which copies share."""
    unscored = [job for job in jobs if job.status().state != "done"]
    has_copies = len({job.name for job in jobs}) < len(jobs)
    return "here" if len(unscored) < 2 or resources.workers == 1 or has_copies else "workers"


def _with_scoring(overrides: OverrideSource, lengths: Lengths, extend: object) -> Overrides:
    keys = {"eval.lengths": lengths, "eval.extend": extend}
    given = {key: value for key, value in keys.items() if value is not None}
    return read_overrides(overrides) + read_overrides(given)


def _say_what_is_left_out(configs: list[Config]) -> None:
    for note in dict.fromkeys(note for config in configs for note in config.left_out()):
        warn(note)


def _states(jobs: list[Job], results: Results, force: bool = False) -> list[dict[str, Any]]:
    """The state of each run, and the estimated cost of the rest. Writes nothing."""
    queued = queued_runs(results)
    states = []
    for job in jobs:
        status = job.status()
        entry: dict[str, Any] = {"run": job.name, "state": status.state, "detail": status.reason}
        if job.name in queued and status.state not in ("done", "diverged"):
            entry |= {"state": "queued", "detail": queued[job.name]}
        if force and job.folder.exists():
            entry["detail"] = "--force would discard it"
        work = preflight.remaining(job, force)
        states.append({**entry, "core_seconds": round(work.core_seconds), "bytes": work.bytes})
    return states


def verdict_on(row: Row) -> str:
    """The end of a line about a run's score at its training length."""
    return {True: ", solved", False: ", NOT solved", None: ""}[row.solved]


def _described(listener: Listener, jobs: list[Job]) -> Listener:
    """Adds what sets a run apart to its events, and its score to the event that it is done."""
    by_name = {job.name: job for job in jobs}
    runs = [(job.config.to_dict(), job.config.code) for job in jobs]
    differs = dict(zip((job.name for job in jobs), what_differs(runs), strict=True))

    def relay(event: Event) -> None:
        if event.kind == "done":
            job = by_name[event.run]
            with suppress(FileError):
                (row,) = requested_rows(job.folder, job.requests[:1])
                if row.status == "ok":
                    event = replace(event, text=f"{headline(row)} at {row.length}{verdict_on(row)}")
        listener(replace(event, differs=differs.get(event.run, "")))

    return relay
