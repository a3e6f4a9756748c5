"""Every family and composition, with known values and a density from SciPy."""

import copy
import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import special, stats
from torch import distributions, nn

import torchem as te

COVARIANCE_TYPES = ["full", "diag", "spherical", "tied", "tied_diag", "tied_spherical"]
WEIGHTS = [0.2, 0.3, 0.5]
MEANS = np.array([[0.0, 0.0], [5.0, 1.0], [1.0, 6.0]])
FULL = np.array([[[1.0, 0.5], [0.5, 2.0]], [[0.7, -0.3], [-0.3, 0.6]], [[1.5, 0.1], [0.1, 0.4]]])
BITS = np.array([[0.9, 0.8, 0.9, 0.2, 0.1, 0.2], [0.1, 0.2, 0.3, 0.8, 0.9, 0.7]])
TABLES = np.array([[[0.7, 0.2, 0.1]] * 4, [[0.1, 0.2, 0.7]] * 4])
RATES = np.array([[2.0, 9.0], [11.0, 3.0]])


def in_shape(full, kind, weights=None):
    """Full covariances `(K, D, D)` reduced to a covariance type."""
    if kind.startswith("tied"):
        full = np.average(full, 0, weights)
    variances = np.diagonal(full, axis1=-2, axis2=-1)
    if kind.endswith("spherical"):
        return variances.mean(-1)
    return variances if kind.endswith("diag") else full


def as_full(covariances, kind, k, d):
    covariances = np.asarray(covariances)
    if kind.endswith("spherical"):
        covariances = covariances[..., None]
    if kind not in ("full", "tied"):
        covariances = covariances[..., None] * np.eye(d)
    return np.broadcast_to(covariances, (k, d, d))


def mixed(weights, parts):
    return lambda *data: special.logsumexp(
        [np.log(w) + f(*data) for w, f in zip(weights, parts)], 0
    )


def normal(mean, covariance):
    return stats.multivariate_normal(mean, covariance).logpdf


def bernoulli(probs):
    return lambda x: stats.bernoulli(probs).logpmf(x).sum(-1)


def poisson(rate):
    return lambda x: stats.poisson(rate).logpmf(x).sum(-1)


def categorical(table):
    return lambda x: np.log(table[np.arange(len(table)), x.astype(int)]).sum(-1)


def gaussian_mixture(kind):
    covariances = in_shape(FULL, kind)
    return (
        lambda: te.GaussianMixture(
            3, 2, kind, weights=WEIGHTS, means=MEANS, covariances=covariances
        ),
        lambda: te.GaussianMixture(3, 2, kind),
        mixed(WEIGHTS, [normal(*pair) for pair in zip(MEANS, as_full(covariances, kind, 3, 2))]),
    )


def single_normal(kind):
    covariance = in_shape(FULL, kind)[0]
    return (
        lambda: te.Normal(mean=MEANS[1], covariance=covariance, covariance_type=kind),
        lambda: te.Normal(n_features=2, covariance_type=kind),
        normal(MEANS[1], as_full(covariance, kind, 1, 2)[0]),
    )


NESTED = np.array([[[0.0], [5.0]], [[30.0], [36.0]]])


class Kind(NamedTuple):
    """The true model, a fresh one, and the true log-density.

    `observe` hides part of a sample. With `inner`, the M-step infers more than the components.
    """

    truth: Any
    fresh: Any
    oracle: Any
    observe: Any = None
    inner: bool = False


def columns(distribution):
    density = getattr(distribution, "logpmf", None) or distribution.logpdf
    return lambda x: np.nansum(density(x), -1)


def pair_of(family, oracle, sizes, inner=False, **values):
    """A mixture of two, whose values have the components on their first axis."""
    parts = [oracle(*(np.asarray(value[k]) for value in values.values())) for k in range(2)]
    values = {name: np.array(value) for name, value in values.items()}
    return Kind(
        lambda: te.Mixture(family(**sizes, **values), weights=[0.4, 0.6]),
        lambda: te.Mixture(family(**sizes), 2),
        mixed([0.4, 0.6], parts),
        inner=inner,
    )


def with_gaps(kind, marginal):
    """`marginal(k, seen)` is component k's log-density of the observed columns."""

    def observe(x):
        drawn = torch.rand(x.shape, generator=torch.Generator().manual_seed(0))
        return x.masked_fill(drawn.to(x.device) < 0.2, torch.nan)

    def part(k):
        def of_row(row):
            return marginal(k, row == row)(row[row == row]) if (row == row).any() else 0.0

        return lambda x: np.array([of_row(row) for row in x])

    return kind._replace(oracle=mixed([0.4, 0.6], [part(0), part(1)]), observe=observe, inner=True)


