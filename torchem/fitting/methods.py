"""The methods, each a generator of steps. A step costs one pass over the data."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.optim import LBFGS

from ..numerics import all_hold, finite
from ..parameters import Slot
from .ascent import Ascent
from .optimizers import Evaluation, Stepper
from .problem import Coordinates, Method, Problem, Step
from .quasi_newton import dot

__all__ = [
    "ACCELERATED_EM",
    "TEXTBOOK_EM",
    "accelerated_em",
    "ascent",
    "natural_gradient",
    "plain_em",
    "with_optimizer",
]


@torch.inference_mode()
def plain_em(problem: Problem) -> Iterator[Step]:
    request = problem.request(problem.free)
    while True:
        objective, sums = problem.e_step()
        yield Step(objective)
        problem.m_step(sums, request)


@torch.inference_mode()
def accelerated_em(problem: Problem) -> Iterator[Step]:
    yield from ascent(problem, problem.free)


@torch.no_grad()
def ascent(problem: Problem, closed: list[Slot]) -> Iterator[Step]:
    """M-steps for `closed` and natural-gradient steps for the rest."""
    climb = problem.track("ascent", Ascent(problem, closed))
    yield Step(climb.objective, restart=climb.restart if climb.others else None)
    while True:
        yield climb.advance()


@torch.no_grad()
def by_optimizer(
    problem: Problem, stepper: Stepper, closed: list[Slot], safeguard: bool
) -> Iterator[Step]:
    """An M-step for `closed`, and then the optimizer's step for the rest.

    With `safeguard`, an optimizer's step that lowers the objective is undone, and the next is
    shortened.
    """
    others = problem.track("stepper", stepper).held(
        slot for slot in problem.free if slot not in closed
    )
    coordinates, request = Coordinates(problem, others), problem.request(closed)
    # After an M-step the gradients are taken again, so an E-step alone judges the step.
    judged = [] if closed else others

    def evaluate() -> Evaluation:
        problem.raise_to_floors()
        return problem.gradients(others)

    def within_reach(gradients: list[Tensor]) -> Tensor:
        slope = coordinates.natural_slope(coordinates.read(), gradients, problem.information())
        return dot(*slope)[:, 0] / 2

    problem.raise_to_floors()
    objective, sums, gradients = problem.evaluate_for(closed, others)
    pending = within_reach(gradients)
    while True:
        yield Step(objective, pending, safeguard)
        if closed:
            problem.m_step(sums, request)
            objective, gradients = evaluate()
            pending = within_reach(gradients)
            if isinstance(stepper.optimizer, LBFGS):  # it would take the M-step for curvature
                stepper.optimizer.state.clear()
        point = coordinates.read()
        stepper.step(
            [slot.raw for slot in others], problem.data.n, (objective, gradients), evaluate
        )
        if safeguard:
            coordinates.write(
                point + stepper.length.to(point.device) * finite(coordinates.read() - point)
            )
        problem.raise_to_floors()
        reached, sums, gradients = problem.evaluate_for(closed, judged)
        if safeguard:
            stepper.adapt(accepted := problem.per_model(reached - objective) >= 0)
            if not all_hold(accepted):
                coordinates.write(coordinates.read().where(accepted, point))
                reached, sums, gradients = problem.evaluate_for(closed, judged)
        objective, pending = reached, pending if closed else within_reach(gradients)


TEXTBOOK_EM = Method("textbook EM", plain_em, searches=False)
ACCELERATED_EM = Method("accelerated EM", accelerated_em)


def natural_gradient(closed: list[Slot]) -> Method:
    return Method("natural gradient", partial(ascent, closed=closed))


def with_optimizer(stepper: Stepper, closed: list[Slot], safeguard: bool) -> Method:
    """Without `safeguard` the fit is the user's own, and so starts only once."""
    steps = partial(by_optimizer, stepper=stepper, closed=closed, safeguard=safeguard)
    return Method("optimizer", steps, searches=safeguard, own_steps=False)
