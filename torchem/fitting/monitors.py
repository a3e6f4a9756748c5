"""What watches a fit after each iteration: held-out data, curves, the bar and the callback."""

import time
from contextlib import ExitStack
from typing import Any

import numpy as np
from torch import Tensor

from .board import Board
from .loop import Snapshot
from .options import Options
from .problem import Problem
from .result import Progress

__all__ = ["Watch"]

_LONG_FIT_SECONDS = 2.0


class Watch:
    """Called with each iteration's total objective; answers whether to stop.

    Attributes:
        held_out: the mean log-likelihood of the validation data at each iteration.
        best: the iteration with the best held-out objective, that objective, and the values then.
    """

    def __init__(self, problem: Problem, options: Options, stack: ExitStack, trainer: Any) -> None:
        self.problem, self.options, self.stack, self.trainer = problem, options, stack, trainer
        self.score = (
            None
            if options.validation is None
            else problem.scorer(options.validation, options.fields)
        )
        self.held_out: list[float] = []
        self.best: tuple[int, float, Tensor, Snapshot] | None = None
        self.board, self.bar, leads = None, None, problem.data.ranks.leads  # type: Any, Any, bool
        if leads and (options.log_dir is not None or options.writer is not None):
            self.board = Board(options.log_dir, options.writer)
            stack.callback(self.board.close)
        wait = 0 if options.progress else _LONG_FIT_SECONDS
        self.shown_from = time.monotonic() + (
            wait if leads and options.progress is not False else np.inf
        )

    def __call__(self, iteration: int, objective: Tensor) -> bool:
        problem, options, n = self.problem, self.options, self.problem.data.n
        log_likelihood, scalars, stop = objective - problem.host_prior(), {}, False
        if self.score is not None:
            scalars["held_out_log_likelihood"], merit = self.score()
            self.held_out.append(scalars["held_out_log_likelihood"])
            if self.best is None or merit > self.best[1]:
                self.best = iteration, merit, log_likelihood, Snapshot(problem.module)
            stop = self.exhausted(iteration)
        if self.trainer is not None and iteration:
            self.trainer.observe(-(merit if self.score else objective.mean().item() / n))
        if self.board is not None:
            scalars |= {f"loss/{name}": loss for name, loss in problem.losses.items()}
            scalars["log_likelihood"] = log_likelihood.mean().item() / n
            self.board.write(iteration, problem.model, n, objective, scalars, problem.sample)
        if time.monotonic() >= self.shown_from:
            self._show(iteration, log_likelihood.mean().item() / n)
        if options.callback is not None and iteration:
            answer = options.callback(Progress(problem.model, iteration, log_likelihood, n))
            stop |= problem.data.ranks.any(
                isinstance(answer, bool | np.bool_ | Tensor) and bool(answer)
            )
        return stop

    def exhausted(self, iteration: int) -> bool:
        return bool(
            self.best
            and self.options.patience
            and iteration - self.best[0] >= self.options.patience
        )

    @property
    def needs_model(self) -> bool:
        """Whether the model must hold each iteration's values when that is reported."""
        return bool(self.options.callback or self.score or self.board or self.problem.has_priors)

    def state_dict(self) -> dict[str, Any]:
        best = self.best and (*self.best[:3], self.best[3].copies)
        return {"held_out": self.held_out, "best": best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.held_out = state["held_out"]
        if state["best"] is not None:
            iteration, merit, log_likelihood, copies = state["best"]
            self.best = iteration, merit, log_likelihood, Snapshot(self.problem.module)
            self.best[3].copies = copies

    def _show(self, iteration: int, mean: float) -> None:
        if self.bar is None:
            from tqdm.auto import tqdm

            total, leave = (
                self.options.max_iter if self.options.tol == 0 else None,
                bool(self.options.progress),
            )
            self.bar = self.stack.enter_context(
                tqdm(desc="fit", total=total, initial=iteration, leave=leave)
            )
        self.bar.set_postfix_str(f"log-likelihood {mean:.6f}", refresh=False)
        self.bar.update(iteration - self.bar.n)

    def finish(self, iteration: int, log_likelihood: Tensor) -> Tensor:
        """Go back to the best held-out iteration. Returns the log-likelihood of the result."""
        if self.best is not None and self.options.patience is not None:
            _, _, log_likelihood, snapshot = self.best
            snapshot.restore()
        log_likelihood = self.problem.finish(log_likelihood)
        if self.board is not None:
            self.board.write_pictures(iteration, self.problem.model, self.problem.sample())
        return log_likelihood