CENTRES = np.array([[0.0, 0.0, 0.0, 0.0], [7.0, -5.0, 6.0, 3.0]])
LOADINGS = np.array([[[1.5], [1.0], [-1.0], [0.8]], [[-1.0], [1.2], [0.9], [1.0]]])
NOISE = np.array([[0.5, 0.7, 0.6, 0.4], [0.6, 0.5, 0.8, 0.7]])
WIDE = LOADINGS @ LOADINGS.transpose(0, 2, 1) + NOISE[..., None] * np.eye(4)
SLOPES, INTERCEPTS = np.array([[0.8, -0.5], [-0.6, 0.3]]), np.array([3.0, -2.0])


def normals_with_gaps(kind):
    values, sizes = {"covariance": NOISE if kind == "diag" else WIDE}, {}
    if kind == "low_rank":
        values, sizes = {"loadings": LOADINGS, "noise": NOISE}, {"rank": 1}
    sizes |= {"n_features": 4, "covariance_type": kind, "missing": True}
    full = as_full(NOISE, kind, 2, 4) if kind == "diag" else WIDE
    return with_gaps(
        pair_of(te.Normal, lambda *_: None, sizes, mean=CENTRES, **values),
        lambda k, seen: normal(CENTRES[k][seen], full[k][seen][:, seen]),
    )


def students(**sizes):
    return pair_of(
        te.StudentT,
        lambda *values: stats.multivariate_t(*values).logpdf,
        {"n_features": 4, **sizes},
        True,
        loc=2 * CENTRES,
        scale_matrix=WIDE,
        df=[3.0, 4.0],
    )


def linear(slope, intercept):
    slope = np.atleast_2d(slope)
    layer = nn.Linear(*slope.shape[::-1], dtype=torch.float64)
    layer.load_state_dict({"weight": torch.tensor(slope), "bias": torch.tensor(intercept).view(-1)})
    return layer


def regression(family, keyword, oracle, start=0.5, **others):
    return Kind(
        lambda: family(**{keyword: linear(SLOPES[0], start)}, **others),
        lambda: family(**{keyword: nn.Linear(2, 1)}),
        lambda x, given: columns(oracle((given @ SLOPES[0] + start)[:, None]))(x),
    )


def experts(**gate):
    model = te.Mixture(te.Normal(mean=nn.Linear(2, 1)), 2, **gate).double()
    model.assign("components.mean.weight", SLOPES[:, None])
    model.assign("components.mean.bias", INTERCEPTS[:, None])
    return model.assign("components.covariance", 1.0)


def expert(k):
    return lambda x, given: stats.norm(given @ SLOPES[k] + INTERCEPTS[k]).logpdf(x[:, 0])


def gated(x, given):
    logits = special.log_softmax(given @ SLOPES.T + [0.2, 0.0], 1)
    return special.logsumexp([logits[:, k] + expert(k)(x, given) for k in range(2)], 0)


def censored(kind, family, values, oracle):
    def observe(x):
        value, limit = x[:, 0], x.new_tensor(oracle.ppf(0.7 if kind == "right" else 0.3))
        if kind == "interval":
            return torch.stack([value.ceil() - 1, value.ceil()], 1)
        kept = value.minimum(limit) if kind == "right" else value.maximum(limit)
        return torch.stack([kept, (kept == value).double()], 1)

    def density(x):
        if kind == "interval":
            return np.log(oracle.cdf(x[:, 1]) - oracle.cdf(x[:, 0]))
        tail = oracle.logsf if kind == "right" else oracle.logcdf
        return np.where(x[:, 1] == 1, oracle.logpdf(x[:, 0]), tail(x[:, 0]))

    return Kind(
        lambda: te.Censored(family(**values), kind),
        lambda: te.Censored(family(), kind),
        density,
        observe,
    )


class OnlyDensity(te.Family):
    """A logistic distribution, as a user would first write it."""

    def __init__(self, loc=None, log_scale=None):
        slots = {"loc": (te.Constraint(), loc), "scale": (te.Positive(), log_scale)}
        super().__init__(
            1,
            (),
            **{
                name: te.Slot(kind, (), (1,), None if raw is None else torch.tensor(raw), noise=1.0)
                for name, (kind, raw) in slots.items()
            },
        )

    def log_density(self, rows):
        z = (rows.x[:, 0] - self.slots["loc"]()) / self.slots["scale"]()
        return -z - 2 * nn.functional.softplus(-z) - self.slots["scale"]().log()

    def draw(self, index, generator):
        loc, scale = (slot().view(-1, 1)[index] for slot in self.slots.values())
        return loc + scale * torch.empty_like(loc).uniform_(generator=generator).logit()


