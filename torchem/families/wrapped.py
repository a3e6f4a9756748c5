"""Any class of `torch.distributions`, as a family that is fitted by gradient."""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints, transform_to

from ..data import Rows
from ..hooks import Seen, Share, Start
from ..numerics import finite
from ..parameters import (
    LONGEST_LOG_STEP,
    Constraint,
    Information,
    Positive,
    Simplex,
    Slot,
)
from .arguments import Argument, Common, placement_of, resolve_batch, resolve_size
from .base import Family
from .columnwise import Columnwise

__all__ = ["FromTorch", "from_torch"]

# Of these sets of arguments a constructor takes one.
_ALTERNATIVES = (("probs", "logits"), ("scale_tril", "covariance_matrix", "precision_matrix"))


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
        kind = type(self.constraint)
        if kind in (type(constraints.lower_cholesky), type(constraints.positive_definite)):
            return raw.isfinite().tril()
        return Simplex().free(raw) if kind is type(constraints.simplex) else raw.isfinite()

    def n_free(self, raw: Tensor, fixed: Tensor) -> int:
        return int(self.free(raw).sum())


def _constraint(constraint: Any) -> Constraint:
    base = getattr(constraint, "base_constraint", constraint)
    if isinstance(base, type(constraints.real)):
        return Constraint()
    if getattr(base, "lower_bound", None) == 0 and not hasattr(base, "upper_bound"):
        return Positive()
    return _Mapped(constraint)


def _declared(kind: type[Distribution]) -> dict[str, Any]:
    """The constraint on each argument. Some classes make them in a property."""
    declared = kind.arg_constraints
    if not isinstance(declared, dict):
        raise TypeError(
            f"The ranges of {kind.__name__}'s arguments depend on each other, so no gradient "
            "could keep to them. Subclass torchem.Family for it."
        )
    return declared


