"""How the raw values of a torch distribution's arguments follow the data's units."""

import torch
from torch import Tensor
from torch.distributions import constraints

from .torch_classes import is_factored
from .torch_density import TorchDensity

__all__ = ["aligned", "log_diagonal", "power_of", "raw_units"]


def log_diagonal(density: TorchDensity, name: str, device: torch.device) -> Tensor | None:
    """Where a matrix that is stored as a Cholesky factor holds logs. None for other arguments."""
    if not is_factored(density.torch_constraint(name)):
        return None
    return torch.eye(density.shapes[name][-1], dtype=torch.bool, device=device)


def power_of(density: TorchDensity, name: str) -> float:
    """The power of the data's units in what the raw values are, or are the logs of."""
    power = density.traits.powers.get(name) or density.traits.log_powers.get(name, 0.0)
    is_square = isinstance(density.torch_constraint(name), type(constraints.positive_definite))
    return power / 2 if is_square else power


def aligned(density: TorchDensity, name: str, columns: Tensor) -> Tensor:
    """Numbers `(*batch, D)` in a shape that broadcasts against an argument."""
    size, *others = density.shapes[name]
    if density.side:
        columns = density.to_events(columns).diagonal(dim1=-2, dim2=-1)
    columns = columns if size == columns.shape[-1] else columns.amin(-1, keepdim=True)
    return columns.reshape(columns.shape + (1,) * len(others))


def raw_units(density: TorchDensity, name: str, scale: Tensor) -> Tensor:
    """How far each raw value must move to matter, for data of this scale."""
    unit = aligned(density, name, scale) ** power_of(density, name)
    if (diagonal := log_diagonal(density, name, scale.device)) is not None:
        return unit.where(~diagonal, 1.0)
    linear = density.is_real(name) and name in density.traits.powers
    return unit if linear else torch.ones_like(unit)
