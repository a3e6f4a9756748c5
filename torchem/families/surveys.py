"""Distances of rows from a mean under each structure of covariance, with gaps integrated out.

Deviations `z` are `(*batch, D, n)` in float64, with 0 in the gaps. EM fills each gap with its
mean given the rest of the row, and adds its variance to the second moments.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..statistics import Bordered, Moments
from .gaps import Gaps

__all__ = [
    "Survey",
    "factor_sums",
    "of_diagonal",
    "of_factors",
    "of_row_whiteners",
    "of_whitener",
    "precision_root",
]

# Larger blocks are inverted by LAPACK, one at a time.
_LARGEST_SWEPT = 12


class Survey(NamedTuple):
    """Of the observed part of each row.

    Attributes:
        distance: the squared Mahalanobis distance, `(*batch, n)`.
        log_det: of the covariance; it broadcasts against `distance`.
        filled: the deviations, with conditional means in the gaps.
        finish: completes moments of `filled`, given the weights that they were taken under and
            the rows' shares. The two differ for a Student t.
    """

    distance: Tensor
    log_det: Tensor
    filled: Tensor
    finish: Callable[[Moments, Tensor, Tensor], Moments | Bordered] = lambda moments, *_: moments


def of_diagonal(log_scales: Tensor, z: Tensor, gaps: Gaps | None) -> Survey:
    """`log_scales` is `(*batch, D, n)`, or with 1 in place of D or n."""
    log_scales = log_scales.expand(*log_scales.shape[:-2], z.shape[-2], -1)
    distance = (z * (-log_scales).exp()).square().sum(-2)
    if gaps is None:
        return Survey(distance, 2 * log_scales.sum(-2), z)
    absent = gaps.mask.double()

    def finish(moments: Moments, weights: Tensor, shares: Tensor) -> Moments:
        moments.second += (shares @ absent.T) * (2 * log_scales[..., 0]).exp()
        return moments

    if log_scales.shape[-1] > 1:
        return Survey(distance, 2 * (log_scales * (1 - absent)).sum(-2), z)
    return Survey(distance, 2 * log_scales[..., 0] @ (1 - absent), z, finish)


def _invert(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """The inverses and log-determinants of positive definite `(*batch, c, c, patterns)`."""
    c = blocks.shape[-2]
    if c > _LARGEST_SWEPT:
        factor = torch.linalg.cholesky_ex(blocks.movedim(-1, -3)).L
        log_det = 2 * factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        return torch.cholesky_inverse(factor).movedim(-3, -1), log_det
    # Gauss-Jordan sweeps, with the patterns in the vector lanes.
    pivots = []
    for j, unit in enumerate(torch.eye(c, dtype=blocks.dtype, device=blocks.device)[..., None]):
        pivots.append(blocks[..., j, j, :])
        row = blocks[..., j, :, :] - unit
        scaled = row / pivots[-1].unsqueeze(-2)
        blocks = torch.addcmul(blocks, row.unsqueeze(-2), scaled.unsqueeze(-3), value=-1)
        blocks[..., j, j, :] = -1 / pivots[-1]
    return -blocks, torch.stack(pivots).log().sum(0)


def of_whitener(whitener: Tensor, z: Tensor, gaps: Gaps | None) -> Survey:
    """The gaps' covariance given the rest is the inverse of their block of the precision."""
    log_det = -2 * whitener.diagonal(dim1=-2, dim2=-1).log().sum(-1, keepdim=True)
    if gaps is None:
        return Survey((whitener @ z).square().sum(-2), log_det, z)
    # In units of each column's residual, so that the sweeps round alike at any scale.
    precision = whitener.mT @ whitener
    units = precision.diagonal(dim1=-2, dim2=-1).detach().rsqrt()
    unitless = (precision * units[..., None] * units[..., None, :]).flatten(-2)
    pulls = ((precision * units[..., None]) @ z).flatten(-2)
    log_det = log_det - 2 * units.log() @ gaps.mask.double()
    inverses, fills, logs = [], [], []

    def pick(table: Tensor, index: Tensor) -> Tensor:
        flat = index.flatten().expand(*table.shape[:-1], -1)
        return table.gather(-1, flat).unflatten(-1, index.shape)

    for group in gaps.groups:
        inverse, own = _invert(pick(unitless, group.blocks))
        fills.append(
            (pick(inverse, group.which) * pick(pulls, group.cells).unsqueeze(-3))
            .sum(-2)
            .flatten(-2)
        )
        logs.append(pick(own, group.which))
        inverses.append(inverse)

    def added(table: Tensor, indices: list[Tensor], parts: list[Tensor]) -> Tensor:
        values = torch.cat(parts, -1)
        return table.scatter_add(
            -1, torch.cat([i.flatten() for i in indices]).expand_as(values), values
        )

    shifts = added(torch.zeros_like(pulls), [group.cells for group in gaps.groups], fills)
    filled = torch.addcmul(z, shifts.view(z.shape), units[..., None], value=-1)

    def finish(moments: Moments, weights: Tensor, shares: Tensor) -> Moments:
        parts = []
        for group, inverse in zip(gaps.groups, inverses):
            mass = added(
                shares.new_zeros(*shares.shape[:-1], inverse.shape[-1]),
                [group.which],
                [pick(shares, group.rows)],
            )
            parts.append((inverse * mass[..., None, None, :]).flatten(-3))
        unseen = added(
            torch.zeros_like(moments.second).flatten(-2),
            [group.blocks for group in gaps.groups],
            parts,
        )
        moments.second += unseen.view(moments.second.shape) * units[..., None] * units[..., None, :]
        return moments

    log_det = added(log_det, [group.rows for group in gaps.groups], logs)
    return Survey((whitener @ filled).square().sum(-2), log_det, filled, finish)


