"""The scores, tails, means and draws of a class of `torch.distributions`."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution, constraints

from ..data import Rows
from ..numerics import all_finite, all_hold, may_hold
from ..parameters import Positive, Slot
from ..quadrature import log_integral
from ..special import log1m_exp
from .base import average
from .columnwise import Columnwise, Screened
from .imputed import refuse_partial_rows, refuse_undefined
from .torch_classes import base_of, construct, ends_of, method_of
from .traits import Traits, find_traits

__all__ = ["TorchDensity"]

# Within this, a positive value and its square neither overflow nor round to zero.
_LARGEST_LOG = 340.0
# Below this, a tail is integrated, since a distribution function keeps only its absolute accuracy.
_SMALL_TAIL = 1e-5
# How far inside an end its limit is sought, relative to the end unless that is 0.
_NEAR_AN_END = (1e-200, 1e-100, 1e-50, 1e-25, 2.0**-50, 2.0**-44)


class TorchDensity(Columnwise):
    """A row is one event if `joint`, with a matrix flattened; otherwise each entry is one.

    Attributes:
        kind: the class.
        held: its constant arguments.
        ordered: the arguments that bound each other, from the least to the greatest.
        side: of a matrix event, or 0.
    """

    branches = True
    kind: type[Distribution]
    held: dict[str, Any]
    ordered: tuple[str, ...] = ()
    side = 0

    @property
    def _title(self) -> str:
        return self.kind.__name__

    @property
    def torch_class(self) -> Any:
        return None if self.side or self._title == "GeneralizedPareto" else self.kind

    # From raw values to a distribution.

    def _is_log(self, name: str) -> bool:
        """Whether all of a slot's raw values are logarithms."""
        constraint = self.slots[name].constraint
        own = base_of(getattr(constraint, "constraint", None))
        one_sided = hasattr(own, "lower_bound") != hasattr(own, "upper_bound")
        return isinstance(constraint, Positive) or one_sided

    def _is_real(self, name: str) -> bool:
        return self.slots[name].constraint.longest_step == math.inf

    def _values(self, raws: dict[str, Tensor]) -> dict[str, Tensor]:
        return {
            name: self.slots[name].constraint.to_value(
                raw.clamp(-_LARGEST_LOG, _LARGEST_LOG) if self._is_log(name) else raw
            )
            for name, raw in raws.items()
        }

    def _arguments(self, values: dict[str, Tensor]) -> dict[str, Any]:
        device = next(iter(values.values())).device
        held = {k: v.to(device) if isinstance(v, Tensor) else v for k, v in self.held.items()}
        return held | {k: v[..., 0] if k in self.scalars else v for k, v in values.items()}

    def torch_arguments(self, **raws: Tensor) -> dict[str, Any]:
        return self._arguments(self._values(raws))

    def _distribution(self, **raws: Tensor) -> Any:
        return construct(self.kind, self.torch_arguments(**raws))

    def _ordinary(self, device: Any = None, offset: float = 0.0) -> dict[str, Tensor]:
        """Raw values of one model that are valid, and are no special case such as a shape of 1."""
        raws = {}
        for i, (name, slot) in enumerate(self.slots.items()):
            raw = (0.3 if self._is_real(name) else 1.2) + 0.07 * i + offset
            raw += 2 * self.ordered.index(name) if name in self.ordered else 0
            raws[name] = torch.full(
                slot.event_shape, raw, dtype=torch.float64, device=device or self.device
            )
        return raws

    @cached_property
    def traits(self) -> Traits:
        return find_traits(
            lambda values: construct(self.kind, self._arguments(values)),
            [self._values(self._ordinary("cpu", offset)) for offset in (0.0, 0.23)],
            [name for name in self.slots if self._is_real(name)],
        )

    def _raws_for(self, rows: Rows) -> dict[str, Tensor]:
        """In a fit an edge has no gradient, which would only push it past the nearest row."""
        raws = self.raws(rows.given)
        for name in () if rows.plan.scoring else self.traits.edges:
            if isinstance(self.slots[name], Slot):
                raws[name] = raws[name].detach() + 0 * raws[name]
        return raws

    # The support.

    def _events(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.side, self.side)) if self.side else x

    def _columns(self, events: Tensor) -> Tensor:
        return events.flatten(-2) if self.side else events

    def _stand_in(self, like: Tensor) -> Tensor:
        """A row in the support of the ordinary values."""
        return self._columns(self.traits.inside).to(like)

    def _is_valid(self, distribution: Any) -> Any:
        """Whether the arguments that bound each other do so."""
        valid: Any = True
        for name in self.ordered:
            if not constraints.is_dependent(constraint := distribution.arg_constraints[name]):
                valid = valid & constraint.check(getattr(distribution, name))
        return valid

    def _contains(self, distribution: Any, x: Tensor) -> Tensor:
        """A density's ends are in its support."""
        if self.joint:  # torch's tolerance goes by the dtype, and the data may have been float32
            events, check = self._events(x), distribution.support.check
            return (check(events) | check(events.float())).unsqueeze(-1)
        if self.discrete:
            return distribution.support.check(x)
        low, high = ends_of(distribution, x)
        return (x >= low) & (x <= high) & self._is_valid(distribution)

    def ends(self, **raws: Tensor) -> tuple[Tensor, Tensor]:
        zeros = next(iter(raws.values())).new_zeros(())
        distribution = self._distribution(**raws)
        low, high = ends_of(distribution, zeros.expand(distribution.batch_shape))
        return low.expand(distribution.batch_shape), high.expand(distribution.batch_shape)

    def _plain_raws(self) -> dict[str, Tensor]:
        """`constants`, with ordinary values in place of modules."""
        return {
            name: slot.read()
            if isinstance(slot, Slot)
            else raw.expand(*self.batch_shape, *raw.shape)
            for (name, slot), raw in zip(self.slots.items(), self._ordinary().values())
        }

    def plain_ends(self) -> tuple[Tensor, Tensor]:
        """Each `(*batch, D)`. It means nothing where it depends on a module."""
        return self.ends(**self._plain_raws())

    def supports(self, x: Tensor) -> Tensor:
        real = x.isfinite().all(-1, True) if self.joint else x.isfinite()
        if self.traits.moving:
            return real
        x = x.double()
        example = self._distribution(**self._ordinary(x.device))
        return real & self._contains(example, x.where(real, self._stand_in(x)))

    def screen(self, x: Tensor, integrates: bool) -> Screened:
        screened = super().screen(x, integrates)
        if screened.inside is None:
            return screened
        return screened._replace(x=x.where(screened.inside, self._stand_in(x)))

    def unsupported(self, x: Tensor) -> tuple[Tensor, str] | None:
        """An end counts only if the density there is finite whatever the fit does."""
        found = super().unsupported(x)
        if self.joint or self.discrete or self.traits.moving or (found and found[0].any()):
            return found
        raws = self._ordinary(x.device)
        low, high = self.ends(**raws)
        if not ((x == low) | (x == high)).any():
            return found
        for name, slot in self.slots.items():
            if isinstance(slot, Slot) and slot.frozen:
                raws[name] = slot.read().to(x.device).reshape(-1, *slot.event_shape)
        bad = torch.zeros_like(x, dtype=torch.bool)
        for end in (low, high):
            scores = self.log_pdf(end.nan_to_num(0.0, 0.0, 0.0), **raws)
            bad |= (x == end) & ~scores.reshape(-1, self.n_features).isfinite().any(0)
        return bad, (
            f"The density of a {self._title} is zero or unbounded at that end of its support. "
            "Model that value with a PointMass beside it."
        )

    # Scores.

    def _log_prob(self, distribution: Any, x: Tensor) -> Tensor:
        scores = method_of(distribution, "log_prob", self._events(x))
        return scores.unsqueeze(-1) if self.joint else scores

    def _log_prob_where(self, kept: Tensor, x: Tensor, raws: dict[str, Tensor]) -> Tensor:
        """With stand-ins elsewhere, whose gradients are finite."""
        if not self.joint:
            ordinary = self._ordinary(x.device)
            raws = {
                name: raw.where(kept, ordinary[name]) if ordinary[name].ndim == 1 else raw
                for name, raw in raws.items()
            }
        return self._log_prob(self._distribution(**raws), x.where(kept, self._stand_in(x)))

    def _log_pdf(self, x: Tensor, raws: dict[str, Tensor]) -> Tensor:
        """Whatever overflows is -inf, with a gradient of zero."""
        distribution = self._distribution(**raws)
        kept = (
            self._contains(distribution, x)
            if self.traits.moving
            else x.new_ones((), dtype=torch.bool)
        )
        if all_hold(kept):
            if all_finite(scores := self._log_prob(distribution, x)):
                return scores
        else:
            scores = self._log_prob_where(kept, x, raws)
        if not all_finite(scores):
            kept = kept & scores.isfinite()
            scores = self._log_prob_where(kept, x, raws) if scores.requires_grad else scores
        return scores.where(kept, -torch.inf)

    def _at_ends(self, x: Tensor, scores: Tensor, raws: dict[str, Tensor]) -> Tensor:
        """The scores, with the density's limit at an end where the class's formula fails."""
        for end, inwards in zip(self.ends(**raws), (1, -1)):
            if not may_hold(failed := (x == end) & ~scores.isfinite()):
                continue
            end = end.detach().where(end.isfinite(), 0.0)
            unit, limit = inwards * end.abs().where(end != 0, 1.0), end - torch.inf
            farther = None
            for distance in reversed(_NEAR_AN_END):
                point = end + unit * distance
                nearer = self._log_pdf(point, raws)
                if farther is not None:
                    change = (nearer - farther).detach()
                    found = nearer.where(change.abs() < 1e-3, change.sign() * torch.inf)
                    limit = found.where(change.isfinite() & (point != end), limit)
                farther = nearer
            scores = limit.where(failed, scores)
        return scores

    def log_pdf(self, x: Tensor, **raws: Tensor) -> Tensor:
        if all_finite(scores := self._log_pdf(x, raws)):
            return scores
        if not (self.joint or self.discrete):
            scores = self._at_ends(x, scores, raws)
        for name, raw in raws.items():  # NaN covariates give NaN
            unknown = raw.isnan().flatten(-len(self.slots[name].event_shape)).any(-1, keepdim=True)
            scores = scores.masked_fill(unknown, torch.nan)
        return scores

    def plain_density(self, rows: Rows) -> Tensor:
        raws = self._raws_for(rows)
        if rows.plan.scoring:
            return self.summed(self.screened(rows), raws)
        try:
            scores = self.summed(self.screened(rows), raws)
        except (ValueError, torch.linalg.LinAlgError):  # the class refuses a fit's trial values
            return self._refused(rows, raws)
        return scores if all_finite(scores) else scores.masked_fill(scores == torch.inf, -torch.inf)

    def _refused(self, rows: Rows, raws: dict[str, Tensor]) -> Tensor:
        """Scores of -inf that have a gradient of zero."""
        zero: Any = sum(raw[..., :0].sum() for raw in raws.values())
        return (zero - torch.inf).expand(*self.batch_shape, len(rows))

    # Tails.

    @cached_property
    def _cdf_has_gradients(self) -> bool:
        """torch's incomplete gamma function has none by its shape."""
        with torch.inference_mode(False), torch.enable_grad():
            raws = {name: raw.requires_grad_() for name, raw in self._ordinary("cpu").items()}
            try:
                lower = method_of(self._distribution(**raws), "cdf", self.traits.inside.clone())
            except NotImplementedError:
                raise NotImplementedError(
                    f"{self._title} has no cdf, which censoring and the mean of a transform need. "
                    "Use a built-in family, or a subclass that defines cdf."
                ) from None
            try:
                torch.autograd.grad(lower.sum(), list(raws.values()), allow_unused=True)
            except NotImplementedError:
                return False
        return True

    def _integrated(self, x: Tensor, end: Tensor, raws: dict[str, Tensor]) -> Tensor:
        """The log of the probability between x and an end."""
        return log_integral(lambda points: self._log_pdf(points, raws), x, end)

    def tails(self, x: Tensor, **raws: Tensor) -> tuple[Tensor, Tensor]:
        exact, (low, high) = self._cdf_has_gradients, self.ends(**raws)
        shape = torch.broadcast_shapes(x.shape, low.shape)
        within = (x >= low if self.discrete else x > low) & (x < high)
        ordinary = self._ordinary(x.device)

        def of_entries(kept: Tensor) -> Tensor:
            own = {name: raw.where(kept, ordinary[name]) for name, raw in raws.items()}
            return method_of(self._distribution(**own), "cdf", x.where(kept, self._stand_in(x)))

        with torch.no_grad():
            lower = of_entries(within)
            is_lower, small = lower < 0.5, torch.minimum(lower, 1 - lower)
            direct = within & (small > (0 if self.discrete else _SMALL_TAIL))
        if exact and torch.is_grad_enabled():
            lower = of_entries(direct)
        near = lower.where(is_lower, 1 - lower).where(direct, 1.0).log().where(direct, -torch.inf)
        wanted = within & ~direct if exact or not torch.is_grad_enabled() else within
        if not self.discrete and (picked := wanted.any(-1)).any():
            wanted, ends = wanted[picked], low.where(is_lower, high)[picked]
            own = {name: raw.expand(shape)[picked] for name, raw in raws.items()}
            own = {name: raw.where(wanted, ordinary[name]) for name, raw in own.items()}
            start = x.expand(shape)[picked].where(wanted, self._stand_in(x))
            found = self._integrated(start, ends.where(wanted, self.ends(**ordinary)[1]), own)
            # Where the distribution function is accurate, the integral gives only the gradient.
            found = found + (near[picked] - found).detach().where(direct[picked], 0.0)
            near = near.index_put((picked,), found.where(wanted, near[picked]))
        is_lower = is_lower.where(within, x < high)
        far = log1m_exp(near.clamp(-800, 0))
        return near.where(is_lower, far), far.where(is_lower, near)

    def log_tails(self, rows: Rows) -> tuple[Tensor, Tensor]:
        x, raws = (
            rows.x.double().floor() if self.discrete else rows.x.double(),
            self._raws_for(rows),
        )
        try:
            lower, upper = self.tails(x, **raws)
        except ValueError:
            if rows.plan.scoring:
                raise
            return self._refused(rows, raws), self._refused(rows, raws)
        return lower[..., 0].masked_fill(x[:, 0].isnan(), torch.nan), upper[..., 0].masked_fill(
            x[:, 0].isnan(), torch.nan
        )

    # Means and draws.

    def expected(self, **raws: Tensor) -> Tensor:
        try:
            return self._columns(self._distribution(**raws).mean)
        except NotImplementedError:
            raise NotImplementedError(
                f"{self._title} does not define its mean. Estimate it from sample()."
            ) from None

    def fill(self, rows: Rows, shares: Tensor, axes: int) -> Tensor:
        """A category gets its mode and an angle its circular mean, as in the built-in families."""
        raws = self.raws(rows.given)
        if issubclass(self.kind, distributions.Categorical):
            probs = average(self._distribution(**raws).probs.flatten(-2), shares, axes)
            peak, modes = probs.unflatten(-1, (self.n_features, -1)).max(-1)
            return modes + 0 * peak
        if issubclass(self.kind, distributions.VonMises):
            angles = self._distribution(**raws)
            length, loc = 1 - angles.variance, angles.mean
            return torch.atan2(*(average(length * t, shares, axes) for t in (loc.sin(), loc.cos())))
        if self.joint:
            refuse_partial_rows(self._title, rows)
        refuse_undefined(self._title, means := self.expected(**raws), rows, shares)
        return average(means, shares, axes)

    def simulate(self, generator: torch.Generator | None, **raws: Tensor) -> Tensor:
        seed, device = (
            torch.randint(2**62, (), generator=generator, device=self.device),
            self.device,
        )
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            home = (
                torch.cuda.default_generators[device.index]
                if device.type == "cuda"
                else torch.default_generator
            )
            home.manual_seed(int(seed))
            return self._columns(self._distribution(**raws).sample())
