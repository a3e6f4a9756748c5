"""Imputation across listed components, whose own best guesses cannot always be averaged.

A category's comes from the average of the probabilities, and an angle's from that of the mean
vectors. So those are averaged first, over all the families that describe a column.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Categorical, Uniform, VonMises

from ..data import Rows
from ..families import PointMass
from ..families.base import average
from ..families.torch_classes import construct
from .alternatives import Alternatives
from .mixture import Mixture
from .product import Product

__all__ = ["best_guess"]


class _Part(NamedTuple):
    """A model of some columns, its view of the rows, and their weights `(*batch, n)`."""

    model: Any
    rows: Rows
    weights: Tensor
    columns: list[int]

    def is_a(self, *kinds: type) -> bool:
        return issubclass(getattr(self.model, "torch_class", None) or type(self.model), kinds)

    def distribution(self) -> Any:
        raws = self.model.raws(self.rows.given)
        return construct(self.model.torch_class, self.model.torch_arguments(**raws))

    def point(self) -> Tensor:
        return self.model.raws()["value"]


def _parts(model: Any, rows: Rows, weights: Tensor, columns: list[int]) -> Iterator[_Part]:
    if isinstance(model, Alternatives):
        for part, own in zip(model, weights.unbind(-2)):
            yield from _parts(part, rows, own, columns)
    elif isinstance(model, Mixture):
        weights = model.responsibilities(rows) * weights.unsqueeze(-2)
        yield from _parts(model.components, model.below(rows), weights, columns)
    elif isinstance(model, Product):
        for i, (part, places) in enumerate(zip(model.parts, model.columns)):
            yield from _parts(part, model.view(i, rows), weights, [columns[j] for j in places])
    else:
        yield _Part(model, rows, weights, columns)


def _columns_of(parts: list[_Part], kind: type, *beside: type) -> list[int]:
    """Those that a family of this kind describes, and otherwise only families of those kinds."""
    own = {j for part in parts if part.is_a(kind) for j in part.columns}
    return sorted(own - {j for part in parts if not part.is_a(kind, *beside) for j in part.columns})


def _mean(part: _Part, axes: int) -> Tensor:
    if not part.is_a(Categorical):
        return part.model.fill(part.rows, part.weights, axes)
    probs = part.distribution().probs
    return average(probs @ torch.arange(probs.shape[-1]).to(probs), part.weights, axes)


def _probabilities(part: _Part, values: Tensor) -> Tensor:
    if part.is_a(PointMass):
        return (part.point().unsqueeze(-1) == values).double()
    probs = part.distribution().probs
    return torch.constant_pad_nd(probs, (0, len(values) - probs.shape[-1]))


def _mean_vector(part: _Part) -> Tensor:
    """E sin x and E cos x, on a new last axis."""
    length: Tensor | float
    if part.is_a(PointMass):
        angle, length = part.point(), 1.0
    elif part.is_a(Uniform):
        arc = part.distribution()
        angle, length = arc.mean, ((arc.high - arc.low) / (2 * torch.pi)).sinc()
    else:
        one = part.distribution()
        angle, kappa = one.loc, one.concentration
        length = torch.special.i1e(kappa) / torch.special.i0e(kappa)
    return torch.stack([length * angle.sin(), length * angle.cos()], -1)


def best_guess(model: Alternatives, rows: Rows, weights: Tensor, axes: int) -> Tensor:
    """`fill`, for `axes` that leave out the axis of the list."""
    every = list(range(model.n_features))
    parts, shape = list(_parts(model, rows, weights, every)), (*weights.shape[:axes], -1, len(rows))

    def pooled(columns: list[int], mean: Callable[[_Part], Tensor]) -> Tensor:
        """The average of each part's `(*batch[:axes], n, its columns, W)`, in some columns."""
        total = None
        for part in (part for part in parts if not set(columns).isdisjoint(part.columns)):
            weight = part.weights.reshape(shape).sum(-2)[..., None, None]
            own = mean(part).where(weight > 0, 0.0) * weight
            if total is None:
                total = own.new_zeros(*own.shape[:-2], len(every), own.shape[-1])
            total = total.index_add(-2, torch.tensor(part.columns, device=own.device), own)
        assert total is not None
        return total[..., columns, :] / weights.reshape(shape).sum(-2)[..., None, None]

    def over_batch(part: _Part, terms: Tensor) -> Tensor:
        return average(terms.flatten(-2), part.weights, axes).unflatten(-1, terms.shape[-2:])

    guess = pooled(every, lambda part: _mean(part, axes).unsqueeze(-1))[..., 0]
    if columns := _columns_of(parts, VonMises, Uniform, PointMass):
        vectors = pooled(columns, lambda part: over_batch(part, _mean_vector(part)))
        guess[..., columns] = torch.atan2(*vectors.unbind(-1))
    if columns := _columns_of(parts, Categorical, PointMass):
        size = max(p.distribution().probs.shape[-1] for p in parts if p.is_a(Categorical))
        values = torch.arange(size).to(guess)
        for points in (part.point().unique() for part in parts if part.is_a(PointMass)):
            values = torch.cat([values, points[~torch.isin(points, values)]])
        probs = pooled(columns, lambda part: over_batch(part, _probabilities(part, values)))
        peak, modes = probs.max(-1)
        guess[..., columns] = values[modes] + 0 * peak  # NaN for a row of probability 0
    return guess
