"""From a constructor's keywords to sizes and slots."""

from collections.abc import Iterable
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor, nn

from ..parameters import Constraint, Device, Placement, Predictor, Slot, as_value, output_size

__all__ = [
    "Argument",
    "Common",
    "Reading",
    "Shape",
    "check",
    "placement_of",
    "resolve_batch",
    "resolve_size",
]

Shape = int | Iterable[int] | None


class Common(TypedDict, total=False):
    """The keywords of every family."""

    n_features: int | None
    missing: bool
    batch_shape: Shape
    device: Device
    dtype: torch.dtype | None


def resolve_size(name: str, size: int | None, *found: int, default: int | None = 1) -> int:
    """A size as stated or as values show it. A value's axis of 1 broadcasts."""
    if size is None:
        size = max(found, default=default)
    if size is None:
        raise TypeError(f"Give {name}, or values that show it.")
    if isinstance(size, bool) or not hasattr(size, "__index__") or size < 1:
        raise ValueError(f"{name} must be a positive integer, not {size!r}.")
    if any(other not in (1, size) for other in found):
        raise ValueError(f"{name} is {size}, but the values have axes of size {list(found)}.")
    return int(size)


def resolve_batch(batch_shape: Shape, *found: tuple[int, ...]) -> torch.Size:
    """The batch shape as stated or as values show it."""
    if batch_shape is not None:
        sizes = batch_shape if isinstance(batch_shape, Iterable) else (batch_shape,)
        batch_shape = torch.Size(resolve_size("Each size of batch_shape", size) for size in sizes)
    try:
        shape = torch.Size(np.broadcast_shapes(batch_shape or (), *found))
    except ValueError:
        shape = None
    if shape is None or batch_shape not in (None, shape):
        raise ValueError(
            f"The values' batch axes {[tuple(axes) for axes in found]} do not broadcast"
            + ("." if batch_shape is None else f" to {tuple(batch_shape)}.")
        )
    return shape


def check(constraint: Constraint, value: Tensor, name: str) -> Tensor:
    """The raw form of a value that meets its constraint."""
    if requirement := constraint.violation(value):
        raise ValueError(f"{name} must {requirement}.")
    return constraint.to_raw(value)


class Argument:
    """One parameter as the user gave it: a value, its raw form, a module for either, or nothing.

    `forms` is the value's keyword and then, if it has one, the raw form's. `scalar` is for one
    number a model, not one a column. `slot_options` go to `Slot`.
    """

    def __init__(
        self,
        constraint: Constraint,
        forms: dict[str, Any],
        scalar: bool = False,
        **slot_options: Any,
    ) -> None:
        self.constraint, self.options, self.scalar = (
            constraint,
            {"noise": 0.5, **slot_options},
            scalar,
        )
        given = [name for name, value in forms.items() if value is not None]
        if len(given) > 1:
            raise ValueError(f"Give {given[0]} or {given[1]}, not both.")
        self.name = next(iter(forms))
        self.keyword = given[0] if given else self.name
        self.source, self.raw = forms[self.keyword], None
        if self.source is not None and not isinstance(self.source, nn.Module):
            value: Any = as_value(self.source, self.keyword)
            value = value.unsqueeze(-1) if scalar else value
            self.raw = check(constraint, value, self.name) if self.keyword == self.name else value

    def sizes(self, axis: int = -1) -> tuple[int, ...]:
        """The size that it shows of one axis, if any."""
        if self.scalar:
            return ()
        if isinstance(self.source, nn.Module):
            size = output_size(self.source) if axis == -1 else None
            return () if size is None else (size,)
        return () if self.raw is None else self.raw.shape[axis:][: self.raw.ndim >= -axis]

    def batch(self, event_ndim: int = 1) -> tuple[int, ...]:
        return () if self.raw is None else self.raw.shape[:-event_ndim]

    def build(self, batch: torch.Size, event: tuple[int, ...], placement: Placement) -> Any:
        event = (1,) if self.scalar else event
        if not isinstance(self.source, nn.Module):
            return Slot(self.constraint, batch, event, self.raw, placement, **self.options)
        if self.options.get("fixed") or self.options.get("tied"):
            raise TypeError(f"{self.keyword} is fixed or tied, so it cannot be a module.")
        returns_raw = self.keyword != self.name
        return Predictor(
            self.source, self.keyword, returns_raw, self.constraint, batch, event, placement
        )


def placement_of(common: Common, *sources: Any) -> Placement:
    """A module's own dtype and device count as chosen."""
    if unknown := set(common) - set(Common.__annotations__):
        raise TypeError(f"The family got an unexpected keyword argument {unknown.pop()!r}.")
    dtype, device = common.get("dtype"), common.get("device")
    modules = (source for source in sources if isinstance(source, nn.Module))
    for parameter in (parameter for module in modules for parameter in module.parameters()):
        own = Placement.of(dtype or parameter.dtype, parameter.device if device is None else device)
        return own._replace(named=dtype is not None)
    return Placement.of(dtype, device, *sources)


class Reading:
    """The attribute that reads a slot's value, or with `raw_of` its raw form, or its module."""

    def __init__(self, raw_of: str | None = None) -> None:
        self.raw_of = raw_of

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, family: Any, owner: type | None = None) -> Any:
        if family is None:
            return self
        name = self.raw_of or self.name
        slot = family.slots[name]
        if isinstance(slot, Predictor) and slot.keyword == self.name:
            return slot.module
        if isinstance(slot, Predictor) and slot.conditional:
            raise ValueError(
                f"{self.name} depends on the covariates. Read .{slot.keyword} for the module, or "
                "call expectation(given) or to_torch(given)."
            )
        if self.raw_of:
            return family.constants()[name].to(family.dtype)
        return family.user_value(name).to(family.dtype)
