"""Weighted least squares from sums."""

from collections.abc import Container

import torch
from torch import Tensor

from ..parameters import Predictor, Slot
from ..statistics import Bordered, Residuals

__all__ = ["least_squares"]


def least_squares(
    sums: Bordered, linear: Predictor, requested: Container[Slot], live: Tensor
) -> tuple[Tensor, Tensor]:
    """Fit a linear module's requested weights. Returns the residual scatter, and y's squares."""
    weight, bias = linear.weights["weight"], linear.weights.get("bias")
    slope, intercept = linear.affine()
    # A regression of residuals finds the change in the weights.
    old_slope, old_intercept = (one * isinstance(sums, Residuals) for one in (slope, intercept))
    slope, intercept = slope - old_slope, intercept - old_intercept
    centred = bias is not None and bias in requested
    if centred:
        sums = sums.about(sums.inputs.mean(), sums.outputs.mean())
    else:
        sums = sums.about(torch.zeros_like(sums.inputs.origin), intercept)
    inputs, outputs, gram = sums.inputs, sums.outputs, sums.inputs.second
    if weight in requested:
        # A damped step from the present slope leaves alone what the data does not determine.
        rounding = 1e-24 * inputs.count[..., None] * inputs.origin**2 + 1e-300
        units = (inputs.squares + rounding).rsqrt().unsqueeze(-2)
        unitless = gram * units * units.mT
        unitless.diagonal(dim1=-2, dim2=-1).fill_(1 + 1e-12)
        step = torch.linalg.solve_ex(unitless, ((sums.cross - slope @ gram) * units).mT)[0]
        weight.write(old_slope + slope + step.mT * units, live)
        slope = weight.read() - old_slope
    if bias is not None and centred:
        intercept = outputs.origin - (slope @ inputs.origin.unsqueeze(-1)).squeeze(-1)
        bias.write(old_intercept + intercept, live)
    half = sums.cross - slope @ gram / 2
    if outputs.full:
        explained = slope @ half.mT
        return outputs.second - explained - explained.mT, outputs.squares
    return outputs.second - 2 * (slope * half).sum(-1), outputs.squares
