"""The inner contractions for independent columns.

They work on the tiles of `tiles.py`. A *standard* density is that of y = (x - mean) whitener. A
*table* holds `padded` scores for each cell, and each entry of a row names one cell. `offset` holds
K offsets, and then what rounding took from them.
"""

import math
from typing import Any

from .simd import (
    Pointer,
    add_to,
    exp,
    inlined,
    inner,
    lanes,
    load,
    magnitude,
    narrow_zero,
    store,
    total,
    where_greater,
    wide_zero,
)
from .tiles import STAGED_ROWS

LINEAR, TABLE, LAPLACE, GUMBEL = range(4)
# Columns of a tile that stay in the first-level cache while every component reads them.
_LINEAR_COLUMNS = 96
# Beyond this, exp(y) is near float32's largest, and the score is -inf.
_LARGEST_GUMBEL = 80.0


@inner
def score_linear(
    tile: Pointer, d: int, k: int, coefficients: Pointer, offset: Pointer, scores: Pointer,
    stride: int,
) -> None:  # fmt: skip
    zero = wide_zero(tile)
    for begin in range(0, d, _LINEAR_COLUMNS):
        for a in range(0, k, 4):
            b, c, e = min(a + 1, k - 1), min(a + 2, k - 1), min(a + 3, k - 1)
            qa = qb = qc = qe = zero
            if not begin:
                qa, qb = zero + offset[k + a], zero + offset[k + b]
                qc, qe = zero + offset[k + c], zero + offset[k + e]
            for j in range(begin, min(begin + _LINEAR_COLUMNS, d)):
                x = load(tile + j * lanes(zero), zero)
                qa, qb = qa + x * coefficients[a * d + j], qb + x * coefficients[b * d + j]
                qc, qe = qc + x * coefficients[c * d + j], qe + x * coefficients[e * d + j]
            for i, part in enumerate((qa, qb, qc, qe)):
                if a + i < k and begin:
                    add_to(scores + (a + i) * stride, part)
                elif a + i < k:
                    store(scores + (a + i) * stride, part + offset[a + i])


@inner
def add_weighted_rows(
    rows: Pointer, n: int, d: int, share: Pointer, stride: int, k: int, first: Pointer,
    padded: int,
) -> None:  # fmt: skip
    """Add the plain sums of up to four components, with features in the lanes."""
    zero = narrow_zero(rows)
    step = lanes(zero)
    r1, r2, r3 = (
        share + min(1, k - 1) * stride,
        share + min(2, k - 1) * stride,
        share + (k - 1) * stride,
    )
    for begin in range(0, n, STAGED_ROWS):
        for j in range(0, d, 2 * step):
            a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = zero
            for m in range(begin, min(begin + STAGED_ROWS, n)):
                a, b = load(rows + (m * d + j), zero), load(rows + (m * d + j + step), zero)
                a0, a1, a2, a3 = a0 + a * share[m], a1 + a * r1[m], a2 + a * r2[m], a3 + a * r3[m]
                b0, b1, b2, b3 = b0 + b * share[m], b1 + b * r1[m], b2 + b * r2[m], b3 + b * r3[m]
            for i, (a, b) in enumerate(((a0, b0), (a1, b1), (a2, b2), (a3, b3))):
                if i < k:
                    add_to(first + (i * padded + j), a)
                if i < k and j + step < d:
                    add_to(first + (i * padded + j + step), b)


@inner
def add_chosen_sums(
    rows: Pointer, chosen: Pointer, n: int, d: int, share: Pointer, first: Pointer
) -> None:
    """Add one component's plain sums over some rows."""
    zero = narrow_zero(rows)
    step = lanes(zero)
    for begin in range(0, n, STAGED_ROWS):
        for j in range(0, d, 2 * step):
            a = b = zero
            for m in range(begin, min(begin + STAGED_ROWS, n)):
                x, weight = rows + (chosen[m] * d + j), share[chosen[m]]
                a, b = a + load(x, zero) * weight, b + load(x + step, zero) * weight
            add_to(first + j, a)
            if j + step < d:
                add_to(first + (j + step), b)


@inlined
def standard(gumbel: bool, y: Any, zero: Any) -> tuple[Any, Any]:
    """The log-density of Laplace's or of Gumbel's minimum, less its constant, and its slope."""
    if not gumbel:
        return zero - magnitude(y), where_greater(y, 0.0, -1.0, where_greater(zero, y, 1.0, 0.0))
    hazard = exp(where_greater(y, _LARGEST_GUMBEL, _LARGEST_GUMBEL, y))
    return where_greater(y, _LARGEST_GUMBEL, -math.inf, y - hazard), zero + 1.0 - hazard


@inner
def score_standard(
    gumbel: bool, tile: Pointer, d: int, k: int, mean: Pointer, whitener: Pointer, offset: Pointer,
    scores: Pointer, stride: int,
) -> None:  # fmt: skip
    zero = wide_zero(tile)
    for component in range(k):
        score = zero + offset[k + component]
        for j in range(d):
            y = load(tile + j * lanes(zero), zero) - mean[component * d + j]
            score += standard(gumbel, y * whitener[component * d + j], zero)[0]
        store(scores + component * stride, score + offset[component])


