"""What labels say of a mixture's components."""

import torch
from torch import Tensor

__all__ = ["evidence"]


def evidence(labels: Tensor, k: int) -> Tensor:
    """The plausibility of each component for each row, `(K, n)`. An unknown label gives ones."""
    if labels.ndim > 1:
        return labels.T
    matches = labels == torch.arange(k, device=labels.device)[:, None]
    return (matches | (labels == -1) | labels.isnan()).double()
