"""Any class of `torch.distributions`, as a family that is fitted by gradient."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor, distributions, nn
from torch.distributions import Distribution, constraints, transform_to

from ..data import Rows
from ..model import Model
from ..parameters import LONGEST_LOG_STEP, Constraint, Positive, Simplex, Slot, as_value
from .arguments import Argument, Common, placement_of, resolve_batch, resolve_size
from .base import Family
from .torch_classes import (
    arguments_of,
    base_of,
    construct,
    is_real,
    learned_arguments,
)
from .torch_start import TorchStart
from .torch_steps import TorchSteps

__all__ = ["FromTorch", "from_torch"]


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
    if constraints.is_dependent(constraint) or is_real(constraint):
        return Constraint()
    base = base_of(constraint)
    if getattr(base, "lower_bound", None) == 0 and not hasattr(base, "upper_bound"):
        return Positive()
    return _Mapped(constraint)


def _axes(constraint: Any) -> int:
    return 0 if constraints.is_dependent(constraint) else constraint.event_dim


def _event_axes(kind: type[Distribution]) -> int:
    try:
        return kind.support.event_dim  # type: ignore[attr-defined]
    except (AttributeError, NotImplementedError):  # only an instance knows
        return 0


def _constant(name: str, value: Any, is_number: bool) -> Any:
    """An array in float64 on the host, without the leading axes along which it only repeats."""
    if isinstance(value, nn.Module):
        raise TypeError(f"{name} is a constant, so it cannot be a module.")
    if name == "temperature" and isinstance(value, int | float):  # torch takes only a tensor
        value = torch.tensor(value, dtype=torch.float64, device="cpu")
    if not (hasattr(value, "shape") or (is_number and isinstance(value, list | tuple))):
        return value
    if not isinstance(value, Tensor) and getattr(value, "ndim", 1) == 0:
        return value.item()
    tensor: Any = as_value(value, name)
    while is_number and tensor.ndim > 1 and (tensor == tensor[0]).all():
        tensor = tensor[0]
    return tensor


class FromTorch(TorchStart, TorchSteps):
    """See `from_torch`."""

    def __init__(self, kind: type[Distribution], common: Common, values: dict[str, Any]) -> None:
        event_axes = _event_axes(kind)
        side = self._side(kind, common, values) if event_axes == 2 else 0
        learned = learned_arguments(kind, values, side)
        numbers: Any = kind.arg_constraints if isinstance(kind.arg_constraints, dict) else ()
        held = {k: _constant(k, v, k in numbers) for k, v in values.items() if k not in learned}
        example, ordered = self._try(kind, learned, held, side)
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
        scalars = [k for k, v in learned.items() if joint and not vectors and not _axes(v)]
        axes = {k: max(_axes(v) + (not joint), 1) for k, v in learned.items()}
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
        self.support = "finite values" if self.traits.moving else f"values in {example.support}"
        if not self.has_modules and ordered:
            valid = self._is_valid(self._distribution(**self.constants()))
            placeholders = any(slot.is_placeholder for slot in slots.values())
            if not (placeholders or torch.as_tensor(valid).all()):
                raise ValueError(f"The values of {list(ordered)} must increase in that order.")

    @staticmethod
    def _side(kind: type[Distribution], common: Common, values: dict[str, Any]) -> int:
        """Of a matrix event: from n_features, a matrix among the values, or `dim`."""
        if (d := common.get("n_features")) is not None:
            if math.isqrt(d) ** 2 != d:
                raise ValueError(f"A row holds a square matrix, so n_features cannot be {d}.")
            return math.isqrt(d)
        for name in ("scale_tril", "covariance_matrix", "precision_matrix"):
            if name in values and not isinstance(values[name], nn.Module):
                return as_value(values[name], name).shape[-1]  # type: ignore[union-attr]
        if "dim" in values:
            return values["dim"]
        raise TypeError(
            f"A row holds one matrix of {kind.__name__}, flattened. Give its size: dim if the "
            "class takes it, or else n_features, the number of its entries."
        )

    @staticmethod
    def _try(
        kind: type[Distribution],
        learned: dict[str, Any],
        held: dict[str, Any],
        side: int,
    ) -> tuple[Any, tuple[str, ...]]:
        """An instance, and the order of the arguments that bound each other.

        The instance has a batch of one model, and arguments whose own axes are of size 1 or `side`.
        """
        dependent = [name for name, one in learned.items() if constraints.is_dependent(one)]
        for ordered in itertools.permutations(dependent):
            trial = {}
            for name, one in learned.items():
                raw = 2.0 * ordered.index(name) if name in ordered else math.log(side + 2)
                shape = (1, *(side or 1,) * _axes(one))
                trial[name] = _constraint(one).to_value(
                    torch.full(shape, raw, dtype=torch.float64, device="cpu")
                )
            example = construct(kind, held | trial)
            checks = ((example.arg_constraints[name], trial[name]) for name in ordered)
            if all(constraints.is_dependent(one) or one.check(v).all() for one, v in checks):
                break
        else:
            raise TypeError(f"No order of {dependent} meets the constraints of {kind.__name__}.")
        if len(example.batch_shape) > 1:
            raise ValueError(
                f"The constants of {kind.__name__} must be single numbers, or one for each column."
            )
        return example, ordered

    def __getattr__(self, name: str) -> Any:
        slots = self.__dict__.get("_modules", {}).get("slots", ())
        if name not in slots:
            return super().__getattr__(name)
        return (
            self.user_value(name).to(self.dtype)
            if isinstance(slots[name], Slot)
            else slots[name].module
        )

    def narrow(self, columns: list[int], known: Rows | None) -> None:
        d = self.n_features
        super().narrow(columns, known)
        self.held = {
            name: value[columns] if getattr(value, "shape", ()) == (d,) else value
            for name, value in self.held.items()
        }
        vars(self).pop("traits", None)

    def extra_repr(self) -> str:
        return f"{self._title}, {super().extra_repr()}"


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
            values[name] = values[name].unsqueeze(-1 - _axes(constraint))
    return from_torch(kind, **values, **keywords)
