"""The structures of a covariance. Tying is separate: a batch axis of size one."""

import math

import torch
from torch import Tensor

from ..numerics import may_hold
from ..parameters import (
    LONGEST_LOG_STEP,
    Diagonal,
    Information,
    OfMean,
    OfWhitener,
    PositiveDefinite,
    Variances,
)

__all__ = ["STRUCTURES", "OneByOne", "Structure"]


class Structure:
    """A variance for each column. The other structures override what differs."""

    constraint = Variances()
    full = False
    # Axes of one covariance as users see it.
    ndim = 1

    def event_shape(self, d: int) -> tuple[int, ...]:
        return (d,)

    def from_user(self, value: Tensor, d: int) -> Tensor:
        return value if value.ndim else value[None]

    def to_user(self, value: Tensor) -> Tensor:
        return value

    def over_columns(self, variances: Tensor) -> Tensor:
        """Variances `(..., D)` in the shape of `log_scales`."""
        return variances

    def bounds(self, log_floor: Tensor) -> Tensor:
        """Lower bounds on the raw values."""
        return log_floor

    def estimate(self, covariance: Tensor, squares: Tensor, floor: Tensor, eps: float) -> Tensor:
        """The raw values that maximise the likelihood, given a sample covariance and the floor.

        `squares` is the diagonal before centring, which bounds what rounding has done to it.
        `eps` is the parameters' precision.
        """
        variances = self.over_columns(torch.add(covariance, squares, alpha=4e-15))
        return self.constraint.to_raw(torch.maximum(variances, floor))

    def colour(self, raw: Tensor, index: Tensor, noise: Tensor) -> Tensor:
        """Give standard normal rows the covariances at `index` of the flat batch."""
        return noise.mul_(raw.exp().to(noise.dtype).index_select(0, index))

    def information(
        self, raw: Tensor, d: int, count: Tensor, pooled: Tensor
    ) -> tuple[Information, Information]:
        """Of the mean and of the covariance, from their counts `(*batch, 1)`."""
        of_scale = Diagonal(pooled * (2 * d // raw.shape[-1]), LONGEST_LOG_STEP)
        return Diagonal(count * (-2 * raw).exp()), of_scale


class Spherical(Structure):
    ndim = 0

    def event_shape(self, d: int) -> tuple[int, ...]:
        return (1,)

    def from_user(self, value: Tensor, d: int) -> Tensor:
        return value[..., None]

    def to_user(self, value: Tensor) -> Tensor:
        return value[..., 0]

    def over_columns(self, variances: Tensor) -> Tensor:
        return variances.mean(-1, keepdim=True)


class Full(Structure):
    """The likelihood factors into a regression of each column on those before it.

    Clamping each residual variance is therefore the exact maximum above the floor.
    """

    constraint: PositiveDefinite = PositiveDefinite()
    full = True
    ndim = 2

    def event_shape(self, d: int) -> tuple[int, ...]:
        return (d, d)

    def from_user(self, value: Tensor, d: int) -> Tensor:
        if value.ndim == 0 or value.shape == (1,):
            return value.expand(d).diag_embed()
        if value.shape[-2:] != (d, d):
            raise ValueError(
                f"A full covariance has shape (..., {d}, {d}), not {tuple(value.shape)}. For "
                "variances alone, pass covariance_type='diag'."
            )
        return value

    def to_user(self, value: Tensor) -> Tensor:
        """Rounding can leave a nearly singular matrix indefinite; its diagonal then rounds up."""
        if value.dtype not in (torch.float32, torch.float64):
            return value
        slack = 4 * math.sqrt(value.shape[-1]) * torch.finfo(value.dtype).eps
        margin = (slack * value.detach().diagonal(dim1=-2, dim2=-1)).diag_embed()
        at_risk = torch.linalg.cholesky_ex(value.detach() - margin).info != 0
        return value + margin * at_risk[..., None, None]

    def bounds(self, log_floor: Tensor) -> Tensor:
        diagonal = torch.eye(log_floor.shape[-1], dtype=torch.bool, device=log_floor.device)
        return log_floor[..., None].where(diagonal, -torch.inf)

    def estimate(self, covariance: Tensor, squares: Tensor, floor: Tensor, eps: float) -> Tensor:
        # A ridge below rounding keeps the regressions on collinear columns bounded.
        root_d = math.sqrt(squares.shape[-1])
        diagonal = covariance.diagonal(dim1=-2, dim2=-1)
        ridge = torch.add(4e-15 * root_d * squares, floor, alpha=1e5 * eps)
        diagonal.add_(ridge)
        factor, failed = torch.linalg.cholesky_ex(covariance, upper=True)
        if may_hold(failed):
            diagonal.add_(squares, alpha=2e-6 * root_d).add_(floor)
            factor = factor.where(
                failed[..., None, None] == 0, torch.linalg.cholesky_ex(covariance, upper=True).L
            )
        raw = self.constraint.from_factor(factor.mT)
        log_scales = self.constraint.log_scales(raw)
        variances = (2 * log_scales).exp()
        if may_hold(variances < 1e-4 * diagonal):
            # Large coefficients magnify the ridge. Keep only what rounding really adds.
            excess = ridge - (4e-16 * root_d + eps * eps) * squares
            variances -= (raw.tril(-1).square() @ excess.unsqueeze(-1)).squeeze(-1) + excess
        log_scales.copy_(torch.maximum(variances, floor).log()).mul_(0.5)
        return raw

    def colour(self, raw: Tensor, index: Tensor, noise: Tensor) -> Tensor:
        # One solve for each covariance, since gathering a matrix for each row is D times larger.
        whiteners = self.constraint.whitener(raw).to(noise.dtype)
        used, counts = index.unique(return_counts=True)
        for which, rows in zip(used.tolist(), index.argsort(stable=True).split(counts.tolist())):
            upper = whiteners[which].T
            noise[rows] = torch.linalg.solve_triangular(upper, noise[rows], upper=True, left=False)
        return noise

    def information(
        self, raw: Tensor, d: int, count: Tensor, pooled: Tensor
    ) -> tuple[Information, Information]:
        whitener = self.constraint.whitener(raw)
        return OfMean(whitener, count), OfWhitener(whitener, pooled[..., None])


class OneByOne(Structure):
    """A full covariance of one column, which needs no linear algebra."""

    ndim = 2

    def from_user(self, value: Tensor, d: int) -> Tensor:
        return _FULL.from_user(value, d)[..., 0]

    def to_user(self, value: Tensor) -> Tensor:
        return value[..., None]


_FULL, _DIAGONAL, _SPHERICAL = Full(), Structure(), Spherical()
STRUCTURES = {
    "full": _FULL,
    "diag": _DIAGONAL,
    "spherical": _SPHERICAL,
    "tied": _FULL,
    "tied_diag": _DIAGONAL,
    "tied_spherical": _SPHERICAL,
}
