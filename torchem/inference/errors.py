"""Standard errors and intervals at a fitted model."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor

from ..fitting import FitWarning
from ..model import Model
from .chart import natural_values
from .information import inverse
from .likelihood import KINDS, Likelihood
from .profile import profile_end
from .verdict import MEANINGS, judge, restricted

__all__ = ["ByPath", "Inference", "infer", "quantile_of", "table"]

Function = Callable[[Any], Tensor]


def quantile_of(level: float) -> float:
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, as 0.95 does, not {level!r}.")
    return NormalDist().inv_cdf(0.5 + level / 2)


def table(header: list[str], rows: list[list[str]]) -> list[str]:
    """Lines whose first column is flush left and the others flush right, under a rule."""
    widths = [max(map(len, column)) for column in zip(header, *rows)]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
        for row in (header, *rows)
    ]
    return [lines[0], "-" * len(lines[0]), *lines[1:]]


class ByPath(dict[str, Any]):
    """It lists the parameters, and works out any other attribute path when asked for it."""

    def __init__(self, known: dict[str, Any], work_out: Callable[[str], Any]) -> None:
        super().__init__(known)
        self.work_out = work_out

    def __missing__(self, path: str) -> Any:
        try:
            return self.work_out(path)
        except AttributeError:
            raise KeyError(f"The model has no {path!r}; its parameters are {list(self)}.") from None


class Inference:
    """What `infer` returns. Every number is float64, and NaN where it would mean nothing.

    Attributes:
        status: "maximum", "boundary", "not_converged", "saddle", "not_identifiable" or
            "no_maximum"; for a batch, the worst of `statuses`. `message` explains it.
        estimates, standard_errors: by attribute path, in the shapes that values read back in.
        covariance: of the free natural parameters that `names` lists, `(*batch_shape, P, P)`.
    """

    def __init__(self, likelihood: Likelihood, kind: str) -> None:
        self._likelihood, self.kind, chart, model = (
            likelihood,
            kind,
            likelihood.chart,
            likelihood.model,
        )
        outer = kind in ("sandwich", "outer_product") or not likelihood.smooth
        if outer and likelihood.data.n_weighted / likelihood.data.length <= chart.active.shape[1]:
            raise ValueError(f"{kind!r} errors need more rows, or sequences, than parameters.")
        found = likelihood.derivatives(likelihood.smooth, outer)
        verdict = judge(likelihood, found)
        if not likelihood.smooth:  # a corner has no Hessian
            found.observed = found.outer_product
        matrix = likelihood.information("observed" if kind == "sandwich" else kind, found)
        covariance = inverse(restricted(matrix, verdict.interior)).where(
            verdict.interior.unsqueeze(1) & verdict.interior.unsqueeze(2), 0.0
        )
        if kind == "sandwich":
            covariance = covariance @ found.outer_product @ covariance
        self._covariance = covariance.where(verdict.codes[:, None, None] <= 1, torch.nan)
        self.statuses = tuple(list(MEANINGS)[code] for code in verdict.codes.tolist())
        self.status = list(MEANINGS)[int(verdict.codes.max())]
        self._bounded = chart.at_edge | chart.spread_out(chart.active & ~verdict.interior)
        self.message = MEANINGS[self.status]
        if self.status == "boundary" and not model.batch_shape:
            names = [name for name, on in zip(chart.names(True), self._bounded[0].tolist()) if on]
            self.message += f" They are {', '.join(names[:8])}{' and more' * (len(names) > 8)}."
        self.log_likelihood = (
            likelihood.value().view(model.batch_shape) - likelihood.problem.log_prior()
        ).detach()
        values, slopes = natural_values(model), chart.jacobian(chart.natural(), own=True)
        errors = chart.split(self._errors(slopes).masked_fill(self._bounded, torch.nan))
        self.estimates = ByPath(
            {path: value.detach() for path, value in values.items()},
            lambda path: attrgetter(path)(model).detach(),
        )
        self.standard_errors = ByPath(
            {path: errors[path].reshape(value.shape) for path, value in values.items()},
            lambda path: self.delta(attrgetter(path))[1],
        )
        self.names, free = chart.names(), slopes[:, chart.columns]
        self.covariance = (free @ self._covariance @ free.mT).view(
            *model.batch_shape, len(self.names), -1
        )

    def _errors(self, slopes: Tensor) -> Tensor:
        return (slopes @ self._covariance * slopes).sum(-1).clamp_min(0).sqrt()

    @torch.inference_mode(False)
    def propagate(self, function: Function) -> tuple[Tensor, Tensor]:
        """A function of the model, flattened to `(*batch_shape, V)`, and its covariance."""
        value, batch = function(self._likelihood.model), self._likelihood.model.batch_shape
        slopes = self._likelihood.chart.jacobian(value)
        return value.detach().reshape(*batch, -1), (slopes @ self._covariance @ slopes.mT).view(
            *batch, -1, slopes.shape[1]
        )

    @torch.inference_mode(False)
    def delta(self, function: Function) -> tuple[Tensor, Tensor]:
        """A differentiable function of the model, and its standard errors by the delta method."""
        value, chart = function(self._likelihood.model), self._likelihood.chart
        slopes = chart.jacobian(value)
        moved = (slopes.abs() > 0) & self._bounded[:, None, chart.columns]
        errors = self._errors(slopes)
        return value.detach(), errors.masked_fill(moved.any(-1) & (errors == 0), torch.nan).view(
            value.shape
        )

    def intervals(self, level: float = 0.95) -> dict[str, tuple[Tensor, Tensor]]:
        """Wald's: each estimate, less and plus so many standard errors."""

        def ends(path: str) -> tuple[Tensor, Tensor]:
            reach = quantile_of(level) * self.standard_errors[path]
            return self.estimates[path] - reach, self.estimates[path] + reach

        return ByPath({path: ends(path) for path in self.estimates}, ends)

    @torch.inference_mode(False)
    def profile_interval(self, of: str | Function, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """The values that a likelihood-ratio test keeps, for each entry of a path or a function."""
        function, model = attrgetter(of) if isinstance(of, str) else of, self._likelihood.model
        if model.batch_shape or self.status not in ("maximum", "boundary"):
            raise ValueError(f"A profile starts from one model at its maximum. {self.message}")
        (value, errors), variances = self.delta(function), self._covariance[0].diagonal()
        root = torch.linalg.cholesky(restricted(self._covariance[0], variances > 0)) * (
            variances > 0
        )
        ends = (value + 0 * errors).flatten().repeat(2, 1)

        def pick(entry: int) -> Tensor:
            return function(model).flatten()[entry]

        for entry in (errors.flatten() > 0).nonzero()[:, 0].tolist():
            for side, quantile in enumerate((-quantile_of(level), quantile_of(level))):
                ends[side, entry] = profile_end(
                    self._likelihood, root, partial(pick, entry), quantile
                )
        return ends[0].view(value.shape), ends[1].view(value.shape)

    def summary(self, level: float = 0.95) -> str:
        """A table of every estimate. z tests the value 0."""
        likelihood, chart = self._likelihood, self._likelihood.chart
        if likelihood.model.batch_shape:
            raise ValueError("summary() describes one model; read standard_errors for a batch.")
        values, errors = (
            chart.join(part.values())[0] for part in (self.estimates, self.standard_errors)
        )
        rows, reach = [], quantile_of(level)
        for name, value, error, shown in zip(
            chart.names(True), values.tolist(), errors.tolist(), chart.distinct()
        ):
            cells = ["-"] * 5
            if error > 0:
                tail = 2 * NormalDist().cdf(-abs(value / error))
                cells = [
                    f"{error:.4g}",
                    f"{value / error:.3f}",
                    f"{tail:.3f}",
                    *(f"{value + way * reach * error:.5g}" for way in (-1, 1)),
                ]
            rows += [[name, f"{value:.5g}", *cells]] * shown
        lines = table(
            ["", "coef", "std err", "z", "P>|z|", f"[{(1 - level) / 2:g}", f"{(1 + level) / 2:g}]"],
            rows,
        )
        total, count, n, rule = (
            self.log_likelihood.item(),
            likelihood.model.n_parameters,
            likelihood.data.n,
            "=" * len(lines[0]),
        )
        head = [
            f"{type(likelihood.model).__name__}: {n:,.10g} observations, {count} parameters, "
            f"{self.kind} errors",
            f"Log-likelihood {total:.4f}   AIC {2 * (count - total):.4f}   "
            f"BIC {count * math.log(n) - 2 * total:.4f}",
        ]
        return "\n".join([*head, rule, *lines, rule, self.message]).rstrip()

    def __repr__(self) -> str:
        return f"Inference(status={self.status!r})" if self.log_likelihood.ndim else self.summary()


@torch.inference_mode(False)
def infer(model: Model, x: Any, kind: str = "observed", **aligned: Any) -> Inference:
    """Standard errors for a model that has been fitted to `x`. It warns unless at a maximum.

    `kind` is an information of `fisher_information`, or "sandwich", which holds for a wrong model
    too. Priors count in the observed one. The keywords are those of the forward pass.

    >>> import torchem as te
    >>> infer(te.Poisson(rate=4.0), [3, 5, 2, 6]).standard_errors["rate"].round(decimals=6)
    tensor([1.], dtype=torch.float64)
    """
    if kind not in (*KINDS, "sandwich"):
        raise ValueError(f"kind must be one of {(*KINDS, 'sandwich')}, not {kind!r}.")
    result = Inference(Likelihood(model, x, aligned, priors=True), kind)
    if result.message:
        warnings.warn(result.message, FitWarning, stacklevel=3)
    return result
