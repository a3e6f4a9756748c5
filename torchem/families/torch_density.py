"""The density and the support of a class of `torch.distributions`, as functions of raw values."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from ..numerics import all_finite, all_hold, may_hold
from ..parameters import Constraint, Positive
from .torch_classes import base_of, construct, ends_of, method_of
from .traits import Traits, find_traits

__all__ = ["Raws", "TorchDensity"]

# The raw values of each fitted argument.
Raws = dict[str, Tensor]

# Within this, a positive value and its square neither overflow nor round to zero.
_LARGEST_LOG = 340.0
# How far inside an end its limit is sought, relative to the end unless that is 0.
_NEAR_AN_END = (1e-200, 1e-100, 1e-50, 1e-25, 2.0**-50, 2.0**-44)


@dataclass(frozen=True, eq=False)
class TorchDensity:
    """A class and its constants. It holds no fitted value, so each method takes those.

    Attributes:
        kind: the class.
        held: its constant arguments.
        constraints, shapes: of each fitted argument, for one model.
        scalars: the arguments that are one number for a whole vector.
        ordered: the arguments that bound each other, from the least to the greatest.
        joint: whether a row is one event, with a matrix flattened. Otherwise each entry is one.
        side: of a matrix event, or 0.
    """

    kind: type[Distribution]
    held: dict[str, Any]
    constraints: dict[str, Constraint]
    shapes: dict[str, torch.Size]
    scalars: tuple[str, ...]
    ordered: tuple[str, ...]
    joint: bool
    side: int
    discrete: bool

    # From raw values to a distribution.

    def torch_constraint(self, name: str) -> Any:
        """None for an argument that is real or positive."""
        return getattr(self.constraints[name], "constraint", None)

    def is_log(self, name: str) -> bool:
        """Whether all of an argument's raw values are logarithms."""
        own = base_of(self.torch_constraint(name))
        one_sided = hasattr(own, "lower_bound") != hasattr(own, "upper_bound")
        return isinstance(self.constraints[name], Positive) or one_sided

    def is_real(self, name: str) -> bool:
        return self.constraints[name].longest_step == math.inf

    def _values(self, raws: Raws) -> dict[str, Tensor]:
        return {
            name: self.constraints[name].to_value(
                raw.clamp(-_LARGEST_LOG, _LARGEST_LOG) if self.is_log(name) else raw
            )
            for name, raw in raws.items()
        }

    def _with_constants(self, values: dict[str, Tensor]) -> dict[str, Any]:
        device = next(iter(values.values())).device
        held = {k: v.to(device) if isinstance(v, Tensor) else v for k, v in self.held.items()}
        return held | {k: v[..., 0] if k in self.scalars else v for k, v in values.items()}

    def arguments(self, raws: Raws) -> dict[str, Any]:
        return self._with_constants(self._values(raws))

    def distribution(self, raws: Raws) -> Any:
        return construct(self.kind, self.arguments(raws))

    def ordinary(self, device: torch.device | str, offset: float = 0.0) -> Raws:
        """Raw values of one model that are valid, and are no special case such as a shape of 1."""
        raws = {}
        for i, (name, shape) in enumerate(self.shapes.items()):
            raw = (0.3 if self.is_real(name) else 1.2) + 0.07 * i + offset
            raw += 2 * self.ordered.index(name) if name in self.ordered else 0
            raws[name] = torch.full(shape, raw, dtype=torch.float64, device=device)
        return raws

    @cached_property
    def traits(self) -> Traits:
        return find_traits(
            lambda values: construct(self.kind, self._with_constants(values)),
            [self._values(self.ordinary("cpu", offset)) for offset in (0.0, 0.23)],
            [name for name in self.shapes if self.is_real(name)],
        )

    @cached_property
    def cdf_has_gradients(self) -> bool:
        """torch's incomplete gamma function has none by its shape."""
        with torch.inference_mode(False), torch.enable_grad():
            raws = {name: raw.requires_grad_() for name, raw in self.ordinary("cpu").items()}
            try:
                lower = method_of(self.distribution(raws), "cdf", self.traits.inside.clone())
            except NotImplementedError:
                raise NotImplementedError(
                    f"{self.kind.__name__} has no cdf, which censoring and the mean of a transform "
                    "need. Use a built-in family, or a subclass that defines cdf."
                ) from None
            try:
                torch.autograd.grad(lower.sum(), list(raws.values()), allow_unused=True)
            except NotImplementedError:
                return False
        return True

    # The support.

    def to_events(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.side, self.side)) if self.side else x

    def to_rows(self, events: Tensor) -> Tensor:
        return events.flatten(-2) if self.side else events

    def masked(self, x: Tensor, kept: Tensor) -> Tensor:
        """With a point in the support of the ordinary values wherever x is not kept."""
        return x.where(kept, self.to_rows(self.traits.inside).to(x))

    def ordinary_elsewhere(self, x: Tensor, raws: Raws, kept: Tensor) -> tuple[Tensor, Raws]:
        """x and the raw values where kept; elsewhere ordinary ones, whose gradients are finite."""
        if not self.joint:
            ordinary = self.ordinary(x.device)
            raws = {
                name: raw.where(kept, ordinary[name]) if ordinary[name].ndim == 1 else raw
                for name, raw in raws.items()
            }
        return self.masked(x, kept), raws

    def is_in_order(self, distribution: Any) -> Any:
        """Whether the arguments that bound each other do so."""
        valid: Any = True
        for name in self.ordered:
            if not constraints.is_dependent(constraint := distribution.arg_constraints[name]):
                valid = valid & constraint.check(getattr(distribution, name))
        return valid

    def contains(self, distribution: Any, x: Tensor) -> Tensor:
        """A density's ends are in its support."""
        if self.joint:  # torch's tolerance goes by the dtype, and the data may have been float32
            events, check = self.to_events(x), distribution.support.check
            return (check(events) | check(events.float())).unsqueeze(-1)
        if self.discrete:
            return distribution.support.check(x)
        low, high = ends_of(distribution, x)
        return (x >= low) & (x <= high) & self.is_in_order(distribution)

    def ends(self, raws: Raws) -> tuple[Tensor, Tensor]:
        """The least and greatest value of each entry."""
        distribution = self.distribution(raws)
        zeros = next(iter(raws.values())).new_zeros(()).expand(distribution.batch_shape)
        low, high = ends_of(distribution, zeros)
        return low.expand_as(zeros), high.expand_as(zeros)

    # Scores.

    def _log_prob(self, distribution: Any, x: Tensor) -> Tensor:
        scores = method_of(distribution, "log_prob", self.to_events(x))
        return scores.unsqueeze(-1) if self.joint else scores

    def _log_prob_where(self, kept: Tensor, x: Tensor, raws: Raws) -> Tensor:
        x, raws = self.ordinary_elsewhere(x, raws, kept)
        return self._log_prob(self.distribution(raws), x)

    def log_pdf(self, x: Tensor, raws: Raws) -> Tensor:
        """By the class's formula. Whatever overflows is -inf, with a gradient of zero."""
        distribution, kept = self.distribution(raws), x.new_ones((), dtype=torch.bool)
        if self.traits.moving:
            kept = self.contains(distribution, x)
        if all_hold(kept):
            scores = self._log_prob(distribution, x)
            if all_finite(scores):
                return scores
        else:
            scores = self._log_prob_where(kept, x, raws)
        if not all_finite(scores):
            kept = kept & scores.isfinite()
            scores = self._log_prob_where(kept, x, raws) if scores.requires_grad else scores
        return scores.where(kept, -torch.inf)

    def with_limits(self, scores: Tensor, x: Tensor, raws: Raws) -> Tensor:
        """The scores of x, with the density's limit at an end where the formula fails."""
        for end, inwards in zip(self.ends(raws), (1, -1)):
            if not may_hold(failed := (x == end) & ~scores.isfinite()):
                continue
            end = end.detach().where(end.isfinite(), 0.0)
            unit, limit = inwards * end.abs().where(end != 0, 1.0), end - torch.inf
            points = [end + unit * distance for distance in reversed(_NEAR_AN_END)]
            heights = [self.log_pdf(point, raws) for point in points]
            for point, farther, nearer in zip(points[1:], heights, heights[1:]):
                change = (nearer - farther).detach()
                found = nearer.where(change.abs() < 1e-3, change.sign() * torch.inf)
                limit = found.where(change.isfinite() & (point != end), limit)
            scores = limit.where(failed, scores)
        return scores
