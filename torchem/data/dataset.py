"""The data of one fit: checked once, then read in blocks as often as needed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..kernels import Plan
from .arrays import Array, to_tensor
from .batches import Fields, batches_of, unpack
from .rows import Data, Rows
from .spread import SPREAD_ROWS, column_spread

__all__ = ["Dataset", "Source"]

# Numbers in a block that has to be converted, and rows in one that is only a view.
_COPIED_NUMBERS = 1 << 22
_VIEWED_ROWS = 1 << 21
# Converted data up to this size is kept between passes.
_KEPT_BYTES = 96 << 20
_HALF = (torch.float16, torch.bfloat16)


@dataclass
class Source:
    """Data as the user gave it."""

    data: Any
    sample_weight: Any
    fields: Fields
    n_features: int

    def __post_init__(self) -> None:
        self.batches = batches_of(self.data, self.sample_weight, self.fields)

    def __iter__(self) -> Iterator[tuple[Array, Array | None]]:
        for number, batch in enumerate(self.batches):
            try:
                yield unpack(batch, self.fields, self.n_features)
            except (TypeError, ValueError) as error:
                if self.batches is not self.data:
                    raise
                raise type(error)(f"In batch {number}: {error}") from None

    def pieces(self) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Tensors in the data's own dtype and place. Any that is a copy is small."""
        for x, weight in self:
            size = max(1, _COPIED_NUMBERS // self.n_features)
            for start in range(0, len(x), size):
                part = slice(start, start + size)
                yield to_tensor(x[part]), None if weight is None else to_tensor(weight[part])

    def locate(self, x: Tensor, bad: Tensor, rows_before: int) -> str:
        """Name the first entry of `x` at which `bad` holds."""
        row, column = bad.nonzero()[0].tolist()
        name = f" ({list(self.data.columns)[column]!r})" if hasattr(self.data, "columns") else ""
        return f"x is {x[row, column].item():g} at row {rows_before + row}, column {column}{name}"


class Dataset(Data):
    """Checked data. Iterating gives `Rows` in one dtype on one device."""

    def __init__(
        self,
        source: Source,
        unsupported: Callable[[Tensor], tuple[Tensor, str] | None],
        placement: tuple[torch.dtype, torch.device] | None,
        plan: Plan,
    ) -> None:
        self.source, self.plan = source, plan
        self._kept: list[Rows] | None = None
        found = self._check(unsupported)
        self.dtype, self.device = placement or found
        self._keep_if_cheap()
        self._measure(narrowed=self.dtype == torch.float32 and found[0] == torch.float64)

    def _check(
        self, unsupported: Callable[[Tensor], tuple[Tensor, str] | None]
    ) -> tuple[torch.dtype, torch.device]:
        """Count the rows and refuse bad ones. Returns the dtype and device that suit them."""
        self.n_rows, self.n_weighted, self.n = 0, 0, 0.0
        dtype, device = torch.float32, torch.device("cpu")
        for x, weight in self.source.pieces():
            x, device = x.detach(), x.device
            if x.is_floating_point():
                dtype = torch.promote_types(dtype, x.dtype)
                if not x.sum().isfinite() and not (finite := x.isfinite()).all():
                    place = self.source.locate(x, ~finite, self.n_rows)
                    raise ValueError(f"{place}. Drop that row, or fill in a finite value.")
            else:
                exact = x.element_size() <= 2 or x.abs().max() <= 1 << 24
                suited = torch.get_default_dtype() if exact else torch.float64
                dtype = torch.promote_types(dtype, suited)
            if (outside := unsupported(x)) and outside[0].any():
                raise ValueError(f"{self.source.locate(x, outside[0], self.n_rows)}. {outside[1]}")
            if weight is not None and (bad := ~(weight.isfinite() & (weight >= 0))).any():
                row = int(bad.nonzero()[0])
                raise ValueError(
                    f"sample_weight is {weight[row].item():g} at row {self.n_rows + row}. Weights "
                    "are frequencies: make them finite and not negative."
                )
            self.n_rows += len(x)
            self.n_weighted += len(x) if weight is None else int(weight.count_nonzero())
            self.n += len(x) if weight is None else float(weight.detach().double().sum())
        if not self.n_rows:
            raise ValueError("The data has no rows. A fit needs at least one.")
        if not self.n_weighted:
            raise ValueError("Every sample_weight is zero. Give some rows a positive weight.")
        return dtype, device

    def _keep_if_cheap(self) -> None:
        """Keep the blocks of data that is in memory, if they are views of it or small."""
        if not isinstance(self.source.batches, list | tuple):
            return
        (x, weight), *others = self.source
        if not others and (isinstance(x, Tensor) or (x.flags.c_contiguous and x.flags.writeable)):
            # A view of the first row tells the dtype without converting the rest.
            head = to_tensor(x[:1])
            ready = head.dtype == self.dtype or (head.is_cuda and head.dtype in _HALF)
            dense = not isinstance(x, Tensor) or x.is_contiguous()
            if (
                ready
                and dense
                and head.device == self.device
                and (weight is None or 8 * self.n_rows <= _KEPT_BYTES)
            ):
                whole = Rows(to_tensor(x).detach(), self._convert_weight(weight), self.plan)
                starts = range(0, self.n_rows, _VIEWED_ROWS)
                self._kept = [whole[start : start + _VIEWED_ROWS] for start in starts]
                return
        if self.n_rows * (self.source.n_features * self.dtype.itemsize + 8) <= _KEPT_BYTES:
            self._kept = list(self)

    def _convert_weight(self, weight: Array | None) -> Tensor | None:
        if weight is None:
            return None
        return to_tensor(weight).detach().to(self.device, torch.float64, copy=True)

    def _measure(self, narrowed: bool) -> None:
        spaced = self._take(self._spaced(SPREAD_ROWS))
        self.spread = column_spread(spaced)
        if narrowed or (self.n_weighted > SPREAD_ROWS and not self.spread.all()):
            low, high = self._range()
            self.spread = self.spread.where(self.spread > 0, 0.45 * (high - low))
            if narrowed:
                self._refuse_unresolved(spaced.x, low, high)

    def _spaced(self, count: int) -> Tensor:
        """Positions across all rows, at golden-ratio steps that no period in the data matches."""
        if self.n_weighted <= count:
            return torch.arange(self.n_weighted, device="cpu")
        steps = torch.arange(count, dtype=torch.float64, device="cpu") * (math.sqrt(5) - 1) / 2
        return (steps.frac() * self.n_weighted).long().unique()

    def _range(self) -> tuple[Tensor, Tensor]:
        """Each column's extremes over the rows of positive weight, before any rounding."""
        low = self.spread.new_full(self.spread.shape, torch.inf)
        high = -low
        for x, weight in self.source.pieces():
            if len(x := x.detach() if weight is None else x.detach()[(weight > 0).to(x.device)]):
                low, high = low.minimum(x.amin(0).to(low)), high.maximum(x.amax(0).to(low))
        return low, high

    def _refuse_unresolved(self, x: Tensor, low: Tensor, high: Tensor) -> None:
        limits = torch.finfo(torch.float32)
        grid = x.double().abs().amin(0).clamp_min(limits.tiny) * limits.eps
        lost = (high > low) & (self.spread < 4 * grid)
        lost |= torch.maximum(-low, high) > limits.max
        if lost.any():
            column = int(lost.nonzero()[0])
            raise ValueError(
                f"The model is float32, which cannot resolve column {column} of this data, from "
                f"{low[column].item()!r} to {high[column].item()!r}. Call model.double(), or "
                "centre and scale the column."
            )

    @property
    def resident(self) -> bool:
        """Whether every pass reads the same tensors."""
        return self._kept is not None

    def __iter__(self) -> Iterator[Rows]:
        return self._read() if self._kept is None else iter(self._kept)

    def _read(self) -> Iterator[Rows]:
        """Convert the pieces, joining small ones so that batching does not set the speed."""
        waiting: list[Rows] = []
        numbers = n_rows = 0
        for x, weight in self.source.pieces():
            x = x.detach().to(self.device).to(self.dtype).contiguous()
            rows = Rows(x, self._convert_weight(weight), self.plan)
            numbers, n_rows = numbers + x.numel(), n_rows + len(x)
            if numbers >= _COPIED_NUMBERS // 2:
                yield Rows.join([*waiting, rows])
                waiting, numbers = [], 0
            else:
                waiting.append(Rows.join([rows, rows[:0]]))  # a copy: a loader may reuse its buffer
        if waiting:
            yield Rows.join(waiting)
        if n_rows != self.n_rows:
            raise ValueError(
                f"The data gave {self.n_rows} rows on its first pass and {n_rows} on a later one. "
                "A fit needs the same rows on every pass."
            )

    def _take(self, positions: Tensor) -> Rows:
        """The rows at sorted positions among those of positive weight."""
        parts, seen = [], 0
        for rows in self:
            live = None if rows.weight is None else rows.weight.nonzero()[:, 0]
            count = len(rows) if live is None else len(live)
            here = (positions[(positions >= seen) & (positions < seen + count)] - seen).to(
                self.device
            )
            parts.append(rows[here if live is None else live[here]])
            seen += count
        taken = Rows.join(parts)
        return Rows(taken.x.to(self.dtype), taken.weight, self.plan)

    def sample(self, size: int, generator: torch.Generator) -> Rows:
        """Up to `size` rows of positive weight, drawn evenly from the whole data."""
        size = min(size, self.n_weighted)
        # One draw from each of `size` equal stretches: no repeats, and no memory of order n.
        edges = torch.arange(size + 1, device="cpu") * self.n_weighted // size
        draws = torch.rand(size, generator=generator, dtype=torch.float64, device="cpu")
        return self._take(edges[:-1] + (draws * edges.diff()).long())
