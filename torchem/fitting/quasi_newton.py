"""Extrapolation from recent steps, for each model of a batch at once."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..numerics import finite

__all__ = ["QuasiNewton", "dot"]

# The steps remembered, and where the first guess at the curvature is rough.
_DEPTH, _ROUGH_DEPTH = 8, 64
# Bounds the memory for a large model.
_REMEMBERED_NUMBERS = 1 << 21
# A step is taken to have used up at least this share of its slope.
_DAMPING = 0.25

# From a gradient of the rough columns to its natural step.
Natural = Callable[[Tensor], Tensor]


def dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1, keepdim=True)


class QuasiNewton:
    """L-BFGS in which a natural step, such as EM's, stands for the first guess at the curvature.

    A *slope* is `(2, size, P)`: the gradient, and the natural step that it gives. With nothing
    remembered the direction is that step. torch's L-BFGS has no preconditioner and no batch.
    From column `rough_from` on, the information is rough: its scale is learned too, and since it
    changes abruptly when it is measured again, the natural steps of the past are not used.
    """

    def __init__(self, point: Tensor, rough_from: int | None = None) -> None:
        size, p = point.shape
        deepest = _DEPTH if rough_from is None else _ROUGH_DEPTH
        depth = max(2, min(deepest, _REMEMBERED_NUMBERS // (size * p)))
        # Steps, and the falls in slope along them, scaled so that their curvature is 1.
        self.memory = point.new_zeros(3, size, depth, p)
        self.oldest = 0
        self.rough_from, self.scale = rough_from, point.new_ones(size, 1)

    def remember(self, step: Tensor, before: Tensor, after: Tensor, natural: Natural) -> None:
        """Where the surface is flat or convex, damping makes the next step four times longer."""
        entry = self.memory.select(2, self.oldest)  # filled in place, for a large model's sake
        fall = entry[1:].copy_(before).sub_(after).nan_to_num_(0.0, 0.0, 0.0)
        slope, curvature = dot(step, before[0]), dot(step, fall[0])
        blend = ((_DAMPING * slope - curvature) / (slope - curvature)).clamp(0, 1)
        fall.lerp_(before, finite(blend.where(curvature < _DAMPING * slope, 0.0)))
        entry[0].copy_(step)
        if self.rough_from is not None:
            own, gradient, _ = entry[..., self.rough_from :]
            scale = dot(own, gradient) / dot(gradient, natural(gradient))
            self.scale = scale.clamp(self.scale / 16, 4 * self.scale).where(scale > 0, self.scale)
        entry.mul_(dot(step, fall[0]).rsqrt()).nan_to_num_(0.0, 0.0, 0.0)
        self.oldest = (self.oldest + 1) % self.memory.shape[2]

    def forget(self, where: Tensor) -> None:
        self.memory.masked_fill_(where.unsqueeze(-1), 0.0)

    def restart(self, where: Tensor) -> None:
        """Forget the learned scale too."""
        self.forget(where)
        self.scale = self.scale.masked_fill(where, 1.0)

    def direction(self, slope: Tensor, natural: Natural) -> Tensor:
        """The two-loop recursion, as two triangular solves in order of age."""
        steps, gradient_falls, step_falls = self.memory
        gradient, step = slope.unsqueeze(-1)
        shift = self.oldest
        products = (steps @ gradient_falls.mT).roll((-shift, -shift), (1, 2))

        def solve(matrix: Tensor, right: Tensor, upper: bool) -> Tensor:
            ordered = right.roll(-shift, 1)
            result = torch.linalg.solve_triangular(matrix, ordered, upper=upper, unitriangular=True)
            return result.roll(shift, 1)

        weights = solve(products, steps @ gradient, True)
        direction = step.baddbmm(step_falls.mT, weights, alpha=-1)
        if self.rough_from is not None:
            rest = gradient.baddbmm(gradient_falls.mT, weights, alpha=-1)[:, self.rough_from :, 0]
            direction[:, self.rough_from :, 0] = natural(rest) * self.scale
        weights = solve(products.mT, weights.baddbmm(gradient_falls, direction, alpha=-1), False)
        direction = direction.baddbmm(steps.mT, weights).squeeze(-1)
        return direction.where(dot(direction, slope[0]) > 0, slope[1])
