"""The search for the ends of a support at which the density jumps to zero.

The likelihood rises as such an end nears a row, and falls at once when it passes it. So the
maximum lies on a row, and no gradient can tell which.
"""

import copy
import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import grouped
from ..composites import Censored
from ..composites.switch import Switch
from ..data import Data, Rows
from ..families.exponential import units
from ..families.torch_ends import move_ends
from ..families.wrapped import FromTorch
from ..model import Model
from ..parameters import Slot
from .loop import iterate
from .methods import ascent
from .problem import Problem

__all__ = ["place_edges"]

_MOST_ROUNDS, _MOST_VALUES = 30, 1 << 18
# How many rows an end may move at once.
_STEPS = (0, 1, 2, 3, 4, *(round(1.7**k) for k in range(3, 24)))
# The wide search is for a few ends, on a sample, from windows between so many quantiles.
_MOST_EXPLORED, _EXPLORED_ROWS, _WINDOWS = 12, 1024, 8
# The iterations that each candidate gets there, and that follow each round of moves.
_TRIAL, _REFIT = 3, 50
# In nats.
_GAIN = 1e-4
# A move leaves at least this many distinct values inside, since fewer would only be a collapse.
_FEWEST_INSIDE = 5


def _free_edges(family: Any) -> list[str]:
    names = family.torch_density.traits.edges if isinstance(family, FromTorch) else ()
    return [k for k in names if any(p.requires_grad for p in family.slots[k].parameters())]


def _seen_by_families(model: Any, data: Data, censored: bool = False) -> Iterator[Any]:
    """Each family with edges, its own view of the data, and whether any of that is censored."""
    if _free_edges(model):
        yield model, data, censored
    elif isinstance(model, Switch):
        yield from _seen_by_families(
            model.components, data.through(model.below, data.spread), censored
        )
    elif not model.is_leaf:
        for index, part, spread in model.spreads(data.spread):
            own = data.through(partial(model.view, index), spread)
            yield from _seen_by_families(part, own, censored or isinstance(model, Censored))


