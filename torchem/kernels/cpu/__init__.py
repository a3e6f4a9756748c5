"""The Numba backend: tensors in, compiled passes over threads, tensors out."""

import math
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...numerics import all_finite, finite
from ...statistics import Moments
from ..dispatch import Plan
from ..scorers import Gaussians, Gumbels, Laplaces, Linear, Scorer, Students, Table, Tempered
from ..threads import over_rows
from . import passes
from .affine import project, weighted_sums
from .columns import GUMBEL, LAPLACE, LINEAR, TABLE
from .simd import REGISTER_BYTES, WIDE_BYTES
from .tiles import STAGED_ROWS

__all__ = [
    "gradients",
    "log_sum",
    "nearest",
    "posterior",
    "project",
    "scores",
    "statistics",
    "weighted_sums",
]

# A block of rows and its responsibilities should stay in the second-level cache.
_BLOCK_BYTES = 1 << 20
_BLOCK_ROWS, _CACHE_LINE = 512, 64
# Means within this many standard deviations of one origin lose at most a digit of the sums.
_OVERLAP, _DENSE_WITH_ONE_ORIGIN = 3.0, 0.35
# Above this share of the rows, tallying all components at once beats choosing rows for each.
_DENSE_IN_A_TABLE = 0.1
# float32 products resolve a direction whose variance is this share of the squares summed.
_RESOLUTION = 2e-5
_FORMS = {Linear: LINEAR, Laplaces: LAPLACE, Gumbels: GUMBEL, Table: TABLE}
_NUMPY = {torch.float32: np.float32, torch.float64: np.float64, torch.int64: np.int64}


def _flat(tensor: Tensor | None, dtype: torch.dtype) -> Any:
    if tensor is None:
        return np.empty(0, _NUMPY[dtype])
    return tensor.detach().type(dtype).contiguous().numpy().reshape(-1)


