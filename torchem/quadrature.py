"""Adaptive quadrature of many positive functions at once, in logs and with gradients."""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

__all__ = ["log_integral"]

# The first panels, in v, where a point lies `scale * sinh(v)` from the start.
_CUTS = (0.0, 0.75, 1.5, 2.25, 3.0, 5.0, 15.0, math.inf)
# For the difference of two rules, which is far above the finer one's error.
_TOLERANCE, _ACCEPTABLE, _MOST_SPLITS = 1e-7, 1e-4, 120
# A term this many nats below the total is dropped, since its gradient may have overflowed.
_NEGLIGIBLE = 60.0


@functools.cache
def _clenshaw_curtis(order: int) -> list[list[float]]:
    """Nodes and weights on [0, 1]. They include both ends, so no peak hides between two panels."""
    nodes = np.polynomial.chebyshev.chebpts2(order + 1)
    moments = [0.0 if k % 2 else 1 / (1 - k * k) for k in range(order + 1)]
    weights = np.linalg.solve(np.polynomial.chebyshev.chebvander(nodes, order).T, moments)
    return [((nodes + 1) / 2).tolist(), weights.tolist()]


class _Path:
    """From a start towards an end, by a distance from 0 to ∞. A finite end is neared geometrically.

    Attributes:
        reach: the distance beyond which float64 cannot follow.
    """

    def __init__(self, start: Tensor, end: Tensor) -> None:
        self.start, self.bounded, self.sign = start, end.isfinite(), (end - start).sign().detach()
        self.end = end.where(self.bounded, 0.0)
        self.span = (self.end - start).abs().where(self.bounded, 1.0).clamp_min(1e-300)
        with torch.no_grad():
            folds = (self.span / (2.0**-50 * self.end.abs()).clamp_min(1e-100)).log().clamp_min(2)
            self.reach = (self.span * folds).where(self.bounded, 1e100 + 1e10 * start.abs())

    def at(self, distance: Tensor) -> tuple[Tensor, Tensor]:
        """The points, and the log of their speed."""
        folds = (distance / self.span).where(self.bounded, 0.0)
        moved = (-self.span * (-folds).expm1()).where(self.bounded, distance)
        before_end = self.end - self.sign * self.span * (-folds).exp()
        return (self.start + self.sign * moved).where(folds < 1, before_end), -folds

    def beyond_reach(self, log_f: Callable[[Tensor], Tensor], least: Tensor) -> Tensor:
        """The log of the rest of the integral, of the power law that the function ends in."""
        with torch.no_grad():
            nearer = (self.reach - self.span).where(self.bounded, self.reach / 2)
            distances = torch.stack([nearer, self.reach])
            points = self.at(distances)[0]
            lengths = (points - self.end).abs().clamp_min(1e-300).log()
            values, step = log_f(points) + lengths, (lengths[1] - lengths[0]).abs()
            rate = (values[0] - values[1]) / step
            diverges = (values[1] == torch.inf) | ((values[1] > -torch.inf) & (rate < 1e-9))
            counts = ~diverges & (values[1] > least) & rate.isfinite()
        rest = torch.full_like(step, -torch.inf).masked_fill(diverges, torch.inf)
        if not counts.any():
            return rest
        values = (log_f(self.at(distances.where(counts, 0.0))[0]) + lengths).where(counts, 0.0)
        rate = ((values[0] - values[1]) / step.where(counts, 1.0)).where(counts, 1.0)
        return (values[1] - rate.log()).where(counts, rest)


