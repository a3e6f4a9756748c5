"""Densities, tails and samplers at extreme parameters."""

import mpmath
import numpy as np
import pytest
import torch
from scipy import stats
from torch import distributions
from zoo import TRAINERS, free

import torchem as te

approx = pytest.approx
mpmath.mp.dps = 50
lg, log = mpmath.loggamma, mpmath.log


def negative_binomial(x, mean, r):
    x, mean, r = map(mpmath.mpf, (x, mean, r))
    return lg(x + r) - lg(r) - lg(x + 1) + r * log(r / (r + mean)) + x * log(mean / (r + mean))


def student(x, df):
    df = mpmath.mpf(df)
    return (
        lg((df + 1) / 2) - lg(df / 2) - log(df * mpmath.pi) / 2 - (df + 1) / 2 * log(1 + x / df * x)
    )


def at_the_pole(kappa, d):
    bessel = mpmath.besseli(d / 2 - 1, kappa, maxterms=10**6)
    return (d / 2 - 1) * log(kappa) - d / 2 * log(2 * mpmath.pi) - log(bessel) + kappa


POLE = [1.0] + [0.0] * 1023
LARGE = [
    (te.Poisson(rate=1e7), 1e7, -8.977986),
    (te.Binomial(total_count=10**7, probs=0.001), 1e4, -5.523617),
    (te.VonMises(loc=0.0, concentration=1e6), 0.0, 5.988817),
    (te.VonMises(loc=0.0, concentration=1e-6), 0.0, -np.log(2 * np.pi) + 1e-6),
    (te.Gamma(concentration=1e7, rate=1e7), 1.0, 1e7 * log(1e7) - lg(1e7) - 1e7),
    (
        te.Beta(concentration1=1e7, concentration0=1e7),
        0.5,
        lg(2e7) - 2 * lg(1e7) - (2e7 - 2) * log(2),
    ),
    (te.NegativeBinomial(mean=5.0, dispersion=1e14), 3.0, negative_binomial(3, 5, 1e14)),
    (te.NegativeBinomial(mean=1e7, dispersion=1e7), 1e7, negative_binomial(1e7, 1e7, 1e7)),
    (te.NegativeBinomial(mean=5.0, dispersion=1e-6), 300.0, negative_binomial(300, 5, 1e-6)),
    (te.StudentT(df=1e12, loc=0.0, scale=1.0), 2.0, student(2, 1e12)),
    (te.StudentT(df=0.01, loc=0.0, scale=1.0), 1e30, student(1e30, 0.01)),
    *(
        (te.VonMisesFisher(loc=POLE, concentration=k), POLE, at_the_pole(k, 1024))
        for k in (1e-3, 500, 1e5)
    ),
]


@pytest.mark.parametrize(("model", "x", "expected"), LARGE, ids=lambda v: type(v).__name__)
def test_float32_is_right_at_extreme_shapes(model, x, expected):
    score = model(torch.tensor(x))
    assert score.item() == approx(float(expected), rel=2e-6, abs=1e-5)
    assert all(part.isfinite().all() for part in torch.autograd.grad(score, free(model)))


@pytest.mark.parametrize(
    ("model", "oracle"),
    [
        (te.Gamma(concentration=0.01, rate=2.0, dtype=torch.float64), stats.gamma(0.01, 0, 0.5)),
        (
            te.Beta(concentration1=0.02, concentration0=3.0, dtype=torch.float64),
            stats.beta(0.02, 3),
        ),
        (te.Weibull(scale=1.0, concentration=0.05, dtype=torch.float64), stats.weibull_min(0.05)),
        (te.StudentT(df=0.1, loc=0.0, scale=1.0, dtype=torch.float64), stats.t(0.1)),
        (te.VonMises(loc=0.0, concentration=1e-6), stats.uniform(-np.pi, 2 * np.pi)),
        (te.VonMises(loc=0.0, concentration=1e6), stats.norm(0, 1e-3)),
    ],
    ids=lambda v: type(v).__name__,
)
def test_samplers_follow_extreme_shapes(model, oracle):
    x = model.sample(5000)
    assert stats.kstest(x[:, 0], oracle.cdf).pvalue > 1e-3
    assert model(x).isfinite().all()


@pytest.mark.parametrize("train", TRAINERS.values(), ids=TRAINERS)
def test_a_student_t_finds_its_scale_and_df(train):
    x = te.StudentT(df=3.0, loc=0.0, scale=1.0, dtype=torch.float64).sample(3000)
    model = te.StudentT()
    assert train(model, x).converged
    found = model.df.item(), model.loc.item(), model.scale.item()
    assert found == approx(stats.t.fit(x[:, 0]), abs=0.01)


