"""The training loop, for one run or for a stack of them."""

import time
from collections.abc import Callable

from posx.errors import Diverged
from posx.jobs.signals import Interrupted, StopFlag
from posx.jobs.training_run import TrainingRun
from posx.model.pace import pacing
from posx.training.stack import Stack


def train(runs: list[TrainingRun], stop: StopFlag) -> None:
    """Take each run to its end, or record that it diverged. If asked to stop, save them all."""
    active = list(runs)
    try:
        _review(active, [run for run in runs if run.trainer.step])  # it may have stopped mid-review
        while active:
            cohort, until = _furthest_behind(active)
            advance, count = _as_one(cohort), len(active)
            while len(active) == count and cohort[0].trainer.step < until:
                stop.check()
                started = time.perf_counter()
                # A forward pass changes nothing, so a long one can stop between its blocks.
                with pacing(on_block=lambda _: stop.check()):
                    advance()
                seconds = (time.perf_counter() - started) / len(cohort)
                for run in cohort:
                    run.trainer.seconds += seconds
                _review(active, cohort)
    except Interrupted:
        for run in active:
            run.save()
        raise


def _furthest_behind(active: list[TrainingRun]) -> tuple[list[TrainingRun], float]:
    """The runs that can step together now, and the step at which others will join them."""
    last = min(active, key=lambda run: run.trainer.step).trainer
    alike = [run for run in active if run.trainer.precision == last.precision]
    ahead = [run.trainer.step for run in alike if run.trainer.step > last.step]
    return [run for run in alike if run.trainer.step == last.step], min(ahead, default=float("inf"))


def _as_one(cohort: list[TrainingRun]) -> Callable[[], None]:
    if len(cohort) == 1:
        return cohort[0].trainer.advance
    stack = Stack([run.trainer for run in cohort])
    stack.verify()
    return stack.advance


def _review(active: list[TrainingRun], stepped: list[TrainingRun]) -> None:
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
