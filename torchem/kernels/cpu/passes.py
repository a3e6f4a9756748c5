"""The compiled entry points: serial passes over a range of rows, for M mixtures of K scores.

Arrays are flat and contiguous. An empty array stands for an argument that is not wanted.
Gaussians have `full` and the other scores have `form`. The one that is None keeps the other kind's
code from being compiled.
"""

from typing import Any

from .cache import entry
from .columns import (
    GUMBEL,
    LINEAR,
    TABLE,
    add_chosen_sums,
    add_slopes,
    add_weighted_rows,
    pull_columns,
    score_linear,
    score_standard,
    score_table,
    tally_chosen_rows,
    tally_every_row,
)
from .gaussians import (
    add_chosen_rows,
    add_deviations,
    add_every_row,
    add_four_components,
    add_precision_times,
    add_staged_products,
    score_diagonal,
    score_full,
    stage_stride,
    temper,
    temper_shares,
)
from .simd import (
    Pointer,
    inlined,
    inner,
    lanes,
    lanes_above,
    load,
    magnitude,
    pointer,
    store,
    store_whole,
    total,
    where_greater,
    wide_zero,
    widen,
)
from .terms import make_terms
from .tiles import (
    STAGED_ROWS,
    choose_rows,
    load_lanes,
    load_tile,
    softmax,
    store_lanes,
    store_tile,
    unload_tile,
    weigh,
)

Array = Any

SCORES, LOG_SUM, POSTERIOR, NEAREST = range(4)

# Elements between buffers, so that their starts fall in different cache sets.
GAP = 16


@inlined
def score_tile(
    full: bool | None, form: int | None, tile: Pointer, d: int, k: int, mean: Pointer,
    mean_stride: int, whitener: Pointer, whitener_stride: int, offset: Pointer, scores: Pointer,
    stride: int, work: Pointer,
) -> None:  # fmt: skip
    """`Layout` says what `mean` holds. `work` has room for two tiles."""
    if full is not None:
        once, beyond = mean_stride > k * d, mean + k * d
        if full:
            score_full(
                tile, d, 1 if once else k, beyond if once else mean, whitener, whitener_stride,
                offset, scores, stride, work, once,
            )  # fmt: skip
        if once:
            tile, whitener, mean = work + d * lanes(wide_zero(tile)), beyond + d, beyond + 2 * d
        if once or not full:
            score_diagonal(tile, d, k, mean, whitener, whitener_stride, offset, scores, stride)
    if form is not None:
        if form == LINEAR:
            score_linear(tile, d, k, mean, offset, scores, stride)
        elif form == TABLE:
            score_table(tile, d, k, mean, whitener_stride, offset, scores, stride, work)
        else:
            score_standard(form == GUMBEL, tile, d, k, mean, whitener, offset, scores, stride)


@inner
def pull_tile(
    full: bool | None, form: int | None, tile: Pointer, d: int, k: int, mean: Pointer,
    whitener: Pointer, whitener_stride: int, shares: Pointer, stride: int, work: Pointer,
    gradient: Pointer,
) -> None:  # fmt: skip
    """The gradient by x of the scores times their shares. A table has none."""
    zero = wide_zero(tile)
    for j in range(d):
        store(gradient + j * lanes(zero), zero)
        store(work + j * lanes(zero), zero)
    for component in range(k):
        centre, factor = mean + component * d, whitener + component * whitener_stride
        share = shares + component * stride
        live = lanes_above(magnitude(load(share, zero)), 0.0) != 0
        if full is not None and live:
            add_deviations(tile, d, centre, factor, full, share, work if full else gradient)
        # A shared whitener is applied once, to the sum.
        if full is not None and full and (live if whitener_stride else component == k - 1):
            add_precision_times(work, d, factor, gradient)
        if form is not None and live:
            pull_columns(form, tile, d, centre, factor, share, gradient)


