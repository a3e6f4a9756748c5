"""A measure of each column's units that outliers and distant clusters do not inflate."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..fingerprint import distinct_sample
from ..kernels import over_rows
from ..numerics import may_hold
from ..statistics import Statistics
from .rows import Rows

__all__ = ["SPREAD_ROWS", "column_spread", "spread_of", "spread_sample"]

SPREAD_ROWS = 512
_WINDOWS = 8
# A narrower window would be small by chance.
_FEWEST_GAPS = 6


def _sort(x: Tensor) -> Tensor:
    """On the host in place, by NumPy, which is many times faster since it finds no order."""
    if not x.is_cpu:
        return x.sort().values
    lines = x.numpy()
    over_rows(lambda start, stop: lines[start:stop].sort(), len(lines), 1, 32 * lines.size)
    return x


def _count_finite(lines: Tensor) -> Tensor:
    """Of each sorted line, `(D, 1)`."""
    return torch.searchsorted(lines, lines.new_full((len(lines), 1), torch.inf))


def column_spread(rows: Rows, measured: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
    """About one standard deviation of the densest cluster, `(D,)`; 0 for a constant column.

    It is the narrowest interval that holds an eighth of the distinct values, scaled up to all of
    them; or, where clusters are smaller than that, what the small gaps between neighbours imply.
    Repeats do not count, so weights equal repeated rows. Never reads from the device.
    """
    rows = rows[:: max(1, -(-len(rows) // SPREAD_ROWS))]
    x = measured(rows.x.detach())
    if len(rows) < 2:
        return x.new_zeros(x.shape[1], dtype=torch.float64)
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    if rows.weight is not None:
        x = x.where(rows.weight.unsqueeze(1) > 0, torch.inf)
    # Whatever does not count becomes inf, and so is sorted to the end.
    x = torch.constant_pad_nd(x.T.contiguous(), (0, 1), torch.inf)
    x = _sort(x.nan_to_num_(torch.inf, torch.inf, torch.inf))
    if may_hold(repeats := x[:, 1:] == x[:, :-1]):
        x[:, 1:].masked_fill_(repeats, torch.inf)
        x = _sort(x)
    gaps = _count_finite(x) - 1
    window = torch.maximum(gaps // _WINDOWS, gaps.clamp(1, _FEWEST_GAPS))
    ends = (torch.arange(x.shape[1], device=x.device) + window).clamp_max_(len(rows))
    width = x.gather(1, ends).sub_(x).nan_to_num_(torch.inf, torch.inf).amin(1, keepdim=True)
    # Values that differ only by rounding are not neighbours.
    rounding = 16 * (2.0**-52 if rows.x.dtype == torch.float64 else 2.0**-23)
    steps = x.diff()
    steps = _sort(steps.where(steps > x[:, 1:].abs().mul_(rounding), torch.inf))
    small = steps.gather(1, _count_finite(steps) // _WINDOWS).double()
    # The narrowest of many windows is short by chance, and more so the fewer gaps it holds.
    narrowest = (
        0.43 * width.double() / window * (1 + 0.7 * (gaps - window) / window**2).clamp_max(1.9)
    )
    # For a normal sample the first is its standard deviation, and the second three of them.
    spread = gaps * torch.minimum(narrowest, 6 * small)
    return spread[:, 0].nan_to_num(0.0, 0.0, 0.0)


def spread_sample(rows: Rows, measured: Callable[[Tensor], Tensor]) -> Tensor:
    """The rows that `Statistics.sample` keeps."""
    sample = measured(rows.x[:0].detach())
    for chunk in rows.chunks(rows.x.shape[1]):
        x = measured(chunk.x.detach())
        x = x if chunk.weight is None else x.where(chunk.weight.unsqueeze(1) > 0, torch.nan)
        sample = distinct_sample(torch.cat([sample, x]), SPREAD_ROWS)
    return sample


def spread_of(statistics: Statistics) -> Tensor:
    """From their sample, or else the mean over their batches."""
    sample = statistics.sample
    return statistics.spread() if sample is None else column_spread(Rows(sample))
