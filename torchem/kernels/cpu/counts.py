"""Tables of counts in one pass each: whether they are counts, and a lookup summed over each row."""

import numpy as np
import torch
from torch import Tensor

from ..threads import over_rows
from .cache import entry
from .layout import buffer, flat
from .passes import Array
from .simd import (
    WIDE_BYTES,
    lanes,
    largest,
    load,
    magnitude,
    nearest_whole,
    pointer,
    total,
    where_greater,
    wide_zero,
)
from .tiles import load_lanes

__all__ = ["largest_count", "look_up"]

_STEP = 64


@entry()
def _largest_count(x: Array, scratch: Array) -> float:
    peak = fault = zero = wide_zero(pointer(scratch))
    for place in range(0, len(x), lanes(zero)):
        load_lanes(pointer(x) + place, min(lanes(zero), len(x) - place), pointer(scratch))
        value = load(pointer(scratch), zero)
        fault += magnitude(nearest_whole(magnitude(value)) - value)
        peak = where_greater(value, peak, value, peak)
    return largest(peak) if total(fault) == 0 else np.inf


@entry(fastmath={"reassoc"})
def _look_up(x: Array, table: Array, out: Array) -> None:
    d, line, own = len(x) // len(out), table.shape[1], int(table.shape[1] > 1)
    for row in range(len(out)):
        counts, found = pointer(x) + row * d, 0.0
        for j in range(d):
            found += pointer(table)[int(counts[j]) * line + j * own]
        out[row] = found


def largest_count(x: Tensor) -> float:
    """inf if a value is not a count, and it may be for counts of millions."""
    values, width = flat(x, x.dtype), WIDE_BYTES // x.element_size()
    peaks = over_rows(
        lambda a, b: _largest_count(values[a:b], buffer(width, x.dtype)),
        len(values),
        _STEP,
        8 * len(values),
    )
    return max(peaks)


def look_up(table: Tensor, x: Tensor) -> Tensor:
    """`Σⱼ table[xⱼ, j]` for each row. One column of the float64 table may stand for all."""
    out, (n, d), values = table.new_empty(len(x)), x.shape, flat(x, x.dtype)
    cells, sums = flat(table, torch.float64).reshape(table.shape), out.numpy()
    over_rows(lambda a, b: _look_up(values[a * d : b * d], cells, sums[a:b]), n, _STEP, 16 * n * d)
    return out
