"""When to stop: an estimate of the gain still to come, from the objective alone."""

from typing import Any

import numpy as np
import torch

from .problem import Problem, Step
from .result import Status

__all__ = ["Stopping", "default_tolerance"]

# Iterations whose gains are taken together, so that one rejected step decides nothing.
_WINDOW = 2
# A few steps can look converged by chance, so their estimate must be this much smaller.
_MARGIN = 10


def default_tolerance(problem: Problem) -> float:
    """In nats: far below a standard error on small problems.

    On the largest it is 0.001 a row, or a fiftieth of what the parameters gain by chance alone.
    """
    data, parameters = problem.data, max(1, problem.model.n_parameters / problem.size)
    n, rows = (
        total / (1 if data.counts is None else problem.size) for total in (data.n, data.n_weighted)
    )
    return n * max(1e-3, parameters / 100 / rows) * min(1.0, rows * parameters / 1e9) ** 1.25


class Stopping:
    """Judges each independent model's run; `settled` marks those that have converged."""

    def __init__(self, problem: Problem, tol: float) -> None:
        self.problem, self.tol, self.fell = problem, tol, np.zeros(problem.size, bool)
        # The first step may fall, from a start that lies below the variance floor.
        self.may_fall = int(problem.below_floors())
        self.history: list[np.ndarray] = []
        self.settled, self.stalled = np.zeros((2, problem.size), bool)
        # The iteration at which each run was last restarted, and its objective there.
        self.restarted_at = np.zeros(problem.size, int)
        self.restarted_from = np.full(problem.size, -np.inf)
        n = problem.each_n
        self.unit = (n.cpu().numpy()[:, 0] if torch.is_tensor(n) else n) * problem.model.n_features
        # As shares of the objective: a change that is only rounding, and a fall that is not.
        self.noise, self.fault = (
            (1e-15, 1e-9) if problem.model.dtype == torch.float64 else (1e-12, 1e-5)
        )

    def remaining(self, window: int) -> np.ndarray:
        """Aitken's estimate: the gains of three windows go on shrinking by their slower ratio."""
        recent = np.array(self.history[-3 * window - 1 :])
        gains = np.abs(np.diff(recent[::window], axis=0))
        ratio = (gains[1:] / np.maximum(gains[:-1], 1e-150)).max(0).clip(0.5, 1 - 0.0005 * window)
        return np.ptp(recent[-window - 1 :], axis=0) * ratio / (1 - ratio)

    def update(self, objective: np.ndarray, step: Step) -> None:
        history, scale = self.history, np.abs(objective) + self.unit
        history.append(objective)
        n_iter = len(history) - 1
        if step.monotone and n_iter > self.may_fall:
            self.fell |= objective < history[-2] - self.fault * scale
        if not self.tol or not n_iter:
            return
        # However low the objective, a hundredth of a nat for each entry is not negligible.
        noise = self.noise * scale
        negligible = np.maximum(self.tol, np.minimum(self.fault * scale, self.unit / 100))
        expected = 0.0 if step.pending is None else step.pending.numpy()
        level = (np.abs(objective - history[-2]) <= noise) & (expected <= noise)
        if n_iter >= 3 * _WINDOW:
            remaining = _MARGIN * self.remaining(_WINDOW)
            if n_iter >= 6 * _WINDOW:
                remaining = np.minimum(remaining, self.remaining(min(n_iter // 4, 100)))
            level |= (remaining < self.tol) & (expected < self.tol)
        if step.monotone and n_iter > 6 * _WINDOW:  # only rounding lets it slip back or circle
            level |= (objective <= history[-6 * _WINDOW - 1]) & (expected < negligible)
        if step.restart is not None and (level := level & ~self.settled).any():
            level = self._confirmed(level, step, negligible)
        self.settled |= level

    def _confirmed(self, level: np.ndarray, step: Any, negligible: np.ndarray) -> np.ndarray:
        """Those of the runs that have levelled off for which nothing is left to gain.

        Steps also stop gaining when their length or the remembered curvature has collapsed. So
        either the exact information must promise nothing, or a restart must have gained nothing.
        """
        objective, n_iter, decrement = (
            self.history[-1],
            len(self.history) - 1,
            step.decrement.numpy(),
        )
        flat = (decrement < negligible) & (not self.problem.information_is_rough)
        waited = n_iter >= self.restarted_at + 3 * _WINDOW
        fruitless = waited & (objective - self.restarted_from < negligible)
        stalled = level & fruitless & (decrement > self._at_a_kink + negligible)
        if stalled.any() and self.problem.leave_kernels():  # the promise may be their rounding
            fruitless &= ~stalled
        self.stalled |= stalled & fruitless
        if (doubted := level & ~flat & ~fruitless & (waited | (self.restarted_at == 0))).any():
            self.restarted_at[doubted], self.restarted_from[doubted] = n_iter, objective[doubted]
            step.restart(doubted)
        return level & (flat | fruitless)

    @property
    def _at_a_kink(self) -> float:
        """The most that a gradient can promise at a maximum, where a few rows sit on kinks."""
        problem = self.problem
        if problem.has_priors or not all(family.smooth for family in problem.model.families()):
            return np.inf
        rows = problem.data.n / problem.data.n_weighted
        return rows * (2 + problem.model.n_parameters / problem.size)

    def verdict(self) -> Status | None:
        if not (self.tol and (self.settled | self.fell).all()):
            return None
        return "decreased" if self.fell.any() else "stalled" if self.stalled.any() else "converged"

    def statuses(self, overall: Status) -> list[Any]:
        """Each model's, where `overall` says why the others stopped."""
        rest = "max_iter" if overall in ("converged", "decreased", "stalled") else overall
        ends = [self.fell, self.stalled, self.settled]
        return np.select(ends, ["decreased", "stalled", "converged"], rest).tolist()

    def state_dict(self) -> dict[str, Any]:
        return {
            "tol": self.tol,
            "history": np.array(self.history),
            "may_fall": self.may_fall,
            "settled": self.settled,
            "fell": self.fell,
            "stalled": self.stalled,
            "restarted_at": self.restarted_at,
            "restarted_from": self.restarted_from,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history, self.may_fall = list(state["history"].numpy()), int(state["may_fall"])
        if state["tol"] == self.tol:
            self.settled, self.fell = state["settled"].numpy(), state["fell"].numpy()
            self.stalled, self.restarted_at = (
                state["stalled"].numpy(),
                state["restarted_at"].numpy(),
            )
            self.restarted_from = state["restarted_from"].numpy()
