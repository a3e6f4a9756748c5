"""A user's torch optimizer, scheduler and gradient clipping."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ..parameters import Slot

__all__ = ["Evaluation", "OptimizerLike", "SchedulerLike", "Stepper"]

OptimizerLike = Optimizer | Callable[[Iterable[Tensor]], Optimizer] | None
SchedulerLike = LRScheduler | Callable[[Optimizer], LRScheduler] | None
# The objective and its gradient by each parameter.
Evaluation = tuple[Tensor, list[Tensor]]


class Stepper:
    """`optimizer` and `scheduler` are instances, or functions that make them."""

    def __init__(
        self,
        optimizer: Any,
        parameters: list[Any],
        scheduler: SchedulerLike = None,
        clip: float | None = None,
    ) -> None:
        if not (isinstance(optimizer, Optimizer) or callable(optimizer)):
            raise TypeError(f"optimizer must be a torch optimizer or make one, not {optimizer!r}.")
        if clip is not None and not clip > 0:
            raise ValueError(f"clip is the largest gradient norm, so it cannot be {clip!r}.")
        self.optimizer: Optimizer = (
            optimizer if isinstance(optimizer, Optimizer) else optimizer(parameters)
        )
        self.scheduler: Any = scheduler(self.optimizer) if callable(scheduler) else scheduler
        if self.scheduler is not None and self.scheduler.optimizer is not self.optimizer:
            raise ValueError("The scheduler has another optimizer. Pass that one, or a function.")
        # The share of each step that a fit which must not fall takes.
        self.clip, self.length = clip, torch.ones((), dtype=torch.float64, device="cpu")
        if not any(map(self.holds, parameters)):
            raise ValueError(
                "The optimizer holds none of the parameters that need gradients. Build it from "
                "model.parameters()."
            )

    def holds(self, parameter: Tensor) -> bool:
        return any(p is parameter for group in self.optimizer.param_groups for p in group["params"])

    def held(self, slots: Iterable[Slot]) -> list[Slot]:
        return [slot for slot in slots if self.holds(slot.raw)]

    def step(
        self,
        parameters: list[Any],
        n: float | Tensor,
        known: Evaluation,
        evaluate: Callable[[], Evaluation],
    ) -> None:
        """One step on minus the objective over n, which moves only `parameters`.

        `known` is its value here; `evaluate` serves optimizers that try other points.
        """
        waiting = [known]

        @torch.no_grad()
        def closure() -> Any:
            objective, gradients = waiting.pop() if waiting else evaluate()
            for parameter, gradient in zip(parameters, gradients):
                parameter.grad = (gradient / -n).to(parameter.dtype)
            if self.clip is not None:
                torch.nn.utils.clip_grad_norm_(parameters, self.clip)
            return objective.sum() / -n

        self.optimizer.zero_grad()
        try:
            self.optimizer.step(closure)
        finally:
            self.optimizer.zero_grad()
        if self.scheduler is not None and not isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step()

    def adapt(self, accepted: Tensor) -> None:
        factor = torch.where(accepted, 2.0, 0.25)
        self.length = (self.length.to(factor.device) * factor).clamp(1e-12, 1.0)

    def observe(self, loss: float) -> None:
        """The loss at the end of an iteration."""
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(loss)

    def state_dict(self) -> dict[str, Any]:
        scheduler = self.scheduler and self.scheduler.state_dict()
        return {
            "kind": type(self.optimizer).__name__,
            "optimizer": self.optimizer.state_dict(),
            "scheduler": scheduler,
            "length": self.length,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("kind", own := type(self.optimizer).__name__) != own:
            raise ValueError(f"The saved state is of the optimizer {state['kind']}, not {own}.")
        self.optimizer.load_state_dict(state["optimizer"])
        self.length = state["length"]
        if self.scheduler is not None:
            self.scheduler.load_state_dict(state["scheduler"])
