"""Standard random values, in vectors.

NumPy's SFC64 generator runs in many lanes at once. Each block of values has lanes of its own, whose
states torch draws. Normals come in pairs, by Box and Muller's transform.
"""

import math

import numpy as np
import torch
from torch import Tensor

from ..threads import over_rows
from .cache import entry
from .layout import buffer
from .passes import Array
from .simd import (
    Pointer,
    cosine,
    inlined,
    inner,
    lanes,
    load,
    log,
    pointer,
    sine,
    sqrt,
    store,
    wide_zero,
)

__all__ = ["fill"]

LANES = 32
_KINDS = "uniform", "exponential", "normal"
_UNIFORM, _EXPONENTIAL, _NORMAL = range(3)
# Values that one set of lanes gives, and values that stay in cache until they are transformed.
_BLOCK, _STAGE = 1 << 15, 1024
# By a value's bytes: the bits of a word that make fractions, and those that put 1 before each.
_BITS = {4: (0x007FFFFF007FFFFF, 0x3F8000003F800000), 8: (0x000FFFFFFFFFFFFF, 0x3FF0000000000000)}


@inner
def advance(state: Pointer, count: int, kept: int, ones: int, words: Pointer) -> None:
    """Step each lane's a, b and c, which lie in three lines. `count` is their shared counter."""
    for lane in range(LANES):
        a, b, c = state[lane], state[LANES + lane], state[2 * LANES + lane]
        word = a + b + np.uint64(count)
        state[lane] = b ^ b >> np.uint64(11)
        state[LANES + lane] = c + (c << np.uint64(3))
        state[2 * LANES + lane] = (c << np.uint64(24) | c >> np.uint64(40)) + word
        words[lane] = word & np.uint64(kept) | np.uint64(ones)


@inlined
def pair_up(radii: Pointer, angles: Pointer) -> None:
    """Turn two vectors of uniform values into normal ones."""
    zero = wide_zero(radii)
    radius, half = sqrt(log(load(radii, zero)) * -2.0), (load(angles, zero) - 0.5) * math.pi
    s, c = sine(half), cosine(half)
    store(radii, radius * (c - s) * (c + s))
    store(angles, radius * s * (c + c))


@entry()
def _fill(
    start: int, stop: int, states: Array, kind: int, kept: int, ones: int, below_one: float,
    out: Array, stage: Array, words: Array,
) -> None:  # fmt: skip
    """`words` is a view of `stage`. Less `below_one`, a word's values are neither 0 nor 1."""
    zero, values, steps = wide_zero(pointer(out)), pointer(stage), len(words) // LANES
    for first in range(start, stop, _STAGE):
        state, done = (
            pointer(states) + first // _BLOCK * 3 * LANES,
            first % _BLOCK // _STAGE * steps,
        )
        for step in range(steps):
            advance(state, done + step, kept, ones, pointer(words) + step * LANES)
        for i in range(0, _STAGE, lanes(zero)):
            uniform = load(values + i, zero) - below_one
            store(values + i, zero - log(uniform) if kind == _EXPONENTIAL else uniform)
        for i in range(0, _STAGE // 2 if kind == _NORMAL else 0, lanes(zero)):
            pair_up(values + i, values + (_STAGE // 2 + i))
        for i in range(min(_STAGE, stop - first)):
            (pointer(out) + first)[i] = values[i]


def fill(kind: str, out: Tensor, generator: torch.Generator | None) -> Tensor:
    """Overwrite a contiguous tensor with "uniform", "exponential" or "normal" values."""
    values = out.numpy().reshape(-1)
    seeds = out.new_empty(-(-len(values) // _BLOCK), 3, LANES, dtype=torch.int64)
    states = seeds.random_(-(2**63), None, generator=generator).numpy().view(np.uint64)
    constants = _KINDS.index(kind), *_BITS[values.itemsize], 1 - torch.finfo(out.dtype).eps / 2

    def task(start: int, stop: int) -> None:
        stage = buffer(_STAGE, out.dtype)
        _fill(start, stop, states, *constants, values, stage, stage.view(np.uint64))

    over_rows(task, len(values), _BLOCK, 48 * len(values))
    return out
