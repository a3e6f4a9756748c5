"""What all composites share."""

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..data import Data, Rows
from ..families.arguments import Shape, resolve_batch
from ..hooks import Collect, Finding, Request, Seen, Share, Start
from ..model import Model
from ..parameters import Device, Information, Placement, Slot

__all__ = ["Composite", "assemble", "place_together"]

_PROBED_ROWS = 4096


def place_together(
    models: Sequence[Model], dtype: torch.dtype | None, device: Device, named: bool = True
) -> Placement:
    """Move the models to the stated placement, or else to one that they chose, or the widest.

    `named` is False for a dtype that is only that of a user's module.
    """
    slots = [slot for model in models for slot in model.find()]
    placements = [slot.placement for slot in slots]
    chosen = [own for own in placements if own.chosen]
    among = chosen or placements
    placement = Placement(
        dtype or reduce(torch.promote_types, (one.dtype for one in among)),
        among[0].device if device is None else torch.device(device),
        bool(chosen) or dtype is not None or device is not None,
        (named and dtype is not None) or any(own.named for own in placements),
    )
    Placement.of(placement.dtype, None)  # refuses a dtype that is not floating
    for slot, own in zip(slots, placements):
        if own != placement:
            slot.place(*placement)
    return placement


def assemble(
    parts: Sequence[Any], batch_shape: Shape, dtype: torch.dtype | None, device: Device
) -> tuple[list[Model], torch.Size]:
    """Models with one batch shape and one placement, and no parameter in common."""
    if not parts:
        raise ValueError("Give at least one model.")
    for part in parts:
        if not isinstance(part, Model):
            raise TypeError(f"Each part must be a torchem model such as Normal(), not {part!r}.")
        if part.sequential:
            raise TypeError(
                "An HMM cannot be a part of another model. Put the composite in its emissions, or "
                "for a mixture of HMMs, give one HMM a block-diagonal transition matrix."
            )
    raws = [id(slot.raw) for part in parts for slot in part.find()]
    if len(set(raws)) < len(raws):
        raise ValueError("One model or module is given twice. Make a separate one for each part.")
    batch, repeated = resolve_batch(batch_shape, *(part.batch_shape for part in parts)), []
    for part in parts:
        added = len(batch) - len(part.batch_shape)
        if batch[added:] != part.batch_shape:
            raise ValueError(
                f"A part's batch axes {tuple(part.batch_shape)} must end {tuple(batch)}."
            )
        for size in reversed(batch[:added]):
            part = part.repeated(0, size)
        repeated.append(part)
    place_together(repeated, dtype, device)
    return repeated, batch


