"""The search for the best optimum: a batch of restarts, then moves, within a budget."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..composites import Mixture
from ..composites.alternatives import Alternatives
from ..data import Data, Rows
from ..kernels import Plan
from ..model import Model
from .loop import iterate
from .methods import accelerated_em, ascent, plain_em
from .moves import can_move, split_and_merge
from .options import Options
from .problem import Problem
from .twins import start_and_break_symmetry

__all__ = ["SURENESS", "Search"]

_MOST_RESTARTS = 24
_MOST_MOVES = 12
_MOST_ROUNDS = 12
# From here, restarts alone seldom find every cluster.
_MANY_COMPONENTS = 8
# Iterations before the poor candidates are dropped, and after.
_HEAT, _FINAL = 5, 150
# A candidate is out when it trails by this many times its gain over the last stretch.
_STRETCH, _CATCH_UP = 4, 15
# A component that has spread over the noise holds those rows narrowly, and this power drops them.
SURENESS = 8
# Optima closer than this, in nats, count as the same.
_SAME = 0.01
# In multiply-adds: what a search may spend, or on a sample, where other work is waiting, for each
# component. It may add a few passes over all the data.
_BUDGET, _BUDGET_PER_COMPONENT, _BUDGET_PASSES = 1.5e10, 3e8, 5
# What the torch path spends on each number of its temporaries, in the same units.
_TORCH_COST = 300
# Candidates hold this many parameters at most, together, and moves this many responsibilities.
_CANDIDATE_NUMBERS, _MOVE_NUMBERS = 1 << 19, 1 << 21


def _costs(model: Any, sample: Rows, numbers: int) -> tuple[float, float]:
    """Of a pass of one candidate, in multiply-adds: for each row, and for its tables."""
    row_cost = 40 * model.n_latent * model.batch_shape.numel() + 2 * numbers
    scored = model.components if model.sequential else model
    if model.device.type != "cpu":
        return row_cost, 0
    # Many candidates together are large enough for a kernel, if there is one.
    if sample.plan.backend == "torch" or not scored.fuses(sample.but(plan=Plan("numba"))):
        return 4 * row_cost + _TORCH_COST * scored.width(sample), 0
    each = sum(f.cost_per_value * f.batch_shape.numel() * f.n_features for f in model.families())
    distinct = each and sample.x.sort(0).values.diff(dim=0).gt(0).sum(0).double().mean().item()
    return row_cost, each * distinct


class Search:
    """Candidates lie on a new first batch axis, and run on a sample of the data."""

    def __init__(
        self, model: Model, data: Data, sample: Rows, options: Options, generator: torch.Generator
    ) -> None:
        self.model, self.generator, self.max_iter = model, generator, options.max_iter
        self.numbers = sum(
            family.batch_shape.numel() * slot.event_shape.numel()
            for family in model.families()
            for slot in family.find()
        )
        # Many candidates must not make a small fit wait for the compiler.
        in_torch = model.device.type == "cpu" and not model.fuses(next(iter(data)))
        plan = Plan("torch") if in_torch else sample.plan
        row_cost, table_cost = _costs(model, sample.but(plan=plan), self.numbers)
        self.sample = sample.but(plan=plan, memo={})
        self.data = Data(
            [self.sample], float(sample.weights().sum()), len(sample), data.spread, data.length
        )
        self.pass_cost = row_cost * len(sample) + table_cost
        self.whole = whole = len(sample) >= data.n_weighted
        self.budget = _BUDGET if whole else min(_BUDGET, _BUDGET_PER_COMPONENT * model.n_latent)
        self.budget += _BUDGET_PASSES * row_cost * data.n_weighted
        self.restarts = options.restarts or self._affordable(_MOST_RESTARTS, self.budget / 2)
        self.affordable = self.budget > 20 * self.pass_cost
        # On a sample, a gain below one nat for each component is noise.
        self.same = self.data.row_weight * (_SAME if whole else model.n_latent)

    def _affordable(self, most: int, budget: float) -> int:
        each = self.pass_cost * 4 * _HEAT
        return max(1, min(most, int(budget / each), _CANDIDATE_NUMBERS // self.numbers))

    def _decided(self, problem: Problem, rival: Tensor) -> Callable[[list[Tensor]], bool]:
        """Ends a race once each candidate has slowed down or is far behind."""

        def decided(history: list[Tensor]) -> bool:
            def settled(merit: Tensor) -> bool:
                behind = torch.maximum(merit.amax(0), rival) - merit
                gain = history[-1] - history[-1 - _STRETCH]
                return bool((gain < (behind / _CATCH_UP).clamp_min(self.same / 4)).all())

            # The penalty costs more than an iteration, so it only confirms.
            quiet = len(history) > _STRETCH + 1 and settled(history[-1])
            return quiet and settled(history[-1] - problem.penalty())

        return decided

    def _advance(self, candidates: Model, rival: Tensor | None) -> Tensor:
        """Run a heat, or a final against the best so far, `rival`.

        Returns each candidate's merit, `(C, *batch)`: its objective, less what it gains by
        collapsing, and less a handicap for that. An isolated outlier still gets its component.
        """
        problem, closed = Problem(candidates, self.data), candidates.closed_form_slots()
        steps = (plain_em if rival is None else accelerated_em)(problem)
        max_iter, callback, cost = _HEAT, None, candidates.batch_shape[0] * self.pass_cost
        if len(closed) < len(problem.free):
            steps = ascent(problem, closed)
            max_iter *= 3 if candidates.conditional else 1  # their slopes start at 0
        if rival is not None:
            max_iter = min(_FINAL, max(2 * _HEAT, int(self.budget / cost)))
            callback = self._decided(problem, rival)
        history, _ = iterate(
            problem, steps, min(max_iter, self.max_iter), 0.0, callback, patient=not callback
        )
        self.budget -= len(history) * cost
        return (history[-1] if history else -torch.inf) - problem.penalty()

    def _tournament(self, candidates: Model, best: Tensor, heat: bool = True) -> Tensor:
        """Reduce the candidates to the best of each model, in place; returns its merit."""
        count = candidates.batch_shape[0]
        heats = [(None, max(2, count // 4))] if heat and count > 2 else []
        for rival, survivors in [*heats, (best, 1)]:
            merit = self._advance(candidates, rival)
            # The first of near equals wins, so that rounding does not reorder the components.
            level, order = ((merit.amax(0) - merit) / self.same).floor().sort(dim=0, stable=True)
            repeats = torch.cat([level[:1] < 0, level.diff(dim=0) == 0])
            order = order.gather(0, repeats.byte().argsort(dim=0, stable=True))[:survivors]
            candidates.keep(order.to(candidates.device))
        return merit.gather(0, order)[0]

    def _adopt(self, winner: Model, where: Tensor) -> None:
        for own, theirs in zip(self.model.find(), winner.find()):
            if not own.frozen:
                mask = where.view(where.shape + (1,) * (len(own.batch_shape) - where.ndim))
                own.write(theirs.read()[0], mask.to(own.raw.device))

    def _restarts(self, template: Model, afresh: bool, data: Data | None = None) -> Model:
        data = data or self.data
        candidates = template.replicas(self.restarts, afresh, self.generator)
        start_and_break_symmetry(candidates, data, next(iter(data)), self.generator, varied=True)
        return candidates

    def _challenge(self, candidates: Model, best: Tensor, heat: bool = True) -> Tensor:
        """Adopt the best of them where it is better. Returns the merit that the model then has."""
        reached = self._tournament(candidates, best, heat)
        self._adopt(candidates, better := reached > best + self.same)
        return reached.where(better, best)

    def _rows_of(self, model: Mixture, parts: list[int], spread: Tensor) -> Data:
        """The sample, weighted by how surely each row belongs to some components."""
        posterior = model.per_row(model.responsibilities, self.sample)[..., parts, :].sum(-2)
        shares = (posterior**SURENESS).reshape(-1, len(self.sample)).mean(0).clamp_min(1e-9)
        rows = self.sample.but(weight=self.sample.weights() * shares, memo={})
        return Data.of(rows, spread, torch.Size())

    def _search_list(self, model: Mixture, given: Mixture, afresh: bool, best: Tensor) -> None:
        """Noise misleads k-means, so start again without the rows that fixed components took.

        A large listed mixture then gets its own search, for the moves. `given` is not yet fitted.
        """
        parts, fitted = model.components, model.components.fitted()
        if len(fitted) < len(parts) and sum(parts[index].n_latent for index in fitted) > 1:
            data = self._rows_of(model, fitted, self.data.spread)
            best = self._challenge(self._restarts(given, afresh, data), best)
        unplaced = () if model.batch_shape else given.components.unplaced()
        for index, part, spread in parts.spreads(self.data.spread):
            many = isinstance(part, Mixture) and part.n_components >= _MANY_COMPONENTS
            if many and index in unplaced:
                data, trial = self._rows_of(model, [index], spread), copy.deepcopy(model)
                own, options = trial.components[index], Options(max_iter=self.max_iter)
                Search(own, data, next(iter(data)), options, self.generator).run(own)
                best = self._challenge(trial.replicas(1), best)

    def run(self, entrant: Model | None) -> None:
        """Leave the best start in the model. The values of an `entrant` compete too."""
        self._run(entrant)
        # What a sample never showed may still happen, and no fit could leave its zero.
        for slot in [] if self.whole else Problem(self.model, self.data).free:
            slot.write(slot.constraint.softened(slot.read(), 0.5 / len(self.sample)))

    def _run(self, entrant: Model | None) -> None:
        model, afresh = self.model, entrant is self.model
        listed = isinstance(model, Mixture) and isinstance(model.components, Alternatives)
        given: Any = copy.deepcopy(model) if listed else None
        candidates = self._restarts(model, afresh)
        if entrant is not None:
            for own, theirs in zip(entrant.find(), candidates.find()):
                theirs.write(torch.cat([own.read()[None], theirs.read()[1:]]))
        best = self._tournament(candidates, torch.tensor(-torch.inf, device="cpu"))
        self._adopt(candidates, torch.ones_like(best, dtype=torch.bool))
        if self.budget > 0 and Problem(model, self.data).penalty().any():
            # Collapsing runs lead early, so this time every restart runs to the end.
            best = self._challenge(self._restarts(model, afresh=True), best, heat=False)
        if isinstance(model, Mixture) and listed and self.sample.labels is None:
            self._search_list(model, given, afresh, best)
        # With two components a move is only one more restart.
        if not isinstance(model, Mixture) or model.n_components < 3 or self.max_iter < 10 * _HEAT:
            return
        if not can_move(model, self.sample):
            return
        if model.batch_shape.numel() * model.n_latent * len(self.sample) > _MOVE_NUMBERS:
            return
        # A split starts at random, so among many components one failure is not enough to stop.
        patience = 1 if model.n_components < _MANY_COMPONENTS else 2
        for _ in range(_MOST_ROUNDS):
            count = self._affordable(_MOST_MOVES, self.budget / 2)
            candidates = split_and_merge(model, self.data, self.sample, count, self.generator)
            self.budget -= 10 * self.pass_cost
            before, best = best, self._challenge(candidates, best)
            # A gain of a nat for every hundred rows is worth having, whatever has been spent.
            large = (best > before + self.data.n / 100).any()
            patience -= not (best > before).any()
            if not patience or (self.budget < 0 and not large):
                return
