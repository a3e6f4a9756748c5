"""Differentiable calls to a backend's kernels.

A backend is a module with `scores`, `log_sum`, `posterior`, `nearest`, `statistics` and
`gradients`. Where float32 overflows on the host, the torch path takes over.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..numerics import all_finite, log_sum_exp, may_hold, normalize, weighted_total
from . import plain
from .chunks import chunk_size
from .dispatch import Plan
from .scorers import Gaussians, Linear, Scorer, Standard, Students

__all__ = ["Fused", "FusedLinear", "fisher_gradients", "result_of"]

_FROM_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "scores": lambda scores: scores,
    "log_sum": log_sum_exp,
    "posterior": lambda scores: normalize(scores)[1],
}
# Stands for a coefficient of -inf, which times 0 would be NaN.
_IMPOSSIBLE = -1e30


def _overflowed(result: Tensor) -> bool:
    return result.is_cpu and math.isnan(result.sum().item())


def _plain_chunk_size(x: Tensor, scorer: Scorer) -> int:
    k = scorer.offset.numel()
    if isinstance(scorer, Gaussians | Students):
        return chunk_size(x, plain.width(x, k, scorer.full))
    return chunk_size(x, k + x.shape[1] if isinstance(scorer, Linear) else k * x.shape[1])


def fisher_gradients(
    backend: ModuleType, x: Tensor, scorer: Scorer, upstream: Tensor, by_x: bool
) -> tuple[Tensor | None, ...]:
    """The gradient of the log-sums, from an E-step whose weights are the upstream gradient."""
    moments, x_gradient = backend.gradients(x, scorer, upstream, by_x)
    if isinstance(scorer, Standard):
        whitener = scorer.whitener
        return None, -whitener * moments.first, moments.second / whitener, moments.count
    if not isinstance(scorer, Gaussians | Students):
        return None, moments.first, moments.count
    others = [moments.count]
    if isinstance(scorer, Students):
        others.append((moments.count * x.shape[1] / scorer.df - moments.excess) / 2)
        moments = moments.moments
    whitener, first = scorer.whitener, moments.first
    if scorer.full:
        by_mean = (whitener.mT @ (whitener @ first[..., None]))[..., 0]
        by_whitener = -(whitener @ moments.second)
    else:
        by_mean, by_whitener = whitener * whitener * first, -whitener * moments.second
    return x_gradient, by_mean, by_whitener.sum_to_size(whitener.shape), *others


def _recomputed_gradients(
    name: str, kind: Any, inputs: tuple[Tensor, ...], upstream: Tensor, needed: tuple[bool, ...]
) -> tuple[Tensor | None, ...]:
    """Gradients by autograd on the torch path, one chunk's graph at a time."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that the gradient by one input does not include its paths through another.
        x, *parameters = (tensor.view_as(tensor) for tensor in inputs)
        scorer = kind(*parameters)
        size = _plain_chunk_size(x, scorer)
        by_x: list[Tensor] = []
        totals: list[Any] = [0 if need else None for need in needed]
        for rows, weights in zip(x.split(size), upstream.split(size, -1)):
            result = _FROM_SCORES[name](plain.scores(rows, scorer))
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


def result_of(backend: Any, name: str, x: Tensor, scorer: Scorer) -> tuple[Tensor, bool]:
    """With whether the kernel gave it."""
    if not _overflowed(result := getattr(backend, name)(x, scorer)):
        return result, True
    chunks = x.split(_plain_chunk_size(x, scorer))
    return torch.cat([_FROM_SCORES[name](plain.scores(rows, scorer)) for rows in chunks], -1), False


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backend: Any, name: str, kind: Any, x: Tensor, *parameters: Tensor
    ) -> Tensor:
        result, ctx.by_kernel = result_of(backend, name, x, kind(*parameters))
        ctx.backend, ctx.name, ctx.kind = backend, name, kind
        ctx.save_for_backward(x, *parameters)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs, needed, kind = ctx.saved_tensors, ctx.needs_input_grad[3:], ctx.kind
        suits = (
            ctx.by_kernel
            and ctx.name == "log_sum"
            and (kind in (Gaussians, Students) or not needed[0])
        )
        if suits and not torch.is_grad_enabled():
            found = fisher_gradients(ctx.backend, inputs[0], kind(*inputs[1:]), upstream, needed[0])
        else:
            found = _recomputed_gradients(ctx.name, kind, inputs, upstream, needed)
        return None, None, None, *found


