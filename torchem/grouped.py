"""Rows that each go to one model of a batch, by `groups`.

A function of one model and its rows is mapped over all of them at once, on padded tiles of rows.
Models whose work depends on the data's values take their groups in turn.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from .data import Rows
from .kernels import Plan, chunk_size
from .statistics import added_by_owner, tensors_of, with_tensors

__all__ = ["Tiles", "in_order", "one_of", "per_row", "tiles_of", "totals"]

Function = Callable[[Any, Rows], Any]

_LONGEST_TILE = 4096
# Mapping has a cost for each call, so its chunks are this many times larger than others.
_CHUNKS = 4


@dataclass
class Tiles:
    """Each group's rows in one or more lines of equal length; an empty group has one too.

    Attributes:
        index: `(T, L)`, into the rows. `real` is False where it only pads.
        owner: each tile's group.
        first: each group's first tile.
    """

    index: Tensor
    real: Tensor
    owner: Tensor
    first: Tensor


def _sorted(rows: Rows, n_groups: int) -> tuple[Tensor, Tensor]:
    """The rows' order by group, and each group's size."""
    groups: Any = rows.groups
    if len(bad := ((groups < 0) | (groups >= n_groups) | (groups != groups.long())).nonzero()):
        raise ValueError(
            f"groups is {groups[bad[0]].item():g} at row {int(bad[0])}, but the batch "
            f"has models 0 to {n_groups - 1}."
        )
    return groups.argsort(stable=True), groups.long().bincount(minlength=n_groups)


def in_order(rows: Rows, n_groups: int) -> tuple[Rows, Tensor]:
    """The rows sorted by group, and where each group ends."""

    def compute() -> tuple[Rows, Tensor]:
        order, sizes = _sorted(rows, n_groups)
        return rows.but() if order.diff().eq(1).all() else rows[order], sizes.cumsum(0)

    return rows.remember(("in order", n_groups), compute)


def tiles_of(rows: Rows, n_groups: int, most: int | None = None, generator: Any = None) -> Tiles:
    """With `most`, each group has one tile, of up to that many rows from all over it."""
    order, sizes = _sorted(rows, n_groups)
    if most is not None:
        every, place = (
            torch.arange(n_groups, device=order.device),
            torch.arange(min(most, int(sizes.max())), device=order.device),
        )
        stride = (sizes[:, None] / len(place)).clamp_min(1)
        shift = torch.rand(n_groups, 1, generator=generator, device="cpu").to(order.device)
        real, start = place < sizes[:, None], (sizes.cumsum(0) - sizes)[:, None]
        place = ((place + shift) * stride).long().minimum(sizes[:, None] - 1)
        return Tiles(order[(start + place * real).clamp(0, len(rows) - 1)], real, every, every)
    longest = int(sizes.max())
    length = min(
        _LONGEST_TILE,
        longest if longest * n_groups < 1.5 * len(rows) else -(-len(rows) // (2 * n_groups)),
    )
    counts = (-(-sizes // length)).clamp_min(1)
    owner, first = torch.repeat_interleave(counts), counts.cumsum(0) - counts
    place = (torch.arange(len(owner), device=owner.device) - first[owner])[:, None] * length
    place = place + torch.arange(length, device=owner.device)
    real, start = place < sizes[owner, None], (sizes.cumsum(0) - sizes)[owner, None]
    return Tiles(order[(start + place * real).clamp_max(len(rows) - 1)], real, owner, first)


def one_of(model: Any, index: int = 0) -> Any:
    """A copy of one model of the flattened batch. Its placeholders stay placeholders."""
    axes, one = len(model.batch_shape), copy.deepcopy(model)
    if any(slot.batch_shape[:axes] != model.batch_shape for slot in model.find()):
        raise ValueError("With groups=, the models of the batch cannot share a tied value.")
    for slot in one.find():
        untouched = slot.untouched
        slot.rearrange(lambda tensor: tensor.flatten(0, axes - 1)[index])
        if untouched:
            slot.remember(slot.read().detach().cpu())
    one._reshape(lambda shape: shape[axes:])
    return one


class _One(nn.Module):
    """One model, whose values each call supplies."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = one_of(model)

    def values(self, model: Any) -> dict[str, Tensor]:
        """The batch's own, with its axes flattened."""
        edges = {name: edge for name, edge in model.named_buffers() if name.endswith(".edge")}
        named = {**dict(model.named_parameters()), **edges}
        return {
            f"model.{name}": t.flatten(0, len(model.batch_shape) - 1) for name, t in named.items()
        }

    def forward(self, function: Function, rows: Rows) -> Any:
        return function(self.model, rows)


