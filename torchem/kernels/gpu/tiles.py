"""The inner contractions of the Triton kernels, on tiles of BN rows, BK components, BD features.

Products run on tensor cores as three TF32 terms, which is float32's accuracy. Offsets into the
rows and the parameters are 64-bit.
"""

import triton
import triton.language as tl
from triton.language import tensor as Tile

# How a kernel scores: by centring on each mean, by expanding the square, with a full whitener, or
# as the expanded form with no square.
CENTRED, EXPANDED, FULL, LINEAR = (tl.constexpr(code) for code in range(4))


@triton.jit
def product(a: Tile, b: Tile) -> Tile:
    return tl.dot(a, b, input_precision="tf32x3")


@triton.jit
def load_rows(starts: Tile, live: Tile, columns: Tile, d: int, centre: Tile) -> Tile:
    """x - centre in float32, and 0 outside. `starts` points at each row."""
    inside = live[:, None] & (columns < d)[None, :]
    x = tl.load(starts[:, None] + columns[None, :], inside, 0.0).to(tl.float32)
    return tl.where(inside, x - tl.load(centre + columns, columns < d, 0.0)[None, :], 0.0)


@triton.jit
def load_scaled(starts: Tile, live: Tile, columns: Tile, d: int, centre: Tile, scale: Tile) -> Tile:
    return (
        load_rows(starts, live, columns, d, centre)
        * tl.load(scale + columns, columns < d, 0.0)[None, :]
    )


@triton.jit
def whiten(
    starts: Tile,
    live: Tile,
    first: int,
    d: int,
    mean: Tile,
    whitener: Tile,
    BN: tl.constexpr,
    BD: tl.constexpr,
) -> Tile:
    """Features `first` onwards of W (x - mean), skipping the tiles above W's diagonal."""
    outputs = first + tl.arange(0, BD)
    y = tl.zeros((BN, BD), tl.float32)
    for begin in range(0, first + 1, BD):
        columns = begin + tl.arange(0, BD)
        inside = (columns < d)[:, None] & (outputs < d)[None, :]
        block = tl.load(whitener + outputs[None, :] * d + columns[:, None], inside, 0.0)
        y += product(load_rows(starts, live, columns, d, mean), block)
    return y


@triton.jit
def whitened_column(
    starts: Tile,
    live: Tile,
    j: int,
    d: int,
    components: Tile,
    real: Tile,
    mean: Tile,
    whitener: Tile,
) -> Tile:
    """Feature j of w (x - mean), for each row and component."""
    x = tl.load(starts + j, live, 0.0).to(tl.float32)
    centre, scale = (
        tl.load(mean + components * d + j, real, 0.0),
        tl.load(whitener + components * d + j, real, 0.0),
    )
    return tl.where(live[:, None], (x[:, None] - centre[None, :]) * scale[None, :], 0.0)


@triton.jit
def score(
    starts: Tile, live: Tile, d: int, model: int, first: int, k: int, mean: Tile, whitener: Tile,
    shared: int, offset: Tile, centre: Tile, scale: Tile,
    FORM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, BD: tl.constexpr,
) -> Tile:  # fmt: skip
    """Scores of components `first` onwards, and -inf past the last.

    For EXPANDED, `mean` and `whitener` hold the coefficients of z and z², z = scale (x - centre).
    For FULL, BK is 1, and `shared` components have one whitener.
    """
    real = first + tl.arange(0, BK) < k
    components = model * k + first + tl.arange(0, BK)
    total = tl.zeros((BN, BK), tl.float32)
    if FORM == FULL:
        index = model * k + first
        for begin in range(0, d, BD):
            y = whiten(
                starts, live, begin, d, mean + index * d, whitener + index // shared * d * d, BN, BD
            )
            total -= 0.5 * tl.sum(y * y, 1)[:, None]
    elif FORM != CENTRED:
        for begin in range(0, d, BD):
            columns = begin + tl.arange(0, BD)
            z = load_scaled(starts, live, columns, d, centre + model * d, scale + model * d)
            cells = components[None, :] * d + columns[:, None]
            inside = (columns < d)[:, None] & real[None, :]
            total += product(z, tl.load(mean + cells, inside, 0.0))
            if FORM == EXPANDED:
                total += product(z * z, tl.load(whitener + cells, inside, 0.0))
    else:
        for j in range(d):
            column = whitened_column(starts, live, j, d, components, real, mean, whitener)
            total -= 0.5 * column * column
    return total + tl.load(offset + components, real, -float("inf"))[None, :]
