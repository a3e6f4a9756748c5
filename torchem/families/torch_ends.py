"""Values that put the ends of a torch distribution's support at given places."""

import math
from typing import Any

import torch
from torch import Tensor

from ..numerics import finite
from ..parameters import Slot
from .exponential import units
from .torch_density import Raws, TorchDensity
from .torch_floors import FLOOR
from .torch_units import raw_units

__all__ = ["cover", "move_ends"]

_NEWTON_STEPS, _ROUNDING_STEPS = 200, 20


def _read(slots: dict[str, Slot]) -> Raws:
    return {name: slot.read() for name, slot in slots.items()}


def _linearized(density: TorchDensity, raws: Raws, names: list[str]) -> tuple[Tensor, Tensor]:
    """The ends, `(..., 2)`, and their Jacobian by the named values, `(..., 2, len(names))`."""
    with torch.inference_mode(False), torch.enable_grad():
        own = {name: raws[name].detach().clone().requires_grad_() for name in names}
        zero: Any = sum(0 * raw for raw in own.values())
        ends = [end + zero for end in density.ends(raws | own)]
        slopes = [torch.autograd.grad(e.sum(), list(own.values()), retain_graph=True) for e in ends]
    return torch.stack(ends, -1).detach(), torch.stack([torch.stack(s, -1) for s in slopes], -2)


def _solve(
    density: TorchDensity, raws: Raws, names: list[str], targets: Tensor, scale: Tensor
) -> tuple[Raws, Tensor]:
    """Newton's method, by the least change. Also gives the ends that the names can move."""
    unit = torch.stack([raw_units(density, k, scale).expand_as(raws[k]) for k in names], -1)
    for _ in range(_NEWTON_STEPS):
        ends, jacobian = _linearized(density, raws, names)
        misses = (targets - ends).detach().unsqueeze(-1)
        jacobian = finite(jacobian * unit.unsqueeze(-2)).where(misses.isfinite(), 0.0)
        steps = (torch.linalg.pinv(jacobian) @ finite(misses))[..., 0] * unit
        settled = True
        for name, step in zip(names, steps.unbind(-1)):
            longest = density.constraints[name].longest_step
            moved = raws[name] + step.clamp(-longest, longest)
            settled &= torch.allclose(moved, raws[name], 1e-15, 1e-15 * (longest < math.inf))
            raws = raws | {name: moved}
        if settled:
            break
    return raws, jacobian.any(-1)


def move_ends(
    density: TorchDensity,
    raws: Raws,
    slots: dict[str, Slot],
    low: Tensor,
    high: Tensor,
    spread: Tensor,
) -> None:
    """Change `slots`, with the rest of `raws` held, so that the ends lie just outside two bounds.

    `low` and `high` are `(*batch, D)`, with NaN for an end that may go where it likes.
    """
    scale, eps = units(spread).exp(), max(torch.finfo(s.raw.dtype).eps for s in slots.values())
    lack = ((FLOOR * scale - (high - low)) / 2).clamp_min(0).nan_to_num(0.0)
    targets = torch.stack([low - lack, high + lack], -1)
    outwards, margin = targets.new_tensor([-1.0, 1.0]), torch.zeros_like(targets)
    for _ in range(_ROUNDING_STEPS):  # the stored values must still support the extreme rows
        raws, movable = _solve(density, raws, list(slots), targets + outwards * margin, scale)
        for name, slot in slots.items():
            slot.write(raws[name])
        short = (targets - torch.stack(density.ends(raws | _read(slots)), -1)) * outwards
        if not (missed := (short >= 0) & movable).any():
            return
        more = margin + short + eps * targets.abs().clamp_min(1e-20)
        margin = margin + more.where(missed, 0.0)


def cover(
    density: TorchDensity,
    raws: Raws,
    slots: dict[str, Slot],
    extremes: tuple[Tensor, Tensor],
    room: Tensor,
    spread: Tensor,
) -> None:
    """Put an end at which the density jumps on the extreme row, and any other `room` beyond it."""
    for _ in range(2):  # one end may come into being as the other moves
        raws, targets = raws | _read(slots), []
        for side, (end, row) in enumerate(zip(density.ends(raws), extremes)):
            outwards = 2 * side - 1
            beyond = (row + outwards * room).where((row - end) * outwards >= 0, torch.nan)
            targets.append(row if side in density.traits.jumps else beyond)
        move_ends(density, raws, slots, targets[0], targets[1], spread)
