"""The kernel for log Γ, against SciPy."""

import numpy as np
import pytest
import torch
from scipy import special, stats
from torch import nn
from torch.testing import assert_close

import torchem as te
from torchem.kernels import log_gamma


def test_values_and_two_derivatives_over_the_whole_range(two_threads):
    grid = np.concatenate([np.logspace(-140, 290, 20_000), np.linspace(1e-3, 30, 20_001)])
    x = torch.tensor(grid, requires_grad=True)
    values = log_gamma(x)
    assert not torch.equal(values, x.lgamma())
    (slopes,) = torch.autograd.grad(values.sum(), x, retain_graph=True)
    (again,) = torch.autograd.grad(values.sum(), x, create_graph=True)
    (curvatures,) = torch.autograd.grad(again.sum(), x)
    np.testing.assert_allclose(values.detach(), special.gammaln(grid), 2e-15, 1e-14)
    np.testing.assert_allclose(slopes, special.digamma(grid), 2e-15, 3e-15)
    np.testing.assert_allclose(curvatures, special.polygamma(1, grid), 1e-7)


@pytest.mark.parametrize("odd", [0.0, -2.5, 1e-320, 1e305, torch.inf, torch.nan])
def test_values_beyond_the_kernels_range(odd):
    x = torch.rand(200, 200, dtype=torch.float64).T
    x[-1, -1] = odd
    assert_close(log_gamma(x), x.lgamma(), atol=1e-14, rtol=1e-14, equal_nan=True)


def test_a_large_negative_binomial_regression():
    means, dispersions = nn.Linear(3, 4).double(), nn.Linear(3, 4).double()
    model, given = (
        te.NegativeBinomial(log_mean=means, log_dispersion=dispersions),
        3 * torch.randn(10_000, 3).double(),
    )
    x = model.sample(given=given)
    with torch.no_grad():
        mean, r = means(given).exp(), dispersions(given).exp()
        expected = stats.nbinom.logpmf(x, r, r / (r + mean)).sum(1)
        np.testing.assert_allclose(model(x, given=given), expected, 1e-9)
