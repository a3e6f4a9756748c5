"""The methods for a `Network`: whole batches that never fall, and epochs of minibatches."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..data import Data, Dataset, Fields, Rows, Source
from ..numerics import finite
from ..parameters import Slot
from ..statistics import add_up
from .feed import Feed
from .loop import Snapshot
from .network import Network, Terms, evaluating
from .optimizers import Evaluation, Stepper
from .options import Options
from .problem import Problem, Step, raise_to_floors

__all__ = ["Task", "by_epochs", "gradients_of", "whole_batches"]

# Shorter steps that an iteration tries before it gives up on the optimizer's.
_BACKTRACKS = 3
_SAMPLED_ROWS = 2048
# The length of a step that tests for convergence, as a fraction of the weights.
_PROBE = 1e-3


@dataclass
class _Codes:
    network: Network
    feed: Feed

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for batch in self.feed:
            with evaluating(self.network), torch.no_grad():
                inner = self.network.encode(batch).inner
            yield inner


class Task:
    """A network and its data, which the model sees as codes."""

    def __init__(
        self, network: Network, data: Any, options: Options, batch_size: int | None
    ) -> None:
        self.network, self.batch_size = network, batch_size
        self.feed = Feed(data, options.aligned, options.fields, network.model, batch_size)

    def source(self) -> Source:
        codes = _Codes(self.network, self.feed)
        batches = codes if self.feed.whole is None else list(codes)
        source = Source(batches, {}, None, self.network.model, varies=True)
        source.names = self.feed.names  # which the feed learns as it is read
        return source

    def problem(self, data: Dataset) -> Problem:
        return _NetworkProblem(self, data)


class _NetworkProblem(Problem):
    """`data` holds the codes of the start, until `finish`."""

    data: Dataset

    def __init__(self, task: Task, data: Dataset) -> None:
        super().__init__(task.network.model, data)
        self.task, self.module = task, task.network
        self.offset: Any = 0.0

    def step_of(self, terms: Terms, **others: Any) -> Step:
        objective = terms.objective + self.log_prior()
        self.offset = (objective - terms.log_likelihood).cpu()
        self.losses = {name: float(loss / terms.n) for name, loss in terms.losses.items()}
        return Step(objective, **others)

    def rows_as_given(self) -> Iterator[Iterable[Any]]:
        return ([batch[name] for name in sorted(batch)] for batch in self.task.feed)

    @property
    def is_in_memory(self) -> bool:
        return self.task.feed.whole is not None

    def host_prior(self) -> Any:
        return self.offset

    def total(self, terms: Terms) -> Terms:
        return terms.map(self.data.ranks.total)

    def evaluate(self, feed: Feed) -> Terms:
        with evaluating(self.module):
            return self.total(add_up(map(self.module, feed)))

    def scorer(self, data: Any, fields: Fields) -> Callable[[], tuple[float, float]]:
        batch_size = (
            self.task.batch_size if hasattr(data, "shape") or isinstance(data, dict) else None
        )
        feed = Feed(data, {}, fields, self.model, batch_size)

        def score() -> tuple[float, float]:
            terms = self.evaluate(feed)
            return float(terms.log_likelihood / terms.n), float(terms.objective / terms.n)

        return score

    def sample(self) -> Rows:
        parts: list[Rows] = []
        codes = iter(_Codes(self.task.network, self.task.feed))
        while sum(map(len, parts)) < _SAMPLED_ROWS and (inner := next(codes, None)):
            parts.append(self.model.read_batch(inner))
        rows = Rows.join(parts)
        return Data([rows], len(rows), len(rows), self.data.spread).spaced(_SAMPLED_ROWS)

    def finish(self, log_likelihood: Tensor) -> Tensor:
        home = self.model.dtype, self.model.device
        self.data = Dataset(
            self.task.source(), self.model, home, self.data.plan, False, self.data.ranks
        )
        return self.evaluate(self.task.feed).log_likelihood.cpu()


def gradients_of(objective: Tensor, n: Any, parameters: list[Any]) -> Evaluation:
    """By `backward`, which DistributedDataParallel needs; zeros if the objective is not finite."""
    for parameter in parameters:
        parameter.grad = None
    with torch.enable_grad():  # per row, so that float32 gradients stay in range for any n
        (objective.sum() / n).backward(inputs=parameters)
    usable = objective.isfinite().all()
    gradients = [
        torch.zeros_like(p) if p.grad is None else p.grad.where(usable, 0.0) * n for p in parameters
    ]
    return objective.detach(), gradients


def _within_reach(gradient: Tensor, move: Tensor, values: Tensor) -> Tensor:
    """The gain of the optimizer's step, or of a fixed one: its rate may have decayed to nothing."""
    fixed = _PROBE * values.square().mean().sqrt() * gradient.abs().sum()
    return (gradient * move).sum().abs().maximum(fixed).double()


