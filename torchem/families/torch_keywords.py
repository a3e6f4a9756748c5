"""From the keywords of `from_torch` to constants, sizes and a first instance of the class."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, constraints, transform_to

from ..parameters import as_value
from .arguments import Common
from .torch_classes import construct

__all__ = ["as_constant", "axes_of", "example_of", "side_of"]


def axes_of(constraint: Any) -> int:
    """How many axes of a value the constraint ties together."""
    return 0 if constraints.is_dependent(constraint) else constraint.event_dim


def as_constant(name: str, value: Any, is_number: bool) -> Any:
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


def side_of(kind: type[Distribution], common: Common, values: dict[str, Any]) -> int:
    """Of a matrix event, from n_features, a matrix among the values, or `dim`. Otherwise 0."""
    try:
        if kind.support.event_dim != 2:  # type: ignore[attr-defined]
            return 0
    except (AttributeError, NotImplementedError):  # only an instance knows
        return 0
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


def example_of(
    kind: type[Distribution], learned: dict[str, Any], held: dict[str, Any], side: int
) -> tuple[Any, tuple[str, ...]]:
    """An instance, and the order of the arguments that bound each other.

    The instance has a batch of one model, and arguments whose own axes are of size 1 or `side`.
    """
    dependent = [name for name, one in learned.items() if constraints.is_dependent(one)]
    for ordered in itertools.permutations(dependent):
        trial = {}
        for name, one in learned.items():
            raw = 2.0 * ordered.index(name) if name in ordered else math.log(side + 2)
            shape = (1, *(side or 1,) * axes_of(one))
            value = torch.full(shape, raw, dtype=torch.float64, device="cpu")
            trial[name] = value if name in ordered else transform_to(one)(value)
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
