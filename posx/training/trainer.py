"""A model part way through training, which can stop after any step and resume to the bit."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from posx import devices
from posx.config.resolved import Config
from posx.config.schema import TrainSettings
from posx.errors import Diverged
from posx.model.building import new_model, seeded
from posx.store.records import CurvePoint
from posx.tasks.base import UNSCORED
from posx.training.batches import VALIDATION, Batch, training_batch
from posx.training.optimizer import Optimizer
from posx.training.scoring import HeldOut, Progress, Tally

VALIDATION_EXAMPLES = 512


def learning_rate(settings: TrainSettings, step: int) -> float:
    """Warm up, hold, then fall linearly."""
    rising = (step + 1) / max(1, settings.warmup_steps)
    falling = (settings.steps - step) / max(1, settings.decay_share * settings.steps)
    return settings.lr * min(1, rising, falling)


class Trainer:
    def __init__(self, config: Config, device: torch.device, precision: devices.Precision) -> None:
        self.config, self.device, self.precision = config, device, precision
        self.task = config.build_task()
        self.model = new_model(config).to(device)
        self.optimizer = Optimizer(self.model, config.train)
        self.step = 0
        self.seconds = 0.0
        self.curve: list[CurvePoint] = []
        self.loss_sum = torch.zeros((), device=device)  # since the curve's last point

    @property
    def finished(self) -> bool:
        return self.step >= self.config.train.steps

    def advance(self) -> None:
        """The next step, on its own batch and at its own rate."""
        batch = training_batch(self.config, self.task, self.step).to(self.device)
        rate = torch.tensor(learning_rate(self.config.train, self.step), dtype=torch.float64)
        # Seeded in case a plug-in draws random numbers, as dropout does.
        with seeded("step", self.config.seed, self.step):
            self.loss_sum += self.learn(batch, rate)
        self.step += 1

    def learn(self, batch: Batch, rate: Tensor) -> Tensor:
        """Update the weights, and return the loss. Nothing here makes the host wait for a GPU."""
        with devices.autocast(self.precision, self.device):
            last = batch.targets.shape[1]
            logits = self.model(batch.tokens, positions=batch.positions, last=last)
        flat = logits.flatten(0, 1).float()
        loss = F.cross_entropy(flat, batch.targets.flatten(), ignore_index=UNSCORED)
        loss.backward()
        self.optimizer.step(rate)
        return loss.detach()

    def log(self) -> CurvePoint:
        loss = self.loss_sum.item() / (self.step - (self.curve[-1].step if self.curve else 0))
        if not math.isfinite(loss):
            raise Diverged(f"the loss was {loss} by step {self.step}; try a lower train.lr")
        self.loss_sum.zero_()
        lr = learning_rate(self.config.train, self.step - 1)
        self.curve.append(CurvePoint(step=self.step, loss=loss, lr=lr))
        return self.curve[-1]

    def validate(
        self, length: int, examples: int = VALIDATION_EXAMPLES, progress: Progress = lambda _: None
    ) -> Tally:
        """Scores on examples that no test uses. It changes nothing that training reads."""
        held_out = HeldOut(self.config, self.task, VALIDATION, length)
        try:
            return held_out.measure(self.model.eval(), range(examples), progress)
        finally:
            self.model.train()

    def state_dict(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """All that resuming needs: the live tensors, and plain values that JSON can hold."""
        tensors = {f"model.{key}": value for key, value in self.model.state_dict().items()}
        tensors |= {f"optimizer.{key}": value for key, value in self.optimizer.state.items()}
        curve = [point.model_dump() for point in self.curve]
        notes = {"step": self.step, "seconds": self.seconds, "curve": curve}
        return {**tensors, "loss_sum": self.loss_sum}, notes

    def load_state_dict(self, tensors: dict[str, Tensor], notes: dict[str, Any]) -> None:
        """Raises ValueError if the state is that of another model."""
        own = self.state_dict()[0]
        if {k: v.shape for k, v in own.items()} != {k: v.shape for k, v in tensors.items()}:
            raise ValueError("its tensors don't fit the run's model")
        for key, tensor in own.items():
            tensor.copy_(tensors[key])
        self.step, self.seconds = notes["step"], notes["seconds"]
        self.curve = [CurvePoint(**point) for point in notes["curve"]]
