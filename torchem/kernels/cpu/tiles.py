"""What all the CPU kernels do with a block of rows.

A *tile* is one wide vector's worth of rows, transposed: feature j of all of them lies at
`tile + j * lanes`. Scores and responsibilities of component k lie at `scores + k * stride`.
Every argument that is not a size is a raw pointer.
"""

from .simd import (
    REGISTER_BYTES,
    STRIP_BYTES,
    Pointer,
    count_bits,
    exp,
    inlined,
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


@inlined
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
    if d == 1:
        store(tile, load(x, wide_zero(tile)))
        return
    for row in range(0, width, step):
        for j in range(0, d, step * STRIP_BYTES // REGISTER_BYTES):
            transpose(x + (row * d + j), d, tile + (j * width + row), width)


@inner
def unload_tile(tile: Pointer, d: int, x: Pointer) -> None:
    """Undo `load_tile`. Writes overrun into the next row, so each row's start comes last."""
    step, width = lanes(narrow_zero(tile)), lanes(wide_zero(tile))
    for j in range((d - 1) // step * step, -1, -step):
        for row in range(0, width, step * STRIP_BYTES // REGISTER_BYTES):
            transpose(tile + (j * width + row), width, x + (row * d + j), d)


@inner
def store_tile(tile: Pointer, n: int, d: int, adds: bool, x: Pointer) -> None:
    """Write a tile's first n rows back as rows, or add them to those."""
    width = lanes(wide_zero(tile))
    for row in range(n):
        if adds:
            for j in range(d):
                x[row * d + j] += tile[j * width + row]
        else:
            for j in range(d):
                x[row * d + j] = tile[j * width + row]


@inlined
def load_lanes(source: Pointer, n: int, target: Pointer) -> None:
    """Fill a vector from n values, with zeros after them."""
    zero = wide_zero(target)
    if n == lanes(zero):
        store(target, load(source, zero))
    else:
        store(target, zero)
        for lane in range(n):
            target[lane] = source[lane]


@inlined
def store_lanes(source: Pointer, n: int, target: Pointer) -> None:
    """Write a vector's first n values."""
    zero = wide_zero(source)
    if n == lanes(zero):
        store(target, load(source, zero))
    else:
        for lane in range(n):
            target[lane] = source[lane]


@inlined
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
