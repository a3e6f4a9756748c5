"""Discrete columns as cells of a table, which a kernel looks scores up in and tallies.

Neighbouring columns with few values share a cell, so that one lookup serves them all.
"""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..data import Rows
from ..kernels import Fused, Table
from ..statistics import Moments
from .columnwise import Columnwise

__all__ = ["Cells", "Coding", "cells_of"]

# A shared table should stay in the second-level cache, and have far fewer lines than the data.
_SHARED_NUMBERS, _SHARED_LINES, _ROWS_PER_LINE = 1 << 17, 256, 16
_EXACT_IN_FLOAT32 = 1 << 24

# From rows inside the support to whole numbers from 0, how many there are, and what they stand for.
Coding = Callable[[Tensor], tuple[Tensor, int, Any]]


class Cells(NamedTuple):
    """Each row's cells, `(n, groups)`.

    Attributes:
        verdict: as in `Screened`.
        size: the codes that a column has. A gap has the one after the family's own.
        shared_by: the columns in a group.
        values: from the `Coding`.
    """

    cells: Tensor
    verdict: Tensor | None
    size: int
    shared_by: int
    values: Any

    def fuse(
        self,
        backend: ModuleType,
        logs: Tensor,
        log_weights: Tensor,
        unpack: Callable[[Tensor], Any],
    ) -> Fused:
        """`logs` scores each code, `(*batch, D, C)`, and `unpack` gets their counts."""
        (d, c), groups, size = logs.shape[-2:], self.cells.shape[1], self.size
        whole = torch.constant_pad_nd(logs, (0, size - c, 0, groups * self.shared_by - d))
        joint, *others = whole.unflatten(-2, (groups, -1)).unbind(-2)
        for other in others:
            joint = (other.unsqueeze(-1) + joint.unsqueeze(-2)).flatten(-2)

        def counts(moments: Moments) -> Any:
            left, margins = moments.first.contiguous().unflatten(-1, (groups, -1)), []
            for _ in others:
                left = left.unflatten(-1, (size, -1))
                margins.append(left.sum(-1))
                left = left.sum(-2)
            return unpack(torch.stack([left, *margins[::-1]], -2).flatten(-3, -2)[..., :d, :c])

        table = Table(joint.flatten(-2), log_weights)
        return Fused(backend, self.cells, table, self.verdict, counts)


def _shared_by(size: int, d: int, k: int, n: int) -> int:
    def suits(count: int) -> bool:
        lines = size**count
        small = lines * -(-d // count) * k <= _SHARED_NUMBERS
        return small and lines <= min(_SHARED_LINES, n // _ROWS_PER_LINE)

    most = min(d, int(math.log2(_SHARED_LINES)))
    return max(filter(suits, range(1, most + 1)), default=1)


def cells_of(family: Columnwise, rows: Rows, coding: Coding) -> Cells:
    def compute() -> Cells:
        x, inside, verdict = family.screen(rows.x, family.integrates(rows))
        (codes, size, values), (n, d) = coding(x), x.shape
        if inside is not None:
            codes, size = codes.where(inside, size), size + 1
        shared_by = _shared_by(size, d, family.batch_shape.numel(), n)
        groups, lines = -(-d // shared_by), size**shared_by
        dtype = x.dtype if groups * lines <= _EXACT_IN_FLOAT32 else torch.float64
        cells = torch.arange(groups, dtype=dtype, device=x.device).mul_(lines).repeat(n, 1)
        for place in range(shared_by):
            own = codes[:, place::shared_by]
            cells[:, : own.shape[1]].add_(own, alpha=size**place)
        return Cells(cells, verdict, size, shared_by, values)

    return rows.remember((family.token, "table"), compute)
