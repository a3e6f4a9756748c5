"""An E-step's statistics from float32 products, and from float64 ones only where those fail."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...statistics import Moments
from ..dispatch import Plan
from ..scorers import Gaussians, Scorer, Students, Tempered
from .results import scores
from .sums import accumulate_sums, plain_sums

__all__ = ["statistics"]

# float32 products resolve a direction whose variance is this share of the squares summed.
_RESOLUTION = 2e-5
# One component in this many may be summed again by itself, with up to so many shares in all.
_ONE_IN, _MOST_SHARES = 8, 1 << 23
# Beyond this, a score less its row's log-sum is too coarse to give the share.
_LARGEST_LOG_SUM = 4096.0
# The kernels take a smaller share for 0.
_LEAST_SHARE = 1e-26


def _unresolved(sums: Moments | Tempered) -> Tensor:
    """Which scatters have a direction whose variance is lost in float32's rounding or range."""
    moments = sums.moments if isinstance(sums, Tempered) else sums
    count, squares = moments.squares_count, moments.squares
    scatter = moments.scatter((moments.first / moments.count.unsqueeze(-1)).nan_to_num_(0.0))
    # A column with no deviation at all is exact, unlike one whose squares have all underflowed.
    deviates = moments.first != 0
    deviates = (squares != 0) | (deviates.any(-2, keepdim=True) if moments.pooled else deviates)
    margin = (_RESOLUTION * squares + 1e-30 * count).where(deviates, -1.0)
    if not moments.full:
        return ~(scatter > margin).all(-1)
    scatter.diagonal(dim1=-2, dim2=-1).sub_(margin)
    failed = torch.linalg.cholesky_ex(scatter.float(), upper=True).info != 0
    return failed | ~squares.sum(-1).isfinite()


def _are_few(unresolved: Tensor, x: Tensor) -> bool:
    return int(unresolved.sum()) <= min(unresolved.numel() // _ONE_IN, _MOST_SHARES // len(x))


def _chosen(gaussians: Scorer, which: Tensor) -> Gaussians:
    return Gaussians(
        *(
            part.detach().expand(*which.shape, *part.shape[which.ndim :])[which]
            for part in gaussians
        )
    )


def _shares(
    x: Tensor, chosen: Gaussians, which: Tensor, log_sums: Any, weight: Tensor | None
) -> Tensor:
    """Those that the pass gave the chosen components, `(chosen, n)`."""

    def of_each(by_model: Tensor) -> Tensor:
        return by_model.unsqueeze(-2).expand(*which.shape, -1)[which]

    shares = scores(x, chosen).sub_(of_each(log_sums)).clamp_min_(-70).exp_()
    shares = torch.threshold_(shares, _LEAST_SHARE, 0.0)
    return shares if weight is None else shares.mul_(of_each(weight))


def statistics(
    x: Tensor,
    scorer: Scorer,
    plan: Plan,
    *,
    weight: Tensor | None = None,
    shares: Tensor | None = None,
    ends: Tensor | None = None,
) -> tuple[Tensor, Any]:
    """The total and the moments.

    With `ends`, the rows are sorted by the one model that each goes to, whose last rows those are.
    """
    if not isinstance(scorer, Gaussians | Students):
        return plain_sums(x, scorer, weight=weight, shares=shares, ends=ends)
    run = partial(
        accumulate_sums, x, scorer, weight=weight, shares=shares, ends=ends, pools=plan.pools
    )
    # Squares of deviations this small would underflow unnoticed.
    if x.dtype == torch.float64 or not scorer.whitener.max() < 1e12:
        return run(torch.float64)
    shape, log_sums = scorer.offset.shape, None
    separable = isinstance(scorer, Gaussians) and ends is None and shape.numel() >= _ONE_IN
    if separable and shares is None and not plan.precise:
        log_sums = x.new_empty(*shape[:-1], len(x))
    total, sums = run(torch.float64 if plan.precise else torch.float32, log_sums=log_sums)
    if not (unresolved := _unresolved(sums)).any():
        plan.precise = False
        return total, sums
    few = separable and unresolved.shape == shape and _are_few(unresolved, x)
    if plan.precise:
        plan.precise = not few
        return total, sums
    if not few or (log_sums is not None and not log_sums.abs().max() < _LARGEST_LOG_SUM):
        plan.precise = True
        return run(torch.float64)
    chosen = _chosen(scorer, unresolved)
    own = _shares(x, chosen, unresolved, log_sums, weight) if shares is None else shares[unresolved]
    exact = accumulate_sums(x, chosen, torch.float64, shares=own)[1]
    return total, sums.map(lambda whole, part: whole.index_put((unresolved,), part), exact)
