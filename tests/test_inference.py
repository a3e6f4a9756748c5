"""Standard errors, intervals, tests and selection, against statsmodels, theory and simulation."""

import copy

import numpy as np
import pytest
import statsmodels.api as sm
import torch
from scipy import optimize, stats
from sklearn.mixture import GaussianMixture
from test_hmm import Chained
from test_reference import Linkage, linear
from test_regression import MODELS, Z
from torch.testing import assert_close
from zoo import ZOO, Specimen, gem

import torchem as te

approx = pytest.approx


def errors(model, x, path, **aligned):
    gem(model, x, **aligned)
    return te.infer(model, x, **aligned).standard_errors[path].flatten().tolist()


def test_published_errors(reference):
    cells, counts = te.Multinomial(probs=Linkage()), [reference("linkage")["count"].tolist()]
    te.mle(cells, counts)
    assert te.infer(cells, counts).delta(lambda m: m.probs.logit.sigmoid())[1].item() == approx(
        0.051467, 1e-4
    )
    deaths = reference("death_notices")
    found = errors(
        te.Mixture(te.Poisson(), 2).double(),
        deaths.iloc[:, 0],
        "components.rate",
        sample_weight=deaths.days,
    )
    assert sorted(found) == approx([0.250478, 0.350029], 1e-4)
    assert errors(te.Normal(n_features=3, missing=True), reference("cholesterol"), "mean")[
        2
    ] == approx(9.221639, 1e-4)
    assert errors(te.Weibull(), reference("groundbeef"), "concentration") == approx(
        [0.104566], 1e-4
    )
    found = errors(
        te.HMM(te.Poisson(), 2, initial="stationary"), reference("fetal_lamb"), "emissions.rate"
    )
    assert sorted(found) == approx([0.040164, 1.021311], 1e-4)


def test_published_regressions(reference):
    table, model = reference("dobson"), te.Poisson(log_rate=linear(4))
    given = np.stack(
        [table[name] == level for name in ("outcome", "treatment") for level in (2, 3)], 1
    )
    assert errors(model, table.counts, "log_rate.bias", given=given) == approx([0.170899], 1e-4)
    ratio = te.likelihood_ratio_test(te.Poisson(), model, table.counts, given=given)
    assert (ratio.statistic, ratio.df) == (approx(5.452305, 1e-5), 4)
    data, model = sm.datasets.spector.load(), te.Bernoulli(logits=linear(3))
    found = [
        errors(model, data.endog, f"logits.{name}", given=data.exog) for name in ("bias", "weight")
    ]
    assert found[0] + found[1] == approx([4.931324, 1.262941, 0.141554, 1.064564], 1e-4)
    ratio = te.likelihood_ratio_test(te.Bernoulli(), model, data.endog, given=data.exog)
    assert (ratio.statistic, ratio.p_value) == approx((15.404191, 0.00150188), 1e-5)


@pytest.mark.parametrize("kind", ["observed", "expected", "sandwich"])
@pytest.mark.parametrize("name", ["logistic", "poisson", "softmax"])
def test_regressions_equal_statsmodels(name, kind):
    (build, peer, y), given = MODELS[name], Z * [1e-3, 1, 1e4] + [0, 2000, 0]
    expected = peer(y, sm.add_constant(given)).fit(
        disp=0, cov_type="HC0" if kind == "sandwich" else "nonrobust"
    )
    te.mle(model := build().double(), y, given=given)
    weight, bias = te.infer(model, y, kind, given=given).standard_errors.values()
    found = torch.cat([bias[:, None], weight], 1)[-3:]
    np.testing.assert_allclose(found.T.squeeze(), expected.bse, 2e-4)


