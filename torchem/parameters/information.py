"""The Fisher information of a raw parameter, as the two linear maps that fits need.

It makes extrapolation and gradient steps independent of the data's units.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

__all__ = ["LONGEST_LOG_STEP", "Diagonal", "Information", "OfLogits", "OfMean", "OfWhitener"]

# For a parameter on a log scale.
LONGEST_LOG_STEP = 2.0


class Information(Protocol):
    def times(self, step: Tensor) -> Tensor:
        """The gradient whose natural gradient is this step."""

    def step(self, gradient: Tensor) -> Tensor:
        """The natural gradient, shortened where it would outrun the linear approximation."""


@dataclass(slots=True)
class Diagonal:
    """Information that broadcasts against the raw values, and the longest step of each."""

    information: Tensor
    longest: float = torch.inf

    def times(self, step: Tensor) -> Tensor:
        return step * self.information

    def step(self, gradient: Tensor) -> Tensor:
        return (gradient / self.information.clamp_min(1e-300)).clamp(-self.longest, self.longest)


@dataclass(slots=True)
class OfLogits(Diagonal):
    """For a softmax, given the expected counts. A shift of all its logits has no gradient."""

    def times(self, step: Tensor) -> Tensor:
        counts = self.information
        shift = (step * counts).sum(-1, keepdim=True) / counts.sum(-1, keepdim=True)
        return (step - shift) * counts


@dataclass(slots=True)
class OfMean:
    """count Wᵀ W, for the mean of a normal with whitener W. `count` is `(*batch, 1)`."""

    whitener: Tensor
    count: Tensor

    def times(self, step: Tensor) -> Tensor:
        return (self.whitener.mT @ (self.whitener @ step.unsqueeze(-1))).squeeze(-1) * self.count

    def step(self, gradient: Tensor) -> Tensor:
        half = torch.linalg.solve_triangular(self.whitener.mT, gradient[..., None], upper=True)
        return torch.linalg.solve_triangular(self.whitener, half, upper=False)[..., 0] / self.count


@dataclass(slots=True)
class OfWhitener:
    """For `PositiveDefinite`'s raw values. `count` is `(*batch, 1, 1)`.

    Row j of A is a regression, whose information is the covariance of the columns before j over
    the residual variance. Each log scale has 2 a row, and is independent of A.
    """

    whitener: Tensor
    count: Tensor

    def _precisions(self) -> Tensor:
        return self.whitener.diagonal(dim1=-2, dim2=-1).unsqueeze(-1)

    def times(self, step: Tensor) -> Tensor:
        whitener, by_scale = self.whitener, step.diagonal(dim1=-2, dim2=-1)
        half = torch.linalg.solve_triangular(whitener, step.tril(-1), upper=False, left=False)
        whole = torch.linalg.solve_triangular(whitener.mT, half, upper=True, left=False)
        gradient = whole.mul_(self._precisions().square()).tril_(-1)
        gradient.diagonal(dim1=-2, dim2=-1).add_(by_scale, alpha=2)
        return gradient.mul_(self.count)

    def step(self, gradient: Tensor) -> Tensor:
        unitless = (gradient.tril(-1) @ self.whitener.mT).tril(-1) / self._precisions()
        longest = unitless.abs().amax(-1, keepdim=True) / LONGEST_LOG_STEP
        step = (unitless / torch.maximum(self.count, longest)) @ self.whitener / self._precisions()
        of_scales = Diagonal(2 * self.count[..., 0], LONGEST_LOG_STEP)
        return step + of_scales.step(gradient.diagonal(dim1=-2, dim2=-1)).diag_embed()
