"""Profile-likelihood intervals for any function of the parameters."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .likelihood import Likelihood

__all__ = ["profile_end"]

# Of the spring that holds the function near a target, beside the likelihood's own curvature.
_STIFFNESS = 100.0
_FARTHEST, _MOST_TRIES = 1e3, 40


def profile_end(
    likelihood: Likelihood, root: Tensor, function: Callable[[], Tensor], quantile: float
) -> float:
    """The function's value where the signed root of the likelihood ratio is `quantile`.

    `root` is a square root of the coordinates' covariance. Each maximum under a spring is a point
    of the profile, whether or not it meets the spring's target.
    """
    chart, best = likelihood.chart, likelihood.value()
    with torch.enable_grad():
        estimate = function()
        error = (chart.gradient(estimate) @ root).norm()
    z, estimate = root.new_zeros(len(root), requires_grad=True), estimate.detach()
    estimate = estimate.clone()  # a module's weight is a view of what the search moves

    def point(target: float) -> tuple[float, float]:
        optimizer = torch.optim.LBFGS(
            [z],
            max_iter=200,
            tolerance_grad=1e-7,
            tolerance_change=1e-13,
            line_search_fn="strong_wolfe",
        )

        def loss() -> Tensor:
            spring = _STIFFNESS / 2 * ((function() - estimate) / error - target) ** 2
            z.grad = ((chart.gradient(spring) - likelihood.derivatives(False).score) @ root)[
                0
            ].nan_to_num(0.0)
            return (spring.detach() + best - likelihood.value()).nan_to_num(1e30, 1e30)[0]

        optimizer.step(lambda: chart.at((root @ z.detach())[None], loss))
        value, drop = chart.at(
            (root @ z.detach())[None], lambda: (function().item(), best - likelihood.value())
        )
        return value, math.sqrt(2 * max(drop.item(), 0.0))

    inner, outer, reach, value = (0.0, 0.0), None, 1.0, float(estimate)
    for _ in range(_MOST_TRIES):
        previous, (value, ratio) = value, point(reach * quantile)
        if abs((ratio := ratio / abs(quantile)) - 1) < 1e-6:
            break
        inner, outer = ((reach, ratio), outer) if ratio < 1 else (inner, (reach, ratio))
        if outer is not None:
            share = (1 - inner[1]) / (outer[1] - inner[1])
            reach = inner[0] + (outer[0] - inner[0]) * min(max(share, 0.02), 0.98)
        elif abs(value - previous) < 1e-7 * error:  # the function's own range ends here
            break
        elif (reach := reach * min(4.0, 1.02 / max(ratio, 0.1))) > _FARTHEST:
            return math.copysign(math.inf, quantile)
    return value
