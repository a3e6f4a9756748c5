"""A model with its data: the passes that methods are made of."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..data import Data, Rows
from ..model import Model, Request
from ..numerics import finite, weighted_total
from ..parameters import Information, Slot
from ..statistics import add_up

__all__ = [
    "Coordinates",
    "Method",
    "Problem",
    "Step",
    "log_likelihood_gradients",
    "raise_to_floors",
]


class Step(NamedTuple):
    """One iteration's outcome. The model holds the parameters that it describes.

    Attributes:
        objective: `(*batch_shape,)`.
        pending: a gain that is known to be still within reach, for each independent model.
        monotone: whether a fall in the objective would be a fault.
    """

    objective: Tensor
    pending: Tensor | None = None
    monotone: bool = True


class Problem:
    def __init__(self, model: Model, data: Data) -> None:
        self.model, self.data = model, data
        self.free = [slot for slot in model.find() if not slot.frozen]
        # A covariance tied over the batch itself makes its models one problem.
        axes = len(model.batch_shape)
        apart = all(slot.batch_shape[:axes] == model.batch_shape for slot in self.free)
        self.size = model.batch_shape.numel() if apart else 1

    def request(self, slots: Iterable[Slot]) -> Request:
        return Request.of(set(slots), self.data.spread, self.data.n)

    def per_model(self, objective: Tensor) -> Tensor:
        """The objective of each independent model, `(size, 1)`."""
        return objective.reshape(self.size, -1).sum(1, keepdim=True)

    def blend(self, accepted: Tensor, new: Tensor, old: Tensor) -> Tensor:
        """The objective `new` for the models that `accepted`, `(size, 1)`, marks."""
        return new.view(self.size, -1).where(accepted, old.view(self.size, -1)).view(new.shape)

    @cached_property
    def count(self) -> Tensor:
        return self.data.spread.new_full(self.model.batch_shape, self.data.n)

    def e_step(self) -> tuple[Tensor, Any]:
        return self.model.expect_all(self.data)

    def m_step(self, sums: Any, request: Request) -> None:
        self.model.maximize(sums, request)

    def gradients(self, slots: list[Slot]) -> tuple[Tensor, list[Tensor]]:
        return log_likelihood_gradients(self.model, self.data, self.data.n, slots)

    def below_floors(self) -> bool:
        bounds = self.model.lower_bounds(self.data.spread)
        return any((slot.read() < bound - 1e-5).any() for slot, bound in bounds.items())

    def raise_to_floors(self) -> None:
        raise_to_floors(self.model, self.data.spread)


def log_likelihood_gradients(
    model: Model, blocks: Iterable[Rows], n: float | Tensor, slots: list[Slot]
) -> tuple[Tensor, list[Tensor]]:
    """The log-likelihood and its gradients, with one chunk's graph alive at a time."""
    parameters = [slot.raw for slot in slots]

    @torch.enable_grad()
    def of_chunk(rows: Rows) -> tuple[Tensor, ...]:
        if rows.x.is_inference():  # autograd cannot save it
            rows = Rows(rows.x.clone(), rows.weight, rows.plan)
        total = weighted_total(model.log_density(rows), rows.weight)
        # Per observation, so that float32 gradients stay in range for any n.
        parts = torch.autograd.grad(total.sum() / n, parameters, materialize_grads=True)
        return total.detach(), *(part.double() * n for part in parts)

    objective, *gradients = add_up(map(of_chunk, model.chunks(blocks)))
    return objective, gradients


def raise_to_floors(model: Model, spread: Tensor) -> None:
    for slot, bound in model.lower_bounds(spread).items():
        if not slot.frozen:
            slot.write(torch.maximum(slot.read(), bound))


Method = Callable[[Problem], Iterator[Step]]


class Coordinates:
    """Some slots' raw values as one vector for each independent model, `(size, P)`."""

    def __init__(self, problem: Problem, slots: list[Slot]) -> None:
        self.problem, self.slots = problem, slots
        self.shapes = [slot.raw.shape for slot in slots]
        self.sizes = [shape.numel() // problem.size for shape in self.shapes]
        self.width = sum(self.sizes)

    def join(self, parts: Iterable[Tensor]) -> Tensor:
        return torch.cat([part.reshape(self.problem.size, -1) for part in parts], 1)

    def split(self, vector: Tensor) -> Iterator[tuple[Slot, Tensor]]:
        for slot, part, shape in zip(self.slots, vector.split(self.sizes, 1), self.shapes):
            yield slot, part.reshape(shape)

    def read(self) -> Tensor:
        return self.join(slot.read() for slot in self.slots)

    def write(self, vector: Tensor) -> None:
        for slot, part in self.split(vector):
            slot.write(part)

    def information(self) -> dict[Slot, Information]:
        return self.problem.model.information(self.problem.count)

    def slope(self, point: Tensor, target: Tensor, information: dict[Slot, Information]) -> Tensor:
        """The step to `target`, under the gradient whose natural step it is: `(2, size, P)`."""
        slope = (target - point).nan_to_num_(0.0, 0.0, 0.0).repeat(2, 1, 1)
        for (slot, step), gradient in zip(self.split(slope[1]), slope[0].split(self.sizes, 1)):
            gradient.copy_(information[slot].times(step).reshape(gradient.shape))
        return slope.nan_to_num_(0.0, 0.0, 0.0)

    def natural_slope(self, point: Tensor, gradients: list[Tensor]) -> Tensor:
        """The natural step, as far as floors and precision allow, under its own gradient."""
        information = self.information()
        step = self.join(
            information[s].step(gradient) for s, gradient in zip(self.slots, gradients)
        )
        target = torch.maximum(point + finite(step), self.lower_bounds())
        return self.slope(point, target.to(self.problem.model.dtype), information)

    def lower_bounds(self) -> Tensor:
        bounds = self.problem.model.lower_bounds(self.problem.data.spread)
        none = self.problem.count.new_full((), -torch.inf)
        return self.join(
            bounds.get(s, none).expand(shape) for s, shape in zip(self.slots, self.shapes)
        )
