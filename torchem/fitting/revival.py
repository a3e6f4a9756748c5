"""A second life for a mixture's dead components, with no read from the device."""

from typing import Any

import torch
from torch import Tensor

from ..composites import Mixture
from ..data import Rows
from ..kmeans import Metric
from ..statistics import add_up, completed, scaled

__all__ = ["revive"]


def revive(model: Mixture, rows: Rows, sums: Any, dead: Tensor, total: Any) -> Any:
    """Move each dead component onto the neighbours of a row that is poorly explained.

    It takes the heaviest one's values first, for their scales. `dead` is `(*batch, K)`, and `total`
    adds a tree over the processes. Returns the running `sums` with theirs replaced.
    """
    components, k, axis = model.components, model.n_components, len(model.batch_shape)
    size = max(1, len(rows) // (2 * k))
    scores = model.per_row(model.log_density, rows).masked_fill(rows.weights() == 0, torch.inf)
    # Not the very worst row, which may be an outlier.
    ranks = (size // 2 + size * (dead.cumsum(-1) - 1)).clamp(0, len(rows) - 1)
    points = model.points(rows)
    seeds = points.x[scores.argsort(-1).gather(-1, ranks)].double()
    near = Metric.of(points, model.batch_shape, False).closeness(points, seeds).topk(size).indices
    shares = dead.new_zeros(*dead.shape, len(rows)).scatter_(-1, near, True) & dead.unsqueeze(-1)
    shares, counts = shares * rows.weights(), sums[0].squeeze(-2)
    source = counts.argmax(-1, keepdim=True).where(dead, torch.arange(k, device=dead.device))
    for slot in components.find():
        if not slot.frozen and slot.batch_shape[axis] == k:
            raw = slot.read()
            copied = raw.take_along_dim(
                source.view(source.shape + (1,) * (raw.ndim - source.ndim)), axis
            )
            slot.write(
                slot.constraint.softened(copied, 1e-6),
                dead.view(dead.shape + (1,) * (len(slot.batch_shape) - dead.ndim)),
            )
    chunks = rows.chunks(components.width(rows))
    pieces = zip(chunks, shares.split([len(chunk) for chunk in chunks], -1))
    count, own = total((shares.sum(-1), add_up(components.statistics(*piece) for piece in pieces)))
    # One more row at the copied values keeps a small neighbourhood from collapsing.
    cushion = completed(components.expected_statistics(count / size), own)
    kept = scaled(sums[1], (~dead).double())
    return counts.where(~dead, count).unsqueeze(-2), add_up([kept, cushion, own])
