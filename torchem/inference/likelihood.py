"""A model's log-likelihood on given data, with its derivatives in free coordinates."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributions import kl_divergence

from ..data import Dataset, Rows, Source
from ..fitting.options import Options
from ..fitting.problem import Problem, follow_residuals
from ..fitting.rescue import refuse_impossible_rows
from ..kernels import Plan
from ..model import Model
from ..statistics import add_up
from .chart import Chart, working_copy
from .simulation import draw_like

__all__ = ["KINDS", "Derivatives", "Likelihood", "dataset_of"]

KINDS = ("observed", "expected", "outer_product")
# Rows drawn for an expected information that has no closed form.
_DRAWS = 200_000


def dataset_of(model: Model, x: Any, aligned: dict[str, Any], backend: str = "auto") -> Dataset:
    """Checked data in float64. The keywords are those of the forward pass, and `fields`."""
    if unknown := aligned.keys() - {*Options().aligned, "fields"}:
        raise TypeError(
            f"Unexpected keyword {unknown.pop()!r}; rows come with {list(Options().aligned)}."
        )
    options = Options(**aligned)
    source = Source(x, options.aligned, options.fields, model)
    return Dataset(source, model, (torch.float64, model.device), Plan(backend), False)


@dataclass
class Derivatives:
    """The gradient `(M, P)`, minus the Hessian, and the sum of the rows' gradients' products."""

    score: Tensor
    observed: Any
    outer_product: Any


class Likelihood:
    """With `priors`, their log-density is part of it. `model` is a working copy."""

    def __init__(self, model: Model, x: Any, aligned: dict[str, Any], priors: bool) -> None:
        self.model = working_copy(model)
        self.chart, self.data = Chart(self.model), dataset_of(self.model, x, aligned, "torch")
        follow_residuals(self.model, self.data)
        self.chart.whiten(self.data)
        self.source = x, aligned
        self.problem, self.priors = Problem(self.model, self.data), priors and self.model.has_priors
        self.smooth = all(family.smooth for family in self.model.families())
        if not self.value().isfinite().all():
            refuse_impossible_rows(self.model, self.data)

    def _chunks(self, blocks: Any) -> Any:
        for rows in blocks:
            if any(t is not None and t.is_inference() for t in (rows.x, rows.weight, rows.given)):
                rows = rows.map(Tensor.clone)  # autograd cannot save them
            given = 0 if rows.given is None else rows.given[0].numel()
            own = self.model.width(rows.but(groups=None)) // (
                1 if rows.groups is None else self.chart.m
            )
            yield from rows.chunks(max(1, (own + given) // 4))

    @torch.no_grad()
    def value(self) -> Tensor:
        total = add_up(map(self.model.total, self.data)) + (
            self.problem.log_prior() if self.priors else 0
        )
        return total.reshape(-1)

    @torch.enable_grad()
    def derivatives(
        self, observed: bool = True, outer: bool = False, blocks: Any = None, power: int = 1
    ) -> Derivatives:
        """The weights count in the outer product to a `power`: 1 as frequencies, or else 2."""
        chart, (m, p) = self.chart, self.chart.active.shape
        score = torch.zeros(m, p, dtype=torch.float64, device=self.model.device)
        hessian, products = score.new_zeros(2, m, p, p)
        for rows in self._chunks(blocks or self.data):
            scores, weights = self.model.per_row(self.model.log_density, rows), rows.weights()
            scores = scores.where(weights > 0, 0.0)
            gradient, second, each = chart.differentiate(
                scores, weights.expand_as(scores), observed, outer
            )
            score += gradient
            hessian += second if observed else 0
            weights = weights**power
            if outer and rows.groups is None:
                products += (each.reshape(m, -1, p) * weights[:, None]).mT @ each.reshape(m, -1, p)
            for column in range(p if outer and rows.groups is not None else 0):
                products[:, column].index_add_(
                    0, rows.groups.long(), each * (each[:, column] * weights)[:, None]
                )
        if self.priors and blocks is None:
            prior = self.problem.log_prior()
            gradient, second, _ = chart.differentiate(
                prior, torch.ones_like(prior), observed, False
            )
            score, hessian = score + gradient, hessian + (second if observed else 0)
        return Derivatives(score, -(hessian + hessian.mT) / 2, products)

    def _divergence(self, rows: Rows) -> Tensor:
        """From the present values to nearby ones, whose Hessian is the expected information."""
        with torch.no_grad():
            fixed = self.model.to_torch(rows.given)
        terms = kl_divergence(fixed, self.model.to_torch(rows.given))
        return (terms if rows.given is None else terms.movedim(0, -1) * rows.weights()) * (
            rows.weights().sum() if rows.given is None else 1
        )

    @torch.enable_grad()
    def expected(self, generator: torch.Generator | None = None) -> Tensor:
        """Exact where torch knows the divergence, and otherwise a mean over the model's draws."""
        if self.data.counts is not None:
            raise ValueError("The expected information takes no groups=; use the observed one.")
        if self.smooth and not self.model.reads_values:
            try:
                terms = map(self._divergence, self._chunks(self.data))
                return add_up(
                    self.chart.differentiate(t, torch.ones_like(t), True, False)[1] for t in terms
                )
            except NotImplementedError:
                pass
        if self.model.batch_shape:
            raise ValueError("This expected information is simulated, so it takes one model.")
        rows = self.data.spaced(self.data.n_weighted if self.model.sequential else _DRAWS)
        generator = generator or torch.Generator(self.model.device).manual_seed(0)
        drawn = draw_like(self.model, rows, -(-_DRAWS // len(rows)), generator).but(groups=None)
        found = self.derivatives(self.smooth, not self.smooth, [drawn])
        return (found.observed if self.smooth else found.outer_product) * (
            self.data.n / drawn.weights().sum()
        )

    def information(self, kind: str, found: Derivatives) -> Tensor:
        if kind not in KINDS:
            raise ValueError(f"The information must be one of {KINDS}, not {kind!r}.")
        return self.expected() if kind == "expected" else getattr(found, kind)
