"""Sufficient statistics that add, scale and all-reduce."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .numerics import finite

__all__ = ["Bordered", "Moments", "Statistics", "add_up", "completed", "scaled"]


@dataclass(slots=True)
class Moments:
    """Weighted sums of 1, d and d dᵀ, where d = x - origin, in float64.

    `count` is `(*batch,)`; `origin` and `first` are `(*batch, D)`; `second` is `(*batch, D, D)`,
    or its diagonal `(*batch, D)`. An origin near the mean keeps the variance from cancelling.
    """

    origin: Tensor
    count: Tensor
    first: Tensor
    second: Tensor

    @property
    def full(self) -> bool:
        return self.second.ndim > self.first.ndim

    @property
    def squares(self) -> Tensor:
        """The diagonal of `second`."""
        return self.second.diagonal(dim1=-2, dim2=-1) if self.full else self.second

    def map(self, function: Callable[..., Tensor], *others: Moments) -> Moments:
        """Apply a function to each field, and to the same field of the others."""
        fields = ((m.origin, m.count, m.first, m.second) for m in (self, *others))
        return Moments(*(function(*tensors) for tensors in zip(*fields)))

    def scatter(self, shift: Tensor) -> Tensor:
        """The second moments about the mean, which lies at `origin + shift`."""
        if self.full:
            return torch.addcmul(self.second, self.first[..., None], shift[..., None, :], value=-1)
        return torch.addcmul(self.second, self.first, shift, value=-1)

    def about(self, origin: Tensor) -> Moments:
        """The same moments about another origin."""
        shift = origin - self.origin
        first = self.first - self.count[..., None] * shift
        back = shift[..., None] * first[..., None, :] if self.full else shift * first
        moved = Moments(origin, self.count, first, self.scatter(shift) - back)
        # Round up by what may have cancelled, so that a variance is never understated.
        moved.squares.add_((self.squares - moved.squares).clamp_min(0), alpha=1e-14)
        return moved

    def __add__(self, other: Moments) -> Moments:
        # The merged mean, because either origin may be far from the other's rows.
        count = self.count + other.count
        offset = self.first + other.first + self.count[..., None] * (self.origin - other.origin)
        origin = other.origin + finite(offset / count[..., None])
        a, b = self.about(origin), other.about(origin)
        return Moments(origin, count, a.first + b.first, a.second + b.second)

    def __mul__(self, factor: float | Tensor) -> Moments:
        return Moments(self.origin, self.count * factor, self.first * factor, self.second * factor)

    def reduced(self, total: Callable[[Tensor], Tensor]) -> Moments:
        """The sum over ranks, where `total` adds one tensor over them."""
        count = self.count[..., None]
        shared = self.about(finite(total(count * self.origin) / total(count)))
        return Moments(shared.origin, *map(total, (shared.count, shared.first, shared.second)))

    def mean(self) -> Tensor:
        """The origin where the count is 0."""
        return self.origin + finite(self.first / self.count[..., None])

    @staticmethod
    def of(deviations: Tensor, weights: Tensor, origin: Tensor, full: bool) -> Moments:
        """From rows less the origin, `(*batch, D, n)`, and their weights `(*batch, n)`."""
        weighted = deviations * weights.unsqueeze(-2)
        first = weighted.sum(-1)
        second = weighted @ deviations.mT if full else (weighted * deviations).sum(-1)
        return Moments(origin.expand_as(first), weights.sum(-1), first, second)


@dataclass(slots=True)
class Bordered:
    """A regression's sums: of its inputs, its outputs, and their products `(*batch, D, G)`."""

    inputs: Moments
    outputs: Moments
    cross: Tensor

    def map(self, function: Callable[..., Tensor], *others: Bordered) -> Bordered:
        return Bordered(
            self.inputs.map(function, *(other.inputs for other in others)),
            self.outputs.map(function, *(other.outputs for other in others)),
            function(self.cross, *(other.cross for other in others)),
        )

    def about(self, of_inputs: Tensor, of_outputs: Tensor) -> Bordered:
        inputs, outputs = self.inputs.about(of_inputs), self.outputs.about(of_outputs)
        cross = (
            self.cross
            - self.outputs.first[..., None] * (of_inputs - self.inputs.origin)[..., None, :]
        )
        cross = cross - (of_outputs - self.outputs.origin)[..., None] * inputs.first[..., None, :]
        return Bordered(inputs, outputs, cross)

    def __add__(self, other: Bordered) -> Bordered:
        inputs, outputs = self.inputs + other.inputs, self.outputs + other.outputs
        a, b = (part.about(inputs.origin, outputs.origin).cross for part in (self, other))
        return Bordered(inputs, outputs, a + b)

    def __mul__(self, factor: float | Tensor) -> Bordered:
        return Bordered(self.inputs * factor, self.outputs * factor, self.cross * factor)

    def reduced(self, total: Callable[[Tensor], Tensor]) -> Bordered:
        inputs, outputs = self.inputs.reduced(total), self.outputs.reduced(total)
        return Bordered(inputs, outputs, total(self.about(inputs.origin, outputs.origin).cross))