@inner
def add_slopes(
    gumbel: bool, tiles: Pointer, tile_stride: int, n: int, d: int, share: Pointer, mean: Pointer,
    whitener: Pointer, first: Pointer, second: Pointer,
) -> None:  # fmt: skip
    """Add one component's sums of the slope, and of the slope times y."""
    zero = wide_zero(tiles)
    width = lanes(zero)
    for j in range(d):
        slopes = products = zero
        for tile in range(n // width):
            y = (load(tiles + (tile * tile_stride + j * width), zero) - mean[j]) * whitener[j]
            weighted = standard(gumbel, y, zero)[1] * load(share + tile * width, zero)
            slopes += weighted
            products += where_greater(magnitude(weighted), 0.0, weighted * y, 0.0)  # y may be inf
        first[j] += total(slopes)
        second[j] += total(products)


@inner
def pull_columns(
    form: int, tile: Pointer, d: int, mean: Pointer, whitener: Pointer, share: Pointer,
    gradient: Pointer,
) -> None:  # fmt: skip
    """Add one component's slopes, times its shares, to a tile of gradients."""
    zero = wide_zero(tile)
    width, weight = lanes(zero), load(share, zero)
    for j in range(d):
        if form == LINEAR:
            add_to(gradient + j * width, weight * mean[j])
        else:
            y = (load(tile + j * width, zero) - mean[j]) * whitener[j]
            add_to(
                gradient + j * width, weight * standard(form == GUMBEL, y, zero)[1] * whitener[j]
            )


@inner
def score_table(
    tile: Pointer, d: int, k: int, table: Pointer, padded: int, offset: Pointer, scores: Pointer,
    stride: int, work: Pointer,
) -> None:  # fmt: skip
    """With the components in the lanes, for two rows at a time."""
    zero = narrow_zero(tile)
    step, width = lanes(zero), lanes(wide_zero(tile))
    for first in range(0, k, 2 * step):
        for row in range(0, width, 2):
            a0 = a1 = b0 = b1 = zero
            for j in range(d):
                a = table + (int(tile[j * width + row]) * padded + first)
                b = table + (int(tile[j * width + row + 1]) * padded + first)
                a0, a1 = a0 + load(a, zero), a1 + load(a + step, zero)
                b0, b1 = b0 + load(b, zero), b1 + load(b + step, zero)
            for i, part in enumerate((a0, a1, b0, b1)):
                store(work + i * step, part)
            for i in range(min(2 * step, k - first)):
                target = scores + ((first + i) * stride + row)
                target[0] = work[i] + offset[first + i]
                target[1] = work[2 * step + i] + offset[first + i]


@inlined
def four_cells(row: Pointer, j: int, d: int, padded: int) -> tuple[int, int, int, int]:
    """Read before any is added to, since a load may wait for the address of an earlier store."""
    a, b, c, e = row[j], row[min(j + 1, d - 1)], row[min(j + 2, d - 1)], row[min(j + 3, d - 1)]
    return int(a) * padded, int(b) * padded, int(c) * padded, int(e) * padded


@inner
def tally_chosen_rows(
    rows: Pointer, chosen: Pointer, n: int, d: int, share: Pointer, counts: Pointer, padded: int
) -> None:
    """Add one component's share of some rows to each of their cells."""
    for j in range(0, d, 4):
        for m in range(n):
            weight = share[chosen[m]]
            for i, place in enumerate(four_cells(rows + chosen[m] * d, j, d, padded)):
                if j + i < d:
                    counts[place] += weight


@inner
def tally_every_row(
    rows: Pointer, n: int, d: int, share: Pointer, stride: int, k: int, counts: Pointer,
    padded: int, work: Pointer,
) -> int:  # fmt: skip
    """The same for all rows, and for the components that fill four vectors. Returns how many."""
    zero = narrow_zero(counts)
    step = lanes(zero)
    k = min(k, 4 * step)
    for i in range(4 * step):
        for m in range(n):
            work[m * 4 * step + i] = share[i * stride + m] if i < k else 0.0
    for j in range(0, d, 4):  # four columns' counts stay in cache
        for m in range(n):
            own, places = work + m * 4 * step, four_cells(rows + m * d, j, d, padded)
            w0, w1 = load(own, zero), load(own + step, zero)
            w2, w3 = load(own + 2 * step, zero), load(own + 3 * step, zero)
            for i, place in enumerate(places):
                if j + i < d:
                    add_to(counts + place, w0)
                if j + i < d and k > step:
                    add_to(counts + (place + step), w1)
                if j + i < d and k > 2 * step:
                    add_to(counts + (place + 2 * step), w2)
                if j + i < d and k > 3 * step:
                    add_to(counts + (place + 3 * step), w3)
    return k
