"""A start for each mixture of a batch from its own group's rows, all at once."""

from typing import Any

import torch

from .. import grouped
from ..data import Data, Rows
from ..kmeans import Metric, kmeans
from ..model import Model
from ..numerics import finite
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


def _labelled(model: Any, data: Data, generator: torch.Generator) -> list[Rows]:
    """A few rows of each group, labelled by the best of a few runs of k-means."""
    n_groups, k = model.batch_shape.numel(), model.n_labels
    most = max(_FEWEST_ROWS, _ROWS_PER_COMPONENT * k)
    rows = data.spaced(4 * most * n_groups)
    tiles = grouped.tiles_of(rows, n_groups, most, generator)
    points = model.points(rows).x[tiles.index].double()
    # In each group's own units.
    weight = tiles.real.unsqueeze(-1) / tiles.real.sum(1).view(-1, 1, 1).clamp_min(1)
    points = points - (points * weight).sum(1, True)
    metric = Metric(finite((points.square() * weight).sum(1, True).rsqrt()))
    own, weights = Rows(points), tiles.real.double().expand(_TRIALS, -1, -1)
    closeness, labels = metric.closeness(
        own, kmeans(own, weights, k, metric, generator, _LLOYD_STEPS)
    ).max(-2)
    labels = labels.take_along_dim((closeness * weights).sum(-1, True).argmax(0, True), 0)[0]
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
