"""A whole fit: check, place, start, iterate, report."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..data import Dataset, Rows, Source, Tally
from ..kernels import Plan
from ..memory import OUT_OF_MEMORY, require_memory
from ..model import Model
from ..ranks import Ranks
from .checkpoint import Checkpoint
from .graphs import GraphedProblem
from .loop import Snapshot, iterate
from .monitors import Watch
from .network import evaluating
from .options import Options
from .problem import Method, Problem
from .report import repairs_of, warn
from .result import Fit, Status
from .start import generator_for, start
from .stopping import Stopping, default_tolerance
from .training import Task

__all__ = ["check_model", "fit", "prepared", "refuse_impossible_rows", "run"]

# Float64 copies of the parameters that an iteration holds: statistics, whiteners and steps.
_WORKING_COPIES = 32


def check_model(model: Model) -> None:
    if not isinstance(model, Model):
        raise TypeError(f"The first argument must be a torchem model, not {type(model).__name__}.")
    if all(slot.frozen for slot in model.find()):
        raise ValueError("Every parameter is frozen, so there is nothing to fit. Call unfreeze().")
    if model.dtype not in (torch.float32, torch.float64):
        raise ValueError(f"The model is {model.dtype}, too coarse to fit. Call model.float().")


@contextmanager
def prepared(
    model: Model, source: Source, plan: Plan, whole: bool, ranks: Ranks
) -> Iterator[tuple[Dataset, Callable[[], None]]]:
    """Check the data and move a fresh model to it.

    Gives the data and a function that commits: an exception before that undoes every change.
    `whole` is False for one batch of many, unless it has to start the model.
    """
    slots, home = model.find(), (model.dtype, model.device)
    follows = all(slot.follows_data for slot in slots)
    data = Dataset(source, model, None if follows else home, plan, whole, ranks)
    if whole and model.n_latent > max(data.n, data.n_weighted):
        raise ValueError(
            f"The model has {model.n_latent} components, but the data has only {data.n_weighted} "
            "rows. Use fewer components or more rows."
        )
    require_memory(_WORKING_COPIES * 8 * sum(slot.raw.numel() for slot in slots), data.device)
    moves = follows and home != (data.dtype, data.device)
    for slot in slots if moves else []:
        slot.place(data.dtype, data.device)
    snapshot: Snapshot | None = Snapshot(model)

    def commit() -> None:
        nonlocal snapshot
        for slot in slots if snapshot else ():
            slot.settle()
        snapshot = None

    try:
        fresh = [slot for slot in slots if slot.is_placeholder] if ranks.group else []
        ranks.share(model)
        for slot in fresh:
            slot.remember(slot.read().detach().cpu())
        yield data, commit
    except BaseException as error:
        if snapshot is not None:
            snapshot.restore()
            for slot in slots if moves else []:
                slot.place(*home)
        if isinstance(error, torch.OutOfMemoryError):
            raise torch.OutOfMemoryError(OUT_OF_MEMORY) from error
        raise


def _blame(model: Model, row: Rows) -> str:
    """The first column that has probability 0 by itself, where the model can tell."""
    row, d = row.but(plan=Plan("torch", gaps=True)), model.n_features
    for columns in torch.arange(d, device=row.x.device).split(max(1, (1 << 20) // d)):
        alone = row[torch.zeros_like(columns)]
        alone.x = alone.x.where(
            columns[:, None] == torch.arange(d, device=columns.device), torch.nan
        )
        impossible = model.per_row(model.log_density, alone).isneginf().reshape(-1, len(columns))
        if len(found := columns[impossible.any(0)]):
            return f", column {int(found[0])}"
    return ""


def _refuse_first_impossible(model: Model, data: Dataset) -> None:
    before = Tally()
    for rows in model.chunks(data):
        if (bad := model.per_row(model.impossible, rows) & (rows.weights() > 0)).any():
            row = int(bad.nonzero()[0])
            place = before.name(row, rows.step).capitalize()
            place += _blame(model, rows[row : row + 1]) if rows.groups is None else ""
            raise ValueError(
                f"{place}, in {rows.x[row, :8].tolist()}, has probability 0 under the model's "
                "values, and no fit can leave an exact zero. Drop that row, or start from values "
                "that support it."
            )
        before.add(len(rows), rows.step)


def refuse_impossible_rows(model: Model, data: Dataset) -> NoReturn:
    with data.ranks.together():
        _refuse_first_impossible(model, data)
    if not model.prior_at(data.spread).isfinite().all():
        raise ValueError(
            "The start has probability 0 under the prior. Give values that it supports."
        )
    raise ValueError("The log-likelihood overflows at the start. Rescale the data or the weights.")


def fit(
    model: Model, data: Any, options: Options, method: Method, searches: bool, trainer: Any = None
) -> Fit:
    """`run`, with one warning for anything amiss."""
    result = run(model, data, options, method, searches, trainer)
    if Ranks(options.process_group).leads:
        warn(result.status, result.repairs, options)
    return result


def run(
    model: Model, data: Any, options: Options, method: Method, searches: bool, trainer: Any = None
) -> Fit:
    """Fit by `method`. With `searches`, a fresh model's start is the best of several.

    `data` may be a `Task`. A `trainer` hears of each iteration, and has a state to checkpoint.
    """
    ranks, task = Ranks(options.process_group), data if isinstance(data, Task) else None
    with ExitStack() as stack:
        # Leaving inference mode turns gradients on, so it must come first.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        with ranks.together():
            source = task.source() if task else Source(data, options.aligned, options.fields, model)
        dataset, commit = stack.enter_context(
            prepared(model, source, Plan(options.backend, pools=True), True, ranks)
        )
        if options.cuda_graph and not (dataset.device.type == "cuda" and dataset.resident):
            raise ValueError("cuda_graph=True needs the model and the data on a CUDA device.")
        if model.conditional and not task:
            stack.enter_context(evaluating(model))
        problem, checkpoint = task.problem(dataset) if task else Problem(model, dataset), None
        if options.checkpoint is not None:
            name = getattr(method, "func", method).__name__
            checkpoint = Checkpoint(options.checkpoint, options.checkpoint_seconds, problem, name)
        if checkpoint and checkpoint.saved:
            checkpoint.restore_values()
        else:
            start(model, dataset, options, searches)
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
        return Fit(log_likelihood, totals, status, repairs_of(problem), tuple(statuses), held_out)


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
        stop = watch(len(history) - 1, history[-1])
        if checkpoint:
            checkpoint.write(history)
        return stop

    for _ in range(2):
        stopping, history = problem.track("stopping", Stopping(problem, tol)), []
        steps = method(GraphedProblem(problem) if options.cuda_graph else problem)
        if checkpoint and checkpoint.saved:
            checkpoint.restore_chance(next(steps))
            history = list(checkpoint.saved["history"])
            commit()
        patient = not (watch.needs_model or checkpoint or problem.module is not problem.model)
        limit = 0 if watch.exhausted(len(history) - 1) else options.max_iter
        history, status = iterate(problem, steps, limit, stopping, after, history, patient)
        if history:
            if checkpoint and status not in ("diverged", "decreased"):
                checkpoint.write(history, finished=True)
            return history, "stopped" if limit < options.max_iter else status, stopping
        for slot in problem.free:  # zeros that other data estimated must not refuse this data
            slot.release_edges()
    refuse_impossible_rows(problem.model, problem.data)
