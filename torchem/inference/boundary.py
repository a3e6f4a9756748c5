"""Which values are bound for the boundary or for infinity, wherever their fit stopped."""

from functools import partial

import torch
from torch import Tensor

from ..fitting.limits import Probe, runaways
from ..fitting.problem import Problem
from ..parameters import Positive, Simplex, Slot, Variances
from .chart import working_copy
from .likelihood import Likelihood, dataset_of
from .refits import refit

__all__ = ["destination", "retreat"]

# Information below this on a log scale leaves a value uncertain by a factor of a hundred.
_VAGUE = 0.05
# On a log scale: a move that is more than polish, a step of a ray, and a way back from anywhere.
_MOVED, _STEP, _BACK = 0.5, 0.5, 25.0
_TOLERANCE, _MOST_ITERATIONS = 1e-6, 300
_NO_LOSS = 1e-3


def _continued(likelihood: Likelihood) -> Problem:
    """A copy of the model whose fit has gone on to its end."""
    model, (x, aligned) = working_copy(likelihood.model), likelihood.source
    tol = _TOLERANCE * likelihood.data.row_weight
    refit(model, x, **aligned, tol=tol, max_iter=_MOST_ITERATIONS, seed=0)
    return Problem(model, dataset_of(model, x, aligned, "torch"))


def _along(problem: Problem, slot: Slot, home: Tensor, way: Tensor, length: float) -> None:
    raw = home + way * (length * _STEP if length >= 0 else -_BACK - 2 * home.abs())
    low, high = problem.model.bounds(problem.data.spread).get(slot, (-torch.inf, torch.inf))
    slot.raw.detach().copy_(raw.clamp_min(low).clamp_max(high).where(way * length != 0, home))


def _at_limits(probe: Probe, slot: Slot, suspects: Tensor) -> Tensor:
    """The entries that are at a floor, a ceiling or an edge, or can go on to one at no loss."""
    problem, home = probe.problem, slot.raw.detach().clone()
    low, high = problem.model.bounds(problem.data.spread).get(slot, (-torch.inf, torch.inf))
    found = (home < low + 0.05) | (home > high - 0.05) | slot.read().isinf()
    found, suspects = (mask.reshape(problem.size, -1) for mask in (found, suspects))
    for sign in (-1,) if isinstance(slot.constraint, Simplex) else (-1, 1):
        for entry in (suspects & ~found).any(0).nonzero()[:, 0].tolist():
            way, asked = home.new_zeros(found.shape), suspects[:, entry] & ~found[:, entry]
            way[:, entry] = sign * asked
            move = partial(_along, problem, slot, home, way.view(home.shape))
            found[:, entry] |= probe.runs_off(move, asked)
    return found.view(home.shape)


def _idle(likelihood: Likelihood, limited: Tensor) -> Tensor:
    """The coordinates that have no effect once the weights that are bound for 0 are there."""
    chart = likelihood.chart
    weights = {
        s: s.raw.isfinite() for s in chart.slots.values() if isinstance(s.constraint, Simplex)
    }
    step = -300.0 * (limited & chart.columns_of(weights)).double()
    information = chart.at(step, lambda: likelihood.derivatives(likelihood.smooth, True))
    return information.outer_product.diagonal(dim1=1, dim2=2) < 1e-100


@torch.no_grad()
def destination(
    likelihood: Likelihood, information: Tensor, settled: bool
) -> tuple[Tensor, Tensor]:
    """The coordinates that end on the boundary, `(M, P)`, and the models with no maximum, `(M,)`.

    Unless the point is `settled`, they are those of a copy whose fit is continued.
    """
    chart = likelihood.chart
    problem = likelihood.problem if settled else _continued(likelihood)
    probe, theirs = Probe(problem), problem.model.named_slots()
    vague = chart.active & (information.diagonal(dim1=1, dim2=2).abs() < _VAGUE)
    doubts, marked = chart.split(chart.spread_out(vague)), {}
    for path, slot in chart.slots.items():
        moved = (theirs[path].raw - slot.raw).abs() > _MOVED
        suspects = (doubts[path].reshape(moved.shape) | moved) & slot.constraint.logarithmic(
            slot.raw
        )
        marked[slot] = _at_limits(probe, theirs[path], suspects)
    unbounded = torch.zeros_like(chart.active[:, 0])
    ours = {theirs[path]: slot for path, slot in chart.slots.items()}
    for one in runaways(problem):
        if one.kind == "separation":
            unbounded |= one.where.reshape(chart.m, -1).any(1)
        for slot, entries in one.entries.items():
            marked[ours[slot]] = marked[ours[slot]] | entries
    limited = chart.columns_of(marked)
    if (limited.any() or chart.at_edge.any()) and problem.model.n_latent > 1:
        findings = problem.model.diagnose(problem.count, problem.data)
        for finding in (one for one in findings if one.kind == "empty" and one.where.any()):
            empty = finding.where.reshape(chart.m, -1).any(1, keepdim=True)
            limited = limited | (empty & _idle(likelihood, limited))
    return limited, unbounded


def retreat(likelihood: Likelihood, limited: Tensor) -> Tensor:
    """A step back from the limits that costs no likelihood, `(M, P)`.

    At a dispersion of 1e16, or a factor model's noise of 1e-8, rounding spoils the second
    derivatives by the other values too.
    """
    chart, ways = likelihood.chart, {}
    for slot in chart.slots.values():
        if isinstance(slot.constraint, Variances):
            ways[slot] = torch.ones_like(slot.raw)
        elif isinstance(slot.constraint, Positive):
            ways[slot] = -(slot.raw > 0).double()
    way = chart.columns_of(ways) * (limited & chart.logarithmic).double()
    step = torch.zeros_like(way)
    least = likelihood.value() - _NO_LOSS * likelihood.data.row_weight if way.any() else 0.0
    for column in way.any(0).nonzero()[:, 0].tolist():
        for length in (16, 8, 4, 2, 1):
            trial = step.clone()
            trial[:, column] += length * way[:, column]
            step = trial.where((chart.at(trial, likelihood.value) > least)[:, None], step)
    return step
