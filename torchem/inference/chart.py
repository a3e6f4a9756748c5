"""A model's free coordinates, `(M, P)` for the M models of its batch, and its values by them."""

import copy
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..data import Data
from ..fitting.design import Design, orthonormal_basis
from ..model import Model
from ..parameters import Factors, PositiveDefinite, Simplex, Slot

__all__ = [
    "MOST_PARAMETERS",
    "Chart",
    "natural_values",
    "softmax_weights",
    "to_contrasts",
    "working_copy",
]

MOST_PARAMETERS = 1000
# Beyond these, a mapped backward pass leaves the cache.
_MOST_COLUMNS, _MAPPED_NUMBERS = 64, 1 << 19
_SAMPLED_ROWS, _SAMPLED_OUTPUTS = 2048, 1 << 13


def working_copy(model: Model) -> Any:
    """In float64, with each softmax regression as contrasts with its first class."""
    if not isinstance(model, Model):
        raise TypeError(f"The first argument must be a torchem model, not {type(model).__name__}.")
    work = copy.deepcopy(model).double().eval()
    for slot in work.find():
        slot.settle()
    to_contrasts(work)
    return work


def to_contrasts(model: Model) -> None:
    """Subtract the first class's weights from those of each softmax, which changes no result."""
    for weight, view in softmax_weights(model):
        weight.write((view - view[..., :1, :]).reshape(weight.raw.shape))


def softmax_weights(model: Model) -> list[tuple[Slot, Tensor]]:
    """With their values as `(*batch, tables, classes, inputs)`."""
    return [
        (
            weight,
            weight.raw.detach().view(
                *weight.batch_shape, one.event_shape[:-1].numel(), one.event_shape[-1], -1
            ),
        )
        for one in model._all_predictors()
        if isinstance(one.constraint, Simplex)
        for weight in one.last_layer()
        if not weight.frozen
    ]


def _by_slot(model: Model) -> dict[str, Tensor]:
    """Each unfrozen slot's natural values, entry for entry with its raw ones."""
    names = {
        slot: (family, name)
        for family in model.families()
        for name, slot in family.named_slots().items()
    }
    values = {}
    for path, slot in model.named_slots().items():
        if slot.frozen:
            continue
        if isinstance(slot.constraint, Factors):
            values[path] = torch.cat([(2 * slot.read()[..., :1]).exp(), slot.read()[..., 1:]], -1)
        else:
            value = names[slot][0].user_value(names[slot][1])
            values[path] = (
                value.squeeze(len(slot.batch_shape) - 1)
                if slot.tied and slot.batch_shape
                else value
            )
    return values


def _by_attribute(model: Model, by_slot: dict[str, Tensor]) -> dict[str, Tensor]:
    """The slot of a low-rank covariance holds two attributes, and neither is the covariance."""
    slots = model.named_slots()
    values: dict[str, Tensor] = {}
    for path, value in by_slot.items():
        if isinstance(slots[path].constraint, Factors):
            owner = path[: path.rfind(".") + 1]
            values |= {f"{owner}loadings": value[..., 1:], f"{owner}noise": value[..., 0]}
        else:
            values[path] = value
    return values


def natural_values(model: Model) -> dict[str, Tensor]:
    """Each unfrozen value, under the attribute path that reads it and in that shape."""
    return _by_attribute(model, _by_slot(model))


