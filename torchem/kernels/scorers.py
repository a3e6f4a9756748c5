"""The parameters that the kernels take."""

from typing import NamedTuple

from torch import Tensor

__all__ = ["Gaussians", "Linear", "Scorer"]


class Gaussians(NamedTuple):
    """K scores `offset - |whitener (x - mean)|² / 2` for each model of a batch, in float64.

    `mean` is `(*batch, K, D)` and `offset` is `(*batch, K)`. `whitener` is lower triangular,
    `(*batch, K, D, D)`, or a diagonal `(*batch, K, D)`; its K is 1 when it is shared.
    """

    mean: Tensor
    whitener: Tensor
    offset: Tensor

    @property
    def full(self) -> bool:
        return self.whitener.ndim > self.mean.ndim


class Linear(NamedTuple):
    """K scores `offset + coefficients · x`, which serve the other exponential families.

    `coefficients` is `(*batch, K, D)`, finite, and `offset` is `(*batch, K)`.
    """

    coefficients: Tensor
    offset: Tensor

    @property
    def full(self) -> bool:
        return False


Scorer = Gaussians | Linear
