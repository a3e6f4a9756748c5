"""Directions in which a regression's weights can move its extreme outputs, and no others.

Under separation the rows with moderate outputs do not fix all the weights. What they leave free
is the null space of their design matrix.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..data import Data, Rows
from ..grouped import tiles_of
from ..numerics import finite
from ..statistics import add_up
from .design import Design, orthonormal_basis

__all__ = ["Side", "free_directions"]

# Outputs are moderate up to each of these in turn, since a fit may stop anywhere on the way.
_LEVELS = (3.0, 5.0, 8.0, 12.0, 16.0)
# Outputs that have units are put on a scale of this length.
_RANGE = 20.0
_NULL, _FEW_ROWS = 1e-10, 256
# Multiply-adds that a search may take, and the numbers that it holds at a time.
_BUDGET, _CHUNK = 4e9, 1 << 21


@dataclass
class Side:
    """Which raw outputs count as extreme.

    Attributes:
        way: "outward" for logits, "apart" for a softmax's, "down" or "up" for logarithms, and
            "above" the least or "below" the greatest for values that have units.
        origin, unit: of the scale of extremeness, for each model and output.
    """

    way: str
    origin: Tensor
    unit: Tensor

    @staticmethod
    def of(way: str, outputs: Tensor) -> "Side":
        """From some rows' outputs, `(B, n, *event)`."""
        if way not in ("above", "below"):
            return Side(way, torch.zeros_like(outputs[:, :1]), torch.ones_like(outputs[:, :1]))
        low, high = outputs.aminmax(dim=1, keepdim=True)
        return Side(way, low if way == "above" else high, (high - low).clamp_min(1e-300) / _RANGE)

    def signed(self, outputs: Tensor) -> Tensor:
        """The distance from what is moderate."""
        return outputs - (outputs.amax(-1, True) if self.way == "apart" else self.origin)

    def extremeness(self, outputs: Tensor) -> Tensor:
        distance = self.signed(outputs).nan_to_num(0.0) / self.unit
        if self.way == "outward":
            return distance.abs()
        return distance if self.way in ("up", "above") else -distance


def _sums(
    side: Side, theta: Tensor, offset: Tensor, matrix: Tensor, basis: Tensor, rows: Rows
) -> tuple[Tensor, Tensor]:
    """For the G groups' K models: each level's Gram matrix, and the outputs' cross-products.

    `theta` is `(G, K, P)`. The results are `(G, K, levels + 1, P, P)` and `(G, K, P)`.
    """
    (g, k, p), event = theta.shape, side.origin.shape[2:]
    real, owner = (rows.weights() > 0)[None], torch.zeros(1, dtype=torch.long, device=theta.device)
    offset, matrix = offset[None], matrix[None]
    if rows.groups is not None:
        tiles = tiles_of(rows, g)
        real, owner = real[0, tiles.index] & tiles.real, tiles.owner
        offset, matrix = offset[0, tiles.index], matrix[0, tiles.index]
    outputs = offset[:, None] + torch.einsum("tnup,tkp->tknu", matrix, theta[owner])
    outputs = outputs.unflatten(3, event)
    side = Side(side.way, *(t.unflatten(0, (g, k))[owner] for t in (side.origin, side.unit)))
    matrix = (matrix @ basis * real[..., None, None]).unflatten(2, event)[:, None]
    if side.way == "apart":  # only differences from the likeliest class count
        matrix = matrix - matrix.take_along_dim(outputs.argmax(-1, True)[..., None], -2)
    matrix, levels = matrix.flatten(2, -2), theta.new_tensor(_LEVELS)
    level, grams = torch.bucketize(side.extremeness(outputs).flatten(2).contiguous(), levels), []
    for index in range(len(levels) + 1):
        used = (own := level == index).flatten(0, 1).any(0)
        part = matrix[:, :, used] * own[:, :, used, None]
        grams.append(part.mT @ part)
    cross = (finite(side.signed(outputs)).flatten(2).unsqueeze(2) @ matrix)[:, :, 0]
    return (
        theta.new_zeros(g, k, len(grams), p, p).index_add_(0, owner, torch.stack(grams, 2)),
        theta.new_zeros(g, k, p).index_add_(0, owner, cross),
    )


def _projections(grams: Tensor, cross: Tensor) -> Iterator[Tensor]:
    """The outputs' least-squares fit within each new null space, `(B, P)`."""
    grams, cross = grams.flatten(0, 1).cumsum(1), cross.flatten(0, 1).unsqueeze(-1)
    units = finite(grams[:, -1].diagonal(dim1=1, dim2=2).rsqrt()).unsqueeze(-1)
    values, vectors = torch.linalg.eigh(grams[:, -1] * units * units.mT)
    whitener = units * vectors * values.rsqrt().where(values > _NULL, 0.0).unsqueeze(1)
    collinear, last = (values <= _NULL).sum(1), -1
    for moderate in grams[:, :-1].unbind(1):
        values, vectors = torch.linalg.eigh(whitener.mT @ moderate @ whitener)
        if not (count := (values < _NULL).sum(1) - collinear).any():
            return
        null = whitener @ (vectors * (values < _NULL).unsqueeze(1))
        yield (null @ (null.mT @ cross))[..., 0] * ((count > 0) & (count != last)).unsqueeze(1)
        last = count


def free_directions(
    design: Design, sides: list[Side], data: Data, sample: Rows, sees_all: bool
) -> list[Tensor]:
    """Steps `(B, P)` that about double the extreme outputs, and leave the moderate ones.

    A sample that fixes every weight stands for all the data. Beyond a budget there are none.
    """
    groups, p = 1 if data.counts is None else data.counts.numel(), design.width
    theta = design.read().view(groups, -1, p)
    numbers = theta.shape[1] * design.predictor.event_shape.numel() * p
    if len(sample) * numbers * p > _BUDGET or theta.numel() * p > _CHUNK:
        return []

    def of(rows: Rows) -> tuple[Tensor, Tensor]:
        offset, matrix = design.at(rows.given)
        return offset.expand(len(rows), -1), matrix.expand(len(rows), -1, -1)

    def chunks(blocks: Iterable[Rows]) -> Iterator[Rows]:
        size = max(1, _CHUNK // numbers)
        return (rows[at : at + size] for rows in blocks for at in range(0, len(rows), size))

    def search(some: Rows, may_read_all: bool) -> tuple[list[Tensor], bool]:
        """The directions, and whether these rows fix every weight."""
        try:
            offset, matrix = of(some)
        except RuntimeError:  # a module need not have second derivatives to be fitted
            return [], True
        basis, full_rank = orthonormal_basis(matrix * (some.weights() > 0)[:, None, None])

        def sums(rows: Rows, offset: Tensor, matrix: Tensor) -> Any:
            return tuple(_sums(side, theta, offset, matrix, basis, rows) for side in sides)

        if may_read_all and not (full_rank and data.counts is None):
            found = data.ranks.total(add_up(sums(rows, *of(rows)) for rows in chunks(data)))
        else:
            found = sums(some, offset, matrix)
        return [step @ basis.T for pair in found for step in _projections(*pair)], full_rank

    stride = len(sample) // max(_FEW_ROWS, 8 * p // design.predictor.event_shape.numel())
    if stride > 1 and data.counts is None:  # a few rows mostly show that none is free
        directions, full_rank = search(sample[::stride], False)
        if full_rank and not directions:
            return []
    return search(sample, not sees_all and data.n_weighted * numbers * p <= _BUDGET)[0]
