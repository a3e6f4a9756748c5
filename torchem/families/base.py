"""What all families share."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..data import Rows
from ..model import Model, Share, Start
from ..parameters import Constraint, Diagonal, Information, Slot, as_value
from ..statistics import add_up

__all__ = ["Family", "Shape", "check", "either", "resolve_batch", "resolve_size"]

Shape = int | Iterable[int] | None

# The part of each row that every component sees at the start, since zeros are absorbing.
_SOFTENING = 0.1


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


def either(constraint: Constraint, **forms: Any) -> Tensor | None:
    """The raw start from two keywords: the natural value, then the raw one."""
    (name, value), (raw_name, raw) = forms.items()
    if value is not None and raw is not None:
        raise ValueError(f"Give {name} or {raw_name}, not both.")
    value = as_value(value, name)
    return as_value(raw, raw_name) if value is None else check(constraint, value, name)


class Family(Model):
    """A distribution with parameters of its own, held in `slots`.

    You write `log_density`, and get scoring, mixtures, `mle` and `GEMTrainer`. Add `draw` for
    sampling. For `em`, add `statistics` and `maximize`, and name their slots in `closed_form`.
    """

    is_leaf = True
    closed_form: tuple[str, ...] = ()
    slots: Any

    def __init__(self, n_features: int, batch_shape: tuple[int, ...], **slots: Slot) -> None:
        super().__init__()
        self.n_features, self.batch_shape = n_features, torch.Size(batch_shape)
        self.slots = nn.ModuleDict(slots)

    def named_slots(self) -> dict[str, Slot]:
        return dict(self.slots.items())

    def set_value(self, name: str, value: Tensor) -> None:
        slot = self.slots[name]
        resolve_batch(slot.raw.shape, value.shape)
        raw = check(slot.constraint, value.expand(slot.raw.shape), name)
        slot.write(raw.to(self.device))
        slot.settle()

    def gather(self, blocks: Iterable[Rows], share: Share) -> Any:
        """`statistics` added over all rows."""
        return add_up(self.statistics(rows, share(rows)) for rows in self.chunks(blocks))

    def initialize(self, start: Start, share: Share, centres: Tensor) -> None:
        def softened(rows: Rows) -> Tensor:
            hard = share(rows)
            return hard.lerp(hard.mean(-2, keepdim=True), _SOFTENING) if hard.ndim > 1 else hard

        if any(self.slots[name] in start.request.slots for name in self.closed_form):
            self.maximize(self.gather(start.data, softened), start.request)

    def information(self, count: Tensor) -> dict[Slot, Information]:
        return {
            slot: Diagonal(count.view(count.shape + (1,) * len(slot.event_shape)))
            for slot in self.slots.values()
        }

    def extra_repr(self) -> str:
        return f"n_features={self.n_features}, batch_shape={tuple(self.batch_shape)}"
