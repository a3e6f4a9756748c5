"""Any class of `torch.distributions`, as a family that is fitted by gradient."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution, constraints, transform_to

from ..data import Data, Rows
from ..hooks import Finding, Seen, Share, Start, View
from ..model import Model
from ..numerics import all_finite, finite, weighted_total
from ..parameters import LONGEST_LOG_STEP, Constraint, Information, Positive, Simplex, Slot
from .arguments import Argument, Common, placement_of, resolve_batch, resolve_size
from .base import Family, average
from .climb import climb
from .columnwise import Columnwise, Screened
from .imputed import refuse_partial_rows, refuse_undefined
from .torch_classes import arguments_of, base_of, is_factored, is_real, learned_arguments
from .torch_density import Raws, TorchDensity
from .torch_ends import cover
from .torch_floors import find_collapses, limits_of
from .torch_information import squared_scores, with_hessian
from .torch_keywords import as_constant, axes_of, example_of, side_of
from .torch_start import median_and_scale, standard_raw
from .torch_tails import tails_of
from .torch_units import raw_units

__all__ = ["FromTorch", "from_torch"]

# A component's start must support the rows of which it has more than this fraction.
_MEMBER = 1e-3


class _Mapped(Constraint):
    """One of torch's constraints, by its own map from the real numbers."""

    longest_step = LONGEST_LOG_STEP

    def __init__(self, constraint: Any) -> None:
        self.constraint = constraint

    def to_value(self, raw: Tensor) -> Tensor:
        return transform_to(self.constraint)(raw)

    def to_raw(self, value: Tensor) -> Tensor:
        return transform_to(self.constraint).inv(value)

    def violation(self, value: Tensor) -> str | None:
        inside = self.constraint.check(value).all() and self.to_raw(value).isfinite().all()
        return None if inside else f"lie inside {self.constraint}"

    def free(self, raw: Tensor) -> Tensor:
        if is_factored(self.constraint):
            return raw.isfinite().tril()
        is_simplex = isinstance(self.constraint, type(constraints.simplex))
        return Simplex().free(raw) if is_simplex else raw.isfinite()

    def n_free(self, raw: Tensor, fixed: Tensor) -> int:
        return int(self.free(raw).sum())


def _constraint(constraint: Any) -> Constraint:
    if constraints.is_dependent(constraint) or is_real(constraint):
        return Constraint()
    base = base_of(constraint)
    if getattr(base, "lower_bound", None) == 0 and not hasattr(base, "upper_bound"):
        return Positive()
    return _Mapped(constraint)


