"""CUDA graphs, for problems so small that launching their kernels takes most of the time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..hooks import Request
from .problem import Problem

__all__ = ["GraphedProblem"]


class _Replayed:
    """Runs a function once, captures its second call, and replays that from then on.

    Every call after the first must have the same tensors as arguments.
    """

    def __init__(self, function: Callable[..., Any], device: torch.device) -> None:
        self.function, self.device = function, device
        self.warm = False
        self.graph: Any = None
        self.result: Any = None

    def __call__(self, *arguments: Any) -> Any:
        if not self.warm:  # libraries set themselves up on a first call, which cannot be captured
            self.warm = True
            return self.function(*arguments)
        if self.graph is None:
            self.graph = torch.cuda.CUDAGraph()
            stream = torch.cuda.Stream(self.device)
            with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
                self.result = self.function(*arguments)
        self.graph.replay()
        return self.result


class GraphedProblem(Problem):
    """The E-step's graph reads the parameters in place, and the M-step's reads its outputs."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.model, problem.data)
        self.tracked, self.state = problem.tracked, problem.state
        self._e_step = _Replayed(problem.e_step, self.model.device)
        self._m_step = _Replayed(problem.m_step, self.model.device)

    def e_step(self) -> tuple[Tensor, Any]:
        objective, sums = self._e_step()
        return objective.clone(), sums

    def m_step(self, sums: Any, request: Request) -> None:
        self._m_step(sums, request)
