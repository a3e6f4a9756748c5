"""The inner contractions for Gaussians, on the tiles of `tiles.py`.

`offset` holds K offsets, and then the distances that stand for what rounding took from them.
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
    log,
    magnitude,
    narrow_zero,
    store,
    total,
    where_greater,
    wide_zero,
)
from .tiles import STAGED_ROWS

HALF_LOG_TAU = math.log(2 * math.pi) / 2
# Beyond these the score is NaN, which sends the rows to the torch path.
_LARGEST_RATIO, _LARGEST_LOG_SCALE = 1e37, 40.0


@inlined
def log1p(x: Any) -> Any:
    """Of x ≥ 0. What 1 + x rounds away counts only below 1, where the slope is about 1 - x."""
    whole = x + 1.0
    return log(whole) + where_greater(x, 1.0, 0.0, (x - (whole - 1.0)) * (whole - x - x))


@inlined
def normal_terms(deviation: Any, log_scale: Any, zero: Any) -> tuple[Any, Any, Any]:
    """One entry's score without its constant, and its gradients by the mean and the log scale."""
    inverse = where_greater(
        magnitude(log_scale), _LARGEST_LOG_SCALE, math.nan, exp(zero - log_scale)
    )
    z = deviation * inverse
    return z * z * -0.5 - log_scale, z * inverse, z * z - 1.0


@inlined
def score_diagonal(
    tile: Pointer, d: int, k: int, mean: Pointer, whitener: Pointer, whitener_stride: int,
    offset: Pointer, scores: Pointer, stride: int,
) -> None:  # fmt: skip
    zero = wide_zero(tile)
    for a in range(k & -4, k):
        qa = zero + offset[k + a]
        for j in range(d):
            x = load(tile + j * lanes(zero), zero)
            y = (x - mean[a * d + j]) * whitener[a * whitener_stride + j]
            qa += y * y
        store(scores + a * stride, qa * -0.5 + offset[a])
    for a in range(0, k & -4, 4):
        b, c, e = a + 1, a + 2, a + 3
        qa, qb = zero + offset[k + a], zero + offset[k + b]
        qc, qe = zero + offset[k + c], zero + offset[k + e]
        for j in range(d):
            x = load(tile + j * lanes(zero), zero)
            y = (x - mean[a * d + j]) * whitener[a * whitener_stride + j]
            qa += y * y
            y = (x - mean[b * d + j]) * whitener[b * whitener_stride + j]
            qb += y * y
            y = (x - mean[c * d + j]) * whitener[c * whitener_stride + j]
            qc += y * y
            y = (x - mean[e * d + j]) * whitener[e * whitener_stride + j]
            qe += y * y
        store(scores + a * stride, qa * -0.5 + offset[a])
        store(scores + b * stride, qb * -0.5 + offset[b])
        store(scores + c * stride, qc * -0.5 + offset[c])
        store(scores + e * stride, qe * -0.5 + offset[e])


