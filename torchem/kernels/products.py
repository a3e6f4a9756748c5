"""A regression's product with its covariates."""

from typing import Any

import torch
from torch import Tensor

from ..numerics import is_traced
from .dispatch import Plan, select

__all__ = ["sum_rows", "times_rows"]

# With more vectors, or fewer numbers, a float64 copy of the rows costs little.
_MOST_VECTORS, _FEWEST_NUMBERS = 4, 1 << 20


class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: Any, vectors: Tensor, x: Tensor) -> Tensor:
        ctx.backend = backend
        ctx.save_for_backward(x)
        return backend.project(x, vectors)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor, None]:
        (x,) = ctx.saved_tensors
        if torch.is_grad_enabled() or is_traced():
            return None, upstream @ x.double(), None
        return None, ctx.backend.weighted_sums(x, upstream), None


def times_rows(vectors: Tensor, x: Tensor) -> Tensor:
    """`vectors @ x.T` in float64, for `(..., G)` and `(n, G)`."""
    count = vectors.shape[:-1].numel()
    suits = count <= _MOST_VECTORS and x.numel() >= _FEWEST_NUMBERS and not x.requires_grad
    if suits and x.dtype in (torch.float32, torch.float64) and (backend := select(x, 1, Plan())):
        product = _Projection.apply(backend, vectors.reshape(count, -1), x)
        return product.view(*vectors.shape[:-1], -1)
    return vectors @ x.double().T


def sum_rows(weights: Tensor, x: Tensor, backend: Any) -> Tensor:
    """`weights @ x`, for `(..., n)` and `(n, G)` in float64; with no gradient if on a `backend`."""
    if backend is None or weights.shape[:-1].numel() > _MOST_VECTORS:
        return weights @ x
    return backend.weighted_sums(x, weights.flatten(0, -2)).unflatten(0, weights.shape[:-1])
