"""Over shapes, scales, offsets and degeneracies: a fit is finite and monotone."""

import warnings

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from zoo import COVARIANCE_TYPES, TRAINERS

import torchem as te

DEFECTS = {
    "none": lambda x: x,
    "constant": lambda x: np.c_[x[:, 1:], np.ones(len(x))],
    "collinear": lambda x: np.c_[x[:, 1:], x[:, 1:].sum(1)],
    "copies": lambda x: x[np.arange(len(x)) % 3 % len(x)],
    "rounded": np.round,
    "rectified": lambda x: np.maximum(x, 0),
    "outlier": lambda x: np.r_[x[1:], 1e5 * x[:1]],
}


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    shape=st.tuples(st.integers(5, 150), st.integers(1, 12), st.integers(1, 5)),
    kind=st.sampled_from(COVARIANCE_TYPES),
    defect=st.sampled_from(list(DEFECTS)),
    exponent=st.integers(-12, 12),
    offset=st.sampled_from([0, 10, 1e3]),
    dtype=st.sampled_from([np.float32, np.float64]),
    trainer=st.sampled_from(list(TRAINERS)),
    backend=st.sampled_from(["torch", "numba"]),
    weighted=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_gaussian_fits(
    shape, kind, defect, exponent, offset, dtype, trainer, backend, weighted, seed
):
    (n, d, k), rng = shape, np.random.default_rng(seed)
    x = DEFECTS[defect](rng.normal(size=(n, d)) + 3 * rng.integers(3, size=(n, 1)))
    x = ((x + offset) * 10.0 ** (exponent + rng.integers(-2, 3, size=d))).astype(dtype)
    weight = rng.integers(1, 4, size=n) if weighted else None
    model = te.GaussianMixture(k, d, kind)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", te.FitWarning)
        fit = TRAINERS[trainer](
            model, x, sample_weight=weight, backend=backend, seed=seed, max_iter=60
        )
    # A component that spans the outlier has a condition number of 1e14, where rounding shows.
    assert fit.status in ("converged", "max_iter") or (fit.status, defect) == (
        "decreased",
        "outlier",
    )
    assert fit.history.isfinite().all() and model(x).isfinite().all()
    assert fit.history.diff().gt(-1e-5 * (fit.history.abs().max() + 3 * n * d)).all()
    assert torch.allclose(model.posterior(x).sum(1), torch.ones((), dtype=model.dtype))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    shape=st.tuples(st.integers(4, 60), st.integers(1, 6), st.integers(1, 4)),
    family=st.sampled_from(
        [te.Bernoulli, te.Poisson, lambda **size: te.Categorical(n_categories=20, **size)]
    ),
    density=st.sampled_from([0, 0.05, 0.5, 1]),
    trainer=st.sampled_from(list(TRAINERS)),
    seed=st.integers(0, 1000),
)
def test_discrete_fits(shape, family, density, trainer, seed):
    n, d, k = shape
    x = np.random.default_rng(seed).random((n, d)) < density
    model = te.Mixture(family(n_features=d), k)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", te.FitWarning)
        fit = TRAINERS[trainer](model, x, seed=seed, max_iter=60)
    assert fit.status in ("converged", "max_iter") and model(x).isfinite().all()
    assert fit.history.diff().min() > -1e-5
