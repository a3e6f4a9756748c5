"""M-steps and natural-gradient steps, extrapolated together."""

from typing import Any

import torch
from torch import Tensor

from ..numerics import all_hold, finite, may_hold
from ..parameters import Information, Slot
from .problem import Coordinates, Problem, Step
from .quasi_newton import QuasiNewton, dot

__all__ = ["Ascent"]

# After this many rejections in a row, what was remembered is dropped.
_PATIENCE = 3


class Ascent:
    """A trial point is kept only if the objective rises. Otherwise the next one lies nearer to the
    plain M-step, which cannot fall.

    Attributes, each with one row for each independent model:
        point: the best values so far; `safe` is their M-step, and `slope` the slope there.
        shortfall: the part of the natural step's gain that this slope leaves out.
        length: the share of the extrapolation to try.
        rejections: in a row. At the limit nothing is remembered, as at the start.
        accepted, gain: of the last trial, which the model now holds if it was accepted.
    """

    def __init__(self, problem: Problem, closed: list[Slot]) -> None:
        self.problem, self.closed, self.request = problem, closed, problem.request(closed)
        self.others = [slot for slot in problem.free if slot not in closed]
        self.everything = Coordinates(problem, closed + self.others)
        self.by_m_step, self.by_gradient = (
            Coordinates(problem, closed),
            Coordinates(problem, self.others),
        )
        if self.others:
            problem.raise_to_floors()
        self.point = self.safe = self.slope = self.everything.read()
        rough = self.others and problem.information_is_rough
        self.newton = QuasiNewton(self.point, self.by_m_step.width if rough else None)
        self.length = self.point.new_ones(problem.size, 1)
        self.rejections, self.gain = self.length * _PATIENCE, self.length * 0
        self.shortfall, self.accepted = self.gain, None  # type: Tensor, Tensor | None
        self.objective, *self.found = problem.evaluate_for(closed, self.others)
        self.information: dict[Slot, Information] = {}

    def _natural(self, gradient: Tensor) -> Tensor:
        self.information = self.information or self.problem.information()
        return self.by_gradient.natural_step(gradient, self.information)

    def restart(self, where: Any) -> None:
        """Go on as a new fit would, from the plain natural step at full length."""
        where = torch.as_tensor(where, device=self.point.device).unsqueeze(1)
        self.newton.restart(where)
        self.point, self.accepted = self.everything.read(), None
        self.length = self.length.masked_fill(where, 1.0)
        _, *self.found = self.problem.evaluate_for(self.closed, self.others)
        self.problem.expire_information()

    def _look(self, point: Tensor) -> tuple[Tensor, Tensor]:
        """The safe point beyond this one, and the slope here. The M-step moves the model."""
        (sums, gradients), information = self.found, self.problem.information()
        self.information = information
        own, rest = point.split([self.by_m_step.width, self.by_gradient.width], 1)
        slopes = (
            [self.by_gradient.natural_slope(rest, gradients, information)] if self.others else []
        )
        if not self.closed:
            return point, slopes[0]
        self.problem.m_step(sums, self.request)
        image = self.by_m_step.read()
        slope = self.by_m_step.slope(own, image, information)
        if not self.others:
            return image, slope
        return torch.cat([image, rest], 1), torch.cat([slope, *slopes], 2)

    def _shortfall(self, slope: Tensor) -> Tensor:
        """The gain that a slope leaves out where its step was shortened; inf for an overflow."""
        if not self.others:
            return self.shortfall
        gradient, (shown, step) = (
            self.by_gradient.join(self.found[1]),
            slope[..., self.by_m_step.width :],
        )
        shortfall = (dot(finite(gradient) - shown, step) / 2).clamp_min(0)
        return shortfall.masked_fill(gradient.isinf().any(1, keepdim=True), torch.inf)

    def _learn(self) -> None:
        """From the last trial."""
        if (accepted := self.accepted) is None:
            self.safe, self.slope = self._look(self.point)
            self.shortfall = self._shortfall(self.slope)
            return
        if may_hold(accepted):
            trial = self.everything.read()
            safe, slope = self._look(trial)
            self.shortfall = self._shortfall(slope).where(accepted, self.shortfall)
            if not all_hold(accepted):
                safe, slope = safe.where(accepted, self.safe), slope.where(accepted, self.slope)
            self.newton.remember(finite(trial - self.point), self.slope, slope, self._natural)
            self.point, self.safe, self.slope = trial, safe, slope
        self.length = (self.length * torch.where(accepted, 2.0, 0.25)).clamp_max(1.0)
        self.rejections = (self.rejections + 1).masked_fill(accepted, 0.0)
        # A gain of a nat a row comes from too far off to tell anything of the curvature here.
        stale = (self.rejections >= _PATIENCE) | (self.gain > self.problem.each_n)
        if self.others:  # nor does a slope that leaves out most of the gain
            stale |= self.shortfall > dot(*self.slope)
        if may_hold(stale):
            self.newton.forget(stale)

    def _propose(self) -> Tensor:
        """Move the model to the next trial. Returns the gain that it should bring."""
        direction, width = self.newton.direction(self.slope, self._natural), self.by_m_step.width
        expected = self.length * dot(direction, self.slope[0]) / 2
        direction[:, :width].sub_(self.slope[1, :, :width])
        self.everything.write(direction.mul_(self.length).add_(self.safe))
        self.problem.raise_to_floors()
        return expected

    def advance(self) -> Step:
        self._learn()
        self.found = []  # a large model's sums would otherwise stay alive through the next pass
        expected, problem = self._propose(), self.problem
        reached, *self.found = problem.evaluate_for(self.closed, self.others)
        self.gain = gain = problem.per_model(reached - self.objective)
        self.accepted = accepted = (gain >= 0) & (gain < torch.inf)
        if not self.others:  # a plain M-step falls only by rounding
            accepted |= self.rejections >= _PATIENCE
        if not all_hold(accepted):
            self.everything.write(self.everything.read().where(accepted, self.point))
            reached = problem.blend(accepted, reached, self.objective)
        self.objective = reached
        # A kept step that gained nothing shows that the expected gain was only rounding.
        pending = expected.masked_fill(accepted & (gain <= 0), 0.0)[:, 0]
        if not self.others:  # an M-step has no length to collapse
            return Step(reached, pending)
        return Step(
            reached, pending, True, (dot(*self.slope) / 2 + self.shortfall)[:, 0], self.restart
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            "point": self.point,
            "m_step": self.safe,
            "slope": self.slope,
            "hidden": self.shortfall,
            "step_length": self.length,
            "rejections": self.rejections,
            "accepted": self.accepted,
            "gain": self.gain,
            "memory": self.newton.memory,
            "oldest": self.newton.oldest,
            "scale": self.newton.scale,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        device, newton = self.point.device, self.newton
        state = {
            name: one.to(device) if torch.is_tensor(one) else one for name, one in state.items()
        }
        self.point, self.safe, self.slope = state["point"], state["m_step"], state["slope"]
        self.length, self.rejections = state["step_length"], state["rejections"]
        self.accepted, self.gain, self.shortfall = state["accepted"], state["gain"], state["hidden"]
        newton.memory, newton.oldest, newton.scale = (
            state["memory"],
            state["oldest"],
            state["scale"],
        )