@torch.no_grad()
def whole_batches(
    problem: Any,
    closed: list[Slot],
    stepping: Callable[[], tuple[Stepper | None, list[Any]]],
) -> Iterator[Step]:
    """The optimizer's step and then an M-step on the new codes, shortened until they do not fall.

    Judging the two together lets the encoder take steps that the model has to follow.
    """
    network, batch, model = problem.module, problem.task.feed.whole, problem.model
    request, total = problem.request(closed), problem.data.ranks.total

    def evaluate(maximize: bool) -> tuple[Terms, Tensor]:
        """With this rank's share of the objective, whose graph is kept."""
        with evaluating(network), torch.enable_grad():
            if network.whitening is not None:  # by this batch alone, which it then remembers
                network.whitening.count.zero_()
                network.whitening.training = True
            encoded = network.encode(batch)
            with torch.no_grad():
                if maximize and closed:
                    model.maximize(
                        total(model.expect_all([model.read_batch(encoded.inner)])[1]), request
                    )
            terms = network.terms(encoded)
            return terms, terms.objective + problem.log_prior() * terms.n / problem.data.n

    def differentiate(terms: Terms, share: Tensor) -> Evaluation:
        objective, gradients = gradients_of(share, terms.n, parameters)
        return total(objective), list(total(tuple(gradients)))

    terms, share = evaluate(False)
    (stepper, parameters), pending = stepping(), None
    while True:
        yield problem.step_of(problem.total(terms.map(Tensor.detach)), pending=pending)
        if stepper is None:
            terms, share = evaluate(True)
            continue
        known, snapshot, before = (
            differentiate(terms, share),
            Snapshot(model),
            [p.clone() for p in parameters],
        )
        stepper.step(parameters, problem.data.n, known, lambda: differentiate(*evaluate(False)))
        moves = [finite(parameter - old) for parameter, old in zip(parameters, before)]
        pending = add_up(map(_within_reach, known[1], moves, before)).view(1)
        for trials_left in range(_BACKTRACKS, -1, -1):
            snapshot.restore()
            for parameter, old, move in zip(parameters, before, moves):
                parameter.copy_(old + move * (float(stepper.length) if trials_left else 0.0))
            raise_to_floors(model, problem.data.spread)
            terms, share = evaluate(True)
            if trials_left:
                stepper.adapt(accepted := total(share.detach()) >= known[0])
                if accepted:
                    break


@torch.no_grad()
def by_epochs(problem: Any, update: Callable[[dict[str, Any]], Terms]) -> Iterator[Step]:
    """An epoch's objective adds its batches', each as the parameters then were."""
    feed, problem.draws = problem.task.feed, True
    count = max(problem.data.ranks.gather(feed.count))
    yield problem.step_of(problem.evaluate(feed), monotone=False)
    while True:
        feed.set_epoch(problem.n_iter)
        yield problem.step_of(
            problem.total(
                add_up(
                    map(update, problem.data.ranks.in_step(feed.shuffled(problem.generator, count)))
                )
            ),
            monotone=False,
        )
