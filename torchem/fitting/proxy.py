"""A start from the clusters of a simpler mixture, whose search is quick and does not overfit."""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..composites import Mixture
from ..composites.alternatives import Alternatives
from ..composites.labels import as_shares
from ..data import Data, Rows, column_spread
from ..families import Normal, PointMass, Uniform
from ..numerics import finite, matching, mean_filled
from .loop import iterate
from .methods import plain_em
from .options import Options
from .problem import Problem
from .search import SURENESS, Search

__all__ = ["adopt_if_better", "has_noise", "start_by_proxy"]

# The fit that tells noise from clusters. A component with fewer rows than the last is noise.
_NOISE_ITERATIONS, _SEEDS_PER_CLUSTER, _FEWEST_CLUSTERED = 12, 6, 8
# Not 0, since the point mass's own start needs its rows.
_AT_AN_ATOM = 1e-6


def adopt_if_better(model: Any, rival: Any, sample: Rows) -> None:
    """Take the values of a copy that gives the sample a higher likelihood."""
    if rival.total(sample).sum() > model.total(sample).sum():
        for own, other in zip(model.find(), rival.find()):
            own.write(other.read())


def _clustered(model: Any) -> tuple[Any, int]:
    """The mixture that the clusters are for, and their number. In a list, only some need one."""
    if not isinstance(parts := model.components, Alternatives):
        return model, model.n_labels
    unplaced = [parts[index] for index in parts.unplaced()]
    if len(unplaced) == 1 and isinstance(unplaced[0], Mixture):
        return _clustered(unplaced[0])
    return model, len(unplaced)


