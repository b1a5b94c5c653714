"""Several runs as one batched model, so that a step launches about as many kernels as one run's.

N is the number of runs, and P the number of parameters in each. Every tensor of every trainer
becomes a view of a row of the stack's. So at any step, each trainer can be saved, validated, or
taken on alone, just as if it had never been in a stack.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.func import functional_call, vmap

from posx import devices
from posx.errors import PosxError
from posx.model.attention.context import attention_context
from posx.tasks.base import UNSCORED
from posx.training.batches import training_batch
from posx.training.optimizer import BETAS, EPSILON, clipping_factor, muon_step
from posx.training.trainer import Trainer, averaging_rate, learning_rate


class Stack:
    """Trainers at the same step, whose configs differ only in seed, `lr` and `weight_decay`."""

    def __init__(self, trainers: Sequence[Trainer]) -> None:
        self.trainers = trainers
        self.first = trainers[0]
        optimizers = [trainer.optimizer for trainer in trainers]
        named = dict(self.first.model.named_parameters())
        name_of = {id(p): name for name, p in named.items()}
        # Muon's matrices, shape by shape; then AdamW's parameters, those that decay first.
        own = self.first.optimizer
        by_muon = [name_of[id(p)] for group in own.groups for p in group.matrices]
        by_adamw = sorted(own.adamw, key=lambda name: name not in own.matrices)
        order = [*by_muon, *by_adamw]

        self.weights = _share([[t.model.get_parameter(n) for n in order] for t in trainers])
        self.average = None
        if self.first.stored_model is not self.first.model:
            self.average = _share(
                [[t.stored_model.get_parameter(n) for n in order] for t in trainers]
            )
        views = _columns(self.weights, [named[name] for name in order])
        self.parameters = {
            name: view.requires_grad_(named[name].requires_grad)
            for name, view in zip(order, views, strict=True)
        }
        self.buffers = {
            name: _share([[t.model.get_buffer(name)] for t in trainers]).view(-1, *buffer.shape)
            for name, buffer in self.first.model.named_buffers()
        }
        self.loss_sums = _share([[trainer.loss_sum] for trainer in trainers])[:, 0]

        self.shapes = [group.weights for group in own.groups]
        self.matrices = _columns(self.weights, self.shapes)  # each [N, count, rows, columns]
        self.momenta = []
        for index, weights in enumerate(self.matrices):
            groups = [optimizer.groups[index] for optimizer in optimizers]
            self.momenta.append(_share([[group.momentum] for group in groups]).view(weights.shape))
            for group, row in zip(groups, weights, strict=True):
                group.weights.data = row
        self.adamw_from = sum(shape.numel() for shape in self.shapes)
        self.decayed = sum(named[name].numel() for name in by_adamw if name in own.matrices)

        def shared_state(part: str) -> Tensor:
            return _share([[o.state[f"{name}.{part}"] for name in by_adamw] for o in optimizers])

        self.means = shared_state("mean")
        self.squares = shared_state("square")
        self.counts = shared_state("step")
        decays = [trainer.config.train.weight_decay for trainer in trainers]
        self.idle: set[str] | None = None
        self.decays = torch.tensor(decays, device=self.first.device)[:, None]

    def advance(self) -> None:
        """The next step of every run. Nothing here makes the host wait for a GPU."""
        step = self.first.step
        rates = torch.tensor([learning_rate(t.config.train, step) for t in self.trainers])
        rates = devices.send(rates, self.first.device)[:, None]
        losses = self._losses()
        losses.sum().backward()
        with torch.no_grad():
            self._update(self._gradients(), rates, step + 1)
            self.loss_sums += losses
            if self.average is not None:
                self.average.lerp_(self.weights, averaging_rate(self.first.config.train, step))
        for trainer in self.trainers:
            trainer.step += 1

    def verify(self) -> None:
        """Raises PosxError unless each run's next loss is the one that it would have alone.

        A plug-in can keep state where a stack does not see it. This changes nothing.
        """
        before = {name: buffer.clone() for name, buffer in self.buffers.items()}
        with torch.no_grad():
            together = self._losses()
            alone = torch.stack(
                [trainer.loss_on(trainer.next_batch()) for trainer in self.trainers]
            )
        if not all(torch.equal(before[name], buffer) for name, buffer in self.buffers.items()):
            raise PosxError("the model changes a buffer as it runs")
        tolerance = 1e-4 if self.first.precision == "float32" else 5e-2
        if not torch.allclose(together, alone, tolerance, tolerance, equal_nan=True):
            raise PosxError("a run's loss is not the one that it has alone")

    def _losses(self) -> Tensor:
        """[N]"""
        first = self.first
        seeds = [trainer.config.seed for trainer in self.trainers]
        batch = training_batch(first.config, first.task, first.step, seeds).to(first.device)
        count = len(seeds)
        last = batch.targets.shape[1]

        def forward(state: dict[str, Tensor], tokens: Tensor, positions: Tensor | None) -> Tensor:
            return functional_call(
                first.model, state, tokens, {"positions": positions, "last": last}
            )

        tokens = batch.tokens.unflatten(0, (count, -1))
        positions = None if batch.positions is None else batch.positions.unflatten(0, (count, -1))
        for_all = vmap(forward, in_dims=(0, 0, None if positions is None else 0))
        with attention_context(fused=False), devices.autocast(first.precision, first.device):
            logits = for_all({**self.parameters, **self.buffers}, tokens, positions)
        targets = batch.targets.view(count, -1)
        each = F.cross_entropy(logits.flatten(0, 2).float(), targets.flatten(), reduction="none")
        return each.view(count, -1).sum(1) / (targets != UNSCORED).sum(1)

    def _gradients(self) -> Tensor:
        """[N, P], clipped for each run apart."""
        # Alone, AdamW passes over a parameter with no gradient. A zero does the same only always.
        idle = {name for name, p in self.parameters.items() if p.grad is None}
        self.idle = idle if self.idle is None else self.idle
        if idle != self.idle:
            raise PosxError(f"{min(idle ^ self.idle)} gets a gradient at some steps only")
        parts = []
        for parameter in self.parameters.values():
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            parts.append(gradient.reshape(len(gradient), -1))
            parameter.grad = None
        gradients = torch.cat(parts, dim=1)
        if clip := self.first.config.train.clip:
            gradients *= clipping_factor(torch.linalg.vector_norm(gradients, dim=1)[:, None], clip)
        return gradients

    def _update(self, gradients: Tensor, rates: Tensor, count: int) -> None:
        """`rates` is [N, 1], and `count` is the number of updates with this one."""
        muon_rates = rates * self.first.config.train.muon_ratio
        lr = muon_rates[..., None, None]
        decay = (muon_rates * self.decays)[..., None, None]
        parts = zip(self.matrices, self.momenta, _columns(gradients, self.shapes), strict=True)
        for weights, momentum, gradient in parts:
            muon_step(weights, momentum, gradient, lr, decay)

        # AdamW written out, since torch's takes one rate for all of its tensors.
        weights = self.weights[:, self.adamw_from :]
        gradient = gradients[:, self.adamw_from :]
        if self.decayed:
            weights[:, : self.decayed] *= 1 - rates * self.decays
        self.counts += 1
        self.means.lerp_(gradient, 1 - BETAS[0])
        self.squares.lerp_(gradient.square(), 1 - BETAS[1])
        spread = (self.squares / (1 - BETAS[1] ** count)).sqrt_().add_(EPSILON)
        weights.addcdiv_(self.means * rates, spread, value=-1 / (1 - BETAS[0] ** count))


def _share(rows: list[list[Tensor]]) -> Tensor:
    """[N, total]: a row for each run, of which that run's tensors become views."""
    whole = torch.stack([torch.cat([tensor.detach().flatten() for tensor in row]) for row in rows])
    for index, view in enumerate(_columns(whole, rows[0])):
        for row, own in zip(rows, view, strict=True):
            row[index].data = own
    return whole


def _columns(whole: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Views of the first columns of [N, total], one of shape [N, ...] for each of these."""
    sizes = [tensor.numel() for tensor in like]
    parts = whole[:, : sum(sizes)].split(sizes, dim=1)
    return [
        part.view(len(whole), *tensor.shape).detach()
        for part, tensor in zip(parts, like, strict=True)
    ]
