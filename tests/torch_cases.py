"""Each class of `torch.distributions`, with values to draw from and a density from SciPy."""

from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import optimize, special, stats
from torch import distributions as td


class Case(NamedTuple):
    """`near` and `far` are two sets of fitted arguments. `powers` are those of the data's units."""

    oracle: Any
    near: dict
    far: dict
    powers: dict | None = None
    shifts: tuple = ()
    constants: dict = {}  # noqa: RUF012
    size: dict = {}  # noqa: RUF012

    def in_units(self, values, unit=1.0, shift=0.0):
        powers = self.powers or {}
        return {
            name: np.asarray(value, float) * unit ** powers.get(name, 0)
            + shift * (name in self.shifts)
            for name, value in values.items()
        }


def instance(name, values):
    case = CASES[name]
    arguments = {k: torch.tensor(v, dtype=torch.float64) for k, v in values.items()}
    constants = {
        k: torch.tensor(v).double() if isinstance(v, float) else v
        for k, v in case.constants.items()
    }
    return getattr(td, name)(**arguments, **constants)


def draws(name, values, n):
    return instance(name, values).sample((n,)).double().reshape(n, -1).numpy()


def of(law, *names):
    """A log-density of rows, from a function of the arguments to a frozen SciPy distribution."""

    def score(x, **values):
        frozen = law(*(values[name] for name in names))
        method = frozen.logpmf if hasattr(frozen, "logpmf") else frozen.logpdf
        return method(x[:, 0] if x.shape[1] == 1 else x)

    return score


def located(law, **shapes):
    near, far = {"loc": 1.0, "scale": 2.0}, {"loc": 30.0, "scale": 0.7}
    oracle = of(law, *shapes, "loc", "scale")
    return Case(oracle, shapes | near, shapes | far, {"loc": 1, "scale": 1}, ("loc",))


def concrete(x, probs, temperature=0.7):
    k, terms = x.shape[1], np.log(probs) - temperature * np.log(x)
    constant = special.gammaln(k) + (k - 1) * np.log(temperature)
    return constant + (terms - np.log(x)).sum(1) - k * special.logsumexp(terms, 1)


def logistic_normal(x, loc, scale):
    left = x[:, ::-1].cumsum(1)[:, ::-1]
    z = x[:, :-1] / left[:, :-1]
    y = special.logit(z) + np.log(np.arange(x.shape[1] - 1, 0, -1))
    return (stats.norm(loc, scale).logpdf(y) - np.log(z * (1 - z) * left[:, :-1])).sum(1)


def lkj(x, concentration):
    """Of side 2, where the correlation is a beta variable."""
    return stats.beta(concentration, concentration, -1, 2).logpdf(x[:, 2])


def kumaraswamy(x, concentration1, concentration0):
    a, x = concentration1, x[:, 0]
    return stats.beta(1, concentration0).logpdf(x**a) + np.log(a) + (a - 1) * np.log(x)


def continuous_bernoulli(x, probs):
    rate = special.logit(probs)
    return stats.truncexpon(abs(rate), 0, 1 / abs(rate)).logpdf(
        1 - x[:, 0] if rate > 0 else x[:, 0]
    )


def wishart(x, df, scale_tril):
    return stats.wishart(float(df), scale_tril @ scale_tril.T).logpdf(x.reshape(-1, 2, 2).T)


def one_hot(x, probs):
    return x @ np.log(probs)