class _Proxy:
    """Normals with one diagonal covariance, on the sample as the points that a mixture clusters."""

    def __init__(
        self, owner: Any, data: Data, sample: Rows, options: Options, generator: torch.Generator
    ) -> None:
        self.owner, self.options, self.generator = owner, options, generator
        self.points = points = self.embed(sample)
        self.data = Data([points], data.n, data.n_weighted, column_spread(points))

    def embed(self, rows: Rows) -> Rows:
        return self.owner.points(rows, self.owner.takes_gaps).but(weight=rows.weight)

    def _fresh(self, k: int, batch_shape: tuple[int, ...]) -> Mixture:
        template = Normal(
            mean=self.points.x.new_zeros(self.points.x.shape[1]),
            covariance_type="tied_diag",
            missing=self.owner.takes_gaps,
            batch_shape=batch_shape,
            dtype=self.owner.dtype,
        )
        return Mixture(template.repeated(len(batch_shape), k, True, self.generator))

    def search(self, k: int) -> Mixture | None:
        clusters = self._fresh(k, self.owner.batch_shape)
        search = Search(clusters, self.data, self.points, self.options, self.generator)
        if not search.affordable:
            return None
        search.run(None)
        return clusters

    def without_noise(self, k: int) -> Callable[[Rows], Rows]:
        """A view that weights rows by how surely they lie in a cluster, not in a uniform box."""
        low, high = mean_filled(self.points.x).double().aminmax(dim=0)
        margin = (high - low).where(high > low, 1.0) / 100 + 1e-6 * high.abs()
        box = Uniform(low=low - margin, high=high + margin, dtype=self.owner.dtype)
        own, n = Data.of(self.points, self.data.spread, torch.Size()), len(self.points)
        # Enough seeds by chance to meet every cluster; k-means++ would put them on the noise.
        count = max(k, min(_SEEDS_PER_CLUSTER * k, n // (3 * _FEWEST_CLUSTERED)))
        seeds = torch.randperm(n, generator=self.generator, device="cpu")[:count].to(low.device)
        both = Mixture([clusters := self._fresh(count, ()), box])
        centres = {clusters: mean_filled(self.points.x)[seeds].double()}
        both.start_from(own, self.points, self.generator, centres)
        iterate(problem := Problem(both, own), plain_em(problem), _NOISE_ITERATIONS, 0.0)
        logs = clusters.log_weights()
        few = logs + math.log(n) < math.log(_FEWEST_CLUSTERED)
        clusters.mixing.slots["probs"].write(
            logs.masked_fill(few & (logs < logs.max()), -torch.inf)[None]
        )

        def view(rows: Rows) -> Rows:
            points = self.embed(rows).but(weight=None)
            surely = both.per_row(both.responsibilities, points)[0] ** SURENESS
            return rows.but(weight=rows.weights() * surely.clamp_min(1e-30))

        return view


def _apart_from(atom: PointMass, rows: Rows) -> Rows:
    """With little weight on the rows that a point mass would take."""
    taken = atom.log_density(rows).isfinite().reshape(-1, len(rows)).any(0)
    return rows.but(weight=rows.weights() * torch.where(taken, _AT_AN_ATOM, 1.0))


def _in_groups(distances: Tensor, size: int) -> Tensor:
    """Groups `(K, size)` of items that lie close together, the tightest first."""
    groups = []
    for _ in range(len(distances) // size):
        lengths, neighbours = distances.topk(size, largest=False)
        groups.append(group := neighbours[lengths.sum(1).argmin()])
        distances[group], distances[:, group] = torch.inf, torch.inf
    return torch.stack(groups)


def _grouped(leaves: Mixture, k: int, proxy: _Proxy, sample: Rows) -> Tensor:
    """The centres as k groups, `(k, size, D)`: by their labels, and else by time or by place."""
    centres: Any = leaves.components.centres()
    posterior = leaves.per_row(leaves.responsibilities, proxy.points).double()
    features = finite(centres / proxy.data.spread)
    if sample.step is not None:  # the clusters of one state have the same neighbours in time
        pairs = (posterior[:, :-1] * (sample.step.diff() == 1)) @ posterior[:, 1:].T
        features = torch.cat([finite(one / one.sum(1, True)).sqrt() for one in (pairs, pairs.T)], 1)
    distances = torch.cdist(features, features)
    if sample.labels is None:
        return centres[_in_groups(distances, len(centres) // k)]
    votes = as_shares(sample.labels, k) @ posterior.T
    classes = votes / votes.sum(0).clamp_min(1)
    agreement = 2 * classes.T @ classes - classes.sum(0).outer(classes.sum(0))
    distances = (finite(distances / distances.max()) - agreement).fill_diagonal_(-1.0)
    groups = _in_groups(distances, len(centres) // k)
    return centres[groups[matching(votes[:, groups].sum(-1)[None])[0]]]


def has_noise(model: Any) -> bool:
    lists = (module for module in model.modules() if isinstance(module, Alternatives))
    return any(isinstance(part, Uniform) for parts in lists for part in parts)


def start_by_proxy(
    model: Any, data: Data, sample: Rows, options: Options, generator: torch.Generator
) -> None:
    """Set the placeholders of a mixture or an HMM."""
    owner, k = _clustered(model)
    if isinstance(model.components, Alternatives):
        for atom in (part for part in model.components if isinstance(part, PointMass)):
            apart = partial(_apart_from, atom)
            data, sample = data.through(apart, data.spread), apart(sample)
    proxy = _Proxy(owner, data, sample, options, generator)
    if has_noise(model):
        signal = proxy.without_noise(max(k, 1))
        data, sample = data.through(signal, data.spread), signal(sample)
        proxy = _Proxy(owner, data, sample, options, generator)
    size, rival = model.components.n_labels, None
    # A component's own components may lie far apart, so find all of them and then group them.
    same_points = model.conditional == model.components.conditional
    if size > 1 and same_points and not model.batch_shape and (leaves := proxy.search(k * size)):
        centres, rival = _grouped(leaves, k, proxy, sample), copy.deepcopy(model)
        rival.start_from(data, sample, generator, {rival.components: centres})
    clusters = proxy.search(k) if k > 1 else None
    model.start_from(data, sample, generator, clusters and {owner: clusters.components.centres()})
    if rival is not None:
        adopt_if_better(model, rival, sample)
