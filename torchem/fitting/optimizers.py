"""A user's torch optimizer over a model's slots."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..parameters import Slot

__all__ = ["Evaluation", "OptimizerLike", "build", "held_by", "optimize"]

OptimizerLike = Optimizer | Callable[[Iterable[Tensor]], Optimizer] | None
# The log-likelihood and its gradient by each slot.
Evaluation = tuple[Tensor, list[Tensor]]


def held_by(optimizer: Optimizer, slots: list[Slot]) -> list[Slot]:
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    return [slot for slot in slots if id(slot.raw) in held]


def build(optimizer: OptimizerLike, slots: list[Slot]) -> Optimizer | None:
    """An optimizer that holds at least one of the slots, from an instance or a factory."""
    if optimizer is None or not slots:
        return None
    if not isinstance(optimizer, Optimizer):
        if not callable(optimizer):
            raise TypeError(f"optimizer must be a torch optimizer or make one, not {optimizer!r}.")
        return optimizer([slot.raw for slot in slots])
    if not held_by(optimizer, slots):
        raise ValueError(
            "The optimizer holds none of the parameters that need gradients. Build it from "
            "model.parameters()."
        )
    return optimizer


def optimize(
    optimizer: Optimizer,
    slots: list[Slot],
    n: float | Tensor,
    known: Evaluation,
    evaluate: Callable[[], Evaluation],
) -> None:
    """One step on the mean negative log-likelihood, which moves only `slots`.

    `known` is its value here; `evaluate` serves optimizers that try other points.
    """
    waiting = [known]

    @torch.no_grad()
    def closure() -> Any:
        objective, gradients = waiting.pop() if waiting else evaluate()
        for slot, gradient in zip(slots, gradients):
            slot.raw.grad = (gradient / -n).to(slot.raw.dtype)
        return objective.sum() / -n

    optimizer.zero_grad()
    try:
        optimizer.step(closure)
    finally:
        optimizer.zero_grad()
