"""Every change to a run's state. No other module writes a run's files."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Literal

from posx.config.plugins import describe_error
from posx.config.pretrained import ModelCard
from posx.errors import Diverged, FileError, PosxError, warn
from posx.jobs.plan import Job
from posx.store.files import Busy
from posx.store.folders import RunFolder, Status
from posx.store.migrate import NewerFormat
from posx.store.records import Failure, Provenance, Score, Trained
from posx.store.writer import RunWriter, locked
from posx.training.cost import step_operations
from posx.training.trainer import Trainer


def inspect(job: Job, folder: RunFolder) -> Status:
    """How the job itself came out: a trained run is judged only by the scores that it asks for."""
    status = folder.status(job.requests)
    if not folder.exists() or status.state == "unreadable":
        return status
    if not (record := folder.read_record()).trained:
        return status
    scores = [folder.read_score(request, record) for request in job.requests]
    if not all(scores):
        failure = record.failure
        return Status(failure.status, failure.reason) if failure else Status("unscored")
    reasons = [found.reason for found in scores if found and found.reason]
    return Status("diverged", reasons[0]) if reasons else Status("done")


class Claim:
    """A run that this process holds, and so may take further."""

    def __init__(self, job: Job, writer: RunWriter) -> None:
        self.job, self.folder, self._writer = job, writer.folder, writer

    def register(self) -> None:
        """Make the run's folder, or bring its label and scoring settings up to date."""
        self._writer.remove_leftovers()
        if self.folder.exists():
            self._writer.update(settings=self.job.config.to_dict())
        else:
            self._writer.create(self.job.config)
        self.trust_plugins()

    def trust_plugins(self) -> None:
        for plugin in self.job.config.plugins.values():
            plugin.remember()

    def retry(self) -> None:
        """Forget an earlier failure, unless the same would happen again."""
        failure = self.folder.read_record().failure
        if failure and failure.status == "diverged":
            raise Diverged(failure.reason)
        self._writer.update(failure=None)

    def begin(self, provenance: Provenance) -> None:
        self._writer.update(provenance=provenance)

    def adopt(self, card: ModelCard, provenance: Provenance) -> None:
        """A pretrained model is trained already, and its weights stay where they are."""
        trained = Trained(
            steps=0, seconds=0, validation_loss=None, weights=card.hash, parameters=card.parameters
        )
        self._writer.update(provenance=provenance, trained=trained)

    def save(self, trainer: Trainer, history: dict[str, Any]) -> None:
        tensors, notes = trainer.state_dict()
        self._writer.write_tensors(self.folder.checkpoint_path, tensors, {**notes, **history})
        self._write_curves(trainer)

    def finish(self, trainer: Trainer, validation_loss: float, history: dict[str, Any]) -> None:
        """`history` has the fields of `Trained` that the trainer doesn't know."""
        weights = trainer.result.state_dict()
        checksum = self._writer.write_tensors(self.folder.weights_path, weights, {})
        self._write_curves(trainer)
        trained = Trained(
            steps=trainer.step,
            seconds=round(trainer.seconds, 2),
            validation_loss=validation_loss,
            parameters=sum(parameter.numel() for parameter in trainer.result.parameters()),
            weights=checksum,
            operations=trainer.step * step_operations(trainer.config),
            **history,
        )
        self._writer.update(trained=trained)
        self.folder.checkpoint_path.unlink(missing_ok=True)

    def store(self, score: Score, aside: bool = False) -> None:
        if method := self.job.config.eval.methods.get(score.request.extend or ""):
            self._writer.write_method(str(score.request.extend), method.source)
        self._writer.write_score(score, aside)

    def fail(self, error: BaseException) -> str:
        """Record the error, and return its message."""
        reason = describe_error(error)
        status: Literal["failed", "diverged"]
        status = "diverged" if isinstance(error, Diverged) else "failed"
        try:
            self._writer.update(failure=Failure(status=status, reason=reason))
        except FileError as unwritten:
            warn(f"the failure itself was not recorded: {unwritten}")
        return reason

    def _write_curves(self, trainer: Trainer) -> None:
        self._writer.write_lines(self.folder.curve_path, trainer.curve)
        if trainer.validation:
            self._writer.write_lines(self.folder.validation_path, trainer.validation)


@contextmanager
def claimed(job: Job, folder: RunFolder) -> Iterator[Claim]:
    """Raises Busy at once if another process holds the run."""
    with locked(folder) as writer:
        yield Claim(job, writer)


def reopen(job: Job, folder: RunFolder) -> Status:
    """Ready a run for a sweep that is starting. The result has a reason only if it can't go on."""
    status = inspect(job, folder)
    if status.state == "unreadable":
        return status
    if status.state == "diverged" and not folder.read_record().trained:
        return status
    if folder.exists():
        with suppress(Busy, FileError), claimed(job, folder) as claim:
            claim.register()
            claim.retry()
    return Status(status.state)


def record_loss(job: Job, folder: RunFolder, reason: str) -> Status:
    """Note that the process with this job is gone, unless it had finished all the same."""
    status = inspect(job, folder)
    if status.state in ("done", "diverged"):
        return status
    with suppress(PosxError), claimed(job, folder) as claim:
        claim.register()
        claim.fail(PosxError(reason))
    return Status("failed", reason)


def discard(folders: Iterable[RunFolder]) -> None:
    """What --force does first: delete all of the runs, or none if any can't be."""
    with ExitStack() as held:
        writers = [held.enter_context(locked(folder)) for folder in folders if folder.exists()]
        for writer in writers:
            try:
                writer.folder.read_record()
            except NewerFormat:
                raise
            except FileError:
                continue
        for writer in writers:
            writer.remove()
