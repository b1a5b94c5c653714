"""Every change to a run's files, which only the holder of its lock can make."""

import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from posx.config.methods import split_name
from posx.config.plugins import RUN_RECORD, Plugin, Unsound, describe_error
from posx.config.pretrained import ModelCard
from posx.config.run_config import Config
from posx.errors import Diverged, FileError, PosxError, warn
from posx.jobs.plan import Job
from posx.store import files, tensors
from posx.store.files import Busy
from posx.store.folders import RunFolder, Status, plugin_paths
from posx.store.migrate import NewerFormat
from posx.store.records import FORMAT_VERSION, Failure, Provenance, RunRecord, Score, Trained
from posx.tasks.metrics import EXACT_MATCH
from posx.training.cost import step_operations
from posx.training.trainer import Trainer

# What posx writes at the top of a run's folder.
_OWN_NAMES = re.compile(
    r"run\.json|config\.yaml|(curve|validation)\.jsonl|(weights|checkpoint)\.safetensors"
    r"|scores|searches|extend|task|encoding(\.parts\.\d+)?"
)


class Claim:
    """A run that this process holds, and so may take further."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.folder = job.folder

    def open(self) -> None:
        """Make the run's folder, or bring its record up to date and forget an earlier failure."""
        config = self.job.config
        _remove_leftovers(self.folder.path)
        if not self.folder.exists():
            _create(self.folder.path, config)
        for plugin in config.plugins.values():
            plugin.remember()
        failure = self.folder.read_record().failure
        if failure and failure.status == "diverged":  # the same would happen again
            raise Diverged(failure.reason)
        if not self.job.score_only:
            label = config.encoding_label
            self._update(settings=config.to_dict(), encoding_label=label, failure=None)

    def discard_if_outdated(self) -> None:
        if not self.job.score_only and self.job.status().state == "outdated":
            _refuse_users_files(self.folder.path)
            _remove(self.folder.path)
            self.open()

    def forget_failure(self) -> None:
        self._update(failure=None)

    def begin(self, provenance: Provenance) -> None:
        self._update(provenance=provenance)

    def adopt(self, card: ModelCard, provenance: Provenance) -> None:
        """A pretrained model is trained already, and its weights stay where they are."""
        trained = Trained(
            steps=0, seconds=0, validation_loss=None, weights=card.hash, parameters=card.parameters
        )
        self._update(provenance=provenance, trained=trained)

    def save(self, trainer: Trainer, history: dict[str, Any]) -> None:
        values, notes = trainer.state_dict()
        tensors.write(self.folder.checkpoint_path, self.job.name, values, {**notes, **history})
        self._write_curves(trainer)

    def finish(self, trainer: Trainer, validation_loss: float, history: dict[str, Any]) -> None:
        """`history` has the fields of `Trained` that the trainer doesn't know."""
        model = trainer.stored_model
        checksum = tensors.write(self.folder.weights_path, self.job.name, model.state_dict(), {})
        self._write_curves(trainer)
        trained = Trained(
            steps=trainer.step,
            seconds=round(trainer.seconds, 2),
            validation_loss=validation_loss,
            parameters=sum(parameter.numel() for parameter in model.parameters()),
            weights=checksum,
            operations=trainer.step * step_operations(trainer.config),
            **history,
        )
        self._update(trained=trained)
        self.folder.checkpoint_path.unlink(missing_ok=True)

    def store(self, score: Score, of_search: bool = False) -> None:
        name = score.request.extend or ""
        plugins = list(self.job.config.plugins.values())
        if method := self.job.config.eval.methods.get(name):
            plugins.append(method)
            # For the record only: posx never runs this copy.
            word = split_name(name)[0]
            place = f"{word}/{Path(method.path).name}" if method.modules else f"{word}.py"
            _write_plugin(self.folder.path / "extend" / place, method)
        score = score.model_copy(update={"packages": _packages(plugins)})
        path = self.folder.score_path(score.request, of_search)
        files.write_json(path, score.model_dump(mode="json"))

    def fail(self, error: BaseException) -> str:
        """Record the error, and return its message. One of `posx eval` leaves the run as it was."""
        reason = describe_error(error)
        if self.job.score_only:
            return reason
        failure = Failure(
            status="diverged" if isinstance(error, Diverged) else "failed", reason=reason
        )
        try:
            self._update(failure=failure)
        except FileError as unwritten:
            warn(f"the failure itself was not recorded: {unwritten}")
        return reason

    def _update(self, **changes: Any) -> None:
        old = self.folder.read_record()
        new = old.model_copy(update=changes)
        if new != old:
            current = new.model_copy(update={"format_version": FORMAT_VERSION})
            _write_record(self.folder.path, current, old)

    def _write_curves(self, trainer: Trainer) -> None:
        _write_lines(self.folder.curve_path, trainer.curve)
        if trainer.validation:
            _write_lines(self.folder.validation_path, trainer.validation)


def locked(folder: RunFolder) -> AbstractContextManager[None]:
    """Raises Busy at once if another process holds the run."""
    # Beside the folder, so that it can be held before the run exists and while it is replaced.
    return files.holding(folder.path.parent / ".locks" / folder.path.name, wait=False)


