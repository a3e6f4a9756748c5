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
from ..numerics import finite
from .boundary import retreat
from .chart import natural_values, softmax_weights
from .information import inverse
from .intervals import wald_interval
from .likelihood import KINDS, Likelihood
from .profile import profile_end
from .verdict import MEANINGS, Verdict, judge, limits_of, restricted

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


def _covariance(likelihood: Likelihood, kind: str, sampled: bool) -> tuple[Verdict, Tensor]:
    """What the point is, and its coordinates' covariance `(M, P, P)`: 0 for those at a limit."""
    chart, data = likelihood.chart, likelihood.data
    outer = kind in ("sandwich", "outer_product") or not likelihood.smooth
    if outer and data.n_weighted / data.length <= chart.active.shape[1]:
        raise ValueError(f"{kind!r} errors need more rows, or sequences, than parameters.")
    first = likelihood.derivatives(likelihood.smooth, outer)
    limited, unbounded = limits_of(likelihood, first)
    step = retreat(likelihood, limited)

    def invert() -> tuple[Verdict, Tensor]:
        found = likelihood.derivatives(likelihood.smooth, outer) if step.any() else first
        verdict = judge(likelihood, found, limited, unbounded)
        if not likelihood.smooth:  # a corner has no Hessian
            found.observed = found.outer_product
        matrix = likelihood.information("observed" if kind == "sandwich" else kind, found)
        covariance = inverse(restricted(matrix, verdict.interior)).where(
            verdict.interior.unsqueeze(1) & verdict.interior.unsqueeze(2), 0.0
        )
        if kind == "sandwich":
            scores = likelihood.derivatives(False, True, power=2) if sampled else found
            covariance = covariance @ scores.outer_product @ covariance
        return verdict, covariance.where(verdict.codes[:, None, None] <= 1, torch.nan)

    return chart.at(step, invert)


