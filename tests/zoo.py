"""Every family and composition, with known values and a density from SciPy."""

import copy
import functools

import numpy as np
import torch
from scipy import special, stats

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
    return lambda x: special.logsumexp([np.log(w) + part(x) for w, part in zip(weights, parts)], 0)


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

# By name: the true model, a fresh one, and the true log-density.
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


class Specimen:
    def __init__(self, name, device):
        truth, self._fresh, self.oracle = ZOO[name]
        self.name, self.device = name, device
        self.truth = truth().to(device, torch.float64)
        self.x = self.truth.sample(600, seed=1)

    def fresh(self):
        return self._fresh().to(self.device, torch.float64)

    def nearby(self):
        """The truth with every raw value moved a little."""
        model = copy.deepcopy(self.truth)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter += 0.2 * torch.randn_like(parameter)
        return model


def values(model):
    return {path: slot().detach().cpu() for path, slot in model.named_slots().items()}


def textbook(model, x, n=3, **options):
    """The values after n plain iterations on a copy."""
    model = copy.deepcopy(model)
    te.em(model, x, accelerate=False, max_iter=n, tol=0, **options)
    return values(model)


def _by_gradient(model, x, **options):
    mean = next(path for path in model.named_slots() if not path.endswith("weights"))
    return te.GEMTrainer(model, gradient=mean).fit(x, **options)


TRAINERS = {
    "em": te.em,
    "plain": functools.partial(te.em, accelerate=False),
    "mle": te.mle,
    "gem": _by_gradient,
}
