"""The data of one fit: checked once, then read in blocks as often as needed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from ..kernels import Plan
from ..numerics import all_finite, dense, finite
from ..ranks import Ranks
from .arrays import Array, to_tensor
from .batches import Batch
from .checks import Census, Reader, refuse_faults, take_census
from .rows import Data, Rows, Tally, stretches
from .source import COPIED_NUMBERS, Source
from .spread import SPREAD_ROWS, column_spread
from .staging import staged

__all__ = ["Dataset"]

# Rows in a block that is only a view.
_VIEWED_ROWS = 1 << 21
# Converted data up to this size is kept between passes.
_KEPT_BYTES = 96 << 20
_HALF = (torch.float16, torch.bfloat16)


def _column_sums(x: Tensor, with_sizes: bool) -> Tensor:
    """Of the finite entries, and `with_sizes` of their absolute values too."""
    if not all_finite(sums := x.sum(0, dtype=torch.float64)):
        sums = (x := finite(x)).sum(0, dtype=torch.float64)
    return torch.stack([sums, x.double().abs().sum(0)]) if with_sizes else sums[None]


class Dataset(Data):
    """Checked data. Iterating gives `Rows` in one dtype on one device.

    With `widens`, the dtype is the placement's or, if that is wider, the data's own.
    """

    def __init__(
        self,
        source: Source,
        model: Reader,
        placement: tuple[torch.dtype, torch.device] | None,
        plan: Plan,
        whole: bool = True,
        ranks: Ranks = Ranks(),  # noqa: B008 (frozen)
        widens: bool = False,
    ) -> None:
        self.source, self.model, self.plan, self.ranks = source, model, plan, ranks
        self._kept: list[Rows] | None = None
        # Whether each pass must give the rows of the first, and that one's column sums.
        self._steady, self._sums = whole and not source.varies, None  # type: bool, Tensor | None
        with ranks.together():
            own = take_census(source, model)
        shards = ranks.gather(own)
        census, self.n_rows = Census.of_all(shards, whole), own.n_rows
        self.n_weighted, self.n = census.n_weighted, census.n
        self.length = census.n_rows / (census.n_sequences or census.n_rows)
        self._before = sum(shard.n_weighted for shard in shards[: ranks.rank])
        # A rank with no rows cannot follow them to a device, so it takes its own of that kind.
        device = own.device if own.n_rows else torch.device(census.device.type)
        self.dtype, self.device = placement or (census.dtype, device)
        if widens:
            self.dtype = torch.promote_types(self.dtype, census.widest)
        self.counts = None if census.counts is None else census.counts.to(self.device)
        if own.n_rows:
            self._keep_if_cheap()
        self.spread_rows = spaced = self.spaced(SPREAD_ROWS)
        if not own.n_rows:  # it still has to add statistics of the right shapes
            self._kept = [spaced[:1].but(weight=spaced[:1].weights() * 0)]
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
            dense = array.flags.c_contiguous
        ready = dtype in (None, head.dtype) or (head.is_cuda and head.dtype in _HALF)
        if dense and ready and head.device == self.device:
            return 0
        return self.n_rows * head.numel() * (dtype or head.dtype).itemsize

    def _keep_if_cheap(self) -> None:
        """Keep the blocks of data that is in memory, if they are views of it or small."""
        if not self.source.is_in_memory:
            return
        batch, *others = self.source
        costs = list(map(self._cost, batch, (self.dtype, torch.float64, None, torch.float64, None)))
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
        return rows.but(x=dense(rows.x, dtype))

    def take(self, positions: Tensor, seen: int = 0) -> Rows:
        rows = super().take(positions, self._before)
        return rows.but(x=rows.x.to(self.dtype), memo={})

    def gathered(self, parts: list[Rows]) -> Rows:
        return (
            super().gathered(parts).map(lambda tensor: tensor.to(self.device)).but(plan=self.plan)
        )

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
        lows, highs = zip(*self.ranks.gather((low.cpu(), high.cpu())))
        return reduce(torch.minimum, lows).to(self.device), reduce(torch.maximum, highs).to(
            self.device
        )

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

    def _checked(self) -> Iterator[Batch]:
        """A loader may give other values on each pass, so those on the host are checked again."""
        before, changes = Tally(), not self.source.is_in_memory
        sums: Any = 0.0
        for piece in self.source.pieces():
            if changes and piece.x.is_cpu:
                refuse_faults(self.source, self.model, piece, before)
                before.add(len(piece.x), piece.step)
                sums = sums + _column_sums(piece.x, self._sums is None) if self._steady else 0.0
            yield piece
        if torch.is_tensor(sums) and before.rows == self.n_rows:
            self._refuse_other_rows(sums)

    def _refuse_other_rows(self, sums: Tensor) -> None:
        """Raise if the column sums differ from the first pass's by more than rounding."""
        self._sums = first = sums if self._sums is None else self._sums
        slack = 1e-9 if self.dtype == torch.float64 else 1e-5
        if ((sums[0] - first[0]).abs() > slack * first[1]).any():
            raise ValueError(
                "The data gave other rows on a later pass than on the first, but a full-batch fit "
                "needs the same ones. For a DataLoader, set drop_last=False, and leave out random "
                "sampling and augmentation; or fit by minibatches, with GEMTrainer.fit(epochs=)."
            )

    def _read(self) -> Iterator[Rows]:
        """Convert the pieces, joining small ones so that batching does not set the speed."""
        waiting: list[Rows] = []
        numbers = n_rows = 0
        for piece in staged(self._checked(), self.device):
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
