"""Differentiable calls to a backend's kernels.

A backend is a module with `scores`, `log_sum`, `posterior`, `nearest`, `statistics` and
`gradients`. Where float32 overflows on the host, the torch path takes over.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..numerics import log_sum_exp, may_hold, normalize
from ..statistics import Moments
from . import plain
from .chunks import chunk_size
from .dispatch import Plan
from .gaussians import Gaussians

__all__ = ["Fused"]

_FROM_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "scores": lambda scores: scores,
    "log_sum": log_sum_exp,
    "posterior": lambda scores: normalize(scores)[1],
}


def _overflowed(result: Tensor) -> bool:
    return result.is_cpu and bool(result.sum().isnan())


def _plain_chunk_size(x: Tensor, gaussians: Gaussians) -> int:
    return chunk_size(x, plain.width(x, gaussians.offset.numel(), gaussians.full))


def _fisher_gradients(
    backend: ModuleType, x: Tensor, gaussians: Gaussians, upstream: Tensor, needed: tuple[bool, ...]
) -> tuple[Tensor | None, ...]:
    """The gradient of the log-sums, from an E-step whose weights are the upstream gradient."""
    moments, x_gradient = backend.gradients(x, gaussians, upstream, needed[0])
    whitener, first = gaussians.whitener, moments.first
    if gaussians.full:
        by_mean = (whitener.mT @ (whitener @ first[..., None]))[..., 0]
        by_whitener = -(whitener @ moments.second)
    else:
        by_mean, by_whitener = whitener * whitener * first, -whitener * moments.second
    return x_gradient, by_mean, by_whitener.sum_to_size(whitener.shape), moments.count


def _recomputed_gradients(
    name: str, inputs: tuple[Tensor, ...], upstream: Tensor, needed: tuple[bool, ...]
) -> tuple[Tensor | None, ...]:
    """Gradients by autograd on the torch path, one chunk's graph at a time."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that the gradient by one input does not include its paths through another.
        x, *parameters = (tensor.view_as(tensor) for tensor in inputs)
        gaussians = Gaussians(*parameters)
        size = _plain_chunk_size(x, gaussians)
        by_x: list[Tensor] = []
        totals: list[Any] = [0 if need else None for need in needed]
        for rows, weights in zip(x.split(size), upstream.split(size, -1)):
            result = _FROM_SCORES[name](plain.scores(rows, gaussians))
            wanted = {i: tensor for i, tensor in enumerate((rows, *parameters)) if needed[i]}
            parts = torch.autograd.grad(
                result, list(wanted.values()), weights.double(), create_graph=create_graph
            )
            for index, part in zip(wanted, parts):
                if index == 0:
                    by_x.append(part)
                else:
                    totals[index] = totals[index] + part
        return torch.cat(by_x) if by_x else None, *totals[1:]


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: ModuleType, name: str, x: Tensor, *parameters: Tensor) -> Tensor:
        gaussians = Gaussians(*parameters)
        result = getattr(backend, name)(x, gaussians)
        ctx.backend, ctx.name, ctx.overflowed = backend, name, _overflowed(result)
        ctx.save_for_backward(x, *parameters)
        if ctx.overflowed:
            chunks = x.split(_plain_chunk_size(x, gaussians))
            parts = [_FROM_SCORES[name](plain.scores(rows, gaussians)) for rows in chunks]
            return torch.cat(parts, -1)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs, needed = ctx.saved_tensors, ctx.needs_input_grad[2:]
        if ctx.name != "log_sum" or ctx.overflowed or torch.is_grad_enabled():
            return None, None, *_recomputed_gradients(ctx.name, inputs, upstream, needed)
        x, gaussians = inputs[0], Gaussians(*inputs[1:])
        return None, None, *_fisher_gradients(ctx.backend, x, gaussians, upstream, needed)


@dataclass(slots=True)
class Fused:
    """Rows `(n, D)` and Gaussians, bound to a backend. Results have the rows on the last axis."""

    backend: ModuleType
    x: Tensor
    gaussians: Gaussians

    def scores(self) -> Tensor:
        return _Kernel.apply(self.backend, "scores", self.x, *self.gaussians)

    def log_sum(self) -> Tensor:
        return _Kernel.apply(self.backend, "log_sum", self.x, *self.gaussians)

    def posterior(self) -> Tensor:
        return _Kernel.apply(self.backend, "posterior", self.x, *self.gaussians)

    def nearest(self) -> tuple[Tensor, Tensor]:
        """The highest score and its component."""
        peak, labels = self.backend.nearest(self.x, self.gaussians)
        if peak.is_cpu and not peak.sum().isfinite():
            chunks = self.x.split(_plain_chunk_size(self.x, self.gaussians))
            peaks, indices = zip(*(plain.scores(rows, self.gaussians).max(-2) for rows in chunks))
            return torch.cat(peaks, -1), torch.cat(indices, -1)
        return peak, labels

    def expect(self, weight: Tensor | None, plan: Plan) -> tuple[Tensor, Moments] | None:
        """The weighted total of the log-sums and the posterior moments; None on overflow."""
        total, moments = self._statistics(plan, "weight", weight)
        return None if _overflowed(total) else (total, moments)

    def moments(self, shares: Tensor, plan: Plan) -> Moments:
        """The moments under given weights `(*batch, K, n)`."""
        return self._statistics(plan, "shares", shares)[1]

    def _statistics(self, plan: Plan, name: str, weights: Tensor | None) -> tuple[Tensor, Moments]:
        """Weights of any scale, brought into float32's range and back."""
        run = partial(self.backend.statistics, self.x, self.gaussians, plan)
        if weights is None:
            return run()
        scale = weights.amax().double().clamp_min(1e-300)
        if not may_hold(scale.log().abs() > 10):
            return run(**{name: weights})
        total, moments = run(**{name: weights.double() / scale})
        return total * scale, moments * scale