@entry()
def infer(
    start: int, stop: int, x: Array, n: int, columns: int, d: int, terms: int, models: int, k: int,
    mean: Array, mean_stride: int, whitener: Array, whitener_stride: int, model_stride: int,
    offset: Array, tails: Array, full: bool | None, form: int | None, wanted: int, out: Array,
    labels: Array, scratch: Array,
) -> None:  # fmt: skip
    """Write scores (M, K, n), log-sums (M, n), posteriors (n, M, K), or labels and their scores."""
    rows = pointer(scratch)
    zero = wide_zero(rows)
    width = lanes(zero)
    tile, centred = rows + (d + GAP) * width, rows + 2 * (d + GAP) * width
    ones = rows + 4 * (d + GAP) * width
    result, scores = ones + width, ones + 2 * width
    store(ones, zero + 1.0)
    for row in range(start, stop, width):
        count = min(width, stop - row)
        load_tile(pointer(x) + row * columns, count, columns, n - row < 2 * width, rows, tile)
        if form is not None and terms:
            make_terms(terms, tile, columns)
        for model in range(models):
            centres, offsets = pointer(mean) + model * mean_stride, pointer(offset) + 2 * model * k
            factors = pointer(whitener) + model * model_stride
            score_tile(
                full, form, tile, d, k, centres, mean_stride, factors, whitener_stride, offsets,
                scores, width, centred,
            )  # fmt: skip
            if full is not None and tails.size:
                temper(d, k, pointer(tails) + 3 * model * k, scores, width, scores, False)
            if wanted == NEAREST:
                peak, best = load(scores, zero), zero
                for component in range(1, k):
                    score = load(scores + component * width, zero)
                    best = where_greater(score, peak, component, best)
                    peak = where_greater(score, peak, score, peak)
                store(result, best)
                store(scores, peak)
                chosen = pointer(labels) + (model * n + row)
                if count == width:
                    store_whole(chosen, best)
                for lane in range(count % width):
                    chosen[lane] = result[lane]
            elif wanted != SCORES:
                softmax(scores, width, k, ones, result)
            if wanted == POSTERIOR:
                for lane in range(count):
                    target = pointer(out) + ((row + lane) * models + model) * k
                    for component in range(k):
                        target[component] = scores[component * width + lane]
                continue
            source, lines = result if wanted == LOG_SUM else scores, k if wanted == SCORES else 1
            for line in range(lines):
                target = pointer(out) + ((model * lines + line) * n + row)
                store_lanes(source + line * width, count, target)