def test_wald_and_score_tests_equal_statsmodels():
    build, peer, y = MODELS["logistic"]
    te.mle(model := build().double(), y, given=Z)
    wald = te.wald_test(model, y, lambda m: m.logits.weight[0, :2], given=Z)
    expected = peer(y, sm.add_constant(Z)).fit(disp=0).wald_test(np.eye(4)[1:3], scalar=True)
    assert (wald.statistic, wald.p_value, wald.df) == approx(
        (expected.statistic, expected.pvalue, 2), 1e-4
    )
    score = te.score_test(model.assign("logits.weight", 0.0).freeze("logits.weight"), y, given=Z)
    expected = sm.GLM(y, np.ones(len(y)), sm.families.Binomial()).fit().score_test(exog_extra=Z)
    assert (score.statistic, score.df) == approx((expected[0].item(), 3), 1e-5)


@pytest.mark.parametrize("name", [name for name in ZOO if name != "laplace"])
def test_every_model_has_errors_that_cover_its_truth(name):
    it = Specimen(name, "cpu")
    it.train(model := copy.deepcopy(it.truth), it.x, **it.given)
    found, outer = (
        te.infer(model, it.x, kind, **it.given) for kind in ("observed", "outer_product")
    )
    assert len(found.names) == model.n_parameters and found.status == "maximum"
    ratio = found.covariance.diagonal() / outer.covariance.diagonal()
    assert 0.5 < ratio.median() < 1.6 and found.names[0] in found.summary()
    for path, true in te.inference.chart.natural_values(
        te.inference.chart.working_copy(it.truth)
    ).items():
        assert (
            (found.estimates[path] - true).abs() <= 4.5 * found.standard_errors[path] + 1e-9
        ).all()


@pytest.mark.parametrize("scale", [1e-9, 1.0, 1e9])
def test_normal_errors_at_any_scale(scale):
    x, model = torch.randn(200) * scale, te.Normal()
    te.em(model, x)
    found, sd = te.infer(model, x), x.double().std(correction=0).item()
    assert found.standard_errors["mean"].item() == approx(sd / 200**0.5, 1e-5)
    assert found.standard_errors["covariance"].item() == approx(sd**2 / 10, 1e-5)
    low, high = found.profile_interval("mean")
    assert (high - low).item() / 2 == approx(
        sd * np.expm1(stats.chi2(1).ppf(0.95) / 200) ** 0.5, 1e-4
    )


def test_information_in_natural_parameters_away_from_the_maximum():
    model, x = te.Normal(mean=1.0, covariance=4.0), np.array([0.0, 3.0, 5.0])
    z = x - 1
    cross = z.sum() / 16
    assert_close(
        te.fisher_information(model, x),
        torch.tensor([[3 / 4, cross], [cross, (z @ z) / 64 - 3 / 32]]),
        atol=1e-6,
        rtol=0,
    )
    scores = torch.tensor(np.stack([z / 4, z * z / 32 - 1 / 8]))
    assert_close(
        te.fisher_information(model, x, "outer_product"), scores @ scores.T, atol=1e-6, rtol=0
    )
    assert_close(
        te.cramer_rao_bound(model, x),
        torch.tensor([4 / 3, 32 / 3]).diag().double(),
        atol=1e-5,
        rtol=0,
    )
    assert te.parameter_names(model) == ["mean", "covariance"]
    heavy = te.StudentT(df=4.0, loc=0.0, scale=1.0).freeze("df", "scale_matrix")
    assert te.fisher_information(te.Mixture([heavy]), x, "expected").item() == approx(
        3 * 5 / 7, 0.01
    )


def test_a_profile_is_exact_where_wald_is_not():
    x, model = [0, 0, 1, 0, 1], te.Poisson(rate=0.4, dtype=torch.float64)

    def drop(rate):
        return 2 * (2 * np.log(0.4 / rate) + 5 * (rate - 0.4)) - stats.chi2(1).ppf(0.9)

    found = te.infer(model, x)
    expected = [optimize.brentq(drop, *bracket) for bracket in ((1e-3, 0.4), (0.4, 9))]
    assert [end.item() for end in found.profile_interval("rate", 0.9)] == approx(expected, 1e-5)
    assert 0 < found.intervals(0.9)["rate"][0] != approx(expected[0], 0.1)


