"""A low-rank covariance on many columns, as matrix products that all its models share.

The rows are centred once, not on each mean, so nothing holds a number for each model, row and
column. Squares then cancel, and `expands` tells from the parameters where that is harmless.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..kernels import plain
from ..numerics import invert_lower
from ..statistics import Bordered, Moments
from .surveys import precision_root

__all__ = ["expands", "measure"]


@torch.no_grad()
def expands(dtype: torch.dtype, mean: Tensor, raw: Tensor) -> bool:
    """`raw` is that of `Factors`."""
    squares = (mean - plain.centre_of(mean)).square() + raw[..., 1:].square().sum(-1)
    return plain.may_cancel(dtype, squares * (-2 * raw[..., 0]).exp())


def measure(
    x: Tensor, mean: Tensor, raw: Tensor
) -> tuple[Tensor, Tensor, Callable[[Tensor, Tensor], Bordered]]:
    """The distances `(*batch, n)`, the log-determinants, and sums under weights and shares."""
    centre, whitener = plain.centre_of(mean), (-raw[..., 0]).exp()
    z, mean, precision = x - centre, mean - centre, whitener * whitener
    unitless = raw[..., 1:] * whitener.unsqueeze(-1)
    root = invert_lower(precision_root(unitless))  # of the factors' posterior variance
    # One product gives the whitened factors and the cross term of the squares.
    slopes = torch.cat(
        [root @ unitless.mT * whitener.unsqueeze(-2), (precision * mean).unsqueeze(-2)], -2
    )
    at_mean, squares = slopes @ mean.unsqueeze(-1), z * z
    projected = _times(slopes, z.T) - at_mean
    factors, cross = projected[..., :-1, :], projected[..., -1, :]
    distance = (
        _times(precision, squares.T) - 2 * cross - at_mean[..., -1, :] - factors.square().sum(-2)
    )
    log_det = 2 * (raw[..., 0].sum(-1) - root.diagonal(dim1=-2, dim2=-1).log().sum(-1))

    def collect(weights: Tensor, shares: Tensor) -> Bordered:
        weights, means = weights.double(), root.mT @ factors
        inputs = Moments.of(means, weights, means.new_zeros(means.shape[-2]), True)
        inputs.second += root.mT @ root * shares.sum(-1)[..., None, None]
        sums = _times(torch.cat([means * weights.unsqueeze(-2), weights.unsqueeze(-2)], -2), z)
        outputs = Moments(
            centre.expand_as(mean), inputs.count, sums[..., -1, :], _times(weights, squares)
        )
        return Bordered(inputs, outputs, sums[..., :-1, :].mT)

    return distance.clamp_min(0), log_det.unsqueeze(-1), collect


def _times(left: Tensor, right: Tensor) -> Tensor:
    """As one product, which `@` leaves to the strides."""
    return (left.reshape(-1, len(right)) @ right).view(*left.shape[:-1], -1)
