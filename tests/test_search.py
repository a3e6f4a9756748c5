"""The defaults find the best optimum, in few passes."""

import numpy as np
import pytest
import torch
from bench.datasets import planted
from sklearn.datasets import load_iris
from sklearn.metrics import adjusted_rand_score
from zoo import TRAINERS

import torchem as te

IRIS = load_iris().data


@pytest.mark.parametrize(
    ("name", "divisor", "k", "kind", "expected"),
    [
        ("faithful", 1, 2, "full", -1130.263960),
        ("faithful", 1, 3, "tied", -1126.315928),
        ("iris", 1, 3, "full", -180.185477),
        ("galaxies", 1000, 3, "full", -203.179228),
        ("fifteen_points", 1, 2, "full", -71.063362),
    ],
)
@pytest.mark.parametrize("trainer", ["em", "mle", "gem"])
def test_known_optima(reference, name, divisor, k, kind, expected, trainer):
    x = reference(name).to_numpy(float) / divisor
    for seed in range(20 if trainer == "em" else 2):
        fit = TRAINERS[trainer](te.GaussianMixture(k, x.shape[1], kind), x, seed=seed)
        assert fit.converged and fit.log_likelihood.item() == pytest.approx(expected, abs=2e-6)


def test_faithful_weights(reference):
    model = te.GaussianMixture(2, 2)
    te.em(model, reference("faithful"))
    assert sorted(model.weights.tolist()) == pytest.approx([0.355873, 0.644127], abs=1e-6)


def test_three_coins(reference):
    model = te.Mixture(te.Bernoulli(probs=[[0.55], [0.67]]), weights=[0.46, 0.54])
    te.em(model, reference("three_coins"), accelerate=False)
    found = [model.weights[0].item(), *model.components.probs.flatten().tolist()]
    assert found == pytest.approx([0.461863, 0.534595, 0.656135], abs=1e-6)


def test_counts_and_latent_classes(reference):
    ratings = reference("carcinoma").to_numpy(float)
    for seed in range(5):
        fit = te.em(te.Mixture(te.Bernoulli(n_features=7), 3), ratings - ratings.min(), seed=seed)
        assert fit.log_likelihood.item() == pytest.approx(-293.704979, abs=1e-4)
        fit = te.em(te.Mixture(te.Poisson(), 2), reference("earthquakes").iloc[:, -1], seed=seed)
        assert fit.log_likelihood.item() == pytest.approx(-360.369044, abs=1e-5)


def test_death_notices_take_few_passes(reference):
    table = reference("death_notices").astype(float)
    model = te.Mixture(te.Poisson(rate=[[5.343398], [0.871351]]), weights=[0.446294, 0.553706])
    fit = te.em(model, table.iloc[:, 0], sample_weight=table["days"])
    assert fit.converged and fit.n_iter + 1 <= 72
    assert fit.log_likelihood.item() == pytest.approx(-1989.945860, abs=1e-6)
    assert model.components.rate.flatten().tolist() == pytest.approx([2.663404, 1.256095], abs=1e-4)


def test_acceleration_takes_a_tenth_of_the_passes():
    rng = np.random.default_rng(0)
    x = np.r_[rng.normal(size=1600), rng.normal(2.5, size=400)]
    fast, slow = (
        te.em(te.GaussianMixture(2, 1), x, accelerate=accelerate, restarts=1, seed=0, tol=1e-6)
        for accelerate in (True, False)
    )
    assert fast.log_likelihood >= slow.log_likelihood - 1e-6 and 10 * fast.n_iter < slow.n_iter


@pytest.mark.parametrize(
    ("n", "d", "k", "kind"),
    [(4000, 8, 50, "full"), (3000, 8, 100, "diag"), (30_000, 16, 100, "full")],
)
def test_many_planted_clusters(n, d, k, kind):
    x, y = planted(n, d, k, 40)
    model = te.GaussianMixture(k, d, kind)
    te.em(model, x)
    assert adjusted_rand_score(y, model.predict(x)) > 0.999


def test_a_healthy_start_beats_a_collapsed_one_of_higher_likelihood():
    rng = np.random.default_rng(0)
    x = np.r_[rng.normal(size=150), rng.normal(3, size=150), [-3.5] * 8]
    collapsed = te.GaussianMixture(means=[[0], [3], [-3.5]], covariances=[[[1]], [[1]], [[1e-4]]])
    with pytest.warns(te.FitWarning, match="floor"):
        spike = te.em(collapsed, x)
    for model in (te.GaussianMixture(3, 1), collapsed):
        fit = te.em(model, x, restarts=24)
        assert not fit.repairs and fit.log_likelihood < spike.log_likelihood


def test_a_fitted_model_restarts_only_when_asked():
    model = te.GaussianMixture(
        means=IRIS[[0, 10, 100]] + [[0], [0.01], [0]], covariances=1.0, covariance_type="tied"
    )
    stuck = te.em(model, IRIS).log_likelihood
    assert te.em(model, IRIS).log_likelihood.item() == pytest.approx(stuck.item())
    best = te.em(te.GaussianMixture(3, 4, "tied"), IRIS).log_likelihood
    assert best > stuck + 1
    assert te.em(model, IRIS, restarts=8).log_likelihood.item() == pytest.approx(best.item())


def test_a_rare_distant_cluster_in_large_data_is_found():
    x = torch.randn(300_000, 2) + 8 * (torch.arange(300_000) % 2)[:, None]
    x[1000:1010] += 1e4
    model = te.GaussianMixture(3, 2)
    te.em(model, x)
    assert sorted(model.predict(x).bincount().tolist()) == [10, 149_995, 149_995]


def test_a_symbol_that_the_sample_missed_keeps_some_probability():
    truth = te.Mixture(te.Categorical(logits=3 * torch.randn(2, 3, 60)), weights=[0.5, 0.5])
    x, model = truth.sample(60_000), te.Mixture(te.Categorical(n_features=3, n_categories=60), 2)
    assert te.em(model, x, tol=0.1).log_likelihood > truth(x).sum()


@pytest.mark.parametrize("k", [5, 9])
def test_noise_does_not_take_the_clusters_components(k):
    def beside_noise(clusters, **weights):
        return te.Mixture([clusters, te.Uniform(low=[-20.0] * 4, high=20.0)], **weights)

    clusters = te.GaussianMixture(k, 4, "spherical", means=4 * torch.randn(k, 4), covariances=1.0)
    truth = beside_noise(clusters, weights=[0.8, 0.2])
    x = truth.sample(5000)
    fit = te.em(beside_noise(te.GaussianMixture(k, 4, "diag")), x)
    assert fit.log_likelihood > truth(x).sum()


@pytest.mark.parametrize("nested", [False, True])
def test_no_component_spreads_over_the_noise_while_two_clusters_share_one(nested):
    centres = 80 * torch.rand(8, 2).double() - 40
    x = centres.repeat(300, 1) + torch.randn(2400, 2).double()
    x = torch.cat([x, 114 * torch.rand(240, 2).double() - 57])
    parts = [te.GaussianMixture(8, 2)] if nested else [te.Normal(n_features=2) for _ in centres]
    noise = {"low": [-57.0] * 2, "high": 57.0}
    clusters = te.GaussianMixture(means=centres, covariances=1.0)
    truth = te.Mixture([clusters, te.Uniform(**noise)], weights=[10 / 11, 1 / 11])
    fit = te.em(te.Mixture([*parts, te.Uniform(**noise)]), x, seed=0)
    assert fit.log_likelihood > truth(x).sum()