class Chart:
    """Of a `working_copy`.

    Attributes:
        active: `(M, P)`. A column is there if any model moves it; each pins entries of its own.
        at_edge: which of all the raw values a fit has put at a probability or rate of 0.
        logarithmic: `(P,)`, where a step of 1 is a factor of about e.
        basis: `(P, P)`, the change in the columns' raw values for a step in each coordinate.
        regresses: `(P,)`, where a step of 1 moves a module's logits or logarithms by 1 in all.
    """

    def __init__(self, model: Model) -> None:
        self.model, self.m = model, model.batch_shape.numel()
        self.slots = {path: slot for path, slot in model.named_slots().items() if not slot.frozen}
        if not self.slots:
            raise ValueError("Every parameter is frozen, so none has an error. Call unfreeze().")
        if not model.is_apart:
            raise ValueError("The models of the batch share a tied value; put them in a Mixture.")
        if (count := model.n_parameters // self.m) > MOST_PARAMETERS:
            raise ValueError(
                f"The model has {count:,} free parameters, and an information matrix takes at most "
                f"{MOST_PARAMETERS:,}. Use torchem.bootstrap, or freeze some."
            )
        self.parameters = [slot.raw for slot in self.slots.values()]
        # A user's family or network may have operations that vmap cannot map.
        self._maps = not any(
            family.branches or not all(one.linear for one in family.predictors().values())
            for family in model.families()
        )
        free = {slot: slot.constraint.free(slot.read().detach()) for slot in self.slots.values()}
        for weight, view in softmax_weights(model):
            free[weight].view(view.shape)[..., 0, :] = False
        every = self.join(free.values())
        self.columns = every.any(0).nonzero()[:, 0]
        self.active = every[:, self.columns]
        edges = (
            torch.zeros_like(s.raw) if s.edge is None else s.edge.abs() for s in self.slots.values()
        )
        self.at_edge = self.join(edge == 1 for edge in edges)
        self.logarithmic = self.join(s.constraint.logarithmic(s.raw) for s in self.slots.values())[
            0, self.columns
        ]
        self.basis = torch.eye(len(self.columns), dtype=torch.float64, device=model.device)
        self.regresses = torch.zeros_like(self.logarithmic)

    @torch.no_grad()
    def whiten(self, data: Data) -> None:
        """Make each module's coordinates orthonormal over the rows of the data.

        The information in a slope and an intercept loses the square of a covariate's shift to
        rounding. Derivatives that are taken in these coordinates do not.
        """
        rows = data.n_weighted / (1 if data.counts is None else self.m)
        for predictor in (one for one in self.model._all_predictors() if one.conditional):
            if all(weight.frozen for weight in predictor.weights.values()):
                continue
            u, width = predictor.event_shape.numel(), len(self.columns)
            given: Any = data.spaced(
                min(_SAMPLED_ROWS, max(_SAMPLED_OUTPUTS, 4 * width) // u)
            ).given
            design = Design(predictor, given)
            # Each model's part of a weight lists its components, and then their entries.
            places = self.split(torch.arange(self.at_edge.shape[1], device=given.device)[None])
            paths = {slot: path for path, slot in self.slots.items()}
            own = torch.cat(
                [places[paths[w]].view(-1, w.event_shape.numel()) for w in design.weights.values()],
                1,
            )
            free = torch.isin(own[0], self.columns)
            block = orthonormal_basis(design.at(given)[1][..., free])[0]
            for columns in torch.searchsorted(self.columns, own[:, free].contiguous()):
                self.basis[columns[:, None], columns] = block * (len(given) / rows) ** 0.5
                self.regresses[columns] = predictor.constraint.longest_step < torch.inf

    def columns_of(self, marked: dict[Slot, Tensor]) -> Tensor:
        """`(M, P)`, from masks or numbers that broadcast against some slots' raw values."""
        nowhere = torch.zeros((), dtype=torch.bool, device=self.columns.device)
        parts = (marked.get(s, nowhere).expand(s.raw.shape) for s in self.slots.values())
        return self.join(parts)[:, self.columns]

    def join(self, parts: Any) -> Tensor:
        return torch.cat([part.reshape(self.m, -1) for part in parts], 1)

    def split(self, every: Tensor) -> dict[str, Tensor]:
        """From a tensor with all the raw values on axis 1, each slot's part."""
        sizes = [parameter.numel() // self.m for parameter in self.parameters]
        return dict(zip(self.slots, every.split(sizes, 1)))

    def spread_out(self, vector: Tensor) -> Tensor:
        """From the free coordinates to all the raw values, with zeros."""
        return vector.new_zeros(self.at_edge.shape).index_copy(1, self.columns, vector)

    @torch.no_grad()
    def move(self, step: Tensor) -> None:
        parts = self.split(self.spread_out(step @ self.basis.T))
        for parameter, part in zip(self.parameters, parts.values()):
            parameter.add_(part.view(parameter.shape))

    def at(self, step: Tensor, function: Callable[[], Any]) -> Any:
        """A function's result with the model moved, which is then put back exactly."""
        home = [parameter.detach().clone() for parameter in self.parameters]
        try:
            self.move(step)
            return function()
        finally:
            for parameter, value in zip(self.parameters, home):
                parameter.detach().copy_(value)

    def gradient(self, total: Tensor, create_graph: bool = False) -> Tensor:
        total = total + 0 * self.parameters[0].sum()
        parts = torch.autograd.grad(
            total,
            self.parameters,
            create_graph=create_graph,
            retain_graph=True,
            materialize_grads=True,
        )
        return self.join(parts)[:, self.columns] @ self.basis

    def differentiate(
        self, outputs: Tensor, weights: Tensor, hessian: bool, jacobian: bool, own: bool = True
    ) -> tuple[Tensor, Any, Any]:
        """The gradient of a weighted total; if wanted its Hessian, and each output's gradient.

        One backward pass through the gradient gives a column of both, for all the models. Small
        passes are mapped over many columns, if the graph is torchem's `own`.
        """
        weights = weights.detach().clone().requires_grad_(jacobian)
        gradient = self.gradient((outputs * weights).sum(), create_graph=True)
        wanted = [*self.parameters * hessian, *[weights] * jacobian]
        if not wanted:
            return gradient.detach(), None, None
        total = gradient.sum(0) + 0 * sum(tensor.sum() for tensor in wanted)
        backward = partial(torch.autograd.grad, total, wanted, retain_graph=True)
        units = torch.eye(len(total), dtype=total.dtype, device=total.device)
        numbers = outputs.numel() * self.model.n_latent * self.model.n_features
        if own and self._maps and (size := min(_MOST_COLUMNS, _MAPPED_NUMBERS // numbers)) > 1:
            found = [torch.vmap(backward)(some) for some in units.split(size)]
        else:
            found = [tuple(part[None] for part in backward(unit)) for unit in units]
        columns = [torch.cat(parts).movedim(0, -1) for parts in zip(*found)]
        second = None
        if hessian:
            blocks = (
                part.reshape(self.m, -1, len(total)) for part in columns[: len(self.parameters)]
            )
            second = self.basis.T @ torch.cat(list(blocks), 1)[:, self.columns]
        return gradient.detach(), second, columns[-1] if jacobian else None

    @torch.enable_grad()
    def jacobian(self, values: Tensor, own: bool = False) -> Tensor:
        """Of values with the batch axes first, `(M, V, P)`."""
        flat = values.double().reshape(self.m, -1)
        return self.differentiate(flat, torch.zeros_like(flat), False, True, own)[2].nan_to_num(0.0)

    def natural(self) -> Tensor:
        """The natural value at the place of each raw one, `(M, all)`."""
        return self.join(_by_slot(self.model).values())

    def by_attribute(self, every: Tensor) -> dict[str, Tensor]:
        """From `(M, all)` to the paths and shapes of `natural_values`."""
        parts, values = self.split(every), _by_slot(self.model)
        return _by_attribute(self.model, {p: parts[p].reshape(v.shape) for p, v in values.items()})

    def distinct(self) -> Tensor:
        """For all the raw values, False where a covariance repeats an entry."""
        parts = (
            s.constraint.free(s.raw) | (not isinstance(s.constraint, PositiveDefinite))
            for s in self.slots.values()
        )
        return self.join(parts)

    def names(self, every: bool = False) -> list[str]:
        """Such as "components.mean[1, 0]", for the columns or for all the raw values."""
        axes, count = len(self.model.batch_shape), self.at_edge.shape[1]
        names = [""] * count
        for path, places in self.by_attribute(torch.arange(count).expand(self.m, -1)).items():
            shape = places.shape[axes:]
            indices = itertools.product(*map(range, shape))
            for place, index in zip(places.reshape(self.m, -1)[0].tolist(), indices):
                names[place] = f"{path}{list(index)}" if shape.numel() > 1 else path
        return names if every else [names[column] for column in self.columns.tolist()]
