"""From standard random values to a mixture's draws, in one pass each."""

import numpy as np
import torch
from torch import Tensor

from ..threads import over_rows
from .passes import Array, entry
from .simd import pointer

__all__ = ["colour", "count_below"]

_STEP = 1024


@entry()
def _count_below(edges: Array, values: Array, counts: Array, work: Array) -> None:
    """Bisection, a level at a time for many rows, so that no branch depends on a value."""
    steps, low = pointer(edges), pointer(work)
    for begin in range(0, len(values), _STEP):
        rows, size, value = (
            range(min(_STEP, len(values) - begin)),
            len(edges),
            pointer(values) + begin,
        )
        for row in rows:
            low[row] = 0
        while size > 1:
            half = size >> 1
            for row in rows:
                low[row] += half & -int(steps[low[row] + half - 1] <= value[row])
            size -= half
        for row in rows:
            pointer(counts)[begin + row] = low[row]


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


def count_below(steps: Tensor, values: Tensor) -> Tensor:
    """`searchsorted(steps, values, right=True)`, over float64 values that lie below the last step.

    It overwrites them, since new memory would take as long as the search.
    """
    out = values.view(torch.int64)
    edges, flat, counts = (tensor.view(-1).numpy() for tensor in (steps, values, out))
    work = 16 * len(flat) * len(edges).bit_length()
    over_rows(
        lambda a, b: _count_below(edges, flat[a:b], counts[a:b], np.empty(_STEP, np.int64)),
        len(flat),
        _STEP,
        work,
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
