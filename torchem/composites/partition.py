"""A mixture's start: each row goes to one component, by its label or the nearest centre."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..data import Rows
from ..hooks import Share, Start
from ..kmeans import Metric, kmeans
from ..numerics import all_hold
from ..statistics import add_up
from .alternatives import Alternatives
from .labels import evidence

__all__ = ["partition"]

# The share of each row that a listed component sees if it needs no cluster of its own.
_BYSTANDER = 0.1


def _known(rows: Rows, k: int) -> Tensor:
    """The labels as shares `(K, n)`, and zeros where they say nothing."""
    assert rows.labels is not None
    plausible = evidence(rows.labels, k)
    informative = plausible.amax(0) > plausible.amin(0) if k > 1 else plausible[0] > 0
    return plausible / plausible.sum(0) * informative


def _anchored(mixture: Any, start: Start, cluster: Callable[[], Tensor], metric: Metric) -> Tensor:
    """Put each labelled class's mean in its place, and keep the centres that lie farthest off."""

    def sums(rows: Rows) -> tuple[Tensor, Tensor]:
        shares = _known(rows, mixture.n_components) * rows.weights()
        return shares.sum(1), shares @ mixture.points(rows).x.double()

    width = (mixture.n_components + metric.whitener.shape[-1]) / 8
    pieces = (rows for block in start.data for rows in block.chunks(width))
    count, total = start.data.ranks.total(add_up(sums(start.view(rows)) for rows in pieces))
    labelled = count > 0
    means = total[labelled] / count[labelled, None]
    if labelled.all():
        return means.expand(*mixture.batch_shape, -1, -1)
    centres = cluster()
    closeness = metric.closeness(Rows(means, None, start.sample.plan), centres)
    spare = torch.ones_like(centres[..., 0], dtype=torch.bool)
    for own in closeness.unbind(-1):
        spare.scatter_(-1, own.masked_fill(~spare, -torch.inf).argmax(-1, keepdim=True), False)
    result = torch.empty_like(centres)
    result[..., labelled, :] = means
    result[..., ~labelled, :] = centres[spare].view(*centres.shape[:-2], -1, centres.shape[-1])
    return result


def partition(mixture: Any, start: Start, share: Share) -> tuple[Callable[[Rows], Tensor], Tensor]:
    """Each component's share of any rows, `(*batch, K, n)`, and its count on the sample."""
    components, k, batch = mixture.components, mixture.n_components, mixture.batch_shape
    own, weights = start.view(start.sample), share(start.sample)
    listed, labelled = isinstance(components, Alternatives), own.labels is not None
    if k == 1 and not listed:
        return lambda rows: share(rows).unsqueeze(-2), weights.sum(-1, keepdim=True)
    clustered = components.unplaced() if listed and not labelled else list(range(k))
    sample, centres = mixture.points(own), None if mixture.conditional else components.centres()
    metric = Metric.of(
        sample, batch, start.varied, mixture.spread_of(sample, own, start.request.spread)
    )
    centres = start.centres if centres is None else centres
    # EM decides whether a given component with no nearest rows lives.
    allowance = weights.mean(-1, keepdim=True) * (centres is not None or labelled or listed)
    if centres is None and clustered:
        cluster = partial(
            kmeans,
            sample,
            weights,
            len(clustered),
            metric,
            start.generator,
            start.lloyd_steps,
            start.varied,
        )
        centres = _anchored(mixture, start, cluster, metric) if labelled else cluster()
    places = torch.tensor(clustered, device=weights.device)

    def divided(rows: Rows) -> Tensor:
        weight, rows = share(rows).unsqueeze(-2), start.view(rows)
        shares = weight.new_zeros(*batch, k, len(rows))
        if len(clustered) < k:
            shares.fill_(_BYSTANDER)[..., clustered, :] = 0.0
        known: Any = _known(rows, k) if labelled else None
        if centres is not None and not (labelled and all_hold(known.any(0))):
            shares.scatter_(
                -2, places[metric.nearest(mixture.points(rows), centres)].unsqueeze(-2), 1.0
            )
        if labelled:
            shares = known.where(known.any(0), shares)
        if listed:  # a cluster may lie outside its component's support
            shares = (shares + 1e-6) * components.admits(rows)
        return shares.mul_(weight)

    counts = add_up(divided(rows).sum(-1) for rows in start.sample.chunks(batch.numel() * k // 8))
    return divided, counts + allowance
