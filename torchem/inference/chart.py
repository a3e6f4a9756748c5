"""A model's free coordinates, `(M, P)` for the M models of its batch, and its values by them."""

import copy
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..model import Model
from ..parameters import Factors, PositiveDefinite, Simplex, Slot

__all__ = ["MOST_PARAMETERS", "Chart", "natural_values", "working_copy"]

MOST_PARAMETERS = 1000
# Beyond these, a mapped backward pass leaves the cache.
_MOST_COLUMNS, _MAPPED_NUMBERS = 64, 1 << 19


def working_copy(model: Model) -> Any:
    """In float64, with each softmax regression as contrasts with its first class."""
    if not isinstance(model, Model):
        raise TypeError(f"The first argument must be a torchem model, not {type(model).__name__}.")
    work = copy.deepcopy(model).double().eval()
    for slot in work.find():
        slot.settle()
    for weight, view in _softmax_weights(work):
        weight.write((view - view[..., :1, :]).reshape(weight.raw.shape))
    return work


def _softmax_weights(model: Model) -> list[tuple[Slot, Tensor]]:
    """With their values as `(*batch, tables, classes, inputs)`."""
    return [
        (
            weight,
            weight.raw.detach().view(
                *weight.batch_shape, one.event_shape[:-1].numel(), one.event_shape[-1], -1
            ),
        )
        for family in model.families()
        for one in family.predictors().values()
        if one.linear and isinstance(one.constraint, Simplex)
        for weight in one.weights.values()
        if not weight.frozen
    ]


def natural_values(model: Model) -> dict[str, Tensor]:
    """Each unfrozen value in the shape that it reads back in; of low rank, noise and loadings."""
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


class Chart:
    """Of a `working_copy`.

    Attributes:
        active: `(M, P)`. A column is there if any model moves it; each pins entries of its own.
        at_edge: which of all the raw values a fit has put at a probability or rate of 0.
        logarithmic: `(P,)`, where a step of 1 is a factor of about e.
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
        for weight, view in _softmax_weights(model):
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
        for parameter, part in zip(self.parameters, self.split(self.spread_out(step)).values()):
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
        return self.join(parts)[:, self.columns]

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
            second = torch.cat(list(blocks), 1)[:, self.columns]
        return gradient.detach(), second, columns[-1] if jacobian else None

    @torch.enable_grad()
    def jacobian(self, values: Tensor, own: bool = False) -> Tensor:
        """Of values with the batch axes first, `(M, V, P)`."""
        flat = values.double().reshape(self.m, -1)
        return self.differentiate(flat, torch.zeros_like(flat), False, True, own)[2].nan_to_num(0.0)

    def natural(self) -> Tensor:
        """The natural value at the place of each raw one, `(M, all)`."""
        return self.join(natural_values(self.model).values())

    def distinct(self) -> list[bool]:
        """For all the raw values, False where a covariance repeats an entry."""
        parts = (
            s.constraint.free(s.raw) | (not isinstance(s.constraint, PositiveDefinite))
            for s in self.slots.values()
        )
        return self.join(parts)[0].tolist()

    def names(self, every: bool = False) -> list[str]:
        """Such as "components.mean[1, 0]", for the columns or for all the raw values."""
        axes, names = len(self.model.batch_shape), []
        for path, value in natural_values(self.model).items():
            shape = value.shape[axes:]
            indices = itertools.product(*map(range, shape))
            names += [f"{path}{list(index)}" if shape.numel() > 1 else path for index in indices]
        return names if every else [names[column] for column in self.columns.tolist()]
