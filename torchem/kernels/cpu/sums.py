"""The pass that sums over the rows: an E-step's statistics, or a backward pass."""

import math
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...numerics import all_finite
from ...statistics import Moments
from ..scorers import Gaussians, Scorer, Students, Table, Tempered
from ..threads import over_rows
from . import passes
from .columns import TABLE
from .layout import Layout, buffer, flat
from .simd import REGISTER_BYTES
from .tiles import STAGED_ROWS

__all__ = ["accumulate_sums", "gradients", "plain_sums"]

# A block of rows and its responsibilities should stay in the second-level cache.
_BLOCK_BYTES, _BLOCK_ROWS = 1 << 20, 512
# Means within this many standard deviations of one origin lose at most a digit of the sums.
_OVERLAP = 3.0
# `_dense_share` where a row is read once for several components.
_DENSE_WITH_ONE_ORIGIN, _DENSE_IN_A_TABLE = 0.35, 0.1


def _dense_share(layout: Layout, one_origin: bool, lanes: int, block: int) -> float:
    """The share of rows above which visiting all of them beats choosing, from cycle counts."""
    if one_origin:
        return _DENSE_IN_A_TABLE if layout.form == TABLE else _DENSE_WITH_ONE_ORIGIN
    d, full = layout.d, layout.full
    every = (2.3 * d + (1.3 * d * (d - 1) if full else 0)) * (1 / lanes + 2 / block)
    chosen = 4 + -(-d // lanes) * (3 + 0.25 * (d + lanes) if full else 2.6)
    return min(1.0, every / chosen)


def _origin(x: Tensor, scorer: Scorer, d: int, may_share: bool) -> tuple[Tensor, bool]:
    """Each component's, and whether they are all one, which halves the work for each row."""
    if not isinstance(scorer, Gaussians | Students):
        return x.new_zeros(*scorer.offset.shape, d), True
    if may_share and isinstance(scorer, Gaussians) and not scorer.full:
        centre = scorer.mean.mean(-2, keepdim=True)
        if ((scorer.mean - centre) * scorer.whitener).abs().max() < _OVERLAP:
            return centre.type(x.dtype).expand_as(scorer.mean), True
    return scorer.mean.type(x.dtype), False


def _run(
    layout: Layout,
    arguments: tuple[Any, ...],
    shapes: list[tuple[int, ...]],
    buffers: list[tuple[int, torch.dtype]],
    work: int,
) -> list[Tensor]:
    """Sums of these shapes, which each thread adds up for its own rows."""
    ends = [0, *accumulate(map(math.prod, shapes[::-1]))]

    def parts(sums: np.ndarray) -> list[np.ndarray]:
        """The largest lie first, where they are aligned."""
        return [sums[start:stop] for start, stop in pairwise(ends)][::-1]

    def task(start: int, stop: int) -> np.ndarray:
        (sums := buffer(ends[-1], torch.float64)).fill(0)
        own = (buffer(*size) for size in buffers)
        passes.accumulate(start, stop, *layout, *arguments, *parts(sums), *own)
        return sums

    sums, *others = over_rows(task, layout.n, layout.width, work)
    for other in others:
        torch.from_numpy(sums).add_(torch.from_numpy(other))
    return [torch.from_numpy(part.reshape(shape)) for part, shape in zip(parts(sums), shapes)]


def accumulate_sums(
    x: Tensor,
    scorer: Scorer,
    dtype: torch.dtype,
    *,
    weight: Tensor | None = None,
    shares: Tensor | None = None,
    x_gradient: Tensor | None = None,
    ends: Tensor | None = None,
    log_sums: Tensor | None = None,
    pools: bool = True,
) -> tuple[Tensor, Any]:
    """The weighted total of the log-sums, and moments whose products are taken in `dtype`.

    `weight` is `(n,)` or `(*batch, n)`. `shares`, `(*batch, K, n)`, replace the posterior. The
    total's gradient is written to `x_gradient`, and each row's log-sum to `log_sums`.
    """
    scores = shares is None or isinstance(scorer, Students)
    layout, shape = Layout.of(x, scorer, scores), scorer.offset.shape
    d, k, width, lanes = layout.d, layout.k, layout.width, REGISTER_BYTES // dtype.itemsize
    origin, one_origin = _origin(x, scorer, d, k >= 4 and d >= lanes and shares is None)
    padded = -(-d // max(lanes, 8)) * max(lanes, 8)
    pooled = pools and bool(layout.full) and not layout.whitener_stride
    block = min(_BLOCK_ROWS, _BLOCK_BYTES // ((k + 2 * d) * x.element_size()))
    block = max(block // width, 2) * width
    arguments = (
        flat(weight, x.dtype),
        layout.n if weight is not None and weight.ndim > 1 else 0,
        flat(shares, x.dtype),
        flat(torch.constant_pad_nd(origin, (0, padded - d)), dtype),
        padded,
        block,
        torch.finfo(dtype).eps / 4,
        _dense_share(layout, one_origin, lanes, block),
        one_origin,
        pooled,
        flat(x_gradient, x.dtype),
        flat(ends, torch.int64),
        flat(log_sums, x.dtype),
    )
    of_first, stage = (*shape, padded), STAGED_ROWS * (2 * padded + lanes)
    if isinstance(scorer, Table):  # the counts lie as the scores do
        line, stage = layout.whitener_stride, block * REGISTER_BYTES // 2
        of_first = (*shape[:-1], layout.mean_stride // line, line)
    of_second = (*shape[:-1], 1 if pooled else k, padded, padded if layout.full else 1)
    of_tiles = 2 * (block + width + 1) * (d + passes.GAP) + 2 * width
    scratch = of_tiles + k * (block + passes.GAP + 2 * width)
    total, count, _, tempered, first, second = _run(
        layout,
        arguments,
        [shape[:-1], shape, shape, (*shape, 2), of_first, of_second],
        [(scratch, x.dtype), (stage, dtype), (block, torch.int64)],
        layout.work // (1 if ends is None else len(ends)),
    )
    if isinstance(scorer, Table):
        first = second = origin = first[..., : scorer.cells.shape[-1], :k].mT
    elif layout.full:
        first, second = first[..., :d], second[..., :d, :d]
        second = second.where(torch.ones(d, d, dtype=torch.bool, device=x.device).tril(), second.mT)
    else:
        first, second = first[..., :d], second[..., :d, 0]
    sums = Moments(origin.double(), count, first, second)
    return total, Tempered(sums, *tempered.unbind(-1)) if isinstance(scorer, Students) else sums


def plain_sums(
    x: Tensor, scorer: Scorer, x_gradient: Tensor | None = None, **weights: Any
) -> tuple[Tensor, Moments]:
    """For the scorers that square nothing. Sums that overflow float32 are taken again."""
    found = accumulate_sums(x, scorer, x.dtype, x_gradient=x_gradient, **weights)
    if x.dtype == torch.float64 or all_finite(found[1].first):
        return found
    return accumulate_sums(x.double(), scorer, torch.float64, **weights)


def gradients(x: Tensor, scorer: Scorer, by_x: bool, **weights: Any) -> tuple[Any, Tensor | None]:
    """The moments under `weight` or `shares`, and if wanted the weighted total's gradient by x."""
    gradient = x.new_empty(x.shape) if by_x else None
    if not isinstance(scorer, Gaussians | Students):
        return plain_sums(x, scorer, x_gradient=gradient, **weights)[1], gradient
    # Squares of deviations in extreme units would leave float32's range.
    low, high = scorer.whitener.abs().flatten(scorer.offset.ndim).amax(-1).aminmax()
    dtype = x.dtype if low > 1e-12 and high < 1e12 else torch.float64
    moments = accumulate_sums(x, scorer, dtype, x_gradient=gradient, **weights)[1]
    centred = scorer.full or isinstance(scorer, Students)
    return moments if centred else moments.about(scorer.mean), gradient
