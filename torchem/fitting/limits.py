"""Values that run to infinity, because the likelihood has no maximum short of it."""

import math
from collections import deque
from collections.abc import Callable
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..composites import Censored
from ..data import Rows, spaced_positions
from ..kernels import Plan
from ..numerics import finite
from ..parameters import Constraint, Positive, Predictor, Probability, Rate, Simplex, Slot
from .design import Design
from .loop import Snapshot
from .methods import ascent
from .network import evaluating
from .problem import Problem
from .separation import Side, free_directions

__all__ = ["Probe", "Runaway", "runaways"]

# Values whose limit is a simpler family, each with the value that it must dwarf to be near it.
_TAILS = {"df": None, "dispersion": "mean"}
_NEAR_LIMIT, _AT_LIMIT = math.log(30), math.log(1e5)
# A logit or log-rate this large is a sign that a regression may be running away.
_SIGN = 5.0
# A logarithm beyond this is close to overflow.
_OVERFLOW = 500.0
_SAMPLED_ROWS, _SAMPLED_OUTPUTS, _MOST_WEIGHTS = 2048, 1 << 18, 1000
# Lengths along a ray, in steps. The last two must agree for the likelihood to have levelled off.
_NEAR, _FAR, _FARTHEST = 0.25, 32.0, 64.0
# In nats: a change that is none, one that is slight, and a loss on a sample that is no chance.
_NOTHING, _SLIGHT, _DECISIVE = 1e-4, 1e-2, 20.0


class Runaway(NamedTuple):
    """A `Repair`'s kind, the models of a family's batch that have it, and their raw entries."""

    kind: str
    where: Tensor
    entries: dict[Slot, Tensor]

    @property
    def slot(self) -> Slot:
        return next(iter(self.entries))


class Probe:
    """A problem's objective along rays from the present values: on a sample, then on all rows."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.model, self.data = problem, problem.model, problem.data
        # Without an encoder, which learns to separate, or a loss, which may hold weights back.
        self.is_bare = getattr(problem.module, "is_bare", True)

    @cached_property
    def sample(self) -> Rows:
        """From the first block, so that a stream is not read through."""
        rows = next(iter(self.data))
        if len(rows) > _SAMPLED_ROWS:
            spaced = spaced_positions(len(rows), _SAMPLED_ROWS).to(rows.x.device)
            rows = rows[:_SAMPLED_ROWS] if self.model.sequential else rows[spaced]
        return self.data.gathered([rows])

    @cached_property
    def sees_all(self) -> bool:
        return int(self.sample.weights().count_nonzero()) == self.data.n_weighted

    def objective(self) -> Tensor:
        """Of each independent model, `(size,)`."""
        problem = self.problem
        return problem.per_model(problem.log_likelihood() + problem.log_prior())[:, 0]

    def _on_sample(self) -> Tensor:
        return self.problem.per_model(self.model.total(self.sample))[:, 0]

    @cached_property
    def _here(self) -> Tensor:
        return self.objective()

    @cached_property
    def _sample_here(self) -> Tensor:
        return self._on_sample()

    def runs_off(
        self, move: Callable[[float], None], asked: Tensor, rounding: Tensor | float = 0.0
    ) -> Tensor:
        """Which of the `asked` models lose nothing however far they go on, but lose by going back.

        `move(t)` puts the model t steps from the present values, and `move(0)` exactly at them.
        `rounding` is the error in the objective that each step adds.
        """

        def at(length: float, function: Callable[[], Tensor] = self.objective) -> Tensor:
            try:
                move(length)
                return function()
            finally:
                move(0.0)

        if not self.sees_all and self.data.counts is None:
            chance = _DECISIVE * self.sample.weights().max()
            asked = asked & (at(_FARTHEST, self._on_sample) > self._sample_here - chance)
        if not asked.any():
            return asked
        here, end = self._here, at(_FARTHEST)
        noise = _NOTHING * self.data.row_weight + 1e-8 * here.abs() + rounding
        blur, slight = noise + _FARTHEST * rounding, noise + _SLIGHT * self.data.row_weight
        if not (asked := asked & (end >= here - blur)).any():
            return asked
        near, far, back = at(_NEAR), at(_FAR), at(-1.0)
        rises = (near >= here - noise) & (far >= near - blur) & (end >= far - blur)
        return asked & rises & (end <= far + slight + blur) & ~(back >= end - slight)


def _tail_limit(probe: Probe, family: Any, name: str) -> Tensor | None:
    """The entries that the likelihood pushes further, even from close to their limit."""
    slot, scale = family.slots[name], 0.0
    if not ((raw := slot.read()) > _NEAR_LIMIT).any():
        return None
    # The slope there is below float32's rounding.
    exact = probe.data.through(
        lambda rows: rows.but(x=rows.x.double(), plan=Plan("torch")), probe.data.spread
    )
    with evaluating(probe.model):
        if (other := _TAILS[name]) in family.slots:
            given = probe.sample.given if family.conditional else None
            scale = family.raws(given, other)[other].clamp_min(0).mean(-2)
        if not (near := raw > _NEAR_LIMIT + scale).any():
            return None
        try:
            slot.write(torch.where(near, _AT_LIMIT + scale, raw))
            return near & (Problem(probe.model, exact).gradients([slot])[1][0] > 0)
        finally:
            slot.write(raw)


def _ways(name: str, constraint: Constraint, censored: bool) -> tuple[str, ...]:
    """How a module's outputs can run away at no loss, as `Side` names it."""
    if isinstance(constraint, Simplex):
        return ("apart",)
    if isinstance(constraint, Probability):
        return ("outward",)
    if isinstance(constraint, Rate):
        return ("down",)
    if name in _TAILS:
        return ("up",)
    return ("above", "below") if censored and type(constraint) in (Constraint, Positive) else ()


