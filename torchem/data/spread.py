"""A measure of each column's units that outliers and distant clusters do not inflate."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .rows import Rows

__all__ = ["SPREAD_ROWS", "column_spread"]

SPREAD_ROWS = 512
_WINDOWS = 8
# A narrower window would be small by chance.
_FEWEST_GAPS = 6


def _sorted(x: Tensor) -> Tensor:
    """NumPy's sort is many times faster on the host, where torch's also finds the order."""
    return torch.from_numpy(np.sort(x.numpy())) if x.is_cpu else x.sort().values


def column_spread(rows: Rows, measured: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
    """About one standard deviation of the densest cluster, `(D,)`; 0 for a constant column.

    It is the narrowest interval that holds an eighth of the distinct values, scaled up to all of
    them; or, where clusters are smaller than that, what the small gaps between neighbours imply.
    Repeats do not count, so weights equal repeated rows. Never reads from the device.
    """
    rows = rows[:: max(1, -(-len(rows) // SPREAD_ROWS))]
    x = measured(rows.x.detach()).T.double().contiguous()
    if len(rows) < 2:
        return x.new_zeros(len(x))
    x = x.nan_to_num(torch.inf, torch.inf, torch.inf)
    if rows.weight is not None:
        x = x.where(rows.weight > 0, torch.inf)
    x = _sorted(x)
    steps = x.diff()
    rank = torch.nn.functional.pad((steps > 0).cumsum(1), (1, 0))
    gaps = rank.where(x < torch.inf, 0).amax(1, keepdim=True)
    window = torch.maximum(gaps // _WINDOWS, gaps.clamp(1, _FEWEST_GAPS))
    last = rank + window
    # Without repeats a value's rank is its position.
    tied = (rank[:, -1] < len(rows) - 1).nonzero()[:, 0] if x.is_cpu else slice(None)
    end = last.clamp_max(len(rows) - 1)
    end[tied] = torch.searchsorted(rank[tied], last[tied]).clamp_max(len(rows) - 1)
    widths = (x.gather(1, end) - x).where(last <= gaps, torch.inf)
    # Values that differ only by rounding are not neighbours.
    rounding = 16 * (2.0**-52 if rows.x.dtype == torch.float64 else 2.0**-23) * x[:, 1:].abs()
    steps = _sorted(steps.where(steps > rounding, torch.inf))
    small = steps.gather(1, (steps < torch.inf).sum(1, keepdim=True) // _WINDOWS)
    # The narrowest of many windows is short by chance, and more so the fewer gaps it holds.
    narrowest = (
        0.43
        * widths.amin(1, keepdim=True)
        / window
        * (1 + 0.7 * (gaps - window) / window**2).clamp_max(1.9)
    )
    # For a normal sample the first is its standard deviation, and the second three of them.
    spread = gaps * torch.minimum(narrowest, 6 * small)
    return spread[:, 0].nan_to_num(0.0, 0.0)
