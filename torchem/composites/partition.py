"""A mixture's start: each row goes to one component, by its label or the nearest centre."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..data import Rows
from ..fingerprint import fingerprints, has_repeats
from ..hooks import Share, Start
from ..kmeans import Metric, kmeans
from ..numerics import all_hold
from ..statistics import add_up
from .alternatives import Alternatives
from .labels import as_shares

__all__ = ["partition"]

# The share of each row that a listed component sees if it needs no cluster of its own.
_BYSTANDER = 0.1


def _anchored(
    mixture: Any, start: Start, places: Tensor, cluster: Callable[[], Tensor], metric: Metric
) -> Tensor:
    """Put each labelled class's mean in its place, and keep the centres that lie farthest off."""

    def sums(rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
        shares = as_shares(rows.labels, mixture.n_components)[places] * rows.weights()
        x, count = mixture.points(rows, metric.gaps).x.double(), shares.sum(1, keepdim=True)
        if not metric.gaps:
            return count, count, shares @ x
        return count, shares @ (x == x).double(), shares @ x.nan_to_num(0.0)

    width = (mixture.n_components + metric.whitener.shape[-1]) / 8
    pieces = (rows for block in start.data for rows in block.chunks(width))
    count, seen, total = start.data.ranks.total(add_up(sums(start.view(rows)) for rows in pieces))
    labelled = count[:, 0] > 0
    means = (total / seen)[labelled]
    if seen.all():
        return means.expand(*mixture.batch_shape, -1, -1)
    centres = cluster()
    closeness = metric.closeness(Rows(means, None, start.sample.plan), centres)
    spare, result = torch.ones_like(centres[..., 0], dtype=torch.bool), torch.empty_like(centres)
    for place, mean, own in zip(labelled.nonzero()[:, 0].tolist(), means, closeness.unbind(-1)):
        taken = own.masked_fill(~spare, -torch.inf).argmax(-1, keepdim=True)
        spare.scatter_(-1, taken, False)
        near = centres.take_along_dim(taken.unsqueeze(-1), -2)[..., 0, :]
        result[..., place, :] = near.where(mean.isnan(), mean)
    result[..., ~labelled, :] = centres[spare].view(*centres.shape[:-2], -1, centres.shape[-1])
    return result


def _ties(centres: Tensor) -> Tensor | None:
    """A matrix that divides a centre's rows evenly among those that equal it, if any do."""
    keys = fingerprints(centres)
    if not has_repeats(keys):
        return None
    same = (keys.unsqueeze(-1) == keys.unsqueeze(-2)).double()
    return same / same.sum(-2, keepdim=True)


def partition(mixture: Any, start: Start, share: Share) -> tuple[Callable[[Rows], Tensor], Tensor]:
    """Each component's share of any rows, `(*batch, K, n)`, and its count on the sample."""
    components, k, batch = mixture.components, mixture.n_components, mixture.batch_shape
    own, weights = start.view(start.sample), share(start.sample)
    listed, labelled = isinstance(components, Alternatives), own.labels is not None
    if k == 1 and not listed:
        return lambda rows: share(rows).unsqueeze(-2), weights.sum(-1, keepdim=True)
    clustered = list(range(k))
    if listed:
        clustered = components.fitted() if labelled else components.unplaced()
    places = torch.tensor(clustered, dtype=torch.long, device=weights.device)
    gaps = components.takes_gaps
    sample = mixture.points(own, gaps)
    spread = mixture.spread_of(sample, own, start.request.spread)
    metric = Metric.of(sample, batch, start.varied, spread, gaps)
    if start.varied and components.conditional:  # regressions may overlap at every covariate
        metric.ignore_in_half(sample.x.shape[1] - mixture.embed(own.x[:1]).shape[1])
    centres = None if mixture.conditional else components.centres()
    found = start.centres.get(mixture) if start.centres else None
    # EM decides whether a given component with no nearest rows lives.
    given = centres is not None or bool(start.centres)
    allowance = weights.mean(-1, keepdim=True) * (given or labelled or listed)

    def cluster() -> Tensor:
        if found is not None and found.shape[-2] == len(clustered):
            return found
        steps = start.lloyd_steps
        return kmeans(sample, weights, len(clustered), metric, start.generator, steps, start.varied)

    if start.centres and components in start.centres:  # each has a centre for each of its own
        centres = start.centres[components].flatten(0, 1)
        places = places.repeat_interleave(components.n_labels)
    elif centres is None and clustered:
        centres = _anchored(mixture, start, places, cluster, metric) if labelled else cluster()

    ties = _ties(centres) if given and not start.centres and centres is not None else None

    def divided(rows: Rows) -> Tensor:
        weight, rows = share(rows).unsqueeze(-2), start.view(rows)
        shares = weight.new_zeros(*batch, k, len(rows))
        if len(clustered) < k:
            shares.fill_(_BYSTANDER)[..., clustered, :] = 0.0
        known: Any = as_shares(rows.labels, k) if labelled else None
        if centres is not None and not (labelled and all_hold(known.any(0))):
            nearest = metric.nearest(mixture.points(rows, gaps), centres)
            shares.scatter_(-2, places[nearest].unsqueeze(-2), 1.0)
            shares = shares if ties is None else ties @ shares
        if labelled:
            shares = known.where(known.any(0), shares)
        if listed:  # a cluster may lie outside its component's support
            shares = (shares + 1e-6) * components.admits(rows)
        return shares.mul_(weight)

    counts = add_up(divided(rows).sum(-1) for rows in start.sample.chunks(batch.numel() * k // 8))
    return divided, counts + allowance
