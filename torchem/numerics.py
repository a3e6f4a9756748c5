"""Small tensor functions that stay right at zero, at -inf and off the host."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

__all__ = [
    "all_finite",
    "all_hold",
    "dense",
    "finite",
    "hides_values",
    "holds_at_ends",
    "invert_lower",
    "is_traced",
    "log_product",
    "log_sum_exp",
    "masked_product",
    "matching",
    "may_hold",
    "mean_filled",
    "normalize",
    "weighted_total",
]

# exp is many times slower where it underflows.
_SMALLEST_EXPONENT = -700.0
_MANY_ENTRIES, _NARROW = 1 << 13, 32


def _exponentiate(scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    peak = scores.detach().amax(-2, keepdim=True)
    shifted = scores.clamp_max(1e300) - peak.clamp(-1e300, 1e300)
    terms = torch.threshold(shifted.clamp_min(_SMALLEST_EXPONENT).exp(), 1e-300, 0.0)
    # The largest term is 1 unless every score is -inf, where this keeps the gradient at 0.
    return peak, terms, terms.sum(-2, keepdim=True).clamp_min(0.5)


def _plain_softmax(scores: Tensor) -> tuple[Tensor, Tensor]:
    """With the log-sums, in a third of the time; NaN for a column of -inf."""
    if torch.is_grad_enabled():  # a maximum's gradient would depend on how ties round
        return scores.logsumexp(-2), scores.softmax(-2)
    shares = scores.softmax(-2)
    return scores.amax(-2) - shares.amax(-2).log_(), shares


def log_sum_exp(scores: Tensor) -> Tensor:
    """Reduce `(*batch, K, n)` over K. A column of -inf gives -inf and a zero gradient."""
    scores = scores.double()
    if _is_readable(scores):
        total = scores.logsumexp(-2) if torch.is_grad_enabled() else _plain_softmax(scores)[0]
        if all_finite(total):
            return total
    peak, _, total = _exponentiate(scores)
    return (peak + total.log()).squeeze(-2)


def normalize(scores: Tensor) -> tuple[Tensor, Tensor]:
    """`log_sum_exp` and the softmax over K. A column of -inf gives zeros."""
    scores = scores.double()
    if _is_readable(scores) and all_finite((found := _plain_softmax(scores))[0]):
        return found
    peak, terms, total = _exponentiate(scores)
    return (peak + total.log()).squeeze(-2), terms / total


def log_product(log_bases: Tensor, exponents: Tensor) -> Tensor:
    """`log_bases @ exponents` with 0⁰ = 1, where a plain product would make 0 times -inf NaN."""
    if all_finite(log_bases):
        return log_bases @ exponents
    zero = log_bases.isinf()
    vanishes = zero.to(exponents.dtype) @ exponents.detach() > 0
    return (log_bases.masked_fill(zero, 0.0) @ exponents).masked_fill(vanishes, -torch.inf)


def masked_product(logs: Tensor, exponents: Tensor) -> Tensor:
    """`log_product` for each entry."""
    if all_finite(logs):
        return logs * exponents
    zero = logs.isinf()
    return (logs.masked_fill(zero, 0.0) * exponents).masked_fill(zero & (exponents > 0), -torch.inf)


def weighted_total(values: Tensor, weights: Tensor | None) -> Tensor:
    """Sum over the last axis in float64. A weight of zero cancels an infinite value."""
    if weights is None:
        return values.sum(-1, dtype=torch.float64)
    return (values.where(weights != 0, 0.0) * weights).sum(-1, dtype=torch.float64)


def finite(difference: Tensor) -> Tensor:
    """0 in place of NaN and inf, as from raw values at an edge or a count of zero."""
    return difference.nan_to_num(0.0, 0.0, 0.0)


def mean_filled(x: Tensor) -> Tensor:
    """Rows `(n, D)` with each column's mean in place of NaN."""
    return x if all_finite(x) else x.where(x == x, x.nanmean(0).nan_to_num(0.0))


def _assignment(cost: np.ndarray) -> np.ndarray:
    """The column of each row at the least total cost, by shortest augmenting paths.

    This is the Hungarian method: prices keep each matched row at its cheapest column.
    """
    k = len(cost)
    column_of, row_of, prices = np.full(k, -1), np.full(k, -1), np.zeros(k)
    for first in range(k):
        distance, before = np.full(k, np.inf), np.full(k, first)
        row, travelled, unseen = first, 0.0, np.ones(k, bool)
        while True:
            through = cost[row] - prices + travelled
            shorter = unseen & (through < distance)
            distance[shorter], before[shorter] = through[shorter], row
            column = np.where(unseen, distance, np.inf).argmin()
            unseen[column] = False
            if (row := row_of[column]) < 0:
                break
            travelled = distance[column] - (cost[row, column] - prices[column])
        prices[~unseen] += distance[~unseen] - distance[column]
        while column >= 0:
            row = row_of[column] = before[column]
            column, column_of[row] = column_of[row], column
    return column_of


def matching(overlap: Tensor) -> Tensor:
    """A different column for each row of `(B, K, K)`, with the greatest total overlap: `(B, K)`."""
    costs = -finite(overlap.detach()).cpu().double().numpy()
    order = costs.argmin(-1)
    for index in np.flatnonzero((np.diff(np.sort(order)) == 0).any(-1)):  # rows that compete
        order[index] = _assignment(costs[index])
    return torch.from_numpy(order).to(overlap.device)


def dense(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`contiguous`, in a dtype. torch's copy of a transposed matrix is slow for a narrow one."""
    if dtype is not None and dtype != tensor.dtype:
        return tensor.to(dtype, memory_format=torch.contiguous_format)
    if tensor.is_contiguous() or tensor.ndim != 2 or not _is_readable(tensor):
        return tensor.contiguous()
    narrow = min(tensor.shape) <= _NARROW and tensor.numel() >= _MANY_ENTRIES
    return tensor[None].contiguous()[0] if narrow else tensor.contiguous()


def invert_lower(lower: Tensor) -> Tensor:
    """The inverse of lower triangular matrices."""
    identity = torch.eye(lower.shape[-1], dtype=lower.dtype, device=lower.device)
    return torch.linalg.solve_triangular(lower, identity, upper=False)


def hides_values() -> bool:
    """Whether a tracer or a function transform is at work, so that code cannot branch on data."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    return torch._C._are_functorch_transforms_active()


def is_traced() -> bool:
    """Whether a tracer or a function transform is watching, which must see torch operations."""
    return hides_values() or forward_ad._current_level >= 0


def _is_readable(tensor: Tensor) -> bool:
    return tensor.is_cpu and not hides_values()


def may_hold(condition: Tensor) -> bool:
    """Whether any entry may be true. Off the host, or under a tracer, it assumes so."""
    return not _is_readable(condition) or bool(condition.count_nonzero())


def all_hold(condition: Tensor) -> bool:
    """Whether no entry is zero. Off the host, or under a tracer, it assumes that one is."""
    return _is_readable(condition) and condition.count_nonzero().item() == condition.numel()


def holds_at_ends(test: Callable[[Tensor], Tensor], x: Tensor) -> bool:
    """Whether the least and greatest of many entries pass in each column, as intervals need."""
    many = _is_readable(x) and x.numel() >= _MANY_ENTRIES
    return many and all_hold(
        test(torch.stack(x.detach().aminmax()).unsqueeze(1).expand(2, x.shape[-1]))
    )


def all_finite(tensor: Tensor) -> bool:
    """As `all_hold`, for finite entries. It is also False if their sum overflows."""
    return _is_readable(tensor) and math.isfinite(tensor.sum().item())
