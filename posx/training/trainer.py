"""A model part way through training, which can stop after any step and resume to the bit."""

import math
from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from posx import devices
from posx.config.run_config import Config
from posx.config.sections import TrainSettings
from posx.errors import Diverged
from posx.model.build import load_parent, new_model, seeded
from posx.store.records import CurvePoint, ValidationPoint
from posx.tasks.base import UNSCORED
from posx.training.batches import VALIDATION, Batch, training_batch
from posx.training.optimizer import Optimizer
from posx.training.scoring import HeldOut, Progress, Tally

VALIDATION_EXAMPLES = 512
STOP_CHECK_EVERY = 25  # steps; not a setting, since it decides the weights
_STOP_CHECK_ROUND = 32
_CURVE_EXAMPLES = 128
_CURVE_TOKENS = 2**14
_TOKENS_AHEAD = 2**15


def learning_rate(settings: TrainSettings, step: int) -> float:
    """Warm up, hold, then fall linearly."""
    rising = (step + 1) / max(1, settings.warmup_steps)
    falling = (settings.steps - step) / max(1, settings.decay_share * settings.steps)
    return settings.lr * min(1, rising, falling)


def averaging_rate(settings: TrainSettings, step: int) -> float:
    """The newest weights' share of the average. It starts high, to forget the initial ones."""
    return max(1 - (settings.average or 0), 4 / (step + 4))


