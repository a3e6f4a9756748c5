"""Sufficient statistics that add, scale and all-reduce."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .fingerprint import distinct_sample
from .numerics import finite

__all__ = [
    "Bordered",
    "Moments",
    "Residuals",
    "Statistics",
    "add_up",
    "added_by_owner",
    "all_reduce",
    "completed",
    "scaled",
    "tensors_of",
    "with_tensors",
]


def _times(leaf: Any, factor: float | Tensor) -> Any:
    """A factor with axes has one number for each model."""
    if isinstance(leaf, Tensor) and isinstance(factor, Tensor):
        factor = factor.view(factor.shape + (1,) * (leaf.ndim - factor.ndim))
    return leaf * factor


@dataclass(slots=True)
class Moments:
    """Weighted sums of 1, d and d dᵀ, where d = x - origin, in float64.

    `count` is `(*batch,)`; `origin` and `first` are `(*batch, D)`; `second` is `(*batch, D, D)`,
    or its diagonal `(*batch, D)`. An origin near the mean keeps the variance from cancelling. If
    `pooled`, `second` is summed over the last batch axis, as a tied covariance needs it.
    """

    origin: Tensor
    count: Tensor
    first: Tensor
    second: Tensor

    @property
    def full(self) -> bool:
        return self.second.ndim > self.first.ndim

    @property
    def pooled(self) -> bool:
        return self.second.shape[: self.count.ndim] != self.count.shape

    def pool(self) -> Moments:
        second = self.second if self.pooled else self.second.sum(self.count.ndim - 1, keepdim=True)
        return Moments(self.origin, self.count, self.first, second)

    @property
    def squares_count(self) -> Tensor:
        """The count behind each of `squares`, with 1 in place of D."""
        return (self.count.sum(-1, keepdim=True) if self.pooled else self.count).unsqueeze(-1)

    def _less_products(self, second: Tensor, a: Tensor, b: Tensor) -> Tensor:
        if self.pooled:
            return second - ((a.mT @ b).unsqueeze(-3) if self.full else (a * b).sum(-2, True))
        if self.full:
            return torch.addcmul(second, a.unsqueeze(-1), b.unsqueeze(-2), value=-1)
        return torch.addcmul(second, a, b, value=-1)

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
        return self._less_products(self.second, self.first, shift)

    def about(self, origin: Tensor) -> Moments:
        """The same moments about another origin."""
        shift = origin - self.origin
        first = self.first - self.count[..., None] * shift
        moved = Moments(
            origin, self.count, first, self._less_products(self.scatter(shift), shift, first)
        )
        # Round up by what may have cancelled, so that a variance is never understated.
        moved.squares.add_((self.squares - moved.squares).clamp_min(0), alpha=1e-14)
        return moved

    def __add__(self, other: Moments) -> Moments:
        # The merged mean, because either origin may be far from the other's rows.
        count = self.count + other.count
        offset = self.first + other.first + self.count[..., None] * (self.origin - other.origin)
        origin = other.origin + finite(offset / count[..., None])
        a, b = self.about(origin), other.about(origin)
        a, b = (a, b) if a.pooled == b.pooled else (a.pool(), b.pool())
        return Moments(origin, count, a.first + b.first, a.second + b.second)

    def __mul__(self, factor: float | Tensor) -> Moments:
        return Moments(
            self.origin, *(_times(t, factor) for t in (self.count, self.first, self.second))
        )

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
        return type(self)(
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
        return type(self)(inputs, outputs, cross)

    def __add__(self, other: Bordered) -> Bordered:
        inputs, outputs = self.inputs + other.inputs, self.outputs + other.outputs
        a, b = (part.about(inputs.origin, outputs.origin).cross for part in (self, other))
        return type(self)(inputs, outputs, a + b)

    def __mul__(self, factor: float | Tensor) -> Bordered:
        return type(self)(self.inputs * factor, self.outputs * factor, _times(self.cross, factor))


class Residuals(Bordered):
    """With the present regression's residuals as the outputs, whose scatter does not cancel.

    They hold only while its weights stay as they are, so they never leave a fit's iteration.
    """


def _merged(samples: list[Tensor]) -> Tensor:
    return distinct_sample(torch.cat(samples), len(samples[0])) if samples[1:] else samples[0]


def _combine(function: Callable[..., Any], *trees: Any) -> Any:
    """Apply `function` to the matching leaves (tensors or `Moments`) of nested tuples."""
    if isinstance(trees[0], Statistics):
        samples = [tree.sample for tree in trees if tree.sample is not None]
        sample = _merged(samples) if samples else None
        return Statistics(*_combine(function, *(tree._tree() for tree in trees)), sample)  # type: ignore[call-arg]
    if isinstance(trees[0], tuple):
        return tuple(_combine(function, *branches) for branches in zip(*trees, strict=True))
    return function(*trees)


def _map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    return _combine(
        lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf.map(function), tree
    )


def tensors_of(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    _map_tensors(lambda tensor: (found.append(tensor), tensor)[1], tree)  # type: ignore[func-returns-value]
    return found


def with_tensors(tree: Any, tensors: Iterable[Tensor]) -> Any:
    """A tree of the same form, from tensors in the order of `tensors_of`."""
    remaining = iter(tensors)
    return _map_tensors(lambda _: next(remaining), tree)


def _moments_of(tree: Any) -> list[Moments]:
    found: list[Moments] = []
    _about(tree, lambda moments: (found.append(moments), moments.origin)[1], move=False)  # type: ignore[func-returns-value]
    return found


def _about(tree: Any, origin_for: Callable[[Moments], Tensor], move: bool = True) -> Any:
    def moved(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf
        parts = (leaf.inputs, leaf.outputs) if isinstance(leaf, Bordered) else (leaf,)
        origins = [origin_for(part) for part in parts]
        return leaf.about(*origins) if move else leaf

    return _combine(moved, tree)


def _placed_at(tree: Any, origins: list[Tensor]) -> Any:
    """Put back origins that were added along with the sums."""
    for moments, origin in zip(_moments_of(tree), origins):
        moments.origin = origin
    return tree


def added_by_owner(tree: Any, owner: Tensor, first: Tensor) -> Any:
    """Add along the first axis. Entry i goes to `owner[i]`, whose first entry is in `first`."""
    origins = [moments.origin[first] for moments in _moments_of(tree)]
    tree = _about(tree, lambda moments: moments.origin[first[owner]])
    return _placed_at(
        _map_tensors(lambda t: t.new_zeros(len(first), *t.shape[1:]).index_add(0, owner, t), tree),
        origins,
    )


def all_reduce(tree: Any, group: Any, origins: list[Tensor] | None = None) -> Any:
    """The sum over ranks. Moments need a common origin, which takes a second all-reduce.

    A list of `origins` spares that after its first use, by holding the last sum's means.
    """

    def total(tree: Any) -> Any:
        tensors = tensors_of(tree)
        flat = torch.cat([tensor.detach().double().flatten() for tensor in tensors])
        torch.distributed.all_reduce(flat, group=group)
        parts = flat.split([tensor.numel() for tensor in tensors])
        return with_tensors(
            tree, (part.view(t.shape).to(t.dtype) for part, t in zip(parts, tensors))
        )

    origins = [] if origins is None else origins
    if not origins and (own := _moments_of(tree)):
        sums = total(tuple((m.count[..., None] * m.mean(), m.count[..., None]) for m in own))
        origins += [finite(first / count) for first, count in sums]
    remaining = iter(origins)
    tree = _placed_at(total(_about(tree, lambda _: next(remaining))), origins)
    origins[:] = [moments.mean() for moments in _moments_of(tree)]
    if isinstance(tree, Statistics) and tree.sample is not None:
        samples = [tree.sample.clone() for _ in range(torch.distributed.get_world_size(group))]
        torch.distributed.all_gather(samples, tree.sample, group)
        tree.sample = _merged(samples)
    return tree


def completed(expected: Any, seen: Any) -> Any:
    """Expected statistics, in which a function stands for one that depends on what was seen."""
    return _combine(lambda own, like: own(like) if callable(own) else own, expected, seen)


def scaled(tree: Any, factor: float | Tensor) -> Any:
    return _combine(lambda leaf: _times(leaf, factor), tree)


def add_up(trees: Iterable[Any]) -> Any:
    """The leafwise sum of one or more nested tuples."""
    return functools.reduce(functools.partial(_combine, operator.add), trees)


@dataclass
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
        sample: for `Shrinkage`, which needs the spread itself: a few of the rows, which are the
            same however the data was cut into batches.
    """

    log_likelihood: Tensor
    n: Tensor
    sharpness: Tensor
    sums: Any
    sample: Tensor | None = None

    def _tree(self) -> tuple[Any, ...]:
        return self.log_likelihood, self.n, self.sharpness, self.sums

    def __add__(self, other: Statistics) -> Statistics:
        return add_up([self, other])

    def __radd__(self, other: int) -> Statistics:
        return self if other == 0 else NotImplemented

    def __mul__(self, factor: float | Tensor) -> Statistics:
        return scaled(self, factor)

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

        chosen = Statistics(*_combine(choose, self._tree(), other._tree()))
        if self.sample is not None and other.sample is not None:
            chosen.sample = choose(self.sample, other.sample)
        return chosen

    def all_reduce(self, process_group: Any = None) -> Statistics:
        """The sum over the ranks of a `torch.distributed` group, the same on each."""
        return all_reduce(self, process_group)

    def tensors(self) -> list[Tensor]:
        return tensors_of(self)

    def with_tensors(self, tensors: Iterable[Tensor]) -> Statistics:
        """Others of the same form and on the same device."""
        return with_tensors(self, (tensor.to(self.n.device) for tensor in tensors))
