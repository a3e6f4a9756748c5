"""The tails of a torch distribution: from its `cdf`, or where that is too coarse, an integral."""

import torch
from torch import Tensor

from ..quadrature import log_integral
from ..special import log1m_exp
from .torch_classes import method_of
from .torch_density import Raws, TorchDensity

__all__ = ["tails_of"]

# Below this, a tail is integrated, since a distribution function keeps only its absolute accuracy.
_SMALL_TAIL = 1e-5


def _cdf(density: TorchDensity, x: Tensor, raws: Raws, kept: Tensor) -> Tensor:
    x, raws = density.ordinary_elsewhere(x, raws, kept)
    return method_of(density.distribution(raws), "cdf", x)


def _log_mass(density: TorchDensity, x: Tensor, end: Tensor, raws: Raws, kept: Tensor) -> Tensor:
    """The log of the probability between x and an end."""
    x, raws = density.ordinary_elsewhere(x, raws, kept)
    end = end.where(kept, density.ends(density.ordinary(x.device))[1])
    return log_integral(lambda points: density.log_pdf(points, raws), x, end)


def tails_of(density: TorchDensity, x: Tensor, raws: Raws) -> tuple[Tensor, Tensor]:
    """log P(X ≤ x) and log P(X > x). The smaller tail is computed, and gives the other."""
    differentiable, (low, high) = density.cdf_has_gradients, density.ends(raws)
    within = (x >= low if density.discrete else x > low) & (x < high)
    with torch.no_grad():
        lower = _cdf(density, x, raws, within)
        is_lower, least = lower < 0.5, 0 if density.discrete else _SMALL_TAIL
        accurate = within & (torch.minimum(lower, 1 - lower) > least)
    if differentiable and torch.is_grad_enabled():
        lower = _cdf(density, x, raws, accurate)
    small = lower.where(is_lower, 1 - lower).where(accurate, 1.0).log().where(accurate, -torch.inf)
    wanted = within & ~accurate if differentiable or not torch.is_grad_enabled() else within
    if not density.discrete and (rows := wanted.any(-1)).any():
        own = {name: raw.expand_as(within)[rows] for name, raw in raws.items()}
        end = low.where(is_lower, high)[rows]
        found = _log_mass(density, x.expand_as(within)[rows], end, own, wanted[rows])
        # Where the distribution function is accurate, the integral gives only the gradient.
        found = found + (small[rows] - found).detach().where(accurate[rows], 0.0)
        small = small.index_put((rows,), found.where(wanted[rows], small[rows]))
    is_lower, large = is_lower.where(within, x < high), log1m_exp(small.clamp(-800, 0))
    return small.where(is_lower, large), large.where(is_lower, small)