@contextmanager
def claimed(job: Job) -> Iterator[Claim]:
    """Raises Busy if another process holds the run, and Diverged if it can't go on."""
    with locked(job.folder):
        claim = Claim(job)
        claim.open()
        yield claim


def reopen(job: Job) -> Status:
    """Ready a run for work that is starting. The result has a reason only if it can't go on."""
    status = job.status()
    if status.state in ("unreadable", "diverged"):
        return status
    if job.folder.exists():
        with suppress(Busy, FileError), claimed(job):
            status = job.status()
    return Status(status.state)


def record_loss(job: Job, reason: str) -> Status:
    """Note that the process with this job is gone, unless it had finished all the same."""
    status = job.status()
    if status.state in ("done", "diverged"):
        return status
    with suppress(PosxError), claimed(job) as claim:
        claim.fail(PosxError(reason))
    return Status("failed", reason)


def untested_scores(folder: RunFolder) -> list[Score]:
    """Those from before plug-ins were tested."""
    with suppress(FileError):
        scores, _ = folder.read_scores(folder.read_record().name)
        return [score for score in scores if score.packages is None]
    return []


def outdate(folder: RunFolder, reason: str, method: str | None = None) -> None:
    """Mark a run's untested scores, or only those under this method."""
    if not folder.exists():
        return
    with suppress(Busy, FileError), locked(folder):
        for score in untested_scores(folder):
            if method in (None, score.request.extend):
                marked = {**score.model_dump(mode="json"), "outdated": reason}
                files.write_json(folder.score_path(score.request), marked)


@contextmanager
def outdated_if_unsound(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except Unsound as error:
        outdate(folder, error.reason, error.method)
        raise


def discard(folders: Iterable[RunFolder]) -> None:
    """Delete all of the runs, or none if any can't be."""
    present = [folder for folder in folders if folder.exists()]
    with ExitStack() as held:
        for folder in present:
            held.enter_context(locked(folder))
            _refuse_users_files(folder.path)
            try:
                folder.read_record()
            except NewerFormat:
                raise
            except FileError:
                continue
        for folder in present:
            _remove(folder.path)


def _create(path: Path, config: Config) -> None:
    """The folder appears whole, or not at all."""
    task = config.build_task()
    metrics = list(task.report_metrics)
    if config.pretrained:  # which has to guess the task's format, so few answers are whole
        metrics.sort(key=lambda key: key == EXACT_MATCH.key)
    notes = [member.cls.note for member in (config.encoding, *config.encoding.parts)]
    record = RunRecord(
        format_version=FORMAT_VERSION,
        name=config.name,
        settings=config.to_dict(),
        code=config.code,
        encoding_label=config.encoding_label,
        task_label=config.task.label,
        note="; ".join(filter(None, notes)),
        metrics=metrics,
        data=task.describe_data() if config.data else None,
        packages=_packages(config.plugins.values()),
    )
    draft = files.temporary_beside(path)
    try:
        for key, place in plugin_paths(record.settings).items():
            _write_plugin(draft / place, config.plugins[key])
        _write_record(draft, record)
        with files.writing(path):
            draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _refuse_users_files(folder: Path) -> None:
    if folder.is_symlink():  # of which only the link goes
        return
    for path in folder.glob("[!.]*"):
        if not _OWN_NAMES.fullmatch(path.name):
            raise FileError(f"posx did not write {path}, so move it before deleting its run")


def _remove(path: Path) -> None:
    hidden = files.temporary_beside(path)
    with files.writing(path):
        if path.is_symlink():
            path.unlink()
        else:
            path.rename(hidden)
    shutil.rmtree(hidden, ignore_errors=True)


def _remove_leftovers(folder: Path) -> None:
    """Delete what a killed writer left."""
    pattern = f".*{files.TEMPORARY_SUFFIX}"
    for path in folder.glob(pattern):
        path.unlink(missing_ok=True)
    for path in folder.parent.glob(f".{folder.name}{pattern}"):
        shutil.rmtree(path, ignore_errors=True)


def _packages(plugins: Iterable[Plugin]) -> dict[str, str | None]:
    return {name: version for plugin in plugins for name, version in plugin.packages.items()}


def _write_plugin(path: Path, plugin: Plugin) -> None:
    for file, text in plugin.modules.items():
        files.write_atomically(path.parent / file, text)
    files.write_atomically(path, plugin.source)


def _write_record(folder: Path, record: RunRecord, old: RunRecord | None = None) -> None:
    # config.yaml is for people, and stays once edited. posx reads the copy in run.json.
    path = folder / "config.yaml"
    if not path.exists() or (old and files.read_bytes(path) == _as_yaml(old)):
        files.write_atomically(path, _as_yaml(record))
    files.write_json(folder / RUN_RECORD, record.model_dump(mode="json"))


def _as_yaml(record: RunRecord) -> bytes:
    return yaml.safe_dump(record.settings, sort_keys=False, default_flow_style=None).encode()


def _write_lines(path: Path, points: Sequence[BaseModel]) -> None:
    files.write_atomically(path, "".join(f"{point.model_dump_json()}\n" for point in points))