def test_a_median_gets_its_error_from_the_scores():
    x, model = te.Laplace(loc=0.0, scale=2.0).sample(2000), te.Laplace()
    assert errors(model, x, "loc") == approx([model.scale.item() / 2000**0.5], 0.01)


def status_of(model, x, message, **aligned):
    with pytest.warns(te.FitWarning, match=message):
        found = te.infer(model, x, **aligned)
    assert message in found.summary()
    return found


@pytest.mark.parametrize("train", [te.em, te.mle])
def test_underdispersed_counts_are_a_boundary(train):
    x, model = te.Binomial(total_count=10, probs=0.5).sample(400), te.NegativeBinomial()
    with pytest.warns(te.FitWarning, match="runs to infinity"):
        train(model, x)
    found = status_of(model, x, "boundary").standard_errors
    assert (
        found["mean"].item() == approx((x.mean() / 400).sqrt().item(), 1e-3)
        and found["dispersion"].isnan()
    )


def test_one_sequence_puts_its_initial_state_on_the_boundary():
    it = Chained("poisson-mixture")
    te.em(it.truth, it.x[0])
    found = status_of(it.truth, it.x[0], "initial").standard_errors
    assert (found["transition"] > 0.01).all() and (found["emissions.rate"] > 0.1).all()


@pytest.mark.parametrize("complete", [True, False])
def test_separation_has_no_maximum(complete):
    given = np.c_[Z[:, 0], Z[:, 1] > 1.5]
    y = given[:, 0] > 0.3 if complete else MODELS["logistic"][2] | (given[:, 1] > 0)
    with pytest.warns(te.FitWarning, match="no maximum"):
        te.mle(model := te.Bernoulli(logits=linear(2)), y, given=given)
    assert (
        status_of(model, y, "No maximum exists", given=given).standard_errors["logits.bias"].isnan()
    )


def test_points_that_are_no_regular_maximum():
    tosses, coins = (
        [0, 1, 1, 0, 1] * 8,
        te.Mixture(te.Bernoulli(probs=[[0.3], [0.8]]), weights=[0.5, 0.5]),
    )
    status_of(coins, tosses, "Fit the model")
    te.em(coins, tosses)
    assert status_of(coins, tosses, "not identifiable").covariance.isnan().all()
    x = torch.tensor([-3.0, 3.0] * 20)
    twins = te.GaussianMixture(weights=[0.5, 0.5], means=[0.0, 0.0], covariances=1.0).freeze(
        "covariances", "weights"
    )
    status_of(twins, x, "saddle")
    given, model = np.c_[Z, Z[:, 0] - Z[:, 2]], te.Bernoulli(logits=linear(4))
    te.mle(model, y := MODELS["logistic"][2], given=given)
    status_of(model, y, "not identifiable", given=given)
    with pytest.raises(ValueError, match="bootstrap"):
        te.infer(te.GaussianMixture(10, 100), None)


@pytest.mark.parametrize("kind", ["nonparametric", "parametric"])
@pytest.mark.parametrize("name", ["gmm-full", "poisson-gaps", "regressions"])
def test_the_bootstrap_agrees_with_the_information(name, kind):
    it = Specimen(name, "cpu")
    te.em(it.truth, it.x, **it.given)
    found = te.bootstrap(it.truth, it.x, 40 if "gaps" in name else 300, kind, tol=1e-3, **it.given)
    for path, expected in te.infer(it.truth, it.x, **it.given).standard_errors.items():
        assert_close(found.standard_errors[path], expected, rtol=0.35, atol=0)
    low, high = found.intervals()["weights"]
    assert ((low < it.truth.weights) & (it.truth.weights < high)).all()


@pytest.mark.parametrize("make", [lambda: Specimen("gmm-full", "cpu"), lambda: Chained("gmm-full")])
def test_replicates_from_new_starts_are_put_in_order(make):
    it = make()
    te.em(it.truth, it.x, **(aligned := getattr(it, "aligned", {})))
    found = te.bootstrap(it.truth, it.x, 8, "parametric", restarts=3, tol=0.01, **aligned)
    assert (
        max(error.max() for path, error in found.standard_errors.items() if path != "initial") < 0.5
    )


