"""Wald intervals that stay in a value's range."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from ..model import Model
from ..parameters import (
    Direction,
    Factors,
    Positive,
    PositiveDefinite,
    Probability,
    Simplex,
    Variances,
)

__all__ = ["wald_interval"]

# The attributes that are worked out from the parameters, by their last name.
_DERIVED = {
    **dict.fromkeys(("probs", "weights", "initial", "transition"), Probability()),
    **dict.fromkeys(("rate", "scale", "noise", "dispersion", "concentration"), Positive()),
}
_MATRICES = constraints.positive_definite, constraints.lower_cholesky


def _constraint(model: Model, path: str) -> Any:
    """The model's own, or for `from_torch` the one of `torch.distributions`."""
    try:
        (slot,) = model.find(path)
    except ValueError:
        return _DERIVED.get(path.rpartition(".")[2])
    own = getattr(slot.constraint, "constraint", slot.constraint)
    return getattr(own, "base_constraint", own)


def _range(constraint: Any, value: Tensor) -> tuple[Any, Any]:
    """The least and greatest of each entry."""
    if isinstance(constraint, (PositiveDefinite, Factors, *map(type, _MATRICES))):
        diagonal = torch.eye(value.shape[-1], dtype=torch.bool, device=value.device)
        return torch.where(diagonal, 0.0, -math.inf), math.inf
    if isinstance(constraint, (Probability, Simplex, type(constraints.simplex))):
        return 0.0, 1.0
    if isinstance(constraint, Positive | Variances):
        return 0.0, math.inf
    if isinstance(constraint, (Direction, type(constraints.corr_cholesky))):
        return -1.0, 1.0
    return getattr(constraint, "lower_bound", -math.inf), getattr(
        constraint, "upper_bound", math.inf
    )


def wald_interval(model: Model, path: str, value: Tensor, reach: Tensor) -> tuple[Tensor, Tensor]:
    """`value ± reach`, carried by the delta method to the log or logit scale of its range."""
    low, high = _range(_constraint(model, path), value)
    above, below = value - low, high - value

    def end(change: Tensor) -> Tensor:
        share = (above / below).log().add(change / above + change / below).sigmoid()
        moved = torch.where(
            above.isfinite(),
            torch.where(
                below.isfinite(), low + (high - low) * share, low + above * (change / above).exp()
            ),
            torch.where(below.isfinite(), high - below * (-change / below).exp(), value + change),
        )
        return moved.where(change != 0, value)

    return end(-reach), end(reach)
