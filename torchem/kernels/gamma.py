"""log Γ of many values on the host, where torch's takes most of a regression's time."""

from typing import Any

import torch
from torch import Tensor

from ..numerics import all_finite
from .dispatch import select_module

__all__ = ["digamma", "log_gamma"]

_FEWEST_VALUES = 1 << 15


class _LogGamma(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Any, x: Tensor) -> Tensor:
        values, slopes = kernel.values_and_slopes(x, x.requires_grad)
        ctx.save_for_backward(x, slopes)
        return values

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor]:
        x, slopes = ctx.saved_tensors
        return None, upstream * (x.digamma() if torch.is_grad_enabled() else slopes)


def digamma(x: Tensor) -> Tensor:
    """The slope of `log_gamma`."""
    if x.requires_grad or (kernel := select_module("gamma", x, _FEWEST_VALUES)) is None:
        return x.digamma()
    slopes = kernel.values_and_slopes(x, True)[1]
    return slopes if all_finite(slopes) else x.digamma()


def log_gamma(x: Tensor) -> Tensor:
    """Of float64 values. Near its zeros at 1 and 2, the error is up to 1e-14."""
    if (kernel := select_module("gamma", x, _FEWEST_VALUES)) is None:
        return x.lgamma()
    values = _LogGamma.apply(kernel, x)
    return values if all_finite(values) else x.lgamma()