class FromTorch(Columnwise):
    """See `from_torch`."""

    branches = True

    def __init__(self, kind: type[Distribution], common: Common, values: dict[str, Any]) -> None:
        declared = dict(_declared(kind))
        for names in _ALTERNATIVES:
            chosen = next((name for name in names if name in values), names[0])
            declared = {k: v for k, v in declared.items() if k not in names or k == chosen}
        learned = {
            k: v
            for k, v in declared.items()
            if not constraints.is_dependent(v) and not v.is_discrete
        }
        support: Any = kind.support
        try:
            joint = support.event_dim == 1
        except (AttributeError, NotImplementedError):
            joint = False
        axes = {k: max(v.event_dim + (not joint), 1) for k, v in learned.items()}
        arguments = {
            k: Argument(_constraint(v), {k: values.get(k)}, joint and not v.event_dim, noise=0.1)
            for k, v in learned.items()
        }
        found = (size for k, one in arguments.items() for size in one.sizes(-axes[k]))
        d = resolve_size("n_features", common.get("n_features"), *found)
        batch = resolve_batch(
            common.get("batch_shape"), *(one.batch(axes[k]) for k, one in arguments.items())
        )
        placement, slots = placement_of(common, *values.values()), {}
        for name, one in arguments.items():
            own = one.sizes() if axes[name] > 1 else ()
            if axes[name] > 1 and not own and not joint:
                raise TypeError(f"Give {name}, to show its size.")
            slots[name] = one.build(batch, (d, *(own or (d,)))[: axes[name]], placement)
        Family.__init__(self, d, batch, **slots)
        self.kind, self.joint, self.missing = kind, joint, common.get("missing", False)
        self.scalars = tuple(name for name, one in arguments.items() if one.scalar)
        self.held = {name: value for name, value in values.items() if name not in learned}
        # The support of a single model stands for all, unless it moves with the parameters.
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            example = self._example()
        self.discrete, self.moving = (
            example.support.is_discrete,
            isinstance(support, property) and not self.held,
        )
        self.support = f"values in {example.support}"

    def __getattr__(self, name: str) -> Any:
        slots = self.__dict__.get("_modules", {}).get("slots", ())
        if name not in slots:
            return super().__getattr__(name)
        return (
            self.user_value(name).to(self.dtype)
            if isinstance(slots[name], Slot)
            else slots[name].module
        )

    def _distribution(self, **raws: Tensor) -> Any:
        return self.kind(**self.torch_arguments(**raws), validate_args=False)

    def _example(self) -> Any:
        zeros = {
            name: torch.zeros(slot.event_shape, dtype=torch.float64, device=self.device)
            for name, slot in self.slots.items()
        }
        return self._distribution(**zeros)

    def torch_arguments(self, **raws: Tensor) -> dict[str, Any]:
        values = super().torch_arguments(**raws)
        held = {
            k: v.to(self.device, torch.float64) if isinstance(v, Tensor) else v
            for k, v in self.held.items()
        }
        return held | {k: v[..., 0] if k in self.scalars else v for k, v in values.items()}

    @property
    def torch_class(self) -> Any:
        return self.kind

    def supports(self, x: Tensor) -> Tensor:
        real = x.isfinite().all(-1, True) if self.joint else x.isfinite()
        return real if self.moving else real & self._example().support.check(x).view_as(real)

    def screen(self, x: Tensor, integrates: bool) -> Any:
        screened = super().screen(x, integrates)
        if screened.inside is None:
            return screened
        # No constant lies in every support, so a draw stands in.
        with torch.no_grad():
            safe = self._draw(self._example(), 0).to(x)
        return screened._replace(x=x.where(screened.inside, safe))

    def log_pdf(self, x: Tensor, **raws: Tensor) -> Tensor:
        distribution = self._distribution(**raws)
        if not self.moving:
            scores = distribution.log_prob(x)
            return scores.unsqueeze(-1) if self.joint else scores
        inside = distribution.support.check(x)
        with torch.no_grad():
            safe = self._draw(distribution, 0)
        return distribution.log_prob(x.where(inside, safe)).where(inside, -torch.inf)

    def log_tails(self, rows: Rows) -> tuple[Tensor, Tensor]:
        x, inside, _ = self.screen(rows.x.double(), True)
        lower = self._distribution(**self.raws(rows.given)).cdf(x)
        if inside is not None:
            lower = lower.where(inside, (rows.x > x).double())
        lower, upper = (t[..., 0].clamp_min(1e-300).log() for t in (lower, 1 - lower))
        return lower, upper

    def expected(self, **raws: Tensor) -> Tensor:
        return self._distribution(**raws).mean

    def centres(self) -> Tensor | None:
        loc = self.slots["loc"] if "loc" in self.slots else None  # noqa: SIM401
        return (
            loc.read()
            if isinstance(loc, Slot) and not loc.is_placeholder and self._is_located()
            else None
        )

    def _is_located(self) -> bool:
        support = self._example().support
        return isinstance(getattr(support, "base_constraint", support), type(constraints.real))

    def _draw(self, distribution: Distribution, seed: int) -> Tensor:
        device = self.device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            home = (
                torch.cuda.default_generators[device.index]
                if device.type == "cuda"
                else torch.default_generator
            )
            home.manual_seed(seed)
            return distribution.sample()

    def simulate(self, generator: torch.Generator | None, **raws: Tensor) -> Tensor:
        seed = torch.randint(2**62, (), generator=generator, device=self.device)
        return self._draw(self._distribution(**raws), int(seed))

    def guess(self, start: Start, share: Share) -> None:
        if "loc" in self.slots and self._is_located():
            count, mean, variance = self.sample_moments(start, share(start.sample))
            raws = {
                "loc": mean,
                **({"scale": finite(variance.log() / 2)} if "scale" in self.slots else {}),
            }
            self.update(start.request, count, **raws)
        super().guess(start, share)

    def information(self, count: Tensor, seen: Seen | None = None) -> dict[Slot, Information]:
        """From each row's squared score, exactly, by giving each row its own copy of the values."""
        assert seen is not None
        x, inside, _ = self.screened(seen.rows)
        axis = len(self.batch_shape)
        raws = {
            name: raw.detach()
            .expand(*self.batch_shape, len(x), *raw.shape[axis + 1 :])
            .requires_grad_()
            for name, raw in self.raws(seen.rows.given).items()
        }
        with torch.enable_grad():
            terms = self.log_pdf(x, **raws)
            total = (terms if inside is None else terms.where(inside, 0.0)).sum()
        scores = torch.autograd.grad(total, list(raws.values()), materialize_grads=True)
        return self.from_curvatures(
            {name: score * score for name, score in zip(raws, scores)}, count, seen
        )

    def extra_repr(self) -> str:
        return f"{self.kind.__name__}, {super().extra_repr()}"


def from_torch(distribution: type[Distribution] | Distribution, **keywords: Any) -> FromTorch:
    """A trainable family from a class of `torch.distributions`, or from an instance as the start.

    The keywords are the class's arguments, as values or modules, and those of every family.
    Arguments that are not continuous, such as `total_count`, are passed on as they are.

    >>> gumbel = from_torch(torch.distributions.Gumbel, loc=0.0, scale=1.0)
    >>> round(gumbel(0.0).item(), 4), list(gumbel.named_slots())
    (-1.0, ['loc', 'scale'])
    """
    common: Any = {name: keywords.pop(name) for name in Common.__annotations__ if name in keywords}
    if isinstance(distribution, Distribution):
        kind, names = type(distribution), list(_declared(type(distribution)))
        for group in _ALTERNATIVES:
            names = [name for name in names if name not in group[1:] or group[0] not in names]
        held = (
            {"total_count": distribution.total_count}
            if hasattr(distribution, "total_count")
            else {}
        )
        own = {name: getattr(distribution, name).detach() for name in names}
        return FromTorch(kind, common, held | own | keywords)
    if not (isinstance(distribution, type) and issubclass(distribution, Distribution)):
        raise TypeError(
            f"from_torch takes a torch distribution or its class, not {distribution!r}."
        )
    return FromTorch(distribution, common, keywords)
