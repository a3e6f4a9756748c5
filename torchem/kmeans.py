"""Weighted k-means for a batch of problems, on the points' device.

The problems share points `(n, D)`, or those on the last batch axis have their own, `(G, n, D)`.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from .data import Rows, column_spread
from .families.monomials import of_observed
from .kernels import Fused, Gaussians, plain, select, select_host
from .numerics import all_finite, all_hold, mean_filled

__all__ = ["Metric", "kmeans"]

# Runs of k-means that fill the gaps before the one that counts.
_COMPLETIONS = 2


def _across_gaps(points: Rows, gaussians: Gaussians) -> Iterable[Fused | Tensor]:
    """In float64 and about the centres, since the squares are expanded."""
    origin, k = plain.centre_of(gaussians.mean), gaussians.offset.numel()
    scorer = of_observed(gaussians._replace(mean=gaussians.mean - origin), origin.new_zeros(()))
    backend = select_host(points.x, k, points.plan)
    for rows in points.chunks(len(origin) / 8 if backend else k + 3 * len(origin)):
        z = rows.x.double() - origin
        yield Fused(backend, z, scorer) if backend else plain.scores(z, scorer)


@dataclass(slots=True)
class Metric:
    """Squared distances in each column's own units. `whitener` is `(*batch, 1, D)`.

    With `gaps`, a point may hold NaN, and only its other columns count.
    """

    whitener: Tensor
    gaps: bool = False

    @staticmethod
    def of(
        points: Rows,
        batch_shape: torch.Size,
        varied: bool,
        spread: Tensor | None = None,
        gaps: bool = False,
    ) -> "Metric":
        """By the local spread, or if `varied`, alternately by it and the standard deviation.

        The first withstands outliers and distant clusters, and the second heavy tails. `spread`
        gives the first, where the points are the data's own columns.
        """
        deviation = spread = column_spread(points) if spread is None else spread
        if varied or not all_hold(spread):
            deviation = (mean_filled(points.x) if gaps else points.x).double().std(0, correction=0)
        scales = torch.stack([spread.where(spread > 0, deviation), deviation])
        which = torch.arange(batch_shape.numel(), device=scales.device) % (1 + varied)
        whiteners = scales.reciprocal().nan_to_num(0.0, 0.0)[which]
        return Metric(whiteners.view(*batch_shape, 1, -1), gaps)

    def ignore_in_half(self, count: int) -> None:
        """Leave the last `count` columns out of the distances in the batch's second half."""
        d = self.whitener.shape[-1]
        self.whitener[len(self.whitener) // 2 :, ..., d - count :] = 0

    def _parts(self, points: Rows, centres: Tensor) -> Iterable[Fused | Tensor]:
        if points.x.ndim > 2:
            return [
                torch.cdist(centres * self.whitener, points.x * self.whitener).square_().mul_(-0.5)
            ]
        gaussians = Gaussians(centres, self.whitener, centres.new_zeros(centres.shape[:-1]))
        k = gaussians.offset.numel()
        if self.gaps and not all_finite(points.x):
            return _across_gaps(points, gaussians)
        if backend := select(points.x, k, points.plan):
            return [Fused(backend, points.x, gaussians)]
        chunks = points.chunks(plain.width(points.x, k, False))
        return (plain.scores(rows.x, gaussians) for rows in chunks)

    def closeness(self, points: Rows, centres: Tensor) -> Tensor:
        """Minus half the squared distance from each centre to each point, `(*batch, K, n)`."""
        parts = self._parts(points, centres)
        scores = [p.scores() if isinstance(p, Fused) else p for p in parts]
        return scores[0] if len(scores) == 1 else torch.cat(scores, -1)

    def nearest(self, points: Rows, centres: Tensor) -> Tensor:
        """Each point's nearest centre, `(*batch, n)`; the first of equals."""
        parts = self._parts(points, centres)
        return torch.cat(
            [(p.nearest() if isinstance(p, Fused) else p.max(-2))[1] for p in parts], -1
        )


def _pick(mass: Tensor, uniform: Tensor) -> Tensor:
    cumulative = mass.cumsum(-1)
    picks = torch.searchsorted(cumulative, uniform * cumulative[..., -1:], right=True)
    return picks.clamp_max(mass.shape[-1] - 1)


def _seed(
    points: Rows, weights: Tensor, k: int, metric: Metric, generator: torch.Generator
) -> Tensor:
    """Greedy k-means++: of a few draws by squared distance, keep the one that helps most."""
    trials, batch = 2 + int(math.log(k)), weights.shape[:-1]
    uniforms = torch.rand(k, *batch, trials, generator=generator, dtype=torch.float64, device="cpu")
    uniforms = uniforms.to(weights.device)

    def at(index: Tensor) -> Tensor:
        x = points.x
        return (x[index] if x.ndim == 2 else x[None].take_along_dim(index[..., None], -2)).double()

    # One array, because small tensors kept between large temporaries would fragment the heap.
    chosen = weights.new_empty(*batch, k, dtype=torch.long)
    chosen[..., :1] = _pick(weights, uniforms[0][..., :1])
    closest, negated = metric.closeness(points, at(chosen[..., :1])).double(), -weights
    for index in range(1, k):
        candidates = _pick(closest[..., 0, :].clamp_max(0).mul_(negated), uniforms[index])
        trial = metric.closeness(points, at(candidates)).double().clamp_min_(closest)
        best = (trial @ weights[..., None]).argmax(-2)
        chosen[..., index : index + 1] = candidates.gather(-1, best)
        closest = trial.gather(-2, best[..., None].expand_as(closest))
    return at(chosen)


def _lloyd(
    points: Rows, weights: Tensor, centres: Tensor, metric: Metric, steps: int, varied: bool = False
) -> Tensor:
    x, k = points.x.flatten(0, -2).double(), centres.shape[-2]
    x, seen = (x.nan_to_num(0.0), (x == x).double()) if metric.gaps else (x, x.new_ones(len(x), 1))
    clusters = torch.arange(centres.shape[:-1].numel(), device=x.device)
    moving = (clusters // k % 4 < (2 if varied else 4)).view(*centres.shape[:-1], 1)
    flat_weights, labels = weights.flatten(), None
    for _ in range(steps):
        previous, labels = labels, metric.nearest(points, centres)
        if previous is not None and labels.is_cpu and torch.equal(previous, labels):
            break
        cluster, order = (
            (labels.view(-1, weights.shape[-1]) + clusters[::k, None]).flatten().sort(stable=True)
        )
        offsets = torch.searchsorted(cluster, clusters)
        # Weighted sums by cluster, for all problems at once and with no copy of the points.
        bags = partial(embedding_bag, order % len(x), offsets=offsets, mode="sum")
        sums, mass = (
            bags(table, per_sample_weights=flat_weights[order]).view(*centres.shape[:-1], -1)
            for table in (x, seen)
        )
        centres = (sums / mass).where(moving & (mass > 0), centres)
    return centres


def _completed(
    points: Rows, weights: Tensor, k: int, metric: Metric, generator: torch.Generator, steps: int
) -> Rows:
    """The points with a near centre's values in their gaps, one way for all the problems.

    The columns' means would put such points far from every cluster, where seeds are drawn to.
    """
    whole = points.but(x=mean_filled(points.x))
    metric = Metric(metric.whitener.flatten(0, -2)[:1], gaps=True)
    weights = weights.reshape(-1, len(points)).mean(0)
    for _ in range(_COMPLETIONS if steps else 0):
        centres = _lloyd(
            points, weights, _seed(whole, weights, k, metric, generator), metric, steps
        )
        near = centres.type_as(points.x)[metric.nearest(points, centres)]
        whole = points.but(x=near.where(points.x.isnan(), points.x))
    return whole


def kmeans(
    points: Rows,
    weights: Tensor,
    k: int,
    metric: Metric,
    generator: torch.Generator,
    steps: int,
    varied: bool = False,
) -> Tensor:
    """Centres `(*batch, k, D)` for points with weights `(*batch, n)`.

    If `varied`, two in every four keep their seeds, since Lloyd's `steps` make restarts alike.
    """
    gappy = metric.gaps and not all_finite(points.x)
    whole = _completed(points, weights, k, metric, generator, steps) if gappy else points
    return _lloyd(
        points, weights, _seed(whole, weights, k, metric, generator), metric, steps, varied
    )
