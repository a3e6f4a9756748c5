"""The Triton kernels, for M mixtures of K scores.

Each program owns its outputs, so there are no atomics and every result is deterministic. A
diagonal model launches both of its forms; `form`, on the device, says which one does the work.
"""

import triton
import triton.language as tl

from .tiles import CENTRED, EXPANDED, Tile, load_scaled, product, score, whiten, whitened_column


@triton.jit
def infer(
    x: Tile, x_stride: int, n: int, d: int, k: int, form: Tile, mean: Tile, whitener: Tile,
    shared: int, offset: Tile, centre: Tile, scale: Tile, peak: Tile, masses: Tile, label: Tile,
    scores: Tile, KEEP_SCORES: tl.constexpr,
    FORM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    """Each row's highest score, sum of exp(score - peak) and label, (M, n); scores, (M, K, n)."""
    if tl.load(form) == FORM:
        program, row_tiles = tl.program_id(0).to(tl.int64), tl.cdiv(n, BN)
        model, rows = program // row_tiles, program % row_tiles * BN + tl.arange(0, BN)
        live, starts = rows < n, x + rows * x_stride
        highest = tl.full((BN,), -3e38, tl.float32)
        mass, best = tl.zeros((BN,), tl.float32), tl.zeros((BN,), tl.int32)
        for first in range(0, k, BK):
            tile = score(
                starts, live, d, model, first, k, mean, whitener, shared, offset, centre, scale,
                FORM, BN, BK, BD,
            )  # fmt: skip
            components = first + tl.arange(0, BK)
            if KEEP_SCORES:
                cells = (model * k + components)[None, :] * n + rows[:, None]
                tl.store(scores + cells, tile, live[:, None] & (components < k)[None, :])
            top = tl.max(tile, 1)
            winner = tl.min(tl.where(tile == top[:, None], components[None, :], k), 1)
            best, top = tl.where(top > highest, winner, best), tl.maximum(top, highest)
            mass = mass * tl.exp(highest - top) + tl.sum(tl.exp(tile - top[:, None]), 1)
            highest = top
        tl.store(masses + model * n + rows, mass, live)
        tl.store(peak + model * n + rows, tl.where(mass > 0, highest, -float("inf")), live)
        tl.store(label + model * n + rows, best, live)


@triton.jit
def add_diagonal(
    x: Tile, x_stride: int, n: int, d: int, k: int, form: Tile, mean: Tile, whitener: Tile,
    shared: int, offset: Tile, centre: Tile, scale: Tile, peak: Tile, masses: Tile, weight: Tile,
    shares: Tile, span: int, sums: Tile, GIVEN: tl.constexpr, ONE_PASS: tl.constexpr,
    FORM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    """Counts, and first and second powers in the form's units, for each span of rows.

    `sums` is (M, spans, K, 1 + 2 D). The weights are `shares` if GIVEN. Otherwise the scores are
    recomputed, and normalised here if ONE_PASS, or else by what `infer` wrote.
    """
    if tl.load(form) == FORM:
        program, spans = tl.program_id(0).to(tl.int64), tl.cdiv(n, span)
        column_tiles, component_tiles = tl.cdiv(d, BD), tl.cdiv(k, BK)
        begin, program = (program % column_tiles * BD).to(tl.int32), program // column_tiles
        first, program = (program % component_tiles * BK).to(tl.int32), program // component_tiles
        model, start = program // spans, program % spans * span
        columns, components = begin + tl.arange(0, BD), first + tl.arange(0, BK)
        real = components < k
        count = tl.zeros((BK,), tl.float64)
        linear, square = tl.zeros((BK, BD), tl.float64), tl.zeros((BK, BD), tl.float64)
        for step in range(0, tl.minimum(span, n - start).to(tl.int32), BN):
            rows = start + step + tl.arange(0, BN)
            live, starts = rows < n, x + rows * x_stride
            if GIVEN:
                cells = (model * k + components)[None, :] * n + rows[:, None]
                share = tl.load(shares + cells, live[:, None] & real[None, :], 0.0)
            else:
                tile = score(
                    starts, live, d, model, first, k, mean, whitener, shared, offset, centre, scale,
                    FORM, BN, BK, BD,
                )  # fmt: skip
                factor = tl.load(weight + model * n + rows, live, 0.0)
                if ONE_PASS:
                    top = tl.max(tile, 1)
                    share = tl.exp(tile - top[:, None])
                    mass = tl.sum(share, 1)
                    if begin == 0:
                        tl.store(peak + model * n + rows, top, live)
                        tl.store(masses + model * n + rows, mass, live)
                else:
                    top = tl.load(peak + model * n + rows, live, 0.0)
                    share = tl.exp(tl.minimum(tile - top[:, None], 0.0))
                    mass = tl.load(masses + model * n + rows, live, 1.0)
                share = tl.where(live[:, None], share * (factor / mass)[:, None], 0.0)
            count += tl.sum(share, 0).to(tl.float64)
            if FORM != CENTRED:
                z = load_scaled(starts, live, columns, d, centre + model * d, scale + model * d)
                linear += product(tl.trans(share), z).to(tl.float64)
                if FORM == EXPANDED:
                    square += product(tl.trans(share), z * z).to(tl.float64)
            else:
                by_one, by_two = tl.zeros((BK, BD), tl.float32), tl.zeros((BK, BD), tl.float32)
                for j in range(begin, tl.minimum(begin + BD, d)):
                    y = whitened_column(
                        starts, live, j, d, model * k + components, real, mean, whitener
                    )
                    here = (columns == j)[None, :]
                    by_one = tl.where(here, tl.sum(share * y, 0)[:, None], by_one)
                    by_two = tl.where(here, tl.sum(share * y * y, 0)[:, None], by_two)
                linear, square = linear + by_one.to(tl.float64), square + by_two.to(tl.float64)
        out = sums + (program * k + components) * (1 + 2 * d)
        inside = real[:, None] & (columns < d)[None, :]
        if begin == 0:
            tl.store(out, count, real)
        tl.store(out[:, None] + 1 + columns[None, :], linear, inside)
        tl.store(out[:, None] + 1 + d + columns[None, :], square, inside)


@triton.jit
def choose(
    shares: Tile,
    threshold: Tile,
    n: int,
    span: int,
    chosen: Tile,
    counts: Tile,
    BLOCK: tl.constexpr,
) -> None:
    """List each span's rows whose share, (M K, n), exceeds the component's threshold."""
    program, spans = tl.program_id(0).to(tl.int64), tl.cdiv(n, span)
    component, start = program // spans, (program % spans * span).to(tl.int32)
    stop, limit = tl.minimum(start + span, n), tl.load(threshold + component)
    count = tl.zeros((), tl.int32)
    for begin in range(start, stop, BLOCK):
        rows = begin + tl.arange(0, BLOCK)
        keep = tl.abs(tl.load(shares + component * n + rows, rows < stop, 0.0)) > limit
        place = count + tl.cumsum(keep.to(tl.int32), 0) - 1
        tl.store(chosen + component * n + start + place, rows, keep)
        count += tl.sum(keep.to(tl.int32), 0)
    tl.store(counts + program, count)


@triton.jit
def add_full(
    x: Tile, x_stride: int, n: int, d: int, mean: Tile, whitener: Tile, shared: int, shares: Tile,
    span: int, chosen: Tile, counts: Tile, sums: Tile, BN: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    """Whitened moments of the chosen rows: `sums` is (M K, spans, D + 1, D), first powers last.

    Whitening first keeps a nearly singular covariance accurate in float32. Only the tiles on and
    below the diagonal are written.
    """
    program, spans, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(n, span), tl.cdiv(d, BD)
    left, program = (program % tiles * BD).to(tl.int32), program // tiles
    top, program = (program % tiles * BD).to(tl.int32), program // tiles
    if left <= top:
        component, start, count = (
            program // spans,
            program % spans * span,
            tl.load(counts + program),
        )
        centre, matrix = mean + component * d, whitener + component // shared * d * d
        linear, square = tl.zeros((BD,), tl.float64), tl.zeros((BD, BD), tl.float64)
        for done in range(0, count, BN):
            live = done + tl.arange(0, BN) < count
            rows = tl.load(chosen + component * n + start + done + tl.arange(0, BN), live, 0).to(
                tl.int64
            )
            share = tl.load(shares + component * n + rows, live, 0.0)
            y = whiten(x + rows * x_stride, live, top, d, centre, matrix, BN, BD)
            weighted = y * share[:, None]
            if left < top:
                y = whiten(x + rows * x_stride, live, left, d, centre, matrix, BN, BD)
            linear += tl.sum(weighted, 0).to(tl.float64)
            square += product(tl.trans(weighted), y).to(tl.float64)
        out, i, j = sums + program * (d + 1) * d, top + tl.arange(0, BD), left + tl.arange(0, BD)
        tl.store(out + i[:, None] * d + j[None, :], square, (i < d)[:, None] & (j < d)[None, :])
        if left == 0:
            tl.store(out + d * d + i, linear, i < d)


@triton.jit
def pull(
    x: Tile, x_stride: int, n: int, d: int, components: int, mean: Tile, whitener: Tile,
    shared: int, shares: Tile, gradient: Tile,
    IS_FULL: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    """The gradient by x, (n, D): -Σ share Wᵀ W (x - mean) over all M K components."""
    program, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(d, BD)
    begin, rows = (program % tiles * BD).to(tl.int32), program // tiles * BN + tl.arange(0, BN)
    live, starts, columns = rows < n, x + rows * x_stride, begin + tl.arange(0, BD)
    total, component = tl.zeros((BN, BD), tl.float32), tl.zeros((), tl.int64)
    for _ in range(components):
        share, centre = (
            tl.load(shares + component * n + rows, live, 0.0)[:, None],
            mean + component * d,
        )
        if IS_FULL:
            matrix = whitener + component // shared * d * d
            for first in range(begin, d, BD):
                outputs = first + tl.arange(0, BD)
                inside = (outputs < d)[:, None] & (columns < d)[None, :]
                block = tl.load(matrix + outputs[:, None] * d + columns[None, :], inside, 0.0)
                total -= product(
                    whiten(starts, live, first, d, centre, matrix, BN, BD) * share, block
                )
        else:
            scale = whitener + component * d
            y = load_scaled(starts, live, columns, d, centre, scale)
            total -= y * share * tl.load(scale + columns, columns < d, 0.0)[None, :]
        component += 1
    tl.store(
        gradient + rows[:, None] * d + columns[None, :],
        total,
        live[:, None] & (columns < d)[None, :],
    )
