"""A start for each mixture of a batch from its own group's rows, all at once."""

from typing import Any

import torch
from torch import Tensor

from .. import grouped
from ..data import Data, Rows
from ..model import Model
from ..parameters import Slot
from ..statistics import add_up, completed, scaled
from .loop import iterate
from .methods import ascent
from .problem import Problem

__all__ = ["start_groups"]

# The rows of a group that are clustered, for each component and at least; and in all.
_ROWS_PER_COMPONENT, _FEWEST_ROWS = 24, 64
_TRIALS, _LLOYD_STEPS = 3, 4
# Iterations that tell restarts apart, or that move what has no closed form.
_ITERATIONS = 10


def _kmeans(points: Tensor, real: Tensor, k: int, generator: torch.Generator) -> Tensor:
    """Centres `(G, k, D)` for padded points `(G, n, D)`: the best of a few runs of k-means++."""
    uniforms = torch.rand(k, len(points), _TRIALS, 2, generator=generator, device="cpu").to(points)
    x, weight, each = (
        points.mT.unsqueeze(1).contiguous(),
        real.unsqueeze(1).to(points),
        torch.arange(len(points), device=real.device),
    )

    squares = x.square().sum(-2, True)

    def distances(centres: Tensor) -> Tensor:
        return (centres.square().sum(-1, True) - 2 * centres @ x + squares).clamp_min_(0)

    chosen, nearest = [], None  # type: list[Tensor], Any
    for uniform in uniforms:
        mass = (weight if nearest is None else weight * nearest).expand(-1, _TRIALS, -1).cumsum(-1)
        picks = torch.searchsorted(mass, uniform * mass[..., -1:]).clamp_max(x.shape[-1] - 1)
        trial = distances(points[each[:, None, None], picks])
        trial = trial if nearest is None else trial.minimum(nearest.unsqueeze(-2))
        better = (trial * weight.unsqueeze(-2)).sum(-1).argmin(-1, True) * (nearest is not None)
        chosen.append(points[each[:, None, None], picks.gather(-1, better)])
        nearest = trial.take_along_dim(better.unsqueeze(-1), -2).squeeze(-2)
    centres = torch.cat(chosen, -2)
    for _ in range(_LLOYD_STEPS):
        far = distances(centres)
        nearest = far.amin(-2)
        members = (far <= nearest.unsqueeze(-2)) * weight.unsqueeze(-2)
        centres = (members @ x.mT / members.sum(-1, True)).where(members.sum(-1, True) > 0, centres)
    return centres[each, (nearest * weight).sum(-1).argmin(-1)]


def _labelled(model: Any, data: Data, generator: torch.Generator) -> list[Rows]:
    """A few rows of each group, each with its nearest centre as its label."""
    n_groups, k = model.batch_shape.numel(), model.n_labels
    most = max(_FEWEST_ROWS, _ROWS_PER_COMPONENT * k)
    rows = data.spaced(4 * most * n_groups)
    tiles = grouped.tiles_of(rows, n_groups, most, generator)
    points = model.points(rows).x[tiles.index].double()
    # In each group's own units.
    weight = tiles.real.unsqueeze(-1) / tiles.real.sum(1).view(-1, 1, 1).clamp_min(1)
    points = points - (points * weight).sum(1, True)
    points = (
        (points * (points.square() * weight).sum(1, True).rsqrt()).nan_to_num(0.0, 0.0, 0.0).float()
    )
    labels = torch.cdist(points, _kmeans(points, tiles.real, k, generator)).argmin(-1)
    return [rows[tiles.index[tiles.real]].but(labels=labels[tiles.real].double(), memo={})]


def _settle(model: Model, data: Data, blocks: Any, slots: list[Slot]) -> None:
    """M-steps with one more row at the present values, so that nothing starts out collapsed."""
    problem = Problem(model, data)
    closed = [slot for slot in model.closed_form_slots() if slot in slots]
    for rows_added in (1e-9, 1.0) if closed else ():
        sums = model.expect_all(blocks)[1]
        cushion = completed(model.expected_statistics(torch.ones_like(problem.count)), sums)
        model.maximize(
            add_up([sums, scaled(cushion, rows_added * data.row_weight)]), problem.request(closed)
        )


def start_groups(
    model: Any, data: Data, slots: list[Slot], restarts: int, generator: torch.Generator
) -> None:
    """Move `slots` from the start on the pooled rows, which the model holds, to each group's."""
    if not any(slot in slots for slot in model.components.find()):
        return
    problem, pooled = Problem(model, data), [slot.read() for slot in model.find()]
    best, kept, closed = None, pooled, model.closed_form_slots()
    for _ in range(restarts):
        for slot, raw in zip(model.find(), pooled):
            slot.write(raw)
        blocks = _labelled(model, data, generator)
        _settle(model, data, blocks, slots)
        if any(slot not in closed for slot in slots):
            own = Problem(model, Data.of(blocks[0], data.spread, model.batch_shape))
            iterate(own, ascent(own, closed), _ITERATIONS, 0.0)
        for slot in slots:
            slot.write(slot.constraint.softened(slot.read(), 1e-3))
        if restarts == 1:
            return
        merit = (
            iterate(problem, ascent(problem, closed), _ITERATIONS, 0.0)[0][-1] - problem.penalty()
        )
        wins = torch.ones_like(merit, dtype=torch.bool) if best is None else merit > best
        best = merit if best is None else merit.maximum(best)
        for slot, raw in zip(model.find(), kept):
            slot.write(
                raw,
                (~wins)
                .view(wins.shape + (1,) * (len(slot.batch_shape) - wins.ndim))
                .to(raw.device),
            )
        kept = [slot.read() for slot in model.find()]
