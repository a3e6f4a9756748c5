"""The curvature that scales a torch distribution's gradient steps."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..hooks import Seen
from ..numerics import finite, weighted_total
from ..parameters import LONGEST_LOG_STEP, Information, Joint, Slot
from .torch_floors import CEILING, TorchFloors

__all__ = ["TorchSteps"]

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


class TorchSteps(TorchFloors):
    def information(self, count: Tensor, seen: Seen | None = None) -> dict[Slot, Information]:
        """Each row's squared score, exactly, by giving each its own copy of the values.

        Far from the maximum and in a collapse those mislead, so a few plain values get the Hessian.
        """
        assert seen is not None
        x, inside, _ = self.screened(seen.rows)
        axis, shared = len(self.batch_shape), self.raws(seen.rows.given)

        def terms(raws: dict[str, Tensor]) -> Tensor:
            scores = self._log_pdf(x, raws)
            return scores if inside is None else scores.where(inside, 0.0)

        raws = {
            name: raw.detach()
            .expand(*self.batch_shape, len(x), *raw.shape[axis + 1 :])
            .requires_grad_()
            for name, raw in shared.items()
        }
        with torch.enable_grad():
            total = terms(raws).sum()
        scores = torch.autograd.grad(total, list(raws.values()), materialize_grads=True)
        result: Any = self.from_curvatures({k: v * v for k, v in zip(raws, scores)}, count, seen)
        plain = {
            name: slot
            for name, slot in self.slots.items()
            if isinstance(slot, Slot) and not slot.frozen and name not in self.traits.edges
        }
        for name, slot in plain.items():
            if (diagonal := self._diagonal(name)) is not None:  # the rest has the data's units
                result[slot].longest = torch.where(diagonal, LONGEST_LOG_STEP, math.inf)
        blocks = torch.Size([*self.batch_shape, *[self.n_features] * (not self.joint)])
        widths = {slot: slot.raw.numel() // blocks.numel() for slot in plain.values()}
        if not 0 < sum(widths.values()) <= _MOST_COUPLED:
            return result

        def joined(parts: Any) -> Tensor:
            every = (part.expand(slot.raw.shape) for part, slot in zip(parts, widths))
            return torch.cat([part.reshape(*blocks, -1) for part in every], -1)

        own = {name: slot.read().detach().requires_grad_() for name, slot in plain.items()}
        with torch.enable_grad():
            each = terms(shared | {name: raw.unsqueeze(axis) for name, raw in own.items()})
            total = weighted_total(each.sum(-1), seen.shares).sum()
            slope = joined(torch.autograd.grad(total, list(own.values()), create_graph=True))
            slope = slope + 0 * joined(own.values())
            lines = [
                joined(torch.autograd.grad(part.sum(), list(own.values()), retain_graph=True))
                for part in slope.unbind(-1)
            ]
        squares = joined(result[slot].information for slot in widths)
        at_ceiling = joined(
            (raw.abs() - CEILING).abs().lt(1e-5) & (not self._power(name))
            for name, raw in own.items()
        )
        matrix = _positive_definite(-torch.stack(lines, -1), squares, at_ceiling)
        longest = {slot: result[slot].longest for slot in widths}
        joint = _Hessian(widths, blocks, matrix, total.new_ones(()), math.inf, reach=longest)
        return result | dict.fromkeys(widths, joint)