def _move(design: Design, home: Tensor, step: Tensor, longest: Tensor, length: float) -> None:
    design.write(home + longest.clamp_max(length) * step)


def _search(probe: Probe, design: Design, sides: list[Side], outputs: Tensor) -> Tensor:
    """Try all of each component's weights as a direction, and then each free one: `(size, K)`."""
    home = design.read().view(probe.problem.size, -1, design.width)
    found = torch.zeros_like(home[..., 0], dtype=torch.bool)
    longest = torch.full_like(home[..., :1], torch.inf)
    if sides[0].way == "up":
        longest = (_OVERFLOW / outputs.flatten(1).amax(1).clamp(1, _OVERFLOW) - 1).view_as(longest)
    # Float32 weights that are far out no longer cancel in the rows that should not move.
    largest = finite(outputs).abs().reshape(len(home), -1).amax(1)
    rounding = torch.finfo(probe.model.dtype).eps * largest * probe.data.n_weighted**0.5
    rounding = rounding.clamp_max(_SLIGHT) * probe.data.row_weight
    for direction in (
        home,
        *free_directions(design, sides, probe.data, probe.sample, probe.sees_all),
    ):
        moving = (direction := direction.view(home.shape)).any(-1)
        for k in (moving & ~found).any(0).nonzero()[:, 0].tolist():
            step = torch.zeros_like(home)
            step[:, k] = direction[:, k]
            move = partial(_move, design, home, step, longest)
            found[:, k] |= probe.runs_off(move, moving[:, k] & ~found[:, k], rounding)
    return found


def _runs_away(probe: Probe, predictor: Predictor, ways: tuple[str, ...]) -> Tensor | None:
    """Whether the weights run away in each model of the predictor's batch; None for no sign."""
    free = [weight for weight in predictor.weights.values() if not weight.frozen]
    large = sum(weight.event_shape.numel() for weight in free) > _MOST_WEIGHTS
    if not (ways and free) or (large and not predictor.linear):
        return None
    batch, event, sample = predictor.batch_shape, predictor.event_shape, probe.sample
    stride = -(-len(sample) * batch.numel() * event.numel() // _SAMPLED_OUTPUTS)
    given = None if sample.given is None else sample.given[::stride]
    outputs = predictor(given).reshape(batch.numel(), -1, *event)
    sides = [Side.of(way, outputs) for way in ways]
    # The rows of a rare indicator may all be missing from the sample.
    hidden = (stride > 1 or not probe.sees_all) and any(w.raw.abs().max() > _SIGN for w in free)
    if not (hidden or any(side.extremeness(outputs).max() > _SIGN for side in sides)):
        return None
    try:
        design = Design(predictor, given)
        return _search(probe, design, sides, outputs).view(batch) if design.is_glm else None
    finally:
        predictor(given)  # a hook, as of pruning, keeps the last weights that it saw


def _of_slot(probe: Probe, family: Any, name: str) -> Runaway | None:
    slot, kind = family.slots[name], "limit" if name in _TAILS else "separation"
    if isinstance(slot, Slot):
        entries = _tail_limit(probe, family, name) if name in _TAILS and not slot.frozen else None
        return None if entries is None else Runaway(kind, entries.any(-1), {slot: entries})
    if not probe.is_bare:
        return None
    censored = (part for part in probe.model.modules() if isinstance(part, Censored))
    ways = _ways(name, slot.constraint, any(family in part.families() for part in censored))
    with evaluating(probe.model):
        if (where := _runs_away(probe, slot, ways)) is None:
            return None
    free = (weight for weight in slot.weights.values() if not weight.frozen)
    return Runaway(
        kind, where, {w: where.view(where.shape + (1,) * len(w.event_shape)) for w in free}
    )


def runaways(problem: Problem, spare: int = 0) -> list[Runaway]:
    """A df or dispersion at its "limit", and regressions whose weights grow by "separation".

    It makes a pass over the data only for a value that looks to be on its way. A slow optimizer
    may have left that in doubt: `spare` iterations of the default ascent then show where it leads.
    """
    probe, model = Probe(problem), problem.model
    looked = (_of_slot(probe, family, name) for family in model.families() for name in family.slots)
    suspects = [one for one in looked if one is not None]
    found = [one for one in suspects if one.where.any()]
    if not spare or len(found) == len(suspects) or not probe.is_bare:
        return found
    snapshot, ahead = Snapshot(model), Problem(model, problem.data)
    try:
        with evaluating(model):
            deque(islice(ascent(ahead, closed=[]), spare), 0)
        return runaways(ahead) or found
    finally:
        snapshot.restore()
