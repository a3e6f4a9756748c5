"""Rows with gaps or labels apart from the others, so that a few do not keep all from a kernel."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .data import Rows
from .derived import derived
from .numerics import is_traced

__all__ = ["in_order", "pieces_of"]

# Where a piece's rows lie among all.
Place = slice | Tensor

_FEWEST_ROWS, _LEAST_ORDINARY = 4096, 0.25
# The copies may be this many times larger than a chunk's temporaries.
_COPIED_CHUNKS = 32


@derived
def _slowed_by_gaps(model: Any, integrates: bool) -> bool:
    return any(f.slowed_by_gaps and (f.missing or integrates) for f in model.families())


def _obstacles(model: Any, rows: Rows) -> tuple[bool, bool]:
    """Whether gaps, and whether labels, may stand in a kernel's way."""
    few = len(rows) < _FEWEST_ROWS or not rows.x.is_cpu
    if few or model.sequential or rows.groups is not None or is_traced() or model.mixes_rows:
        return False, False
    return _slowed_by_gaps(model, rows.plan.gaps), rows.labels is not None and rows.labels.ndim == 1


def _sorted(rows: Rows, gaps: bool, labels: bool) -> list[tuple[Rows, Any]]:
    """The ordinary rows and the others, with their places; nothing where that would not pay."""
    odd = rows.x.detach().sum(1).isnan() if gaps else rows.x.new_zeros((), dtype=torch.bool)
    odd = odd | (rows.labels.nan_to_num(-1) != -1) if labels else odd  # type: ignore[union-attr]
    if not 0 < int(odd.count_nonzero()) <= (1 - _LEAST_ORDINARY) * len(rows):
        return []
    kinds = (rows.but(labels=None) if labels else rows, ~odd), (rows, odd)
    places = ((own, chosen.nonzero()[:, 0]) for own, chosen in kinds)
    return [(own.map(partial(torch.index_select, dim=0, index=at)), at) for own, at in places]


def pieces_of(model: Any, rows: Rows) -> Iterator[tuple[Rows, Place]]:
    """The model's chunks, after that sorting."""
    sorts, start = any(obstacles := _obstacles(model, rows)), 0
    for block in rows.chunks(rows.x.shape[1] / _COPIED_CHUNKS) if sorts else [rows]:
        kinds = sorts and block.remember(("sorted", obstacles), partial(_sorted, block, *obstacles))
        for own, index in kinds or [(block, None)]:
            stop = 0
            for chunk in model.chunks([own]):
                first, stop = stop, stop + len(chunk)
                if index is None:
                    yield chunk, slice(start + first, start + stop)
                else:
                    yield chunk, start + index[first:stop]
        start += len(block)


def in_order(results: Sequence[Tensor], places: Sequence[Place]) -> Tensor:
    """Each piece's result, which has the rows on its last axis, as one."""
    joined = results[0] if len(results) == 1 else torch.cat([*results], -1)
    if all(isinstance(place, slice) for place in places):
        return joined
    every = torch.arange(joined.shape[-1], device=joined.device)
    index = torch.cat([every[place] for place in places])
    return torch.empty_like(joined).scatter_(-1, index.expand_as(joined), joined)