def of_row_whiteners(whiteners: Tensor, z: Tensor, gaps: Gaps | None) -> Survey:
    """`whiteners` is `(*batch, n, D, D)`. A row's gaps are solved for with the rest held fixed."""
    log_det, filled = -2 * whiteners.diagonal(dim1=-2, dim2=-1).log().sum(-1), z.mT.unsqueeze(-1)
    if gaps is not None:
        free = whiteners * gaps.mask.T.unsqueeze(-2)
        factor = torch.linalg.cholesky_ex(free.mT @ free + (~gaps.mask.T).diag_embed()).L
        filled = filled - torch.cholesky_solve(free.mT @ (whiteners @ filled), factor)
        log_det = log_det + 2 * factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)
    return Survey((whiteners * filled.mT).sum(-1).square().sum(-1), log_det, filled[..., 0].mT)


def precision_root(unitless: Tensor) -> Tensor:
    """The Cholesky factor of I + UᵀU, which for loadings U is the factors' posterior precision."""
    identity = torch.eye(unitless.shape[-1], dtype=unitless.dtype, device=unitless.device)
    return torch.linalg.cholesky_ex(unitless.mT @ unitless + identity).L


def _factor_posterior(unitless: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The log-determinant of the factors' precision, their variance, and their means given y."""
    factor = precision_root(unitless)
    variance = torch.cholesky_inverse(factor)
    return (
        2 * factor.diagonal(dim1=-2, dim2=-1).log().sum(-1),
        variance,
        variance @ (unitless.mT @ y),
    )


def of_factors(raw: Tensor, z: Tensor, gaps: Gaps | None) -> Survey:
    """Through the factors' posterior, so that nothing is D by D. `raw` is that of `Factors`."""
    scales, loadings = raw[..., :1].exp(), raw[..., 1:]
    unitless, y, rank = loadings / scales, z / scales, loadings.shape[-1]
    if gaps is None:
        log_det, variance, means = _factor_posterior(unitless, y)
        log_det = (log_det + 2 * raw[..., 0].sum(-1)).unsqueeze(-1)
        residual, filled = (unitless @ means).sub_(y), z
    else:
        seen, identity = (~gaps.mask).double(), torch.eye(rank, dtype=z.dtype, device=z.device)
        products = (unitless[..., None] * unitless[..., None, :]).flatten(-2)
        variance, log_det = _invert(
            (products.mT @ seen).unflatten(-2, (rank, rank)) + identity[..., None]
        )
        log_det = log_det + 2 * raw[..., 0] @ seen
        means = (variance * (unitless.mT @ y).unsqueeze(-3)).sum(-2)
        residual, filled = (y - unitless @ means) * seen, (loadings @ means).where(gaps.mask, z)

    def finish(outputs: Moments, weights: Tensor, shares: Tensor) -> Bordered:
        inputs = Moments.of(means, weights, means.new_zeros(rank), True)
        cross = filled @ (means * weights.unsqueeze(-2)).mT
        if gaps is None:
            inputs.second += variance * shares.sum(-1)[..., None, None]
            return Bordered(inputs, outputs, cross)
        absent, weighted = 1 - seen, variance * shares[..., None, None, :]
        inputs.second += weighted.sum(-1)
        unseen = ((weighted @ absent.T).movedim(-1, -3) @ loadings.unsqueeze(-1)).squeeze(-1)
        outputs.second += (unseen * loadings).sum(-1) + (shares @ absent.T) * scales[..., 0] ** 2
        return Bordered(inputs, outputs, cross + unseen)

    return Survey(residual.square().sum(-2) + means.square().sum(-2), log_det, filled, finish)


def factor_sums(raw: Tensor, moments: Moments, count: Tensor) -> Bordered:
    """What `of_factors` collects, from full moments about the mean: the factors are linear in x."""
    units = torch.eye(raw.shape[-2], dtype=raw.dtype, device=raw.device)
    variance, slopes = _factor_posterior(
        raw[..., 1:] / raw[..., :1].exp(), units / raw[..., :1].exp()
    )[1:]
    first, cross = (slopes @ moments.first.unsqueeze(-1)).squeeze(-1), moments.second @ slopes.mT
    second = slopes @ cross + variance * count[..., None, None]
    inputs = Moments(torch.zeros_like(first), moments.count, first, second)
    return Bordered(
        inputs, Moments(moments.origin, moments.count, moments.first, moments.squares), cross
    )
