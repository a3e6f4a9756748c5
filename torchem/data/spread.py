"""A measure of each column's units that outliers and distant clusters do not inflate."""

import torch
from torch import Tensor

from .rows import Rows

__all__ = ["SPREAD_ROWS", "column_spread"]

SPREAD_ROWS = 512
_WINDOWS = 8


def column_spread(rows: Rows) -> Tensor:
    """About one standard deviation of the densest cluster, `(D,)`; 0 for a constant column.

    It is the narrowest interval that holds an eighth of the distinct values, scaled up to all of
    them. Repeats do not count, so weights equal repeated rows. Never reads from the device.
    """
    rows = rows[:: max(1, -(-len(rows) // SPREAD_ROWS))]
    x = rows.x.detach().T.to(torch.float64, memory_format=torch.contiguous_format)
    if len(rows) < 2:
        return x.new_zeros(len(x))
    if rows.weight is not None:
        x = x.where(rows.weight > 0, torch.inf)
    x = x.sort().values
    rank = torch.nn.functional.pad((x.diff() > 0).cumsum(1), (1, 0))
    gaps = rank.where(x < torch.inf, 0).amax(1, keepdim=True)
    window = (gaps // _WINDOWS).clamp_min(1)
    end = torch.searchsorted(rank, rank + window).clamp_max(len(rows) - 1)
    widths = (x.gather(1, end) - x).where(rank + window <= gaps, torch.inf)
    # 0.45 makes it the standard deviation of a large normal sample.
    return (0.45 * widths.amin(1) * (gaps / window)[:, 0]).nan_to_num(0.0, 0.0)
