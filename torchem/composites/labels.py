"""What labels say of a mixture's components."""

from typing import Any

import torch
from torch import Tensor

__all__ = ["as_shares", "evidence", "log_evidence"]


def _allowed(labels: Tensor, k: int) -> Tensor:
    unknown = (labels == -1) | labels.isnan()
    return (labels == torch.arange(k, device=labels.device)[:, None]) | unknown


def evidence(labels: Tensor, k: int) -> Tensor:
    """The plausibility of each component for each row, `(K, n)`. An unknown label gives ones."""
    return labels.T if labels.ndim > 1 else _allowed(labels, k).double()


def as_shares(labels: Any, k: int) -> Tensor:
    """`(K, n)`, with zeros where a label says nothing."""
    plausible = evidence(labels, k)
    informative = plausible.amax(0) > plausible.amin(0) if k > 1 else plausible[0] > 0
    return plausible / plausible.sum(0) * informative


def log_evidence(labels: Tensor, k: int) -> Tensor:
    """Hard labels skip the logarithm, which is slow at zero."""
    if labels.ndim > 1:
        return labels.T.log()
    return labels.new_zeros(()).where(_allowed(labels, k), -torch.inf)
