"""The unit of work that models receive."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..kernels import Plan, chunk_size

__all__ = ["Data", "Rows"]


@dataclass(slots=True)
class Rows:
    """Observations `x`, `(n, n_features)`, on the model's device, and what is aligned with them."""

    x: Tensor
    weight: Tensor | None = None
    plan: Plan = field(default_factory=Plan)

    def __len__(self) -> int:
        return self.x.shape[0]

    def __getitem__(self, index: slice | Tensor) -> Rows:
        return Rows(self.x[index], None if self.weight is None else self.weight[index], self.plan)

    def chunks(self, width: int) -> list[Rows]:
        """Pieces that are small enough for temporaries of `width` numbers a row."""
        size = chunk_size(self.x, width)
        if size >= len(self):
            return [self]
        # One split has a linear backward pass; a slice for each chunk has a quadratic one.
        pieces = self.x.split(size)
        weights = [None] * len(pieces) if self.weight is None else self.weight.split(size)
        return [Rows(x, weight, self.plan) for x, weight in zip(pieces, weights)]

    def weights(self) -> Tensor:
        """The weights in float64, ones by default."""
        if self.weight is None:
            return self.x.new_ones(len(self), dtype=torch.float64)
        return self.weight

    @staticmethod
    def join(parts: list[Rows]) -> Rows:
        if len(parts) == 1:
            return parts[0]
        weighted = any(part.weight is not None for part in parts)
        weight = torch.cat([part.weights() for part in parts]) if weighted else None
        return Rows(torch.cat([part.x for part in parts]), weight, parts[0].plan)


@dataclass
class Data:
    """Blocks of rows that can be read again and again, with what a fit knows of them.

    Attributes:
        n: the sum of the weights.
        n_weighted: the number of rows of positive weight.
        spread: each column's units, as `column_spread` measures them.
    """

    blocks: Iterable[Rows]
    n: float
    n_weighted: int
    spread: Tensor

    def __iter__(self) -> Iterator[Rows]:
        return iter(self.blocks)

    @property
    def row_weight(self) -> float:
        """The weight of one observation: 1, or less where the weights are fractions."""
        return min(1.0, self.n / self.n_weighted)
