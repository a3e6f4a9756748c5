"""What labels say of a mixture's components."""

import torch
from torch import Tensor

__all__ = ["evidence", "log_evidence"]


def _allowed(labels: Tensor, k: int) -> Tensor:
    unknown = (labels == -1) | labels.isnan()
    return (labels == torch.arange(k, device=labels.device)[:, None]) | unknown


def evidence(labels: Tensor, k: int) -> Tensor:
    """The plausibility of each component for each row, `(K, n)`. An unknown label gives ones."""
    return labels.T if labels.ndim > 1 else _allowed(labels, k).double()


def log_evidence(labels: Tensor, k: int) -> Tensor:
    """Hard labels skip the logarithm, which is slow at zero."""
    if labels.ndim > 1:
        return labels.T.log()
    return labels.new_zeros(()).where(_allowed(labels, k), -torch.inf)
