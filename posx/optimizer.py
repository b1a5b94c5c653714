"""Muon on the layers' matrices and AdamW on the rest, with gradient clipping.

torch.optim.Muon always works in bf16, which most laptop CPUs emulate many times slower, and it
takes one matrix at a time. Here matrices of one shape are stacked.
"""

from collections import defaultdict

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from posx.config.schema import TrainSettings
from posx.model import Transformer

_MOMENTUM = 0.95
_BETAS = (0.9, 0.99)
# Jordan et al. 2024, "Muon: an optimizer for hidden layers in neural networks".
_NEWTON_SCHULZ = [(3.4445, -4.7750, 2.0315)] * 5


def orthogonalize(x: Tensor) -> Tensor:
    """[N, rows, columns], rows <= columns -> the same with every singular value near 1."""
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for a, b, c in _NEWTON_SCHULZ:
        gram = torch.bmm(x, x.mT)
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Optimizer:
    def __init__(self, model: Transformer, settings: TrainSettings) -> None:
        self.settings = settings
        self.state: dict[str, Tensor] = {}
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.muon: dict[str, list[nn.Parameter]] = defaultdict(list)
        self.adamw: dict[str, nn.Parameter] = {}
        for name, p in self.parameters.items():
            if settings.optimizer == "muon" and name.startswith("layers.") and p.ndim == 2:
                self.muon[f"{min(p.shape)}x{max(p.shape)}.momentum"].append(p)
            else:
                self.adamw[name] = p
                self.state[f"{name}.mean"] = torch.zeros_like(p)
                self.state[f"{name}.square"] = torch.zeros_like(p)
                self.state[f"{name}.step"] = p.new_zeros(())
        for key, matrices in self.muon.items():
            self.state[key] = torch.stack([_wide(torch.zeros_like(p)) for p in matrices])

    @torch.no_grad()
    def step(self, lr: float) -> None:
        """Use up the gradients. Nothing here waits for the device."""
        parameters = list(self.parameters.values())
        if self.settings.clip:
            nn.utils.clip_grad_norm_(parameters, self.settings.clip, foreach=_foreach(parameters))
        self._step_muon(lr * self.settings.muon_ratio)
        self._step_adamw(lr)
        for p in parameters:
            p.grad = None

    def _step_muon(self, lr: float) -> None:
        for key, matrices in self.muon.items():
            gradients = torch.stack([_wide(p.grad) for p in matrices if p.grad is not None])
            momentum = self.state[key].lerp_(gradients, 1 - _MOMENTUM)
            updates = orthogonalize(gradients.lerp_(momentum, _MOMENTUM))
            for p, update in zip(matrices, updates, strict=True):
                if self.settings.weight_decay:
                    p.mul_(1 - lr * self.settings.weight_decay)
                _wide(p).sub_(update, alpha=lr * max(1, p.shape[0] / p.shape[1]) ** 0.5)

    def _step_adamw(self, lr: float) -> None:
        gradients = {name: p.grad for name, p in self.adamw.items() if p.grad is not None}
        parameters: list[Tensor] = [self.adamw[name] for name in gradients]
        means, squares, steps = (
            [self.state[f"{name}.{part}"] for name in gradients]
            for part in ("mean", "square", "step")
        )
        # The function, since constructing torch.optim.AdamW spends a second importing the compiler.
        adamw(
            parameters,
            list(gradients.values()),
            means,
            squares,
            [],
            steps,
            fused=True,
            amsgrad=False,
            beta1=_BETAS[0],
            beta2=_BETAS[1],
            lr=lr,
            weight_decay=self.settings.weight_decay if self.settings.optimizer == "adamw" else 0,
            eps=1e-8,
            maximize=False,
        )


def _foreach(parameters: list[nn.Parameter]) -> bool | None:
    return True if parameters[0].is_cpu else None


def _wide(matrix: Tensor) -> Tensor:
    return matrix.T if matrix.shape[0] > matrix.shape[1] else matrix