def _buffer(size: int, dtype: torch.dtype) -> np.ndarray:
    """It starts a cache line. By NumPy, since threads queue for the GIL after a call to torch."""
    whole = np.empty(size + _CACHE_LINE // dtype.itemsize, _NUMPY[dtype])
    return whole[-whole.ctypes.data % _CACHE_LINE // dtype.itemsize :][:size]


def _kind(scorer: Scorer) -> tuple[bool | None, int | None]:
    """The passes' `full` and `form`."""
    return (
        (scorer.full, None)
        if isinstance(scorer, Gaussians | Students)
        else (None, _FORMS[type(scorer)])
    )


def _line(k: int, itemsize: int) -> int:
    """The length of a table's line of k scores. A vector's reads run on into the next."""
    return k if k < (lanes := REGISTER_BYTES // itemsize) else -(-k // lanes) * lanes


def _describe(x: Tensor, scorer: Scorer) -> tuple[Any, ...]:
    """The arguments that both passes start with."""
    # Coefficients and tables go where the mean does, and have no whitener.
    mean, whitener, offset, tails = scorer[0], scorer[len(scorer) > 2], scorer.offset, None
    (n, d), k = x.shape, offset.shape[-1]
    models = offset.numel() // k
    model_stride = whitener.numel() // models
    whitener_stride = model_stride // k if whitener.shape[mean.ndim - 2] == k else 0
    if isinstance(scorer, Students):
        tails, offset = torch.stack([scorer.df, offset], -1), torch.zeros_like(offset)
    if isinstance(scorer, Table):
        whitener, whitener_stride, model_stride = offset, _line(k, x.element_size()), 0
        padding = 0, whitener_stride - k, 0, -(-WIDE_BYTES // 4 // whitener_stride)
        mean = torch.constant_pad_nd(mean.detach().mT.type(x.dtype), padding)
    return (
        _flat(x, x.dtype), n, d, models, k, _flat(mean, x.dtype), mean.numel() // models,
        _flat(whitener, x.dtype), whitener_stride, model_stride, _flat(offset, x.dtype),
        _flat(tails, x.dtype), *_kind(scorer),
    )  # fmt: skip


def _work(x: Tensor, scorer: Scorer) -> int:
    (n, d), (full, form) = x.shape, _kind(scorer)
    each = 16 + d * (d // 2 + 2 if full else 12 if form == GUMBEL else 2)
    return n * (32 + 6 * d + scorer.offset.numel() * each)


def _infer(x: Tensor, scorer: Scorer, wanted: int, *shape: int) -> tuple[Tensor, Tensor]:
    out = x.new_empty(shape)
    labels = x.new_empty(shape if wanted == passes.NEAREST else 0, dtype=torch.int64)
    k, d = scorer.offset.shape[-1], x.shape[1]
    width = WIDE_BYTES // x.element_size()
    arguments = _describe(x, scorer)
    outputs = _flat(out, x.dtype), _flat(labels, torch.int64)

    def task(start: int, stop: int) -> None:
        scratch = _buffer((3 * (d + passes.GAP) + 2 + 3 * k) * width, x.dtype)
        passes.infer(start, stop, *arguments, wanted, *outputs, scratch)

    over_rows(task, len(x), width, _work(x, scorer))
    return out, labels


def scores(x: Tensor, scorer: Scorer) -> Tensor:
    return _infer(x, scorer, passes.SCORES, *scorer.offset.shape, len(x))[0]


def log_sum(x: Tensor, scorer: Scorer) -> Tensor:
    return _infer(x, scorer, passes.LOG_SUM, *scorer.offset.shape[:-1], len(x))[0]


def posterior(x: Tensor, scorer: Scorer) -> Tensor:
    return _infer(x, scorer, passes.POSTERIOR, len(x), *scorer.offset.shape)[0].movedim(0, -1)


def nearest(x: Tensor, scorer: Scorer) -> tuple[Tensor, Tensor]:
    return _infer(x, scorer, passes.NEAREST, *scorer.offset.shape[:-1], len(x))


def _dense_share(d: int, full: bool, lanes: int, block: int) -> float:
    """The share of rows above which visiting all of them beats choosing, from cycle counts."""
    registers = -(-d // lanes)
    every = (2.3 * d + (1.3 * d * (d - 1) if full else 0)) * (1 / lanes + 2 / block)
    chosen = 4 + registers * (3 + 0.25 * (d + lanes) if full else 2.6)
    return min(1.0, every / chosen)


def _lost(parameter: Tensor, gradient: Tensor) -> Tensor:
    """What float32's rounding takes from a total. All rows share it, so it blurs small gains."""
    return (finite(parameter.detach() - parameter.detach().float()) * gradient).sum(-1)


def _accumulate(
    x: Tensor,
    scorer: Scorer,
    dtype: torch.dtype,
    *,
    weight: Tensor | None = None,
    shares: Tensor | None = None,
    x_gradient: Tensor | None = None,
    ends: Tensor | None = None,
) -> tuple[Tensor, Any]:
    """The weighted total of the log-sums, and moments whose products are taken in `dtype`.

    `weight` is `(n,)` or `(*batch, n)`. `shares`, `(*batch, K, n)`, replace the posterior. The
    total's gradient is added to `x_gradient`.
    """
    n, d = x.shape
    described, (full, form), shape = _describe(x, scorer), _kind(scorer), scorer.offset.shape
    full, k = bool(full), shape[-1]
    width, lanes = WIDE_BYTES // x.element_size(), REGISTER_BYTES // dtype.itemsize
    # Diagonal components that overlap can share an origin, which halves the work for each row.
    one_origin = form is not None
    origin = x.new_zeros(*shape, d) if one_origin else scorer[0].type(x.dtype)
    if isinstance(scorer, Gaussians) and not full and k >= 4 and d >= lanes and shares is None:
        centre = scorer.mean.mean(-2, keepdim=True)
        one_origin = bool(((scorer.mean - centre) * scorer.whitener).abs().max() < _OVERLAP)
        origin = centre.to(x.dtype).expand_as(origin) if one_origin else origin
    padded = -(-d // max(lanes, 8)) * max(lanes, 8)
    block = min(_BLOCK_ROWS, _BLOCK_BYTES // ((k + 2 * d) * x.element_size()))
    block = max(block // width, 2) * width
    scratch_size = (
        2 * (block + width + 1) * (d + passes.GAP) + width + k * (block + passes.GAP + 2 * width)
    )
    dense_share = _DENSE_WITH_ONE_ORIGIN if one_origin else _dense_share(d, full, lanes, block)
    dense_share = _DENSE_IN_A_TABLE if form == TABLE else dense_share
    arguments = (
        *described,
        _flat(weight, x.dtype),
        n if weight is not None and weight.ndim > 1 else 0,
        _flat(shares, x.dtype),
        _flat(torch.constant_pad_nd(origin, (0, padded - d)), dtype),
        padded,
        block,
        torch.finfo(dtype).eps / 4,
        dense_share,
        one_origin,
        _flat(x_gradient, x.dtype),
        _flat(ends, torch.int64),
    )
    shapes = [
        shape[:-1],
        shape,
        shape,
        (*shape, 2),
        (*shape, padded),
        (*shape, padded, padded if full else 1),
    ]
    stage_size = (
        block * REGISTER_BYTES // 2 if form == TABLE else STAGED_ROWS * (2 * padded + lanes)
    )
    if form == TABLE:  # the counts lie as the scores do
        line = _line(k, x.element_size())
        shapes[4] = *shape[:-1], described[6] // line, line

    ends_of = list(accumulate(map(math.prod, shapes[::-1])))

    def parts(sums: np.ndarray) -> list[np.ndarray]:
        """The largest come first, where they are aligned."""
        return [sums[a:b] for a, b in pairwise([0, *ends_of])][::-1]

    def task(start: int, stop: int) -> np.ndarray:

        (sums := _buffer(ends_of[-1], torch.float64)).fill(0)
        passes.accumulate(
            start,
            stop,
            *arguments,
            *parts(sums),
            _buffer(scratch_size, x.dtype),
            _buffer(stage_size, dtype),
            np.empty(block, np.int64),
        )
        return sums

    work = _work(x, scorer) // (1 if ends is None else len(ends))
    sums, *others = over_rows(task, n, width, work)
    for other in others:
        torch.from_numpy(sums).add_(torch.from_numpy(other))
    total, count, _, tempered, first, second = (
        torch.from_numpy(part.reshape(own)) for part, own in zip(parts(sums), shapes)
    )
    first = first[..., : scorer[0].shape[-1], :k].mT if form == TABLE else first[..., :d]
    if x.dtype == torch.float32 and shares is None:
        total += _lost(scorer.offset, tempered[..., 0] if isinstance(scorer, Students) else count)
        total += _lost(scorer[0], first).sum(-1) if form in (LINEAR, TABLE) else 0.0
    if form == TABLE:
        return total, Moments(first, count, first, first)
    if full:
        second = second[..., :d, :d]
        lower = torch.ones(d, d, dtype=torch.bool, device=x.device).tril()
        second = second.where(lower, second.mT)
    else:
        second = second[..., :d, 0]
    moments = Moments(origin.double(), count, first, second)
    return total, Tempered(moments, *tempered.unbind(-1)) if isinstance(
        scorer, Students
    ) else moments


def gradients(
    x: Tensor, scorer: Scorer, weight: Tensor, by_x: bool
) -> tuple[Moments, Tensor | None]:
    """The moments under `weight`, and if wanted the weighted total's gradient by x."""
    if not isinstance(scorer, Gaussians | Students):
        return _accumulate(x, scorer, x.dtype, weight=weight)[1], None
    gradient = x.new_zeros(x.shape) if by_x else None
    # Squares of deviations in extreme units would leave float32's range.
    low, high = scorer.whitener.abs().flatten(scorer.offset.ndim).amax(-1).aminmax()
    dtype = x.dtype if low > 1e-12 and high < 1e12 else torch.float64
    moments = _accumulate(x, scorer, dtype, weight=weight, x_gradient=gradient)[1]
    centred = scorer.full or isinstance(scorer, Students)
    return moments if centred else moments.about(scorer.mean), gradient


def _resolved(moments: Moments) -> bool:
    """Whether the variance in every direction stands clear of float32's rounding and range."""
    count, squares = moments.count[..., None], moments.squares
    scatter = moments.scatter((moments.first / count).nan_to_num(0.0))
    if not all_finite(squares):
        return False
    # A column with no deviation at all is exact.
    margin = (_RESOLUTION * squares + 1e-30 * count).where(squares > 0, -1.0)
    if not moments.full:
        return bool((scatter > margin).all())
    scatter.diagonal(dim1=-2, dim2=-1).sub_(margin)
    return not torch.linalg.cholesky_ex(scatter.float(), upper=True).info.any()


def statistics(
    x: Tensor,
    scorer: Scorer,
    plan: Plan,
    *,
    weight: Tensor | None = None,
    shares: Tensor | None = None,
    ends: Tensor | None = None,
) -> tuple[Tensor, Moments]:
    """The total and moments, in float64 from the first pass that float32 cannot resolve.

    With `ends`, the rows are sorted by the one model that each goes to, whose last rows those are.
    """

    def run(dtype: torch.dtype) -> tuple[Tensor, Any]:
        return _accumulate(x, scorer, dtype, weight=weight, shares=shares, ends=ends)

    if not isinstance(scorer, Gaussians | Students):
        return run(x.dtype)
    # Squares of deviations this small would underflow unnoticed.
    if x.dtype == torch.float32 and not plan.precise and scorer.whitener.max() < 1e12:
        total, moments = run(torch.float32)
        if _resolved(moments.moments if isinstance(moments, Tempered) else moments):
            return total, moments
        plan.precise = True
    return run(torch.float64)
