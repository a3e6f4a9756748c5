"""The floors and ceilings of a torch distribution's arguments, and what counts as a collapse."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..hooks import Finding
from ..parameters import Slot
from .exponential import LARGEST_CONCENTRATION, units
from .torch_density import Raws, TorchDensity
from .torch_units import aligned, log_diagonal, power_of

__all__ = ["CEILING", "FLOOR", "find_collapses", "limits_of"]

# The least scale as a fraction of the column's spread: beside a location, and about a fixed origin.
FLOOR, _FLOOR_AT_ORIGIN = 1e-4, 1e-8
# For the log of a shape, beyond which differences of log Γ are mostly rounding.
CEILING = math.log(LARGEST_CONCENTRATION)
# In nats below the best score.
_OUT_OF_REACH = 30

# Takes a function of the data's entries and their scores, and raw values to score with in place of
# the model's. Gives that function's maximum over the rows, `(*batch, D)`.
Maximum = Callable[[Callable[[Tensor, Tensor], Tensor], Raws], Tensor]


def _ceiling(density: TorchDensity, spread: Tensor) -> Tensor:
    if density.discrete and len(density.shapes) == 1:  # a rate
        return torch.full_like(spread, math.inf)
    if density.traits.powers or density.traits.log_powers or density.joint:
        return torch.full_like(spread, CEILING)
    # With no scale among the arguments, any of them may have to carry the data's units.
    low, high = density.ends(density.ordinary(spread.device))
    return CEILING + (2 * units(spread).abs()).where((high - low).isinf(), 0.0)


def limits_of(density: TorchDensity, spread: Tensor) -> dict[str, tuple[Any, Any]]:
    """The least and greatest raw values of the scales and the shapes."""
    traits, limits = density.traits, {}
    floor = units(spread) + math.log(FLOOR if traits.shifts else _FLOOR_AT_ORIGIN)
    for name in density.shapes:
        diagonal = log_diagonal(density, name, spread.device)
        if not (density.is_log(name) or diagonal is not None or name in traits.log_powers):
            continue
        if power := power_of(density, name):
            limit = power * aligned(density, name, floor)
            low, high = (limit, limit + math.inf) if power > 0 else (limit - math.inf, limit)
        else:
            high = aligned(density, name, _ceiling(density, spread))
            low = -high
        if diagonal is not None:
            low, high = low.where(diagonal, -math.inf), high.where(diagonal, math.inf)
        limits[name] = low, high
    return limits


def _best_score(maximum: Maximum, raws: Raws) -> Tensor:
    return maximum(lambda x, scores: scores, raws)


def _holds_one_value(maximum: Maximum) -> Tensor:
    """Whether all entries that have any density to speak of are equal, `(*batch, D)`."""
    least = _best_score(maximum, {}).unsqueeze(-2) - _OUT_OF_REACH
    greatest = maximum(lambda x, scores: x.where(scores > least, -torch.inf), {})
    return greatest == -maximum(lambda x, scores: (-x).where(scores > least, -torch.inf), {})


def _collapsed_values(
    density: TorchDensity, free: dict[str, Slot], spread: Tensor, maximum: Maximum
) -> Iterator[tuple[Slot, Tensor]]:
    """Slots, and the columns in which only a limit keeps the likelihood bounded."""
    limits = limits_of(density, spread)
    limited = {k: slot for k, slot in free.items() if k in limits and k not in density.traits.edges}
    for name, slot in limited.items():
        raw, (low, high), axis = slot.read(), limits[name], len(slot.batch_shape)
        if (inwards := (raw < low + 1).double() - (raw > high - 1).double()).any():
            # A limit may also stand for another family, as a t's does for the normal.
            moved = _best_score(maximum, {name: (raw + inwards).unsqueeze(axis)})
            matters = (moved - _best_score(maximum, {})).abs() > 0.01
            yield slot, inwards.flatten(axis).any(-1, keepdim=True) & matters
    if density.joint:
        return
    for name, slot in limited.items():  # rounding may stop a shape on its way to the limit
        if not power_of(density, name) and (large := slot.read().abs() > CEILING / 3).any():
            yield slot, large & _holds_one_value(maximum)


def _collapsed_support(density: TorchDensity, raws: Raws, spread: Tensor) -> Iterator[Tensor]:
    """The columns whose support has shrunk to a point, or has a pole that can move onto a row."""
    ends, scale = density.ends(raws), units(spread).exp()
    width = (ends[1] - ends[0]).where((ends[1] - ends[0]).isfinite(), scale)
    if len(density.traits.jumps) == 2:
        yield width < math.e * FLOOR * scale
    for side, ordinary in enumerate(density.ends(density.ordinary(spread.device))):
        if side not in density.traits.jumps:
            points = (ends[side] + (1 - 2 * side) * step * width for step in (1e-7, 1e-10))
            near, nearer = (density.log_pdf(point, raws) for point in points)
            yield (ends[side] != ordinary) & near.isfinite() & (nearer > near + 0.01)


def find_collapses(
    density: TorchDensity, slots: dict[str, Any], count: Tensor, spread: Tensor, maximum: Maximum
) -> list[Finding]:
    """At most one finding for each model of the batch, which holds `count` rows."""
    raws = {name: slot.read() for name, slot in slots.items() if isinstance(slot, Slot)}
    free = {name: slots[name] for name in raws if not slots[name].frozen}
    if density.discrete or not free:
        return []
    found = list(_collapsed_values(density, free, spread, maximum))
    if density.traits.moving and not density.joint and len(raws) == len(slots):
        last = list(free.values())[-1]
        found += [(last, columns) for columns in _collapsed_support(density, raws, spread)]
    findings, logs, unreported = [], units(spread), count > 0
    for slot, columns in found:
        if (where := columns.any(-1) & unreported).any():
            # Beyond the peak of a cluster that is as wide as the data's spread.
            height = _best_score(maximum, {}) + (logs.sum() if density.joint else logs) + 1
            gain = count * height.clamp_min(0.01).sum(-1)
            findings.append(Finding("floor", slot, where, gain.where(where, 0.0)))
            unreported = unreported & ~where
    return findings