class Inference:
    """What `infer` returns. Every number is float64, and NaN where it would mean nothing.

    Attributes:
        status: "maximum", "boundary", "not_converged", "saddle", "not_identifiable" or
            "no_maximum"; for a batch, the worst of `statuses`. `message` explains it.
        estimates, standard_errors: by attribute path, in the shapes that values read back in.
        covariance: of the free natural parameters that `names` lists, `(*batch_shape, P, P)`.
    """

    _sampled = False

    def __init__(self, likelihood: Likelihood, kind: str, sampled: bool = False) -> None:
        self._sampled = sampled
        self._likelihood, self.kind, chart, model = (
            likelihood,
            kind,
            likelihood.chart,
            likelihood.model,
        )
        verdict, self._covariance = _covariance(likelihood, kind, sampled)
        self.statuses = tuple(list(MEANINGS)[code] for code in verdict.codes.tolist())
        self.status = list(MEANINGS)[int(verdict.codes.max())]
        self._bounded = chart.at_edge | chart.spread_out(chart.active & ~verdict.interior)
        self.message = MEANINGS[self.status]
        if self.status in ("boundary", "not_converged") and not model.batch_shape:
            names = [name for name, on in zip(chart.names(True), self._bounded[0].tolist()) if on]
            lead = " They are" if self.status == "boundary" else " Bound for the boundary are"
            listed = f"{lead} {', '.join(names[:8])}{' and more' * (len(names) > 8)}."
            self.message += listed if names else ""
        self.log_likelihood = (
            likelihood.value().view(model.batch_shape) - likelihood.problem.log_prior()
        ).detach()
        values, slopes = natural_values(model), chart.jacobian(chart.natural(), own=True)
        errors = self._errors(slopes).masked_fill(self._bounded, torch.nan)
        self.estimates = ByPath(
            {path: value.detach() for path, value in values.items()},
            lambda path: attrgetter(path)(model).detach(),
        )
        self.standard_errors = ByPath(
            chart.by_attribute(errors),
            lambda path: self.delta(attrgetter(path))[1],
        )
        self.names, free = chart.names(), slopes[:, chart.columns]
        self.covariance = (free @ self._covariance @ free.mT).view(
            *model.batch_shape, len(self.names), -1
        )

    def _errors(self, slopes: Tensor) -> Tensor:
        return (slopes @ self._covariance * slopes).sum(-1).clamp_min(0).sqrt()

    def _root(self) -> Tensor:
        """R, `(M, P, P)`, whose R Rᵀ is the coordinates' covariance."""
        covariance = self._covariance.nan_to_num(0.0)
        units = covariance.diagonal(dim1=1, dim2=2).clamp_min(0).sqrt().unsqueeze(-1)
        values, vectors = torch.linalg.eigh(finite(covariance / units / units.mT))
        root = units * vectors * values.where(values > 1e-13, 0.0).sqrt().unsqueeze(1)
        return root + 0 * self._covariance

    @torch.inference_mode(False)
    def factor(self, function: Function) -> tuple[Tensor, Tensor]:
        """A function of the model as `(*batch_shape, V)`, and F whose F Fᵀ is its covariance."""
        value, batch = function(self._likelihood.model), self._likelihood.model.batch_shape
        factor = self._likelihood.chart.jacobian(value) @ self._root()
        return value.detach().reshape(*batch, -1), factor.view(*batch, *factor.shape[1:])

    def propagate(self, function: Function) -> tuple[Tensor, Tensor]:
        """A function of the model, flattened to `(*batch_shape, V)`, and its covariance."""
        value, factor = self.factor(function)
        return value, factor @ factor.mT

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
        """Wald's: each estimate, less and plus z standard errors, on a scale that has no ends.

        A probability p has logit(p) ± z se / (p (1 - p)), and a positive value v has
        log(v) ± z se / v. Both are mapped back, and so stay in their range.
        """

        def ends(path: str) -> tuple[Tensor, Tensor]:
            reach = quantile_of(level) * self.standard_errors[path]
            return wald_interval(self._likelihood.model, path, self.estimates[path], reach)

        return ByPath({path: ends(path) for path in self.estimates}, ends)

    @torch.inference_mode(False)
    def profile_interval(self, of: str | Function, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """The values that a likelihood-ratio test keeps, for each entry of a path or a function."""
        function, model = attrgetter(of) if isinstance(of, str) else of, self._likelihood.model
        if model.batch_shape or self.status not in ("maximum", "boundary"):
            raise ValueError(f"A profile starts from one model at its maximum. {self.message}")
        (value, errors), root = self.delta(function), self._root()[0]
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
        places = torch.arange(chart.at_edge.shape[1])[None]
        order = chart.join(chart.by_attribute(places).values())[0].tolist()
        columns = (
            self.estimates.values(),
            self.standard_errors.values(),
            *zip(*self.intervals(level).values()),
        )
        rows, names, shown = [], chart.names(True), chart.distinct()[0].tolist()
        for place, value, error, *ends in zip(order, *(chart.join(c)[0].tolist() for c in columns)):
            cells = ["-"] * 5
            if error > 0:
                tail = 2 * NormalDist().cdf(-abs(value / error))
                cells = [f"{error:.4g}", f"{value / error:.3f}", f"{tail:.3f}"]
                cells += [f"{end:.5g}" for end in ends]
            rows += [[names[place], f"{value:.5g}", *cells]] * shown[place]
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
        if self._sampled:  # the weights' sum is then no number of observations
            head = [
                f"{type(likelihood.model).__name__}: {likelihood.data.n_weighted:,} rows with "
                f"sampling weights, {count} parameters, sandwich errors"
            ]
        if softmax_weights(likelihood.model):
            head.append("A softmax's weights are contrasts with its first class")
        return "\n".join([*head, rule, *lines, rule, self.message]).rstrip()

    def __repr__(self) -> str:
        return f"Inference(status={self.status!r})" if self.log_likelihood.ndim else self.summary()


def _check_weight_type(likelihood: Likelihood, kind: str, weight_type: str | None) -> None:
    if weight_type not in (None, "frequency", "sampling"):
        raise ValueError(f"weight_type must be 'frequency' or 'sampling', not {weight_type!r}.")
    if weight_type == "sampling" and kind != "sandwich":
        raise ValueError(f"{kind!r} errors do not hold for sampling weights. Pass kind='sandwich'.")
    unsaid = kind == "sandwich" and weight_type is None
    if unsaid and any(rows.weights().frac().any() for rows in likelihood.data):
        raise ValueError(
            "sample_weight holds fractions, and the sandwich depends on what they mean. Pass "
            "weight_type='sampling' if each row is one observation with a survey or "
            "inverse-probability weight, or weight_type='frequency' if it stands for that many."
        )


@torch.inference_mode(False)
def infer(
    model: Model,
    x: Any,
    kind: str = "observed",
    *,
    weight_type: str | None = None,
    **aligned: Any,
) -> Inference:
    """Standard errors for a model that has been fitted to `x`. It warns unless at a maximum.

    The covariance is H⁻¹ for an information H. For the sandwich it is H⁻¹ (Σᵢ cᵢ sᵢ sᵢᵀ) H⁻¹, with
    each row's score sᵢ, where cᵢ is its weight as a frequency, or its sampling weight squared.

    Args:
        model: one model or a batch, which is left as it is.
        x: the data of the fit, in any form.
        kind: an information of `fisher_information`, or "sandwich", which holds for a wrong model
            too. Priors count in the observed one.
        weight_type: what `sample_weight` holds: "frequency" or "sampling". Only the sandwich takes
            sampling weights, and it must be told which unless the weights are whole numbers.
        aligned: the keywords of the forward pass.

    >>> import torchem as te
    >>> infer(te.Poisson(rate=4.0), [3, 5, 2, 6]).standard_errors["rate"].round(decimals=6)
    tensor([1.], dtype=torch.float64)
    """
    if kind not in (*KINDS, "sandwich"):
        raise ValueError(f"kind must be one of {(*KINDS, 'sandwich')}, not {kind!r}.")
    likelihood = Likelihood(model, x, aligned, priors=True)
    _check_weight_type(likelihood, kind, weight_type)
    result = Inference(likelihood, kind, weight_type == "sampling")
    if result.message:
        warnings.warn(result.message, FitWarning, stacklevel=3)
    return result