class Trainer:
    """The optimiser moves `model`. `stored_model` is its running average, or else itself."""

    def __init__(self, config: Config, device: torch.device, precision: devices.Precision) -> None:
        self.config = config
        self.device = device
        self.precision = precision
        self.task = config.build_task()
        self.model = new_model(config).to(device)
        self.stored_model = deepcopy(self.model) if config.train.average else self.model
        self.optimizer = Optimizer(self.model, config.train)
        self._averages = list(self.stored_model.parameters())
        self._batches: dict[int, Batch] = {}  # by step
        self.step = 0
        self.seconds = 0.0
        self.curve: list[CurvePoint] = []
        self.validation: list[ValidationPoint] = []
        self.stopped_early = False
        self.loss_sum = torch.zeros((), device=device)  # since the curve's last point

    @property
    def finished(self) -> bool:
        return self.stopped_early or self.step >= self.config.train.steps

    def start_from(self, weights: dict[str, Tensor]) -> None:
        """Those of the run that `train.init_from` names. The optimiser starts afresh."""
        assert self.config.parent
        for model in (self.model, self.stored_model):
            load_parent(model, weights, self.config.parent)

    def advance(self) -> None:
        """The next step. Nothing here makes the host wait for a GPU."""
        batch = self.next_batch()
        # Seeded for `logit_noise`, and for a plug-in that draws random numbers, as dropout does.
        with seeded("step", self.config.seed, self.step, device=self.device):
            loss = self.loss_on(batch)
            loss.backward()
        self.optimizer.step(learning_rate(self.config.train, self.step))
        self.loss_sum += loss.detach()
        if self.stored_model is not self.model:
            self._update_average()
        self.step += 1

    def next_batch(self) -> Batch:
        """Small batches are made many at a time, while the code for that is in the CPU's cache."""
        if self.step not in self._batches:
            train = self.config.train
            ahead = min(_TOKENS_AHEAD // (train.batch_size * train.length), train.steps - self.step)
            steps = range(self.step, self.step + max(1, ahead))
            self._batches = {step: training_batch(self.config, self.task, step) for step in steps}
        return self._batches.pop(self.step).to(self.device)

    def loss_on(self, batch: Batch) -> Tensor:
        with devices.autocast(self.precision, self.device):
            last = batch.targets.shape[1]
            logits = self.model(batch.tokens, positions=batch.positions, last=last)
        flat = logits.flatten(0, 1).float()
        return F.cross_entropy(flat, batch.targets.flatten(), ignore_index=UNSCORED)

    @torch.no_grad()
    def _update_average(self) -> None:
        rate = averaging_rate(self.config.train, self.step)
        torch._foreach_lerp_(self._averages, self.optimizer.parameters, rate)  # type: ignore[arg-type]
        # Only an encoding has buffers, and walking the whole model would take 1% of a step.
        buffers = zip(
            self.stored_model.encoding.buffers(), self.model.encoding.buffers(), strict=True
        )
        for kept, current in buffers:
            kept.copy_(current)

    def log_and_validate(self, progress: Progress) -> None:
        """Whatever is due after this step. If it is interrupted, calling it again is safe."""
        train = self.config.train
        every = self.config.eval.every
        if train.stop_at and self.step % STOP_CHECK_EVERY == 0 and not self.finished:
            self.stopped_early = self._reaches(train.stop_at, progress)
        logged = self.curve[-1].step if self.curve else 0
        if (self.step % train.log_every == 0 or self.finished) and logged < self.step:
            self._log()
        watched = self.validation[-1].step if self.validation else 0
        if every and (self.step % every == 0 or self.finished) and watched < self.step:
            self.validation += self._validation_points(progress)

    def _reaches(self, exact_match: float, progress: Progress) -> bool:
        """In rounds, since most checks can fail after the first."""
        found = Tally()
        for first in range(0, VALIDATION_EXAMPLES, _STOP_CHECK_ROUND):
            examples = range(first, first + _STOP_CHECK_ROUND)
            found += self.validate(self.config.longest_trained, examples, progress)
            at_best = VALIDATION_EXAMPLES - found.examples + found.exact
            if at_best / VALIDATION_EXAMPLES < exact_match:
                return False
        return True

    def _validation_points(self, progress: Progress) -> list[ValidationPoint]:
        """At the training length, and at the first two test lengths past it."""
        longer = [n for n in self.config.eval.lengths if n > self.config.longest_trained]
        points = []
        for length in [self.config.longest_trained, *longer[:2]]:
            count = min(_CURVE_EXAMPLES, max(8, _CURVE_TOKENS // length))
            found = self.validate(length, range(count), progress)
            if found.finite:
                point = ValidationPoint(
                    step=self.step, length=length, examples=count, **found.scores
                )
                points.append(point)
        return points

    def _log(self) -> None:
        loss = self.loss_sum.item() / (self.step - (self.curve[-1].step if self.curve else 0))
        if not math.isfinite(loss):
            raise Diverged(f"the loss was {loss} by step {self.step}; try a lower train.lr")
        self.loss_sum.zero_()
        lr = learning_rate(self.config.train, self.step - 1)
        self.curve.append(CurvePoint(step=self.step, loss=loss, lr=lr))

    def validate(
        self,
        length: int,
        examples: range = range(VALIDATION_EXAMPLES),
        progress: Progress = lambda _: None,
    ) -> Tally:
        """Scores on examples that no test uses. It changes nothing that training reads."""
        held_out = HeldOut(self.config, self.task, VALIDATION, length)
        try:
            return held_out.measure(self.stored_model.eval(), examples, progress)
        finally:
            self.stored_model.train()

    def state_dict(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """All that resuming needs: the live tensors, and plain values that JSON can hold."""
        tensors = {f"model.{key}": value for key, value in self.model.state_dict().items()}
        tensors |= {f"optimizer.{key}": value for key, value in self.optimizer.state.items()}
        if self.stored_model is not self.model:
            tensors |= {
                f"average.{key}": value for key, value in self.stored_model.state_dict().items()
            }
        notes = {
            "step": self.step,
            "seconds": self.seconds,
            "curve": [point.model_dump() for point in self.curve],
            "validation": [point.model_dump() for point in self.validation],
            "stopped_early": self.stopped_early,
        }
        return {**tensors, "loss_sum": self.loss_sum}, notes

    def load_state_dict(self, tensors: dict[str, Tensor], notes: dict[str, Any]) -> None:
        """Raises ValueError if the state is that of another model."""
        own = self.state_dict()[0]
        if {k: v.shape for k, v in own.items()} != {k: v.shape for k, v in tensors.items()}:
            raise ValueError("its tensors don't fit the run's model")
        for key, tensor in own.items():
            tensor.copy_(tensors[key])
        self.step = notes["step"]
        self.seconds = notes["seconds"]
        self.curve = [CurvePoint(**point) for point in notes["curve"]]
        self.validation = [ValidationPoint(**point) for point in notes["validation"]]
        self.stopped_early = notes["stopped_early"]