def _combine(function: Callable[..., Any], *trees: Any) -> Any:
    """Apply `function` to the matching leaves (tensors or `Moments`) of nested tuples."""
    if isinstance(trees[0], tuple):
        return tuple(_combine(function, *branches) for branches in zip(*trees, strict=True))
    return function(*trees)


def completed(expected: Any, seen: Any) -> Any:
    """Expected statistics, in which a function stands for one that depends on what was seen."""
    return _combine(lambda own, like: own(like) if callable(own) else own, expected, seen)


def scaled(tree: Any, factor: float | Tensor) -> Any:
    return _combine(lambda leaf: leaf * factor, tree)


def add_up(trees: Iterable[Any]) -> Any:
    """The leafwise sum of one or more nested tuples."""
    return functools.reduce(functools.partial(_combine, operator.add), trees)


@dataclass(slots=True)
class Statistics:
    """What `Model.e_step` returns and `Model.m_step` takes.

    Statistics of separate rows add (`a + b`, `sum`), and scaling them (`0.9 * a`) scales the
    rows' weights. They stay valid when the parameters change.

    Attributes:
        log_likelihood: the weighted total at the parameters of the E-step, `(*batch_shape,)`.
        n: the sum of the weights.
        sharpness: n over each column's spread, or 0 where that is unknown. It places the
            variance floor, in a form that adds.
        sums: the families' own statistics, nested as the model is.
    """

    log_likelihood: Tensor
    n: Tensor
    sharpness: Tensor
    sums: Any

    def _tree(self) -> tuple[Any, ...]:
        return self.log_likelihood, self.n, self.sharpness, self.sums

    def __add__(self, other: Statistics) -> Statistics:
        return Statistics(*add_up([self._tree(), other._tree()]))

    def __radd__(self, other: int) -> Statistics:
        return self if other == 0 else NotImplemented

    def __mul__(self, factor: float | Tensor) -> Statistics:
        return Statistics(*scaled(self._tree(), factor))

    __rmul__ = __mul__

    def spread(self) -> Tensor:
        """Each column's units, or 0 where they are unknown."""
        return (self.n / self.sharpness).where(self.sharpness > 0, 0.0)

    def usable(self) -> Tensor:
        """False if a row was NaN, infinite or of probability 0, or the weights were."""
        return self.log_likelihood.isfinite().all() & (self.n >= 0)

    def unless(self, condition: Tensor, other: Statistics) -> Statistics:
        """`other` if the condition holds, without reading it from the device."""

        def choose(own: Any, theirs: Any) -> Any:
            return (
                theirs.where(condition, own) if isinstance(own, Tensor) else own.map(choose, theirs)
            )

        return Statistics(*_combine(choose, self._tree(), other._tree()))

    def all_reduce(self, process_group: Any = None) -> Statistics:
        """The sum over the ranks of a `torch.distributed` group, the same on each."""

        def total(tensor: Tensor) -> Tensor:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
            torch.distributed.all_reduce(tensor, group=process_group)
            return tensor

        def reduce(leaf: Any) -> Any:
            return total(leaf) if isinstance(leaf, Tensor) else leaf.reduced(total)

        return Statistics(*_combine(reduce, self._tree()))
