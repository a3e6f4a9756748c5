"""Intervals, names, weights and comparisons of likelihoods, against statsmodels and SciPy."""

import re
from operator import attrgetter

import numpy as np
import pytest
import statsmodels.api as sm
import torch
from scipy import optimize, special, stats
from torch import distributions, nn
from torch.testing import assert_close
from zoo import ZOO, Specimen

import torchem as te
from torchem.inference.chart import working_copy
from torchem.inference.comparison import with_lags_of
from torchem.numerics import matching
from torchem.parameters import Probability

approx = pytest.approx
Z95 = stats.norm.ppf(0.975)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def wrapped(*sizes):
    return nn.Sequential(nn.Linear(*sizes))


def ends_of(profile, estimate, reach):
    """Where a profile log-likelihood has fallen as far as a 95% interval allows."""
    best = profile(estimate)
    return [
        optimize.brentq(lambda v: best - profile(v) - Z95**2 / 2, estimate, estimate + way * reach)
        for way in (-1, 1)
    ]


@pytest.mark.parametrize(("layer", "path"), [(nn.Linear, "logits"), (wrapped, "logits.0")])
def test_a_coefficients_profile_equals_statsmodels(rng, layer, path):
    given = rng.normal(size=(50, 2))
    y = (rng.random(50) < special.expit(given @ [1.5, -0.5])) * 1.0
    te.mle(model := te.Bernoulli(logits=layer(2, 1)).double(), y, given=given)
    found, design = te.infer(model, y, given=given), np.c_[given, np.ones(50)]
    ends = [torch.stack(found.profile_interval(f"{path}.{name}")) for name in ("weight", "bias")]
    ends = torch.cat([end.flatten(1) for end in ends], 1)
    for j, estimate in enumerate(sm.Logit(y, design).fit(disp=0).params):

        def profile(value, j=j):
            others = np.delete(design, j, 1)
            return sm.GLM(y, others, sm.families.Binomial(), value * design[:, j]).fit().llf

        assert ends[:, j].tolist() == approx(ends_of(profile, estimate, 3), abs=1e-4)


def test_a_profile_of_a_slope_in_a_mixture_equals_scipys(rng):
    x = rng.normal(size=120)
    y = np.where(rng.random(120) < 0.5, 3 + x, -x) + 0.7 * rng.normal(size=120)
    model = te.Mixture(te.Normal(mean=nn.Linear(1, 1), covariance_type="tied"), 2).double()
    te.em(model, y, given=x)
    (slope, other), biases = (p.flatten().tolist() for p in model.components.mean.parameters())

    def profile(value):
        def loss(v):
            first = stats.norm.logpdf(y, v[0] + value * x, np.exp(v[3])) + special.log_expit(v[4])
            second = stats.norm.logpdf(y, v[1] + v[2] * x, np.exp(v[3])) + special.log_expit(-v[4])
            return -np.logaddexp(first, second).sum()

        return -optimize.minimize(loss, [*biases, other, -0.3, 0]).fun

    ends = te.infer(model, y, given=x).profile_interval(lambda m: m.components.mean.weight[0])
    assert [end.item() for end in ends] == approx(ends_of(profile, slope, 0.5), abs=1e-4)


@pytest.mark.parametrize("layer", [nn.Linear, wrapped])
@pytest.mark.parametrize("kind", ["observed", "expected", "sandwich"])
def test_shifted_covariates_have_the_errors_of_centred_ones(rng, layer, kind):
    plain, shift, unit = (
        rng.random((200, 3)),
        np.array([1.7e9, 2000, 0]),
        np.array([3600, 20, 1e-9]),
    )
    y, given = rng.poisson(np.exp(plain @ [1, -1, 0.5])), shift + unit * plain
    peer = sm.Poisson(y, np.c_[plain, np.ones(200)]).fit(
        disp=0, cov_type="HC0" if kind == "sandwich" else "nonrobust"
    )
    change = np.r_[np.c_[np.diag(1 / unit), np.zeros(3)], [[*(-shift / unit), 1]]]
    model = te.Poisson(log_rate=layer(3, 1)).double()
    nn.utils.vector_to_parameters(torch.tensor(change @ peer.params), model.parameters())
    found, expected = te.infer(model, y, kind, given=given), change @ peer.cov_params() @ change.T
    assert found.status == "maximum"
    np.testing.assert_allclose(found.covariance, expected, 1e-5)
    if kind == "expected":
        np.testing.assert_allclose(te.cramer_rao_bound(model, y, given=given), expected, 1e-5)
    joint = te.wald_test(
        model, y, lambda m: nn.utils.parameters_to_vector(m.parameters()), kind, given=given
    )
    assert joint.statistic == approx(peer.wald_test(np.eye(4), scalar=True).statistic, 1e-4)


