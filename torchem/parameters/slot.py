"""One parameter of a family."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from ..data import as_tensor
from ..memory import require_memory
from ..numerics import all_finite, all_hold, may_hold
from .constraints import Constraint

__all__ = ["Device", "Placement", "Slot", "as_value"]

Device = torch.device | str | int | None

# The finite raw value that lies under an edge.
_UNDER_EDGE = 20.0


def as_value(value: Any, name: str) -> Tensor | None:
    """A constructor's value as a float64 tensor on the host."""
    if value is None:
        return None
    if isinstance(value, Tensor) and value.requires_grad:
        raise ValueError(
            f"{name} requires grad, but a value is only copied as the start, so no gradient "
            f"would reach it. Pass {name}.detach()."
        )
    tensor = as_tensor(value, name).cpu().double()
    if all_finite(tensor):
        return tensor
    if tensor.isnan().any() or (tensor.isinf().any() and not name.endswith("logits")):
        raise ValueError(f"{name} must be finite.")
    return tensor


class Placement(NamedTuple):
    """Where parameters live, whether the user chose it, and whether they named that dtype.

    A user's module chooses its own dtype without naming it.
    """

    dtype: torch.dtype
    device: torch.device
    chosen: bool
    named: bool = False

    @staticmethod
    def of(dtype: torch.dtype | None, device: Device, *values: Any) -> Placement:
        """The user's choice, or else that of the given tensors and arrays, or torch's default."""
        chosen, named = dtype is not None or device is not None, dtype is not None
        if dtype is None:
            wide = any(str(getattr(value, "dtype", "")).endswith("float64") for value in values)
            dtype = torch.float64 if wide else torch.get_default_dtype()
        if not dtype.is_floating_point:
            raise TypeError(f"dtype must be a floating-point type, not {dtype}.")
        if device is None:
            devices = [value.device for value in values if isinstance(value, Tensor)]
            device = devices[0] if devices else torch.get_default_device()
        return Placement(dtype, torch.device(device), chosen, named)


def _require_room(shape: tuple[int, ...]) -> None:
    """For the parameter, its float64 start and one more copy."""
    require_memory(24 * math.prod(shape), torch.device("cpu"))