def _mapped(model: Any, function: Function, rows: Rows) -> tuple[Any, Tiles]:
    """The function's tree for each tile, stacked."""
    one = rows.remember((model.token, "one"), lambda: _One(model))

    def cut() -> tuple[Tiles, Rows]:
        tiles = tiles_of(rows, model.batch_shape.numel())
        padded = rows.but(weight=rows.weights(), groups=None)[tiles.index]
        return tiles, padded.but(weight=padded.weights() * tiles.real)

    tiles, padded = rows.remember(("tiles", model.batch_shape), cut)
    fields = {
        name: t
        for name in ("x", "weight", "given", "labels")
        if (t := getattr(padded, name)) is not None
    }
    form: list[Any] = []

    def of_tile(values: dict[str, Tensor], own: dict[str, Tensor]) -> list[Tensor]:
        form[:] = [functional_call(one, values, (function, padded.but(**own)))]
        return tensors_of(form[0])

    width = max(one.model.width(rows.but(groups=None, plan=Plan("torch"))), one.model.n_latent)
    size = max(1, _CHUNKS * chunk_size(rows.x, width) // tiles.index.shape[1])
    values = {name: value[tiles.owner] for name, value in one.values(model).items()}
    results = torch.vmap(of_tile, chunk_size=size)(values, fields)
    return with_tensors(form[0], results), tiles


def _in_turn(
    model: Any, function: Callable[[Any, Rows], Any], rows: Rows
) -> Iterator[tuple[Any, Tensor]]:
    """Each group's result and rows. An empty group gets one row of no weight."""
    one = rows.remember((model.token, "one"), lambda: _One(model))

    def cut() -> list[tuple[Rows, Tensor]]:
        order, sizes = _sorted(rows, model.batch_shape.numel())
        bare = rows.but(groups=None)
        nothing = bare[:1].but(weight=bare[:1].weights() * 0)
        return [
            (bare[index] if len(index) else nothing, index) for index in order.split(sizes.tolist())
        ]

    values = {name: value.unbind() for name, value in one.values(model).items()}
    for group, (own, index) in enumerate(rows.remember(("groups", model.batch_shape), cut)):
        yield (
            functional_call(
                one, {name: value[group] for name, value in values.items()}, (function, own)
            ),
            index,
        )


def totals(model: Any, function: Callable[[Any, Rows], Any], rows: Rows) -> Any:
    """A tree of sums over each group's rows, with the batch axes first."""
    if model.reads_values:
        trees = [tree for tree, _ in _in_turn(model, function, rows)]
        tree = with_tensors(trees[0], map(torch.stack, zip(*map(tensors_of, trees))))
    else:
        tree, tiles = _mapped(model, function, rows)
        if len(tiles.owner) > len(tiles.first):
            tree = added_by_owner(tree, tiles.owner, tiles.first)
    return with_tensors(tree, (t.unflatten(0, model.batch_shape) for t in tensors_of(tree)))


def per_row(model: Any, function: Callable[[Any, Rows], Tensor], rows: Rows) -> Tensor:
    """Each row's result under its own model, `(..., n)`."""
    if model.reads_values:
        parts = [
            (result[..., : len(index)], index) for result, index in _in_turn(model, function, rows)
        ]
        results, index = (
            torch.cat([result for result, _ in parts], -1),
            torch.cat([i for _, i in parts]),
        )
    else:
        results, tiles = _mapped(model, function, rows)
        results, index = results.movedim(0, -2)[..., tiles.real], tiles.index[tiles.real]
    return results[..., index.argsort()]