def test_epoch_seconds_are_identified_and_their_copy_is_not(rng):
    hours = np.linspace(0, 1, 200)
    y, given = 100 * hours + rng.normal(size=200), 1.7e9 + 3600 * hours[:, None]
    te.em(model := te.Normal(mean=nn.Linear(1, 1)).double(), y, given=given)
    expected = sm.OLS(y, sm.add_constant(hours)).fit().bse[1] * (198 / 200) ** 0.5 / 3600
    assert te.infer(model, y, given=given).standard_errors["mean.weight"].item() == approx(expected)
    given = np.c_[given, given / 60 + 5]
    te.em(model := te.Normal(mean=nn.Linear(2, 1)).double(), y, given=given)
    with pytest.warns(te.FitWarning, match="not identifiable"):
        te.infer(model, y, given=given)


def test_a_wrapped_softmax_has_the_errors_of_contrasts(rng):
    given, y = rng.normal(size=(200, 2)), rng.integers(0, 3, 200)
    te.mle(model := te.Categorical(logits=wrapped(2, 3)).double(), y, given=given)
    expected = sm.MNLogit(y, sm.add_constant(given)).fit(disp=0).bse[1:].T
    found = te.infer(model, y, given=given).standard_errors["logits.0.weight"]
    np.testing.assert_allclose(found[1:], expected, 1e-3)


def test_the_bootstrap_of_a_softmax_is_of_contrasts(rng):
    given, y = rng.normal(size=(300, 1)), rng.integers(0, 3, 300)
    te.mle(model := te.Categorical(logits=nn.Linear(1, 3)), y, given=given)
    found = te.bootstrap(model, y, 200, given=given, seed=0).standard_errors
    expected = te.infer(model, y, given=given).standard_errors
    assert_close(found["logits.weight"], expected["logits.weight"], rtol=0.2, atol=0)


def test_the_bootstrap_of_an_angle_goes_round(rng):
    x = stats.vonmises(4, np.pi).rvs(200, rng)
    te.em(model := te.VonMises(), x)
    found, expected = te.bootstrap(model, x, 200, seed=0), te.infer(model, x)
    assert found.standard_errors["loc"].item() == approx(
        expected.standard_errors["loc"].item(), 0.2
    )


def assert_names_are_values(model, x, **aligned):
    found, work = te.infer(model, x, **aligned), working_copy(model)
    for path, value in found.estimates.items():
        assert_close(value, attrgetter(path)(work).detach())
        error = found.delta(attrgetter(path))[1]
        assert_close(found.standard_errors[path].nan_to_num(), error.nan_to_num())
    lines = re.findall(r"^([a-z_\d.]+)(\[.*?\])? +(\S+)", found.summary(), re.M)
    printed = {path + index: float(value) for path, index, value in lines}
    assert len(printed) == len(lines) and set(found.names) <= set(printed)
    for path, index, value in lines:
        entry = attrgetter(path)(work)[tuple(map(int, re.findall(r"\d+", index)))]
        assert float(value) == approx(entry.item(), 1e-4)


@pytest.mark.parametrize("name", [name for name in ZOO if name != "only-density"])  # no attributes
def test_every_name_is_the_value_that_it_names(name):
    it = Specimen(name, "cpu")
    it.train(it.truth, it.x, **it.given)
    assert_names_are_values(it.truth, it.x, **it.given)


def test_a_factor_model_names_its_loadings_and_noise():
    it = Specimen("low-rank", "cpu")
    te.em(
        model := te.StudentT(n_features=4, covariance_type="low_rank", rank=1, df=9.0).freeze("df"),
        it.x,
    )
    assert_names_are_values(model, it.x)
    found = te.infer(model, it.x)
    assert list(found.estimates) == ["loc", "loadings", "noise"]
    assert_close(found.estimates["scale_matrix"], model.scale_matrix.detach())
    place = found.names.index("noise[2]")
    assert_close(found.covariance[place, place].sqrt(), found.standard_errors["noise"][2])


def test_wald_intervals_are_on_the_logit_and_log_scales():
    tosses = [1] + [0] * 19
    te.em(coin := te.Bernoulli().double(), tosses)
    found = te.infer(coin, tosses)
    expected = special.expit(sm.Logit(tosses, np.ones(20)).fit(disp=0).conf_int()[0])
    assert [end.item() for end in found.intervals()["probs"]] == approx(expected)
    assert f"{expected[0]:.5g}" in found.summary()
    te.em(counts := te.Poisson().double(), tosses)
    expected = np.exp(sm.Poisson(tosses, np.ones(20)).fit(disp=0).conf_int()[0])
    assert [end.item() for end in te.infer(counts, tosses).intervals()["rate"]] == approx(expected)


