"""A whole fit: check, place, start, iterate, report."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ..data import Dataset, Rows, Source, Tally
from ..kernels import Plan
from ..memory import OUT_OF_MEMORY, require_memory
from ..model import Model
from .graphs import GraphedProblem
from .loop import Snapshot, iterate
from .monitors import Monitor, log_objective, open_writer, progress_bar
from .options import Options
from .problem import Method, Problem
from .result import Fit, FitWarning, Repair, Status
from .start import start
from .stopping import default_tolerance

__all__ = ["check_model", "fit", "prepared", "refuse_impossible_rows", "run"]

# Float64 copies of the parameters that an iteration holds: statistics, whiteners and steps.
_WORKING_COPIES = 32

_ADVICE = {
    "max_iter": "The fit reached max_iter before it converged; call it again to continue.",
    "decreased": "The objective fell, so rounding limits this fit; try float64.",
    "diverged": "The objective stopped being finite, and the model keeps its last finite "
    "iteration; lower the learning rate.",
}


def check_model(model: Model) -> None:
    if not isinstance(model, Model):
        raise TypeError(f"The first argument must be a torchem model, not {type(model).__name__}.")
    if all(slot.frozen for slot in model.find()):
        raise ValueError("Every parameter is frozen, so there is nothing to fit. Call unfreeze().")
    if model.dtype not in (torch.float32, torch.float64):
        raise ValueError(f"The model is {model.dtype}, too coarse to fit. Call model.float().")


@contextmanager
def prepared(
    model: Model, source: Source, plan: Plan, whole: bool = True
) -> Iterator[tuple[Dataset, Callable[[], None]]]:
    """Check the data and move a fresh model to it.

    Gives the data and a function that commits: an exception before that undoes every change.
    `whole` is False for one batch of many, unless it has to start the model.
    """
    slots, home = model.find(), (model.dtype, model.device)
    follows = all(slot.follows_data for slot in slots)
    data = Dataset(source, model, None if follows else home, plan, whole)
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
        snapshot = None
        for slot in slots:
            slot.settle()

    try:
        yield data, commit
    except BaseException as error:
        if snapshot is not None:
            snapshot.restore()
            for slot in slots if moves else []:
                slot.place(*home)
        if isinstance(error, torch.OutOfMemoryError):
            raise torch.OutOfMemoryError(OUT_OF_MEMORY) from error
        raise


@contextmanager
def evaluating(model: Model) -> Iterator[None]:
    """Dropout and batch statistics would make the objective differ from pass to pass."""
    modules = [module for module in model.modules() if module.training] if model.conditional else []
    for module in modules:
        module.training = False
    try:
        yield
    finally:
        for module in modules:
            module.training = True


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


def refuse_impossible_rows(model: Model, data: Dataset) -> None:
    before = Tally()
    for rows in model.chunks(data):
        bad = model.impossible(rows) & (rows.weights() > 0)
        if bad.any():
            row = int(bad.nonzero()[0])
            place = before.name(row, rows.step).capitalize() + _blame(model, rows[row : row + 1])
            raise ValueError(
                f"{place}, in {rows.x[row, :8].tolist()}, has probability 0 under the model's "
                "values, and no fit can leave an exact zero. Drop that row, or start from values "
                "that support it."
            )
        before.add(len(rows), rows.step)
    if not model.prior_at(data.spread).isfinite().all():
        raise ValueError(
            "The start has probability 0 under the prior. Give values that it supports."
        )
    raise ValueError("The log-likelihood overflows at the start. Rescale the data or the weights.")


def _repairs(problem: Problem) -> tuple[Repair, ...]:
    paths = {slot: path for path, slot in problem.model.named_slots().items()}
    return tuple(
        Repair(
            finding.kind, paths[finding.slot], tuple(map(tuple, finding.where.nonzero().tolist()))
        )
        for finding in problem.model.diagnose(problem.count, problem.data)
        if finding.where.any()
    )


def _warn(status: Status, repairs: tuple[Repair, ...], options: Options) -> None:
    expected = status == "max_iter" and (options.tol == 0 or options.max_iter == 0)
    notes = [*([] if expected or status not in _ADVICE else [_ADVICE[status]]), *map(str, repairs)]
    if notes:
        warnings.warn(" ".join(notes), FitWarning, stacklevel=4)


def fit(model: Model, data: Any, options: Options, method: Method, searches: bool) -> Fit:
    """`run`, with one warning for anything amiss."""
    result = run(model, data, options, method, searches)
    _warn(result.status, result.repairs, options)
    return result


def run(model: Model, data: Any, options: Options, method: Method, searches: bool) -> Fit:
    """Fit by `method`. With `searches`, a fresh model's start is the best of several."""
    source = Source(data, options.aligned, options.fields, model)
    with ExitStack() as stack:
        # Leaving inference mode turns gradients on, so it must come first.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        dataset, commit = stack.enter_context(prepared(model, source, Plan(options.backend)))
        if options.cuda_graph and not (dataset.device.type == "cuda" and dataset.resident):
            raise ValueError("cuda_graph=True needs the model and the data on a CUDA device.")
        monitors: list[Monitor] = [lambda iteration, _: None if iteration else commit()]
        stack.enter_context(evaluating(model))
        if options.log_dir is not None:
            writer = stack.enter_context(open_writer(options.log_dir))
            monitors.append(
                lambda i, total: log_objective(writer, dataset.n, i, total, problem.host_prior())
            )
        if options.progress is not False:
            monitors.append(stack.enter_context(progress_bar(options, dataset.n)))
        start(model, dataset, options, searches)
        problem = Problem(model, dataset)
        tol = default_tolerance(problem) if options.tol is None else options.tol
        for _ in range(2):
            steps = method(GraphedProblem(problem) if options.cuda_graph else problem)
            history, status = iterate(
                problem, steps, options.max_iter, tol, monitors, options.callback
            )
            if history:
                break
            for slot in problem.free:  # zeros that other data estimated must not refuse this data
                slot.release_edges()
        else:
            refuse_impossible_rows(model, dataset)
        repairs = _repairs(problem)
        totals = torch.stack(history)
        return Fit(totals[-1] - problem.host_prior(), totals, status, repairs)
