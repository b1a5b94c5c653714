"""Training and scoring one job in this process. Doing it again does only what is missing."""

import time
from dataclasses import dataclass
from functools import partial

import torch

from posx import devices, torch_state
from posx.config.requests import ScoreRequest
from posx.errors import PosxError
from posx.jobs import state
from posx.jobs.events import Event, Listener
from posx.jobs.plan import Job
from posx.jobs.signals import Interrupted, StopFlag
from posx.jobs.state import Claim
from posx.jobs.training_run import TrainingRun
from posx.model.fast_paths import pacing
from posx.store.folders import RunFolder
from posx.store.runs import open_run
from posx.training.cost import forward_operations, scoring_operations
from posx.training.scoring import score


@dataclass(frozen=True)
class Executor:
    """Its public methods raise Busy if another process has the run."""

    device: torch.device
    threads: int
    listener: Listener
    stop: StopFlag

    def complete(self, job: Job, folder: RunFolder) -> None:
        """Train and score. Raises PosxError if the run fails."""
        with torch_state.pinned(), state.claimed(job, folder) as claim:
            claim.register()
            claim.retry()
            try:
                if not folder.read_record().trained:
                    self._train(claim)
                self._score(claim)
            except (Exception, SystemExit) as error:
                raise PosxError(claim.fail(error)) from error
        if (status := state.inspect(job, folder)).state != "done":
            raise PosxError(status.reason)

    def score(self, job: Job, folder: RunFolder) -> None:
        """Score a trained run, and leave its stored settings as they are."""
        with torch_state.pinned(), state.claimed(job, folder) as claim:
            claim.trust_plugins()
            self._score(claim)
            claim.retry()

    def _train(self, claim: Claim) -> None:
        run = TrainingRun(claim, self.device, self.threads, self.listener, self.stop)
        trainer = run.trainer
        with devices.using_threads(run.provenance.threads):
            try:
                if trainer.step:
                    run.after_step()  # in case the run stopped part way through that
                while not trainer.finished:
                    self.stop.check()
                    started = time.perf_counter()
                    # A forward pass changes nothing, so a long one can stop between its blocks.
                    with pacing(1, lambda _: self.stop.check()):
                        trainer.advance()
                    trainer.seconds += time.perf_counter() - started
                    run.after_step()
                run.finish()
            except Interrupted:
                run.save()
                raise

    def _score(self, claim: Claim) -> None:
        job, record = claim.job, claim.folder.read_record()
        missing = [r for r in job.requests if not claim.folder.read_score(r, record)]
        if not missing:
            return
        model = open_run(claim.folder, job.config, self.device).model
        # Progress is counted in operations, so that the time left is believable.
        costs = [scoring_operations(job.config, request) for request in missing]
        per_example = {r.length: forward_operations(job.config, 1, r.length) for r in missing}

        def report(request: ScoreRequest, before: float, examples: float) -> None:
            if examples < request.most_examples:
                self.stop.check()
            done, text = before + examples * per_example[request.length], f"length {request.length}"
            self.listener(Event("scoring", record.name, text, done, sum(costs)))

        with devices.using_threads(self.threads):
            for index, request in enumerate(missing):
                self.stop.check()
                progress = partial(report, request, sum(costs[:index]))
                claim.store(score(model, job.config, request, progress))
