"""The curvature that scales a torch distribution's gradient steps."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..numerics import finite, weighted_total
from ..parameters import LONGEST_LOG_STEP, Information, Joint, Slot
from .torch_density import Raws, TorchDensity
from .torch_floors import CEILING
from .torch_units import log_diagonal, power_of

__all__ = ["squared_scores", "with_hessian"]

# From raw values with an axis for the rows to the log-density of each entry, `(*batch, n, D)`.
LogPdf = Callable[[Raws], Tensor]

# The most raw values of one event whose Hessian is taken.
_MOST_COUPLED = 24


def _positive_definite(hessian: Tensor, squares: Tensor, apart: Tensor) -> Tensor:
    """With absolute eigenvalues. `squares` serve at a corner, which shows no curvature.

    Values that are `apart` cannot move, so the others must not count on them.
    """
    own = finite(hessian.diagonal(dim1=-2, dim2=-1))
    own = own.where(own != 0, finite(squares))
    hessian = hessian.masked_fill(apart[..., None] | apart[..., None, :], 0.0)
    hessian.diagonal(dim1=-2, dim2=-1).copy_(own)
    roots = own.abs().sqrt()
    values, vectors = torch.linalg.eigh(finite(hessian / roots[..., None] / roots[..., None, :]))
    vectors = vectors * roots[..., None]
    return vectors * values.abs().clamp_min(1e-10)[..., None, :] @ vectors.mT


@dataclass(eq=False, kw_only=True)
class _Hessian(Joint):
    """`reach` is each slot's longest step, which is infinite for values in the data's units."""

    reach: dict[Slot, Any]

    def apply(self, parts: dict[Any, Tensor], inverse: bool) -> dict[Any, Tensor]:
        steps = super().apply(parts, inverse)
        if not inverse:
            return steps
        lengths = [(v / self.reach[slot]).reshape(*self.units, -1) for slot, v in steps.items()]
        excess = torch.cat(lengths, -1).abs().amax(-1, keepdim=True).clamp_min(1.0)
        return {k: (v.reshape(*self.units, -1) / excess).view(v.shape) for k, v in steps.items()}


def squared_scores(log_pdf: LogPdf, raws: Raws, shape: torch.Size) -> dict[str, Tensor]:
    """Each row's squared gradient, by giving each of `(*batch, n)` its own copy of the values."""
    own = {
        name: raw.detach().expand(*shape, *raw.shape[len(shape) :]).requires_grad_()
        for name, raw in raws.items()
    }
    with torch.enable_grad():
        total = log_pdf(own).sum()
    scores = torch.autograd.grad(total, list(own.values()), materialize_grads=True)
    return {name: score * score for name, score in zip(own, scores)}


def with_hessian(
    diagonals: dict[Slot, Any],
    density: TorchDensity,
    slots: dict[str, Slot],
    log_pdf: LogPdf,
    weights: Tensor,
    events: torch.Size,
) -> dict[Slot, Information]:
    """The information from squared scores, with the Hessian for `slots` if they hold few values.

    Squared scores mislead far from the maximum and in a collapse. `weights` are `(*batch, n)`, and
    `events` is the batch shape, with the columns after it if they are independent.
    """
    for name, slot in slots.items():
        if (diagonal := log_diagonal(density, name, weights.device)) is not None:
            diagonals[slot].longest = torch.where(diagonal, LONGEST_LOG_STEP, math.inf)
    widths = {slot: slot.raw.numel() // events.numel() for slot in slots.values()}
    if not 0 < sum(widths.values()) <= _MOST_COUPLED:
        return diagonals

    def joined(parts: Iterable[Tensor]) -> Tensor:
        every = (part.expand(slot.raw.shape) for part, slot in zip(parts, widths))
        return torch.cat([part.reshape(*events, -1) for part in every], -1)

    own = {name: slot.read().detach().requires_grad_() for name, slot in slots.items()}
    with torch.enable_grad():
        each = log_pdf({name: raw.unsqueeze(weights.ndim - 1) for name, raw in own.items()})
        total = weighted_total(each.sum(-1), weights).sum()
        slope = joined(torch.autograd.grad(total, list(own.values()), create_graph=True))
        slope = slope + 0 * joined(own.values())
        lines = [
            joined(torch.autograd.grad(part.sum(), list(own.values()), retain_graph=True))
            for part in slope.unbind(-1)
        ]
    squares = joined(diagonals[slot].information for slot in widths)
    at_ceiling = joined(
        (raw.abs() - CEILING).abs().lt(1e-5) & (not power_of(density, name))
        for name, raw in own.items()
    )
    matrix = _positive_definite(-torch.stack(lines, -1), squares, at_ceiling)
    longest = {slot: diagonals[slot].longest for slot in widths}
    joint = _Hessian(widths, events, matrix, total.new_ones(()), math.inf, reach=longest)
    return diagonals | dict.fromkeys(widths, joint)
