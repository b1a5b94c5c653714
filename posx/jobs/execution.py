"""Training and scoring one job in this process. Doing it again does only what is missing."""

import math
import platform
import time
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import partial

import torch

from posx import __version__, devices
from posx.config.requests import ScoreRequest
from posx.errors import Diverged, FileError, PosxError, warn
from posx.jobs import state
from posx.jobs.events import Event, Listener
from posx.jobs.plan import Job
from posx.jobs.signals import StopFlag
from posx.jobs.state import Claim
from posx.store import files, tensors
from posx.store.folders import RunFolder
from posx.store.records import Provenance
from posx.store.runs import open_run
from posx.training.cost import forward_operations
from posx.training.scoring import score
from posx.training.trainer import Trainer


@dataclass(frozen=True)
class Executor:
    """Its public methods raise Busy if another process has the run."""

    device: torch.device
    threads: int
    listener: Listener
    stop: StopFlag

    def complete(self, job: Job, folder: RunFolder) -> None:
        """Train and score. Raises PosxError if the run fails."""
        with state.claimed(job, folder) as claim:
            claim.register()
            claim.retry()
            try:
                if not folder.read_record().trained:
                    self._train(claim)
                self._score(claim)
            except Exception as error:
                raise PosxError(claim.fail(error)) from error
        if (status := state.inspect(job, folder)).state != "done":
            raise PosxError(status.reason)

    def score(self, job: Job, folder: RunFolder) -> None:
        """Score a trained run, and leave its stored settings as they are."""
        with state.claimed(job, folder) as claim:
            claim.trust_plugins()
            self._score(claim)
            claim.retry()

    def _train(self, claim: Claim) -> None:
        name, settings = claim.job.name, claim.job.config.train
        trainer, provenance = self._resume(claim) or self._begin(claim)
        with devices.using_threads(provenance.threads):
            self.listener(Event("training", name, "", trainer.step, settings.steps))
            while not trainer.finished:
                started = time.perf_counter()
                trainer.advance()
                if trainer.step % settings.log_every == 0 or trainer.finished:
                    text = f"loss {trainer.log().loss:.4f}"
                    self.listener(Event("training", name, text, trainer.step, settings.steps))
                trainer.seconds += time.perf_counter() - started
                stopping = self.stop.requested  # once, or it could turn true between two tests
                if stopping or trainer.step % settings.checkpoint_every == 0:
                    claim.save(trainer)
                if stopping:
                    self.stop.check()
            loss = trainer.validate(settings.length).loss
        if not math.isfinite(loss):
            raise Diverged(f"the validation loss is {loss}; try a lower train.lr")
        claim.finish(trainer, loss)

    def _resume(self, claim: Claim) -> tuple[Trainer, Provenance] | None:
        """With the threads and precision that the run began with: both change the rounding."""
        began, path = claim.folder.read_record().provenance, claim.folder.checkpoint_path
        if not began or not path.exists():
            return None
        trainer = Trainer(claim.job.config, self.device, began.precision)
        try:
            trainer.load_state_dict(*tensors.read(path, claim.job.name))
        except (FileError, ValueError) as error:
            fault = error if isinstance(error, FileError) else files.damaged(path, str(error))
            warn(f"{fault}; training from the start")
            return None
        self.listener(Event("note", claim.job.name, f"resuming from step {trainer.step}"))
        return trainer, began

    def _begin(self, claim: Claim) -> tuple[Trainer, Provenance]:
        config = claim.job.config
        provenance = Provenance(
            posx=__version__,
            torch=str(torch.__version__),
            python=platform.python_version(),
            device=self.device.type,
            hardware=devices.hardware_name(self.device),
            threads=self.threads,
            precision=devices.choose_precision(config.train.precision, self.device),
            started=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        )
        claim.begin(provenance)
        return Trainer(config, self.device, provenance.precision), provenance

    def _score(self, claim: Claim) -> None:
        job, record = claim.job, claim.folder.read_record()
        missing = [r for r in job.requests if not claim.folder.read_score(r, record)]
        if not missing:
            return
        model = open_run(claim.folder, job.config, self.device).model
        # Progress is counted in operations, so that the time left is believable.
        work = partial(forward_operations, job.config)
        total, finished = sum(work(r.examples, r.length) for r in missing), 0.0

        def report(request: ScoreRequest, before: float, examples: float) -> None:
            if examples < request.examples:
                self.stop.check()
            done = before + work(examples, request.length)
            self.listener(Event("scoring", record.name, f"length {request.length}", done, total))

        with devices.using_threads(self.threads):
            for request in missing:
                self.stop.check()
                claim.store(score(model, job.config, request, partial(report, request, finished)))
                finished += work(request.examples, request.length)
