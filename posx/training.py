"""The training loop, which can stop after any step and resume to the same weights."""

import math
import platform
import time
from datetime import datetime, timezone

import torch
import torch.nn.functional as F
from torch import Tensor

from posx import __version__, devices
from posx.batches import training_batch
from posx.building import load_weights, new_model, seeded
from posx.config.resolved import Config
from posx.config.schema import TrainSettings
from posx.errors import Diverged, FileError, warn
from posx.events import Event, Listener
from posx.optimizer import Optimizer
from posx.records import CurvePoint, Provenance, Trained
from posx.runs import RunFolder
from posx.scoring import validation_loss
from posx.stopping import StopFlag
from posx.tasks.base import UNSCORED


def learning_rate(settings: TrainSettings, step: int) -> float:
    """Warm up, hold, then fall linearly. Exact answers tend to arrive only during the fall."""
    rising = (step + 1) / max(1, settings.warmup_steps)
    falling = (settings.steps - step) / max(1, settings.decay_share * settings.steps)
    return settings.lr * min(1, rising, falling)


class Trainer:
    """A model part way through training."""

    def __init__(self, config: Config, device: torch.device, precision: devices.Precision) -> None:
        self.config, self.device, self.precision = config, device, precision
        self.task = config.build_task()
        self.model = new_model(config).to(device)
        self.optimizer = Optimizer(self.model, config.train)
        self.step = 0
        self.seconds = 0.0
        self.curve: list[CurvePoint] = []
        self.loss_sum = torch.zeros((), device=device)  # since the curve's last point

    def advance(self) -> None:
        """One step. Nothing in it makes the host wait for a GPU."""
        batch = training_batch(self.config, self.task, self.step).to(self.device)
        # Seeded in case a plug-in draws random numbers, as dropout does.
        with (
            seeded("step", self.config.seed, self.step),
            devices.autocast(self.precision, self.device),
        ):
            last = batch.targets.shape[1]
            logits = self.model(batch.tokens, positions=batch.positions, last=last)
        flat = logits.flatten(0, 1).float()
        loss = F.cross_entropy(flat, batch.targets.flatten(), ignore_index=UNSCORED)
        loss.backward()
        self.optimizer.step(learning_rate(self.config.train, self.step))
        self.loss_sum += loss.detach()
        self.step += 1

    def log(self) -> CurvePoint:
        loss = self.loss_sum.item() / (self.step - (self.curve[-1].step if self.curve else 0))
        if not math.isfinite(loss):
            raise Diverged(f"the loss was {loss} by step {self.step}; try a lower train.lr")
        self.loss_sum.zero_()
        lr = learning_rate(self.config.train, self.step - 1)
        self.curve.append(CurvePoint(step=self.step, loss=loss, lr=lr))
        return self.curve[-1]

    def save(self, folder: RunFolder) -> None:
        weights = {f"model.{key}": value for key, value in self.model.state_dict().items()}
        folder.write_tensors(
            folder.checkpoint_path,
            {**weights, **self._other_state()},
            step=self.step,
            seconds=self.seconds,
            curve=[point.model_dump() for point in self.curve],
        )
        folder.write_curve(self.curve)

    def restore(self, folder: RunFolder) -> None:
        tensors, notes = folder.read_tensors(folder.checkpoint_path)
        weights = {
            k.removeprefix("model."): v for k, v in tensors.items() if k.startswith("model.")
        }
        load_weights(self.model, weights, folder.checkpoint_path)
        for key, tensor in self._other_state().items():
            tensor.copy_(tensors[key])
        self.step, self.seconds = notes["step"], notes["seconds"]
        self.curve = [CurvePoint(**point) for point in notes["curve"]]

    def _other_state(self) -> dict[str, Tensor]:
        optimizer = {f"optimizer.{key}": value for key, value in self.optimizer.state.items()}
        return {**optimizer, "loss_sum": self.loss_sum}


def train_run(
    config: Config,
    folder: RunFolder,
    device: torch.device,
    threads: int,
    listener: Listener,
    stop: StopFlag,
) -> None:
    """Train to the end, from the checkpoint if there is one. The caller holds the lock."""
    trainer, provenance = _start(config, folder, device, threads)
    if trainer.step:
        listener(Event("note", config.name, f"resuming from step {trainer.step}"))
    settings = config.train
    with devices.using_threads(provenance.threads):
        listener(Event("training", config.name, "", trainer.step, settings.steps))
        while trainer.step < settings.steps:
            started = time.perf_counter()
            trainer.advance()
            if trainer.step % settings.log_every == 0 or trainer.step == settings.steps:
                text = f"loss {trainer.log().loss:.4f}"
                listener(Event("training", config.name, text, trainer.step, settings.steps))
            trainer.seconds += time.perf_counter() - started
            stopping = stop.requested  # read once, or it could turn true between these two tests
            if stopping or trainer.step % settings.checkpoint_every == 0:
                trainer.save(folder)
            if stopping:
                stop.check()
        loss = validation_loss(trainer.model.eval(), config)
    if not math.isfinite(loss):
        raise Diverged(f"the validation loss is {loss}; try a lower train.lr")
    folder.write_tensors(folder.weights_path, trainer.model.state_dict())
    folder.write_curve(trainer.curve)
    seconds = round(trainer.seconds, 2)
    folder.update(trained=Trained(steps=trainer.step, seconds=seconds, validation_loss=loss))
    folder.checkpoint_path.unlink(missing_ok=True)


def _start(
    config: Config, folder: RunFolder, device: torch.device, threads: int
) -> tuple[Trainer, Provenance]:
    """A run resumes with the threads and precision that it began with: both change the rounding."""
    began = folder.read_record().provenance
    if began and folder.checkpoint_path.exists():
        trainer = Trainer(config, device, began.precision)
        try:
            trainer.restore(folder)
        except FileError as error:
            warn(f"{error}; training from the start")
        else:
            return trainer, began
    provenance = Provenance(
        posx=__version__,
        torch=str(torch.__version__),
        python=platform.python_version(),
        device=device.type,
        hardware=devices.hardware_name(device),
        threads=threads,
        precision=devices.choose_precision(config.train.precision, device),
        started=datetime.now(timezone.utc).isoformat(timespec="seconds"),
    )
    folder.update(provenance=provenance)
    return Trainer(config, device, provenance.precision), provenance
