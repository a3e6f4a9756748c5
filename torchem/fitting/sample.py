"""The rows that a start is found on: an even sample, and the rare rows that it would miss."""

import torch

from ..composites.labels import as_shares
from ..data import Data, Rows
from ..kmeans import Metric
from ..model import Model

__all__ = ["FEWEST_SAMPLED", "sample_size", "with_rare_rows"]

FEWEST_SAMPLED = 4096
_ROWS_PER_COMPONENT = 64
# Bounds the sample's memory, and that of its weights in a batch of models.
_SAMPLED_NUMBERS = 1 << 21
# A stray lies this many times farther out than any sampled row.
_STRAY, _MOST_STRAYS = 2, 256
_LABELLED_PER_CLASS = 16


def sample_size(model: Model, rows_needed: int) -> int:
    wanted = max(FEWEST_SAMPLED, rows_needed, _ROWS_PER_COMPONENT * model.n_latent)
    room = _SAMPLED_NUMBERS // max(model.n_features, 4 * model.batch_shape.numel())
    return max(min(wanted, room), 8 * model.n_latent, 512)


def _strays(model: Model, data: Data, sample: Rows) -> Rows:
    """The rows that lie far outside the sample."""
    drawn = model.points(sample)
    metric = Metric.of(drawn, torch.Size(), False, model.spread_of(drawn, sample, data.spread))
    centre = drawn.x.mean(0, keepdim=True, dtype=torch.float64)
    limit, strays = _STRAY**2 * metric.closeness(drawn, centre).min(), sample[:0]
    for block in data:
        for rows in block.chunks(max(1, drawn.x.shape[1] / 32)):
            far = (metric.closeness(model.points(rows), centre)[0] < limit).nonzero()[:, 0]
            if len(far):
                strays = Rows.join([strays, rows[far]])
                order = metric.closeness(model.points(strays), centre)[0].argsort()
                strays = strays[order[:_MOST_STRAYS]]
    return strays


def _labelled(model: Model, data: Data, sample: Rows) -> list[Rows]:
    """A few rows of each class of which the sample holds few."""
    if sample.labels is None:
        return []
    k, found = model.n_labels, []
    wanted = _LABELLED_PER_CLASS - as_shares(sample.labels, k).sum(1, keepdim=True)
    if wanted.max() < 1:
        return []
    for rows in (rows for block in data for rows in block.chunks(k / 8)):
        shares = as_shares(rows.labels, k) * (rows.weights() > 0)
        member = (shares > 0) & (shares == shares.amax(0))
        taken = member & (member.cumsum(1) <= wanted)
        wanted -= taken.sum(1, keepdim=True)
        found.append(rows[taken.any(0)])
    return found


def with_rare_rows(model: Model, data: Data, sample: Rows) -> Rows:
    """Add strays and scarce labels, at the weight that they have in the whole."""
    rare = data.gathered([_strays(model, data, sample), *_labelled(model, data, sample)])
    if not len(rare):
        return sample
    weights = rare.weights() * len(sample) / data.n_weighted
    return Rows.join([sample, rare.but(weight=weights)]).but(memo={})
