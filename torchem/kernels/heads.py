"""A linear map from covariates to a mixture of diagonal normals, and its log-density.

The map's outputs are K logits, K D means and K D log scales.
"""

import importlib
import math
from typing import Any

import torch
from torch import Tensor

from .dispatch import Plan, choose

__all__ = ["head_scores"]

_FEWEST_OUTPUTS = 1 << 16


def _plain(x: Tensor, outputs: Tensor) -> Tensor:
    k = len(outputs) // (2 * x.shape[1] + 1)
    means, log_scales = outputs[k:].view(2, k, -1, len(x))
    z = (x.T - means) * (-log_scales).exp()
    return (
        outputs[:k].log_softmax(0) - torch.addcmul(log_scales, z, z, value=0.5).sum(1)
    ).logsumexp(0)


def _outputs(x: Tensor, given: Tensor, slope: Tensor, intercept: Tensor) -> Tensor:
    return torch.addmm(intercept.unsqueeze(1), slope, given.T).to(x.dtype)


class _Head(torch.autograd.Function):
    """The kernel leaves each row's gradient in place of its outputs."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        totals, gradient = importlib.import_module(".cpu.head", __package__).row_normals(*inputs)
        ctx.save_for_backward(*inputs, gradient)
        return totals

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x, given, slope, intercept, gradient), needed = ctx.saved_tensors, ctx.needs_input_grad
        if torch.is_grad_enabled():  # a second derivative needs the gradient's graph
            outputs = _outputs(x, given, slope, intercept).requires_grad_()
            (gradient,) = torch.autograd.grad(_plain(x, outputs).sum(), outputs, create_graph=True)
        k, weight = len(slope) // (2 * x.shape[1] + 1), upstream.unsqueeze(1)
        by_x = -gradient[k:].unflatten(0, (2, k, -1))[0].sum(0).T * weight if needed[0] else None
        by_given = gradient.T @ slope.to(x) * weight if needed[1] else None
        return by_x, by_given, gradient @ (given * weight), gradient @ upstream


def head_scores(x: Tensor, given: Tensor, slope: Tensor, intercept: Tensor, plan: Plan) -> Tensor:
    """In the precision of x, where they may overflow."""
    if choose(x, plan, len(x) * len(slope) >= _FEWEST_OUTPUTS) == "numba":
        totals = _Head.apply(x, given, slope, intercept)
    else:
        totals = _plain(x, _outputs(x, given, slope, intercept))
    return totals - x.shape[1] / 2 * math.log(2 * math.pi)
