"""Products of many rows with a few vectors, in float64 with no float64 copy of the rows."""

from typing import Any

import torch
from torch import Tensor

from ..threads import over_rows
from .cache import entry
from .passes import Array

__all__ = ["project", "weighted_sums"]

_STEP = 64


@entry(fastmath={"reassoc", "contract"})
def _project(x: Array, vectors: Array, out: Array, start: int) -> None:
    for row in range(len(x)):
        for m in range(len(vectors)):
            product = 0.0
            for j in range(x.shape[1]):
                product += x[row, j] * vectors[m, j]
            out[m, start + row] = product


@entry(fastmath={"contract"})
def _weighted_sums(x: Array, weights: Array, out: Array, start: int) -> None:
    for row in range(len(x)):
        for m in range(len(out)):
            weight = weights[m, start + row]
            for j in range(x.shape[1]):
                out[m, j] += weight * x[row, j]


def _arrays(*tensors: Tensor) -> list[Any]:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


def project(x: Tensor, vectors: Tensor) -> Tensor:
    """`vectors @ x.T`."""
    out = vectors.new_empty(len(vectors), len(x))
    rows, *others = _arrays(x, vectors, out)
    over_rows(lambda a, b: _project(rows[a:b], *others, a), len(x), _STEP, 4 * x.numel())
    return out


def weighted_sums(x: Tensor, weights: Tensor) -> Tensor:
    """`weights @ x`."""
    rows, factors = _arrays(x, weights)

    def task(start: int, stop: int) -> Tensor:
        out = weights.new_zeros(len(weights), x.shape[1])
        _weighted_sums(rows[start:stop], factors, out.numpy(), start)
        return out

    return torch.stack(over_rows(task, len(x), _STEP, 4 * x.numel())).sum(0)
