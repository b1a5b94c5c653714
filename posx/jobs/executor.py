"""Training and scoring jobs in this process. Doing it again does only what is missing."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial

import torch

from posx import devices
from posx.config.data import check_unchanged
from posx.config.identity import ScoreRequest
from posx.config.plugins import describe_error
from posx.errors import PosxError
from posx.jobs import state, training
from posx.jobs.plan import Job
from posx.jobs.progress import Event, Listener
from posx.jobs.signals import StopFlag
from posx.jobs.state import Claim
from posx.jobs.training import TrainingRun
from posx.store.folders import Results, RunFolder
from posx.store.records import Score
from posx.store.runs import open_run
from posx.training.cost import example_operations, scoring_operations
from posx.training.scoring import Tally, score


@dataclass(frozen=True)
class Executor:
    """`complete` and `score` raise Busy if another process has the run."""

    device: torch.device
    threads: int
    listener: Listener
    stop: StopFlag

    def complete(self, job: Job, folder: RunFolder) -> None:
        """Train and score. Raises PosxError if the run fails."""
        with devices.pinned(), state.claimed(job, folder) as claim:
            claim.register()
            claim.retry()
            try:
                if not folder.read_record().trained:
                    self._train([claim])
                if folder.read_record().trained:  # or it has diverged
                    self._score(claim)
            except (Exception, SystemExit) as error:
                raise PosxError(claim.fail(error)) from error
        if (status := state.inspect(job, folder)).state != "done":
            raise PosxError(status.reason)

    def complete_together(
        self, jobs: list[Job], results: Results
    ) -> Iterator[tuple[Job, Exception | None]]:
        """Train these as a stack where that works, and yield each with any error as it ends."""
        if len(jobs) > 1:
            try:
                self._train_stack(jobs, results)
            except (Exception, SystemExit) as error:
                why, first = describe_error(error).splitlines()[0], jobs[0].config
                runs = f"{first.encoding.label} on {first.task.label}"
                self.listener(Event("note", text=f"{runs} trains one run at a time: {why}"))
        for job in jobs:
            try:
                self.complete(job, results.run(job.name))
            except Exception as error:
                yield job, error
            else:
                yield job, None

    def score(self, job: Job, folder: RunFolder) -> None:
        """Score a trained run, and leave its stored settings as they are."""
        with devices.pinned(), state.claimed(job, folder) as claim:
            claim.trust_plugins()
            self._score(claim)
            claim.retry()

    def score_aside(self, job: Job, folder: RunFolder) -> Score:
        """The job's one score, which stays out of the tables unless it is in them already."""
        (request,), record = job.requests, folder.read_record()
        if not (found := folder.read_score(request, record)):
            with devices.pinned(), state.claimed(job, folder) as claim:
                self._score(claim, aside=True)
                found = folder.read_score(request, record, aside=True)
        assert found
        return found

    def _train_stack(self, jobs: list[Job], results: Results) -> None:
        with devices.pinned(), ExitStack() as held:
            claims = []
            for job in jobs:
                with suppress(PosxError):  # `complete` will meet it again, and report it
                    claim = held.enter_context(state.claimed(job, results.run(job.name)))
                    claim.register()
                    claim.retry()
                    claims += [] if claim.folder.read_record().trained else [claim]
            if len(claims) > 1:
                self._train(claims)

    def _train(self, claims: list[Claim]) -> None:
        config = claims[0].job.config
        if card := config.pretrained:
            claims[0].adopt(card, training.provenance_of(config, self.device, self.threads))
            return
        check_unchanged(config, config.longest_trained)
        runs = [
            TrainingRun(claim, self.device, self.threads, self.listener, self.stop, len(claims))
            for claim in claims
        ]
        with devices.using_threads(runs[0].provenance.threads):
            training.train_runs(runs, self.stop)

    def _score(self, claim: Claim, aside: bool = False) -> None:
        job, record = claim.job, claim.folder.read_record()
        missing = [r for r in job.requests if not claim.folder.read_score(r, record, aside)]
        if not missing:
            return
        for request in missing:
            check_unchanged(job.config, request.length, request.task)
        model = open_run(claim.folder, job.config, self.device).model
        # Progress is counted in operations, so that the time left is believable.
        costs = [scoring_operations(job.config, request) for request in missing]

        def report(request: ScoreRequest, before: float, each: float, examples: float) -> None:
            if examples < request.most_examples:
                self.stop.check()
            done, text = before + examples * each, f"length {request.length}"
            text += f" under {request.extend}" * bool(request.extend)
            self.listener(Event("scoring", record.name, text, done, sum(costs)))

        seen: dict[ScoreRequest, Tally] = {}
        with devices.using_threads(self.threads):
            for index, request in enumerate(missing):
                self.stop.check()
                each = example_operations(job.config, request)
                progress = partial(report, request, sum(costs[:index]), each)
                claim.store(score(model, job.config, request, progress, seen), aside)