class FromTorch(Columnwise):
    """See `from_torch`. It holds the slots and the rows; `torch_density` has the formulas."""

    branches = True
    # What pickles of 0.2.4 lack.
    ordered: tuple[str, ...] = ()
    side = 0

    def __init__(self, kind: type[Distribution], common: Common, values: dict[str, Any]) -> None:
        side = side_of(kind, common, values)
        learned = learned_arguments(kind, values, side)
        numbers: Any = kind.arg_constraints if isinstance(kind.arg_constraints, dict) else ()
        held = {k: as_constant(k, v, k in numbers) for k, v in values.items() if k not in learned}
        example, ordered = example_of(kind, learned, held, side)
        # An older Wishart knows the bound on its df only once it is built.
        learned |= {k: example.arg_constraints[k] for k in learned if k not in ordered}
        joint, size = bool(example.event_shape), side or None
        if len(example.event_shape) > 2 or len(set(example.event_shape)) > 1:
            raise TypeError(
                f"An event of {kind.__name__} has shape {tuple(example.event_shape)}, but a row "
                "holds only numbers, one vector or one square matrix."
            )
        # A class may take vectors where it declares numbers, and have longer events than those.
        vectors = joint and not example.batch_shape
        scalars = [k for k, v in learned.items() if joint and not vectors and not axes_of(v)]
        axes = {k: max(axes_of(v) + (not joint), 1) for k, v in learned.items()}
        arguments = {
            k: Argument(
                _constraint(v),
                {k: values.get(k)},
                k in scalars,
                noise=0.1,
                around=2.0 * ordered.index(k) if k in ordered else 0.0,
            )
            for k, v in learned.items()
        }
        found = [size for k, one in arguments.items() for size in one.sizes(-axes[k])]
        longer = example.event_shape[0] - 1 if vectors else 0
        if side:
            d, size = side * side, resolve_size("The side of a matrix", side, *found)
        else:
            found = [size + longer for size in found]
            if not joint:
                found += example.batch_shape[-1:]
            elif len(scalars) == len(learned):  # a constant sets it
                found += example.event_shape
            d = resolve_size("n_features", common.get("n_features"), *found, default=1 + longer)
            size = d - longer
        batch = resolve_batch(
            common.get("batch_shape"), *(one.batch(axes[k]) for k, one in arguments.items())
        )
        placement, slots = placement_of(common, *(values.get(name) for name in learned)), {}
        for name, one in arguments.items():
            own = one.sizes() if axes[name] > 1 else ()
            if axes[name] > 1 and not own and not joint:
                raise TypeError(f"Give {name}, to show its size.")
            slots[name] = one.build(batch, (size, *(own or (size,)))[: axes[name]], placement)
        Family.__init__(self, d, batch, **slots)
        self.kind, self.joint, self.missing = kind, joint, common.get("missing", False)
        self.held, self.scalars, self.ordered, self.side = held, tuple(scalars), ordered, side
        self.discrete, self.smooth = example.support.is_discrete, kind is not distributions.Laplace
        density = self.torch_density
        if not density.traits.moving:
            self.support = f"values in {example.support}"
        if not self.has_modules and ordered:
            valid = density.is_in_order(density.distribution(self.constants()))
            placeholders = any(slot.is_placeholder for slot in slots.values())
            if not (placeholders or torch.as_tensor(valid).all()):
                raise ValueError(f"The values of {list(ordered)} must increase in that order.")

    def __getattr__(self, name: str) -> Any:
        slots = self.__dict__.get("_modules", {}).get("slots", ())
        if name not in slots:
            return super().__getattr__(name)
        return (
            self.user_value(name).to(self.dtype)
            if isinstance(slots[name], Slot)
            else slots[name].module
        )

    @cached_property
    def torch_density(self) -> TorchDensity:
        return TorchDensity(
            self.kind,
            self.held,
            {name: slot.constraint for name, slot in self.slots.items()},
            {name: slot.event_shape for name, slot in self.slots.items()},
            self.scalars,
            self.ordered,
            self.joint,
            self.side,
            self.discrete,
        )

    @property
    def _title(self) -> str:
        return self.kind.__name__

    @property
    def torch_class(self) -> Any:
        return None if self.side or self._title == "GeneralizedPareto" else self.kind

    def torch_arguments(self, **raws: Tensor) -> dict[str, Any]:
        return self.torch_density.arguments(raws)

    def _plain_slots(self) -> dict[str, Slot]:
        return {name: slot for name, slot in self.slots.items() if isinstance(slot, Slot)}

    def plain_raws(self) -> Raws:
        """`constants`, with ordinary values in place of modules."""
        ordinary = self.torch_density.ordinary(self.device)
        raws = {name: raw.expand(*self.batch_shape, *raw.shape) for name, raw in ordinary.items()}
        return raws | {name: slot.read() for name, slot in self._plain_slots().items()}

    def narrow(self, columns: list[int], known: Rows | None) -> None:
        d = self.n_features
        super().narrow(columns, known)
        self.held = {
            name: value[columns] if getattr(value, "shape", ()) == (d,) else value
            for name, value in self.held.items()
        }
        vars(self).pop("torch_density", None)

    def extra_repr(self) -> str:
        return f"{self._title}, {super().extra_repr()}"

    # The support.

    def ends(self, **raws: Tensor) -> tuple[Tensor, Tensor]:
        return self.torch_density.ends(raws)

    def supports(self, x: Tensor) -> Tensor:
        density = self.torch_density
        real = x.isfinite().all(-1, True) if self.joint else x.isfinite()
        if density.traits.moving:
            return real
        example = density.distribution(density.ordinary(x.device))
        return real & density.contains(example, density.masked(x.double(), real))

    def screen(self, x: Tensor, integrates: bool) -> Screened:
        screened = super().screen(x, integrates)
        if screened.inside is None:
            return screened
        return screened._replace(x=self.torch_density.masked(x, screened.inside))

    def unsupported(self, x: Tensor) -> tuple[Tensor, str] | None:
        """An end counts only if the density there is finite whatever the fit does."""
        found = super().unsupported(x)
        has_fixed_ends = not (self.joint or self.discrete or self.torch_density.traits.moving)
        if not has_fixed_ends or (found and found[0].any()):
            return found
        raws = self.torch_density.ordinary(x.device)
        low, high = self.ends(**raws)
        if not ((x == low) | (x == high)).any():
            return found
        for name, slot in self._plain_slots().items():
            if slot.frozen:
                raws[name] = slot.read().to(x.device).reshape(-1, *slot.event_shape)
        bad = torch.zeros_like(x, dtype=torch.bool)
        for end in (low, high):
            scores = self.log_pdf(finite(end), **raws)
            bad |= (x == end) & ~scores.reshape(-1, self.n_features).isfinite().any(0)
        return bad, (
            f"The density of a {self._title} is zero or unbounded at that end of its support. "
            "Model that value with a PointMass beside it."
        )

    # Scores and tails.

    def log_pdf(self, x: Tensor, **raws: Tensor) -> Tensor:
        if all_finite(scores := self.torch_density.log_pdf(x, raws)):
            return scores
        if not (self.joint or self.discrete):
            scores = self.torch_density.with_limits(scores, x, raws)
        for name, raw in raws.items():  # NaN covariates give NaN
            unknown = raw.isnan().flatten(-len(self.slots[name].event_shape)).any(-1, keepdim=True)
            scores = scores.masked_fill(unknown, torch.nan)
        return scores

    def tails(self, x: Tensor, **raws: Tensor) -> tuple[Tensor, Tensor]:
        return tails_of(self.torch_density, x, raws)

    def _raws_for(self, rows: Rows) -> Raws:
        """In a fit an edge has no gradient, which would only push it past the nearest row."""
        raws = self.raws(rows.given)
        for name in () if rows.plan.scoring else self.torch_density.traits.edges:
            if isinstance(self.slots[name], Slot):
                raws[name] = raws[name].detach() + 0 * raws[name]
        return raws

    def _refused(self, rows: Rows, raws: Raws) -> Tensor:
        """-inf with a gradient of zero, for a fit's trial values at which the class raises."""
        zero: Any = sum(raw[..., :0].sum() for raw in raws.values())
        return (zero - torch.inf).expand(*self.batch_shape, len(rows))

    def plain_density(self, rows: Rows) -> Tensor:
        raws = self._raws_for(rows)
        if rows.plan.scoring:
            return self.summed(self.screened(rows), raws)
        try:
            scores = self.summed(self.screened(rows), raws)
        except (ValueError, torch.linalg.LinAlgError):
            return self._refused(rows, raws)
        return scores if all_finite(scores) else scores.masked_fill(scores == torch.inf, -torch.inf)

    def log_tails(self, rows: Rows) -> tuple[Tensor, Tensor]:
        x, raws = rows.x.double(), self._raws_for(rows)
        try:
            tails = self.tails(x.floor() if self.discrete else x, **raws)
        except ValueError:
            if rows.plan.scoring:
                raise
            return self._refused(rows, raws), self._refused(rows, raws)
        lower, upper = (tail.masked_fill(x.isnan(), torch.nan)[..., 0] for tail in tails)
        return lower, upper

    # Means and draws.

    def expected(self, **raws: Tensor) -> Tensor:
        try:
            return self.torch_density.to_rows(self.torch_density.distribution(raws).mean)
        except NotImplementedError:
            raise NotImplementedError(
                f"{self._title} does not define its mean. Estimate it from sample()."
            ) from None

    def fill(self, rows: Rows, shares: Tensor, axes: int) -> Tensor:
        """A category gets its mode and an angle its circular mean, as in the built-in families."""
        raws = self.raws(rows.given)
        if issubclass(self.kind, distributions.Categorical):
            probs = average(self.torch_density.distribution(raws).probs.flatten(-2), shares, axes)
            peak, modes = probs.unflatten(-1, (self.n_features, -1)).max(-1)
            return modes + 0 * peak
        if issubclass(self.kind, distributions.VonMises):
            angles = self.torch_density.distribution(raws)
            length, loc = 1 - angles.variance, angles.mean
            return torch.atan2(*(average(length * t, shares, axes) for t in (loc.sin(), loc.cos())))
        if self.joint:
            refuse_partial_rows(self._title, rows)
        refuse_undefined(self._title, means := self.expected(**raws), rows, shares)
        return average(means, shares, axes)

    def simulate(self, generator: torch.Generator | None, **raws: Tensor) -> Tensor:
        """torch's samplers take no generator, so this one seeds the global one for the call."""
        device, on_cuda = self.device, self.device.type == "cuda"
        seed = int(torch.randint(2**62, (), generator=generator, device=device))
        with torch.random.fork_rng([device] if on_cuda else []):
            used = (
                torch.cuda.default_generators[device.index] if on_cuda else torch.default_generator
            )
            used.manual_seed(seed)
            return self.torch_density.to_rows(self.torch_density.distribution(raws).sample())

    # Fits.

    def _maximum(
        self, data: Data, function: Callable[[Rows, Tensor], Tensor], view: View = lambda rows: rows
    ) -> Tensor:
        """Over all observed entries x that have weight, of `function(rows, x)`, `(..., n, D)`."""
        greatest = data.spread.new_full((), -torch.inf)
        for rows in (rows for block in data for rows in block.chunks(self.plain_width(block))):
            x, inside, _ = self.screened(view(rows))
            live = (rows.weights() > 0).unsqueeze(-1) & (True if inside is None else inside)
            greatest = greatest.maximum(function(rows, x).where(live, -torch.inf).amax(-2))
        return torch.stack(data.ranks.gather(greatest.cpu())).amax(0).to(greatest.device)

    def _extremes(self, start: Start, share: Share) -> tuple[Tensor, Tensor]:
        """The least and greatest entries of each model's rows, or of all if it has none."""

        def signed(rows: Rows, x: Tensor) -> Tensor:
            member = (share(rows) > _MEMBER * rows.weights()).unsqueeze(-1)
            both = torch.stack([-x, x]).view(2, *(1,) * len(self.batch_shape), *x.shape)
            return torch.stack(torch.broadcast_tensors(both.where(member, -torch.inf), both))

        own, pooled = self._maximum(start.data, signed, start.view)
        low, high = own.where(own.isfinite(), pooled)
        return -low, high

    def embed(self, x: Tensor) -> Tensor:
        traits = self.torch_density.traits
        only_scales = (traits.powers or traits.log_powers) and not traits.shifts
        return x.abs().log() if only_scales and not self.joint and (traits.inside > 0).all() else x

    def centres(self) -> Tensor | None:
        loc = self._plain_slots().get("loc") if "loc" in self.torch_density.traits.shifts else None
        return None if loc is None or loc.is_placeholder else loc.read()

    def guess(self, start: Start, share: Share) -> None:
        """A standard member of the family whose support holds the rows, improved by `climb`."""
        density, spread = self.torch_density, start.request.spread
        traits = density.traits
        rows, shares = start.view(start.sample), share(start.sample)
        wanted = {name: slot for name, slot in self.slots.items() if slot in start.request.slots}
        x, inside, _ = self.screened(rows)
        weights = (shares + 1e-9 * rows.weights()).unsqueeze(-1).expand(*shares.shape, x.shape[1])
        weights = weights if inside is None else weights * inside
        median, scale = median_and_scale(x, weights, spread, bool(traits.shifts))
        for name, slot in wanted.items():
            raw = standard_raw(density, name, slot.read(), median, scale)
            slot.write(raw.expand(slot.raw.shape))
        if covers := traits.moving and wanted and not (self.joint or self.discrete):
            extremes = self._extremes(start, share)
            cover(density, self.constants(), wanted, extremes, scale, spread)
            shares = shares.where(shares > _MEMBER * start.sample.weights(), 0.0)
        if not (others := {k: slot for k, slot in wanted.items() if k not in traits.edges}):
            return
        limits = self.limits(spread)
        climb(
            lambda: weighted_total(self.per_row(self.log_density, rows), shares),
            list(others.values()),
            {slot: raw_units(density, name, scale) for name, slot in others.items()},
            {slot: limits[name] for name, slot in others.items() if name in limits},
        )
        if covers:  # the climb saw only a sample
            cover(density, self.constants(), wanted, extremes, scale / 100, spread)

    def limits(self, spread: Tensor) -> dict[str, tuple[Any, Any]]:
        """An edge stays where it is."""
        edges, slots = self.torch_density.traits.edges, self._plain_slots()
        held = {name: (slots[name].read().detach(),) * 2 for name in edges if name in slots}
        return limits_of(self.torch_density, spread) | held

    def diagnose(self, count: Tensor, data: Data) -> list[Finding]:
        def maximum(function: Callable[[Tensor, Tensor], Tensor], raws: Raws) -> Tensor:
            def of_rows(rows: Rows, x: Tensor) -> Tensor:
                return function(x, self.torch_density.log_pdf(x, self.raws(rows.given) | raws))

            return self._maximum(data, of_rows)

        return find_collapses(self.torch_density, self.slots, count, data.spread, maximum)

    def information(self, count: Tensor, seen: Seen | None = None) -> dict[Slot, Information]:
        assert seen is not None
        (x, inside, _), raws = self.screened(seen.rows), self.raws(seen.rows.given)

        def log_pdf(own: Raws) -> Tensor:
            scores = self.torch_density.log_pdf(x, raws | own)
            return scores if inside is None else scores.where(inside, 0.0)

        squares = squared_scores(log_pdf, raws, torch.Size([*self.batch_shape, len(x)]))
        diagonals = self.from_curvatures(squares, count, seen)
        edges = self.torch_density.traits.edges
        free = {k: v for k, v in self._plain_slots().items() if not v.frozen and k not in edges}
        events = self.batch_shape if self.joint else torch.Size([*self.batch_shape, x.shape[1]])
        return with_hessian(diagonals, self.torch_density, free, log_pdf, seen.shares, events)