ROWS = [[0.0, 1.0], [1.0, 0.5], [0.3, 2.0], [2.0, 1.1], [30.0, 30.0], [31.0, 32.0], [33.0, 30.5]]


@pytest.mark.parametrize(
    ("build", "x", "path", "high"),
    [
        (lambda: te.GaussianMixture(2, 2, "diag"), ROWS, "weights", 1),
        (lambda: te.GaussianMixture(2, 2, "diag"), ROWS, "covariances", np.inf),
        (lambda: te.Categorical(n_categories=3), [0, 1, 1, 1, 1, 1, 2], "probs", 1),
        (te.Normal, [0.0, 1.0, 3.0], "covariance", np.inf),
        (te.LogNormal, [1.0, 3.0], "scale", np.inf),
        (te.Gamma, [1.0, 2.0, 5.0], "concentration", np.inf),
        (lambda: te.from_torch(distributions.Geometric), [0, 0, 0, 0, 1], "probs", 1),
        (
            lambda: te.HMM(te.Poisson(), 2, initial="stationary"),
            [1, 2, 1, 40, 50, 2, 1],
            "initial",
            1,
        ),
    ],
)
def test_intervals_stay_in_range(build, x, path, high):
    te.mle(model := build(), x)
    found = te.infer(model, x)
    (low, top), value = found.intervals(0.9999)[path], found.estimates[path]
    assert ((low > 0) & (low < value) & (value < top) & (top < high)).all()
    assert (3.9 * found.standard_errors[path] > value.minimum(high - value)).any()


def test_a_sandwich_tells_sampling_weights_from_frequencies(rng):
    x, weights = rng.normal(size=500), rng.lognormal(6, 0.7, 500)
    y, model = (rng.random(500) < special.expit(x)) * 1.0, te.Bernoulli(logits=nn.Linear(1, 1))

    def error(weights, kind="sandwich", **keywords):
        te.mle(model, y, given=x, sample_weight=weights)
        found = te.infer(model, y, kind, given=x, sample_weight=weights, **keywords)
        return found.standard_errors["logits.weight"].item()

    def peer(y, x, **weights):
        return sm.GLM(y, sm.add_constant(x), sm.families.Binomial(), **weights).fit(cov_type="HC0")

    expected = peer(y, x, var_weights=weights).bse[1]
    for scale in (1, 1e-4):
        assert error(scale * weights, weight_type="sampling") == approx(expected, 1e-4)
    counts = rng.integers(0, 4, 500)
    expected = peer(y.repeat(counts), x.repeat(counts)).bse[1]
    assert error(counts) == approx(expected, 1e-4)
    assert error(counts / 2, weight_type="frequency") == approx(expected * 2**0.5, 1e-4)
    with pytest.raises(ValueError, match="holds fractions"):
        error(weights)
    with pytest.raises(ValueError, match="do not hold for sampling weights"):
        error(weights, "observed", weight_type="sampling")


def autoregression(lags, others=0):
    return te.HMM(te.Normal(mean=nn.Linear(lags + others, 1)), 1, lags=lags).double()


@pytest.mark.parametrize("unit", [1.0, 1000.0])
def test_lags_are_compared_on_the_same_steps(rng, unit):
    x = unit * rng.normal(size=80).cumsum()
    peers = [sm.tsa.AutoReg(x, lags, hold_back=3).fit() for lags in (0, 1, 3)]
    found = te.select({0: te.Normal(), 1: autoregression(1), 3: autoregression(3)}, x)
    rows = sorted(found.table, key=lambda row: row["model"])
    assert [row["log_likelihood"] for row in rows] == approx([peer.llf for peer in peers])
    assert [row["bic"] for row in rows] == approx([peer.bic for peer in peers])
    for null, peer in ((te.Normal(), peers[0]), (autoregression(1), peers[1])):
        ratio = te.likelihood_ratio_test(null, autoregression(3), x)
        assert ratio.statistic == approx(2 * (peers[2].llf - peer.llf))


def test_held_out_scores_and_weights_follow_the_steps(rng):
    x, given = ([rng.normal(size=(n, 1)) for n in range(9, 15)] for _ in "xg")
    aligned = {"sample_weight": [1, 2, 1, 3, 1, 1], "seed": 0}
    found = te.select(
        {"short": autoregression(1, 1), "long": autoregression(2, 1)},
        x,
        "held_out",
        given=given,
        **aligned,
    )
    later = [[part[1:] for part in parts] for parts in (x, given)]
    expected = te.held_out_log_likelihood(autoregression(1, 1), later[0], given=later[1], **aligned)
    assert {row["model"]: row["held_out"] for row in found.table}["short"] == approx(
        expected.item()
    )


