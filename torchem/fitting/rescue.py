"""Values from which no step can climb: estimated zeros, plateaus, and starts that overflow."""

import copy
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NoReturn

import torch
from torch import Tensor

from ..data import Dataset, Rows, Tally
from ..families.exponential import units
from ..kernels import Plan
from ..model import Model
from ..parameters import Slot, Weight
from .options import Options
from .problem import Problem, Step
from .start import start

__all__ = ["is_hopeless", "leave_plateau", "refuse_impossible_rows", "release_zeros", "rescue"]

# What it costs to release one zero, in nats for all the data.
_RELEASED = 1e-6
# Mean log-densities of an entry: below the first, rough information says little of the way to go;
# below the second, gradients overflow.
_CLIFF, _OVERFLOW = -1e3, -1e20
# The same in units of the columns' spread: below it a start is some 20,000 times too wide.
_TOO_WIDE = -10.0
# The logs of a df that is on the plateau, and of one from which steps can go on.
_FAR_DF, _NEARER_DF = math.log(1e4), math.log(300)
# Added to logarithms, and the powers of 16 by which a module's weights are divided.
_SHIFTS, _SHRINKINGS = (2, 4, 8, 16, 32, 64), range(1, 9)


def release_zeros(model: Model, n: float) -> None:
    """Raise the probabilities and rates that a fit took to 0, or nearly, so that they can grow.

    Data that agrees with them takes them back in one M-step. Given zeros stay.
    """
    for slot in model.find():
        if slot.edge is not None and not slot.frozen and not slot.untouched:
            raw = slot.read()
            released = slot.constraint.softened(raw, _RELEASED / n)
            unchanged = slot.constraint.softened(raw, 1e-300)
            if ((released != unchanged) & (slot.edge.abs() != 2)).any():
                slot.write(released)


def _below(problem: Problem, totals: Tensor, level: float) -> bool:
    return not (totals > level * problem.model.n_features * problem.count.clamp_min(1)).all()


def _is_too_wide(problem: Problem, totals: Tensor) -> bool:
    """Rough steps would crawl: a location or loading has to shrink along with each scale."""
    model = problem.model
    plain = model.n_latent == 1 and not any(f.has_modules for f in model.families())
    if model.discrete or not (plain and problem.information_is_rough):
        return False
    return _below(problem, totals, _TOO_WIDE - float(units(problem.data.spread).mean()))


def is_hopeless(problem: Problem, first: Step, max_iter: int) -> bool:
    """Whether the start's likelihood overflows, or so nearly that gradient steps would be lost."""
    if not first.objective.isfinite().all():
        return not problem.log_likelihood().isfinite().all()
    if not max_iter or first.restart is None:
        return False
    level = _CLIFF if problem.information_is_rough else _OVERFLOW
    totals = first.objective - problem.log_prior()
    return _below(problem, totals, level) or _is_too_wide(problem, totals)


def _gentler(slots: list[Slot]) -> Iterator[dict[Slot, Tensor]]:
    """Values that may not overflow: smaller weights, or another order of magnitude for a scale."""
    weights = {slot: slot.read() for slot in slots if isinstance(slot, Weight)}
    for power in _SHRINKINGS if weights else ():
        yield {slot: raw / 16**power for slot, raw in weights.items()}
    for slot in slots:
        raw = slot.read()
        if slot.edge is None and (logarithmic := slot.constraint.logarithmic(raw)).any():
            yield from ({slot: raw + way * by * logarithmic} for by in _SHIFTS for way in (1, -1))


def _adopt_where_better(problem: Problem, values: dict[Slot, Tensor], best: Tensor) -> Tensor:
    """Give the values to each model whose log-likelihood they raise above `best`."""
    before = {slot: slot.read() for slot in values}
    for slot, raw in values.items():
        slot.write(raw)
    reached = problem.log_likelihood().nan_to_num(-torch.inf, -torch.inf, -torch.inf)
    better = problem.per_model(reached) > problem.per_model(best)
    for slot, raw in before.items():
        new, old = (one.reshape(problem.size, -1) for one in (slot.read(), raw))
        slot.write(new.where(better, old).view(raw.shape))
    return problem.blend(better, reached, best)


def rescue(model: Model, data: Dataset, options: Options) -> None:
    """Make hopeless values gentler, or if that is not enough, start from the data."""
    problem = Problem(model, data)
    release_zeros(model, max(data.n, data.n_weighted))
    best = problem.log_likelihood().nan_to_num(-torch.inf, -torch.inf, -torch.inf)
    if not (_below(problem, best, _CLIFF) or _is_too_wide(problem, best)):
        return
    for values in _gentler(problem.free):
        best = _adopt_where_better(problem, values, best)
    if model.n_latent > 1 and not _below(problem, best, _CLIFF):
        return  # the components keep their places and their order
    rival = copy.deepcopy(model)
    for slot in Problem(rival, data).free:
        slot.forget()
    start(rival, data, replace(options, restarts=None), options.restarts != 1)
    data.ranks.share(rival)
    pairs = zip(model.find(), rival.find())
    _adopt_where_better(problem, {own: new.read() for own, new in pairs if not own.frozen}, best)


def leave_plateau(problem: Problem) -> bool:
    """Bring back each df that lies so far out that no step feels the data. True if one gains."""
    far = [s for path, s in problem.model.named_slots().items() if path.rpartition(".")[2] == "df"]
    far = [slot for slot in far if not slot.frozen and (slot.read() > _FAR_DF).any()]
    if not far or problem.has_priors:
        return False
    before = best = problem.log_likelihood()
    for slot in far:
        for entry in (slot.read().view(problem.size, -1) > _FAR_DF).any(0).nonzero()[:, 0].tolist():
            raw = slot.read()
            raw.view(problem.size, -1)[:, entry].clamp_max_(_NEARER_DF)
            best = _adopt_where_better(problem, {slot: raw}, best)
    return bool((best != before).any())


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
                "values. No fit moves a frozen value or a given zero: unfreeze it, or start from "
                "values that support the row."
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
