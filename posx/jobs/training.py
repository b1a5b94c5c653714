"""The training loop, for one run or a stack: resuming, reporting progress and saving."""

import math
import platform
import time
from collections.abc import Callable
from datetime import datetime, timezone
from typing import Any

import torch

from posx import __version__, devices
from posx.config.run_config import Config
from posx.errors import Diverged, FileError, warn
from posx.jobs.progress import Event, Listener
from posx.jobs.signals import Interrupted, StopFlag
from posx.jobs.state import Claim
from posx.model.attention.context import attention_context
from posx.store import files, tensors
from posx.store.records import Provenance
from posx.store.runs import read_weights
from posx.training.cost import step_operations
from posx.training.stack import Stack
from posx.training.trainer import VALIDATION_EXAMPLES, Trainer

_REPORT_SECONDS = 2
# For the validation accuracy in the progress bar: its examples, and its largest share of the time.
_ACCURACY_EXAMPLES = 32
_ACCURACY_SHARE = 0.005


class TrainingRun:
    def __init__(
        self,
        claim: Claim,
        device: torch.device,
        threads: int,
        listener: Listener,
        stop: StopFlag,
        stack: int = 1,
    ) -> None:
        self.claim = claim
        self.listener = listener
        self.stop = stop
        self.name = claim.job.name
        self.settings = claim.job.config.train
        # Kept in the checkpoint, and then in the run's record. None stands for unknown.
        self.history: dict[str, Any] = {"cpu_seconds": 0.0, "parent_weights": None}
        started = self._resume(device, stack) or self._begin(device, threads, stack)
        self.trainer, self.provenance = started
        self._saved_step = self.trainer.step
        self._next_report = time.monotonic() + _REPORT_SECONDS
        self._next_accuracy = self._next_report
        self._accuracy = ""
        listener(Event("training", self.name, "", self.trainer.step, self.settings.steps))

    def add_time(self, seconds: float, cpu_seconds: float) -> None:
        self.trainer.seconds += seconds
        if self.history["cpu_seconds"] is not None:
            self.history["cpu_seconds"] = round(self.history["cpu_seconds"] + cpu_seconds, 6)

    def after_step(self) -> None:
        trainer = self.trainer
        trainer.log_and_validate(lambda _: self.stop.check())
        if trainer.step % self.settings.checkpoint_every == 0 and trainer.step > self._saved_step:
            self.save()
        logged = bool(trainer.curve) and trainer.curve[-1].step == trainer.step
        if logged or time.monotonic() >= self._next_report:
            self._report()

    def save(self) -> None:
        self.claim.save(self.trainer, self.history)
        self._saved_step = self.trainer.step

    def finish(self) -> None:
        def report(examples: float) -> None:
            self.stop.check()
            self.listener(Event("scoring", self.name, "validation", examples, VALIDATION_EXAMPLES))

        if self.trainer.stopped_early:
            text = f"reached train.stop_at, and stopped at step {self.trainer.step}"
            self.listener(Event("note", self.name, text))
        loss = self.trainer.validate(self.trainer.config.longest_trained, progress=report).loss
        if not math.isfinite(loss):
            raise Diverged(f"the validation loss is {loss}; try a lower train.lr")
        self.claim.finish(self.trainer, loss, self.history)

    def _report(self) -> None:
        trainer = self.trainer
        started = time.monotonic()
        if started >= self._next_accuracy or trainer.finished:
            examples = range(min(_ACCURACY_EXAMPLES, 2 * self.settings.batch_size))
            found = trainer.validate(self.settings.length, examples, lambda _: self.stop.check())
            self._accuracy = f"validation accuracy {found.token_accuracy:.3f}"
            self._next_accuracy = started + (time.monotonic() - started) / _ACCURACY_SHARE
        loss = f"loss {trainer.curve[-1].loss:.4f}" if trainer.curve else ""
        text = ", ".join(filter(None, [loss, self._accuracy]))
        self.listener(Event("training", self.name, text, trainer.step, self.settings.steps))
        self._next_report = time.monotonic() + _REPORT_SECONDS

    def _resume(self, device: torch.device, stack: int) -> tuple[Trainer, Provenance] | None:
        """With the threads and precision that the run began with: both change the rounding."""
        folder = self.claim.folder
        began = folder.read_record().provenance
        path = folder.checkpoint_path
        if not began or not path.exists():
            return None
        trainer = Trainer(self.claim.job.config, device, began.precision)
        try:
            saved, notes = tensors.read(path, self.name)
            trainer.load_state_dict(saved, notes)
        except (FileError, ValueError) as error:
            fault = error if isinstance(error, FileError) else files.damaged(path, str(error))
            warn(f"{fault}; training from the start")
            return None
        now = self._parent_weights()
        if now and notes["parent_weights"] not in (None, now):
            return None  # its parent has been trained again since
        self.history = {key: notes[key] for key in self.history}
        self.listener(Event("note", self.name, f"resuming from step {trainer.step}"))
        if stack > (began.stack or 1):
            began = began.model_copy(update={"stack": stack})
            self.claim.begin(began)
        return trainer, began

    def _begin(self, device: torch.device, threads: int, stack: int) -> tuple[Trainer, Provenance]:
        config = self.claim.job.config
        provenance = provenance_of(config, device, threads, stack)
        self.claim.begin(provenance)
        trainer = Trainer(config, device, provenance.precision)
        if parent := self.claim.job.parent_folder:
            trainer.start_from(read_weights(parent))
            self.history["parent_weights"] = self._parent_weights()
        return trainer, provenance

    def _parent_weights(self) -> str | None:
        """Their checksum, if the parent is there."""
        parent = self.claim.job.parent_folder
        trained = parent.read_record().trained if parent and parent.exists() else None
        return trained.weights if trained else None


