"""A 64-bit hash of each row of numbers, in tensor operations, and a sample by it."""

import torch
from torch import Tensor

__all__ = ["distinct_sample", "fingerprints", "has_repeats"]

# Odd, with well mixed bits. Products of int64 wrap around.
_MULTIPLIER = 0x2545F4914F6CDD1D
_LAST = 2**63 - 1


def _mixed(bits: Tensor) -> Tensor:
    for _ in range(2):
        bits = (bits ^ ((bits >> 32) & 0xFFFFFFFF)) * _MULTIPLIER
    return bits


def fingerprints(rows: Tensor) -> Tensor:
    """`(..., D)` to `(...)`. Equal values give equal hashes, in any dtype and on any device."""
    values = rows.detach().double() + 0.0  # -0 becomes 0
    # As halves, since two changes of a 64-bit sign would cancel.
    halves = values.nan_to_num_(torch.nan, torch.inf, -torch.inf).contiguous().view(torch.int32)
    factors = _mixed(torch.arange(1, halves.shape[-1] + 1, device=halves.device)) | 1
    return _mixed((halves * factors).sum(-1))


def has_repeats(keys: Tensor) -> bool:
    """Whether any two hashes along the last axis are equal."""
    return bool(keys.sort(-1).values.diff().eq(0).any())


def distinct_sample(rows: Tensor, size: int) -> Tensor:
    """The `size` distinct rows of least hash; rows of NaN stand for none.

    The sample of two samples is that of all their rows, whatever their order.
    """
    rows = torch.cat([rows, rows.new_full((size, rows.shape[1]), torch.nan)])
    keys, order = fingerprints(rows).masked_fill(rows.isnan().all(1), _LAST).sort()
    keys[1:].masked_fill_(keys.diff() == 0, _LAST)
    keys, kept = keys.topk(size, largest=False)
    return rows[order[kept]].masked_fill((keys == _LAST).unsqueeze(1), torch.nan)
