"""A model with its data: the passes that methods are made of."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ..data import Data, Dataset, Fields, Rows, Source
from ..families.elliptical import Elliptical
from ..hooks import Request, Seen
from ..kernels import Plan
from ..model import Model
from ..numerics import finite
from ..parameters import Information, Slot, Weight, natural_steps, plain_gradients, with_diagonal
from ..ranks import Recurring
from ..statistics import add_up

__all__ = [
    "Coordinates",
    "Method",
    "Problem",
    "Step",
    "follow_residuals",
    "raise_to_floors",
]

T = TypeVar("T")

# A collapsed component must be worth this many nats beyond its windfall to beat a healthy fit.
_HANDICAP = 50
# Rows on which information is measured, or so many for each covariate.
_SEEN_ROWS, _SEEN_ROWS_PER_COVARIATE = 2048, 64
# The most iterations for which a slow measurement of it stands.
_LONGEST_INTERVAL = 16


class Step(NamedTuple):
    """One iteration's outcome. The model holds the parameters that it describes.

    Attributes:
        objective: `(*batch_shape,)`.
        pending: a gain that is known to be still within reach, for each independent model.
        monotone: whether a fall in the objective would be a fault.
        decrement: what a plain natural-gradient step promises, gᵀ F⁻¹ g / 2, for each model. It
            depends on no optimizer's memory or step length.
        restart: drops that memory and length for the models that its argument marks.
    """

    objective: Tensor
    pending: Tensor | None = None
    monotone: bool = True
    decrement: Tensor | None = None
    restart: Callable[[Any], None] | None = None


class Problem:
    def __init__(self, model: Model, data: Data) -> None:
        self.model, self.data = model, data
        self.free = [slot for slot in model.find() if not slot.frozen]
        self.size = model.batch_shape.numel() if model.is_apart else 1
        self.has_priors, self._measurements = model.has_priors, 0
        # All that the fit changes, and the last value of each loss term.
        self.module: nn.Module = model
        self.losses: dict[str, float] = {}
        # For a checkpoint: what has a state, and the states that one held.
        self.tracked: Any = None
        self.state: dict[str, Any] = {}
        # The iterations that are done, and whether they draw random numbers.
        self.n_iter = 0
        self.draws, self.generator = False, torch.Generator()
        self._sums, self._gradients = Recurring(data.ranks), Recurring(data.ranks)

    def track(self, name: str, owner: T) -> T:
        """Keep an object's `state_dict` in checkpoints, and give it the one that is resumed."""
        if self.tracked is not None:
            self.tracked[name] = owner
            if name in self.state:
                self.tracked[name].load_state_dict(self.state.pop(name))
        return owner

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
        if self.data.counts is not None:
            return self.data.counts
        return self.data.spread.new_full(self.model.batch_shape, self.data.n)

    @cached_property
    def each_n(self) -> Any:
        """The weight of each independent model's rows."""
        return self.data.n if self.data.counts is None else self.per_model(self.count)

    def rows_as_given(self) -> Iterator[Iterable[Any]]:
        """The fields of each of this rank's batches."""
        return (rows.fields() for rows in self.data)

    @property
    def is_in_memory(self) -> bool:
        return self.data.source.is_in_memory  # type: ignore[attr-defined]

    def log_likelihood(self) -> Tensor:
        return self.data.ranks.total(add_up(map(self.model.total, self.data)))

    def e_step(self) -> tuple[Tensor, Any]:
        objective, sums = self._sums(lambda: self.model.expect_all(self.data))
        return objective + self.log_prior() if self.has_priors else objective, sums

    def log_prior(self) -> Any:
        return self.model.prior_at(self.data.spread) if self.has_priors else 0.0

    def host_prior(self) -> Any:
        """`log_prior`, to take from an objective that has been read."""
        return self.log_prior().cpu() if self.has_priors else 0.0

    @cached_property
    def _seen(self) -> Seen | None:
        if not (self.model.sequential or self.model.measures_information):
            return None
        with torch.inference_mode(False):
            given = next(iter(self.data)).given
            size = max(
                _SEEN_ROWS,
                0 if given is None else _SEEN_ROWS_PER_COVARIATE * min(given[0].numel(), 256),
            )
            if self.data.counts is not None:  # the pooled rows stand for each group's
                size = max(size // 8, min(size, (1 << 19) // self.size))
            rows = self.data.spaced(size).but(groups=None, memo={})
            shares = rows.weights() / rows.weights().sum() * self.count.unsqueeze(-1)
        return Seen(rows, shares, length=self.data.length)

    def leave_kernels(self) -> bool:
        """Take the torch path, in float64, from now on. Returns whether that is a change."""
        plan = next(iter(self.data)).plan
        changes, plan.backend = plan.backend != "torch", "torch"
        return changes

    def expire_information(self) -> None:
        if self._seen is not None:
            self._seen.expire()

    def information(self) -> dict[Slot, Information]:
        """What is slow to measure is measured again at growing intervals."""
        if self._seen is None:
            return self.model.information(self.count)
        self._measurements += 1
        if self._measurements.bit_count() == 1 or not self._measurements % _LONGEST_INTERVAL:
            self._seen.expire()
        with torch.inference_mode(False), torch.no_grad():  # a family may take gradients
            information = self.model.information(self.count, self._seen)
            return with_diagonal(information, self._prior_curvatures())

    def _prior_curvatures(self) -> dict[Slot, Tensor]:
        """Of the priors on modules' weights, by a secant that reaches just past 0.

        For a normal prior that is exact. For a lasso it is the curvature of the quadratic bound,
        which grows as a weight nears the kink, so that the others can still move.
        """
        families = self.model.families() if self.has_priors else ()
        slots = (family.named_slots().get(name) for family in families for name in family.priors)
        weights = [slot for slot in slots if isinstance(slot, Weight) and not slot.frozen]
        if not weights:
            return {}
        values = [weight.read() for weight in weights]
        reaches = [1.01 * value.abs() + 1e-12 for value in values]

        def slopes(way: int) -> list[Tensor]:
            for weight, value, reach in zip(weights, values, reaches):
                weight.write(value + way * reach)
            return self._prior_gradients(weights)[1]

        try:
            below, above = slopes(-1), slopes(1)
        finally:
            for weight, value in zip(weights, values):
                weight.write(value)
        secants = (finite((a - b) / (2 * reach)) for a, b, reach in zip(below, above, reaches))
        return {weight: secant.clamp_min(0) for weight, secant in zip(weights, secants)}

    @cached_property
    def information_is_rough(self) -> bool:
        return self.has_priors or any(f.information_is_rough for f in self.model.families())

    def m_step(self, sums: Any, request: Request) -> None:
        self.model.maximize(sums, request)

    def gradients(self, slots: list[Slot]) -> tuple[Tensor, list[Tensor]]:
        objective, *gradients = self._gradients(lambda: self._of_likelihood(slots))
        if not self.has_priors:
            return objective, gradients
        prior, parts = self._prior_gradients(slots)
        return objective + prior, [a + b for a, b in zip(gradients, parts)]

    def _prior_gradients(self, slots: Sequence[Slot]) -> tuple[Tensor, list[Tensor]]:
        with torch.enable_grad():
            prior = self.log_prior()
            # The zero keeps a graph when every prior is on a frozen parameter.
            total = prior.sum() + 0 * slots[0].raw.sum()
        parts = torch.autograd.grad(total, [slot.raw for slot in slots], materialize_grads=True)
        return prior.detach(), list(parts)

    def _of_likelihood(self, slots: list[Slot]) -> tuple[Tensor, ...]:
        """It and its gradients, with one chunk's graph alive at a time."""
        parameters, n = (
            [slot.raw for slot in slots],
            self.data.n / (1 if self.data.counts is None else self.size),
        )

        @torch.enable_grad()
        def of_chunk(rows: Rows) -> tuple[Tensor, ...]:
            if any(t is not None and t.is_inference() for t in (rows.x, rows.weight, rows.given)):
                rows = rows.map(Tensor.clone)  # autograd cannot save them
            total = self.model.total(rows)
            # Per observation, so that float32 gradients stay in range for any n.
            parts = torch.autograd.grad(total.sum() / n, parameters, materialize_grads=True)
            return total.detach(), *(part.to_dense().double() * n for part in parts)

        return add_up(map(of_chunk, self.model.pieces(self.data)))

    def evaluate_for(self, closed: list[Slot], others: list[Slot]) -> tuple[Tensor, Any, Any]:
        """The objective, the statistics for `closed` and the gradients of `others`."""
        objective, sums = self.e_step() if closed else (self.count, None)
        objective, gradients = self.gradients(others) if others else (objective, None)
        return objective, sums, gradients

    def penalty(self) -> Tensor:
        """What each model gains by collapsing, plus a handicap for that, on the host."""
        penalty, handicap = torch.zeros_like(self.count), _HANDICAP * self.data.row_weight
        for finding in self.model.diagnose(self.count, self.data):
            windfall = finding.windfall.reshape(*self.count.shape, -1)
            penalty += windfall.sum(-1) + handicap * (windfall > 0).sum(-1)
        return penalty.cpu()

    def scorer(self, data: Any, fields: Fields) -> Callable[[], tuple[float, float]]:
        """A function that gives other data's mean log-likelihood, and its mean objective."""
        model, ranks = self.model, self.data.ranks
        other = Dataset(
            Source(data, {}, fields, model),
            model,
            (model.dtype, model.device),
            Plan(),
            False,
            ranks,
        )

        def score() -> tuple[float, float]:
            totals = ranks.total(add_up(map(model.total, other)))
            return (
                mean := float(totals.mean() if other.counts is None else totals.sum()) / other.n
            ), mean

        return score

    def sample(self) -> Rows:
        """A few of this rank's rows, for pictures."""
        return self._sample

    @cached_property
    def _sample(self) -> Rows:
        if self.data.ranks.group is None:
            return self.data.spaced(_SEEN_ROWS).but(groups=None)
        return next(iter(self.data))[:_SEEN_ROWS].but(groups=None)

    def finish(self, log_likelihood: Tensor) -> Tensor:
        """The log-likelihood to report, given the last iteration's."""
        return log_likelihood

    def below_floors(self) -> bool:
        bounds = self.model.bounds(self.data.spread).items()
        return any(
            (((raw := s.read()) < low - 1e-5) | (raw > high + 1e-5)).any()
            for s, (low, high) in bounds
        )

    def raise_to_floors(self) -> None:
        raise_to_floors(self.model, self.data.spread)


def follow_residuals(model: Model, data: Dataset) -> None:
    """Lower the floors' units where a column's residuals are far narrower than it is.

    Not before the start, whose distances need the columns' own units.
    """
    columns = torch.arange(len(data.spread), device=data.spread.device)
    leaves = [(one, own) for one, own in model.leaves(columns) if isinstance(one, Elliptical)]
    if leaves := [(family, own) for family, own in leaves if family.structure.full]:
        rows, data.spread = data.spread_rows, data.spread.clone()
        x = model.measured(rows.x).double()
        for family, own in leaves:
            data.spread[own] = family.residual_spread(data.spread[own], x[:, own], rows.given)


def raise_to_floors(model: Model, spread: Tensor) -> None:
    for slot, (low, high) in model.bounds(spread).items():
        if not slot.frozen:
            slot.write(slot.read().clamp_min(low).clamp_max(high))


class Method(NamedTuple):
    """A way to fit.

    Attributes:
        name: as checkpoints record it.
        steps: the start, and then each iteration.
        searches: whether a fresh model's start is the best of several.
        own_steps: False for a torch optimizer, which is tuned to a network's own weights and keeps
            a state in their dtype. A fit then neither restarts a network nor makes it float64.
    """

    name: str
    steps: Callable[[Any], Iterator[Step]]
    searches: bool = True
    own_steps: bool = True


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
        for slot, part, shape in zip(
            self.slots, vector.split_with_sizes(self.sizes, 1), self.shapes
        ):
            yield slot, part.reshape(shape)

    def read(self) -> Tensor:
        return self.join(slot.read() for slot in self.slots)

    def write(self, vector: Tensor) -> None:
        for slot, part in self.split(vector):
            slot.write(part)

    def slope(self, point: Tensor, target: Tensor, information: dict[Slot, Information]) -> Tensor:
        """The step to `target`, under the gradient whose natural step it is: `(2, size, P)`."""
        slope = (target - point).nan_to_num_(0.0, 0.0, 0.0).expand(2, -1, -1).clone()
        gradients = plain_gradients(information, dict(self.split(slope[1])))
        for place, gradient in zip(slope[0].split_with_sizes(self.sizes, 1), gradients):
            place.copy_(gradient.reshape(place.shape))
        return slope.nan_to_num_(0.0, 0.0, 0.0)

    def natural_step(self, gradient: Tensor, information: dict[Slot, Information]) -> Tensor:
        return finite(self.join(natural_steps(information, dict(self.split(gradient)))))

    def natural_slope(
        self, point: Tensor, gradients: list[Tensor], information: dict[Slot, Information]
    ) -> Tensor:
        """The natural step, as far as floors and precision allow, under its own gradient."""
        target = point + self.natural_step(self.join(gradients), information)
        bounds = self.problem.model.bounds(self.problem.data.spread)
        if bounds:
            target = self.join(
                part.clamp_min(bounds[s][0]).clamp_max(bounds[s][1]) if s in bounds else part
                for s, part in self.split(target)
            )
        return self.slope(point, target.to(self.problem.model.dtype), information)