@inner
def score_full(
    tile: Pointer, d: int, k: int, mean: Pointer, whitener: Pointer, whitener_stride: int,
    offset: Pointer, scores: Pointer, stride: int, centred: Pointer, keeps: bool,
) -> None:  # fmt: skip
    """With `keeps`, it leaves the whitened tile after the centred one."""
    zero = wide_zero(tile)
    width = lanes(zero)
    whitened = centred + d * width
    for component in range(k):
        centre, matrix = mean + component * d, whitener + component * whitener_stride
        distance = zero + offset[k + component]
        for i in range(d & 3):
            z = load(tile + i * width, zero) - centre[i]
            store(centred + i * width, z)
            y = z * matrix[i * d + i]
            for j in range(i):
                y += load(centred + j * width, zero) * matrix[i * d + j]
            distance += y * y
            if keeps:
                store(whitened + i * width, y)
        for i in range(d & 3, d, 4):
            w0 = matrix + i * d
            w1, w2, w3 = w0 + d, w0 + 2 * d, w0 + 3 * d
            # The triangle on the diagonal also centres the four features that it brings in.
            z = load(tile + i * width, zero) - centre[i]
            store(centred + i * width, z)
            y0, y1, y2, y3 = z * w0[i], z * w1[i], z * w2[i], z * w3[i]
            z = load(tile + (i + 1) * width, zero) - centre[i + 1]
            store(centred + (i + 1) * width, z)
            y1, y2, y3 = y1 + z * w1[i + 1], y2 + z * w2[i + 1], y3 + z * w3[i + 1]
            z = load(tile + (i + 2) * width, zero) - centre[i + 2]
            store(centred + (i + 2) * width, z)
            y2, y3 = y2 + z * w2[i + 2], y3 + z * w3[i + 2]
            z = load(tile + (i + 3) * width, zero) - centre[i + 3]
            store(centred + (i + 3) * width, z)
            y3 += z * w3[i + 3]
            for j in range(i):
                z = load(centred + j * width, zero)
                y0, y1, y2, y3 = y0 + z * w0[j], y1 + z * w1[j], y2 + z * w2[j], y3 + z * w3[j]
            distance = distance + y0 * y0 + y1 * y1 + y2 * y2 + y3 * y3
            if keeps:
                store(whitened + i * width, y0)
                store(whitened + (i + 1) * width, y1)
                store(whitened + (i + 2) * width, y2)
                store(whitened + (i + 3) * width, y3)
        store(scores + component * stride, distance * -0.5 + offset[component])


@inner
def add_deviations(
    tile: Pointer, d: int, centre: Pointer, whitener: Pointer, full: bool, share: Pointer,
    out: Pointer,
) -> None:  # fmt: skip
    """Add one component's -share (x - mean) to a tile, and unless `full`, times its precision."""
    zero = wide_zero(tile)
    width, factor = lanes(zero), zero - load(share, zero)
    for j in range(d):
        z = load(tile + j * width, zero) - centre[j]
        add_to(out + j * width, z * factor if full else z * whitener[j] * factor * whitener[j])


@inner
def add_precision_times(work: Pointer, d: int, whitener: Pointer, gradient: Pointer) -> None:
    """Add Wᵀ W times a tile to another, and clear the first."""
    zero = wide_zero(work)
    width = lanes(zero)
    # Last rows first, so that each result overwrites a value that is no longer needed.
    for i in range(d - 1, -1, -4):
        a, b, c = max(i - 3, 0), max(i - 2, 0), max(i - 1, 0)
        w0, w1, w2, w3 = whitener + a * d, whitener + b * d, whitener + c * d, whitener + i * d
        y0 = y1 = y2 = y3 = zero
        for j in range(i + 1):
            z = load(work + j * width, zero)
            y0, y1, y2, y3 = y0 + z * w0[j], y1 + z * w1[j], y2 + z * w2[j], y3 + z * w3[j]
        store(work + a * width, y0)
        store(work + b * width, y1)
        store(work + c * width, y2)
        store(work + i * width, y3)
    for j in range(0, d, 4):
        a, b, c = min(j + 1, d - 1), min(j + 2, d - 1), min(j + 3, d - 1)
        g0, g1 = load(gradient + j * width, zero), load(gradient + a * width, zero)
        g2, g3 = load(gradient + b * width, zero), load(gradient + c * width, zero)
        for i in range(j, d):
            y, w = load(work + i * width, zero), whitener + i * d
            g0, g1, g2, g3 = g0 + y * w[j], g1 + y * w[a], g2 + y * w[b], g3 + y * w[c]
        store(gradient + j * width, g0)
        store(gradient + a * width, g1)
        store(gradient + b * width, g2)
        store(gradient + c * width, g3)
    for j in range(d):
        store(work + j * width, zero)


