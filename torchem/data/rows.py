"""The unit of work that models receive."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..kernels import Plan, chunk_size
from ..memory import leaves_of
from ..ranks import Ranks

__all__ = ["Data", "Rows", "Tally", "spaced_positions", "stretches"]

T = TypeVar("T")

# Consecutive steps that a sample of sequences takes at a time.
_WINDOW = 128


def _offsets(step: Any) -> Tensor:
    breaks = torch.constant_pad_nd(step, (1, 1), -2).diff() != 1
    return breaks.nonzero().view(-1).cpu()


def stretches(n: int, size: int, step: Tensor | None) -> list[slice]:
    """n rows in parts of `size`, each made longer where it would cut a sequence."""
    cuts = [*range(0, n, size), n]
    if step is not None and n > size:
        offsets = _offsets(step)
        cuts = offsets[torch.searchsorted(offsets, offsets.new_tensor(cuts))].unique().tolist()
    return [slice(start, stop) for start, stop in pairwise(cuts)]


@dataclass
class Tally:
    """Names a row by counting the rows and the sequences that came before its block."""

    rows: int = 0
    sequences: int = 0

    def name(self, row: int, step: Tensor | None) -> str:
        if step is None:
            return f"row {self.rows + row}"
        return (
            f"sequence {self.sequences + len(_offsets(step[: row + 1])) - 2}, step {int(step[row])}"
        )

    def add(self, n: int, step: Tensor | None) -> None:
        self.rows += n
        self.sequences += 0 if step is None else len(_offsets(step)) - 1


def spaced_positions(n: int, count: int) -> Tensor:
    """Up to `count` of n positions, at golden-ratio steps that no period in the data matches."""
    if n <= count:
        return torch.arange(n, device="cpu")
    steps = torch.arange(count, dtype=torch.float64, device="cpu") * (5**0.5 - 1) / 2
    return (steps.frac() * n).long().unique()


@dataclass(slots=True)
class Rows:
    """Observations `x`, `(n, n_features)`, on the model's device, and what is aligned with them.

    Attributes:
        given: covariates, `(n, ...)`.
        labels: components `(n,)`, with -1 for unknown, or their plausibilities `(n, K)`.
        groups: the one model of a batch that each row goes to.
        step: for sequences, each row's place in its own. Rows that count on are one sequence, so
            any selection of rows is a valid set of sequences.
        memo: what `remember` has kept; None for rows that are read only once.
    """

    x: Tensor
    weight: Tensor | None = None
    plan: Plan = field(default_factory=Plan)
    given: Tensor | None = None
    labels: Tensor | None = None
    groups: Tensor | None = None
    step: Tensor | None = None
    memo: dict[Hashable, Any] | None = None

    def __len__(self) -> int:
        return self.x.shape[0]

    def fields(self) -> tuple[Tensor | None, ...]:
        return self.x, self.weight, self.given, self.labels, self.groups, self.step

    def _of(self, tensors: Iterable[Any]) -> Rows:
        x, weight, *others = tensors
        return Rows(x, weight, self.plan, *others)

    def map(self, function: Callable[[Tensor], Tensor]) -> Rows:
        return self._of(None if t is None else function(t) for t in self.fields())

    def __getitem__(self, index: slice | Tensor) -> Rows:
        return self.map(lambda tensor: tensor[index])

    def but(self, **changes: Any) -> Rows:
        """The same rows with some fields replaced."""
        rows = self._of(self.fields())
        for name, value in changes.items():
            setattr(rows, name, value)
        return rows

    def remember(self, key: Hashable, compute: Callable[[], T]) -> T:
        """A function of the data alone, kept between passes while the plan has room."""
        if self.memo is None:
            return compute()
        if key in self.memo:
            return self.memo[key]
        with torch.inference_mode(False):  # a later pass may take gradients
            value = compute()
        leaves, home = leaves_of(value), self.x.untyped_storage()
        tensors = (leaf.x if isinstance(leaf, Rows) else leaf for leaf in leaves)
        size = sum(
            t.nbytes for t in tensors if isinstance(t, Tensor) and t.untyped_storage() is not home
        )
        if size <= self.plan.room:
            self.plan.room -= size
            self.memo[key] = value
            for leaf in leaves:
                if isinstance(leaf, Rows):
                    leaf.memo = {}
        return value

    def chunks(self, width: float) -> list[Rows]:
        """Pieces that are small enough for temporaries of `width` numbers a row."""
        if torch.compiler.is_compiling() or (size := chunk_size(self.x, width)) >= len(self):
            return [self]

        def split() -> list[Rows]:
            # One split has a linear backward pass; a slice for each chunk has a quadratic one.
            sizes = [part.stop - part.start for part in stretches(len(self), size, self.step)]
            pieces = ([None] * len(sizes) if t is None else t.split(sizes) for t in self.fields())
            return [self._of(tensors) for tensors in zip(*pieces)]

        return self.remember(size, split)

    def offsets(self) -> Tensor:
        """Where each sequence starts, and then the number of rows, on the host."""
        return self.remember("offsets", lambda: _offsets(self.step))

    def weights(self) -> Tensor:
        """The weights in float64, ones by default."""
        if self.weight is None:
            return self.x.new_ones(self.x.shape[0], dtype=torch.float64)
        return self.weight

    @staticmethod
    def join(parts: list[Rows]) -> Rows:
        if len(parts) == 1:
            return parts[0]
        if any(part.weight is not None for part in parts):
            parts = [part.but(weight=part.weights()) for part in parts]
        columns: Any = zip(*(part.fields() for part in parts))
        return parts[0]._of(None if some[0] is None else torch.cat(some) for some in columns)


@dataclass
class _Viewed:
    blocks: Iterable[Rows]
    view: Callable[[Rows], Rows]

    def __iter__(self) -> Iterator[Rows]:
        return map(self.view, self.blocks)


@dataclass
class Data:
    """Blocks of rows that can be read again and again, with what a fit knows of them.

    Attributes:
        n: the sum of the weights.
        n_weighted: the number of rows of positive weight.
        spread: the units of each column of `Model.measured`, as `column_spread` finds them.
        length: the mean number of steps in a sequence.
        ranks: the processes that each hold some of the blocks. The other fields are of all.
        counts: with groups, each model's part of n.
    """

    blocks: Iterable[Rows]
    n: float
    n_weighted: int
    spread: Tensor
    length: float = 1.0
    ranks: Ranks = field(default_factory=Ranks)
    counts: Tensor | None = None

    @staticmethod
    def of(rows: Rows, spread: Tensor, batch_shape: torch.Size, length: float = 1.0) -> Data:
        """Of rows that all have weight."""
        weights, counts = rows.weights(), None
        if rows.groups is not None:
            counts = rows.groups.long().bincount(weights, batch_shape.numel()).view(batch_shape)
        return Data([rows], float(weights.sum()), len(rows), spread, length, counts=counts)

    def __iter__(self) -> Iterator[Rows]:
        return iter(self.blocks)

    @property
    def row_weight(self) -> float:
        """The weight of one observation: 1, or less where the weights are fractions."""
        return min(1.0, self.n / self.n_weighted)

    def through(self, view: Callable[[Rows], Rows], spread: Tensor) -> Data:
        """The data as a part of a model sees it."""
        return Data(
            _Viewed(self, view),
            self.n,
            self.n_weighted,
            spread,
            self.length,
            self.ranks,
            self.counts,
        )

    def spaced(self, count: int) -> Rows:
        """Up to `count` rows from all over the data, the same on every call."""
        return self.take(spaced_positions(self.n_weighted, count))

    def take(self, positions: Tensor, seen: int = 0) -> Rows:
        """The rows at sorted positions among those of positive weight, after `seen` others."""
        parts = []
        for rows in self:
            live = None if rows.weight is None else rows.weight.nonzero()[:, 0]
            count = len(rows) if live is None else len(live)
            here = positions[(positions >= seen) & (positions < seen + count)] - seen
            here = here.to(rows.x.device)
            parts.append(rows[here if live is None else live[here]])
            seen += count
        taken = self.gathered(parts)
        return taken.but(x=taken.x.to(torch.promote_types(taken.x.dtype, torch.float32)), memo={})

    def gathered(self, parts: list[Rows]) -> Rows:
        """A few rows from each rank, joined on all."""
        if self.ranks.group is None:
            return Rows.join(parts)
        every = self.ranks.gather(
            [part.map(Tensor.cpu) for part in parts if len(part)] or parts[:1]
        )
        return Rows.join([part for own in every for part in own])

    def sample(self, size: int, generator: torch.Generator) -> Rows:
        """Up to `size` rows of positive weight, drawn evenly from the whole data."""
        size = min(size, self.n_weighted)
        window = 1 if self.length == 1 or size == self.n_weighted else min(_WINDOW, size)
        # One draw from each of many equal stretches: no repeats, and no memory of order n.
        edges = torch.arange(size // window + 1, device="cpu") * self.n_weighted // (size // window)
        draws = torch.rand(size // window, generator=generator, dtype=torch.float64, device="cpu")
        first = edges[:-1] + (draws * (edges.diff() - window + 1)).long()
        return self.take((first[:, None] + torch.arange(window, device="cpu")).flatten())
