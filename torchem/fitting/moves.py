"""Split-and-merge: remove a component that is least missed, and split one that most needs it."""

import numpy as np
import torch
from torch import Tensor

from ..composites import Mixture
from ..composites.alternatives import Alternatives
from ..data import Data, Rows
from ..hooks import Start
from ..numerics import weighted_total
from ..priors import Shrinkage
from ..statistics import add_up
from .problem import Problem

__all__ = ["can_move", "split_and_merge"]

_SPLIT_ITERATIONS = 3
# A move is a component to split and one to remove.
Move = tuple[int, int]


def can_move(model: Mixture, sample: Rows) -> bool:
    """Whether the components are interchangeable, and M-steps alone can fit a split."""
    closed = model.closed_form_slots()
    alike = all(
        isinstance(prior, Shrinkage)
        for f in model.components.families()
        for prior in f.priors.values()
    )
    listed = isinstance(model.components, Alternatives) or sample.labels is not None
    return (
        alike
        and not listed
        and not model.mixing.has_modules
        and any(slot in closed for slot in model.components.find())
    )


def _halves(
    model: Mixture, data: Data, sample: Rows, shares: Tensor, generator: torch.Generator
) -> tuple[Mixture, Tensor]:
    """A mixture of two for each component's share of the rows, and its gain over the component."""
    components = model.components
    halves = Mixture(components.repeated(len(components.batch_shape), 2, True, generator))
    request = Problem(halves, data).request(halves.closed_form_slots())
    everything = Problem(halves, data).request(slot for slot in halves.find() if not slot.frozen)

    def share(rows: Rows) -> Tensor:
        return model.responsibilities(rows) * rows.weights()

    halves.initialize(Start(data, sample, everything, generator, lloyd_steps=0), share)
    for _ in range(_SPLIT_ITERATIONS):
        total, sums = add_up(halves.expect(rows, share(rows)) for rows in halves.chunks(data))
        halves.maximize(sums, request)
    whole = weighted_total(components.per_row(components.log_density, sample), shares)
    return halves, (total - whole).nan_to_num(-torch.inf)


def _choose(
    gain: np.ndarray, loss: np.ndarray, neighbour: np.ndarray, count: int
) -> list[list[Move]]:
    """The candidates for one model: every promising move at once, and then single ones."""
    splits, removals = np.argsort(-gain).tolist(), np.argsort(loss).tolist()
    together: list[Move] = []
    used: set[int] = set()
    for removed in removals:
        # Its neighbour takes over its rows, so that one must stay as it is.
        pair = {removed, int(neighbour[removed])}
        split = next((k for k in splits if k not in used | pair), None)
        if not pair & used and split is not None and gain[split] > loss[removed]:
            together.append((split, removed))
            used |= pair | {split}
    ranks = (
        (a + b, s, r)
        for a, s in enumerate(splits[: count + 1])
        for b, r in enumerate(removals[: count + 1])
    )
    singles = [[(split, removed)] for _, split, removed in sorted(ranks) if split != removed]
    return ([together] * (len(together) > 1) + singles)[:count]


def split_and_merge(
    model: Mixture, data: Data, sample: Rows, count: int, generator: torch.Generator
) -> Mixture:
    """Up to `count` changed copies of a fitted mixture, on a new first batch axis."""
    k, axis = model.n_components, len(model.batch_shape)
    count = min(count, k * (k - 1))
    posterior = model.per_row(model.responsibilities, sample).double()
    shares, log_weights = posterior * sample.weights(), model.log_weights()
    halves, gain = _halves(model, data, sample, shares, generator)
    without = (1 - posterior).clamp_min(1e-7).log() - (1 - log_weights.exp()).clamp_min(1e-7).log()[
        ..., None
    ]
    loss = -weighted_total(without, sample.weight)
    for finding in model.components.diagnose(shares.sum(-1), data):
        loss -= 2 * finding.windfall.reshape(*loss.shape, -1).sum(-1)
    overlap = shares @ posterior.mT
    overlap.diagonal(dim1=-2, dim2=-1).fill_(-1.0)

    # Each component's source, among the K as they are and then the 2K halves.
    tables = [t.reshape(-1, k).cpu().numpy() for t in (gain, loss, overlap.argmax(-1))]
    sources = np.tile(np.arange(k), (count, len(tables[0]), 1))
    for entry, (gains, losses, neighbours) in enumerate(zip(*tables)):
        for candidate, moves in enumerate(_choose(gains, losses, neighbours, count)):
            for split, removed in moves:
                sources[candidate, entry, [split, removed]] = k + 2 * split, k + 2 * split + 1
    index = torch.from_numpy(sources).view(count, *model.batch_shape, k).to(model.device)

    def gather(whole: Tensor, parts: Tensor) -> Tensor:
        pool = torch.cat([whole, parts.flatten(axis, axis + 1)], axis)[None]
        return pool.take_along_dim(
            index.view(index.shape + (1,) * (pool.ndim - index.ndim)), axis + 1
        )

    candidates = model.replicas(count, False, generator)
    for new, old, half in zip(*(m.components.find() for m in (candidates, model, halves))):
        if not old.frozen and old.batch_shape[axis] == k:  # a tied value stays
            new.write(gather(old.read(), half.read()))
    if not (mixing := candidates.mixing.slots["probs"]).frozen:
        split_weights = log_weights[..., None] + halves.log_weights()
        mixing.write(gather(log_weights, split_weights).log_softmax(-1).unsqueeze(-2))
    return candidates
