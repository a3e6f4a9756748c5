"""Differentiable calls to a backend's kernels.

A backend is a module with `scores`, `log_sum`, `posterior`, `nearest`, `statistics` and
`gradients`; the host's also has `normalize`. Where float32 overflows there, torch takes over.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..derived import derived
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
_COSTLY_COLUMNS, _MOST_KEPT = 12, 1 << 22


def _overflowed(result: Tensor) -> bool:
    return result.is_cpu and math.isnan(result.sum().item())


def _plain_chunk_size(x: Tensor, scorer: Scorer) -> int:
    k = scorer.offset.numel()
    if isinstance(scorer, Gaussians | Students):
        return chunk_size(x, plain.width(x, k, scorer.full))
    return chunk_size(
        x, k + scorer.coefficients.shape[-1] if isinstance(scorer, Linear) else k * x.shape[1]
    )


def fisher_gradients(
    backend: ModuleType, x: Tensor, scorer: Scorer, by_x: bool, **upstream: Tensor
) -> tuple[Tensor | None, ...]:
    """An E-step whose `weight` is the gradient by the log-sums, or `shares` by the scores."""
    moments, x_gradient = backend.gradients(x, scorer, by_x, **upstream)
    if isinstance(scorer, Standard):
        whitener = scorer.whitener
        return x_gradient, -whitener * moments.first, moments.second / whitener, moments.count
    if not isinstance(scorer, Gaussians | Students):
        return x_gradient, moments.first, moments.count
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
    name: str, kind: Any, inputs: list[Tensor], upstream: Tensor, needed: tuple[bool, ...]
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


def _plain_scores(x: Tensor, scorer: Scorer) -> Iterable[Tensor]:
    return (plain.scores(rows, scorer) for rows in x.split(_plain_chunk_size(x, scorer)))


def result_of(backend: Any, name: str, x: Tensor, scorer: Scorer) -> tuple[Tensor, bool]:
    """With whether the kernel gave it."""
    if not _overflowed(result := getattr(backend, name)(x, scorer)):
        return result, True
    return torch.cat(list(map(_FROM_SCORES[name], _plain_scores(x, scorer))), -1), False


def _keeps_posterior(backend: ModuleType, x: Tensor, scorer: Scorer) -> bool:
    """Whether the backward pass would score again at great cost, and the posterior is small."""
    costly = isinstance(scorer, Gaussians) and scorer.full and x.shape[1] >= _COSTLY_COLUMNS
    return costly and len(x) * scorer.offset.numel() <= _MOST_KEPT and hasattr(backend, "normalize")


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backend: Any, name: str, kind: Any, x: Tensor, *parameters: Tensor
    ) -> Tensor:
        scorer, posterior = kind(*parameters), None
        if name == "log_sum" and any(ctx.needs_input_grad) and _keeps_posterior(backend, x, scorer):
            result, posterior = backend.normalize(backend.scores(x, scorer))
        ctx.by_kernel = posterior is not None and not _overflowed(result)
        if not ctx.by_kernel:
            result, ctx.by_kernel = result_of(backend, name, x, scorer)
            posterior = result if name == "posterior" else None
        ctx.backend, ctx.name, ctx.kind = backend, name, kind
        ctx.save_for_backward(x, *parameters, posterior)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (*inputs, posterior), needed, kind = ctx.saved_tensors, ctx.needs_input_grad[3:], ctx.kind
        if torch.is_grad_enabled() or not ctx.by_kernel:
            found = _recomputed_gradients(ctx.name, kind, inputs, upstream, needed)
            return None, None, None, *found
        if ctx.name == "posterior":
            weights = {"shares": posterior * (upstream - (posterior * upstream).sum(-2, True))}
        elif posterior is not None:
            weights = {"shares": posterior * upstream.unsqueeze(-2)}
        else:
            weights = {"weight" if ctx.name == "log_sum" else "shares": upstream}
        found = fisher_gradients(ctx.backend, inputs[0], kind(*inputs[1:]), needed[0], **weights)
        return None, None, None, *found


@derived
def _of_one(scorer: Scorer) -> Scorer:
    return type(scorer)(*(part.unsqueeze(0) for part in scorer))


@derived
def _without_zeros(linear: Linear) -> Linear:
    if all_finite(linear.coefficients):
        return linear
    return linear._replace(coefficients=linear.coefficients.clamp_min(_IMPOSSIBLE))


@dataclass
class Fused:
    """Rows `(n, D)` and parameters, bound to a backend. Results have the rows on the last axis.

    Attributes:
        base: added to each row's scores, `(n,)`. No parameter changes it.
        unpack: turns the kernel's moments into the family's statistics.
        ends: for `expect` on the host, where each model's own rows end.

    For `scores` and `sums`, the scorer may be that of one model, with no axis of components.
    """

    backend: ModuleType
    x: Tensor
    scorer: Scorer
    base: Tensor | None = None
    unpack: Callable[[Any], Any] = lambda moments: moments
    ends: Tensor | None = None

    def __post_init__(self) -> None:
        if isinstance(self.scorer, Linear) and self.x.requires_grad:  # no kernel has terms' slopes
            self.x, self.scorer = self.scorer.table(self.x), Linear(*self.scorer)
        self.lone = not self.scorer.offset.ndim
        self.scorer = _of_one(self.scorer) if self.lone else self.scorer

    def _call(self, name: str) -> Tensor:
        if not torch.is_grad_enabled():
            return result_of(self.backend, name, self.x, self.scorer)[0]
        return _Kernel.apply(self.backend, name, type(self.scorer), self.x, *self.scorer)

    def _masked(self, scores: Tensor) -> Tensor:
        """With -inf in place of what stands for it in the kernel."""
        return scores

    def _whole(self, scores: Tensor) -> Tensor:
        return self._masked(scores) if self.base is None else self._masked(scores) + self.base

    def _base_total(self, weight: Tensor | None) -> Tensor | float:
        return 0.0 if self.base is None else weighted_total(self.base, weight)

    def _exact_scores(self) -> Iterable[Tensor]:
        """In chunks, by the torch path."""
        return _plain_scores(self.x, self.scorer)

    def _nearest(self) -> tuple[Tensor, Tensor]:
        return self.backend.nearest(self.x, self.scorer)

    def scores(self) -> Tensor:
        scores = self._call("scores")
        return self._whole(scores.squeeze(0) if self.lone else scores)

    def log_sum(self) -> Tensor:
        return self._whole(self._call("log_sum"))

    def posterior(self) -> Tensor:
        posterior = self._call("posterior")
        if self.base is None or all_finite(self.base):
            return posterior
        return posterior * self.base.detach().exp().where(~self.base.isfinite(), 1.0)

    def nearest(self) -> tuple[Tensor, Tensor]:
        """The highest score and its component."""
        peak, labels = self._nearest()
        if peak.is_cpu and not all_finite(peak):
            peaks, indices = zip(*(scores.max(-2) for scores in self._exact_scores()))
            peak, labels = torch.cat(peaks, -1), torch.cat(indices, -1)
        return self._whole(peak), labels

    def expect(self, weight: Tensor | None, plan: Plan) -> tuple[Tensor, Tensor, Any] | None:
        """The log-sums' weighted total, the counts and the family's sums; None on overflow."""
        total, moments = self._statistics(plan, "weight", weight)
        if _overflowed(total):
            return None
        return total + self._base_total(weight), moments.count, self.unpack(moments)

    def sums(self, shares: Tensor, plan: Plan) -> Any:
        """The family's sums under given weights `(*batch, K, n)`."""
        moments = self._statistics(plan, "shares", shares.unsqueeze(0) if self.lone else shares)[1]
        return self.unpack(moments.map(lambda part: part[0]) if self.lone else moments)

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
        finite = _without_zeros(linear)
        self.has_zeros = finite is not linear
        super().__init__(backend, terms, finite, *others)

    def _masked(self, scores: Tensor) -> Tensor:
        return (
            scores.masked_fill(scores < _IMPOSSIBLE / 1e6, -torch.inf) if self.has_zeros else scores
        )

    def posterior(self) -> Tensor:
        return normalize(self.scores())[1] if self.has_zeros else super().posterior()

    def expect(self, weight: Tensor | None, plan: Plan) -> tuple[Tensor, Tensor, Any] | None:
        if (found := super().expect(weight, plan)) is None or not self.has_zeros:
            return found
        impossible = found[0] < _IMPOSSIBLE / 1e12
        if impossible.is_cpu and impossible.any():
            return None
        return found[0].masked_fill(impossible, -torch.inf), *found[1:]
