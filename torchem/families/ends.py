"""Densities that follow a power of the distance to an end of their support."""

from typing import Any

import torch
from torch import Tensor

from ..data import Rows
from ..numerics import holds_at_ends, may_hold
from ..parameters import Slot
from .columnwise import Columnwise

__all__ = ["PowerEnds"]

# The nearest float64 inside each end.
_INSIDE = {0.0: 2.0**-1022, 1.0: 1 - 2.0**-53}


class PowerEnds(Columnwise):
    """Near an end, p(x) ∝ distance^(shape - 1), so at the end it is infinite, finite or zero.

    `supports` leaves the ends out, and this class scores them by that limit. A fit would raise the
    likelihood without bound by lowering the shape, so there an end counts only under a shape that
    is frozen at 1.
    """

    # Each end, and the slot of the shape that rules it.
    shapes: tuple[tuple[float, str], ...] = ()

    def _is_flat(self, name: str) -> Tensor:
        """Whether each shape is frozen at 1, `(*batch, 1, D)`."""
        slot = self.slots[name]
        if isinstance(slot, Slot) and slot.frozen:
            return (slot.read() == 0).unsqueeze(-2)
        return torch.zeros(1, self.n_features, dtype=torch.bool, device=self.device)

    def _may_count_ends(self, rows: Rows) -> bool:
        slots = (self.slots[name] for _, name in self.shapes)
        if not (rows.plan.scoring or any(isinstance(s, Slot) and s.frozen for s in slots)):
            return False

        def touches() -> bool:
            inside = self.supports_entries if self.joint else self.supports
            if holds_at_ends(inside, rows.x):
                return False
            return any(may_hold(rows.x == end) for end, _ in self.shapes)

        return rows.remember((self.token, "touches"), touches)

    def needs_limits(self, rows: Rows) -> bool:
        return self._may_count_ends(rows) and any((rows.x == end).any() for end, _ in self.shapes)

    def _moved_inside(self, rows: Rows) -> Rows:
        def compute() -> Rows:
            x = rows.x.double()
            for end, _ in self.shapes:
                x = x.masked_fill(rows.x == end, _INSIDE[end])
            return rows.but(x=x)

        return rows.remember((self.token, "moved inside"), compute)

    def plain_density(self, rows: Rows) -> Tensor:
        if not self._may_count_ends(rows):
            return super().plain_density(rows)
        # The rows may have come in a kernel's larger chunks.
        return torch.cat([self._limits(own) for own in rows.chunks(self.plain_width(rows))], -1)

    def _limits(self, rows: Rows) -> Tensor:
        scores, zero, infinite = super().plain_density(self._moved_inside(rows)), [], []
        for end, name in self.shapes:
            if rows.plan.scoring:
                log_shape = self.raws(rows.given, name)[name]
            else:
                log_shape = ~self._is_flat(name)
            zero.append(((rows.x == end) & (log_shape > 0)).any(-1))
            infinite.append(((rows.x == end) & (log_shape < 0)).any(-1))
        for limit, wheres in ((torch.inf, infinite), (-torch.inf, zero)):
            for where in wheres:
                scores = scores.masked_fill(where & (scores > -torch.inf), limit)
        return scores

    def plain_statistics(self, rows: Rows, shares: Tensor) -> Any:
        own = self._moved_inside(rows) if self._may_count_ends(rows) else rows
        return super().plain_statistics(own, shares)

    def unsupported(self, x: Tensor) -> tuple[Tensor, str] | None:
        for end, name in self.shapes:
            flat = self._is_flat(name).reshape(-1, self.n_features).any(0).to(x.device)
            if flat.any():
                x = x.double().masked_fill((x == end) & flat, _INSIDE[end])
        return super().unsupported(x)
