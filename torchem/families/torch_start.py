"""A torch distribution's first values: a standard member of the family, in the data's units."""

import torch
from torch import Tensor

from .exponential import units
from .torch_density import TorchDensity
from .torch_units import aligned, log_diagonal, power_of

__all__ = ["median_and_scale", "standard_raw"]


def _quantiles(x: Tensor, weights: Tensor, *levels: float) -> tuple[Tensor, ...]:
    ordered, order = x.sort(0)
    totals = weights.gather(-2, order.expand_as(weights)).cumsum(-2)
    places = ((totals < level * totals[..., -1:, :]).sum(-2) for level in levels)
    columns = torch.arange(x.shape[1], device=x.device)
    return tuple(ordered[place.clamp_max(len(x) - 1), columns] for place in places)


def median_and_scale(
    x: Tensor, weights: Tensor, spread: Tensor, has_location: bool
) -> tuple[Tensor, Tensor]:
    """Each `(*batch, D)`, of rows `(n, D)` under weights `(*batch, n, D)`.

    The scale is about the median or, with no location, about zero.
    """
    first, median, third = _quantiles(x, weights, 0.25, 0.5, 0.75)
    scale = (third - first) / 1.35 if has_location else median.abs()
    return median, scale.where(scale > 0, units(spread).exp())


def standard_raw(
    density: TorchDensity, name: str, placeholder: Tensor, median: Tensor, scale: Tensor
) -> Tensor:
    """One argument's raw values. The random `placeholder` serves where no value is standard."""
    traits, power = density.traits, power_of(density, name)
    logs = power * aligned(density, name, scale).log()
    if (diagonal := log_diagonal(density, name, scale.device)) is not None:
        return logs * diagonal
    if not density.is_real(name) or name in traits.log_powers:
        return logs if density.is_log(name) or power else logs + placeholder
    standard: Tensor | float
    if name in density.ordered:
        standard = 2.0 * density.ordered.index(name) - len(density.ordered) + 1
    else:  # random values tell a matrix's columns apart
        standard = 0.0 if name in traits.shifts else 0.1 + placeholder.abs().clamp_max(0.3)
    return standard * logs.exp() + traits.shifts.get(name, 0.0) * aligned(density, name, median)
