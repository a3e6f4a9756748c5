"""The one loop, which owns history, stopping, callbacks and rollback."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from .problem import Problem, Step
from .result import Status
from .stopping import Stopping

__all__ = ["Snapshot", "iterate"]

# On a device, a small problem's iteration is shorter than the wait for a read.
_SMALL_WORK = 1 << 28
_ITERATIONS_PER_READ = 8


class Snapshot:
    """A copy of a model's values, to return to."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.tensors = [tensor.detach() for tensor in (*model.parameters(), *model.buffers())]
        self.take()

    def take(self) -> None:
        self.copies = [tensor.clone() for tensor in self.tensors]

    def restore(self) -> None:
        for tensor, copy in zip(self.tensors, self.copies):
            tensor.copy_(copy)


def _waits(problem: Problem) -> bool:
    """Whether to run ahead of the reads."""
    model = problem.model
    work = problem.data.n_weighted * model.n_features * model.n_latent * problem.size
    return model.device.type != "cpu" and work < _SMALL_WORK


def _read(steps: list[Step]) -> list[Step]:
    return steps if steps[0].objective.is_cpu else _transfer(steps)


def _transfer(steps: list[Step]) -> list[Step]:
    """The steps on the host, by one read."""
    names = "objective", "pending", "decrement"
    own = [{k: t for k in names if (t := getattr(step, k)) is not None} for step in steps]
    tensors = [tensor for named in own for tensor in named.values()]
    flat = torch.cat([tensor.flatten() for tensor in tensors]).cpu()
    parts = iter(flat.split([tensor.numel() for tensor in tensors]))
    return [
        step._replace(**{name: next(parts).view(t.shape) for name, t in named.items()})
        for step, named in zip(steps, own)
    ]


def iterate(
    problem: Problem,
    steps: Iterator[Step],
    max_iter: int,
    tol: float | Stopping,
    watch: Callable[[list[Tensor]], bool] | None = None,
    history: list[Tensor] | None = None,
    patient: bool = True,
) -> tuple[list[Tensor], Status]:
    """On an exception the model is left at its last whole iteration.

    `watch` sees the history after each entry, and may stop the fit; if `patient`, it may see
    several at once. The history is empty if the start is not finite.
    """
    stopping = tol if isinstance(tol, Stopping) else Stopping(problem, tol)
    patient, snapshot, history = (
        patient and _waits(problem),
        Snapshot(problem.module),
        history or [],
    )
    status = stopping.verdict()
    try:
        while status is None and len(history) <= max_iter:
            ahead = _ITERATIONS_PER_READ if patient and history else 1
            batch = _read([next(steps) for _ in range(min(ahead, max_iter + 1 - len(history)))])
            objectives = [step.objective.numpy().reshape(problem.size, -1).sum(1) for step in batch]
            if not all(np.isfinite(objective).all() for objective in objectives):
                snapshot.restore()
                return history, "diverged"
            for step, objective in zip(batch, objectives):
                stopping.update(objective, step)
            if (status := stopping.verdict()) == "decreased" and stopping.fell.all():
                snapshot.restore()
                return history, status
            snapshot.take()
            for step in batch:
                history.append(step.objective)
                if watch is not None and watch(history):
                    status = status or "stopped"
    except BaseException:
        snapshot.restore()
        raise
    return history, status or ("decreased" if stopping.fell.any() else "max_iter")
