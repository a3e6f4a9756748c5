"""Kernels of independent groups of columns, whose scores add."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from ..numerics import all_finite, log_sum_exp, normalize, weighted_total
from .dispatch import Plan
from .fused import Fused

__all__ = ["FusedSum"]


class _LogSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: Any, scores: Tensor) -> Tensor:
        log_sum, posterior = backend.normalize(scores)
        ctx.save_for_backward(scores, posterior)
        return log_sum

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor]:
        scores, posterior = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative needs the posterior's graph
            posterior = scores.softmax(-2)
        return None, posterior * upstream.unsqueeze(-2)


class FusedSum(Fused):
    """On the host. The parts' bases stay apart, so that the scores keep the kernels' dtype."""

    def __init__(self, parts: list[Fused]) -> None:
        bases = [part.base for part in parts if part.base is not None]
        self.parts, self.backend, self.lone = parts, parts[0].backend, False
        self.base = reduce(torch.add, bases) if bases else None

    def _joint(self) -> Tensor:
        parts = sorted(self.parts, key=lambda part: -part.x.element_size())
        return reduce(Tensor.add_, (part._masked(part._call("scores")) for part in parts))

    def _exact_scores(self) -> list[Tensor]:
        each = (part._masked(torch.cat([*part._exact_scores()], -1)) for part in self.parts)
        return [reduce(torch.add, each)]

    def _call(self, name: str) -> Tensor:
        joint = self._joint()
        if name == "scores":
            return joint
        if name == "log_sum":
            result = _LogSum.apply(self.backend, joint)
            return result if all_finite(result) else log_sum_exp(*self._exact_scores())
        result = joint.softmax(-2) if joint.requires_grad else self.backend.normalize(joint)[1]
        return result if all_finite(result) else normalize(*self._exact_scores())[1]

    def _nearest(self) -> tuple[Tensor, Tensor]:
        return self._joint().max(-2)

    def expect(self, weight: Tensor | None, plan: Plan) -> tuple[Tensor, Tensor, Any] | None:
        log_sum, shares = self.backend.normalize(self._joint())
        if not all_finite(log_sum):
            return None
        if weight is not None:
            shares = shares * weight.unsqueeze(-2)
        moments = [part._statistics(plan, "shares", shares)[1] for part in self.parts]
        sums = tuple(part.unpack(own) for part, own in zip(self.parts, moments))
        return weighted_total(log_sum, weight) + self._base_total(weight), moments[0].count, sums

    def sums(self, shares: Tensor, plan: Plan) -> Any:
        return tuple(part.sums(shares, plan) for part in self.parts)
