"""Other ways than the posterior to share rows among a mixture's components."""

import torch
from torch import Tensor

from ..numerics import finite, normalize

__all__ = ["ASSIGNMENTS", "assign"]

ASSIGNMENTS = ("soft", "hard", "sinkhorn")
_SINKHORN_STEPS = 50


def _balanced(posterior: Tensor, weights: Tensor, target: Tensor) -> Tensor:
    """Scale rows and columns in turn, until each component has its `target` share."""
    kernel, by_row = posterior.clamp_min(1e-200), weights.unsqueeze(-1)
    for _ in range(_SINKHORN_STEPS):
        by_component = finite(target.unsqueeze(-1) / (kernel @ by_row))
        by_component = by_component / by_component.amax(-2, keepdim=True)
        by_row = finite(weights.unsqueeze(-1) / (kernel.mT @ by_component))
    return kernel * by_component * by_row.mT


def assign(joint: Tensor, weights: Tensor, kind: str, temperature: float, target: Tensor) -> Tensor:
    """Weighted shares `(*batch, K, n)`, from log p(x, k)."""
    if kind == "hard":
        hard = torch.zeros_like(joint, dtype=torch.float64).scatter_(
            -2, joint.argmax(-2, True), 1.0
        )
        return hard * weights
    posterior = normalize(joint / temperature)[1]
    if kind == "soft":
        return posterior * weights
    return _balanced(posterior, weights, target).masked_fill(joint.isneginf(), 0.0)
