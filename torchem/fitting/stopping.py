"""When to stop: an estimate of the gain still to come, from the objective alone."""

from collections import deque

import numpy as np
import torch

from .problem import Problem
from .result import Status

__all__ = ["Stopping", "default_tolerance"]

# Iterations whose gains are taken together, so that one rejected step decides nothing.
_WINDOW = 2


def default_tolerance(n: float, n_rows: int) -> float:
    """In nats: far below a standard error on small data, and 1e-5 an observation on large."""
    return n * 1e-5 * min(1.0, n_rows / 100_000) ** 1.25


class Stopping:
    """Judges each independent model's run; `settled` marks those that have converged."""

    def __init__(self, problem: Problem, tol: float) -> None:
        self.tol, self.recent = tol, deque[np.ndarray](maxlen=3 * _WINDOW + 1)
        self.settled = np.zeros(problem.size, bool)
        self.fell = False
        self.n_seen = 0
        self.unit = problem.data.n * problem.model.n_features
        # As shares of the objective: a change that is only rounding, and a fall that is not.
        self.eps = 1e-15 if problem.model.dtype == torch.float64 else 1e-12
        self.fault = 1e-9 if problem.model.dtype == torch.float64 else 1e-5

    def remaining(self) -> np.ndarray:
        """Aitken's estimate: the gains go on shrinking by their slowest recent ratio."""
        marks = np.array(self.recent)[::_WINDOW]
        gains = np.abs(marks[1:] - marks[:-1])
        last = np.ptp(np.array(self.recent)[-_WINDOW - 1 :], axis=0)
        ratio = (gains[1:] / np.maximum(gains[:-1], 1e-300)).max(0).clip(0.5, 0.999)
        return last * ratio / (1 - ratio)

    def update(
        self, objective: np.ndarray, pending: np.ndarray | None, monotone: bool
    ) -> Status | None:
        self.n_seen += 1
        scale = np.abs(objective) + self.unit
        # The first step may fall, from a start that lies below the variance floor.
        if monotone and self.n_seen > 2:
            self.fell |= bool((objective < self.recent[-1] - self.fault * scale).any())
        self.recent.append(objective)
        if not self.tol or self.n_seen < 2:
            return None
        if self.fell:
            return "decreased"
        noise, expected = self.eps * scale, 0.0 if pending is None else pending
        self.settled |= (np.abs(objective - self.recent[-2]) <= noise) & (expected <= noise)
        if len(self.recent) == self.recent.maxlen:
            self.settled |= (self.remaining() < self.tol) & (expected < self.tol)
            if monotone and self.n_seen > len(self.recent):  # only rounding lets it slip back
                self.settled |= objective < self.recent[0]
        return "converged" if self.settled.all() else None
