"""The methods, each a generator of steps. A step costs one pass over the data."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from ..numerics import finite, may_hold
from ..parameters import Slot
from .optimizers import Evaluation, held_by, optimize
from .problem import Coordinates, Problem, Step
from .quasi_newton import QuasiNewton, dot

__all__ = ["accelerated_em", "ascent", "by_optimizer", "plain_em"]

# After this many rejections in a row, what was remembered is dropped.
_PATIENCE = 3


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


def _evaluate(problem: Problem, closed: list[Slot], others: list[Slot]) -> tuple[Tensor, Any, Any]:
    """The objective, the statistics for `closed` and the gradients of `others`."""
    objective, sums, gradients = None, None, None
    if closed:
        objective, sums = problem.e_step()
    if others:
        objective, gradients = problem.gradients(others)
    assert objective is not None
    return objective, sums, gradients


@torch.no_grad()
def ascent(problem: Problem, closed: list[Slot]) -> Iterator[Step]:
    """M-steps for `closed` and natural-gradient steps for the rest, extrapolated together.

    A trial point is kept only if the objective rises. Otherwise the next one lies nearer to the
    plain M-step, which cannot fall.
    """
    others = [slot for slot in problem.free if slot not in closed]
    request, everything = problem.request(closed), Coordinates(problem, closed + others)
    by_m_step, by_gradient = Coordinates(problem, closed), Coordinates(problem, others)

    def look(point: Tensor, sums: Any, gradients: Any) -> tuple[Tensor, Tensor]:
        """The safe point beyond this one, and the slope here. The M-step moves the model."""
        own, rest = point.split([by_m_step.width, by_gradient.width], 1)
        information = problem.information()
        slopes = [by_gradient.natural_slope(rest, gradients, information)] if others else []
        if not closed:
            return point, slopes[0]
        problem.m_step(sums, request)
        image = by_m_step.read()
        slope = by_m_step.slope(own, image, information)
        return (
            (torch.cat([image, rest], 1), torch.cat([slope, *slopes], 2))
            if others
            else (image, slope)
        )

    if others:
        problem.raise_to_floors()
    objective, *found = _evaluate(problem, closed, others)
    yield Step(objective)
    point = everything.read()
    safe, slope = look(point, *found)
    newton = QuasiNewton(
        point, by_m_step.width if others and problem.information_is_rough else None
    )
    length = point.new_ones(problem.size, 1)
    # Counts rejections in a row. At the limit nothing is remembered, as at the start.
    rejections = length * _PATIENCE
    while True:
        direction = newton.direction(slope)
        expected = length * dot(direction, slope[0]) / 2
        direction[:, : by_m_step.width].sub_(slope[1, :, : by_m_step.width])
        everything.write(direction.mul_(length).add_(safe))
        del direction  # a large model's vectors would otherwise stay alive through the next pass
        problem.raise_to_floors()
        trial = everything.read()
        reached, *found = _evaluate(problem, closed, others)
        gain = problem.per_model(reached - objective)
        accepted = (gain >= 0) & (gain < torch.inf)
        if not others:  # a plain M-step falls only by rounding
            accepted |= rejections >= _PATIENCE
        mixed = may_hold(~accepted)
        if mixed:
            trial = trial.where(accepted, point)
            everything.write(trial)
        objective = problem.blend(accepted, reached, objective) if mixed else reached
        # A kept step that gained nothing shows that the expected gain was only rounding.
        yield Step(objective, expected.masked_fill(accepted & (gain <= 0), 0.0)[:, 0])
        if may_hold(accepted):
            beyond, new_slope = look(trial, *found)
            if mixed:
                beyond, new_slope = beyond.where(accepted, safe), new_slope.where(accepted, slope)
            newton.remember(finite(trial - point), slope, new_slope)
            point, safe, slope = trial, beyond, new_slope
        del found
        length = (length * torch.where(accepted, 2.0, 0.25)).clamp_max(1.0)
        rejections = (rejections + 1).masked_fill(accepted, 0.0)
        # A gain of a nat a row comes from too far off to tell anything of the curvature here.
        if may_hold(stale := (rejections >= _PATIENCE) | (gain > problem.data.n)):
            newton.forget(stale)


@torch.no_grad()
def by_optimizer(
    problem: Problem, optimizer: Optimizer, closed: list[Slot], safeguard: bool
) -> Iterator[Step]:
    """An M-step for `closed`, and then the optimizer's step for the rest.

    With `safeguard`, an optimizer's step that lowers the objective is undone, and the next is
    shortened.
    """
    others = held_by(optimizer, [slot for slot in problem.free if slot not in closed])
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
    objective, sums, gradients = _evaluate(problem, closed, others)
    length, pending = objective.new_ones(problem.size, 1), within_reach(gradients)
    while True:
        yield Step(objective, pending, safeguard)
        if closed:
            problem.m_step(sums, request)
            objective, gradients = evaluate()
            pending = within_reach(gradients)
            if isinstance(optimizer, LBFGS):  # it would take the M-step's effect for curvature
                optimizer.state.clear()
        point = coordinates.read()
        optimize(optimizer, others, problem.data.n, (objective, gradients), evaluate)
        if safeguard:
            coordinates.write(point + length * finite(coordinates.read() - point))
        problem.raise_to_floors()
        reached, sums, gradients = _evaluate(problem, closed, judged)
        if safeguard:
            accepted = problem.per_model(reached - objective) >= 0
            length = (length * torch.where(accepted, 2.0, 0.25)).clamp(1e-12, 1.0)
            if may_hold(~accepted):
                coordinates.write(coordinates.read().where(accepted, point))
                reached, sums, gradients = _evaluate(problem, closed, judged)
        objective, pending = reached, pending if closed else within_reach(gradients)