TWO = {"n_features": 2}
ZOO = {
    **{f"normal-{kind}": single_normal(kind) for kind in COVARIANCE_TYPES[:3]},
    **{f"gmm-{kind}": gaussian_mixture(kind) for kind in COVARIANCE_TYPES},
    "bernoulli": (
        lambda: te.Bernoulli(probs=BITS[0]),
        lambda: te.Bernoulli(n_features=6),
        bernoulli(BITS[0]),
    ),
    "categorical": (
        lambda: te.Categorical(probs=TABLES[0]),
        lambda: te.Categorical(n_categories=3, n_features=4),
        categorical(TABLES[0]),
    ),
    "poisson": (
        lambda: te.Poisson(rate=RATES[0]),
        lambda: te.Poisson(n_features=2),
        poisson(RATES[0]),
    ),
    "bernoulli-mixture": (
        lambda: te.Mixture(te.Bernoulli(probs=BITS), weights=[0.4, 0.6]),
        lambda: te.Mixture(te.Bernoulli(n_features=6), 2),
        mixed([0.4, 0.6], [bernoulli(probs) for probs in BITS]),
    ),
    "categorical-mixture": (
        lambda: te.Mixture(te.Categorical(probs=TABLES), weights=[0.4, 0.6]),
        lambda: te.Mixture(te.Categorical(n_categories=3, n_features=4), 2),
        mixed([0.4, 0.6], [categorical(table) for table in TABLES]),
    ),
    "poisson-mixture": (
        lambda: te.Mixture(te.Poisson(rate=RATES), weights=[0.4, 0.6]),
        lambda: te.Mixture(te.Poisson(n_features=2), 2),
        mixed([0.4, 0.6], [poisson(rate) for rate in RATES]),
    ),
    "nested": (
        lambda: te.Mixture(
            te.Mixture(te.Normal(mean=NESTED, covariance=1.0), weights=[0.3, 0.7]),
            weights=[0.4, 0.6],
        ),
        lambda: te.Mixture(te.Mixture(te.Normal(), 2), 2),
        mixed([0.4, 0.6], [mixed([0.3, 0.7], [normal(m, 1.0) for m in pair]) for pair in NESTED]),
    ),
}
ZOO |= {
    "binomial": pair_of(
        te.Binomial,
        lambda probs: columns(stats.binom([10, 20], probs)),
        {"total_count": [10, 20]},
        probs=[[0.2, 0.7], [0.6, 0.3]],
    ),
    "multinomial": pair_of(
        te.Multinomial,
        lambda probs: stats.multinomial(12, probs).logpmf,
        {"total_count": 12, "n_features": 3},
        probs=TABLES[:, 0],
    ),
    "geometric": pair_of(
        te.Geometric,
        lambda probs: columns(stats.geom(probs, -1)),
        TWO,
        probs=[[0.6, 0.05], [0.04, 0.5]],
    ),
    "negative-binomial": pair_of(
        te.NegativeBinomial,
        lambda mean, r: columns(stats.nbinom(r, r / (r + mean))),
        TWO,
        True,
        mean=[[4.0, 60.0], [50.0, 5.0]],
        dispersion=[[2.0, 5.0], [4.0, 1.5]],
    ),
    "exponential": pair_of(
        te.Exponential,
        lambda rate: columns(stats.expon(0, 1 / rate)),
        TWO,
        rate=[[3.0, 0.1], [0.1, 2.0]],
    ),
    "gamma": pair_of(
        te.Gamma,
        lambda a, rate: columns(stats.gamma(a, 0, 1 / rate)),
        TWO,
        concentration=[[0.7, 6.0], [5.0, 2.0]],
        rate=[[2.0, 0.5], [0.5, 2.0]],
    ),
    "weibull": pair_of(
        te.Weibull,
        lambda scale, k: columns(stats.weibull_min(k, 0, scale)),
        TWO,
        scale=[[1.0, 9.0], [8.0, 1.0]],
        concentration=[[0.8, 2.0], [2.0, 1.5]],
    ),
    "log-normal": pair_of(
        te.LogNormal,
        lambda loc, scale: columns(stats.lognorm(scale, 0, np.exp(loc))),
        TWO,
        loc=MEANS[:2],
        scale=[[0.8, 1.0], [1.0, 1.5]],
    ),
    "beta": pair_of(
        te.Beta,
        lambda a, b: columns(stats.beta(a, b)),
        TWO,
        concentration1=[[0.7, 6.0], [5.0, 2.0]],
        concentration0=[[4.0, 2.0], [2.0, 6.0]],
    ),
    "dirichlet": pair_of(
        te.Dirichlet,
        lambda a: lambda x: stats.dirichlet(a).logpdf(x.T),
        {"n_features": 3},
        concentration=[[6.0, 2.0, 0.8], [1.0, 2.0, 5.0]],
    ),
    "von-mises": pair_of(
        te.VonMises,
        lambda loc, kappa: columns(stats.vonmises(kappa, loc)),
        TWO,
        loc=[[3.0, 0.5], [0.0, -2.0]],
        concentration=[[3.0, 2.0], [4.0, 1.5]],
    ),
    "von-mises-fisher": pair_of(
        te.VonMisesFisher,
        lambda loc, kappa: stats.vonmises_fisher(loc, float(kappa)).logpdf,
        {"n_features": 3},
        loc=[[0.6, 0.8, 0.0], [0.0, -0.6, 0.8]],
        concentration=[5.0, 7.0],
    ),
    "laplace": pair_of(
        te.Laplace,
        lambda loc, scale: columns(stats.laplace(loc, scale)),
        TWO,
        loc=2 * MEANS[1:],
        scale=[[1.0, 0.8], [1.2, 1.5]],
    ),
    "student": students(),
    "student-gaps": with_gaps(
        students(missing=True),
        lambda k, seen: (
            stats.multivariate_t(2 * CENTRES[k][seen], WIDE[k][seen][:, seen], 3 + k).logpdf
        ),
    ),
    "low-rank": pair_of(
        te.Normal,
        lambda mean, loadings, noise: normal(mean, loadings @ loadings.T + np.diag(noise)),
        {"n_features": 4, "covariance_type": "low_rank", "rank": 1},
        True,
        mean=CENTRES,
        loadings=LOADINGS,
        noise=NOISE,
    ),
    **{f"{kind}-gaps": normals_with_gaps(kind) for kind in ("full", "diag", "low_rank")},
    "poisson-gaps": with_gaps(
        pair_of(te.Poisson, poisson, {**TWO, "missing": True}, rate=RATES),
        lambda k, seen: poisson(RATES[k][seen]),
    )._replace(inner=False),
    "from-torch": pair_of(
        functools.partial(te.from_torch, distributions.Gumbel),
        lambda loc, scale: columns(stats.gumbel_r(loc, scale)),
        TWO,
        loc=2 * MEANS[1:],
        scale=[[1.0, 0.8], [1.2, 1.5]],
    ),
    "only-density": Kind(
        lambda: te.Mixture([OnlyDensity(0.0, 0.0), OnlyDensity(12.0, 0.5)], weights=[0.4, 0.6]),
        lambda: te.Mixture(OnlyDensity(), 2),
        mixed([0.4, 0.6], [columns(stats.logistic()), columns(stats.logistic(12, np.exp(0.5)))]),
    ),
    "table": Kind(
        lambda: te.Mixture(
            te.Product(
                [te.Poisson(rate=RATES), te.Normal(mean=MEANS[:2, :1], covariance=1.0)],
                columns=[[2, 0], [1]],
            ),
            weights=[0.4, 0.6],
        ),
        lambda: te.Mixture(te.Product([te.Poisson(**TWO), te.Normal()], columns=[[2, 0], [1]]), 2),
        mixed(
            [0.4, 0.6],
            [
                lambda x, k=k: poisson(RATES[k])(x[:, [2, 0]]) + normal(MEANS[k, 0], 1.0)(x[:, 1])
                for k in range(2)
            ],
        ),
    ),
    "zero-inflated": Kind(
        lambda: te.Mixture([te.PointMass(), te.Poisson(rate=4.0)], weights=[0.3, 0.7]),
        lambda: te.Mixture([te.PointMass(), te.Poisson()]),
        lambda x: np.log(0.3 * (x[:, 0] == 0) + 0.7 * stats.poisson(4).pmf(x[:, 0])),
    ),
    "hurdle": Kind(
        lambda: te.Mixture([te.PointMass(), te.Exponential(rate=0.2)], weights=[0.3, 0.7]),
        lambda: te.Mixture([te.PointMass(), te.Exponential()]),
        lambda x: np.log(np.where(x[:, 0] == 0, 0.3, 0.7 * stats.expon(0, 5).pdf(x[:, 0]))),
    ),
    "outliers": Kind(
        lambda: te.Mixture(
            [te.Uniform(low=-30.0, high=30.0), te.Normal(mean=5.0, covariance=1.0)],
            weights=[0.2, 0.8],
        ),
        lambda: te.Mixture([te.Uniform(low=-30.0, high=30.0), te.Normal()]),
        mixed([0.2, 0.8], [columns(stats.uniform(-30, 60)), columns(stats.norm(5))]),
    ),
    "transformed": Kind(
        lambda: te.Transformed(
            te.Normal(mean=[1.0, -2.0], covariance=FULL[0]), distributions.SigmoidTransform()
        ),
        lambda: te.Transformed(te.Normal(**TWO), distributions.SigmoidTransform()),
        lambda x: normal([1, -2], FULL[0])(special.logit(x)) - np.log(x * (1 - x)).sum(1),
    ),
    "right-censored": censored(
        "right", te.Weibull, {"scale": 5.0, "concentration": 2.0}, stats.weibull_min(2, 0, 5)
    ),
    "left-censored": censored(
        "left", te.Normal, {"mean": 3.0, "covariance": 4.0}, stats.norm(3, 2)
    ),
    "interval-censored": censored(
        "interval", te.Gamma, {"concentration": 3.0, "rate": 0.5}, stats.gamma(3, 0, 2)
    ),
    "linear": regression(te.Normal, "mean", stats.norm, 3.0, covariance=1.0),
    "logistic": regression(
        te.Bernoulli, "logits", lambda z: stats.bernoulli(special.expit(z)), 2.0
    ),
    "poisson-regression": regression(te.Poisson, "log_rate", lambda z: stats.poisson(np.exp(z))),
    "softmax": Kind(
        lambda: te.Categorical(logits=linear(2 * MEANS / 5, np.zeros(3))),
        lambda: te.Categorical(logits=nn.Linear(2, 3)),
        lambda x, given: np.choose(
            x[:, 0].astype(int), special.log_softmax(0.4 * MEANS @ given.T, 0)
        ),
    ),
    "regressions": Kind(
        lambda: experts(weights=[0.4, 0.6]),
        lambda: te.Mixture(te.Normal(mean=nn.Linear(2, 1)), 2),
        mixed([0.4, 0.6], [expert(0), expert(1)]),
    ),
    "experts": Kind(
        lambda: experts(logits=linear(SLOPES, np.array([0.2, 0.0]))),
        lambda: te.Mixture(te.Normal(mean=nn.Linear(2, 1)), 2, logits=nn.Linear(2, 2)),
        gated,
    ),
}
ZOO = {name: Kind(*kind) for name, kind in ZOO.items()}


