"""Training and scoring jobs in this process. Doing it again does only what is missing."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch

from posx import devices
from posx.config.identity import ScoreRequest
from posx.config.plugins import describe_error
from posx.errors import Diverged, PosxError
from posx.jobs import training
from posx.jobs.plan import Job
from posx.jobs.progress import Event, Listener
from posx.jobs.signals import StopFlag
from posx.jobs.state import Claim, claimed
from posx.jobs.training import TrainingRun
from posx.store.data import check_unchanged
from posx.store.files import Busy
from posx.store.records import Score
from posx.store.runs import open_run
from posx.training.cost import example_operations, scoring_operations
from posx.training.scoring import Tally, score

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Executor:
    device: torch.device
    threads: int | None  # what the user asked for
    listener: Listener
    stop: StopFlag

    def complete(self, job: Job) -> None:
        """Train and score. Raises PosxError if the run fails, and Busy if another posx has it."""
        with devices.pinned(), claimed(job) as claim:
            claim.discard_if_outdated()
            try:
                if not job.score_only and not job.folder.read_record().trained:
                    self._train([claim])
                status = job.status()
                if status.state == "diverged":
                    raise Diverged(status.reason)
                self._score(claim)
            except (Exception, SystemExit) as error:
                raise PosxError(claim.fail(error)) from error
            claim.forget_failure()

    def complete_together(self, jobs: list[Job]) -> Iterator[tuple[Job, Exception | None]]:
        """Train these as a stack where that works, and yield each with any error as it ends."""
        if len(jobs) > 1:
            try:
                self._train_stack(jobs)
            except (Exception, SystemExit) as error:
                why = describe_error(error).splitlines()[0]
                runs = f"{jobs[0].config.encoding.label} on {jobs[0].config.task.label}"
                self.listener(Event("note", text=f"{runs} trains one run at a time: {why}"))
        for job in jobs:
            try:
                self.complete(job)
            except Exception as error:
                yield job, error
            else:
                yield job, None

    def score_for_search(self, job: Job) -> Score:
        """The job's one score, which stays out of the tables unless it is in them already."""
        (request,) = job.requests
        record = job.folder.read_record()
        found = job.folder.read_score(request, record)
        if not found:
            with devices.pinned(), claimed(job) as claim:
                self._score(claim, of_search=True)
            found = job.folder.read_score(request, record, of_search=True)
        assert found
        return found

    def when_free(self, work: Callable[[], _Result]) -> _Result:
        """Waits for any other process that holds a run which the work needs."""
        has_told = False
        while True:
            try:
                return work()
            except Busy as busy:
                if not has_told:
                    self.listener(Event("note", text=f"{busy}; waiting for it"))
                has_told = True
                time.sleep(0.2)
                self.stop.check()

    def _train_stack(self, jobs: list[Job]) -> None:
        with devices.pinned(), ExitStack() as held:
            claims = []
            for job in jobs:
                with suppress(PosxError):  # `complete` will meet it again, and report it
                    claim = held.enter_context(claimed(job))
                    claim.discard_if_outdated()
                    if not job.folder.read_record().trained:
                        claims.append(claim)
            if len(claims) > 1:
                self._train(claims)

    def _train(self, claims: list[Claim]) -> None:
        config = claims[0].job.config
        # Threads change the rounding, so by default the weights must not depend on the cores.
        threads = self.threads or 1
        if card := config.pretrained:
            claims[0].adopt(card, training.provenance_of(config, self.device, threads))
            return
        check_unchanged(config, config.longest_trained)
        with devices.using_threads(threads):  # a plug-in may compute its initial weights
            runs = [
                TrainingRun(claim, self.device, threads, self.listener, self.stop, len(claims))
                for claim in claims
            ]
        with devices.using_threads(runs[0].provenance.threads):
            training.train_runs(runs, self.stop)

    def _score(self, claim: Claim, of_search: bool = False) -> None:
        job = claim.job
        record = job.folder.read_record()
        missing = [r for r in job.requests if not job.folder.read_score(r, record, of_search)]
        if not missing:
            return
        for request in missing:
            check_unchanged(job.config, request.length, request.task)
        model = open_run(job.folder, job.config, self.device).model
        # Progress is counted in operations, so that the time left is believable.
        costs = [scoring_operations(job.config, request) for request in missing]

        def report(request: ScoreRequest, before: float, each: float, examples: float) -> None:
            if examples < request.most_examples:
                self.stop.check()
            text = f"length {request.length}"
            if request.extend:
                text += f" under {request.extend}"
            self.listener(Event("scoring", job.name, text, before + examples * each, sum(costs)))

        seen: dict[ScoreRequest, Tally] = {}
        with devices.using_threads(self.threads or devices.usable_threads()):
            for index, request in enumerate(missing):
                self.stop.check()
                each = example_operations(job.config, request)
                progress = partial(report, request, sum(costs[:index]), each)
                claim.store(score(model, job.config, request, progress, seen), of_search)
