"""A diagonal normal as a linear score of z and z², for rows with gaps and for the logs of rows.

z has one origin for all components. Squares then cancel, so the products are float64, and
`cancels_little` tells from the parameters where that is enough.
"""

import math
from types import ModuleType

import torch
from torch import Tensor

from ..data import Rows
from ..derived import derived
from ..kernels import Fused, Gaussians, OfLogSquares, OfMonomials, plain
from ..statistics import Moments

__all__ = ["cancels_little", "of_logs", "of_observed", "with_gaps"]

# In units beyond this or its inverse, squares could leave float64's range.
_LARGEST_UNIT = 1e100


@derived
@torch.no_grad()
def cancels_little(gaussians: Gaussians, dtype: torch.dtype, origin: Tensor | float | None) -> bool:
    """For rows of this dtype. An `origin` of None lies among the means."""
    mean, whitener, _ = gaussians
    shifts = (mean - (plain.centre_of(mean) if origin is None else origin)) * whitener
    in_range = whitener.log().abs().max() < math.log(_LARGEST_UNIT)
    return plain.may_cancel(dtype, shifts.square()) and bool(in_range)


def _expanded(mean: Tensor, whitener: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The coefficients of z, z² and 1 in each column's -((z - mean) whitener)² / 2."""
    precision = whitener.square().expand_as(mean)
    slope = mean * precision
    return slope, precision / -2, slope * mean / -2


@derived
def of_logs(gaussians: Gaussians, dtype: torch.dtype) -> OfLogSquares | None:
    """With the Jacobian of the logarithm. None where too much would cancel."""
    if not cancels_little(gaussians, dtype, 0.0):
        return None
    slope, curvature, constant = _expanded(gaussians.mean, gaussians.whitener)
    return OfLogSquares(torch.cat([slope - 1, curvature], -1), gaussians.offset + constant.sum(-1))


def of_observed(gaussians: Gaussians, of_gaps: Tensor) -> OfMonomials:
    """A gap scores its column's `of_gaps`, in place of a distance."""
    slope, curvature, constant = _expanded(gaussians.mean, gaussians.whitener)
    coefficients = torch.cat([slope, curvature, of_gaps - constant], -1)
    return OfMonomials(coefficients, gaussians.offset + constant.sum(-1))


def with_gaps(backend: ModuleType, rows: Rows, gaussians: Gaussians) -> Fused:
    """Its sums are moments in which each gap holds its component's mean and variance."""

    def centred() -> tuple[Tensor, Tensor]:
        origin = plain.centre_of(gaussians.mean)
        return origin, rows.x.to(torch.float64, copy=True).sub_(origin)

    origin, z = rows.remember("centred", centred)
    if not cancels_little(gaussians, rows.x.dtype, origin):  # the means have since moved far
        origin, z = centred()
    mean, whitener = gaussians.mean - origin, gaussians.whitener
    linear = of_observed(gaussians._replace(mean=mean), (math.sqrt(2 * math.pi) / whitener).log())

    def moments(sums: Moments) -> Moments:
        first, second, gaps = sums.first.chunk(3, -1)
        second = second.addcmul(gaps, mean * mean + whitener**-2)
        return Moments(origin.expand_as(mean), sums.count, first.addcmul(gaps, mean), second)

    return Fused(backend, z, linear, unpack=moments)
