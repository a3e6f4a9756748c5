"""Data sets like a given one, side by side as groups: drawn from a model, or from its rows."""

from typing import Any

import torch
from torch import Tensor

from ..composites import Censored
from ..data import Rows
from ..families import Multinomial

__all__ = ["draw_like", "resample", "unit_weights"]


def _repeated(rows: Rows, count: int) -> Rows:
    groups = torch.arange(count, device=rows.x.device).repeat_interleave(len(rows))
    return rows.map(lambda t: t.repeat(count, *(1,) * (t.ndim - 1))).but(groups=groups)


def _units(rows: Rows) -> tuple[Tensor, Tensor]:
    """The first row and the length of each independent unit: a row, or a sequence."""
    offsets = torch.arange(len(rows) + 1) if rows.step is None else rows.offsets()
    return offsets[:-1].to(rows.x.device), offsets.diff().to(rows.x.device)


def _frequencies(weights: Tensor) -> Tensor:
    if (weights != weights.round()).any():
        raise ValueError(
            "A bootstrap redraws observations, so sample_weight must hold whole counts."
        )
    return weights


def unit_weights(rows: Rows) -> Rows:
    """Each row or sequence as often as its weight says."""
    if rows.weight is None:
        return rows
    first, lengths = _units(rows)
    units = torch.repeat_interleave(_frequencies(rows.weight[first]).long())
    shift = (first[units] - lengths[units].cumsum(0) + lengths[units]).repeat_interleave(
        lengths[units]
    )
    return rows[torch.arange(len(shift), device=shift.device) + shift].but(weight=None)


def resample(rows: Rows, count: int, generator: torch.Generator) -> Rows:
    """Rows, or whole sequences, with replacement: as weights on all of them."""
    first, lengths = _units(rows)
    if len(first) < 2 and rows.step is not None:
        raise ValueError("One sequence cannot be resampled. Use kind='parametric'.")
    ends = _frequencies(rows.weights()[first]).cumsum(0).long()
    weights = ends.new_zeros(count, len(first), dtype=torch.float64)
    for done in range(0, total := int(ends[-1]), size := max(1, (1 << 22) // count)):
        draws = torch.randint(
            total, (count, min(size, total - done)), generator=generator, device=ends.device
        )
        draws = draws if rows.weight is None else torch.searchsorted(ends, draws, right=True)
        weights.scatter_add_(1, draws, weights.new_ones(()).expand(draws.shape))
    weights = weights if rows.step is None else weights.repeat_interleave(lengths, 1)
    return _repeated(rows, count).but(weight=weights.flatten())


@torch.no_grad()
def draw_like(model: Any, rows: Rows, count: int, generator: torch.Generator) -> Rows:
    """Draws from a working copy, with the same covariates, weights, lengths and gaps."""
    if rows.labels is not None or any(isinstance(part, Censored) for part in model.modules()):
        raise ValueError(
            "The model does not say which rows are censored or labelled, so it cannot simulate "
            "this data. Use the observed information, or the nonparametric bootstrap."
        )
    for family in (one for one in model.families() if isinstance(one, Multinomial)):
        if family.n_features == model.n_features:
            if len(totals := rows.x.nansum(1).unique()) > 1:
                raise ValueError("The rows' totals differ, which a Multinomial cannot simulate.")
            family.total_count = int(totals)
    drawn = _repeated(rows, count)
    if model.sequential:
        x, given = model.draw_like(rows, count, generator)
    else:
        index = torch.zeros_like(drawn.x[:, 0], dtype=torch.long)
        x, given = model.generate(index, generator, drawn.given), drawn.given
    return drawn.but(x=x.double().masked_fill(drawn.x.isnan(), torch.nan), given=given)
