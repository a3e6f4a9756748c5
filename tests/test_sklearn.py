"""The estimator, against scikit-learn's own."""

import warnings

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn import mixture
from sklearn.datasets import load_iris
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from zoo import COVARIANCE_TYPES, in_shape

import torchem as te
from torchem.sklearn import GaussianMixture, from_sklearn, to_sklearn

X = load_iris().data
KINDS = ["full", "diag", "spherical", "tied"]
FITTED = ["weights_", "means_", "covariances_", "precisions_", "precisions_cholesky_"]


@pytest.mark.filterwarnings("ignore::torchem.FitWarning")
@parametrize_with_checks(
    [GaussianMixture(), GaussianMixture(covariance_type="diag", tol=1e-3, reg_covar=1e-6)]
)
def test_estimator_checks(estimator, check):
    check(estimator)


def arguments(kind, **others):
    precisions = in_shape(np.array([np.eye(4)] * 3), kind)
    start = {
        "weights_init": [0.2, 0.3, 0.5],
        "means_init": X[[0, 60, 120]],
        "precisions_init": precisions,
    }
    return {"n_components": 3, "covariance_type": kind, **start, **others}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("tol", "reg_covar", "max_iter"), [(1e-3, 1e-6, 100), (1e-7, 0.1, 100), (0, 0, 4)]
)
def test_the_same_start_gives_the_same_fit(kind, tol, reg_covar, max_iter):
    settings = arguments(kind, tol=tol, reg_covar=reg_covar, max_iter=max_iter, warm_start=True)
    ours, theirs = GaussianMixture(**settings), mixture.GaussianMixture(**settings)
    for _ in range(2):
        ours.fit(X), theirs.fit(X)
        for name in [*FITTED, "n_iter_", "converged_", "lower_bound_"]:
            assert_allclose(getattr(ours, name), getattr(theirs, name), 1e-8, 1e-10, err_msg=name)
    for name in ["predict", "predict_proba", "score_samples", "score", "aic", "bic"]:
        assert_allclose(getattr(ours, name)(X), getattr(theirs, name)(X), 1e-8, 1e-10)


def test_reg_covar_replaces_the_floor():
    x = 1e3 * np.c_[X, X[:, 0] > 5.5]
    settings = {"n_components": 1, "covariance_type": "diag", "reg_covar": 1e-6}
    assert_allclose(
        GaussianMixture(**settings).fit(x[:5]).covariances_,
        mixture.GaussianMixture(**settings).fit(x[:5]).covariances_,
        1e-2,
    )


@pytest.mark.parametrize("init_params", ["kmeans", "k-means++", "random", "random_from_data"])
def test_starts(init_params):
    estimator = GaussianMixture(2, init_params=init_params, n_init=5, random_state=0)
    assert estimator.fit(X).score(X) * 150 == pytest.approx(-214.3547, abs=1e-3)


def test_defaults_find_the_optimum_in_any_units():
    estimator = GaussianMixture(3, random_state=0).fit(X * 1e-6)
    assert 150 * (estimator.score(X * 1e-6) + 4 * np.log(1e-6)) == pytest.approx(-180.185477)
    with pytest.warns(ConvergenceWarning):
        assert not GaussianMixture(3, max_iter=1).fit(X).converged_


def test_sample_weight_repeats_rows():
    counts = np.arange(150) % 3
    weighted = GaussianMixture(**arguments("full")).fit(X, sample_weight=counts)
    assert_allclose(
        weighted.means_, GaussianMixture(**arguments("full")).fit(X.repeat(counts, 0)).means_, 1e-4
    )


@pytest.mark.parametrize("kind", COVARIANCE_TYPES)
def test_partial_fit_approaches_the_full_fit(kind):
    full = GaussianMixture(3, covariance_type=kind, random_state=0).fit(X)
    x, labels = full.sample(6000)
    assert_allclose(x[labels == 0].mean(0), full.means_[0], atol=0.05)
    online = GaussianMixture(3, covariance_type=kind, random_state=0).partial_fit(x[:200])
    first = online.score(x)
    for batch in np.split(x, 30)[1:]:
        online.partial_fit(batch)
    assert first + 0.01 < online.score(x) > full.score(x) - 0.015


def test_in_a_pipeline_and_a_grid_search():
    pipeline = make_pipeline(StandardScaler(), GaussianMixture(random_state=0))
    folds = KFold(3, shuffle=True, random_state=0)
    search = GridSearchCV(pipeline, {"gaussianmixture__n_components": [1, 2]}, cv=folds).fit(X)
    assert search.best_params_ == {"gaussianmixture__n_components": 2}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_to_a_module_and_back(kind, dtype):
    x = X.astype(dtype)
    original = mixture.GaussianMixture(3, covariance_type=kind, random_state=0).fit(x)
    model = from_sklearn(original)
    tolerance = 1e-4 if dtype == np.float32 else 1e-10
    assert_allclose(model(x).detach(), original.score_samples(x), atol=tolerance)
    back = to_sklearn(model)
    for name in FITTED:
        assert_allclose(getattr(back, name), getattr(original, name), tolerance, tolerance)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert (back.predict(x) == original.predict(x)).all() and len(back.sample(5)[0]) == 5


@pytest.mark.parametrize("kind", ["tied_diag", "tied_spherical"])
def test_tied_forms_that_scikit_learn_lacks_convert(kind):
    model = te.GaussianMixture(3, 4, kind)
    te.em(model, X)
    with torch.no_grad():
        assert_allclose(to_sklearn(model).score_samples(X), model(X))


def test_predictions_follow_edited_attributes():
    x = np.random.default_rng(0).standard_normal((50, 2))
    ours = GaussianMixture(2, n_init=1, random_state=0).fit(x)
    theirs, before = to_sklearn(from_sklearn(ours)), ours.score_samples(x)
    for one in (ours, theirs):
        one.means_[0] += 1
        one.precisions_cholesky_ = 2 * one.precisions_cholesky_
    assert np.allclose(ours.score_samples(x), theirs.score_samples(x))
    assert not np.allclose(ours.score_samples(x), before)
