"""From standard random values to a mixture's draws, in one pass each."""

import torch
from torch import Tensor

from ..threads import over_rows
from .passes import Array, entry

__all__ = ["colour", "count_below"]

_STEP = 64


@entry()
def _count_below(steps: Array, values: Array, out: Array) -> None:
    for row in range(len(values)):
        low, size = 0, len(steps)
        while size > 1:  # with no branch on the values, which would be mispredicted
            half = size >> 1
            low += half * (steps[low + half - 1] <= values[row])
            size -= half
        out[row] = low


@entry(fastmath={"reassoc", "contract"})
def _colour(noise: Array, index: Array, mean: Array, factors: Array, shared_by: int) -> None:
    d, full = noise.shape[1], factors.shape[2] > 1
    for row in range(len(noise)):
        z, model = noise[row], index[row]
        centre, factor = mean[model], factors[model if shared_by == 1 else model // shared_by]
        if not full:
            for j in range(d):
                z[j] = centre[j] + factor[j, 0] * z[j]
            continue
        for i in range(d - 1, -1, -1):  # last first, so that no input is overwritten early
            value = factor[i, 0] * z[0]
            for j in range(1, i + 1):
                value += factor[i, j] * z[j]
            z[i] = centre[i] + value


def count_below(steps: Tensor, values: Tensor) -> Tensor:
    """`searchsorted(steps, values, right=True)`, for values below the last step."""
    out = torch.empty_like(values, dtype=torch.int64)
    edges, flat, counts = (tensor.view(-1).numpy() for tensor in (steps, values, out))
    work = 16 * len(flat) * len(edges).bit_length()
    over_rows(lambda a, b: _count_below(edges, flat[a:b], counts[a:b]), len(flat), _STEP, work)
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
