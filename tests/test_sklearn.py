"""The estimator, against scikit-learn's own."""

import warnings

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import linalg, special, stats
from sklearn import mixture
from sklearn.datasets import load_iris
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from zoo import COVARIANCE_TYPES, FULL, MEANS, WEIGHTS, as_full, in_shape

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


def by_hand(kind, make=GaussianMixture, **attributes):
    estimator = make(3, covariance_type=kind, random_state=0)
    vars(estimator).update({"weights_": WEIGHTS, "means_": MEANS} | attributes)
    return estimator


def density(covariances, kind, x):
    pairs = zip(MEANS, as_full(covariances, kind, 3, 2))
    scores = [stats.multivariate_normal(*pair).logpdf(x) for pair in pairs]
    return special.logsumexp(np.transpose(scores), 1, WEIGHTS)


ROOTS = {
    "lower": np.linalg.cholesky,
    "symmetric": linalg.sqrtm,
    "negative": lambda precision: -np.linalg.cholesky(precision[::-1, ::-1])[::-1, ::-1],
    "rotated": lambda precision: np.linalg.cholesky(precision) @ [[0.6, 0.8], [0.8, -0.6]],
}


@pytest.mark.parametrize(
    ("kind", "root"),
    [(kind, root) for kind in ("full", "tied") for root in ROOTS]
    + [(kind, "negative") for kind in COVARIANCE_TYPES if kind not in ("full", "tied")],
)
def test_any_square_root_of_the_precision_scores_alike(kind, root):
    covariances, x = in_shape(FULL, kind), X[:, :2]
    if kind in ("full", "tied"):
        factor = np.vectorize(ROOTS[root], signature="(d,d)->(d,d)")(np.linalg.inv(covariances))
    else:
        factor = -(covariances**-0.5)
    ours, theirs = (
        by_hand(kind, make, precisions_cholesky_=factor)
        for make in (GaussianMixture, mixture.GaussianMixture)
    )
    assert_allclose(ours.score_samples(x), density(covariances, kind, x), 1e-12)
    assert_allclose(from_sklearn(theirs).covariances.detach(), covariances, 1e-12)
    assert_allclose(ours.sample(9)[0], by_hand(kind, covariances_=covariances).sample(9)[0], 1e-9)


@pytest.mark.parametrize("kind", COVARIANCE_TYPES)
def test_covariances_alone_serve(kind):
    covariances, x = in_shape(FULL, kind), X[:, :2]
    found = by_hand(kind, covariances_=covariances).score_samples(x)
    assert_allclose(found, density(covariances, kind, x), 1e-12)


@pytest.mark.parametrize("kind", COVARIANCE_TYPES)
def test_samples_follow_edited_covariances_and_scores_do_not(kind):
    estimator = GaussianMixture(2, covariance_type=kind, random_state=0).fit(X)
    scores, _ = estimator.score_samples(X), estimator.sample()
    estimator.covariances_ *= 9
    x, labels = estimator.sample(40_000)
    for k, expected in enumerate(as_full(estimator.covariances_, kind, 2, 4)):
        assert_allclose(np.cov(x[labels == k].T), expected, atol=0.05 * expected.max())
    assert (estimator.score_samples(X) == scores).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_singular_covariances_in_any_units_are_sampled(dtype):
    line = np.array([1e-9, 0.0, -3e6, 1e-32])  # the last one's variance underflows in float32
    estimator = by_hand(
        "tied", means_=np.zeros((3, 4), dtype), covariances_=np.outer(line, line).astype(dtype)
    )
    x = estimator.sample(5000)[0].astype(np.float64)
    assert_allclose(x.std(0), abs(line), 0.05, 1e-18)
    assert_allclose(x[:, 0] / line[0], x[:, 2] / line[2], atol=2e-3)


@pytest.mark.parametrize(
    ("kind", "name", "value", "message"),
    [
        ("diag", "precisions_cholesky_", np.ones((2, 3)), r"shape \(3, 2\)"),
        ("diag", "precisions_cholesky_", np.zeros((3, 2)), "positive variances"),
        ("tied", "precisions_cholesky_", [[1.0, 1.0], [0.0, 0.0]], "positive variances"),
        ("tied", "precisions_cholesky_", [[1.0, np.nan], [0.0, 1.0]], "finite"),
        ("spherical", "covariances_", [1.0, -1.0, 1.0], "positive variances"),
        ("tied", "covariances_", [[1.0, 0.0], [0.0, -1.0]], "positive"),
        ("tied", "covariances_", [[1.0, 2.0], [2.0, 1.0]], "semi-definite"),
        ("tied", "covariances_", [[1.0, 0.5], [0.0, 1.0]], "symmetric"),
    ],
)
def test_bad_attributes_are_named(kind, name, value, message):
    with pytest.raises(ValueError, match=f"{name} must .*{message}"):
        by_hand(kind, **{name: value}).sample()


@pytest.mark.filterwarnings("ignore:.*did not converge")
@pytest.mark.parametrize("kind", KINDS)
def test_warm_starts_without_a_ridge_take_scikit_learns_steps(kind):
    settings = {"covariance_type": kind, "reg_covar": 0, "n_init": 1, "random_state": 0}
    x = np.random.default_rng(0).random((300, 2))
    warm = GaussianMixture(3, max_iter=3, warm_start=True, **settings).fit(x)
    theirs = to_sklearn(from_sklearn(warm))
    theirs.set_params(max_iter=3, warm_start=True, reg_covar=0, tol=0).fit(x)
    warm.fit(x)
    for other in (theirs, GaussianMixture(3, max_iter=6, **settings).fit(x)):
        for name in FITTED:
            assert_allclose(getattr(warm, name), getattr(other, name), 1e-8, 1e-10, err_msg=name)


@pytest.mark.parametrize(
    "start",
    [
        {"weights_init": [0.5, 0.5]},
        {"weights_init": [0.5, 0.3, 0.1]},
        {"means_init": X[:3, :2]},
        {"precisions_init": np.ones((3, 4, 4))},
        {"precisions_init": np.eye(4)},
    ],
)
def test_a_bad_start_is_refused_as_scikit_learn_does(start):
    messages = set()
    for make in (GaussianMixture, mixture.GaussianMixture):
        with pytest.raises(ValueError) as error:
            make(3, **start).fit(X)
        messages.add(str(error.value))
    assert len(messages) == 1


@pytest.mark.parametrize("kind", ["tied_diag", "tied_spherical"])
def test_tied_forms_take_a_start(kind):
    precisions = np.array([4.0, 2.0, 1.0, 5.0] if kind == "tied_diag" else 4.0)
    settings = arguments(kind, precisions_init=precisions, max_iter=0)
    assert_allclose(GaussianMixture(**settings).fit(X).covariances_, 1 / precisions)