@dataclass
class Fused:
    """Rows `(n, D)` and parameters, bound to a backend. Results have the rows on the last axis.

    Attributes:
        base: added to each row's scores, `(n,)`. No parameter changes it.
        unpack: turns the kernel's moments into the family's statistics.
        ends: for `expect` on the host, where each model's own rows end.
    """

    backend: ModuleType
    x: Tensor
    scorer: Scorer
    base: Tensor | None = None
    unpack: Callable[[Any], Any] = lambda moments: moments
    ends: Tensor | None = None

    def _call(self, name: str) -> Tensor:
        if not torch.is_grad_enabled():
            return result_of(self.backend, name, self.x, self.scorer)[0]
        return _Kernel.apply(self.backend, name, type(self.scorer), self.x, *self.scorer)

    def _whole(self, scores: Tensor) -> Tensor:
        return scores if self.base is None else scores + self.base

    def _may_be_impossible(self) -> bool:
        """Whether a row may have probability 0 in a way that the kernel does not see."""
        return self.base is not None and not all_finite(self.base)

    def scores(self) -> Tensor:
        return self._whole(self._call("scores"))

    def log_sum(self) -> Tensor:
        return self._whole(self._call("log_sum"))

    def posterior(self) -> Tensor:
        return normalize(self.scores())[1] if self._may_be_impossible() else self._call("posterior")

    def nearest(self) -> tuple[Tensor, Tensor]:
        """The highest score and its component."""
        peak, labels = self.backend.nearest(self.x, self.scorer)
        if peak.is_cpu and not all_finite(peak):
            chunks = self.x.split(_plain_chunk_size(self.x, self.scorer))
            peaks, indices = zip(*(plain.scores(rows, self.scorer).max(-2) for rows in chunks))
            peak, labels = torch.cat(peaks, -1), torch.cat(indices, -1)
        return self._whole(peak), labels

    def expect(self, weight: Tensor | None, plan: Plan) -> tuple[Tensor, Tensor, Any] | None:
        """The log-sums' weighted total, the counts and the family's sums; None on overflow."""
        total, moments = self._statistics(plan, "weight", weight)
        if _overflowed(total):
            return None
        total = total if self.base is None else total + weighted_total(self.base, weight)
        return total, moments.count, self.unpack(moments)

    def sums(self, shares: Tensor, plan: Plan) -> Any:
        """The family's sums under given weights `(*batch, K, n)`."""
        return self.unpack(self._statistics(plan, "shares", shares)[1])

    def _statistics(self, plan: Plan, name: str, weights: Tensor | None) -> tuple[Tensor, Any]:
        """Weights of any scale, brought into float32's range and back."""
        run = partial(self.backend.statistics, self.x, self.scorer, plan)
        run = run if self.ends is None else partial(run, ends=self.ends)
        if weights is None:
            return run()
        scale = weights.amax().double().clamp_min(1e-300)
        if not may_hold(scale.log().abs() > 10):
            return run(**{name: weights})
        total, moments = run(**{name: weights.double() / scale})
        return total * scale, moments * scale


class FusedLinear(Fused):
    """Linear scores of a family's terms, whose coefficients may be -inf."""

    def __init__(self, backend: ModuleType, terms: Tensor, linear: Linear, *others: Any) -> None:
        self.has_zeros = not all_finite(linear.coefficients)
        if self.has_zeros:
            linear = Linear(linear.coefficients.clamp_min(_IMPOSSIBLE), linear.offset)
        super().__init__(backend, terms, linear, *others)

    def _whole(self, scores: Tensor) -> Tensor:
        if self.has_zeros:
            scores = scores.masked_fill(scores < _IMPOSSIBLE / 1e6, -torch.inf)
        return super()._whole(scores)

    def _may_be_impossible(self) -> bool:
        return self.has_zeros or super()._may_be_impossible()

    def expect(self, weight: Tensor | None, plan: Plan) -> tuple[Tensor, Tensor, Any] | None:
        if (found := super().expect(weight, plan)) is None or not self.has_zeros:
            return found
        impossible = found[0] < _IMPOSSIBLE / 1e12
        if impossible.is_cpu and impossible.any():
            return None
        return found[0].masked_fill(impossible, -torch.inf), *found[1:]