class Composite(Model):
    """Parts that have the composite's batch shape, and each see their own `view` of the rows.

    By default every part sees every row at its full weight, and the scores add.
    """

    def named_parts(self) -> dict[str, Model]:
        """Each part under its attribute path."""
        raise NotImplementedError

    def own_x(self, index: int, x: Tensor) -> Tensor:
        """The observations as one part sees them."""
        return x

    def _describe(self, n_features: int, batch_shape: tuple[int, ...]) -> None:
        parts = self.named_parts().values()
        self.n_features, self.batch_shape = n_features, torch.Size(batch_shape)
        self.conditional = any(part.conditional for part in parts)
        self.discrete = all(part.discrete for part in parts)
        self.n_latent = max(part.n_latent for part in parts)

    def _indexed(self) -> Iterator[tuple[int, Model]]:
        return enumerate(self.named_parts().values())

    def view(self, index: int, rows: Rows) -> Rows:
        return rows.remember((self.token, index), lambda: rows.but(x=self.own_x(index, rows.x)))

    def own_shares(self, index: int, rows: Rows, shares: Tensor) -> Tensor:
        """A part's weights, from the composite's."""
        return shares

    def own_count(self, index: int, count: Tensor) -> Tensor:
        return count

    def spreads(self, spread: Tensor) -> Iterator[tuple[int, Model, Tensor]]:
        ends = accumulate(part.n_measured for _, part in self._indexed())
        for (index, part), end in zip(self._indexed(), ends):
            yield index, part, spread[end - part.n_measured : end]

    @property
    def n_measured(self) -> int:
        return sum(part.n_measured for _, part in self._indexed())

    def measured(self, x: Tensor) -> Tensor:
        return torch.cat(
            [part.measured(self.own_x(i, x)).double() for i, part in self._indexed()], 1
        ).to(x.dtype)

    def embed(self, x: Tensor) -> Tensor:
        return torch.cat(
            [part.embed(self.own_x(i, x)).to(x.dtype) for i, part in self._indexed()], 1
        )

    def centres(self) -> Tensor | None:
        centres: list[Any] = [part.centres() for _, part in self._indexed()]
        return None if any(one is None for one in centres) else torch.cat(centres, -1)

    def named_slots(self) -> dict[str, Slot]:
        return {
            f"{path}.{name}": slot
            for path, part in self.named_parts().items()
            for name, slot in part.named_slots().items()
        }

    def closed_form_slots(self) -> list[Slot]:
        return [slot for _, part in self._indexed() for slot in part.closed_form_slots()]

    def leaves(self, spread: Tensor) -> Iterator[tuple[Any, Tensor]]:
        for _, part, own in self.spreads(spread):
            yield from part.leaves(own)

    def glance(self, index: int, rows: Rows) -> Rows:
        """Rows that show a part's needs, without a copy of a block that may be large."""
        probe = rows.remember("probe", lambda: rows[:: max(1, len(rows) // _PROBED_ROWS)])
        return self.view(index, probe)

    def width(self, rows: Rows) -> float:
        # The parts take turns, and each keeps a little until its statistics are taken.
        seen = [(part, self.glance(i, rows)) for i, part in self._indexed()]
        fused = [part.fuses(own) for part, own in seen]
        # Beside a kernel, which has a cost for each call, the torch path takes larger chunks.
        widths = [
            part.width(own) / (8 if any(fused) and not fuses else 1)
            for (part, own), fuses in zip(seen, fused)
        ]
        return (self.batch_shape.numel() + self.n_features) / 32 + max(*widths, sum(widths) / 4)

    def combine(self, rows: Rows, scores: list[Tensor]) -> Tensor:
        """The composite's scores from its parts'."""
        return sum(scores[1:], scores[0])

    def log_density(self, rows: Rows) -> Tensor:
        return self.combine(
            rows, [part.log_density(self.view(i, rows)) for i, part in self._indexed()]
        )

    def examine(self, rows: Rows) -> tuple[Tensor, Collect]:
        scores, collects = zip(*(part.examine(self.view(i, rows)) for i, part in self._indexed()))

        def collect(shares: Tensor) -> Any:
            return tuple(one(self.own_shares(i, rows, shares)) for i, one in enumerate(collects))

        return self.combine(rows, list(scores)), collect

    def statistics(self, rows: Rows, shares: Tensor) -> Any:
        return tuple(
            part.statistics(self.view(i, rows), self.own_shares(i, rows, shares))
            for i, part in self._indexed()
        )

    def expected_statistics(self, count: Tensor) -> Any:
        return tuple(
            part.expected_statistics(self.own_count(i, count)) for i, part in self._indexed()
        )

    def maximize(self, sums: Any, request: Request) -> None:
        for index, part, spread in self.spreads(request.spread):
            part.maximize(sums[index], Request(request.slots, spread, request.negligible))

    def initialize(self, start: Start, share: Share) -> None:
        def own(index: int, rows: Rows) -> Tensor:
            return self.own_shares(index, start.view(rows), share(rows))

        for index, part, spread in self.spreads(start.request.spread):
            part.initialize(start.below(partial(self.view, index), spread), partial(own, index))

    def information(self, count: Tensor, seen: Seen | None = None) -> dict[Slot, Information]:
        result: dict[Slot, Information] = {}
        for i, part in self._indexed():
            own = seen and Seen(
                self.view(i, seen.rows), self.own_shares(i, seen.rows, seen.shares), seen.memo
            )
            result |= part.information(self.own_count(i, count), own)
        return result

    def diagnose(self, count: Tensor, data: Data) -> list[Finding]:
        return [
            finding
            for i, part, spread in self.spreads(data.spread)
            for finding in part.diagnose(
                self.own_count(i, count), data.through(partial(self.view, i), spread)
            )
        ]

    def bound(self, rows: Rows, shares: Tensor, other: Any) -> tuple[Tensor, Tensor]:
        terms = [
            part.bound(self.view(i, rows), self.own_shares(i, rows, shares), theirs)
            for (i, part), theirs in zip(self._indexed(), other.named_parts().values())
        ]
        q, entropy = (self.combine_totals(list(column)) for column in zip(*terms))
        return q, entropy

    def combine_totals(self, totals: list[Tensor]) -> Tensor:
        return sum(totals[1:], totals[0])