def _sorted_values(data: Data) -> Tensor:
    """Each column's values, `(D, m)`: all, or many of them with the least and the greatest."""
    stride, parts = -(-data.n_weighted // _MOST_VALUES), []
    for rows in data:
        if len(x := rows.x[rows.weights() > 0].double()):
            known = x.isfinite()
            least, greatest = x.where(known, torch.inf).amin(0), x.where(known, -torch.inf).amax(0)
            parts += [x[::stride].cpu(), torch.stack([least, greatest]).cpu()]
    x = torch.cat([part for own in data.ranks.gather(parts) for part in own])
    x = x.where(x.isfinite(), torch.nan).to(data.spread.device)
    return x.where(x == x, x.nanmedian(0).values).T.sort().values.contiguous()


class _Edges:
    """Of one family in a model that has no batch axes. Ends are `(2, *shape)`, the lower first.

    The methods take the model or a copy of it, and candidates lie on a new second axis.
    """

    def __init__(self, model: Model, family: FromTorch, data: Data, censored: bool) -> None:
        self.index, self.values = list(model.families()).index(family), _sorted_values(data)
        self.shape = torch.Size([*family.batch_shape, family.n_features])
        self.spread, self.censored, self.sides = (
            data.spread,
            censored,
            family.torch_density.traits.jumps,
        )
        self.names = _free_edges(family)
        plain = all(
            isinstance(family.slots[name], Slot) for name in family.torch_density.traits.edges
        )
        if not plain or len(self.names) > len(self.sides):
            raise ValueError(
                f"The density of {family._title} jumps at an end that depends on {self.names}. A "
                "fit can place such an end only by one plain value: freeze modules and the others."
            )

    def _family(self, model: Model) -> FromTorch:
        return list(model.families())[self.index]

    def move(self, model: Model, ends: Tensor) -> None:
        low, high = (end if i in self.sides else end * torch.nan for i, end in enumerate(ends))
        family = self._family(model)
        slots = {name: family.slots[name] for name in self.names}
        move_ends(family.torch_density, family.plain_raws(), slots, low, high, self.spread)

    def _exact(self, model: Model) -> Tensor:
        family = self._family(model)
        return torch.stack(family.ends(**family.plain_raws()))

    def on_rows(self, model: Model, margin: float = 0.0) -> Tensor:
        """The outermost values that lie inside each end, or up to `margin` spreads beyond it."""
        found, reach = [], margin * units(self.spread).exp()
        for side, end in enumerate(self._exact(model)):
            flat = (end + (2 * side - 1) * reach).reshape(-1, self.shape[-1]).T.contiguous()
            place = torch.searchsorted(self.values, flat, right=bool(side)) - side
            value = self.values.gather(1, place.clamp(0, self.values.shape[1] - 1))
            found.append(value.T.reshape(self.shape))
        return torch.stack(found)

    def _ends(self, model: Model) -> Tensor:
        """A tail changes smoothly, so under censoring an end may lie between rows."""
        return self._exact(model) if self.censored else self.on_rows(model)

    def candidates(self, model: Model, side: int, entry: Any) -> Tensor:
        """With one end on rows near and far."""
        ends, values = self._ends(model), self.values[entry[-1]].unique()
        places = torch.searchsorted(
            values, self.on_rows(model)[(slice(None), *entry)].contiguous()
        ).tolist()
        moved = places[side] + values.new_tensor([*_STEPS, *(-step for step in _STEPS)]).long()
        moved = moved.clamp(0, len(values) - 1).unique()
        inside = moved - places[0] if side else places[1] - moved
        targets = values[moved[inside >= min(_FEWEST_INSIDE - 1, places[1] - places[0])]]
        if self.censored:
            reach = (values[-1] - values[0]) * 3.0 ** -torch.arange(11, device=values.device)
            targets = torch.cat([targets, ends[side][entry] + torch.cat([reach, -reach])])
        ends = ends.unsqueeze(1).repeat_interleave(len(targets), 1)
        ends[side][(slice(None), *entry)] = targets
        return ends

    def rearranged(self, model: Model, entry: Any) -> Iterator[Tensor]:
        """Sets of candidates that change a component and its nearest neighbour together."""
        (*outer, k, column), ends = entry, self._ends(model)
        middles = ends[(slice(None), *outer, slice(None), column)].mean(0)
        distances = (middles - middles[k]).abs()
        distances[k] = torch.inf
        own, other = (slice(None), *entry), (slice(None), *outer, int(distances.argmin()), column)
        (low, high), (other_low, other_high) = ends[own].tolist(), ends[other].tolist()
        if max(low, other_low) < min(high, other_high):  # they overlap, and swap their upper ends
            swapped = ends.clone()
            swapped[own][1], swapped[other][1] = other_high, high
            yield swapped.unsqueeze(1)
        # The neighbour takes over its rows, and it moves between any two quantiles.
        ends[other][0], ends[other][1] = min(low, other_low), max(high, other_high)
        places = torch.linspace(0, self.values.shape[1] - 1, _WINDOWS + 1, device=ends.device)
        windows = torch.combinations(self.values[column, places.long()], 2).T
        ends = ends.unsqueeze(1).repeat_interleave(windows.shape[1], 1)
        ends[(slice(None), *own)] = windows
        yield ends


def _objective(problem: Problem) -> Tensor:
    return problem.e_step()[0].cpu().nan_to_num(-torch.inf, -torch.inf, -torch.inf)


def _merit(model: Model, data: Data, iterations: int = 0, tol: float = 0.0) -> Tensor:
    """The objective less any gain from a collapse, after some iterations that hold the edges."""
    problem = Problem(model, data)
    if iterations:
        history, _ = iterate(problem, ascent(problem, model.closed_form_slots()), iterations, tol)
    objective = history[-1] if iterations and history else _objective(problem)
    return (objective - problem.penalty()).nan_to_num(-torch.inf, -torch.inf, -torch.inf)


def _adopt(model: Model, other: Model, index: Any = ...) -> None:
    for own, theirs in zip(model.find(), other.find()):
        own.write(theirs.read()[index])


def _cover(model: Model, data: Data, every: list[_Edges]) -> Tensor:
    """Put all ends on rows at once, as far out as the data needs. Returns the merit."""
    best = _objective(Problem(model, data))
    for margin in (0.0, *(4.0**k for k in range(-7, 4)), torch.inf, None):
        trial = copy.deepcopy(model)
        for edges in every:
            low, high = edges.on_rows(model, torch.inf if margin is None else margin)
            if margin is None:  # a value that is censored at an end has no probability
                room = (high - low) / 10
                low, high = low - room.minimum(low.abs() / 2), high + room
            edges.move(trial, torch.stack([low, high]))
        if (reached := _objective(Problem(trial, data))) > best:
            _adopt(model, trial)
        if reached.isfinite() or best.isfinite():
            break
    return _merit(model, data)


def _best_of(model: Model, data: Data, edges: _Edges, targets: Tensor, iterations: int) -> Any:
    """The best merit among copies with these ends, the copies, and that one's index."""
    edges.move(candidates := model.replicas(targets.shape[1]), targets)
    merits = _merit(candidates, data)
    if iterations and merits.isfinite().any():
        candidates.keep(merits.isfinite().nonzero()[:, 0].to(model.device))
        merits = _merit(candidates, data, iterations)
    return merits.max(), candidates, int(merits.argmax())


def _refine(model: Model, data: Data, every: list[_Edges], iterations: int) -> Tensor:
    """Move one end at a time, in turn with the other values, until none gains."""
    for _ in range(_MOST_ROUNDS):
        before = best = _merit(model, data, _REFIT, _GAIN)
        for edges in every:
            for side, *entry in itertools.product(edges.sides, *map(range, edges.shape)):
                targets = edges.candidates(model, side, tuple(entry))
                merit, *winner = _best_of(model, data, edges, targets, iterations)
                if merit > best + _GAIN / 10:
                    best = merit
                    _adopt(model, *winner)
        if best < before + _GAIN:
            break
    return best


def _explore(model: Model, data: Data) -> None:
    """A start gives each component a cluster, but supports may overlap or nest."""
    every = [_Edges(model, *found) for found in _seen_by_families(model, data)]
    _cover(model, data, every)
    best = _refine(model, data, every, _TRIAL)
    for edges in (edges for edges in every if len(edges.shape) > 1):
        for entry in itertools.product(*map(range, edges.shape)):
            for targets in edges.rearranged(model, entry):
                merit, *winner = _best_of(model, data, edges, targets, _TRIAL)
                _adopt(rival := copy.deepcopy(model), *winner)
                if merit.isfinite() and (merit := _refine(rival, data, every, _TRIAL)) > best:
                    best = merit
                    _adopt(model, rival)


def _search(model: Model, data: Data) -> None:
    every = [_Edges(model, *found) for found in _seen_by_families(model, data)]
    best = _cover(model, data, every)
    if not best.isfinite() or not (model.n_latent > 1 or any(e.censored for e in every)):
        return
    if sum(edges.shape.numel() for edges in every) <= _MOST_EXPLORED:
        sample = Data.of(data.spaced(_EXPLORED_ROWS), data.spread, model.batch_shape, data.length)
        _explore(rival := copy.deepcopy(model), sample)
        if _cover(rival, data, every) > best:
            _adopt(model, rival)
    _refine(model, data, every, 0)


def _of_group(group: int, rows: Rows) -> Rows:
    own = rows.weights() * torch.eq(rows.groups, group)  # type: ignore[arg-type]
    kept = own > 0
    kept[0] = True  # a block keeps one row, at no weight
    return rows.but(groups=None, weight=own)[kept]


def place_edges(model: Model, data: Data) -> None:
    """Move each free end to the best row that a search finds, and the other values with it."""
    if not any(map(_free_edges, model.families())):
        return
    if not model.batch_shape:
        _search(model, data)
        return
    for index in range(model.batch_shape.numel()):
        one, own = grouped.one_of(model, index), data
        if data.counts is not None:
            own = data.through(partial(_of_group, index), data.spread)
            own.n, own.counts = float(data.counts.flatten()[index]), None
            own.n_weighted = sum(
                data.ranks.gather(sum(int(r.weights().count_nonzero()) for r in own))
            )
        if own.n:
            _search(one, own)
        for slot, found in zip(model.find(), one.find()):
            values = slot.read().reshape(-1, *found.raw.shape)
            values[index] = found.read()
            slot.write(values.view(slot.raw.shape))