def from_torch(distribution: type[Distribution] | Distribution, **keywords: Any) -> Any:
    """A trainable family from a class of `torch.distributions`, or from an instance as the start.

    Args:
        distribution: the class, or an instance whose last batch axis holds the columns.
            `Independent`, `MixtureSameFamily` and `TransformedDistribution` come as instances, and
            give the family inside, a `Mixture` and a `Transformed`.
        keywords: the class's arguments, and those of every family. The continuous ones that
            `arg_constraints` lists are fitted, and may be values, modules or left out. The others,
            such as `total_count`, `temperature` and `dim`, are constants.

    A row holds one number for each column, or one vector, or one matrix flattened.

    >>> gumbel = from_torch(torch.distributions.Gumbel, loc=0.0, scale=1.0)
    >>> round(gumbel(0.0).item(), 4), list(gumbel.named_slots())
    (-1.0, ['loc', 'scale'])
    """
    if isinstance(distribution, Distribution):
        return _of_instance(distribution, keywords, True)
    if not (isinstance(distribution, type) and issubclass(distribution, Distribution)):
        raise TypeError(
            f"from_torch takes a torch distribution or its class, not {distribution!r}."
        )
    common: Any = {name: keywords.pop(name) for name in Common.__annotations__ if name in keywords}
    return FromTorch(distribution, common, keywords)


def _of_instance(instance: Any, keywords: dict[str, Any], has_columns: bool) -> Model:
    """Without `has_columns`, every batch axis of an instance of single numbers indexes models."""
    from ..composites import Mixture, Transformed  # they import the families

    kind = type(instance)
    if kind is distributions.Independent:
        if len(instance.event_shape) != 1:
            raise TypeError(f"A row cannot hold events of shape {tuple(instance.event_shape)}.")
        return _of_instance(instance.base_dist, keywords, True)
    if kind is distributions.TransformedDistribution:
        if not has_columns and not instance.event_shape:
            raise TypeError("Put the MixtureSameFamily inside the TransformedDistribution.")
        return Transformed(_of_instance(instance.base_dist, keywords, True), instance.transforms)
    if kind is distributions.MixtureSameFamily:
        components = _of_instance(instance.component_distribution, keywords, False)
        return Mixture(components, logits=instance.mixture_distribution.logits.detach())
    values = arguments_of(instance, keywords)
    for name, constraint in instance.arg_constraints.items():
        if not (has_columns or instance.event_shape) and isinstance(values.get(name), Tensor):
            values[name] = values[name].unsqueeze(-1 - axes_of(constraint))
    return from_torch(kind, **values, **keywords)