SHAPES = (
    {"concentration1": 2.0, "concentration0": 9.0},
    {"concentration1": 12.0, "concentration0": 1.5},
)
CHANCES = {"probs": 0.2}, {"probs": 0.9}
TABLES = {"probs": [0.7, 0.2, 0.1]}, {"probs": [0.05, 0.15, 0.8]}
GAMMAS = {"concentration": 3.0, "rate": 2.0}, {"concentration": 40.0, "rate": 0.5}
SCALES = {"scale": 2.0}, {"scale": 90.0}
TRIL, THREE = [[1.0, 0.0], [1.5, 0.4]], {"n_features": 3}
CASES = {
    "Bernoulli": Case(of(stats.bernoulli, "probs"), *CHANCES),
    "Beta": Case(of(stats.beta, "concentration1", "concentration0"), *SHAPES),
    "Binomial": Case(
        of(lambda p: stats.binom(20, p), "probs"), *CHANCES, constants={"total_count": 20}
    ),
    "Categorical": Case(
        lambda x, probs: np.log(probs)[x[:, 0].astype(int)], *TABLES, size={"probs": [1 / 3] * 3}
    ),
    "Cauchy": located(stats.cauchy),
    "Chi2": Case(of(stats.chi2, "df"), {"df": 3.0}, {"df": 50.0}),
    "ContinuousBernoulli": Case(continuous_bernoulli, {"probs": 0.01}, {"probs": 0.999}),
    "Dirichlet": Case(
        lambda x, concentration: stats.dirichlet(concentration).logpdf(x.T),
        {"concentration": [2.0, 5.0, 0.8]},
        {"concentration": [30.0, 3.0, 20.0]},
        size=THREE,
    ),
    "Exponential": Case(
        of(lambda rate: stats.expon(0, 1 / rate), "rate"),
        {"rate": 2.0},
        {"rate": 0.03},
        {"rate": -1},
    ),
    "FisherSnedecor": Case(
        of(stats.f, "df1", "df2"), {"df1": 2.5, "df2": 6.0}, {"df1": 90.0, "df2": 70.0}
    ),
    "Gamma": Case(
        of(lambda a, rate: stats.gamma(a, 0, 1 / rate), "concentration", "rate"),
        *GAMMAS,
        {"rate": -1},
    ),
    "GeneralizedPareto": located(stats.genpareto, concentration=0.25),
    "Geometric": Case(of(lambda p: stats.geom(p, -1), "probs"), {"probs": 0.6}, {"probs": 0.02}),
    "Gumbel": located(stats.gumbel_r),
    "HalfCauchy": Case(of(lambda s: stats.halfcauchy(0, s), "scale"), *SCALES, {"scale": 1}),
    "HalfNormal": Case(of(lambda s: stats.halfnorm(0, s), "scale"), *SCALES, {"scale": 1}),
    "InverseGamma": Case(
        of(lambda a, rate: stats.invgamma(a, 0, rate), "concentration", "rate"),
        *GAMMAS,
        {"rate": 1},
    ),
    "Kumaraswamy": Case(kumaraswamy, *SHAPES),
    "LKJCholesky": Case(lkj, {"concentration": 0.9}, {"concentration": 60.0}, constants={"dim": 2}),
    "Laplace": located(stats.laplace),
    "LogNormal": located(lambda loc, scale: stats.lognorm(scale, 0, np.exp(loc)))._replace(
        powers=None, shifts=()
    ),
    "LogisticNormal": Case(
        logistic_normal,
        {"loc": [1.0, -1.0], "scale": [0.5, 0.8]},
        {"loc": [-2.0, 1.0], "scale": [0.3, 0.4]},
        size=THREE,
    ),
    "LowRankMultivariateNormal": Case(
        of(
            lambda loc, w, diag: stats.multivariate_normal(loc, w @ w.T + np.diag(diag)),
            *("loc", "cov_factor", "cov_diag"),
        ),
        {"loc": [0.0, 1.0, 2.0], "cov_factor": [[1.0], [2.0], [-1.0]], "cov_diag": [1.0, 2.0, 0.5]},
        {"loc": [9.0, 1.0, 20.0], "cov_factor": [[1.0], [1.0], [1.0]], "cov_diag": [1.0, 1.0, 1.0]},
        {"loc": 1, "cov_factor": 1, "cov_diag": 2},
        ("loc",),
        size={"cov_factor": [[1.0]] * 3},
    ),
    "Multinomial": Case(
        of(lambda p: stats.multinomial(9, p), "probs"),
        *TABLES,
        constants={"total_count": 9},
        size=THREE,
    ),
    "MultivariateNormal": Case(
        of(lambda loc, tril: stats.multivariate_normal(loc, tril @ tril.T), "loc", "scale_tril"),
        {"loc": [0.0, 1.0], "scale_tril": TRIL},
        {"loc": [9.0, -9.0], "scale_tril": np.eye(2)},
        {"loc": 1, "scale_tril": 1},
        ("loc",),
        size={"n_features": 2},
    ),
    "NegativeBinomial": Case(
        of(lambda r, p: stats.nbinom(r, 1 - p), "total_count", "probs"),
        {"total_count": 3.0, "probs": 0.6},
        {"total_count": 20.0, "probs": 0.9},
    ),
    "Normal": located(stats.norm),
    "OneHotCategorical": Case(one_hot, *TABLES, size=THREE),
    "OneHotCategoricalStraightThrough": Case(one_hot, *TABLES, size=THREE),
    "Pareto": Case(
        of(lambda scale, alpha: stats.pareto(alpha, 0, scale), "scale", "alpha"),
        {"scale": 2.0, "alpha": 1.5},
        {"scale": 15.0, "alpha": 3.0},
        {"scale": 1},
    ),
    "Poisson": Case(of(stats.poisson, "rate"), {"rate": 3.0}, {"rate": 4000.0}),
    "RelaxedBernoulli": Case(
        lambda x, probs: concrete(np.hstack([x, 1 - x]), np.array([probs, 1 - probs])),
        {"probs": 0.05},
        {"probs": 0.95},
        constants={"temperature": 0.7},
    ),
    "RelaxedOneHotCategorical": Case(concrete, *TABLES, constants={"temperature": 0.7}, size=THREE),
    "StudentT": located(stats.t, df=3.0),
    "Uniform": Case(
        of(lambda low, high: stats.uniform(low, high - low), "low", "high"),
        {"low": -1.0, "high": 6.0},
        {"low": 4.0, "high": 9.0},
        {"low": 1, "high": 1},
        ("low", "high"),
    ),
    "VonMises": Case(
        of(lambda loc, kappa: stats.vonmises(kappa, loc), "loc", "concentration"),
        {"loc": 3.0, "concentration": 4.0},
        {"loc": 0.5, "concentration": 9.0},
    ),
    "Weibull": Case(
        of(lambda scale, c: stats.weibull_min(c, 0, scale), "scale", "concentration"),
        {"scale": 2.0, "concentration": 0.8},
        {"scale": 50.0, "concentration": 6.0},
        {"scale": 1},
    ),
    "Wishart": Case(
        wishart,
        {"df": 5.0, "scale_tril": TRIL},
        {"df": 60.0, "scale_tril": np.eye(2)},
        {"scale_tril": 0.5},
        size={"n_features": 4},
    ),
}


