"""The units of a torch distribution's arguments, their floors, and what counts as a collapse."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from ..data import Data
from ..hooks import Finding
from ..parameters import Slot
from .exponential import LARGEST_CONCENTRATION, units
from .torch_density import TorchDensity

__all__ = ["CEILING", "FLOOR", "TorchFloors"]

# The least scale as a fraction of the column's spread: beside a location, and about a fixed origin.
FLOOR, _FLOOR_AT_ORIGIN = 1e-4, 1e-8
CEILING = math.log(LARGEST_CONCENTRATION)
# In nats below the best score.
_OUT_OF_REACH = 30


class TorchFloors(TorchDensity):
    # Units.

    def _diagonal(self, name: str) -> Tensor | None:
        """Of a matrix that is stored as a Cholesky factor, with logs on that diagonal."""
        slot = self.slots[name]
        own = getattr(slot.constraint, "constraint", None)
        if isinstance(own, type(constraints.lower_cholesky) | type(constraints.positive_definite)):
            return torch.eye(slot.event_shape[-1], dtype=torch.bool, device=self.device)
        return None

    def _power(self, name: str) -> float:
        """Of the data's units in what a slot's raw values are, or are the logs of."""
        own = getattr(self.slots[name].constraint, "constraint", None)
        power = self.traits.powers.get(name) or self.traits.log_powers.get(name, 0.0)
        return power / 2 if isinstance(own, type(constraints.positive_definite)) else power

    def _aligned(self, name: str, columns: Tensor) -> Tensor:
        """Numbers `(*batch, D)` in a shape that broadcasts against a slot."""
        size, *others = self.slots[name].event_shape
        if self.side:
            columns = self._events(columns).diagonal(dim1=-2, dim2=-1)
        columns = columns if size == columns.shape[-1] else columns.amin(-1, keepdim=True)
        return columns.reshape(columns.shape + (1,) * len(others))

    def _raw_units(self, name: str, scale: Tensor) -> Tensor:
        """How far each raw value must move to matter, for data of this scale."""
        unit = self._aligned(name, scale) ** self._power(name)
        if (diagonal := self._diagonal(name)) is not None:
            return unit.where(~diagonal, 1.0)
        linear = self._is_real(name) and name in self.traits.powers
        return unit if linear else torch.ones_like(unit)

    # Floors.

    def limits(self, spread: Tensor) -> dict[str, tuple[Any, Any]]:
        traits, limits = self.traits, {}
        floor = units(spread) + math.log(FLOOR if traits.shifts else _FLOOR_AT_ORIGIN)
        for name, slot in self.slots.items():
            diagonal, power = self._diagonal(name), self._power(name)
            if name in traits.edges and isinstance(slot, Slot):
                limits[name] = (slot.read().detach(),) * 2
            elif self._is_log(name) or diagonal is not None or name in traits.log_powers:
                if power:
                    limit = power * self._aligned(name, floor)
                    low, high = (
                        (limit, limit + math.inf) if power > 0 else (limit - math.inf, limit)
                    )
                else:
                    high = self._aligned(name, self._ceiling(spread))
                    low = -high
                if diagonal is not None:
                    low, high = low.where(diagonal, -math.inf), high.where(diagonal, math.inf)
                limits[name] = low, high
        return limits

    def _ceiling(self, spread: Tensor) -> Tensor:
        """For the log of a shape, beyond which differences of log Γ are mostly rounding."""
        if self.discrete and len(self.slots) == 1:  # a rate
            return torch.full_like(spread, math.inf)
        if self.traits.powers or self.traits.log_powers or self.joint:
            return torch.full_like(spread, CEILING)
        # With no scale among the arguments, any of them may have to carry the data's units.
        low, high = self.ends(**self._ordinary())
        return CEILING + (2 * units(spread).abs()).where((high - low).isinf(), 0.0)

    def _greatest(
        self, data: Data, function: Callable[[Tensor, Tensor], Tensor], **raws: Tensor
    ) -> Tensor:
        """Over all entries, `(*batch, D)`, of a function of them and their scores under `raws`."""
        greatest = data.spread.new_full((), -torch.inf)
        for rows in (rows for block in data for rows in block.chunks(self.plain_width(block))):
            x, inside, _ = self.screened(rows)
            values = function(x, self._log_pdf(x, self.raws(rows.given) | raws))
            live = (rows.weights() > 0).unsqueeze(-1) & (True if inside is None else inside)
            greatest = greatest.maximum(values.where(live, -torch.inf).amax(-2))
        return torch.stack(data.ranks.gather(greatest.cpu())).amax(0).to(greatest.device)

    def _peak(self, data: Data, **raws: Tensor) -> Tensor:
        return self._greatest(data, lambda x, scores: scores, **raws)

    def _holds_one_value(self, data: Data) -> Tensor:
        """Whether all entries that have any density to speak of are equal, `(*batch, D)`."""
        least = self._peak(data).unsqueeze(-2) - _OUT_OF_REACH
        top = self._greatest(data, lambda x, scores: x.where(scores > least, -torch.inf))
        return top == -self._greatest(
            data, lambda x, scores: (-x).where(scores > least, -torch.inf)
        )

    def _collapses(self, data: Data) -> Iterator[tuple[Slot, Tensor]]:
        """Slots, and the columns in which the likelihood would rise without bound."""
        free = {k: v for k, v in self.slots.items() if isinstance(v, Slot) and not v.frozen}
        axis, limits = len(self.batch_shape), self.limits(data.spread)
        limited = [name for name in limits if name in free and name not in self.traits.edges]
        for name in limited:
            raw, (low, high) = free[name].read(), limits[name]
            if (inwards := (raw < low + 1).double() - (raw > high - 1).double()).any():
                # A limit may also stand for another family, as a t's does for the normal.
                moved = self._peak(data, **{name: (raw + inwards).unsqueeze(axis)})
                held = inwards.flatten(axis).any(-1, keepdim=True)
                yield free[name], held & ((moved - self._peak(data)).abs() > 0.01)
        if self.joint:
            return
        for name in limited:  # rounding may stop a shape on its way to the limit
            if not self._power(name) and (large := free[name].read().abs() > CEILING / 3).any():
                yield free[name], large & self._holds_one_value(data)
        if not self.traits.moving or not free or self.has_modules:
            return
        ends, last, scale = self.plain_ends(), list(free.values())[-1], units(data.spread).exp()
        width = (ends[1] - ends[0]).where((ends[1] - ends[0]).isfinite(), scale)
        if len(self.traits.jumps) == 2:
            yield last, width < math.e * FLOOR * scale
        for side, ordinary in enumerate(self.ends(**self._ordinary())):
            if side not in self.traits.jumps:  # a pole that moves can meet any row
                points = (ends[side] + (1 - 2 * side) * step * width for step in (1e-7, 1e-10))
                near, nearer = (self._log_pdf(point, self.constants()) for point in points)
                yield last, (ends[side] != ordinary) & near.isfinite() & (nearer > near + 0.01)

    def diagnose(self, count: Tensor, data: Data) -> list[Finding]:
        findings, logs, unreported = [], units(data.spread), count > 0
        for slot, columns in () if self.discrete else self._collapses(data):
            if (where := columns.any(-1) & unreported).any():
                # Beyond the peak of a cluster that is as wide as the data's spread.
                height = self._peak(data) + (logs.sum() if self.joint else logs) + 1
                gain = count * height.clamp_min(0.01).sum(-1)
                findings.append(Finding("floor", slot, where, gain.where(where, 0.0)))
                unreported = unreported & ~where
        return findings
