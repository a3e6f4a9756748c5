"""The data of one fit: checked once, then read in blocks as often as needed."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..kernels import Plan
from .arrays import Array, to_tensor
from .batches import Batch
from .checks import Reader, take_census
from .rows import Data, Rows, stretches
from .source import COPIED_NUMBERS, Source
from .spread import SPREAD_ROWS, column_spread

__all__ = ["Dataset"]

# Rows in a block that is only a view.
_VIEWED_ROWS = 1 << 21
# Converted data up to this size is kept between passes.
_KEPT_BYTES = 96 << 20
# Consecutive steps that a sample of sequences takes at a time.
_WINDOW = 128
_HALF = (torch.float16, torch.bfloat16)


class Dataset(Data):
    """Checked data. Iterating gives `Rows` in one dtype on one device."""

    def __init__(
        self,
        source: Source,
        model: Reader,
        placement: tuple[torch.dtype, torch.device] | None,
        plan: Plan,
        whole: bool = True,
    ) -> None:
        self.source, self.plan = source, plan
        self._kept: list[Rows] | None = None
        census = take_census(source, model, whole)
        self.n_rows, self.n_weighted, self.n = census[:3]
        self.length = census.n_rows / (census.n_sequences or census.n_rows)
        self.dtype, self.device = placement or (census.dtype, census.device)
        self._keep_if_cheap()
        spaced = self.spaced(SPREAD_ROWS)
        self.spread = self._spread(spaced, model.measured)
        if self.dtype == torch.float32 and census.dtype == torch.float64:
            self._refuse_unresolved(spaced)

    def _cost(self, array: Array | None, dtype: torch.dtype | None) -> int:
        """The bytes that keeping one field in `dtype` would take; 0 for a view."""
        if array is None:
            return 0
        # A view of the first row tells the dtype without converting the rest.
        head = to_tensor(array[:1])
        if isinstance(array, Tensor):
            dense = array.is_contiguous() or dtype is None
        else:
            dense = array.flags.c_contiguous and array.flags.writeable
        ready = dtype in (None, head.dtype) or (head.is_cuda and head.dtype in _HALF)
        if dense and ready and head.device == self.device:
            return 0
        return self.n_rows * head.numel() * (dtype or head.dtype).itemsize

    def _keep_if_cheap(self) -> None:
        """Keep the blocks of data that is in memory, if they are views of it or small."""
        if not isinstance(self.source.batches, list | tuple):
            return
        batch, *others = self.source
        costs = list(map(self._cost, batch, (self.dtype, torch.float64, None, torch.float64)))
        if not others and sum(costs) <= _KEPT_BYTES:
            tensors = batch.map(lambda array: to_tensor(array).detach())
            whole = self._convert(tensors, self.dtype if costs[0] else tensors.x.dtype)
            self._kept = [whole[part] for part in stretches(self.n_rows, _VIEWED_ROWS, whole.step)]
        elif self.n_rows * (batch.width * self.dtype.itemsize + 8) <= _KEPT_BYTES:
            self._kept = list(self)
        for rows in self._kept or ():
            rows.memo = {}

    def _convert(self, piece: Batch, dtype: torch.dtype) -> Rows:
        rows = piece.on(self.device, self.plan)
        return rows.but(x=rows.x.to(dtype).contiguous())

    def take(self, positions: Tensor) -> Rows:
        rows = super().take(positions)
        return rows.but(x=rows.x.to(self.dtype), memo={})

    def _spread(self, spaced: Rows, measured: Callable[[Tensor], Tensor]) -> Tensor:
        spread = column_spread(spaced, measured)
        if self.n_weighted > SPREAD_ROWS and not spread.all():
            low, high = self._range(lambda x: measured(x.to(self.device).to(self.dtype)))
            spread = spread.where(spread > 0, (0.45 * (high - low)).clamp_min(0))
        return spread

    def _range(self, function: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """Each column's finite extremes over the rows of positive weight."""
        low = torch.full((1,), torch.inf, dtype=torch.float64, device=self.device)
        high = -low
        for x, weight, *_ in self.source.pieces():
            if len(x := function(x if weight is None else x[(weight > 0).to(x.device)])):
                least = most = x
                if not x.sum().isfinite():
                    least, most = (x.nan_to_num(*[edge] * 3) for edge in (torch.inf, -torch.inf))
                low, high = low.minimum(least.amin(0).to(low)), high.maximum(most.amax(0).to(low))
        return low, high

    def _refuse_unresolved(self, spaced: Rows) -> None:
        limits, (low, high) = torch.finfo(torch.float32), self._range(lambda x: x)
        spread = column_spread(spaced)
        spread = spread.where(spread > 0, 0.45 * (high - low))
        nearest = spaced.x.double().abs().nan_to_num(torch.inf).amin(0)
        nearest = nearest.minimum(torch.maximum(-low, high))
        lost = (high > low) & (spread < 4 * nearest.clamp_min(limits.tiny) * limits.eps)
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
        for piece in self.source.pieces():
            rows = self._convert(piece, self.dtype)
            numbers, n_rows = numbers + len(rows) * piece.width, n_rows + len(rows)
            if numbers >= COPIED_NUMBERS // 2:
                yield Rows.join([*waiting, rows])
                waiting, numbers = [], 0
            else:
                waiting.append(rows.map(Tensor.clone))  # a loader may reuse its buffer
        if waiting:
            yield Rows.join(waiting)
        if n_rows != self.n_rows:
            raise ValueError(
                f"The data gave {self.n_rows} rows on its first pass and {n_rows} on a later one. "
                "A fit needs the same rows on every pass."
            )

    def sample(self, size: int, generator: torch.Generator) -> Rows:
        """Up to `size` rows of positive weight, drawn evenly from the whole data."""
        size = min(size, self.n_weighted)
        window = 1 if self.length == 1 or size == self.n_weighted else min(_WINDOW, size)
        # One draw from each of many equal stretches: no repeats, and no memory of order n.
        edges = torch.arange(size // window + 1, device="cpu") * self.n_weighted // (size // window)
        draws = torch.rand(size // window, generator=generator, dtype=torch.float64, device="cpu")
        first = edges[:-1] + (draws * (edges.diff() - window + 1)).long()
        return self.take((first[:, None] + torch.arange(window, device="cpu")).flatten())
