"""The inner contractions of the CPU kernels.

A *tile* is one wide vector's worth of rows, transposed: feature j of all of them lies at
`tile + j * lanes`. Scores and responsibilities of component k lie at `scores + k * stride`.
Every argument that is not a size is a raw pointer.
"""

from typing import Any

from .columns import score_standard, score_table
from .simd import (
    REGISTER_BYTES,
    STRIP_BYTES,
    Pointer,
    add_to,
    count_bits,
    exp,
    inner,
    lanes,
    lanes_above,
    load,
    log,
    lowest_bit,
    magnitude,
    narrow_zero,
    store,
    total,
    transpose,
    where_greater,
    wide_zero,
)

# Rows summed in the working precision before the sum moves to float64.
STAGED_ROWS = 128
# Columns of a tile that stay in the first-level cache while every component reads them.
_LINEAR_COLUMNS = 96

DIAGONAL, FULL, LINEAR, LAPLACE, GUMBEL, TABLE = range(6)


@inner
def load_tile(x: Pointer, n: int, d: int, last: bool, spare: Pointer, tile: Pointer) -> None:
    """Transpose up to a tile of rows. Reads overrun, so the `last` of x are copied to `spare`."""
    step, width = lanes(narrow_zero(tile)), lanes(wide_zero(tile))
    if last or n < width:
        size = min(n, width) * d
        for i in range(size):
            spare[i] = x[i]
        for i in range(size, width * d):  # repeat real rows, whose scores cannot overflow
            spare[i] = spare[i - d]
        x = spare
    for row in range(0, width, step):
        for j in range(0, d, step * STRIP_BYTES // REGISTER_BYTES):
            transpose(x + (row * d + j), d, tile + (j * width + row), width)


@inner
def score_diagonal(
    tile: Pointer, d: int, k: int, mean: Pointer, whitener: Pointer, whitener_stride: int,
    offset: Pointer, scores: Pointer, stride: int,
) -> None:  # fmt: skip
    zero = wide_zero(tile)
    for a in range(k & -4, k):
        qa = zero
        for j in range(d):
            x = load(tile + j * lanes(zero), zero)
            y = (x - mean[a * d + j]) * whitener[a * whitener_stride + j]
            qa += y * y
        store(scores + a * stride, qa * -0.5 + offset[a])
    for a in range(0, k & -4, 4):
        b, c, e = a + 1, a + 2, a + 3
        qa = qb = qc = qe = zero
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
def score_linear(
    tile: Pointer, d: int, k: int, coefficients: Pointer, offset: Pointer, scores: Pointer,
    stride: int,
) -> None:  # fmt: skip
    zero = wide_zero(tile)
    for begin in range(0, d, _LINEAR_COLUMNS):
        for a in range(0, k, 4):
            b, c, e = min(a + 1, k - 1), min(a + 2, k - 1), min(a + 3, k - 1)
            qa = qb = qc = qe = zero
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
def score_tile(
    form: int, tile: Pointer, d: int, k: int, mean: Pointer, whitener: Pointer,
    whitener_stride: int, offset: Pointer, scores: Pointer, stride: int, centred: Pointer,
) -> None:  # fmt: skip
    """For LINEAR, `mean` holds the coefficients; for TABLE, lines of `whitener_stride` scores."""
    if form == FULL:
        score_full(tile, d, k, mean, whitener, whitener_stride, offset, scores, stride, centred)
    elif form == DIAGONAL:
        score_diagonal(tile, d, k, mean, whitener, whitener_stride, offset, scores, stride)
    elif form == LINEAR:
        score_linear(tile, d, k, mean, offset, scores, stride)
    elif form == TABLE:
        score_table(tile, d, k, mean, whitener_stride, offset, scores, stride, centred)
    else:
        score_standard(form == GUMBEL, tile, d, k, mean, whitener, offset, scores, stride)


@inner
def score_full(
    tile: Pointer, d: int, k: int, mean: Pointer, whitener: Pointer, whitener_stride: int,
    offset: Pointer, scores: Pointer, stride: int, centred: Pointer,
) -> None:  # fmt: skip
    zero = wide_zero(tile)
    width = lanes(zero)
    for component in range(k):
        centre, matrix = mean + component * d, whitener + component * whitener_stride
        distance = zero
        for i in range(d & 3):
            z = load(tile + i * width, zero) - centre[i]
            store(centred + i * width, z)
            y = z * matrix[i * d + i]
            for j in range(i):
                y += load(centred + j * width, zero) * matrix[i * d + j]
            distance += y * y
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
        store(scores + component * stride, distance * -0.5 + offset[component])


@inner
def softmax(scores: Pointer, stride: int, k: int, weight: Pointer, log_sum: Pointer) -> None:
    """Replace a tile's scores by their softmax times `weight`."""
    zero = wide_zero(scores)
    peak = load(scores, zero)
    if k == 1:  # an infinite score still gives NaN
        store(log_sum, peak + (peak - peak))
        store(scores, load(weight, zero) + (peak - peak))
        return
    for component in range(1, k):
        score = load(scores + component * stride, zero)
        peak = where_greater(score, peak, score, peak)
    mass = zero
    for component in range(k):
        term = exp(load(scores + component * stride, zero) - peak)
        store(scores + component * stride, term)
        mass += term
    store(log_sum, peak + log(mass))
    factor = load(weight, zero) / mass
    for component in range(k):
        store(scores + component * stride, load(scores + component * stride, zero) * factor)


@inner
def pull(
    tile: Pointer, d: int, centre: Pointer, whitener: Pointer, full: bool, share: Pointer,
    work: Pointer, gradient: Pointer,
) -> None:  # fmt: skip
    """Add one component's -share Wᵀ W (x - mean) to a tile of gradients."""
    zero = wide_zero(tile)
    width = lanes(zero)
    factor = zero - load(share, zero)
    if not lanes_above(magnitude(factor), 0.0):
        return
    if not full:
        for j in range(d):
            y = (load(tile + j * width, zero) - centre[j]) * whitener[j]
            add_to(gradient + j * width, y * factor * whitener[j])
        return
    for j in range(d):
        store(work + j * width, load(tile + j * width, zero) - centre[j])
    # Last row first, so that each result overwrites a value that is no longer needed.
    for i in range(d - 1, -1, -2):
        h = max(i - 1, 0)
        upper = lower = zero
        for j in range(i + 1):
            z = load(work + j * width, zero)
            upper, lower = upper + z * whitener[h * d + j], lower + z * whitener[i * d + j]
        store(work + h * width, upper * factor)
        store(work + i * width, lower * factor)
    for j in range(0, d, 2):
        h = min(j + 1, d - 1)
        left, right = load(gradient + j * width, zero), load(gradient + h * width, zero)
        for i in range(j, d):
            y = load(work + i * width, zero)
            left, right = left + y * whitener[i * d + j], right + y * whitener[i * d + h]
        store(gradient + j * width, left)
        store(gradient + h * width, right)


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
def add_chosen_sums(
    rows: Pointer, chosen: Pointer, n: int, d: int, share: Pointer, first: Pointer
) -> None:
    """Add one component's plain sums over up to STAGED_ROWS rows."""
    zero = narrow_zero(rows)
    step = lanes(zero)
    for j in range(0, d, 2 * step):
        a = b = zero
        for m in range(n):
            x, weight = rows + (chosen[m] * d + j), share[chosen[m]]
            a, b = a + load(x, zero) * weight, b + load(x + step, zero) * weight
        add_to(first + j, a)
        if j + step < d:
            add_to(first + (j + step), b)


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
def add_chosen_rows(
    rows: Pointer, chosen: Pointer, n: int, d: int, share: Pointer, origin: Pointer, full: bool,
    first: Pointer, second: Pointer, padded: int, stage: Pointer,
) -> None:  # fmt: skip
    """Add one component's moments over up to STAGED_ROWS rows, with features in the lanes."""
    zero = narrow_zero(origin)
    step = lanes(zero)
    if not full:
        wide = wide_zero(origin)
        whole = d & -lanes(wide)
        add_chosen_squares(rows, chosen, n, d, share, origin, first, second, 0, whole, wide)
        add_chosen_squares(rows, chosen, n, d, share, origin, first, second, whole, d, zero)
        return
    stride = 2 * padded + step  # an odd number of registers, to spread over the cache's sets
    for j in range(0, d, step):
        centre, linear = load(origin + j, zero), zero
        for m in range(n):
            z = load(rows + (chosen[m] * d + j), zero) - centre
            weighted = z * share[chosen[m]]
            linear += weighted
            store(stage + (m * stride + j), z)
            store(stage + (m * stride + padded + j), weighted)
        add_to(first + j, linear)
    for j in range(0, d, step):
        for i in range(j & -8, d, 8):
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
def weigh(share: Pointer, n: int, like: Pointer) -> tuple[float, float]:
    """The sum of a component's shares, and of their magnitudes, in the precision of `like`."""
    zero = wide_zero(like)
    signed = unsigned = zero
    for row in range(0, n, lanes(zero)):
        value = load(share + row, zero)
        signed, unsigned = signed + value, unsigned + magnitude(value)
    return total(signed), total(unsigned)


@inner
def choose_rows(share: Pointer, n: int, threshold: float, limit: int, chosen: Pointer) -> int:
    """List the rows whose share exceeds the threshold; -1 if there are more than `limit`."""
    zero = wide_zero(share)
    count = 0
    for row in range(0, n, lanes(zero)):
        count += count_bits(lanes_above(magnitude(load(share + row, zero)), threshold))
    if count > limit:
        return -1
    count = 0
    for row in range(0, n, lanes(zero)):
        bits = lanes_above(magnitude(load(share + row, zero)), threshold)
        while bits:
            chosen[count] = row + lowest_bit(bits)
            count += 1
            bits &= bits - 1
    return count
