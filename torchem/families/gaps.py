"""Missing entries of a vector, grouped by their pattern."""

from typing import NamedTuple

import torch
from torch import Tensor

__all__ = ["Gaps", "Patterns"]


class Patterns(NamedTuple):
    """The m rows that each lack c columns.

    Attributes:
        rows: `(m,)`.
        which: each row's pattern, `(m,)`.
        cells: each gap's place in the flattened `(D, n)` table, `(c, m)`.
        blocks: each pattern's places in a flattened `(D, D)` matrix, `(c, c, patterns)`.
    """

    rows: Tensor
    which: Tensor
    cells: Tensor
    blocks: Tensor


class Gaps(NamedTuple):
    """`mask` is `(D, n)`. Only a full covariance needs the `groups`."""

    mask: Tensor
    groups: list[Patterns]

    @staticmethod
    def of(x: Tensor, grouped: bool) -> "Gaps":
        mask, (n, d), groups = x.isnan(), x.shape, []
        counts = mask.sum(1)
        for c in counts[counts > 0].unique().tolist() if grouped else ():
            rows = (counts == c).nonzero()[:, 0]
            columns = mask[rows].nonzero()[:, 1].view(-1, c).T
            which = torch.zeros_like(rows)
            # Number the patterns a few columns at a time; unique rows of a matrix are much slower.
            for some in columns.split(max(1, 32 // d.bit_length())):
                for column in some:
                    which = which * d + column
                distinct, which = which.unique(return_inverse=True)
            patterns = columns.new_empty(c, len(distinct)).index_copy_(1, which, columns)
            groups.append(
                Patterns(rows, which, columns * n + rows, patterns[:, None] * d + patterns)
            )
        return Gaps(mask.T.contiguous(), groups)
