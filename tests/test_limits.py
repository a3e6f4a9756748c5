"""Values that run to a limit or to infinity, as the fit and `infer` each report them."""

import warnings

import numpy as np
import pytest
import torch
from scipy import optimize, special
from torch import distributions, nn

import torchem as te
from torchem.fitting.limits import runaways
from torchem.fitting.problem import Problem
from torchem.inference.likelihood import dataset_of

pytestmark = pytest.mark.filterwarnings("ignore::torchem.FitWarning")

N, RNG = 200, np.random.default_rng(0)
G, RARE = RNG.normal(size=(N, 2)), (RNG.random(N) < 0.1) * 1.0
GIVEN, NOISE = np.c_[G, RARE], RNG.normal(size=N)
COINS, COUNTS = (RNG.random(N) < special.expit(G[:, 0])) * 1.0, RNG.poisson(np.exp(1 + G[:, 0] / 2))
NARROW, FLAT, TIMES = RNG.binomial(4, 0.5, N) * 1.0, RNG.random(N), RNG.weibull(2, N)
DOSE, CLASSES = RNG.integers(0, 7, N), RNG.integers(0, 3, N)


def adam(parameters):
    return torch.optim.Adam(parameters, 0.2)


TRAINERS = {
    "em": te.em,
    "mle": te.mle,
    "gem": lambda model, x, **options: te.GEMTrainer(model).fit(x, **options),
    "adam": lambda model, x, **options: te.mle(model, x, adam, max_iter=150, **options),
}


def wrapped(*sizes):
    return nn.Sequential(nn.Linear(*sizes))


class Offset(nn.Linear):
    def forward(self, given):
        return super().forward(given[:, :-1]) + given[:, -1:]


def kinds(fit):
    return [repair.kind for repair in fit.repairs]


BOUNDARIES = {
    "dispersion": (te.NegativeBinomial, NARROW, ["limit"]),
    "df": (te.StudentT, FLAT, ["limit"]),
    "probs[1], probs[2]": (
        lambda: te.Bernoulli(n_features=3),
        np.c_[COINS, 0 * FLAT, FLAT > 0],
        [],
    ),
    "rate[1]": (lambda: te.Poisson(n_features=2), np.c_[COUNTS, 0 * FLAT], []),
    "probs[0, 3]": (lambda: te.Categorical(n_categories=4), CLASSES, []),
    "weights[0]": (lambda: te.Mixture([te.PointMass(), te.Poisson()]), NARROW, []),
}


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize("name", BOUNDARIES)
def test_a_limit_is_a_boundary_under_every_trainer(name, trainer):
    build, x, repairs = BOUNDARIES[name]
    fit = TRAINERS[trainer](model := build(), x)
    assert kinds(fit) == repairs
    found = te.infer(model, x)
    assert found.status == "boundary" and found.message.endswith(f"They are {name}.")


@pytest.mark.parametrize("value", [10.0, 100.0, 1e5, 1e16])
def test_a_limit_is_found_from_anywhere_on_the_way(value):
    model = te.NegativeBinomial(mean=NARROW.mean(), dispersion=value)
    found = te.infer(model, NARROW)
    error = (NARROW.mean() * (1 + NARROW.mean() / value) / N) ** 0.5
    assert found.status == "boundary" and found.standard_errors["mean"].item() == pytest.approx(
        error, 1e-4
    )
    te.em(model := te.StudentT(df=value).freeze("df"), FLAT)
    assert te.infer(model.unfreeze(), FLAT).status == "boundary"
    assert (
        te.infer(te.NegativeBinomial(mean=3.0, dispersion=10.0), COUNTS).status == "not_converged"
    )


def test_each_column_and_group_has_its_own_limit():
    x = np.r_[np.c_[NARROW, COUNTS], np.c_[COUNTS, COUNTS]]
    model, groups = te.NegativeBinomial(n_features=2, batch_shape=2), np.arange(2).repeat(N)
    assert te.em(model, x, groups=groups).repairs == (("limit", "dispersion", ((0,),)),)
    found = te.infer(model, x, groups=groups)
    assert found.statuses == ("boundary", "maximum")
    assert found.standard_errors["dispersion"].isnan().tolist() == [[True, False], [False, False]]


