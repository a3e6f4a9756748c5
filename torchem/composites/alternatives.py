"""A mixture's components when they are of different kinds."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..data import Rows
from ..families import PointMass, Uniform
from ..model import Model
from .base import Composite

__all__ = ["Alternatives"]


class Alternatives(Composite):
    """Models of the same columns, side by side on a new last batch axis. Index it like a list."""

    def __init__(self, models: Sequence[Model]) -> None:
        super().__init__()
        if len(widths := {model.n_features for model in models}) > 1:
            raise ValueError(f"The components must have the same n_features, not {sorted(widths)}.")
        missing = any(model.takes_gaps for model in models)
        for index, model in enumerate(models):
            if isinstance(model, PointMass | Uniform):  # it has nothing to learn from the gaps
                model.missing |= missing
            self.add_module(str(index), model)
        self._describe(widths.pop(), (*models[0].batch_shape, len(models)))

    def named_parts(self) -> dict[str, Model]:
        return self._modules  # type: ignore[return-value]

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._modules.values())

    def __getitem__(self, index: int) -> Any:
        return list(self)[index]

    def view(self, index: int, rows: Rows) -> Rows:
        return rows

    glance = view

    def own_shares(self, index: int, rows: Rows, shares: Tensor) -> Tensor:
        return shares.select(-2, index)

    def own_count(self, index: int, count: Tensor) -> Tensor:
        return count[..., index]

    def combine(self, rows: Rows, scores: list[Tensor]) -> Tensor:
        scores = [score.double() for score in scores]
        for atom, score in zip(self, list(scores)):
            if isinstance(atom, PointMass):  # a density gives no probability to one point
                taken = score.isfinite() & ~rows.x.isnan().all(-1)
                scores = [
                    s if part.discrete else s.masked_fill(taken, -torch.inf)
                    for part, s in zip(self, scores)
                ]
        return torch.stack(scores, -2)

    def combine_totals(self, totals: list[Tensor]) -> Tensor:
        return torch.stack(totals, -1)

    def log_tails(self, rows: Rows) -> tuple[Tensor, Tensor]:
        lower, upper = zip(*(part.log_tails(rows) for part in self))
        return torch.stack(lower, -2), torch.stack(upper, -2)

    def generate(
        self, index: Tensor, generator: torch.Generator | None, given: Tensor | None
    ) -> Tensor:
        draws = torch.empty(len(index), self.n_features, dtype=torch.float64, device=index.device)
        for which, part in enumerate(self):
            if len(here := (index % len(self) == which).nonzero()[:, 0]):
                own = None if given is None else given[here]
                draws[here] = part.generate(index[here] // len(self), generator, own).double()
        return draws

    def fill(self, rows: Rows, shares: Tensor, axes: int) -> Tensor:
        from .guesses import best_guess  # it imports the composites that hold lists

        if axes == len(self.batch_shape):
            return torch.stack(
                [p.fill(rows, s, axes - 1) for p, s in zip(self, shares.unbind(-2))], -3
            )
        return best_guess(self, rows, shares, axes)

    def narrow(self, columns: list[int], known: Rows | None) -> None:
        for part in self:
            part.narrow(columns, known)
        self.n_features = len(columns)

    def unsupported(self, x: Tensor) -> tuple[Tensor, str] | None:
        found: list[Any] = [part.unsupported(x) for part in self]
        if None in found:
            return None
        nowhere = torch.stack([bad.any(-1, keepdim=True) for bad, _ in found]).all(0)
        return found[-1][0] & nowhere, f"No component supports that row. {found[-1][1]}"

    def tolerates(self, x: Tensor) -> Tensor:
        return torch.stack([part.tolerates(x) for part in self]).all(0)

    def fitted(self) -> list[int]:
        """The components that are not fixed."""
        return [i for i, part in enumerate(self) if not all(slot.fixed for slot in part.find())]

    def unplaced(self) -> list[int]:
        """The components that a start has to find rows for."""
        fresh = (any(slot.is_placeholder for slot in part.find()) for part in self)
        return [i for i, is_fresh in enumerate(fresh) if is_fresh and self[i].centres() is None]

    def admits(self, rows: Rows) -> Tensor:
        """Whether each component could have given each row, `(K, n)`."""
        found = (part.unsupported(rows.x) for part in self)
        everything = torch.ones_like(rows.x[:, 0], dtype=torch.bool)
        return torch.stack([everything if one is None else ~one[0].any(-1) for one in found])

    def embed(self, x: Tensor) -> Tensor:
        return self[next(iter(self.fitted()), 0)].embed(x)

    def centres(self) -> Tensor | None:
        return None  # the components' spaces differ
