"""Densities whose values differ for each entry, as a decoder's do, in float32 on the host."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..numerics import all_finite
from .dispatch import Plan, choose

__all__ = ["ENTRY_CHUNKS", "entry_scores", "serves_entries"]

_FEWEST_ENTRIES = 1 << 15
# The kernel takes this many times more entries at once than the torch path.
ENTRY_CHUNKS = 8


def serves_entries(x: Tensor, n_models: int, plan: Plan) -> bool:
    suits = plan.scoring and plan.backend != "triton" and x.dtype == torch.float32 and len(x) > 0
    return suits and choose(x, plan, x.numel() * n_models >= _FEWEST_ENTRIES) is not None


class _Entries(torch.autograd.Function):
    """The kernel gives each entry's gradients along with its score."""

    @staticmethod
    def forward(ctx: Any, exact: Callable[..., Tensor], x: Tensor, *values: Tensor) -> Tensor:
        kernel = importlib.import_module(".cpu.entries", __package__)
        terms, *slopes = kernel.scores_and_slopes(x, *values)
        ctx.exact = exact
        ctx.save_for_backward(x, *values, *slopes)
        return terms.sum(-1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        needed, saved = ctx.needs_input_grad[1:], ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative needs the gradient's graph
            inputs = [tensor.view_as(tensor).requires_grad_() for tensor in saved[: len(needed)]]
            scores = ctx.exact(*inputs)
            return None, *torch.autograd.grad(scores, inputs, upstream.double(), create_graph=True)
        gradients = [slope * upstream.unsqueeze(-1) for slope in saved[len(needed) :]]
        return None, -gradients[0] if needed[0] else None, *gradients


def entry_scores(exact: Callable[..., Tensor], x: Tensor, *values: Tensor) -> Tensor:
    """Of Bernoulli logits, or of normal means and log scales: each `(*batch, n, D)` or broadcast.

    `exact` is the same function in float64. It serves rows outside the support, and overflow.
    """
    shape = torch.broadcast_tensors(x, *values)[0].shape
    scores = _Entries.apply(exact, x, *(value.expand(shape) for value in values))
    return scores if all_finite(scores) else exact(x, *values)