class Slot(nn.Module):
    """An unconstrained `nn.Parameter` and its constraint; calling it gives the value in float64.

    Args:
        constraint: maps raw numbers to the value and back.
        batch_shape: the leading axes, which index models.
        event_shape: the shape of one model's raw values.
        raw: the start, which broadcasts; None draws a placeholder.
        placement: the dtype and device.
        noise: the standard deviation of a placeholder's raw values.
        around: their mean.
        fixed: whether it is a constant, which no fit moves.
        tied: whether the models on the last batch axis share one value.

    Attributes:
        edge: where the raw value stands for ±inf: ±1 if estimated, ±2 if structural, else 0. The
            stored number stays finite, so that weight decay cannot make it NaN.
    """

    edge: Tensor | None
    around, fixed, dtype_is_named, _assigned = 0.0, False, True, False

    def __init__(
        self,
        constraint: Constraint,
        batch_shape: tuple[int, ...],
        event_shape: tuple[int, ...],
        raw: Tensor | None = None,
        placement: Placement | None = None,
        *,
        noise: float = 0.0,
        around: float = 0.0,
        fixed: bool = False,
        tied: bool = False,
    ) -> None:
        super().__init__()
        self.constraint, self.event_shape = constraint, torch.Size(event_shape)
        self.noise, self.around, self.fixed, self.tied = noise, around, fixed, tied
        dtype, device, chosen, self.dtype_is_named = placement or Placement.of(None, None)
        self._given, self._follows_data = raw is not None, not chosen
        shape = self._shape(batch_shape)
        _require_room(shape)
        start = self._placeholder(shape) if raw is None else raw.expand(shape)
        with torch.inference_mode(False):
            self.raw = nn.Parameter(torch.empty(shape, dtype=dtype, device=device), not fixed)
            self.register_buffer("edge", None)
            if constraint.has_edges:
                self.edge = torch.empty(shape, dtype=torch.int8, device=device)
        self.give(start)
        self.remember(start)

    def _shape(self, batch_shape: tuple[int, ...]) -> tuple[int, ...]:
        shared = (*batch_shape[:-1], 1) if self.tied and batch_shape else batch_shape
        return (*shared, *self.event_shape)

    def _placeholder(
        self, shape: tuple[int, ...], generator: torch.Generator | None = None
    ) -> Tensor:
        raw = torch.full(shape, self.around, dtype=torch.float64, device="cpu")
        return raw.normal_(self.around, self.noise, generator=generator) if self.noise else raw

    def remember(self, start: Tensor) -> None:
        """Keep the exact start until the first fit, to recognise it and to promote it."""
        self._start: Tensor | None = start.clone()

    @property
    def frozen(self) -> bool:
        return self.fixed or not self.raw.requires_grad

    @property
    def batch_shape(self) -> torch.Size:
        return self.raw.shape[: self.raw.ndim - len(self.event_shape)]

    def read(self) -> Tensor:
        """The raw values in float64, infinite at the edges. Never a view of the parameter."""
        raw: Tensor = self.raw
        raw = raw.clone() if raw.dtype == torch.float64 else raw.double()
        if self.constraint.has_edges and may_hold(edge := cast(Tensor, self.edge)):
            return torch.where(edge == 0, raw, edge * torch.inf)
        return raw

    def forward(self) -> Tensor:
        return self.constraint.to_value(self.read())

    def value(self) -> Tensor:
        """The value in the parameter's own dtype."""
        return self().to(self.raw.dtype)

    def write(self, raw: Tensor, where: Tensor | None = None) -> None:
        """Set the raw values in place, for the models at which `where`, `(*batch,)`, holds.

        Structural edges stay.
        """
        raw = raw.detach()
        if where is not None and not all_hold(where):
            raw = raw.where(
                where.view(where.shape + (1,) * len(self.event_shape)), self.read().detach()
            )
        if self.constraint.has_edges:
            edge: Any = self.edge
            if may_hold(edge) or not all_finite(raw):
                signs = raw.sign().where(raw.isinf(), 0).to(torch.int8)
                edge.copy_(edge.where(edge.abs() == 2, signs))
                raw = raw.nan_to_num(torch.nan, _UNDER_EDGE, -_UNDER_EDGE)
        self.raw.detach().copy_(raw)

    def give(self, raw: Tensor) -> None:
        """`write` for the user's own values, whose infinite entries become structural."""
        if self.edge is not None:
            self.edge.copy_((2 * raw.sign()).where(raw.isinf(), 0))
        self.write(raw.to(self.raw.device))

    def assign(self, value: Tensor, where: Tensor | None = None) -> None:
        """`write` for a natural value."""
        self.write(self.constraint.to_raw(value), where)

    def n_free(self) -> int:
        """The degrees of freedom that a fit estimates."""
        if self.frozen:
            return 0
        fixed = torch.zeros_like(self.raw) != 0 if self.edge is None else self.edge.abs() == 2
        return self.constraint.n_free(self.raw, fixed)

    @property
    def untouched(self) -> bool:
        """Whether no fit, optimizer or load has changed it since construction."""
        if self._start is None:
            return False
        raw = self.raw.detach()
        coarsest = raw.dtype if raw.element_size() < 4 else torch.float32
        raw = self.read() if self.constraint.has_edges else raw
        return torch.equal(raw.cpu().type(coarsest), self._start.type(coarsest))

    @property
    def is_placeholder(self) -> bool:
        return not self._given and not self.frozen and self.untouched

    @property
    def is_given(self) -> bool:
        """Whether a constructor, `assign` or a load set it, and no fit has run since."""
        return self._assigned or (self._given and self.untouched)

    @property
    def follows_data(self) -> bool:
        """Whether the first fit's data chooses its dtype and device."""
        return self._follows_data and self.untouched

    @property
    def placement(self) -> Placement:
        return Placement(
            self.raw.dtype, self.raw.device, not self.follows_data, self.dtype_is_named
        )

    def place(
        self, dtype: torch.dtype, device: torch.device, chosen: bool = False, named: bool = False
    ) -> None:
        """Move it, keeping the Parameter that optimizers hold and an untouched start exact."""
        start = self._start if self.untouched else None
        self._follows_data &= not chosen
        self.dtype_is_named |= named
        with torch.inference_mode(False):
            super()._apply(lambda t: t.to(device, dtype if t.is_floating_point() else None))
        if start is not None:
            self.write(start.to(device))

    def forget(self) -> None:
        """Make the present values a placeholder, which a start may replace."""
        self._given = False
        self.remember(self.read().detach().cpu())

    def settle(self, assigned: bool = False) -> None:
        """Mark the value as fitted, or as `assigned` by the user."""
        self._start, self._assigned = None, assigned

    def _apply(self, *args: Any, **kwargs: Any) -> Slot:
        # The user has called .to(), .double() or the like.
        self._follows_data, self.dtype_is_named = False, True
        return super()._apply(*args, **kwargs)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        if prefix + "raw" in state:
            if self.follows_data:  # a fresh model takes the dtype that the saved one took
                self.place(state[prefix + "raw"].dtype, self.raw.device)
            self.settle(assigned=True)
        super()._load_from_state_dict(state, prefix, *args)

    def rearrange(self, function: Callable[[Tensor], Tensor]) -> None:
        """Apply a function that selects or repeats along the batch axes."""
        with torch.inference_mode(False):
            self._hold(nn.Parameter(function(self.raw.detach()).clone(), not self.frozen))
            self.edge = None if self.edge is None else function(self.edge).clone()
        self.settle()

    def _hold(self, parameter: nn.Parameter) -> None:
        self.raw = parameter

    def take(self, raw: Tensor, event_ndim: int) -> None:
        """Hold raw values of another shape, for a constraint that has no edges."""
        self.event_shape = raw.shape[raw.ndim - event_ndim :]
        self.rearrange(lambda old: raw.to(old.dtype).contiguous())

    def insert_axis(
        self,
        position: int,
        size: int,
        batch_shape: torch.Size,
        afresh: bool,
        generator: torch.Generator | None,
    ) -> None:
        """Repeat along a new batch axis. `batch_shape` is the family's, before the change.

        Placeholders are drawn again; with `afresh`, so are all unfrozen values.
        """
        redraw = self.is_placeholder or (afresh and not self.frozen)
        start = self._start if self.untouched else None
        shape = self._shape((*batch_shape[:position], size, *batch_shape[position:]))
        _require_room(shape)
        self.rearrange(lambda t: t.unsqueeze(position).expand(shape).contiguous())
        if redraw:
            self._given, start = False, self._placeholder(shape, generator)
            # A template's copies are new models, but a search's restarts keep the given zeros.
            (self.write if generator else self.give)(start.to(self.raw.device))
            self.remember(start.where(self.read().isfinite().cpu(), self.read().detach().cpu()))
        elif start is not None:
            self.remember(start.unsqueeze(position).expand(shape))

    def extra_repr(self) -> str:
        return f"{tuple(self.raw.shape)}" + (", frozen" if self.frozen else "")