@pytest.mark.parametrize("train", [te.em, te.mle])
def test_light_tails_reach_the_limiting_family(train):
    x = torch.rand(500, dtype=torch.float64)
    counts = te.Binomial(total_count=10, probs=0.5).sample(500).double()
    for wide, limit, data in (
        (te.StudentT, te.Normal, x),
        (te.NegativeBinomial, te.Poisson, counts),
    ):
        with pytest.warns(te.FitWarning, match="infinity"):
            fit = train(wide(), data)
        assert fit.converged and fit.n_iter < 200
        assert fit.log_likelihood.item() == approx(
            te.em(limit(), data).log_likelihood.item(), abs=0.01
        )


def test_normalised_embeddings_of_1024_dimensions():
    truth = te.VonMisesFisher(loc=torch.randn(3, 1024), concentration=[300.0, 1000.0, 20000.0])
    model = te.Mixture(te.VonMisesFisher(n_features=1024), 3)
    assert te.em(model, truth.sample(700).flatten(0, 1)).converged
    assert sorted(model.components.concentration.tolist()) == approx([300, 1000, 20000], 0.03)


TAILS = [
    (te.Gamma(concentration=0.05, rate=2.0), stats.gamma(0.05, 0, 0.5)),
    (te.Gamma(concentration=3000.0, rate=2.0), stats.gamma(3000, 0, 0.5)),
    (te.Beta(concentration1=0.3, concentration0=40.0), stats.beta(0.3, 40)),
    (te.StudentT(df=0.7, loc=1.0, scale=2.0), stats.t(0.7, 1, 2)),
    (te.StudentT(df=300.0, loc=1.0, scale=2.0), stats.t(300, 1, 2)),
    (te.Poisson(rate=30.0), stats.poisson(30)),
    (te.Binomial(total_count=200, probs=0.3), stats.binom(200, 0.3)),
    (te.NegativeBinomial(mean=40.0, dispersion=10.0), stats.nbinom(10, 0.2)),
    (te.Geometric(probs=0.1), stats.geom(0.1, -1)),
    (te.Exponential(rate=2.0), stats.expon(0, 0.5)),
    (te.Laplace(loc=1.0, scale=2.0), stats.laplace(1, 2)),
    (te.LogNormal(loc=1.0, scale=2.0), stats.lognorm(2, 0, np.e)),
    (te.from_torch(distributions.Cauchy, loc=1.0, scale=2.0), stats.cauchy(1, 2)),
]


@pytest.mark.parametrize(("model", "oracle"), TAILS, ids=lambda v: type(v).__name__)
def test_censored_rows_score_the_tails(model, oracle):
    x = oracle.ppf([1e-7, 0.01, 0.3, 0.5, 0.8, 0.999, 1 - 1e-7])
    for kind, expected in (("left", oracle.logcdf(x)), ("right", oracle.logsf(x))):
        scores = te.Censored(model, kind, dtype=torch.float64)(np.stack([x, 0 * x], 1))
        np.testing.assert_allclose(scores.detach(), expected, 1e-6, 1e-8)
        assert all(part.isfinite().all() for part in torch.autograd.grad(scores.sum(), free(model)))


SHAPES = [0.5, 1.0, 3.0]
COLUMN = [[shape] for shape in SHAPES]
ENDS = {
    "gamma": (lambda a: te.Gamma(concentration=a, rate=2.0), lambda a: stats.gamma(a, 0, 0.5), 0),
    "weibull": (
        lambda a: te.Weibull(concentration=a, scale=2.0),
        lambda a: stats.weibull_min(a, 0, 2),
        0,
    ),
    "beta at 0": (
        lambda a: te.Beta(concentration1=a, concentration0=3.0),
        lambda a: stats.beta(a, 3),
        0,
    ),
    "beta at 1": (
        lambda a: te.Beta(concentration1=3.0, concentration0=a),
        lambda a: stats.beta(3, a),
        1,
    ),
}


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize("n", [3, 20_000])
@pytest.mark.parametrize("name", ENDS)
def test_an_end_of_the_support_scores_its_limit(name, n, backend):
    build, oracle, end = ENDS[name]
    x = torch.rand(n, 1).clamp_min(1e-3)
    x[-1], x[0] = end, -1.0
    expected = oracle(SHAPES).logpdf(x.double())
    assert expected[-1, 0] == np.inf and np.isfinite(expected[-1, 1])
    np.testing.assert_allclose(build(COLUMN)(x, backend=backend).detach(), expected, 1e-5, 1e-5)
    mixture = te.Mixture(build(COLUMN[1:]), weights=[0.3, 0.7])
    scores = mixture(x, backend=backend)[1:]
    np.testing.assert_allclose(
        scores.detach(), np.log(np.exp(expected[1:, 1:]) @ [0.3, 0.7]), 0, 1e-4
    )
    assert mixture.posterior(x[1:], backend=backend)[-1].tolist() == [1, 0]
    assert all(part.isfinite().all() for part in torch.autograd.grad(scores.sum(), free(mixture)))