def log_integral(
    log_f: Callable[[Tensor], Tensor], start: Tensor, end: Tensor, scale: Tensor | None = None
) -> Tensor:
    """log ∫ exp(log_f) between two limits, for each entry of `start`. It reads the device.

    Args:
        log_f: takes points with one more axis in front. NaN counts as -inf.
        start: finite, in float64.
        end: on either side of `start`. It may be infinite, and the function may be unbounded there.
        scale: about the distance from `start` that holds the mass; by default it is searched for.

    Returns:
        inf where the integral diverges, and NaN where it could not be resolved.

    >>> zero = torch.zeros((), dtype=torch.float64)
    >>> round(log_integral(lambda x: -x * x, zero, zero + torch.inf).exp().item() ** 2 * 4, 9)
    3.141592654
    """
    path, trailing = _Path(start, end.expand_as(start)), (1,) * start.ndim
    nodes, fine = start.new_tensor(_clenshaw_curtis(16)).view(2, -1, 1, *trailing)
    coarse = start.new_tensor(_clenshaw_curtis(8)[1]).view(-1, 1, *trailing)

    def along(distance: Tensor) -> Tensor:
        points, log_speed = path.at(distance)
        return (log_f(points) + log_speed).nan_to_num(-torch.inf, torch.inf, -torch.inf)

    with torch.no_grad():
        if scale is None:
            steps = 8 ** torch.arange(-24, 25, dtype=start.dtype, device=start.device)
            steps = steps.view(-1, *trailing).minimum(path.reach)
            scale = steps.gather(0, (along(steps) + steps.log()).argmax(0, keepdim=True))[0]
        unit = scale.detach()

        def place(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
            """The distance of each panel's nodes, and the log of what their weights scale by."""
            v = low.lerp(high, nodes)
            return unit * v.sinh(), (unit * v.cosh() * (high - low)).log()

        def measure(low: Tensor, high: Tensor) -> Tensor:
            """Each panel's ends, and the logs of its integral and of that one's error."""
            distance, stretch = place(low, high)
            logs = along(distance.flatten(0, 1)).view_as(stretch) + stretch
            peak = logs.nan_to_num_(-torch.inf, torch.inf, -torch.inf).amax(0).clamp(-1e300, 1e300)
            terms = (logs - peak).exp()
            total = (terms * fine).sum(0)
            error = (total - (terms[::2] * coarse).sum(0)).abs().nan_to_num(0.0)
            return torch.stack([low, high, total.log() + peak, error.log() + peak])

        cuts = start.new_tensor(_CUTS).view(-1, *trailing).minimum((path.reach / unit).asinh())
        panels = measure(cuts[:-1], cuts[1:])
        for splits in range(_MOST_SPLITS + 1):
            total = panels[2].logsumexp(0)
            # Far out in a tail, the logs' own rounding limits the accuracy.
            slack = (1e-14 / _TOLERANCE * total.abs()).clamp_min(1).log()
            error = (panels[3].logsumexp(0) - total - slack).where(total.isfinite(), -torch.inf)
            if splits == _MOST_SPLITS or (error < math.log(_TOLERANCE)).all():
                break
            worst = panels[3].argmax(0, keepdim=True).expand(4, 1, *start.shape)
            low, high = panels.gather(1, worst)[:2]
            middle = (low + high) / 2
            first, second = measure(torch.cat([low, middle]), torch.cat([middle, high])).split(1, 1)
            panels = torch.cat([panels.scatter(1, worst, first), second], 1)
    result = total
    if torch.is_grad_enabled():
        with torch.no_grad():
            distance, stretch = place(panels[0], panels[1])
            distance, weights = distance.flatten(0, 1), (stretch + fine.log()).flatten(0, 1)
            terms = along(distance) + weights
            counts = (terms > total - _NEGLIGIBLE) & total.isfinite()
            distance = distance.where(counts, distance.gather(0, terms.argmax(0, keepdim=True)))
        again = (along(distance) + weights).where(counts, -1e300).logsumexp(0)
        result = again.where(total.isfinite(), total)
    rest = path.beyond_reach(log_f, total - _NEGLIGIBLE)
    both = result.where(rest.isfinite(), 0.0).logaddexp(rest.where(rest.isfinite(), 0.0))
    result = both.where(rest.isfinite(), result).where(error < math.log(_ACCEPTABLE), torch.nan)
    return result.masked_fill(rest == torch.inf, torch.inf)