@entry()
def accumulate(
    start: int, stop: int, x: Array, n: int, columns: int, d: int, terms: int, models: int, k: int,
    mean: Array, mean_stride: int, whitener: Array, whitener_stride: int, model_stride: int,
    offset: Array, tails: Array, full: bool | None, form: int | None, weight: Array,
    weight_stride: int, given_shares: Array, origin: Array, padded: int, block: int,
    negligible: float, dense_share: float, one_origin: bool, pooled: bool, x_gradient: Array,
    ends: Array, log_sums: Array, log_likelihood: Array, count: Array, mass: Array,
    tempered: Array, first: Array, second: Array, scratch: Array, stage: Array, chosen: Array,
) -> None:  # fmt: skip
    """Add each component's weighted moments about `origin`, in the precision of `origin`.

    The weights are the posterior times `weight`, or else `given_shares` (M, K, n). A row is
    skipped where its share is below `negligible` times the component's mean share so far, so
    what is skipped is below rounding for a nearly empty component too. With `ends`, each model
    meets only the rows from the end of the one before up to its own.
    """
    spare = pointer(scratch)
    zero = wide_zero(spare)
    width = lanes(zero)
    tile_stride, stride = d * width + GAP, block + GAP
    tiles = spare + (block * d + GAP)
    centred = tiles + (block // width * tile_stride + GAP * width)
    pulled = centred + (tile_stride + width)
    row_weight = pulled + tile_stride
    log_sum, ones, shares = row_weight + width, row_weight + 2 * width, row_weight + 3 * width
    kept = shares + k * stride
    store(ones, zero + 1.0)
    end, owner, moment_size = start, 0, second.size // (models if pooled else count.size)
    while end < stop:
        begin, end = end, min(end + block, stop)
        if ends.size:
            while ends[owner] <= begin:
                owner += 1
            end = min(end, ends[owner])
        size = end - begin
        n_tiles = (size + width - 1) // width
        source, last = pointer(x) + begin * columns, (n - end) * columns < width
        rows = spare if last or terms else source
        for t in range(n_tiles):
            tile, own = tiles + t * tile_stride, spare + t * width * d
            load_tile(source + t * width * columns, size - t * width, columns, last, own, tile)
            if form is not None and terms:
                make_terms(terms, tile, columns)
                unload_tile(tile, d, own)
        for model in range(owner, owner + 1 if ends.size else models):
            centres, offsets = pointer(mean) + model * mean_stride, pointer(offset) + 2 * model * k
            factors = pointer(whitener) + model * model_stride
            for t in range(n_tiles):
                row, live = begin + t * width, min(width, size - t * width)
                tile, scores = tiles + t * tile_stride, shares + t * width
                if tails.size or not given_shares.size:
                    score_tile(
                        full, form, tile, d, k, centres, mean_stride, factors, whitener_stride,
                        offsets, scores, stride, centred,
                    )  # fmt: skip
                if full is not None and tails.size:
                    temper(d, k, pointer(tails) + 3 * model * k, scores, stride, kept, True)
                if given_shares.size:
                    given = pointer(given_shares) + (model * k * n + row)
                    for component in range(k):
                        load_lanes(given + component * n, live, scores + component * stride)
                else:
                    given = pointer(weight) + (model * weight_stride + row) if weight.size else ones
                    load_lanes(given, live, row_weight)
                    softmax(scores, stride, k, row_weight, log_sum)
                    weighted = widen(load(log_sum, zero)) * load(row_weight, zero)
                    pointer(log_likelihood)[model] += total(weighted)
                    if log_sums.size:
                        store_lanes(log_sum, live, pointer(log_sums) + (model * n + row))
                if full is not None and tails.size:
                    temper_shares(k, scores, stride, kept, pointer(tempered) + 2 * model * k)
                if x_gradient.size:
                    pull_tile(
                        full, form, tile, d, k, centres, factors, whitener_stride, scores, stride,
                        centred, pulled,
                    )  # fmt: skip
                    store_tile(pulled, live, d, model > 0, pointer(x_gradient) + row * d)
            added = staged = 0
            for component in range(k):
                index, share = model * k + component, shares + component * stride
                signed, unsigned = weigh(share, n_tiles * width, pointer(origin))
                pointer(count)[index] += signed
                pointer(mass)[index] += unsigned
                if component < added:
                    continue
                threshold = negligible * pointer(mass)[index] / (begin + size - start)
                n_chosen = choose_rows(
                    share, n_tiles * width, threshold, int(dense_share * size), pointer(chosen)
                )
                centre = pointer(origin) + (model * k if one_origin else index) * padded
                linear = pointer(first) + index * padded
                square = pointer(second) + (model if pooled else index) * moment_size
                if full is not None:
                    if n_chosen < 0 and one_origin and component + 4 <= k:
                        added = component + 4
                        add_four_components(
                            rows, size, d, share, stride, centre, linear, square, padded
                        )
                    elif n_chosen < 0:
                        add_every_row(
                            tiles, tile_stride, n_tiles * width, d, share, centre, full, linear,
                            square, padded,
                        )  # fmt: skip
                    done = 0
                    while done < n_chosen:
                        some = min(STAGED_ROWS - staged, n_chosen - done)
                        free = pointer(stage) + staged * stage_stride(padded, pointer(stage))
                        add_chosen_rows(
                            rows, pointer(chosen) + done, some, d, share, centre, full, linear,
                            square, padded, free,
                        )  # fmt: skip
                        done, staged = done + some, staged + some * full
                        if staged == STAGED_ROWS:
                            add_staged_products(pointer(stage), staged, d, square, padded)
                            staged = 0
                    # Components that share their sums also share a stage.
                    if staged and (component == k - 1 or not pooled):
                        add_staged_products(pointer(stage), staged, d, square, padded)
                        staged = 0
                if form is not None:
                    counts = pointer(first) + (model * mean_stride + component)
                    if form == LINEAR and n_chosen < 0:
                        added = min(component + 4, k)
                        add_weighted_rows(
                            rows, size, d, share, stride, added - component, linear, padded
                        )
                    elif form == LINEAR:
                        add_chosen_sums(rows, pointer(chosen), n_chosen, d, share, linear)
                    elif form == TABLE and n_chosen < 0:
                        added = component + tally_every_row(
                            rows, size, d, share, stride, k - component, counts, whitener_stride,
                            pointer(stage),
                        )  # fmt: skip
                    elif form == TABLE:
                        tally_chosen_rows(
                            rows, pointer(chosen), n_chosen, d, share, counts, whitener_stride
                        )
                    elif n_chosen:
                        add_slopes(
                            form == GUMBEL, tiles, tile_stride, n_tiles * width, d, share,
                            centres + component * d, factors + component * d, linear, square,
                        )  # fmt: skip


@entry()
def normalize(
    start: int, stop: int, scores: Array, log_sums: Array, posterior: Array, scratch: Array
) -> None:
    """From scores (M, K, n), their log-sums (M, n) and their softmax."""
    (models, k, n), ones = scores.shape, pointer(scratch)
    zero = wide_zero(ones)
    width = lanes(zero)
    result, tile = ones + width, ones + 2 * width
    store(ones, zero + 1.0)
    for model in range(models):
        for row in range(start, stop, width):
            count, first = min(width, stop - row), model * k * n + row
            for line in range(k):
                load_lanes(pointer(scores) + (first + line * n), count, tile + line * width)
            softmax(tile, width, k, ones, result)
            store_lanes(result, count, pointer(log_sums) + (model * n + row))
            for line in range(k):
                store_lanes(tile + line * width, count, pointer(posterior) + (first + line * n))