@pytest.mark.parametrize(
    ("build", "x", "given"),
    [
        (lambda: te.from_torch(distributions.StudentT), FLAT, None),
        (lambda: te.NegativeBinomial(log_mean=nn.Linear(2, 1)), NARROW, G),
        (lambda: te.NegativeBinomial(log_dispersion=nn.Linear(1, 1)), NARROW, RARE),
    ],
)
def test_limits_beside_modules(build, x, given):
    assert kinds(te.mle(model := build(), x, given=given)) == ["limit"]
    assert te.infer(model, x, given=given).status == "boundary"


def test_an_empty_component_has_no_errors_and_the_other_keeps_its_own():
    te.mle(model := te.Mixture(te.Poisson(rate=[[3.0], [900.0]])), NARROW, adam, max_iter=150)
    found = te.infer(model, NARROW)
    kept, empty = found.standard_errors["components.rate"].flatten().tolist()
    assert found.status == "boundary" and np.isnan(empty)
    assert kept == pytest.approx((NARROW.mean() / N) ** 0.5, 0.01)


EVENTS = np.c_[TIMES.clip(0, 1.2), (TIMES < 1.2) * (1 - RARE)]
SEPARATED = {
    "complete": (lambda f: te.Bernoulli(logits=f(3, 1)), G @ [1, 0.5] > 0.3, GIVEN),
    "indicator": (lambda f: te.Bernoulli(logits=f(3, 1)), COINS * (1 - RARE), GIVEN),
    "reference": (lambda f: te.Bernoulli(logits=f(3, 1)), COINS * (1 - RARE), np.c_[G, 1 - RARE]),
    "ties": (
        lambda f: te.Bernoulli(logits=f(2, 1)),
        np.where(DOSE == 3, COINS, DOSE > 3),
        np.c_[DOSE, G[:, 0]],
    ),
    "cell": (lambda f: te.Poisson(log_rate=f(3, 1)), COUNTS * (1 - RARE), GIVEN),
    "softmax": (lambda f: te.Categorical(logits=f(3, 3)), CLASSES % (3 - RARE), GIVEN),
    "gate": (lambda f: te.Mixture(te.Normal(), 2, logits=f(2, 2)), NOISE + 9 * (G[:, 0] > 0), G),
    "zeros": (
        lambda f: te.Mixture([te.PointMass(), te.Poisson()], logits=f(3, 2)),
        np.where(RARE, 1 + COUNTS, COINS * COUNTS),
        GIVEN,
    ),
    "censored": (lambda f: te.Censored(te.LogNormal(loc=f(3, 1))), EVENTS, GIVEN),
    "offset": (
        lambda f: te.Poisson(log_rate=Offset(3, 1)),
        COUNTS * (1 - RARE),
        np.c_[GIVEN, FLAT],
    ),
}


@pytest.mark.parametrize("trainer", ["mle", "gem"])
@pytest.mark.parametrize("name", SEPARATED)
def test_separation_is_named_by_the_fit_and_by_infer(name, trainer):
    build, y, given = SEPARATED[name]
    with pytest.warns(te.FitWarning, match="no maximum") as caught:
        fit = TRAINERS[trainer](model := build(nn.Linear), y, given=given)
    assert kinds(fit) == ["separation"] and len(caught) == 1
    assert model(y, given=given).sum().item() == pytest.approx(fit.log_likelihood.item(), abs=1e-2)
    assert te.infer(model, y, given=given).status == "no_maximum"


@pytest.mark.parametrize("name", SEPARATED)
def test_infer_sees_separation_in_a_wrapped_module_that_stopped_early(name):
    build, y, given = SEPARATED[name]
    te.mle(model := build(wrapped).double(), y, adam, given=given, max_iter=20)
    assert te.infer(model, y, given=given).status == "no_maximum"


def test_spare_iterations_settle_what_a_slow_optimizer_left():
    build, y, given = SEPARATED["ties"]
    te.mle(model := build(nn.Linear).double(), y, adam, given=given, max_iter=150)
    before, problem = (
        model.logits.weight.clone(),
        Problem(model, dataset_of(model, y, {"given": given})),
    )
    with torch.no_grad():
        assert [one.kind for one in runaways(problem, 30)] == ["separation"]
    assert torch.equal(model.logits.weight, before)


def separates(given, y):
    """By linear programming: some direction has no row on the wrong side, and one on the right."""
    signed = np.c_[given, np.ones(len(y))] * (2 * y[:, None] - 1)
    return optimize.linprog(-signed.sum(0), -signed, 0 * y, bounds=(-1, 1)).fun < -1e-7


