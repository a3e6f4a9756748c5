"""The Numba backend: tensors in, compiled passes over threads, tensors out."""

from typing import Any

import torch
from torch import Tensor

from ...statistics import Moments
from ..dispatch import Plan
from ..scorers import Linear, Scorer
from . import passes
from .affine import project, weighted_sums
from .simd import REGISTER_BYTES, WIDE_BYTES
from .threads import over_rows
from .tiles import DIAGONAL, FULL, LINEAR, STAGED_ROWS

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
_BLOCK_ROWS = 512
# Means within this many standard deviations of one origin lose at most a digit of the sums.
_OVERLAP, _DENSE_WITH_ONE_ORIGIN = 3.0, 0.35
# float32 products resolve a direction whose variance is this share of the squares summed.
_RESOLUTION = 2e-5


def _flat(tensor: Tensor | None, dtype: torch.dtype) -> Any:
    if tensor is None:
        tensor = torch.empty(0, dtype=dtype, device="cpu")
    return tensor.detach().to(dtype).contiguous().view(-1).numpy()


def _describe(x: Tensor, scorer: Scorer) -> tuple[Any, ...]:
    """The arguments that both passes start with."""
    # Linear scores have coefficients where the mean is, and read no whitener.
    mean, whitener, offset = scorer[0], scorer[-2], scorer.offset
    form = LINEAR if isinstance(scorer, Linear) else FULL if scorer.full else DIAGONAL
    n, d = x.shape
    k = mean.shape[-2]
    models = mean.numel() // (k * d)
    model_stride = whitener.numel() // models
    whitener_stride = model_stride // k if whitener.shape[mean.ndim - 2] == k else 0
    x_, mean_, whitener_, offset_ = (_flat(t, x.dtype) for t in (x, mean, whitener, offset))
    return x_, n, d, models, k, mean_, whitener_, whitener_stride, model_stride, offset_, form


