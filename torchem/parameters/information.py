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

    Write a change as W → (I + A) W. A's entries are independent, with information `count`, or
    twice that on the diagonal; then δs = -diag A and δU = A U - U diag A.
    """

    unit: Tensor
    count: Tensor

    def times(self, step: Tensor) -> Tensor:
        unit, by_scale = self.unit, step.diagonal(dim1=-2, dim2=-1)
        product = torch.addcmul(step.tril(-1), unit, by_scale.unsqueeze(-2), value=-1)
        a = torch.linalg.solve_triangular(unit, product, upper=False, left=False)
        a.diagonal(dim1=-2, dim2=-1).mul_(2)
        gradient = torch.linalg.solve_triangular(unit.mT, a, upper=True, left=False).tril()
        gradient.diagonal(dim1=-2, dim2=-1).copy_(-(gradient * unit).sum(-2))
        return gradient * self.count

    def step(self, gradient: Tensor) -> Tensor:
        by_unit = gradient.tril(-1)
        a = (by_unit @ self.unit.mT).tril()
        diagonal = a.diagonal(dim1=-2, dim2=-1)
        diagonal.sub_(gradient.diagonal(dim1=-2, dim2=-1) + (by_unit * self.unit).sum(-2)).div_(2)
        a /= torch.maximum(self.count, a.abs().amax((-2, -1), keepdim=True) / LONGEST_LOG_STEP)
        change = a @ self.unit - self.unit * diagonal.unsqueeze(-2)
        return change.tril(-1) - diagonal.diag_embed()