def test_the_bootstrap_test_gives_each_model_its_own_lags(rng):
    x = torch.randn(3, 8, 1).double()
    x[:, :2] = x[0, :2]
    (one, _), (every, _) = (autoregression(2).read(part, "torch") for part in (x[:1], x))
    assert_close(with_lags_of(autoregression(2), every.x, one).given, every.given)
    noise, models = rng.normal(size=120), (autoregression(1), autoregression(2))
    simulated, limit = (
        te.likelihood_ratio_test(*models, noise, method=method, n_bootstrap=199, seed=0)
        for method in ("bootstrap", "chi2")
    )
    assert simulated.p_value == approx(limit.p_value, abs=0.09)


def test_published_lags_of_a_switching_autoregression(reference):
    models = (
        te.HMM(
            te.Normal(mean=nn.Linear(p, 1), covariance_type="tied"), 2, initial="stationary", lags=p
        )
        for p in (1, 2)
    )
    found = te.likelihood_ratio_test(*models, 100 * reference("rgnp").rgnp, seed=0)
    assert found.statistic == approx(13.5475, abs=0.01)


class Counts(te.Family):
    """A user's geometric distribution, which does not say that it is discrete."""

    def __init__(self):
        super().__init__(1, (), probs=te.Slot(Probability(), (), (1,)))

    def log_density(self, rows):
        return rows.x[:, 0] * (-self.slots["probs"]()).log1p() + self.slots["probs"]().log()


def inflated(family, value=0.0):
    return te.Mixture([te.PointMass(value=value), family])


COUNTS = np.array([0, 0, 0, 0, 1, 1, 2, 3, 4, 9, 12.0])
PAIRS, EVENTS, BINS = (np.c_[COUNTS + 1, other] for other in (COUNTS[::-1], COUNTS < 4, COUNTS + 2))


@pytest.mark.parametrize(
    ("build", "x"),
    [
        (lambda: [te.NegativeBinomial(), te.Exponential()], COUNTS),
        (lambda: [te.Normal(), te.HMM(te.Poisson(), 2)], COUNTS),
        (lambda: [te.Exponential(), inflated(te.Exponential())], COUNTS),
        (lambda: [inflated(te.Normal(), 1.0), inflated(te.Normal())], COUNTS),
        (lambda: [te.Poisson(), te.Mixture([te.Poisson(), te.Normal()])], COUNTS),
        (lambda: [te.Product([te.Poisson(), te.Normal()]), te.Normal(n_features=2)], PAIRS),
        (lambda: [te.Censored(te.Poisson()), te.Censored(te.Weibull())], EVENTS),
    ],
)
def test_a_density_is_not_compared_with_a_mass(build, x):
    with pytest.raises(ValueError, match="cannot be compared"):
        te.select(build(), x)
    with pytest.raises(ValueError, match="cannot be compared"):
        models = sorted(build(), key=lambda model: model.n_parameters)
        te.likelihood_ratio_test(models[0].freeze(), models[1], x)


@pytest.mark.parametrize(
    ("build", "x"),
    [
        (lambda: [te.Poisson(), inflated(te.Poisson()), Counts()], COUNTS),
        (lambda: [inflated(te.Exponential()), inflated(te.LogNormal())], COUNTS),
        (lambda: [te.Gamma(), inflated(te.Exponential())], COUNTS + 1),
        (
            lambda: [
                te.Product([te.Gamma(), te.Poisson()]),
                te.Product([te.Geometric(), te.LogNormal()], columns=[1, 0]),
            ],
            PAIRS,
        ),
        (lambda: [te.Censored(te.Exponential()), te.Censored(te.Weibull())], EVENTS),
        (lambda: [te.Censored(one(), "interval") for one in (te.Poisson, te.Gamma)], BINS),
    ],
)
def test_models_of_one_measure_are_ranked(build, x):
    found = te.select(build(), x)
    assert found.table[0]["bic"] == approx(min(te.bic(m, x).item() for m in found.models.values()))


@pytest.mark.parametrize("k", [1, 2, 3, 7, 40])
def test_a_matching_is_optimal(k):
    overlap = torch.cat([torch.randn(40, k, k), torch.randint(3, (40, k, k))]).double()
    for matrix, order in zip(overlap.numpy().copy(), matching(overlap).numpy()):
        best = matrix[optimize.linear_sum_assignment(matrix, maximize=True)].sum()
        assert sorted(order) == list(range(k)) and matrix[range(k), order].sum() == approx(best)
