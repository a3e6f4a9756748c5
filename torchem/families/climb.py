"""A start for parameters of unknown meaning and units."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..parameters import Slot

__all__ = ["climb"]

_FEWEST_STEPS, _MOST_STEPS = 40, 300


def climb(
    objective: Callable[[], Tensor],
    slots: list[Slot],
    units: dict[Slot, Tensor] | None = None,
    limits: dict[Slot, tuple[Any, Any]] | None = None,
) -> None:
    """Raise each model's objective by Rprop, whose steps find any scale since they use only signs.

    Unlike torch's, it steps each model of a batch back from values that are not finite. Some
    slots may have known `units`, and `limits` on their raw values.
    """
    units, limits = units or {}, limits or {}
    steps = [torch.full_like(slot.read(), 0.1) * units.get(slot, 1.0) for slot in slots]
    signs = [torch.zeros_like(step) for step in steps]
    kept = [slot.read() for slot in slots]
    for taken in range(_MOST_STEPS):
        with torch.enable_grad():
            values = objective()
            gradients = torch.autograd.grad(
                values.sum(), [s.raw for s in slots], materialize_grads=True
            )
        promise = 0.0
        for i, (slot, gradient) in enumerate(zip(slots, gradients)):
            sound = values.isfinite().view(values.shape + (1,) * len(slot.event_shape))
            sign = gradient.sign().nan_to_num(0.0).where(sound, -signs[i])
            factor = torch.where(sign * signs[i] < 0, 0.5, 1.3)
            steps[i] = (steps[i] * factor).clamp_max(slot.constraint.longest_step)
            signs[i], kept[i] = sign, slot.read().where(sound, kept[i])
            low, high = limits.get(slot, (-torch.inf, torch.inf))
            target = (kept[i] + sign * steps[i] * sound).clamp_min(low).clamp_max(high)
            slot.write(target)
            gain = gradient * (target - kept[i]).where(sound, steps[i])
            promise = max(promise, float(gain.abs().nan_to_num(1.0).max()))
        # Small steps promise little only once they have stopped growing.
        if promise < 0.01 and taken >= _FEWEST_STEPS:
            break
    for slot, raw in zip(slots, kept):
        slot.write(raw)
