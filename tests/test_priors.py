"""MAP fits: closed forms, agreement between trainers, and priors from data and models."""

import copy

import numpy as np
import pytest
import torch
from scipy import stats
from torch import distributions as d
from torch.testing import assert_close
from zoo import Specimen, free, gem, has_m_step

import torchem as te

approx = pytest.approx
WISHART = te.NormalInverseWishart(
    scale=[[30.0, 5.0], [5.0, 20.0]], df=9, mean=[1.0, 1.0], mean_strength=20
)
PRIORS = [
    ("gmm-full", "weights", d.Dirichlet(torch.tensor([90.0, 5.0, 1.0]))),
    *((f"gmm-{kind}", "covariances", WISHART) for kind in ("full", "diag", "spherical", "tied")),
    ("gmm-tied_diag", "covariances", te.Shrinkage(50)),
    ("gmm-full", "covariances", te.Shrinkage(50)),
    ("gmm-full", "means", d.Normal(0.0, 0.5)),
    ("gmm-diag", "covariances", lambda value: -20 * value.sum()),
    ("bernoulli-mixture", "components.probs", d.Beta(30.0, 10.0)),
    ("binomial", "components.probs", d.Beta(300.0, 100.0)),
    ("geometric", "components.probs", d.Beta(30.0, 10.0)),
    ("categorical-mixture", "components.probs", d.Dirichlet(torch.full((3,), 20.0))),
    ("multinomial", "components.probs", d.Dirichlet(torch.full((3,), 200.0))),
    ("poisson-mixture", "components.rate", d.Gamma(20.0, 30.0)),
    ("exponential", "components.rate", d.Gamma(20.0, 30.0)),
    ("gamma", "components.concentration", d.LogNormal(0.0, 0.2)),
    ("student", "components.scale_matrix", te.Shrinkage(50)),
    ("full-gaps", "components.covariance", te.Shrinkage(50)),
    ("low-rank", "components.covariance", te.Shrinkage(50)),
    ("logistic", "logits.weight", d.Normal(0.0, 0.1)),
    ("regressions", "components.covariance", te.NormalInverseWishart(scale=50.0)),
]


def assert_all_reach_the_mode(start, it):
    optima = []
    for train in [te.mle, gem, *([te.em] if has_m_step(start) else [])]:
        model = copy.deepcopy(start)
        fit = train(model, it.x, **it.given)
        assert fit.converged and fit.history.diff().min() > -1e-8
        likelihood = model(it.x, **it.given).sum()
        objective = likelihood + model.log_prior(it.x)
        assert_close((fit.log_likelihood, fit.history[-1]), (likelihood, objective))
        assert max(g.abs().max() for g in torch.autograd.grad(objective, free(model))) < 0.2
        optima.append(objective.item())
    assert np.ptp(optima) < 1e-4
    assert te.mle(copy.deepcopy(it.truth), it.x, **it.given).log_likelihood > likelihood + 0.1


@pytest.mark.parametrize(("name", "path", "prior"), PRIORS)
def test_trainers_reach_the_same_mode(name, path, prior):
    it = Specimen(name, "cpu")
    assert_all_reach_the_mode(it.nearby().set_prior(path, prior), it)
    fresh = it.fresh().set_prior(path, prior)
    assert gem(fresh, it.x, **it.given).converged


@pytest.mark.parametrize(
    "name", ["gmm-full", "gmm-tied", "gmm-diag", "gamma", "table", "categorical"]
)
def test_trainers_agree_under_a_prior_from_a_model(name):
    it = Specimen(name, "cpu")
    assert_all_reach_the_mode(it.nearby().anchored(100), it)


def test_conjugate_modes():
    coin = te.Bernoulli().set_prior("probs", d.Beta(3.0, 2.0))
    te.em(coin, [1, 1, 0])
    counts = te.Poisson().set_prior("rate", d.Gamma(3.0, 2.0))
    te.em(counts, [4, 6])
    assert (coin.probs.item(), counts.rate.item()) == approx((4 / 6, 12 / 4))
    assert counts.log_prior().item() == approx(stats.gamma(3, 0, 0.5).logpdf(3.0))


def test_normal_inverse_wishart_has_scipys_density():
    model = Specimen("normal-full", "cpu").truth.set_prior("covariance", WISHART)
    mean, covariance = model.mean.detach(), model.covariance.detach()
    expected = stats.invwishart(9, WISHART.scale).logpdf(covariance)
    expected += stats.multivariate_normal([1, 1], covariance / 20).logpdf(mean)
    assert model.log_prior().item() == approx(expected)


def test_adaptation_is_relevance_map():
    it = Specimen("gmm-diag", "cpu")
    x, adapted = it.x[:40] + 0.5, it.truth.anchored(16).freeze("weights", "covariances")
    te.em(adapted, x, accelerate=False, max_iter=1, tol=0)
    shares = it.truth.posterior(x)
    assert_close(
        adapted.means, (shares.T @ x + 16 * it.truth.means) / (shares.sum(0)[:, None] + 16)
    )


def test_shrinkage_suits_wide_features_at_any_scale():
    x, held_out = torch.randn(2, 30, 60, dtype=torch.float64)
    scales, scores = torch.logspace(-5, 5, 60, dtype=torch.float64), []
    for factor in (torch.ones(60), scales):
        model = te.Normal(n_features=60).set_prior("covariance", te.Shrinkage())
        assert te.em(model, x * factor).converged
        scores.append((model(held_out * factor).mean() + factor.log().sum()).item())
    assert scores[0] == approx(scores[1]) and scores[0] > 60 * (-1.42 - 0.4)


def test_minibatches_count_the_prior_once():
    x = te.Poisson(rate=4.0).sample(200)
    model = te.Poisson().set_prior("rate", d.Gamma(2.0, 200.0))
    with pytest.raises(ValueError, match="n_rows"):
        te.GEMTrainer(model).step(x)
    trainer = te.GEMTrainer(model, n_rows=200)
    for batch in x.split(20) * 30:
        trainer.step(batch)
    assert model.rate.item() == approx((x.sum().item() + 1) / 400, 0.02)


@pytest.mark.parametrize(
    ("path", "prior", "message"),
    [
        ("weights", d.Dirichlet(torch.full((3,), 0.5)), "no mode"),
        ("weights", d.Dirichlet(torch.ones(4)), "does not suit"),
        ("means", d.Normal(torch.zeros(5), 1.0), "does not suit"),
        ("weights", te.Shrinkage(), "for a covariance"),
        ("means", 3.0, "torch distribution or a function"),
    ],
)
def test_unsuitable_priors_are_refused(path, prior, message):
    model = te.GaussianMixture(3, 2)
    with pytest.raises((TypeError, ValueError), match=message):
        model.set_prior(path, prior)
    assert not model.has_priors


def test_em_names_what_has_no_closed_form():
    model = te.GaussianMixture(2, 1).set_prior("means", d.Laplace(0.0, 1.0))
    with pytest.raises(ValueError, match=r"components\.mean.*GEMTrainer"):
        te.em(model, torch.randn(20))
