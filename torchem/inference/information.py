"""Information matrices of the natural parameters."""

from typing import Any

import torch
from torch import Tensor

from ..model import Model
from .chart import Chart, working_copy
from .likelihood import Likelihood

__all__ = ["cramer_rao_bound", "fisher_information", "inverse", "parameter_names"]


def inverse(matrix: Tensor) -> Tensor:
    """In units that make the diagonal 1, so that no parameter's scale matters."""
    units = matrix.diagonal(dim1=-2, dim2=-1).abs().rsqrt()
    scale = units.unsqueeze(-1) * units.unsqueeze(-2)
    return torch.linalg.inv_ex(matrix * scale)[0] * scale


def parameter_names(model: Model) -> list[str]:
    """The rows of `fisher_information`. They leave out each simplex's largest entry."""
    return Chart(working_copy(model)).names()


@torch.inference_mode(False)
def fisher_information(model: Model, x: Any, kind: str = "observed", **aligned: Any) -> Tensor:
    """The information in all of `x` on the free natural parameters, `(P, P)`, in float64.

    "observed" is minus the log-likelihood's Hessian. "expected" is its mean under the model, for
    data of the size and covariates of `x`: exact for most single families, and otherwise from
    200,000 draws. "outer_product" adds the products of each row's, or sequence's, gradient.

    >>> import torchem as te
    >>> fisher_information(te.Poisson(rate=2.0), [1, 3, 2, 2]).round(decimals=6)
    tensor([[2.]], dtype=torch.float64)
    """
    if model.batch_shape:
        raise ValueError("fisher_information takes one model; infer() takes a batch.")
    likelihood = Likelihood(model, x, aligned, priors=False)
    chart, found = (
        likelihood.chart,
        likelihood.derivatives(kind == "observed", kind == "outer_product"),
    )
    matrix, values = likelihood.information(kind, found), chart.natural()[:, chart.columns]
    back = torch.linalg.inv(chart.jacobian(values, own=True))
    if kind == "observed":  # away from a maximum, the curvature of the change of variables counts
        matrix = (
            matrix
            + chart.differentiate(values, (found.score.unsqueeze(1) @ back)[:, 0], True, False)[1]
        )
    return (back.mT @ matrix @ back)[0]


@torch.inference_mode(False)
def cramer_rao_bound(model: Model, x: Any, **aligned: Any) -> Tensor:
    """The least covariance of an unbiased estimator: the expected information's inverse."""
    if model.batch_shape:
        raise ValueError("cramer_rao_bound takes one model; infer() takes a batch.")
    likelihood = Likelihood(model, x, aligned, priors=False)
    chart, matrix = likelihood.chart, likelihood.expected()[0]
    units = matrix.diagonal().rsqrt()
    if not units.isfinite().all() or torch.linalg.eigvalsh(matrix * units.outer(units))[0] < 1e-11:
        raise ValueError("The information is singular: the model is not identifiable.")
    slopes = chart.jacobian(chart.natural()[:, chart.columns], own=True)[0]
    return slopes @ inverse(matrix) @ slopes.T
