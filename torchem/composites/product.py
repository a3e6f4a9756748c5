"""Independent groups of columns."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from ..data import Rows
from ..families.arguments import Shape
from ..kernels import Fused, FusedSum
from ..model import Model, as_columns
from ..parameters import Device
from .base import Composite, assemble

__all__ = ["Product"]


class Product(Composite):
    """One model for each group of columns, such as those of a table of mixed types.

    The parts take the columns in order, unless `columns` lists each part's own.

    >>> import torchem as te
    >>> table = Product([te.Bernoulli(probs=0.5), te.Poisson(rate=[1.0, 1.0])])
    >>> round(table([1, 0, 0]).item(), 4), list(table.named_slots())
    (-2.6931, ['parts.0.probs', 'parts.1.rate'])
    """

    def __init__(
        self,
        parts: Sequence[Model],
        *,
        columns: Sequence[Any] | None = None,
        batch_shape: Shape = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        parts, batch = assemble(list(parts), batch_shape, dtype, device)
        sizes = [part.n_features for part in parts]
        if columns is None:
            columns = [slice(end - size, end) for size, end in zip(sizes, accumulate(sizes))]
        self.columns = [as_columns(own, sum(sizes)) for own in columns]
        if list(map(len, self.columns)) != sizes or len(set().union(*self.columns)) < sum(sizes):
            raise ValueError(f"columns must give the parts {sizes} columns, and each to one part.")
        self.parts: Any = nn.ModuleList(parts)
        self._describe(sum(sizes), batch)

    def named_parts(self) -> dict[str, Model]:
        return {f"parts.{index}": part for index, part in enumerate(self.parts)}

    def _select(self, index: int, x: Tensor) -> Tensor:
        own = self.columns[index]
        consecutive = own == list(range(own[0], own[0] + len(own)))
        return x[:, own[0] : own[0] + len(own)] if consecutive else x[:, own]

    def own_x(self, index: int, x: Tensor) -> Tensor:
        return self._select(index, x).contiguous()

    def glance(self, index: int, rows: Rows) -> Rows:
        key = self.token, "glance", index
        return rows.remember(key, lambda: rows.but(x=self._select(index, rows.x)))

    def fuses(self, rows: Rows) -> bool:
        flat = rows.plan.backend != "triton" and not any(isinstance(p, Product) for p in self.parts)
        return (
            flat
            and self.n_latent == 1
            and all(part.fuses(self.glance(i, rows)) for i, part in self._indexed())
        )

    def fuse(self, rows: Rows, log_weights: Tensor | None = None) -> Fused | None:
        parts: list[Any] = [
            part.fuse(self.view(i, rows), None if i else log_weights) for i, part in self._indexed()
        ]
        return None if any(part is None for part in parts) else FusedSum(parts)

    def _joined(self, pieces: list[Tensor]) -> Tensor:
        """The parts' columns, on the last axis, back in order."""
        places = [column for own in self.columns for column in own]
        return torch.cat(pieces, -1)[..., sorted(range(len(places)), key=places.__getitem__)]

    def generate(
        self, index: Tensor, generator: torch.Generator | None, given: Tensor | None
    ) -> Tensor:
        return self._joined(
            [part.generate(index, generator, given).double() for part in self.parts]
        )

    def fill(self, rows: Rows, shares: Tensor, axes: int) -> Tensor:
        return self._joined(
            [part.fill(self.view(i, rows), shares, axes) for i, part in self._indexed()]
        )

    def narrow(self, columns: list[int], known: Rows | None) -> None:
        kept, places = [], []
        for (index, part), own in zip(self._indexed(), self.columns):
            wanted = [j for j, column in enumerate(own) if column in columns]
            if wanted:
                if len(wanted) < len(own):
                    part.narrow(wanted, known and self.view(index, known))
                kept.append(part)
                places.append([columns.index(own[j]) for j in wanted])
        self.parts, self.columns = nn.ModuleList(kept), places
        self._describe(len(columns), self.batch_shape)

    def unsupported(self, x: Tensor) -> tuple[Tensor, str] | None:
        for (index, part), own in zip(self._indexed(), self.columns):
            if (found := part.unsupported(self.own_x(index, x))) and found[0].any():
                bad = torch.zeros_like(x, dtype=torch.bool)
                bad[:, own] = found[0]
                return bad, found[1]
        return None

    def tolerates(self, x: Tensor) -> Tensor:
        return self._joined([part.tolerates(self.own_x(i, x)) for i, part in self._indexed()])
