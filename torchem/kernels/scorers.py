"""The parameters that the kernels take."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..numerics import holds_at_ends
from ..statistics import Moments

__all__ = [
    "Gaussians",
    "Gumbels",
    "Laplaces",
    "Linear",
    "Scorer",
    "Standard",
    "Students",
    "Table",
    "Tempered",
]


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


class Students(NamedTuple):
    """As `Gaussians`, with `-(df + D) log(1 + distance / df) / 2` in place of `-distance / 2`.

    `df` is `(*batch, K)`. Only the host has these kernels, whose sums are `Tempered`.
    """

    mean: Tensor
    whitener: Tensor
    offset: Tensor
    df: Tensor

    @property
    def full(self) -> bool:
        return self.whitener.ndim > self.mean.ndim


@dataclass
class Tempered:
    """Moments whose weights are the shares times u = (df + D) / (df + distance).

    `count` sums the shares, and `excess` the shares times u - 1 + log(1 + distance / df).
    """

    moments: Moments
    count: Tensor
    excess: Tensor

    def map(self, function: Callable[[Tensor], Tensor]) -> "Tempered":
        return Tempered(self.moments.map(function), function(self.count), function(self.excess))

    def __mul__(self, factor: Tensor) -> "Tempered":
        return Tempered(self.moments * factor, self.count * factor, self.excess * factor)


class Linear(NamedTuple):
    """K scores `offset + coefficients · terms(x)`, which serve the other exponential families.

    `coefficients` is `(*batch, K, terms times D)`, finite, and `offset` is `(*batch, K)`. Only the
    host has kernels for the subclasses in `terms.py`, on the values that those `cover`.
    """

    coefficients: Tensor
    offset: Tensor

    @staticmethod
    def terms(x: Tensor) -> list[Tensor]:
        return [x]

    @classmethod
    def covers(cls, x: Tensor) -> bool:
        """Whether many values all lie inside a subclass's `domain`. False for few."""
        low, high = cls.domain  # type: ignore[attr-defined]
        return holds_at_ends(lambda ends: (ends > low) & (ends < high), x)

    def table(self, x: Tensor) -> Tensor:
        """The terms side by side."""
        return x if type(self) is Linear else torch.cat(self.terms(x), 1)


class Standard(NamedTuple):
    """K scores `offset + Σⱼ f(yⱼ)`, where y is `(x - mean) whitener` and both are `(*batch, K, D)`.

    In place of moments, the host's kernels sum f'(y) and y f'(y). No other backend has them.
    """

    mean: Tensor
    whitener: Tensor
    offset: Tensor

    @staticmethod
    def f(y: Tensor) -> Tensor:
        raise NotImplementedError


class Laplaces(Standard):
    @staticmethod
    def f(y: Tensor) -> Tensor:
        return -y.abs()


class Gumbels(Standard):
    @staticmethod
    def f(y: Tensor) -> Tensor:
        """Capped, so that a distant component's zero share does not meet an infinite gradient."""
        y = y.clamp_max(300)
        return y - y.exp()


class Table(NamedTuple):
    """K scores `offset + Σⱼ cells[xⱼ]`, where `cells` is `(*batch, K, C)` and may hold -inf.

    The first moments are each cell's count. Only the host has these kernels.
    """

    cells: Tensor
    offset: Tensor


Scorer = Gaussians | Students | Linear | Standard | Table
