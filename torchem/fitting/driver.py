"""A whole fit: check, place, start, iterate, report."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data import Dataset, Source
from ..kernels import Plan
from ..memory import OUT_OF_MEMORY, require_memory
from ..model import Model
from ..ranks import Ranks
from .checkpoint import Checkpoint
from .edges import place_edges
from .graphs import GraphedProblem
from .loop import Snapshot, iterate
from .monitors import Watch
from .network import evaluating
from .options import Options
from .problem import Method, Problem, Step, follow_residuals
from .report import repairs_of, warn
from .rescue import is_hopeless, leave_plateau, refuse_impossible_rows, release_zeros, rescue
from .result import Fit, Status
from .start import generator_for, start
from .stopping import Stopping, default_tolerance
from .training import Task
from .widening import narrow_if_harmless, runs_in_float64

__all__ = ["check_model", "fit", "prepared", "run"]

# Float64 copies of the parameters that an iteration holds: statistics, whiteners and steps.
_WORKING_COPIES = 32


def check_model(model: Model) -> None:
    if not isinstance(model, Model):
        raise TypeError(f"The first argument must be a torchem model, not {type(model).__name__}.")
    if all(slot.frozen for slot in model.find()):
        raise ValueError("Every parameter is frozen, so there is nothing to fit. Call unfreeze().")
    if model.dtype not in (torch.float32, torch.float64):
        raise ValueError(f"The model is {model.dtype}, too coarse to fit. Call model.float().")


def _refuse_one_wide_row(model: Model, x: Any) -> None:
    """A value that is given for each row makes a column of each, and a vector then one row."""
    by_column = not any(getattr(family, "joint", False) for family in model.families())
    is_vector = getattr(x, "ndim", None) == 1 or (isinstance(x, list | tuple) and np.isscalar(x[0]))
    if is_vector and by_column and model.n_features > 1:
        raise ValueError(
            f"x is a vector of {model.n_features} numbers and the model has as many columns, so it "
            "would be fitted as one row. Values and constants such as total_count have one entry "
            "for each column, not for each row. For trials that differ by row, fit "
            "Multinomial(n_features=2) to the columns (successes, failures). If x is one row, "
            "pass it with shape (1, n_features)."
        )


@contextmanager
def prepared(
    model: Model,
    source: Source,
    plan: Plan,
    whole: bool,
    ranks: Ranks,
    widens: bool = False,
    network: torch.nn.Module | None = None,
) -> Iterator[tuple[Dataset, Callable[[], None]]]:
    """Check the data and move a fresh model to it.

    Gives the data and a function that commits: an exception before that undoes every change.
    `whole` is False for one batch of many, unless it has to start the model. With `widens`, a
    fresh model with modules becomes float64 if the data is. A `network` around the model is
    undone with it.
    """
    slots, home, names = model.find(), (model.dtype, model.device), model._column_names
    follows = all(slot.follows_data for slot in slots)
    data = Dataset(source, model, None if follows else home, plan, whole, ranks, widens)
    if widens and data.dtype != model.dtype and not runs_in_float64(model, data):
        data = Dataset(source, model, home, plan, whole, ranks)
    if whole and data.n_weighted == 1 and ranks.group is None:
        _refuse_one_wide_row(model, source.data)
    if whole and model.n_latent > max(data.n, data.n_weighted):
        raise ValueError(
            f"The model has {model.n_latent} components, but the data has only {data.n_weighted} "
            "rows. Use fewer components or more rows."
        )
    require_memory(_WORKING_COPIES * 8 * sum(slot.raw.numel() for slot in slots), data.device)
    if moves := home != (data.dtype, data.device):
        model._place(data.dtype, data.device)
    snapshot: Snapshot | None = Snapshot(network or model)

    def commit() -> None:
        nonlocal snapshot
        for slot in slots if snapshot else ():
            slot.settle()
        snapshot = None

    try:
        model._name_columns(source.names)
        fresh = [slot for slot in slots if slot.untouched] if ranks.group else []
        ranks.share(model)
        for slot in fresh:
            slot.remember(slot.read().detach().cpu())
        yield data, commit
    except BaseException as error:
        if snapshot is not None:
            snapshot.restore()
            model._name_columns(names)
            if moves:
                model._place(*home)
        if isinstance(error, torch.OutOfMemoryError):
            raise torch.OutOfMemoryError(OUT_OF_MEMORY) from error
        raise


def fit(model: Model, data: Any, options: Options, method: Method, trainer: Any = None) -> Fit:
    """`run`, with one warning for anything amiss."""
    result = run(model, data, options, method, trainer)
    if Ranks(options.process_group).leads:
        warn(result.status, result.repairs, options)
    return result


def run(model: Model, data: Any, options: Options, method: Method, trainer: Any = None) -> Fit:
    """`data` may be a `Task`. A `trainer` hears of each iteration, and has a state to save."""
    ranks, task = Ranks(options.process_group), data if isinstance(data, Task) else None
    with ExitStack() as stack:
        # Leaving inference mode turns gradients on, so it must come first.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        with ranks.together():
            source = task.source() if task else Source(data, options.aligned, options.fields, model)
        widens = method.own_steps and model._can_widen
        dataset, commit = stack.enter_context(
            prepared(
                model,
                source,
                Plan(options.backend, pools=True),
                True,
                ranks,
                widens,
                task.network if task else None,
            )
        )
        if options.cuda_graph and not (dataset.device.type == "cuda" and dataset.resident):
            raise ValueError("cuda_graph=True needs the model and the data on a CUDA device.")
        if model.conditional and not task:
            stack.enter_context(evaluating(model))
        problem, checkpoint = task.problem(dataset) if task else Problem(model, dataset), None
        if options.checkpoint is not None:
            checkpoint = Checkpoint(problem, method.name, options)
        if checkpoint and checkpoint.saved:
            checkpoint.restore_values()
        else:
            if options.max_iter:
                release_zeros(model, max(dataset.n, dataset.n_weighted))
            # Only textbook EM is meant to stay at a saddle.
            twins = method.searches or not method.own_steps
            start(model, dataset, options, method.searches, networks=method.own_steps, twins=twins)
            if options.max_iter and not task:
                place_edges(model, dataset)
            follow_residuals(model, dataset)
            ranks.share(problem.module)
            problem.generator = generator_for(options, dataset) if task else problem.generator
        watch = problem.track("watch", Watch(problem, options, stack, trainer))
        if task:
            problem.track("trainer", trainer)
        history, status, stopping = _iterate(problem, method, options, watch, checkpoint, commit)
        totals = torch.stack(history)
        log_likelihood = watch.finish(len(history) - 1, totals[-1] - problem.host_prior())
        statuses = stopping.statuses(status) * (model.batch_shape.numel() // problem.size)
        held_out = (
            torch.tensor(watch.held_out, dtype=torch.float64, device="cpu") if watch.score else None
        )
        repairs = repairs_of(problem, len(history) * (status == "max_iter"))
        if widens and model.dtype == torch.float64:
            log_likelihood = narrow_if_harmless(problem, log_likelihood)
        return Fit(log_likelihood, totals, status, repairs, tuple(statuses), held_out)


def _iterate(
    problem: Any,
    method: Method,
    options: Options,
    watch: Watch,
    checkpoint: Checkpoint | None,
    commit: Callable[[], None],
) -> tuple[list[Tensor], Status, Stopping]:
    tol = default_tolerance(problem) if options.tol is None else options.tol

    def after(history: list[Tensor]) -> bool:
        commit()
        problem.n_iter = len(history) - 1
        stop = watch(problem.n_iter, history[-1])
        if checkpoint:
            checkpoint.write(history)
        return stop

    def begin() -> tuple[Step, Iterator[Step]]:
        steps = method.steps(GraphedProblem(problem) if options.cuda_graph else problem)
        return next(steps), steps

    stopping, history = problem.track("stopping", Stopping(problem, tol)), []
    first, steps = begin()
    if checkpoint and checkpoint.saved:
        checkpoint.refuse_other_objective(first)
        checkpoint.restore_random_state()
        history = list(checkpoint.saved["history"])
        problem.n_iter = len(history) - 1
        commit()
    else:
        if is_hopeless(problem, first, options.max_iter):
            rescue(problem.model, problem.data, options)
            if options.max_iter and problem.module is problem.model:
                place_edges(problem.model, problem.data)
            first, steps = begin()
        if not first.objective.isfinite().all():
            refuse_impossible_rows(problem.model, problem.data)
        steps = chain([first], steps)
    patient = not (watch.needs_model or checkpoint or problem.module is not problem.model)
    limit = 0 if watch.exhausted(len(history) - 1) else options.max_iter
    history, status = iterate(problem, steps, limit, stopping, after, history, patient)
    may_go_on = method.searches and method.own_steps and len(history) <= limit
    if status == "converged" and may_go_on and leave_plateau(problem):
        stopping.settled[:] = False
        history, status = iterate(problem, begin()[1], limit, stopping, after, history, patient)
    if checkpoint and status not in ("diverged", "decreased"):
        checkpoint.write(history, finished=True)
    return history, "stopped" if limit < options.max_iter else status, stopping