def test_a_dirichlet_scores_a_zero_entry():
    scores = te.Dirichlet(concentration=[[shape, 2.0, 3.0] for shape in SHAPES])([0.0, 0.4, 0.6])
    assert scores.tolist() == approx(
        [np.inf, stats.dirichlet([1, 2, 3]).logpdf([0, 0.4, 0.6]), -np.inf]
    )


@pytest.mark.parametrize(
    ("model", "oracle", "x"),
    [
        (te.Exponential(rate=2.0), stats.expon(0, 0.5).logpdf, [0.0]),
        (te.Uniform(low=1.0, high=3.0), stats.uniform(1, 2).logpdf, [1.0, 3.0]),
        (te.LogNormal(loc=0.0, scale=1.0), stats.lognorm(1).logpdf, [0.0]),
        (te.Poisson(rate=0.0), stats.poisson(0).logpmf, [0, 1]),
        (te.NegativeBinomial(mean=0.0, dispersion=2.0), stats.nbinom(2, 1).logpmf, [0, 1]),
        (te.Geometric(probs=1.0), stats.geom(1, -1).logpmf, [0, 1]),
        (te.Binomial(total_count=3, probs=1.0), stats.binom(3, 1).logpmf, [0, 3]),
    ],
    ids=lambda v: type(v).__name__,
)
def test_other_ends_match_scipy(model, oracle, x):
    assert model(x).tolist() == approx(oracle(x).tolist(), abs=1e-6)


@pytest.mark.parametrize("n", [200, 40_000])
@pytest.mark.parametrize("name", ENDS)
def test_a_fit_takes_an_end_only_under_a_shape_frozen_at_one(name, n):
    build, oracle, end = ENDS[name]
    x = oracle(1).rvs(n, random_state=0)
    x[7] = end
    model = build(1.0)
    shape = dict(model.shapes)[end]
    for refused in (model, build(0.5).freeze(shape)):
        with pytest.raises(ValueError, match=r"row 7.*frozen at 1"):
            te.mle(refused, x)
    # An exponential, of the values or of a logarithm.
    waits = {"beta at 0": -np.log1p(-x * (x < 1)), "beta at 1": -np.log(x + (x == 0))}.get(name, x)
    best = -n * (1 + np.log(waits.mean())) + waits.sum() * ("beta" in name)
    for train in (te.mle, *[te.em] * (name != "weibull")):
        assert train(build(1.0).freeze(shape), x).log_likelihood.item() == approx(best, abs=0.01)
    erlangs = te.Mixture(build(COLUMN[1:]).freeze(shape))
    fit = te.GEMTrainer(erlangs).fit(x, max_iter=5, tol=0)
    assert fit.log_likelihood.item() == approx(erlangs(x).sum().item())


def test_a_mixture_keeps_an_infinite_density():
    mixture = te.Mixture(te.Gamma(concentration=COLUMN, rate=1.0))
    assert mixture(0.0) == np.inf and mixture.posterior(0.0).tolist() == [1, 0, 0]


def test_trials_for_each_row_are_not_one_wide_row():
    trials, successes = np.array([9, 20, 14]), np.array([2, 9, 3])
    for model in (
        te.Binomial(total_count=trials),
        te.from_torch(distributions.Binomial, total_count=trials),
        te.Normal(covariance=trials, covariance_type="diag").freeze("covariance"),
    ):
        for x in (successes, successes.tolist()):
            with pytest.raises(ValueError, match=r"one row.*Multinomial"):
                te.mle(model, x)
    fit = te.em(te.Multinomial(n_features=2), np.stack([successes, trials - successes], 1))
    assert fit.log_likelihood.item() == approx(stats.binom(trials, 14 / 43).logpmf(successes).sum())
