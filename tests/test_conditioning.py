"""Missing values, marginals, conditionals and labels."""

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import datasets, discriminant_analysis, naive_bayes
from torch.testing import assert_close
from zoo import CENTRES, COVARIANCE_TYPES, TRAINERS, WIDE, Specimen

import torchem as te

approx = pytest.approx
NAMES = [
    *(f"gmm-{kind}" for kind in COVARIANCE_TYPES),
    "low-rank",
    "student",
    "table",
    "gamma",
    "log-normal",
    "binomial",
    "categorical-mixture",
]


@pytest.mark.parametrize("name", NAMES)
def test_a_marginal_times_a_conditional_is_the_joint(name):
    it = Specimen(name, "cpu")
    x, known = it.x[:7], [it.x.shape[1] - 1, 1][: max(1, it.x.shape[1] - 2)]
    rest = [column for column in range(x.shape[1]) if column not in known]
    conditional = it.truth.condition(known, x[:, known])
    assert conditional.batch_shape == (7,)
    found = it.truth.marginal(known)(x[:, known]) + conditional(x[:, rest]).diagonal()
    assert_close(found, it.truth(x))
    hidden = x.index_fill(1, torch.tensor(rest), torch.nan)
    assert_close(it.truth.impute(hidden)[:, rest], conditional.expectation())


@pytest.mark.parametrize("name", ["full-gaps", "low_rank-gaps"])
def test_imputation_is_gaussian_mixture_regression(name):
    it = Specimen(name, "cpu")
    row = np.array([4.0, np.nan, 2.5, np.nan])
    seen, parts, odds = row == row, [], []
    for weight, mean, full in zip([0.4, 0.6], CENTRES, WIDE):
        block = full[seen][:, seen]
        odds.append(weight * stats.multivariate_normal(mean[seen], block).pdf(row[seen]))
        parts.append(mean + full[:, seen] @ np.linalg.solve(block, (row - mean)[seen]))
    np.testing.assert_allclose(it.truth.impute(row).detach(), np.average(parts, 0, odds), 1e-6)


@pytest.mark.parametrize("kind", COVARIANCE_TYPES)
def test_gaps_at_any_scale_in_float32(kind):
    y = torch.arange(600) % 2
    x = (torch.randn(600, 20) + 8 * y[:, None]).masked_fill(torch.rand(600, 20) < 0.3, torch.nan)
    x[0] = torch.nan
    fits = []
    for scale, shift in ((1.0, 0.0), (1e-6, 0.0), (1e9, 0.0), (1.0, 1e3)):
        model = te.GaussianMixture(2, 20, kind, missing=True)
        fit = te.em(model, x * scale + shift)
        fits.append(fit.log_likelihood.item() + x.isfinite().sum().item() * np.log(scale))
        assert fit.converged and (model.predict(x * scale + shift) == y)[1:].float().std() == 0
    assert np.ptp(fits) < 0.1


def test_nan_needs_consent_and_some_values():
    x = torch.randn(20, 2).index_fill(1, torch.tensor(1), torch.nan)
    with pytest.raises(ValueError, match=r"row 0, column 1.*missing=True"):
        te.em(te.GaussianMixture(2, 2), x)
    with pytest.raises(ValueError, match="Column 1 of x is NaN in every row"):
        te.em(te.GaussianMixture(2, 2, missing=True), x)


IRIS, SPECIES = datasets.load_iris(return_X_y=True)


@pytest.mark.parametrize(
    ("model", "peer", "x"),
    [
        (te.GaussianMixture(3, 4, "diag"), naive_bayes.GaussianNB(var_smoothing=0), IRIS),
        (
            te.GaussianMixture(3, 4, "tied"),
            discriminant_analysis.LinearDiscriminantAnalysis(solver="lsqr"),
            IRIS,
        ),
        (
            te.Mixture(te.Multinomial(n_features=4), 3).set_prior(
                "components.probs", torch.distributions.Dirichlet(torch.full((4,), 2.0))
            ),
            naive_bayes.MultinomialNB(),
            IRIS.round(),
        ),
    ],
)
def test_full_labels_give_the_classifiers_in_one_pass(model, peer, x):
    fit = te.em(model, x[20:], labels=SPECIES[20:])
    expected = peer.fit(x[20:], SPECIES[20:]).predict_proba(x)
    np.testing.assert_allclose(model.posterior(x).detach(), expected, atol=1e-6)
    assert fit.converged and fit.history[1] == approx(fit.history[-1]) and fit.n_iter <= 2


def test_full_labels_give_each_class_its_own_moments():
    model = te.GaussianMixture(3, 4)
    te.em(model, IRIS, labels=SPECIES)
    own = IRIS[SPECIES == 2]
    z = IRIS - own.mean(0)
    expected = (z @ np.linalg.inv(np.cov(own.T, ddof=0)) * z).sum(1)
    np.testing.assert_allclose(model.components.mahalanobis(IRIS)[:, 2].detach(), expected, 1e-6)


@pytest.mark.parametrize("train", TRAINERS.values(), ids=TRAINERS)
def test_a_few_labels_name_the_components(train):
    labels = np.where(np.arange(150) % 25 == 0, 2 - SPECIES, -1)
    labels[labels == 2] = -1  # one class has none
    model = te.GaussianMixture(3, 4, "tied")
    fit = train(model, IRIS, labels=labels)
    assert fit.converged and (model.predict(IRIS).numpy() == 2 - SPECIES).mean() > 0.95
    assert_close(fit.log_likelihood, model(IRIS, labels=labels).sum())


def test_soft_labels_weigh_the_components():
    it = Specimen("gmm-full", "cpu")
    soft = torch.rand(600, 3, dtype=torch.float64)
    expected = it.truth(it.x) + (it.truth.posterior(it.x) * soft).sum(1).log()
    assert_close(it.truth(it.x, labels=soft), expected)
    optima = [train(it.nearby(), it.x, labels=soft).log_likelihood for train in (te.em, te.mle)]
    assert_close(*optima, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("labels", "message"),
    [([0, 1, 3], "labels is 3 at row 2"), ([0, 0.5, 1], "row 1"), ([0, 1], "one entry a row")],
)
def test_bad_labels_are_named(labels, message):
    with pytest.raises(ValueError, match=message):
        te.em(te.GaussianMixture(2, 1), [0.0, 1.0, 2.0], labels=labels)