def test_small_logistic_regressions_agree_with_linear_programming():
    rng, fits, n = np.random.default_rng(1), 120, 25
    given = np.c_[rng.normal(size=(fits * n, 2)), np.arange(fits * n) % 6 == 0]
    y = (rng.random(fits * n) < special.expit(given @ [2.5, -1, 1])) * 1.0
    expected = [separates(*pair) for pair in zip(given.reshape(fits, n, 3), y.reshape(fits, n))]
    model = te.Bernoulli(logits=nn.Linear(3, 1), batch_shape=fits).double()
    aligned = {"given": given, "groups": np.arange(fits).repeat(n)}
    (repair,) = te.mle(model, y, **aligned).repairs
    assert 20 < sum(expected) < 100
    assert [index for (index,) in repair.components] == np.flatnonzero(expected).tolist()
    statuses = te.infer(model, y, **aligned).statuses
    assert statuses == tuple("no_maximum" if one else "maximum" for one in expected)


def test_a_rare_indicator_outside_the_sample_is_found():
    rng = np.random.default_rng(0)
    given = np.c_[rng.normal(size=20_000), np.isin(np.arange(20_000), [1, 2, 5])]
    y = rng.poisson(np.exp(given[:, 0] / 2)) * (1 - given[:, 1])
    assert kinds(te.mle(te.Poisson(log_rate=nn.Linear(2, 1)), y, given=given)) == ["separation"]
    y[1] = 1
    assert not te.mle(te.Poisson(log_rate=nn.Linear(2, 1)), y, given=given).repairs


def test_healthy_fits_and_networks_give_no_alarm():
    x = np.sort(G[:, 0])
    y, overlapping = x > 0, (x > 0) ^ np.isin(np.arange(N), (x <= 0).sum() - np.arange(2))
    shrunk = te.Bernoulli(logits=nn.Linear(1, 1))
    shrunk.set_prior("logits.weight", distributions.Normal(0.0, 10.0))
    with warnings.catch_warnings():
        warnings.simplefilter("error", te.FitWarning)
        for model, outcomes in ((te.Bernoulli(logits=nn.Linear(1, 1)), overlapping), (shrunk, y)):
            te.mle(model, outcomes, given=x)
            assert te.infer(model, outcomes, given=x).status == "maximum"
            assert model.logits.weight.item() > 10
        te.em(
            model := te.NegativeBinomial(),
            np.random.default_rng(0).negative_binomial(100, 0.98, 60_000),
        )
        assert model.dispersion.item() > 30 * model.mean.item()
    network = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))
    fit = te.mle(te.Bernoulli(logits=network), y, given=x, max_iter=100)
    assert fit.log_likelihood > -2 and not fit.repairs


def test_a_fit_with_no_sign_of_a_limit_makes_no_pass(monkeypatch):
    for model, x, given in (
        (te.Bernoulli(logits=nn.Linear(3, 1)), COINS, GIVEN),
        (te.NegativeBinomial(), COUNTS, None),
        (te.GaussianMixture(2, 2), G, None),
    ):
        te.mle(model, x, given=given)
        problem = Problem(model, dataset_of(model, x, {"given": given}))
        monkeypatch.setattr(model, "log_density", None)
        assert runaways(problem, 100) == []


def test_select_does_not_hold_a_harmless_limit_against_a_fit():
    found = te.select({"limit": te.NegativeBinomial(), "wide": te.Geometric()}, NARROW)
    assert (found.table[0]["model"], found.table[0]["status"]) == ("limit", "converged")
    with pytest.warns(te.FitWarning, match="no_maximum"):
        te.select([te.Bernoulli(), te.Bernoulli(logits=nn.Linear(2, 1))], G[:, 0] > 0, given=G)


@pytest.mark.parametrize("train", [te.em, te.mle])
def test_a_heywood_case_is_a_boundary(reference, train):
    x, model = reference("mtcars"), te.Normal(n_features=11, covariance_type="low_rank", rank=4)
    train(model, x, seed=0)
    found = te.infer(model, x)
    assert found.message.endswith("They are noise[2].")
    expected = (x.var(ddof=0) / len(x)) ** 0.5
    np.testing.assert_allclose(found.standard_errors["mean"], expected, 1e-3)


def test_separation_is_seen_through_float32s_rounding():
    y = COINS + 2 * (G[:, 1] > 0)
    te.mle(model := te.Categorical(logits=wrapped(2, 4)).double(), y, given=G)
    assert kinds(te.mle(model.float(), y, given=G, max_iter=0)) == ["separation"]