@inner
def add_every_row(
    tiles: Pointer, tile_stride: int, n: int, d: int, share: Pointer, origin: Pointer, full: bool,
    first: Pointer, second: Pointer, padded: int,
) -> None:  # fmt: skip
    """Add one component's moments with rows in the lanes: best for few features."""
    zero = wide_zero(origin)
    width = lanes(wide_zero(tiles))
    for i in range(d):
        linear = square = zero
        for tile in range(n // width):
            for lane in range(0, width, lanes(zero)):
                z = load(tiles + (tile * tile_stride + i * width + lane), zero) - origin[i]
                weighted = z * load(share + (tile * width + lane), zero)
                linear, square = linear + weighted, square + weighted * z
        first[i] += total(linear)
        second[i * padded + i if full else i] += total(square)
        for j in range(i if full else 0):
            cross = zero
            for tile in range(n // width):
                for lane in range(0, width, lanes(zero)):
                    x = tiles + (tile * tile_stride + lane)
                    z = load(x + i * width, zero) - origin[i]
                    weighted = z * load(share + (tile * width + lane), zero)
                    cross += weighted * (load(x + j * width, zero) - origin[j])
            second[i * padded + j] += total(cross)


@inner
def add_chosen_squares(
    rows: Pointer, chosen: Pointer, n: int, d: int, share: Pointer, origin: Pointer,
    first: Pointer, second: Pointer, begin: int, end: int, zero: Any,
) -> None:  # fmt: skip
    """Add diagonal moments of features `begin` to `end`, in vectors like `zero`."""
    for j in range(begin, end, lanes(zero)):
        centre = load(origin + j, zero)
        linear = square = zero
        for m in range(n):
            z = load(rows + (chosen[m] * d + j), zero) - centre
            weighted = z * share[chosen[m]]
            linear, square = linear + weighted, square + weighted * z
        add_to(first + j, linear)
        add_to(second + j, square)


@inner
def add_four_components(
    rows: Pointer, n: int, d: int, share: Pointer, stride: int, origin: Pointer,
    first: Pointer, second: Pointer, padded: int,
) -> None:  # fmt: skip
    """Add the diagonal moments of four components that share an origin, and so each square."""
    zero = narrow_zero(origin)
    for begin in range(0, n, STAGED_ROWS):
        for j in range(0, d, lanes(zero)):
            centre = load(origin + j, zero)
            l0 = l1 = l2 = l3 = s0 = s1 = s2 = s3 = zero
            for m in range(begin, min(begin + STAGED_ROWS, n)):
                z = load(rows + (m * d + j), zero) - centre
                q = z * z
                r0, r1 = share[m], share[stride + m]
                r2, r3 = share[2 * stride + m], share[3 * stride + m]
                l0, l1, l2, l3 = l0 + z * r0, l1 + z * r1, l2 + z * r2, l3 + z * r3
                s0, s1, s2, s3 = s0 + q * r0, s1 + q * r1, s2 + q * r2, s3 + q * r3
            for i, (linear, square) in enumerate(((l0, s0), (l1, s1), (l2, s2), (l3, s3))):
                add_to(first + (i * padded + j), linear)
                add_to(second + (i * padded + j), square)


@inlined
def stage_stride(padded: int, like: Pointer) -> int:
    """An odd number of registers, to spread the rows over the cache's sets."""
    return 2 * padded + lanes(narrow_zero(like))


@inner
def add_chosen_rows(
    rows: Pointer, chosen: Pointer, n: int, d: int, share: Pointer, origin: Pointer, full: bool,
    first: Pointer, second: Pointer, padded: int, stage: Pointer,
) -> None:  # fmt: skip
    """Add one component's moments over some rows, with features in the lanes.

    Full second moments are left to `add_staged_products`.
    """
    zero = narrow_zero(origin)
    step = lanes(zero)
    if not full:
        wide = wide_zero(origin)
        whole = d & -lanes(wide)
        add_chosen_squares(rows, chosen, n, d, share, origin, first, second, 0, whole, wide)
        add_chosen_squares(rows, chosen, n, d, share, origin, first, second, whole, d, zero)
        return
    stride = stage_stride(padded, origin)
    for j in range(0, d, step):
        centre, linear = load(origin + j, zero), zero
        for m in range(n):
            z = load(rows + (chosen[m] * d + j), zero) - centre
            weighted = z * share[chosen[m]]
            linear += weighted
            store(stage + (m * stride + j), z)
            store(stage + (m * stride + padded + j), weighted)
        add_to(first + j, linear)


@inner
def add_staged_products(
    stage: Pointer, n: int, d: int, second: Pointer, padded: int
) -> None:  # fmt: skip
    """Of up to STAGED_ROWS deviations, each of which lies before itself times its share."""
    zero, stride = narrow_zero(stage), stage_stride(padded, stage)
    step = lanes(zero)
    for j in range(0, d, step):
        # Below the diagonal, two vectors share each factor.
        paired = (j + step) & -8 if j & step == 0 and j + step < d else d
        for i in range(paired, d, 4):
            a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = zero
            for m in range(n):
                own, w = stage + (m * stride + j), stage + (m * stride + padded + i)
                a, b = load(own, zero), load(own + step, zero)
                a0, a1, a2, a3 = a0 + a * w[0], a1 + a * w[1], a2 + a * w[2], a3 + a * w[3]
                b0, b1, b2, b3 = b0 + b * w[0], b1 + b * w[1], b2 + b * w[2], b3 + b * w[3]
            for row, (a, b) in enumerate(((a0, b0), (a1, b1), (a2, b2), (a3, b3))):
                add_to(second + ((i + row) * padded + j), a)
                add_to(second + ((i + row) * padded + j + step), b)
        for i in range(j & -8, 0 if j & step else paired, 8):
            s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = zero
            for m in range(n):
                z, w = load(stage + (m * stride + j), zero), stage + (m * stride + padded + i)
                s0, s1, s2, s3 = s0 + z * w[0], s1 + z * w[1], s2 + z * w[2], s3 + z * w[3]
                s4, s5, s6, s7 = s4 + z * w[4], s5 + z * w[5], s6 + z * w[6], s7 + z * w[7]
            out = second + (i * padded + j)
            add_to(out, s0)
            add_to(out + padded, s1)
            add_to(out + 2 * padded, s2)
            add_to(out + 3 * padded, s3)
            add_to(out + 4 * padded, s4)
            add_to(out + 5 * padded, s5)
            add_to(out + 6 * padded, s6)
            add_to(out + 7 * padded, s7)


@inner
def temper(
    d: int, k: int, tails: Pointer, scores: Pointer, stride: int, kept: Pointer, keeps: bool
) -> None:
    """Turn a tile's scores of no offset into Student t's. `tails` has the offsets, then each df.

    If it `keeps`, each component has two vectors there: the u of `Tempered`, and its excess's term.
    """
    zero = wide_zero(scores)
    for component in range(k):
        df, score = tails[2 * k + component], scores + component * stride
        distance = load(score, zero) * -2.0
        ratio = distance * (1 / df)
        logs = log1p(where_greater(ratio, _LARGEST_RATIO, math.nan, ratio))
        store(score, logs * (-0.5 * (df + d)) + tails[k + component] + tails[component])
        if keeps:
            inverse, own = (zero + 1.0) / (distance + df), kept + 2 * component * lanes(zero)
            store(own, inverse * (df + d))
            store(own + lanes(zero), (zero + d - distance) * inverse + logs)


@inner
def temper_shares(k: int, shares: Pointer, stride: int, kept: Pointer, sums: Pointer) -> None:
    """Add each component's count and excess, and then multiply its shares by u."""
    zero = wide_zero(shares)
    for component in range(k):
        share, own = load(shares + component * stride, zero), kept + 2 * component * lanes(zero)
        sums[2 * component] += total(share)
        sums[2 * component + 1] += total(share * load(own + lanes(zero), zero))
        store(shares + component * stride, share * load(own, zero))