def _work(x: Tensor, mean: Tensor, full: bool) -> int:
    d = x.shape[1]
    return len(x) * (mean.numel() // d) * (16 + d * (d // 2 + 2 if full else 2))


def _infer(x: Tensor, scorer: Scorer, wanted: int, *shape: int) -> tuple[Tensor, Tensor]:
    out = x.new_empty(shape)
    labels = x.new_empty(shape if wanted == passes.NEAREST else 0, dtype=torch.int64)
    k, d = scorer[0].shape[-2:]
    width = WIDE_BYTES // x.element_size()
    arguments = _describe(x, scorer)
    outputs = _flat(out, x.dtype), _flat(labels, torch.int64)

    def task(start: int, stop: int) -> None:
        scratch = x.new_empty((3 * (d + passes.GAP) + 2 + k) * width).numpy()
        passes.infer(start, stop, *arguments, wanted, *outputs, scratch)

    over_rows(task, len(x), width, _work(x, scorer[0], scorer.full))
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


def _accumulate(
    x: Tensor,
    scorer: Scorer,
    dtype: torch.dtype,
    *,
    weight: Tensor | None = None,
    shares: Tensor | None = None,
    x_gradient: Tensor | None = None,
    ends: Tensor | None = None,
) -> tuple[Tensor, Moments]:
    """The weighted total of the log-sums, and moments whose products are taken in `dtype`.

    `weight` is `(n,)` or `(*batch, n)`. `shares`, `(*batch, K, n)`, replace the posterior. The
    total's gradient is added to `x_gradient`.
    """
    n, d = x.shape
    origin, full = scorer[0].to(x.dtype), scorer.full
    shape, k = origin.shape[:-1], origin.shape[-2]
    width, lanes = WIDE_BYTES // x.element_size(), REGISTER_BYTES // dtype.itemsize
    # Diagonal components that overlap can share an origin, which halves the work for each row.
    one_origin = False
    if isinstance(scorer, Linear):
        origin, one_origin = torch.zeros_like(origin), True
    elif not full and k >= 4 and d >= lanes and shares is None:
        centre = scorer.mean.mean(-2, keepdim=True)
        one_origin = bool(((scorer.mean - centre) * scorer.whitener).abs().max() < _OVERLAP)
        origin = centre.to(x.dtype).expand_as(origin) if one_origin else origin
    padded = -(-d // max(lanes, 8)) * max(lanes, 8)
    block = min(_BLOCK_ROWS, _BLOCK_BYTES // ((k + 2 * d) * x.element_size()))
    block = max(block // width, 2) * width
    scratch_size = 2 * (block + width + 1) * (d + passes.GAP) + k * (block + passes.GAP)
    arguments = (
        *_describe(x, scorer),
        _flat(weight, x.dtype),
        n if weight is not None and weight.ndim > 1 else 0,
        _flat(shares, x.dtype),
        _flat(torch.nn.functional.pad(origin, (0, padded - d)), dtype),
        padded,
        block,
        torch.finfo(dtype).eps / 4,
        _DENSE_WITH_ONE_ORIGIN if one_origin else _dense_share(d, full, lanes, block),
        one_origin,
        _flat(x_gradient, x.dtype),
        _flat(ends, torch.int64),
    )
    shapes = shape[:-1], shape, shape, (*shape, padded), (*shape, padded, padded if full else 1)
    sizes = [torch.Size(part).numel() for part in shapes]

    def task(start: int, stop: int) -> Tensor:
        sums = x.new_empty(sum(sizes), dtype=torch.float64)
        sums.numpy().fill(0)  # torch would wake its own threads, which then spin beside these
        passes.accumulate(
            start,
            stop,
            *arguments,
            *(part.numpy() for part in sums.split(sizes)),
            x.new_empty(scratch_size).numpy(),
            x.new_empty(STAGED_ROWS * (2 * padded + lanes), dtype=dtype).numpy(),
            x.new_empty(block, dtype=torch.int64).numpy(),
        )
        return sums

    work = _work(x, origin, full) // (1 if ends is None else len(ends))
    sums, *others = over_rows(task, n, width, work)
    for other in others:
        sums += other
    total, count, _, first, second = (part.view(to) for part, to in zip(sums.split(sizes), shapes))
    if full:
        second = second[..., :d, :d]
        lower = torch.ones(d, d, dtype=torch.bool, device=x.device).tril()
        second = second.where(lower, second.mT)
    else:
        second = second[..., :d, 0]
    return total, Moments(origin.double(), count, first[..., :d], second)


def gradients(
    x: Tensor, scorer: Scorer, weight: Tensor, by_x: bool
) -> tuple[Moments, Tensor | None]:
    """The moments under `weight`, and if wanted the weighted total's gradient by x."""
    if isinstance(scorer, Linear):
        return _accumulate(x, scorer, x.dtype, weight=weight)[1], None
    gradient = x.new_zeros(x.shape) if by_x else None
    # Squares of deviations in extreme units would leave float32's range.
    low, high = scorer.whitener.abs().flatten(scorer.offset.ndim).amax(-1).aminmax()
    dtype = x.dtype if low > 1e-12 and high < 1e12 else torch.float64
    moments = _accumulate(x, scorer, dtype, weight=weight, x_gradient=gradient)[1]
    return moments if scorer.full else moments.about(scorer.mean), gradient


def _resolved(moments: Moments) -> bool:
    """Whether the variance in every direction stands clear of float32's rounding and range."""
    count, squares = moments.count[..., None], moments.squares
    scatter = moments.scatter((moments.first / count).nan_to_num(0.0))
    if not squares.sum().isfinite():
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

    def run(dtype: torch.dtype) -> tuple[Tensor, Moments]:
        return _accumulate(x, scorer, dtype, weight=weight, shares=shares, ends=ends)

    if isinstance(scorer, Linear):
        return run(x.dtype)
    # Squares of deviations this small would underflow unnoticed.
    if x.dtype == torch.float32 and not plan.precise and scorer.whitener.max() < 1e12:
        total, moments = run(torch.float32)
        if _resolved(moments):
            return total, moments
        plan.precise = True
    return run(torch.float64)
