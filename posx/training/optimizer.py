"""Muon on the layers' matrices and AdamW on the rest, with gradient clipping.

torch.optim.Muon always works in bf16, which most laptop CPUs emulate many times slower, and it
takes one matrix at a time. Here matrices of one shape go together.
"""

from collections import defaultdict

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from posx.config.sections import TrainSettings
from posx.model.transformer import Transformer

MOMENTUM = 0.9
BETAS = (0.9, 0.99)
EPSILON = 1e-8
# Each step maps a singular value s to a s + b s^3 + c s^5: the odd quintic nearest to 1 over the
# range that the step before it leaves. Three take 0.01..1 to 0.72..1.28, and trained as well as
# Muon's usual five.
_NEWTON_SCHULZ = [(8.0551, -23.2774, 17.0226), (3.6242, -2.6866, 0.5242), (2.6621, -1.9623, 0.4444)]


def orthogonalize(x: Tensor) -> Tensor:
    """[N, rows, columns] -> the same, with every singular value near 1."""
    if x.shape[1] > x.shape[2]:
        return orthogonalize(x.mT).mT
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_(min=1e-7)
    for a, b, c in _NEWTON_SCHULZ:
        gram = torch.bmm(x, x.mT)
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        x = torch.bmm(factor, x)
    return x


def muon_step(
    weights: Tensor, momentum: Tensor, gradients: Tensor, lr: Tensor | float, decay: Tensor | float
) -> None:
    """In place, on [..., rows, columns]. `lr` and `decay` broadcast to that."""
    rows, columns = weights.shape[-2:]
    momentum.lerp_(gradients, 1 - MOMENTUM)
    update = orthogonalize(gradients.lerp_(momentum, MOMENTUM).reshape(-1, rows, columns))
    weights.mul_(1 - decay)
    step_size = torch.as_tensor(-lr * max(1, rows / columns) ** 0.5)
    weights.addcmul_(update.reshape(weights.shape), step_size)


def clipping_factor(norm: Tensor, clip: float) -> Tensor:
    return (clip / (norm + 1e-6)).clamp_(max=1)


class MuonGroup:
    """Matrices of one shape, which become views of one tensor so that one operation moves all."""

    def __init__(self, matrices: list[nn.Parameter]) -> None:
        self.matrices = matrices
        self.weights = torch.stack([matrix.detach() for matrix in matrices])
        self.momentum = torch.zeros_like(self.weights)
        for matrix, view in zip(matrices, self.weights, strict=True):
            matrix.data = view

    def gradients(self) -> Tensor:
        return torch.stack(
            [torch.zeros_like(m) if m.grad is None else m.grad for m in self.matrices]
        )

    def step(self, gradients: Tensor, lr: float, weight_decay: float) -> None:
        muon_step(self.weights, self.momentum, gradients, lr, lr * weight_decay)


class Optimizer:
    """`state` is a flat dict of tensors, which are updated in place."""

    def __init__(self, model: Transformer, settings: TrainSettings) -> None:
        self.settings = settings
        self.state: dict[str, Tensor] = {}
        self.parameters = list(model.parameters())
        # The layers' matrices: all that Muon takes, and all that decays under either optimiser.
        self.matrices = {
            name
            for name, p in model.named_parameters()
            if name.startswith("layers.") and p.ndim == 2
        }
        self.adamw: dict[str, nn.Parameter] = {}
        by_shape: dict[str, list[nn.Parameter]] = defaultdict(list)
        for name, p in model.named_parameters():
            if settings.optimizer == "muon" and name in self.matrices:
                by_shape[f"{p.shape[0]}x{p.shape[1]}"].append(p)
            else:
                self.adamw[name] = p
                self.state[f"{name}.mean"] = torch.zeros_like(p)
                self.state[f"{name}.square"] = torch.zeros_like(p)
                self.state[f"{name}.step"] = p.new_zeros(())
        self.groups = [MuonGroup(matrices) for matrices in by_shape.values()]
        for shape, group in zip(by_shape, self.groups, strict=True):
            self.state[f"{shape}.momentum"] = group.momentum

    @torch.no_grad()
    def step(self, lr: float) -> None:
        """Use up the gradients, at the rate `lr`. Nothing here waits for a GPU."""
        settings = self.settings
        stacked = [group.gradients() for group in self.groups]
        others = {name: p.grad for name, p in self.adamw.items() if p.grad is not None}
        if settings.clip:
            gradients = [*stacked, *others.values()]
            norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
            factor = clipping_factor(norm, settings.clip)
            if not factor.is_cpu or factor.item() != 1:
                torch._foreach_mul_(gradients, factor)
        for group, gradient in zip(self.groups, stacked, strict=True):
            group.step(gradient, lr * settings.muon_ratio, settings.weight_decay)
        decayed = {k: g for k, g in others.items() if k in self.matrices}
        self._step_adamw(decayed, lr, settings.weight_decay)
        self._step_adamw({k: g for k, g in others.items() if k not in decayed}, lr, 0)
        for p in self.parameters:
            p.grad = None

    def _step_adamw(self, gradients: dict[str, Tensor], lr: float, weight_decay: float) -> None:
        if not gradients:
            return
        parameters: list[Tensor] = [self.adamw[name] for name in gradients]
        # The function, since constructing torch.optim.AdamW spends a second importing the compiler.
        adamw(
            parameters,
            list(gradients.values()),
            [self.state[f"{name}.mean"] for name in gradients],
            [self.state[f"{name}.square"] for name in gradients],
            [],
            [self.state[f"{name}.step"] for name in gradients],
            fused=True,
            amsgrad=False,
            beta1=BETAS[0],
            beta2=BETAS[1],
            lr=lr,
            weight_decay=weight_decay,
            eps=EPSILON,
            maximize=False,
        )
