"""A torch distribution's start: in the data's units, and with a support that holds the rows."""

import math
from typing import Any

import torch
from torch import Tensor

from ..data import Rows
from ..hooks import Share, Start
from ..numerics import weighted_total
from ..parameters import Slot
from .climb import climb
from .exponential import units
from .torch_floors import FLOOR, TorchFloors

__all__ = ["TorchStart"]

# A component's start must support the rows of which it has more than this fraction.
_MEMBER = 1e-3
_NEWTON_STEPS, _ROUNDING_STEPS = 200, 20


def _quantiles(x: Tensor, weights: Tensor, *levels: float) -> tuple[Tensor, ...]:
    """Each `(*batch, D)`, of rows `(n, D)` under weights `(*batch, n, D)`."""
    ordered, order = x.sort(0)
    totals = weights.gather(-2, order.expand_as(weights)).cumsum(-2)
    places = ((totals < level * totals[..., -1:, :]).sum(-2) for level in levels)
    columns = torch.arange(x.shape[1], device=x.device)
    return tuple(ordered[place.clamp_max(len(x) - 1), columns] for place in places)


class TorchStart(TorchFloors):
    # The ends of a support that moves.

    def _solve_ends(
        self, raws: dict[str, Tensor], names: list[str], targets: Tensor, scale: Tensor
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Newton's method, by the least change. Also gives the ends that the names can move."""
        steps = torch.stack(
            [self._raw_units(name, scale).expand_as(raws[name]) for name in names], -1
        )
        for _ in range(_NEWTON_STEPS):
            with torch.inference_mode(False), torch.enable_grad():
                own = {name: raws[name].detach().clone().requires_grad_() for name in names}
                zero: Any = sum(0 * raw for raw in own.values())
                ends = [end + zero for end in self.ends(**(raws | own))]
                slopes = [
                    torch.autograd.grad(end.sum(), list(own.values()), retain_graph=True)
                    for end in ends
                ]
            misses = (targets - torch.stack(ends, -1)).detach()
            jacobian = (
                torch.stack([torch.stack(one, -1) for one in slopes], -2) * steps[..., None, :]
            )
            jacobian = jacobian.where(misses.isfinite().unsqueeze(-1), 0.0).nan_to_num(
                0.0, 0.0, 0.0
            )
            step = (torch.linalg.pinv(jacobian) @ misses.nan_to_num(0.0, 0.0, 0.0)[..., None])[
                ..., 0
            ]
            settled = True
            for name, change in zip(names, (step * steps).unbind(-1)):
                longest = self.slots[name].constraint.longest_step
                moved = raws[name] + change.clamp(-longest, longest)
                settled &= torch.allclose(moved, raws[name], 1e-15, 1e-15 * (longest < math.inf))
                raws = raws | {name: moved}
            if settled:
                break
        return raws, jacobian.any(-1)

    def move_ends(self, names: list[str], low: Tensor, high: Tensor, spread: Tensor) -> None:
        """Change the named slots so that the ends lie just outside `low` and `high`.

        Those are `(*batch, D)`, with NaN for an end that may go where it likes.
        """
        scale = units(spread).exp()
        lack = ((FLOOR * scale - (high - low)) / 2).clamp_min(0).nan_to_num(0.0)
        targets, raws = torch.stack([low - lack, high + lack], -1), self._plain_raws()
        outwards, margin = targets.new_tensor([-1.0, 1.0]), torch.zeros_like(targets)
        for _ in range(_ROUNDING_STEPS):  # the stored values must still support the extreme rows
            raws, movable = self._solve_ends(raws, names, targets + outwards * margin, scale)
            for name in names:
                self.slots[name].write(raws[name])
            short = (targets - torch.stack(self.plain_ends(), -1)) * outwards
            if not (missed := (short >= 0) & movable).any():
                return
            more = margin + short + torch.finfo(self.dtype).eps * targets.abs().clamp_min(1e-20)
            margin = margin + more.where(missed, 0.0)

    def _extremes(self, start: Start, share: Share) -> tuple[Tensor, Tensor]:
        """The least and greatest entries of each model's rows, or of all if it has none."""
        found = []
        for block in start.data:
            for rows in block.chunks(self.plain_width(block)):
                x, inside, _ = self.screened(start.view(rows))
                live = (rows.weights() > 0).unsqueeze(-1) & (True if inside is None else inside)
                member = live & (share(rows) > _MEMBER * rows.weights()).unsqueeze(-1)
                signed = torch.stack([-x, x]).view(2, *(1,) * len(self.batch_shape), *x.shape)
                tops = (signed.where(some, -torch.inf).amax(-2) for some in (member, live))
                found.append(torch.stack(torch.broadcast_tensors(*tops)))
        local = torch.stack(found).amax(0)
        own, pooled = torch.stack(start.data.ranks.gather(local.cpu())).amax(0).to(local.device)
        low, high = own.where(own.isfinite(), pooled)
        return -low, high

    def _cover(
        self, names: list[str], extremes: tuple[Tensor, Tensor], room: Tensor, spread: Tensor
    ) -> None:
        """Put an end at which the density jumps on the extreme row, and any other beyond it."""
        for _ in range(2):  # one end may come into being as the other moves
            targets = []
            for side, (end, row) in enumerate(zip(self.plain_ends(), extremes)):
                outwards = 2 * side - 1
                beyond = (row + outwards * room).where((row - end) * outwards >= 0, torch.nan)
                targets.append(row if side in self.traits.jumps else beyond)
            self.move_ends(names, targets[0], targets[1], spread)

    # The start.

    def embed(self, x: Tensor) -> Tensor:
        scales = (self.traits.powers or self.traits.log_powers) and not self.traits.shifts
        return x.abs().log() if scales and not self.joint and (self.traits.inside > 0).all() else x

    def centres(self) -> Tensor | None:
        loc = self.slots["loc"] if "loc" in self.slots else None  # noqa: SIM401
        given = isinstance(loc, Slot) and not loc.is_placeholder
        return loc.read() if given and "loc" in self.traits.shifts else None  # type: ignore[union-attr]

    def _typical(self, rows: Rows, shares: Tensor, spread: Tensor) -> tuple[Tensor, Tensor]:
        """Each model's median, and its scale about that or, with no location, about zero."""
        x, inside, _ = self.screened(rows)
        weights = (shares + 1e-9 * rows.weights()).unsqueeze(-1).expand(*shares.shape, x.shape[1])
        weights = weights if inside is None else weights * inside
        first, median, third = _quantiles(x, weights, 0.25, 0.5, 0.75)
        scale = (third - first) / 1.35 if self.traits.shifts else median.abs()
        return median, scale.where(scale > 0, units(spread).exp())

    def _ordinary_in(self, name: str, median: Tensor, scale: Tensor) -> Tensor:
        """A slot's raw values for a standard member of the family, in the data's units."""
        slot, traits, power = self.slots[name], self.traits, self._power(name)
        logs, diagonal = power * self._aligned(name, scale).log(), self._diagonal(name)
        if diagonal is not None:
            return logs * diagonal
        if not self._is_real(name) or name in traits.log_powers:
            return logs + (slot.read() if not self._is_log(name) and not power else 0.0)
        if name in self.ordered:
            standard = 2.0 * self.ordered.index(name) - len(self.ordered) + 1
        else:  # random values tell a matrix's columns apart
            standard = 0.0 if name in traits.shifts else 0.1 + slot.read().abs().clamp_max(0.3)
        return standard * logs.exp() + traits.shifts.get(name, 0.0) * self._aligned(name, median)

    def guess(self, start: Start, share: Share) -> None:
        rows, shares, spread = start.view(start.sample), share(start.sample), start.request.spread
        wanted = {name: slot for name, slot in self.slots.items() if slot in start.request.slots}
        median, scale = self._typical(rows, shares, spread)
        for name, slot in wanted.items():
            slot.write(self._ordinary_in(name, median, scale).expand(slot.raw.shape))
        others = {name: slot for name, slot in wanted.items() if name not in self.traits.edges}
        if covers := self.traits.moving and wanted and not (self.joint or self.discrete):
            extremes = self._extremes(start, share)
            self._cover(list(wanted), extremes, scale, spread)
            shares = shares.where(shares > _MEMBER * start.sample.weights(), 0.0)
        if not others:
            return
        limits = self.limits(spread)

        climb(
            lambda: weighted_total(self.per_row(self.log_density, rows), shares),
            list(others.values()),
            {slot: self._raw_units(name, scale) for name, slot in others.items()},
            {slot: limits[name] for name, slot in others.items() if name in limits},
        )
        if covers:  # the climb saw only a sample
            self._cover(list(wanted), extremes, scale / 100, spread)
