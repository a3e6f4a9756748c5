"""The kernels' contractions in torch: the oracle, and the path for small inputs and for cuBLAS.

Everything here is float64, which autocast and TF32 do not reach. Rows lie on the last axis.
"""

import torch
from torch import Tensor

from ..numerics import all_hold, dense, is_traced
from ..statistics import Moments
from .scorers import Gaussians, Linear, Scorer, Standard, Students, Table

__all__ = ["centre_of", "may_cancel", "moments", "pooled_moments", "scores", "width"]

# With fewer differences x - mean for each row, forming them all is as cheap.
_EXPAND_FROM = 256
# The squares that may cancel in float64, in units of the variance, for float32 and float64 rows.
_NARROW_MAGNITUDE, _WIDE_MAGNITUDE = 1e10, 1e5


def _expands(x: Tensor, k: int, full: bool) -> bool:
    """Whether to expand the square into one matrix product with monomials of x.

    For float32 data, what cancels in float64 is less than the rounding of the data itself.
    """
    d = x.shape[1]
    return x.dtype != torch.float64 and k >= (d if full else 4) and k * d >= _EXPAND_FROM


def width(x: Tensor, k: int, full: bool) -> int:
    """The numbers that the largest temporary holds for each row, against k Gaussians."""
    d = x.shape[1]
    return k + d * (d if full else 2) if _expands(x, k, full) else k * d


def centre_of(mean: Tensor) -> Tensor:
    """A point among the means, `(D,)`, that outliers do not move."""
    means = mean.detach().reshape(-1, mean.shape[-1])
    return means.sort(0).values[len(means) // 2]


def may_cancel(dtype: torch.dtype, squares: Tensor) -> bool:
    """Whether rows of this dtype would not notice. False off the host, where asking would wait."""
    most = _WIDE_MAGNITUDE if dtype == torch.float64 else _NARROW_MAGNITUDE
    return all_hold(squares.amax() < most)


def _monomials(x: Tensor, mean: Tensor, full: bool) -> tuple[Tensor, Tensor]:
    """A centre, and the first and second powers of x about it."""
    centre = centre_of(mean)
    z = x.double() - centre
    squares = (z[:, :, None] * z[:, None, :]).flatten(1) if full else z * z
    return centre, torch.cat([z, squares], 1)


def _differences(x: Tensor, mean: Tensor) -> Tensor:
    return dense(x.T, torch.float64) - mean.unsqueeze(-1)


def _tied_scores(x: Tensor, mean: Tensor, whitener: Tensor, offset: Tensor) -> Tensor:
    """The rows are whitened once, not for each mean."""
    centre = centre_of(mean)
    y, mean = whitener @ _differences(x, centre), (mean - centre) @ whitener.mT
    if _expands(x, mean.shape[-2], False):
        constant = offset - 0.5 * (mean * mean).sum(-1)
        return mean @ y + (constant.unsqueeze(-1) - 0.5 * (y * y).sum(-2, keepdim=True))
    return offset.unsqueeze(-1) - 0.5 * (y.unsqueeze(-3) - mean.unsqueeze(-1)).square().sum(-2)


def scores(x: Tensor, scorer: Scorer) -> Tensor:
    """The scores of rows `(n, D)`, as `(*batch, K, n)`."""
    if isinstance(scorer, Linear):
        return scorer.coefficients @ scorer.table(x.double()).T + scorer.offset.unsqueeze(-1)
    if isinstance(scorer, Table):
        return scorer.cells[..., x.long()].sum(-1) + scorer.offset.unsqueeze(-1)
    mean, whitener, offset = scorer.mean, scorer.whitener, scorer.offset
    if isinstance(scorer, Students):
        distance, df = (
            -2 * scores(x, Gaussians(mean, whitener, torch.zeros_like(offset))),
            scorer.df.unsqueeze(-1),
        )
        return offset.unsqueeze(-1) - (df + x.shape[1]) / 2 * (distance / df).log1p()
    if isinstance(scorer, Standard):
        terms = scorer.f(_differences(x, mean) * whitener.unsqueeze(-1))
        return terms.sum(-2) + offset.unsqueeze(-1)
    full = whitener.ndim > mean.ndim
    tied = full and mean.ndim > 1 and whitener.shape[-3] == 1
    if tied and mean.shape[-2] * x.shape[1] >= _EXPAND_FROM:
        return _tied_scores(x, mean, whitener.squeeze(-3), offset)
    if not _expands(x, offset.numel(), full):
        z = _differences(x, mean)
        if torch.is_grad_enabled() or is_traced():
            y = whitener @ z if full else whitener.unsqueeze(-1) * z
            squares = y * y
        else:  # new memory takes longer than the arithmetic
            y = whitener @ z if full else z.mul_(whitener.unsqueeze(-1))
            squares = y.mul_(y)
        return torch.add(offset.unsqueeze(-1), squares.sum(-2), alpha=-0.5)
    centre, monomials = _monomials(x, mean, full)
    mean = mean - centre
    precision = whitener.mT @ whitener if full else whitener * whitener
    linear = (precision @ mean[..., None])[..., 0] if full else precision * mean
    quadratic = (precision.flatten(-2) if full else precision).expand(*offset.shape, -1)
    coefficients = torch.cat([linear, -0.5 * quadratic], -1).flatten(0, -2)
    constant = (offset - 0.5 * (linear * mean).sum(-1)).reshape(-1, 1)
    return torch.addmm(constant, coefficients, monomials.T).view(*offset.shape, x.shape[0])


def pooled_moments(x: Tensor, shares: Tensor, origin: Tensor) -> Moments:
    """Full `moments`, with no matrix for each component."""
    shares = shares.double()
    if _expands(x, shares.shape[-2], False):
        z, count = x - (centre := centre_of(origin)), shares.sum(-1)
        second = (z.T * shares.sum(-2, keepdim=True) @ z).unsqueeze(-3)
        return Moments(centre.expand_as(origin), count, shares @ z, second).about(origin)
    z = x - origin.unsqueeze(-2)
    weighted = z * shares.unsqueeze(-1)
    second = weighted.flatten(-3, -2).mT @ z.flatten(-3, -2)
    return Moments(origin, shares.sum(-1), weighted.sum(-2), second.unsqueeze(-3))


def moments(x: Tensor, shares: Tensor, origin: Tensor, full: bool) -> Moments:
    """The moments of rows `(n, D)` under weights `(*batch, K, n)`, about `origin`."""
    shares = shares.double()
    if not _expands(x, shares.shape[:-1].numel(), full):
        return Moments.of(_differences(x, origin), shares, origin, full)
    d, count = x.shape[1], shares.sum(-1)
    centre, monomials = _monomials(x, origin, full)
    sums = shares @ monomials
    second = sums[..., d:].unflatten(-1, (d, d)) if full else sums[..., d:]
    return Moments(centre.expand_as(origin), count, sums[..., :d], second).about(origin)
