"""Large tables of counts on the host, which torch would pass over many times."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .dispatch import select_module

__all__ = ["largest_count", "row_sums"]

_FEWEST_VALUES, _SHORT_TABLE = 1 << 18, 256


def largest_count(x: Tensor) -> float:
    """Of many values that are all whole and not negative. inf if they are not, or are few."""
    kernel = select_module("counts", x, _FEWEST_VALUES)
    return kernel.largest_count(x) if kernel else math.inf


def row_sums(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`function(x).sum(-1)` for counts `(n, D)`. A count that repeats is looked up."""
    kernel = None if x.requires_grad else select_module("counts", x, _FEWEST_VALUES)
    if kernel is None or (size := kernel.largest_count(x) + 1) > max(len(x) / 4, _SHORT_TABLE):
        return function(x).sum(-1)
    counts = torch.arange(int(size), dtype=torch.float64, device=x.device)
    return kernel.look_up(function(counts.unsqueeze(1)), x)