def provenance_of(config: Config, device: torch.device, threads: int, stack: int = 1) -> Provenance:
    return Provenance(
        posx=__version__,
        torch=str(torch.__version__),
        python=platform.python_version(),
        device=device.type,
        hardware=devices.hardware_name(device),
        threads=threads,
        precision=devices.choose_precision(config.train.precision, device, step_operations(config)),
        tf32=torch.get_float32_matmul_precision() != "highest",
        stack=stack,
        started=datetime.now(timezone.utc).isoformat(timespec="seconds"),
    )


def train_runs(runs: list[TrainingRun], stop: StopFlag) -> None:
    """Take each run to its end, or record that it diverged. If asked to stop, save them all."""
    active = list(runs)
    try:
        # A resumed run may have been stopped between a step and its validation.
        _after_step(active, [run for run in runs if run.trainer.step])
        while active:
            together = _in_step_with(active[0], active)
            advance = _as_one(together)
            count = len(active)
            while len(active) == count:
                stop.check()
                started = time.perf_counter()
                cpu_started = time.process_time()
                # A forward pass changes nothing, so a long one can stop between its blocks.
                with attention_context(on_block=lambda _: stop.check()):
                    advance()
                seconds = time.perf_counter() - started
                cpu_seconds = time.process_time() - cpu_started
                for run in together:
                    run.add_time(seconds / len(together), cpu_seconds / len(together))
                _after_step(active, together)
    except Interrupted:
        for run in active:
            run.save()
        raise


def _in_step_with(first: TrainingRun, runs: list[TrainingRun]) -> list[TrainingRun]:
    """Resumed runs may differ in their step, or in the precision that they began with."""
    wanted = (first.trainer.step, first.trainer.precision)
    return [run for run in runs if (run.trainer.step, run.trainer.precision) == wanted]


def _as_one(together: list[TrainingRun]) -> Callable[[], None]:
    if len(together) == 1:
        return together[0].trainer.advance
    stack = Stack([run.trainer for run in together])
    stack.verify()
    return stack.advance


def _after_step(active: list[TrainingRun], stepped: list[TrainingRun]) -> None:
    """Do what is due after a step, and take the runs that have ended out of `active`."""
    for run in stepped:
        try:
            run.after_step()
            if not run.trainer.finished:
                continue
            run.finish()
        except Diverged as error:
            run.claim.fail(error)
        active.remove(run)
