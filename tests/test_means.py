"""`expectation` and `impute` give means, beside SciPy."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from scipy import integrate, special, stats
from torch import distributions as td
from torch import nn
from zoo import free

import torchem as te

approx = pytest.approx
WIDE = {"dtype": torch.float64}
EXP, SIGMOID, LOG = td.ExpTransform(), td.SigmoidTransform(), td.ExpTransform().inv
MEAN = np.array([0.5, -1.0, 0.2])
FULL = np.array([[1.0, 0.6, -0.3], [0.6, 2.0, 0.4], [-0.3, 0.4, 0.8]])


def power(exponent):
    return td.PowerTransform(torch.tensor(exponent, **WIDE))


def softplus(y):
    return np.logaddexp(0, y)


def integral(f, law):
    """Between quantiles, so that no scale is missed."""
    cuts = np.unique([*law.ppf([0, 1e-9, 0.01, 0.5, 0.99, 1 - 1e-9, 1]), max(0, law.ppf(0))])
    pieces = (integrate.quad(lambda y: f(y) * law.pdf(y), *ab, epsabs=0) for ab in pairwise(cuts))
    return sum(piece[0] for piece in pieces)


FAMILIES = [
    (te.LogNormal(loc=0.3, scale=2.0), stats.lognorm(2, 0, np.exp(0.3))),
    (te.StudentT(df=1.5, loc=2.0, scale=3.0), stats.t(1.5, 2, 3)),
    (te.Exponential(rate=4.0), stats.expon(0, 0.25)),
    (te.Gamma(concentration=0.3, rate=4.0), stats.gamma(0.3, 0, 0.25)),
    (te.Weibull(concentration=0.4, scale=3.0), stats.weibull_min(0.4, 0, 3)),
    (te.Beta(concentration1=2.0, concentration0=5.0), stats.beta(2, 5)),
    (te.Laplace(loc=2.0, scale=5.0), stats.laplace(2, 5)),
    (te.Uniform(low=1.0, high=4.0), stats.uniform(1, 3)),
    (te.Dirichlet(concentration=[1.0, 2.0, 5.0]), stats.dirichlet([1, 2, 5])),
    (te.Bernoulli(probs=0.3), stats.bernoulli(0.3)),
    (te.Binomial(total_count=9, probs=0.3), stats.binom(9, 0.3)),
    (te.Multinomial(total_count=9, probs=[0.3, 0.7]), stats.multinomial(9, [0.3, 0.7])),
    (te.Poisson(rate=3.5), stats.poisson(3.5)),
    (te.Geometric(probs=0.2), stats.geom(0.2, -1)),
    (te.NegativeBinomial(mean=40.0, dispersion=10.0), stats.nbinom(10, 0.2)),
]


@pytest.mark.parametrize(("model", "oracle"), FAMILIES, ids=lambda v: type(v).__name__)
def test_a_family_expects_its_mean(model, oracle):
    assert model.expectation().tolist() == approx(np.ravel(oracle.mean()), rel=1e-6)


def test_angles_and_directions_expect_the_mean_vector():
    angles = te.Mixture(te.VonMises(loc=[[3.0], [-2.9]], concentration=[[9.0], [2.0]]))
    draws = angles.sample(100_000)
    assert angles.expectation().item() == approx(stats.circmean(draws, np.pi, -np.pi), abs=0.01)
    draws = stats.vonmises_fisher([0.0, 0.6, 0.8], 2.0).rvs(100_000, random_state=0)
    directions = te.VonMisesFisher(loc=[0.0, 0.6, 0.8], concentration=2.0)
    assert directions.expectation().tolist() == approx(draws.mean(0), abs=0.01)


def wrapped_angle(loc, concentration):
    return te.from_torch(td.VonMises, loc=loc, concentration=concentration)


def wrapped_category(probs):
    return te.from_torch(td.Categorical, probs=probs)


def circular_mean(laws, points=()):
    """Of a mixture with equal weights."""
    vectors = [law.expect(np.cos) + 1j * law.expect(np.sin) for law in laws]
    return np.angle(sum(vectors) + np.exp(1j * np.array(points)).sum())


@pytest.mark.parametrize("angle", [te.VonMises, wrapped_angle])
def test_listed_angles_expect_their_circular_mean(angle):
    laws = [stats.vonmises(9, 3.0), stats.vonmises(2, -3.0), stats.uniform(-3, 5)]
    listed = [te.VonMises(loc=3.0, concentration=9.0), angle(loc=-3.0, concentration=2.0)]
    expected = circular_mean(laws[:2])
    for components in (listed, angle(loc=[[3.0], [-3.0]], concentration=[[9.0], [2.0]])):
        assert te.Mixture(components).expectation().item() == approx(expected, abs=1e-5)
    noisy = te.Mixture([*listed, te.Uniform(low=-3.0, high=2.0), te.PointMass(value=1.0)])
    expected = circular_mean(laws, [1.0])
    assert noisy.expectation().item() == approx(expected, abs=1e-5)


# The components' modes are 0 and 2, and the mixture's is 3.
TABLES = [[0.5, 0.05, 0.05, 0.4], [0.05, 0.05, 0.5, 0.4]]


@pytest.mark.parametrize("category", [te.Categorical, wrapped_category])
def test_listed_categories_expect_the_most_probable(category):
    first, second = te.Categorical(probs=TABLES[0]), category(probs=TABLES[1])
    for components, weights, expected in (
        (category(probs=np.array(TABLES)[:, None]), [0.5, 0.5], 3),
        ([first, second], [0.5, 0.5], 3),
        ([category(probs=[0.4, 0.6]), second], [0.3, 0.7], 2),
        ([second, te.PointMass()], [0.8, 0.2], 2),
        ([second, te.PointMass()], [0.68, 0.32], 0),
        ([second, te.PointMass(value=-9.0)], [0.6, 0.4], -9),
        # Beside counts it is a number, and gets its mean.
        ([second, te.Poisson(rate=7.0)], [0.5, 0.5], (2.25 + 7) / 2),
    ):
        assert te.Mixture(components, weights=weights).expectation().item() == approx(expected)


def test_a_list_of_mixed_columns_imputes_as_a_batch_does():
    loc, mean, probs = torch.randn(3, 2) + 3, torch.randn(3, 1), torch.randn(3, 1, 5).softmax(-1)

    def table(k):
        parts = [
            te.VonMises(loc=loc[k], concentration=2.0),
            te.Categorical(probs=probs[k]),
            te.Normal(mean=mean[k], covariance=1.0),
        ]
        return te.Product(parts, columns=[[3, 0], [2], [1]])

    batch = te.Mixture(table(slice(3)), weights=[0.25, 0.25, 0.5])
    x = batch.sample(60).masked_fill(torch.rand(60, 4) < 0.5, torch.nan)
    for listed in (
        te.Mixture([table(k) for k in range(3)], weights=[0.25, 0.25, 0.5]),
        te.Mixture([te.Mixture(table(slice(2))), table(2)]),
    ):
        torch.testing.assert_close(listed.impute(x), batch.impute(x))
        torch.testing.assert_close(listed.replicas(2).impute(x)[:, 1], batch.impute(x))
        gradients = torch.autograd.grad(listed.impute(x).sum(), free(listed))
        assert all(gradient.isfinite().all() for gradient in gradients)
    chains = te.HMM([table(k) for k in range(3)]), te.HMM(table(slice(3)))
    torch.testing.assert_close(*(chain.impute(x) for chain in chains))


def test_a_censored_model_expects_an_exact_value():
    assert te.Censored(te.Exponential(rate=0.5)).expectation().tolist() == approx([2, 1])
    both = te.Product([te.Censored(te.Exponential(rate=0.5), "interval"), te.Poisson(rate=3.0)])
    filled = both.impute([[1.0, np.inf, np.nan], [np.nan, np.nan, 7.0]])
    np.testing.assert_allclose(filled.detach(), [[1, np.inf, 3], [2, 2, 7]], 1e-6)


def normal(mean, deviation):
    return te.Normal(mean=mean, covariance=deviation**2, **WIDE)


def gamma(a, rate):
    return te.Gamma(concentration=a, rate=rate, **WIDE)


TRANSFORMED = {
    "sigmoid": (normal(1.0, 2.0), SIGMOID, integral(special.expit, stats.norm(1, 2))),
    "a step": (normal(3e3, 1e4), SIGMOID, stats.norm.cdf(0.3)),
    "a far tail": (normal(-60.0, 3.0), SIGMOID, np.exp(-55.5)),
    "narrow": (normal(1.0, 1e-9), td.TanhTransform(), np.tanh(1)),
    "scaled": (
        normal(1.0, 2.0),
        [td.AffineTransform(1.0, -0.5), EXP, td.AffineTransform(3.0, -2.0).inv],
        (3 - np.e) / 2,
    ),
    "nested": (te.LogNormal(loc=1.0, scale=3.0, **WIDE), power(-2.0), np.exp(16)),
    "student": (
        te.StudentT(df=3.0, loc=1.0, scale=2.0, **WIDE),
        td.SoftplusTransform(),
        integral(softplus, stats.t(3, 1, 2)),
    ),
    "inverse gamma": (gamma(1.01, 2.0), power(-1.0), 200.0),
    "log gamma": (gamma(0.02, 1e-9), LOG, special.digamma(0.02) + np.log(1e9)),
    "exp gamma": (gamma(3.0, 1.01), EXP, 101.0**3),
    "pareto": (te.Exponential(rate=1.5, **WIDE), EXP, 3.0),
    "log beta": (
        te.Beta(concentration1=2.0, concentration0=3.0, **WIDE),
        LOG,
        special.digamma(2) - special.digamma(5),
    ),
    "weibull": (te.Weibull(scale=2.0, concentration=0.5, **WIDE), power(2.0), 96.0),
    "laplace": (te.Laplace(loc=1.0, scale=0.5, **WIDE), EXP, np.e / 0.75),
    "poisson": (te.Poisson(rate=50.0, **WIDE), EXP, np.exp(50 * (np.e - 1))),
    "binomial": (
        te.Binomial(total_count=9, probs=0.3, **WIDE),
        SIGMOID,
        stats.binom(9, 0.3).expect(special.expit),
    ),
    "a list": (
        te.Mixture(
            [te.PointMass(), te.Uniform(low=0.0, high=2.0), normal(0.0, 1.0)],
            weights=[0.25, 0.25, 0.5],
            **WIDE,
        ),
        EXP,
        0.25 + np.expm1(2) / 8 + np.exp(0.5) / 2,
    ),
}


@pytest.mark.parametrize("name", TRANSFORMED)
def test_a_transformed_model_expects_its_mean(name):
    base, transform, expected = TRANSFORMED[name]
    model = te.Transformed(base, transform)
    mean = model.expectation()
    assert mean.item() == approx(expected, rel=2e-7, abs=0)
    for parameter, gradient in zip(free(model), torch.autograd.grad(mean, free(model))):
        with torch.no_grad():
            moved = []
            for step in (1e-6, -2e-6, 1e-6):
                parameter.view(-1)[0] += step
                moved.append(model.expectation().item())
        slope = (moved[0] - moved[1]) / 2e-6
        assert gradient.view(-1)[0].item() == approx(slope, rel=1e-3, abs=1e-6 * abs(expected))


@pytest.mark.parametrize(
    ("base", "transform", "expected"),
    [
        (te.StudentT(df=1e6, loc=0.0, scale=1.0), EXP, np.inf),
        (te.StudentT(df=1.0, loc=0.0, scale=1.0), td.SoftplusTransform(), np.inf),
        (te.Exponential(rate=1.0), EXP, np.inf),
        (te.Exponential(rate=0.9), [EXP, td.AffineTransform(0.0, -1.0)], -np.inf),
        (te.Gamma(concentration=1.0, rate=2.0), power(-1.0), np.inf),
        (te.Geometric(probs=0.5), EXP, np.inf),
    ],
)
def test_a_tail_that_diverges_gives_an_infinite_mean(base, transform, expected):
    assert te.Transformed(base, transform).expectation().item() == expected


def test_a_mean_that_does_not_exist_is_an_error():
    heavy = te.Transformed(te.Exponential(rate=0.5), EXP)
    mirrored = te.Transformed(te.Exponential(rate=0.5), [EXP, td.AffineTransform(0.0, -1.0)])
    with pytest.raises(ValueError, match="no mean"):
        te.Transformed(te.Mixture([heavy, mirrored]), Odd()).expectation()
    with pytest.raises(ValueError, match="no mean"):
        te.Transformed(te.StudentT(df=2.0, loc=0.0, scale=1.0), Odd()).expectation()
    with pytest.raises(NotImplementedError, match="VonMises"):
        te.Transformed(te.VonMises(), EXP).expectation()
    with pytest.raises(ValueError, match="whole or not at all"):
        te.Dirichlet(n_features=3).impute([0.9, np.nan, np.nan])


class Odd(td.Transform):
    """sinh, which has no `sign`."""

    domain = codomain = td.constraints.real
    bijective = True

    def _call(self, x):
        return x.sinh()

    def _inverse(self, y):
        return y.asinh()

    def log_abs_det_jacobian(self, x, y):
        return x.cosh().log()


@pytest.mark.parametrize("df", [np.inf, 5.0])
@pytest.mark.parametrize(
    ("transform", "f", "inverse"), [(EXP, np.exp, np.log), (SIGMOID, special.expit, special.logit)]
)
def test_imputation_conditions_a_transformed_mixture(transform, f, inverse, df):
    means, weights = np.stack([MEAN, -MEAN]), [0.3, 0.7]
    if df < np.inf:
        components = te.StudentT(df=df, loc=means, scale_matrix=FULL)
    else:
        components = te.Normal(mean=means, covariance=FULL)
    model = te.Transformed(te.Mixture(components, weights=weights), transform)
    x = np.array([[0.7, np.nan, 0.2], [np.nan, np.nan, 0.4], [0.1, 0.2, 0.3]])
    found = model.impute(x).detach().numpy()
    assert (found[x == x] == x[x == x]).all()
    for row, kept in ((0, [0, 1, 2]), (1, [1, 2])):
        grid = np.linspace(-25, 25, 20_001) if df == np.inf else np.sinh(np.linspace(-6, 6, 20_001))
        y = np.tile(inverse(x[row]), (len(grid), 1))
        y[:, 1] = grid
        laws = (stats.multivariate_t(m[kept], FULL[kept][:, kept], df) for m in means)
        density = sum(w * law.pdf(y[:, kept]) for w, law in zip(weights, laws)) * np.gradient(grid)
        infinite = df < np.inf and f is np.exp
        assert found[row, 1] == approx(
            np.inf if infinite else np.average(f(grid), 0, density), 1e-6
        )


def test_a_mixture_of_log_normal_regressions_predicts_the_mean():
    experts = te.Mixture(te.LogNormal(loc=nn.Linear(2, 1)), 2, logits=nn.Linear(2, 2)).double()
    given = torch.randn(5, 2, **WIDE)
    gate = experts.to_torch(given).mixture_distribution.probs
    logs = experts.components.base.to_torch(given)
    expected = (gate[..., None] * (logs.mean + logs.variance / 2).exp()).sum(1)
    torch.testing.assert_close(experts.expectation(given), expected)


def test_each_column_of_a_product_has_its_own_transform():
    base = te.Product(
        [
            gamma(2.0, 1.0),
            te.Weibull(scale=nn.Sequential(nn.Linear(1, 1), nn.Softplus()), concentration=1.0),
        ],
        columns=[[1], [0]],
    ).double()
    model = te.Transformed(
        base, [td.AffineTransform(0.0, torch.tensor([2.0, 3.0])), power([2.0, 3.0])]
    )
    given = torch.randn(70, 1, **WIDE)
    scale = base.parts[1].scale(given)
    expected = torch.cat([2 * (2 * scale) ** 2, 0 * scale + 27 * 24], 1)
    torch.testing.assert_close(model.expectation(given), expected)


def test_a_transform_that_mixes_columns():
    stick = td.StickBreakingTransform()
    model = te.Transformed(te.Normal(mean=MEAN, covariance=FULL), stick)
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    grid = np.stack(np.meshgrid(nodes, nodes, nodes), -1) @ np.linalg.cholesky(FULL).T + MEAN
    expected = np.einsum("ijkd,i,j,k", stick(torch.tensor(grid)), *[weights / weights.sum()] * 3)
    assert model.expectation().tolist() == approx(expected, abs=2e-5)
    assert torch.equal(model.expectation(), model.expectation())


def test_a_student_t_has_a_mean_only_beyond_one_degree_of_freedom():
    model = te.StudentT(df=1.0, loc=[2.0, 3.0], scale=1.0)
    with pytest.raises(ValueError, match="no mean"):
        model.expectation()
    assert model.impute([0.0, np.nan]).tolist() == [0, 3]