def maximum(name, x, values):
    """Of SciPy's density, by Nelder and Mead from the true values, with any edges on the data."""
    edges = {
        "Pareto": {"scale": x.min()},
        "GeneralizedPareto": {"loc": x.min()},
        "Uniform": {"low": x.min(), "high": np.nextafter(x.max() + 1e-14 * np.ptp(x), np.inf)},
    }.get(name, {})
    free = {k: v for k, v in values.items() if k not in edges}
    cuts = np.cumsum([v.size for v in free.values()], dtype=int)

    def loss(steps):
        trial = dict(edges)
        for (k, v), step in zip(free.items(), np.split(steps, cuts[:-1])):
            step = step.reshape(v.shape)
            trial[k] = v + step * x.std() if k in CASES[name].shifts else v * np.exp(step)
            trial[k] = trial[k] / trial[k].sum() if k == "probs" and v.ndim else trial[k]
        with np.errstate(all="ignore"):
            return np.nan_to_num(-CASES[name].oracle(x, **trial).sum(), nan=np.inf)

    if not free:
        return -loss(np.zeros(0))
    simplex = 0.05 * np.eye(cuts[-1] + 1, cuts[-1])
    options = {"initial_simplex": simplex, "fatol": 1e-4, "xatol": 1.0, "adaptive": cuts[-1] > 2}
    return -optimize.minimize(loss, simplex[-1], method="Nelder-Mead", options=options).fun
