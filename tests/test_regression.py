"""Modules in place of values."""

import numpy as np
import pytest
import statsmodels.api as sm
import torch
from torch import nn
from zoo import Specimen, gem

import torchem as te
from torchem.kernels import times_rows

approx = pytest.approx
RANDOM = np.random.default_rng(0)
Z = RANDOM.normal(size=(800, 3)) @ np.array([[1, 0.9, 0], [0, 0.3, 0], [0, 0, 1]])
ETA = Z @ [0.5, -0.4, 0.7] + 0.3
MODELS = {
    "linear": (lambda: te.Normal(mean=nn.Linear(3, 1)), sm.OLS, 1e3 * RANDOM.normal(ETA)),
    "logistic": (lambda: te.Bernoulli(logits=nn.Linear(3, 1)), sm.Logit, RANDOM.logistic(ETA) > 0),
    "poisson": (
        lambda: te.Poisson(log_rate=nn.Linear(3, 1)),
        sm.Poisson,
        RANDOM.poisson(np.exp(ETA + 4)),
    ),
    "negative-binomial": (
        lambda: te.NegativeBinomial(log_mean=nn.Linear(3, 1)),
        sm.NegativeBinomial,
        RANDOM.poisson(np.exp(ETA + 1) * RANDOM.gamma(2, 0.5, 800)),
    ),
    "softmax": (
        lambda: te.Categorical(logits=nn.Linear(3, 4)),
        sm.MNLogit,
        RANDOM.gumbel(ETA[:, None] * [0, 1, -1, 0.5]).argmax(1),
    ),
}


@pytest.mark.parametrize("train", [te.mle, gem])
@pytest.mark.parametrize(
    ("dtype", "scale", "shift"),
    [
        (torch.float64, [1e-6, 1.0, 1e7], [0.0, 1e4, 1e9]),
        (torch.float32, [1e-3, 10.0, 1e5], [0.0, 2000.0, 1e5]),
    ],
)
@pytest.mark.parametrize("name", MODELS)
def test_unscaled_covariates_reach_statsmodels(name, dtype, scale, shift, train):
    build, peer, y = MODELS[name]
    expected = peer(y, sm.add_constant(Z)).fit(disp=0).llf
    model = build().to(dtype)
    fit = train(model, y, given=Z * scale + shift)
    assert fit.converged and fit.n_iter < 60
    assert fit.log_likelihood.item() == approx(
        expected, abs=1e-4 if dtype == torch.float64 else 0.01
    )
    assert model.n_parameters == {"logistic": 4, "poisson": 4, "softmax": 12}.get(name, 5)


def test_em_is_weighted_least_squares_with_collinear_covariates():
    given, weights = np.c_[Z, Z[:, 0] + Z[:, 1], np.ones(800)], RANDOM.random(800)
    y = np.c_[MODELS["linear"][2], ETA + RANDOM.normal(size=800)]
    model = te.Normal(mean=nn.Linear(5, 2)).double()
    assert te.em(model, y, given=given, sample_weight=weights).converged
    expected = sm.WLS(y, sm.add_constant(Z), weights).fit().predict()
    np.testing.assert_allclose(model.expectation(given).detach(), expected, atol=1e-5)


def test_a_trained_layer_is_kept_as_the_start():
    it = Specimen("logistic", "cpu")
    expected = it.truth(it.x, **it.given).sum().item()
    assert te.mle(it.truth, it.x, max_iter=0, **it.given).log_likelihood == approx(expected)


@pytest.mark.parametrize("train", [te.mle, gem])
def test_networks_give_a_mean_and_a_scale(train):
    given = torch.rand(1000, 1) * 4 - 2
    scale = 0.1 + 0.2 * given.abs()
    y = (2 * given).sin() + scale * torch.randn(1000, 1)
    mean, log_scale = (nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1)) for _ in "ab")
    model = te.Normal(mean=mean, log_scale=log_scale)
    fit = train(model, y, given=given, max_iter=150, tol=0)
    assert (
        fit.log_likelihood
        > torch.distributions.Normal((2 * given).sin(), scale).log_prob(y).sum() - 5
    )


@pytest.mark.parametrize(
    ("model", "given", "message"),
    [
        (te.Normal(), [1.0, 2.0], "would be ignored"),
        (te.Normal(mean=nn.Linear(1, 1)), None, "needs given"),
        (te.Normal(mean=nn.Linear(2, 1)), [1.0, 2.0], "takes 2 covariate"),
        (te.Normal(mean=nn.Linear(1, 1)), [1.0, np.nan], "given is nan at row 1"),
    ],
)
def test_bad_covariates_are_named(model, given, message):
    with pytest.raises(ValueError, match=message):
        te.mle(model, [0.0, 1.0], given=given)


def test_the_kernel_for_many_covariates_equals_torch():
    x, vectors = (
        torch.randn(30_001, 37),
        torch.randn(2, 1, 37, dtype=torch.float64).requires_grad_(),
    )
    found = []
    for product in (times_rows(vectors, x), vectors @ x.double().T):
        (first,) = torch.autograd.grad(product.sin().sum(), vectors, retain_graph=True)
        (again,) = torch.autograd.grad(product.sin().sum(), vectors, create_graph=True)
        found.append((product, first, *torch.autograd.grad(again.sum(), vectors)))
    torch.testing.assert_close(*found)