def has_m_step(model):
    return {slot for slot in model.find() if not slot.frozen} <= set(model.closed_form_slots())


class Specimen:
    """`given` holds the keyword that goes with `x`, if the model takes covariates."""

    def __init__(self, name, device):
        truth, self._fresh, self.oracle, self._observe, self.inner = ZOO[name]
        self.name, self.device = name, device
        self.truth = truth().to(device, torch.float64)
        self.x, self.given = self.draw(600, seed=1)
        self.trainers = TRAINERS if has_m_step(self.truth) else {"mle": te.mle, "gem": gem}
        self.train = te.em if has_m_step(self.truth) else gem

    def draw(self, n, seed=None):
        if self.truth.conditional:
            given = torch.randn(n, 2, dtype=torch.float64).to(self.device)
            return self.truth.sample(given=given, seed=seed), {"given": given}
        x = self.truth.sample(n, seed=seed)
        return self._observe(x) if self._observe else x, {}

    def given_at(self, index):
        return {name: value[index] for name, value in self.given.items()}

    def fresh(self):
        return self._fresh().to(self.device, torch.float64)

    def nearby(self):
        return nudged(self.truth)


def nudged(model):
    """A copy with every raw value moved a little."""
    model = copy.deepcopy(model)
    with torch.no_grad():
        for parameter in free(model):
            parameter += 0.2 * torch.randn_like(parameter)
    return model


def free(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def gem(model, x, **options):
    return te.GEMTrainer(model).fit(x, **options)


def values(model):
    return {path: slot().detach().cpu() for path, slot in model.named_slots().items()}


def textbook(model, x, n=3, **options):
    """The values after n plain iterations on a copy."""
    model = copy.deepcopy(model)
    (TRAINERS["plain"] if has_m_step(model) else gem)(model, x, max_iter=n, tol=0, **options)
    return values(model)


def _by_gradient(model, x, **options):
    slots = model.named_slots().items()
    mean = next(path for path, slot in slots if path != "weights" and not slot.fixed)
    return te.GEMTrainer(model, gradient=mean).fit(x, **options)


TRAINERS = {
    "em": te.em,
    "plain": functools.partial(te.em, accelerate=False),
    "mle": te.mle,
    "gem": _by_gradient,
}
