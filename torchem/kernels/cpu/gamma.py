"""log Γ and its slope ψ in one pass, by Stirling's series after a shift."""

import math

import torch
from torch import Tensor

from ..threads import over_rows
from .cache import entry
from .gaussians import HALF_LOG_TAU
from .layout import buffer, flat
from .passes import Array
from .simd import WIDE_BYTES, lanes, load, log, pointer, store, where_greater, wide_zero
from .tiles import load_lanes, store_lanes

__all__ = ["values_and_slopes"]

# From here, the terms of the Bernoulli numbers B₂ to B₁₄ are exact to rounding.
_SHIFT = 10
_BERNOULLI = 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6
_TERMS = tuple((b / (2 * i * (2 * i - 1)), b / (2 * i)) for i, b in enumerate(_BERNOULLI, 1))[::-1]


@entry()
def _log_gamma(
    start: int, stop: int, arguments: Array, values: Array, slopes: Array, scratch: Array
) -> None:
    own = pointer(scratch)
    zero = wide_zero(own)
    for place in range(start, stop, lanes(zero)):
        count = min(lanes(zero), stop - place)
        load_lanes(pointer(arguments) + place, count, own)
        x = load(own, zero)
        x = where_greater(x, 1e300, math.nan, where_greater(x, 1e-300, x, math.nan))
        # x (x + 1) ... (x + 9) and its slope, with the factors paired from both ends.
        outer, product, slope = x * (x + (_SHIFT - 1)), zero + 1.0, zero
        for i in range(_SHIFT // 2):
            pair = outer + i * (_SHIFT - 1 - i)
            product, slope = product * pair, slope * pair + product
        slope = where_greater(x, _SHIFT, 0.0, slope * (x + x + (_SHIFT - 1)))
        product, z = where_greater(x, _SHIFT, 1.0, product), where_greater(x, _SHIFT, x, x + _SHIFT)
        inverse, log_z = (zero + 1.0) / z, log(z)
        square, of_value, of_slope = inverse * inverse, zero, zero
        for a, b in _TERMS:
            of_value, of_slope = of_value * square + a, of_slope * square + b
        store(own, (z - 0.5) * log_z - z - log(product) + (of_value * inverse + HALF_LOG_TAU))
        store_lanes(own, count, pointer(values) + place)
        if slopes.size:
            store(own, log_z - slope / product - (of_slope * inverse + 0.5) * inverse)
            store_lanes(own, count, pointer(slopes) + place)


def values_and_slopes(x: Tensor, wants_slopes: bool) -> tuple[Tensor, Tensor]:
    """Of float64 values; NaN outside 1e-300 to 1e300."""
    results = x.new_empty(x.shape), x.new_empty(x.shape if wants_slopes else 0)
    arrays, width = [flat(tensor, torch.float64) for tensor in (x, *results)], WIDE_BYTES // 8
    over_rows(
        lambda start, stop: _log_gamma(start, stop, *arrays, buffer(width, torch.float64)),
        x.numel(),
        width,
        256 * x.numel(),
    )
    return results
