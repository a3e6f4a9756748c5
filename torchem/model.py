"""The base of every distribution: what users call, written once over the hooks."""

from __future__ import annotations

import copy
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributions import Distribution

from . import grouped
from .data import (
    SPREAD_ROWS,
    Batch,
    Data,
    Fields,
    Names,
    Rows,
    as_tensor,
    by_name,
    check_fields,
    column_spread,
    spaced_positions,
    spread_of,
    spread_sample,
    unpack,
)
from .derived import keeping
from .exported import Exported
from .hooks import Request, Start
from .kernels import FEWEST_ROWS, Plan
from .numerics import all_finite, dense, may_hold, mean_filled, weighted_total
from .parameters import Slot, as_value
from .pieces import in_order, pieces_of
from .priors import Shrinkage
from .statistics import Statistics, add_up, completed
from .tree import Tree

__all__ = ["Model", "as_columns", "with_aligned"]

M = TypeVar("M", bound="Model")

# More covariates than this would drown the response in k-means.
_EMBEDDED_COVARIATES = 8


def with_aligned(batch: Any, **aligned: Any) -> Any:
    """One batch, with the keywords that came beside it."""
    return batch if all(value is None for value in aligned.values()) else {"x": batch, **aligned}


def as_columns(columns: Any, n_features: int) -> list[int]:
    """Distinct column numbers, from one, several or a slice."""
    if isinstance(columns, slice):
        return list(range(n_features)[columns])
    numbers = torch.atleast_1d(as_tensor(columns, "columns"))
    valid = not numbers.is_floating_point() and numbers.dtype != torch.bool and numbers.ndim == 1
    if valid and ((numbers >= -n_features) & (numbers < n_features)).all():
        found = (numbers % n_features).tolist()
        if len(set(found)) == len(found):
            return found
    raise ValueError(f"columns must be distinct integers below {n_features}, not {columns!r}.")