def test_the_number_of_components_is_tested_by_simulation():
    one, two = torch.randn(150), torch.randn(150) + 4 * (torch.arange(150) % 2)
    null, alternative = te.Normal(), te.GaussianMixture(2, 1, "tied")
    results = [te.likelihood_ratio_test(null, alternative, x, n_bootstrap=99) for x in (one, two)]
    assert results[0].method == "bootstrap" and results[0].p_value > 0.05
    assert results[1].p_value == approx(0.01)
    with pytest.raises(ValueError, match="smaller model first"):
        te.likelihood_ratio_test(alternative, null, one)


def test_the_number_of_autoregressive_states_is_tested_by_simulation():
    x = torch.randn(60).cumsum(0) + 9 * torch.randn(60) * (torch.arange(60) > 30)
    models = (te.HMM(te.Normal(mean=linear(1)), k, lags=1) for k in (1, 2))
    assert te.likelihood_ratio_test(
        *models, x, n_bootstrap=4, restarts=2, max_iter=20
    ).p_value == approx(0.2)


def test_coverage_size_and_the_bound_hold_in_simulation():
    truth, fits, n = te.Gamma(concentration=3.0, rate=2.0, dtype=torch.float64), 4000, 200
    x, groups = truth.sample(fits * n), torch.arange(fits).repeat_interleave(n)
    te.em(model := te.Gamma(batch_shape=fits), x, groups=groups)
    low, high = te.infer(model, x, groups=groups).intervals()["rate"]
    assert 0.94 < ((low < 2) & (high > 2)).double().mean() < 0.96
    assert model.rate.var().item() == approx(te.cramer_rao_bound(truth, x[:n])[1, 1].item(), 0.1)
    null = te.Gamma(concentration=3.0, batch_shape=fits, dtype=torch.float64).freeze(
        "concentration"
    )
    assert (
        0.04
        < (te.likelihood_ratio_test(null, model, x, groups=groups).p_value < 0.05).double().mean()
        < 0.06
    )


@pytest.mark.parametrize("kind", ["full", "tied", "diag", "spherical"])
def test_criteria_equal_scikit_learns(kind):
    x, model = Specimen("gmm-full", "cpu").x, te.GaussianMixture(3, 2, kind)
    te.em(model, x)
    peer = GaussianMixture(
        3, covariance_type=kind, tol=1e-10, reg_covar=0, means_init=model.means.detach()
    ).fit(x)
    assert (te.aic(model, x).item(), te.bic(model, x).item()) == approx(
        (peer.aic(x.numpy()), peer.bic(x.numpy()))
    )
    assert te.icl(model, x).item() == approx(
        peer.bic(x.numpy()) + 2 * stats.entropy(peer.predict_proba(x), axis=1).sum()
    )
    assert te.aic(model, x) - te.aic(model.freeze("means"), x) == approx(12)


@pytest.mark.parametrize("criterion", ["bic", "icl", "held_out"])
def test_select_finds_the_truth(criterion):
    candidates = [te.GaussianMixture(k, 2, kind) for k in (2, 3) for kind in ("full", "tied_diag")]
    found = te.select(candidates, Specimen("gmm-full", "cpu").x, criterion, restarts=2)
    assert found.table[0]["model"] == "full, K=3" and found.best is found.models["full, K=3"]
    assert (
        len(str(found).splitlines()) == 6 and len(te.plot.selection(found).get_legend().texts) == 2
    )


def test_a_collapsed_candidate_does_not_win():
    x = torch.cat([torch.randn(200), torch.zeros(3)])
    spike = te.GaussianMixture(
        weights=[0.9, 0.1], means=[0.0, 0.0], covariances=[[[1.0]], [[1e-7]]]
    )
    found = te.select({"spike": spike, "plain": te.Normal()}, x)
    assert found.table[0]["model"] == "plain" and found.table[1]["bic"] < found.table[0]["bic"]
