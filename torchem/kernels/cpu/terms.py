"""The functions of `kernels/terms.py`, on the tiles of `tiles.py`."""

import math
from typing import Any

from .simd import (
    Pointer,
    cosine,
    inlined,
    inner,
    lanes,
    load,
    log,
    magnitude,
    nearest_whole,
    sine,
    store,
    where_greater,
    wide_zero,
)

AS_THEY_ARE, LOGS, LOG_SQUARES, FRACTIONS, SHARES, ANGLES, MONOMIALS = range(7)
# In parts, whose products with a few thousand are exact.
_PI = 3.140625, 9.67502593994140625e-4, 1.509957990978376432e-7


@inlined
def cosine_and_sine(x: Any) -> tuple[Any, Any]:
    half_turns = nearest_whole(x * (1 / math.pi))
    rest = x - half_turns * _PI[0] - half_turns * _PI[1] - half_turns * _PI[2]
    sign = magnitude(half_turns - nearest_whole(half_turns * 0.5) * 2.0) * -2.0 + 1.0
    return cosine(rest) * sign, sine(rest) * sign


@inner
def make_terms(which: int, tile: Pointer, d: int) -> None:
    """Replace a tile's d columns by the first term of each, and put the other terms after them."""
    zero = wide_zero(tile)
    width, one = lanes(zero), zero + 1.0
    second, whole = d * width, zero
    for j in range(d if which == SHARES else 0):
        whole += load(tile + j * width, zero)
    scale = one / whole if which == SHARES else one
    for j in range(d):
        own = tile + j * width
        x = load(own, zero)
        if which == ANGLES:
            a, b = cosine_and_sine(x)
        elif which == MONOMIALS:
            seen = where_greater(magnitude(x), -1.0, x, 0.0)
            a, b = where_greater(zero + 1e154, magnitude(x), x, 0.0), seen * seen
            store(own + 2 * second, where_greater(magnitude(x), -1.0, 0.0, 1.0))
        else:
            a, b = log(x * scale), x
            if which == LOG_SQUARES:
                b = a * a
            elif which == FRACTIONS:
                rest = one - x
                b = log(rest) + (one - rest - x) / rest
        store(own, a)
        if which != SHARES:
            store(own + second, b)
