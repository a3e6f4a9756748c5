"""Other ways than the posterior to share rows among a mixture's components."""

import torch
from torch import Tensor

from ..numerics import finite, normalize

__all__ = ["ASSIGNMENTS", "assign"]

ASSIGNMENTS = ("soft", "hard", "sinkhorn")
_STAGES, _STEPS = 6, 12


def _balanced(scores: Tensor, weights: Tensor, target: Tensor) -> Tensor:
    """Scale rows and columns in turn, until each component has its `target` share.

    Sharp scores would take thousands of turns, so it starts from flattened ones and sharpens them.
    """
    possible = scores.isfinite()
    gaps = (scores.amax(-2, keepdim=True) - scores).where(possible, 0.0).double()
    flattest, weights = gaps.mean((-2, -1), keepdim=True).clamp_min(1), weights.unsqueeze(-1)
    bonus = torch.zeros_like(gaps[..., :1])
    for stage in range(_STAGES - 1, -1, -1):
        temperature = flattest ** (stage / (_STAGES - 1))
        kernel, by_row = (
            normalize((scores + bonus) / temperature)[1].clamp_min(1e-100) * possible,
            weights,
        )
        for _ in range(_STEPS if stage else 3 * _STEPS):
            by_component = finite(target.unsqueeze(-1) / (kernel @ by_row))
            by_component = by_component / by_component.amax(-2, keepdim=True)
            by_row = finite(weights / (kernel.mT @ by_component))
        bonus = bonus + temperature * by_component.log()
    return kernel * by_component * by_row.mT


def assign(joint: Tensor, weights: Tensor, kind: str, temperature: float, target: Tensor) -> Tensor:
    """Weighted shares `(*batch, K, n)`, from log p(x, k)."""
    if kind == "hard":
        hard = torch.zeros_like(joint, dtype=torch.float64).scatter_(
            -2, joint.argmax(-2, True), 1.0
        )
        return hard * weights
    if kind == "soft":
        return normalize(joint / temperature)[1] * weights
    return _balanced(joint / temperature, weights, target)
