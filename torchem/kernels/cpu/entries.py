"""Scores and their gradients where each entry has values of its own."""

import math

import torch
from torch import Tensor

from ..threads import over_rows
from .cache import entry
from .gaussians import HALF_LOG_TAU, log1p, normal_terms
from .layout import buffer, flat
from .passes import Array
from .simd import (
    WIDE_BYTES,
    exp,
    lanes,
    load,
    magnitude,
    pointer,
    store,
    where_greater,
    wide_zero,
)
from .tiles import load_lanes, store_lanes

__all__ = ["scores_and_slopes"]


@entry()
def _entries(
    start: int, stop: int, x: Array, first: Array, second: Array, terms: Array, by_first: Array,
    by_second: Array, scratch: Array,
) -> None:  # fmt: skip
    """With no `second` values, the first are a Bernoulli's logits."""
    a = pointer(scratch)
    zero = wide_zero(a)
    width = lanes(zero)
    b, c = a + width, a + 2 * width
    for model in range(0, len(first), len(x)):
        for place in range(start, stop, width):
            count, own = min(width, stop - place), model + place
            load_lanes(pointer(x) + place, count, a)
            load_lanes(pointer(first) + own, count, b)
            value, parameter = load(a, zero), load(b, zero)
            if second.size:
                load_lanes(pointer(second) + own, count, c)
                score, slope, other = normal_terms(value - parameter, load(c, zero), zero)
                score -= HALF_LOG_TAU
                store(c, other)
                store_lanes(c, count, pointer(by_second) + own)
            else:
                sign = where_greater(
                    magnitude(value - value * value), 0.0, math.nan, value + value - 1.0
                )
                odds = parameter * sign
                small = exp(zero - magnitude(odds))
                inverse = (zero + 1.0) / (small + 1.0)
                score = where_greater(odds, 0.0, 0.0, odds) - log1p(small)
                slope = where_greater(odds, 0.0, small, 1.0) * inverse * sign
            store(a, score)
            store(b, slope)
            store_lanes(a, count, pointer(terms) + own)
            store_lanes(b, count, pointer(by_first) + own)


def scores_and_slopes(x: Tensor, *values: Tensor) -> list[Tensor]:
    """Each entry's score, and its gradient by each value. NaN where float32 does not serve."""
    results = [x.new_empty(values[0].shape) for _ in range(1 + len(values))]
    absent = [None] * (2 - len(values))
    arrays = [flat(tensor, torch.float32) for tensor in (x, *values, *absent, *results, *absent)]
    width = WIDE_BYTES // 4
    over_rows(
        lambda start, stop: _entries(start, stop, *arrays, buffer(3 * width, torch.float32)),
        x.numel(),
        width,
        64 * values[0].numel(),
    )
    return results
