"""1.5-entmax (Peters et al. 2019, arXiv:1905.05702): a softmax whose weights can be exactly 0."""

import torch
from torch import Tensor

_NEWTON_STEPS = 10  # enough for float32, at a million keys


def entmax(logits: Tensor) -> Tensor:
    """[..., K] -> max(0, z / 2 - tau)^2, with the tau that makes each row add up to 1."""
    half = logits.float() / 2
    fixed = half.detach()
    # The norm of the excess is convex in tau, so Newton's method rises to the root from below.
    tau = fixed.amax(-1, keepdim=True) - 1
    for _ in range(_NEWTON_STEPS):
        excess = (fixed - tau).relu_()
        norm = torch.linalg.vector_norm(excess, dim=-1, keepdim=True)
        tau = tau + norm * (norm - 1) / excess.sum(-1, keepdim=True)
    # One more step, which moves nothing, gives tau its exact gradient.
    excess = (half - tau).relu()
    step = (excess.square().sum(-1, keepdim=True) - 1) / (2 * excess.detach().sum(-1, keepdim=True))
    return (half - tau - step).relu().square()