class Model(Tree):
    """A distribution, or a batch of them, whose forward pass is the log-probability.

    `x` is `(*rows, n_features)`, or `(N,)` for one feature. Every row meets every model.
    `sample_weight`, `given` and `labels` have one entry for each row.

    Subclass `Family` for a new distribution.
    """

    def forward(
        self,
        x: Any,
        *,
        sample_weight: Any = None,
        given: Any = None,
        labels: Any = None,
        groups: Any = None,
        backend: str = "auto",
    ) -> Tensor:
        """The log-probability of each row times its weight, `(*rows, *batch_shape)`.

        With `groups`, each row meets only its own model, and results have no batch axes.
        """
        rows, shape = self.read(
            x, backend, sample_weight=sample_weight, given=given, labels=labels, groups=groups
        )
        scores = self.per_row(self.log_density, rows)
        if rows.weight is not None:
            scores = scores.where(rows.weight != 0, 0.0) * rows.weight
        return self.present(scores, shape)

    def log_prob(self, x: Any, **keywords: Any) -> Tensor:
        """The same as calling the model."""
        return self(x, **keywords)

    @torch.no_grad()
    def sample(
        self, n: int | tuple[int, ...] = (), *, given: Any = None, seed: int | None = None
    ) -> Tensor:
        """Independent draws, `(n, *batch_shape, n_features)`. `n` may be a shape.

        With covariates, there are `n` for each of their rows: `(n, len(given), ...)`.
        """
        shape = torch.Size(n if isinstance(n, Iterable) else (n,))
        if any(size < 0 for size in shape):
            raise ValueError(f"The number of draws cannot be negative, but it is {n}.")
        given, models = self._covariates(given), self.batch_shape.numel()
        if given is not None:
            row = torch.arange(len(given), device=self.device).repeat(shape.numel())
            shape, given = shape + given.shape[:1], given[row.repeat_interleave(models)]
        index = torch.arange(models, device=self.device).expand(shape.numel(), -1).contiguous()
        draws = keeping(self, self.generate, index.view(-1), self._generator(seed), given).to(
            self.dtype
        )
        return draws.view(*shape, *self.batch_shape, self.n_features)

    def impute(self, x: Any, **aligned: Any) -> Tensor:
        """`x` with each NaN replaced by its mean given the rest of its row.

        The result is `(*rows, *batch_shape, n_features)`. A category gets its most probable
        value, and an angle its circular mean. A mean is infinite if one tail diverges, and an
        error if there is none. The keywords are those of the forward pass.
        """
        rows, shape = self.read(x, "auto", **aligned)
        rows.plan.gaps = True
        return self.present(self.per_row(self._filled, rows.but(weight=None)), shape)

    def _filled(self, rows: Rows) -> Tensor:
        batch, parts = self.batch_shape, []
        if not may_hold(rows.x.isnan()):
            return rows.x.T.double().expand(*batch, -1, -1).clone()
        for chunk in rows.chunks(self.n_latent * batch.numel() * self.n_features):
            guess = self.fill(chunk, chunk.weights().expand(*batch, -1), len(batch))
            parts.append(guess.where(chunk.x.isnan(), chunk.x).mT)
        return torch.cat(parts, -1)

    def expectation(self, given: Any = None) -> Tensor:
        """`impute` with nothing observed: the mean, or a regression's prediction for each row."""
        shape = (1 if given is None else len(given), self.n_features)
        means = self.impute(torch.full(shape, torch.nan, device=self.device), given=given)
        return means[0] if given is None else means

    @torch.no_grad()
    def marginal(self: M, columns: Any) -> M:
        """A copy that models only the listed columns, in that order."""
        model = copy.deepcopy(self)
        model.narrow(columns := as_columns(columns, self.n_features), None)
        model._name_columns(self._names_of(columns))
        return model

    @torch.no_grad()
    def condition(self: M, columns: Any, values: Any) -> M:
        """A copy that models the other columns, given that the listed ones hold `values`.

        `values` is `(*rows, len(columns))`, and its rows become the copy's first batch axes.
        """
        known = as_columns(columns, self.n_features)
        others = [column for column in range(self.n_features) if column not in known]
        if not others:
            raise ValueError("Every column is given, so none is left to model.")
        values = by_name(values, self._names_of(known), "x")
        batch, shape = Batch.of(len(known), as_value(values, "values"))
        x = batch.x.new_full((len(batch.x), self.n_features), torch.nan)
        x[:, known] = batch.x
        model, rows = self.repeated(0, 1), self.read(x, "torch")[0]
        rows.plan.gaps = True
        if not (possible := self.per_row(self.log_density, rows).isfinite()).all():
            raise ValueError(
                f"Row {int((~possible).nonzero()[0, -1])} of values has probability 0."
            )
        model.narrow(others, rows)
        model._name_columns(self._names_of(others))
        for slot in model.find():
            slot.rearrange(lambda t: t.expand(len(x), *t.shape[1:]).reshape((*shape, *t.shape[1:])))
        model._reshape(lambda old: (*shape, *old[1:]))
        return model

    def _names_of(self, columns: list[int]) -> Names:
        """The column names for a model of only these columns of x.

        Unless x has `n_features` names, they describe an encoder's input and are dropped.
        """
        names = {field: own for field, own in self._column_names.items() if field != "x"}
        own = self._column_names.get("x", [])
        return names | ({"x": [own[j] for j in columns]} if len(own) == self.n_features else {})

    def to_torch(self, given: Any = None) -> Distribution:
        """The `torch.distributions` form, with events `(n_features,)` and live gradients.

        With covariates, their rows are its first batch axis.
        """
        given = self._covariates(given)
        return self.export(given) or Exported(self, given)

    @torch.no_grad()
    def e_step(
        self, x: Any, *, fields: Fields = None, backend: str = "auto", **aligned: Any
    ) -> Statistics:
        """The expected sufficient statistics of one batch, with the forward pass's keywords."""
        rows = self.read_batch(with_aligned(x, **aligned), fields, backend)
        return self.summarize(rows, self.expect_all([rows]))

    def summarize(
        self, rows: Rows, expected: tuple[Tensor, Any], spread: Tensor | None = None
    ) -> Statistics:
        """The result of `expect` with the rows' weight and, unless they are known, their units."""
        log_likelihood, sums = expected
        n = log_likelihood.new_full((), len(rows)) if rows.weight is None else rows.weight.sum()
        if rows.weight is not None:
            n = n.where((rows.weight >= 0).all(), torch.nan)  # m_step refuses it
        spread = column_spread(rows, self.measured) if spread is None else spread
        priors = (prior for family in self.families() for prior in family.priors.values())
        shrinks = any(isinstance(prior, Shrinkage) for prior in priors)
        sample = spread_sample(rows, self.measured) if shrinks else None
        return Statistics(log_likelihood, n, (n / spread).where(spread > 0, 0.0), sums, sample)

    @torch.no_grad()
    def m_step(self, statistics: Statistics, *, only: Container[Slot] | None = None) -> None:
        """Move each unfrozen parameter that has a closed form to its maximum, in place.

        Statistics with a non-finite log-likelihood are refused on the host, and skipped on a
        device, where asking would wait.
        """
        sound = statistics.usable()
        if sound.is_cpu and not sound:
            raise ValueError(
                "The statistics come from negative weights, or from rows that are NaN, infinite "
                "or of probability 0. Drop those rows; model(x) is not finite at them."
            )
        slots = {slot for slot in self.closed_form_slots() if only is None or slot in only}
        self.maximize(
            statistics.sums,
            Request.of(slots, spread_of(statistics), statistics.n.where(sound, torch.inf)),
        )

    @torch.no_grad()
    def as_statistics(self, like: Statistics) -> Statistics:
        """The current values as statistics of the same weight as `like`, to blend with it."""
        expected = self.expected_statistics(like.n.expand(self.batch_shape))
        return replace(like, sums=completed(expected, like.sums))

    def log_prior(self, x: Any = None, **aligned: Any) -> Tensor:
        """The log-density of the priors, `(*batch_shape,)`. `Shrinkage` takes its units from x."""
        if x is None:
            unknown = torch.full((self.n_measured,), torch.nan, device=self.device)
            return self.prior_at(unknown.double())
        rows = self.read(x, "auto", check=False, **aligned)[0]
        spaced = rows[spaced_positions(len(rows), SPREAD_ROWS).to(self.device)]
        return self.prior_at(column_spread(spaced, self.measured))

    # Data in, results out.

    def _prepare(self, batch: Batch, plan: Plan) -> Rows:
        """Never narrows: float64 rows are scored in float64 by a float32 model too."""
        parameter = self._first_parameter()
        rows = batch.on(parameter.device, plan)
        x = rows.x
        if x.is_floating_point():
            dtype = torch.float64 if torch.float64 in (x.dtype, parameter.dtype) else torch.float32
        else:
            dtype = torch.float64 if x.element_size() > 2 else torch.float32
        # The device's kernels read half precision as it is.
        if x.dtype != dtype and not (
            x.is_cuda and x.is_floating_point() and dtype == torch.float32
        ):
            rows.x = x.to(dtype)
        return rows

    def _generator(self, seed: int | None) -> torch.Generator | None:
        return None if seed is None else torch.Generator(self.device).manual_seed(seed)

    def _covariates(self, given: Any) -> Tensor | None:
        check_fields(self, given, None)
        given = by_name(given, self._column_names, "given")
        return None if given is None else as_tensor(given, "given").to(self.device)

    def is_one_batch(self, data: Any) -> bool:
        """Whether `intake` reads it whole, though it may look like a list of batches."""
        return False

    def intake(self, x: Any, **aligned: Any) -> tuple[Batch, Any]:
        """An array as rows, and what `present` needs to put results back in its shape."""
        return Batch.of(self.n_features, x, **aligned)

    def read(self, x: Any, backend: str, check: bool = True, **aligned: Any) -> tuple[Rows, Any]:
        """`intake`, on the model's device."""
        if names := self._column_names:
            x, aligned = (
                by_name(x, names, "x"),
                {k: by_name(v, names, k) for k, v in aligned.items()},
            )
        batch, shape = self.intake(x if self.is_one_batch(x) else as_tensor(x), **aligned)
        if check:
            check_fields(self, batch.given, batch.labels, batch.groups)
        return self._prepare(batch, Plan(backend, scoring=True)), shape

    def read_batch(self, batch: Any, fields: Fields = None, backend: str = "auto") -> Rows:
        """One batch in any of its forms, as `Rows`."""
        unpacked = unpack(batch, fields, self, dict(self._column_names))
        check_fields(self, unpacked.given, unpacked.labels, unpacked.groups)
        return self._prepare(unpacked, Plan(backend))

    def per_row(self, hook: Any, rows: Rows) -> Tensor:
        """A function of rows, chunk by chunk. With groups, it must be a method of the model."""
        if rows.groups is not None:
            return grouped.per_row(
                self, lambda one, own: one.per_row(getattr(one, hook.__name__), own), rows
            )
        if torch.compiler.is_compiling():  # it fuses the temporaries away, and its sizes may vary
            return hook(rows)
        if rows.plan.scoring:
            return keeping(self, self._by_piece, hook, rows)
        return self._by_piece(hook, rows)

    def _by_piece(self, hook: Any, rows: Rows) -> Tensor:
        if len(rows) <= FEWEST_ROWS:
            return hook(rows)
        return in_order(*zip(*((hook(piece), place) for piece, place in pieces_of(self, rows))))

    def present(self, result: Tensor, row_shape: Any) -> Tensor:
        """A hook's result with the rows first, in the model's dtype."""
        result = result.movedim(-1, 0) if result.ndim > 1 else result
        dtype = torch.float64 if self.dtype == torch.float64 else torch.float32
        result = dense(result, dtype if result.is_floating_point() else None)
        return result if len(row_shape) == 1 else result.view((*row_shape, *result.shape[1:]))

    def chunks(self, blocks: Iterable[Rows]) -> Iterator[Rows]:
        """The rows in order, in parts whose temporaries are of bounded size."""
        for rows in blocks:
            whole = rows.groups is not None or len(rows) <= FEWEST_ROWS or self.mixes_rows
            yield from [rows] if whole else rows.chunks(self.width(rows))

    def pieces(self, blocks: Iterable[Rows]) -> Iterator[Rows]:
        """`chunks` in any order, for a sum over the rows."""
        return (piece for rows in blocks for piece, _ in pieces_of(self, rows))

    def expect_all(self, blocks: Iterable[Rows]) -> tuple[Tensor, Any]:
        """`expect` added over all rows."""
        return add_up(map(self._expect, self.pieces(blocks)))

    def _expect(self, rows: Rows) -> tuple[Tensor, Any]:
        if rows.groups is None:
            return self.expect(rows, rows.weight)
        return self.expect_groups(rows) or grouped.totals(
            self, lambda one, own: one.expect_all([own]), rows
        )

    def total(self, rows: Rows) -> Tensor:
        """The weighted log-likelihood, `(*batch_shape,)`, in float64."""
        if rows.groups is not None:
            return grouped.totals(self, Model.total, rows)
        return add_up(
            weighted_total(self.log_density(one), one.weight) for one in self.pieces([rows])
        )

    def points(self, rows: Rows, gaps: bool = False) -> Rows:
        """The rows in `embed`'s space, with a few covariates. `gaps` stay NaN, or hold means."""
        x, given = self.embed(rows.x), rows.given
        if not all_finite(x):
            x = x.nan_to_num(torch.nan, torch.nan, torch.nan)
            x = x if gaps else mean_filled(x)
        if given is not None and self.conditional and given[:1].numel() <= _EMBEDDED_COVARIATES:
            x = torch.cat([x, given.reshape(len(x), -1).to(x.dtype)], 1)
        return Rows(x, None, rows.plan)

    def spread_of(self, points: Rows, rows: Rows, spread: Tensor) -> Tensor | None:
        """The data's `spread`, if it is also that of the rows' `points`."""
        return spread if points.x is rows.x and self.n_measured == self.n_features else None

    def start_from(
        self,
        data: Data,
        sample: Rows,
        generator: torch.Generator,
        centres: dict[Any, Tensor] | None = None,
        varied: bool = False,
    ) -> None:
        """Set each placeholder from the data, by one partition for each model of the batch."""
        request = Request.of({s for s in self.find() if s.is_placeholder}, data.spread, data.n)
        self.initialize(
            Start(data, sample, request, generator, varied, centres),
            lambda rows: rows.weights().expand(*self.batch_shape, -1),
        )
