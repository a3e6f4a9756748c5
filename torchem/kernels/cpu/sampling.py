"""From standard random values to a mixture's draws, in one pass each."""

import numpy as np
import torch
from torch import Tensor

from ..threads import over_rows
from .cache import entry
from .passes import Array
from .simd import pointer
from .standard import fill

__all__ = ["colour", "count_below", "fill"]

_STEP = 1024


@entry()
def _count_below(edges: Array, index: Array, values: Array, counts: Array, work: Array) -> None:
    """Bisection, a level at a time for many rows, so that no branch depends on a value."""
    (_, d, c), steps, low = edges.shape, pointer(edges), pointer(work)
    for begin in range(0, len(index), _STEP):
        rows, model = range(min(_STEP, len(index) - begin)), pointer(index) + begin
        for j in range(d):
            size, place = c, begin * d + j
            value, count = pointer(values) + place, pointer(counts) + place
            for row in rows:
                low[row] = (model[row] * d + j) * c
            while size > 1:
                half = size >> 1
                for row in rows:
                    low[row] += half & -int(steps[low[row] + half - 1] <= value[row * d])
                size -= half
            for row in rows:
                count[row * d] = low[row] - (model[row] * d + j) * c


@entry(fastmath={"reassoc", "contract"})
def _colour(noise: Array, index: Array, mean: Array, factors: Array, shared_by: int) -> None:
    d, columns = factors.shape[1:]
    for row in range(len(noise)):
        z, model = pointer(noise) + row * d, pointer(index)[row]
        centre = pointer(mean) + model * d
        factor = pointer(factors) + (model if shared_by == 1 else model // shared_by) * d * columns
        if columns == 1:
            for j in range(d):
                z[j] = centre[j] + factor[j] * z[j]
            continue
        for i in range(d - 1, -1, -1):  # last first, so that no input is overwritten early
            value = factor[i * d + i] * z[i]
            for j in range(i):
                value += factor[i * d + j] * z[j]
            z[i] = centre[i] + value


def count_below(steps: Tensor, index: Tensor, values: Tensor) -> Tensor:
    """How many of `steps[index]`, `(n, D, C)`, each value reaches; none reaches the last.

    It overwrites the float64 values, since new memory would take as long as the search.
    """
    out = values.view(torch.int64)
    edges, *rows = (tensor.contiguous().numpy() for tensor in (steps, index, values, out))
    over_rows(
        lambda a, b: _count_below(edges, *(own[a:b] for own in rows), np.empty(_STEP, np.int64)),
        len(index),
        _STEP,
        16 * values.numel() * steps.shape[-1].bit_length(),
    )
    return out


def colour(noise: Tensor, index: Tensor, mean: Tensor, factors: Tensor) -> Tensor:
    """Turn each row z into mean + factor z, in place, for the model at its `index`.

    `factors` are lower triangular, or diagonals `(M, D, 1)`. Neighbouring models may share one.
    """
    rows, which = noise.numpy(), index.contiguous().numpy()
    values = [tensor.detach().type(noise.dtype).contiguous().numpy() for tensor in (mean, factors)]
    over_rows(
        lambda a, b: _colour(rows[a:b], which[a:b], *values, len(mean) // len(factors)),
        len(rows),
        _STEP,
        len(rows) * (32 + 2 * factors[0].numel()),
    )
    return noise
