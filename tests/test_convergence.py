"""A fit that says "converged" is at a maximum, with any module and from any start."""

import copy
import warnings
from itertools import pairwise

import numpy as np
import pytest
import statsmodels.api as sm
import torch
from scipy import stats
from torch import distributions, nn
from zoo import gem

import torchem as te
from torchem.fitting.ascent import Ascent

approx = pytest.approx
TRAINERS = pytest.mark.parametrize("train", [te.mle, gem])


def total(fit):
    return fit.log_likelihood.item()


class ByHand(nn.Module):
    """A linear predictor of raw Parameters, whose last column is an offset."""

    def __init__(self, n):
        super().__init__()
        self.slopes, self.intercept = nn.Parameter(torch.randn(n)), nn.Parameter(torch.randn(()))

    def forward(self, given):
        return given[:, :-1] @ self.slopes + self.intercept + given[:, -1]


class WithOffset(nn.Linear):
    def forward(self, given):
        return super().forward(given[:, :-1]) + given[:, -1:]


class Probit(nn.Module):
    def __init__(self, predictor):
        super().__init__()
        self.predictor = predictor

    def forward(self, given):
        return torch.special.ndtr(self.predictor(given))


def weibull_maximum(y, design, offset):
    """y^k is exponential, so each shape k leaves a gamma regression."""
    from scipy.optimize import minimize_scalar

    def loss(k):
        family = sm.families.Gamma(sm.families.links.Log())
        scale = sm.GLM(y**k, design, family, offset=k * offset).fit(tol=1e-12).mu ** (1 / k)
        return -stats.weibull_min.logpdf(y, k, scale=scale).sum()

    return -minimize_scalar(loss, bounds=(1, 3)).fun


def glm(family):
    return lambda y, design, offset: sm.GLM(y, design, family, offset=offset).fit().llf


LINKS = {
    "logit": (
        lambda m: te.Bernoulli(logits=m),
        lambda rng, eta: rng.logistic(eta) > 0,
        glm(sm.families.Binomial()),
    ),
    "probit": (
        lambda m: te.Bernoulli(probs=Probit(m)),
        lambda rng, eta: rng.normal(eta) > 0,
        glm(sm.families.Binomial(sm.families.links.Probit())),
    ),
    "poisson": (
        lambda m: te.Poisson(log_rate=m),
        lambda rng, eta: rng.poisson(np.exp(eta + 3)),
        glm(sm.families.Poisson()),
    ),
    "weibull": (
        lambda m: te.Weibull(log_scale=m),
        lambda rng, eta: 100 * np.exp(eta) * rng.weibull(1.7, len(eta)),
        weibull_maximum,
    ),
    "normal": (
        lambda m: te.Normal(mean=m),
        lambda rng, eta: rng.normal(eta),
        glm(sm.families.Gaussian()),
    ),
}


def regression(link, seed, n=400):
    """With covariates in the units of real tables, and the peer's maximum."""
    rng = np.random.default_rng(seed)
    z, offset = rng.normal(size=(n, 3)), rng.normal(0, 0.5, n)
    y = LINKS[link][1](rng, z @ [0.6, -0.4, 0.2] + offset) * 1.0
    given = np.c_[z * [500, 1e-3, 8] + [800, 0, 2000], offset]
    return y, given, LINKS[link][2](y, sm.add_constant(z), offset)


@TRAINERS
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("wrap", [ByHand, lambda n: WithOffset(n, 1)])
@pytest.mark.parametrize("link", LINKS)
def test_any_glm_equals_statsmodels(link, wrap, dtype, train):
    for seed in range(2):
        y, given, best = regression(link, seed)
        model = LINKS[link][0](wrap(3))
        fit = train(model, y.astype(dtype), given=given.astype(dtype))
        assert fit.converged and total(fit) == approx(best, abs=0.02)
        assert model(y, given=given).double().sum().item() == approx(total(fit), abs=0.02)


@TRAINERS
def test_mixtures_of_wrapped_regressions_equal_flexmix(train, reference):
    table = reference("seizure")
    treated = np.arange(len(table)) >= 27
    day = np.log(table.Day)
    given = np.c_[treated, day, treated * day, np.log(table.Hours)]
    for _ in range(2):
        model = te.Mixture(te.Poisson(log_rate=WithOffset(3, 1)), 2)
        assert total(train(model, table.Seizures, given=given)) == approx(-376.176205, abs=1e-3)


@TRAINERS
def test_a_wide_wrapped_layer_ignores_units(train):
    rng = np.random.default_rng(0)
    z = rng.normal(size=(1500, 300))
    y = rng.poisson(np.exp(z[:, :5].sum(1) / 4))
    model = te.Poisson(log_rate=nn.Sequential(nn.Linear(300, 1)))
    fit = train(model, y, given=(z + 20) * 10 ** rng.uniform(-3, 3, 300))
    assert fit.converged and total(fit) == approx(sm.Poisson(y, sm.add_constant(z)).fit(disp=0).llf)


def network(*sizes, activation=nn.Tanh):
    layers = (layer for a, b in pairwise(sizes) for layer in (nn.Linear(a, b), activation()))
    return nn.Sequential(*list(layers)[:-1])


def sine(*hidden, activation):
    given = 6 * torch.rand(400, 1)
    model = te.Normal(mean=network(1, *hidden, 1, activation=activation))
    return model, given.sin() + 0.1 * torch.randn(400, 1), given


def experts():
    given = 6 * torch.rand(600, 1)
    y = torch.where(torch.rand(600, 1) < (given - 3).sigmoid(), given.sin(), 2 + given / 9)
    model = te.Mixture(te.Normal(mean=network(1, 8, 1)), 2, logits=network(1, 4, 2))
    return model, y + 0.15 * torch.randn(600, 1), given


NETWORKS = {
    "tanh": lambda: sine(16, activation=nn.Tanh),
    "relu": lambda: sine(16, activation=nn.ReLU),
    "deep": lambda: sine(32, 32, activation=nn.ReLU),
    "experts": experts,
}


def by_torch(model, y, given, passes):
    optimizer = torch.optim.LBFGS(
        model.parameters(), 1, passes, passes, line_search_fn="strong_wolfe"
    )

    def closure():
        optimizer.zero_grad()
        (loss := -model(y, given=given).mean()).backward()
        return loss

    optimizer.step(closure)
    return model(y, given=given).sum().item()


@pytest.mark.parametrize("name", NETWORKS)
def test_networks_end_as_high_as_torch_s_lbfgs(name):
    leads = []
    for _ in range(3):
        model, y, given = NETWORKS[name]()
        theirs = by_torch(copy.deepcopy(model), y, given, 101)
        leads.append(total(te.mle(model, y, given=given, max_iter=100, tol=0)) - theirs)
    assert np.median(leads) > 0 and min(leads) > -5


@pytest.mark.parametrize("name", ["tanh", "deep"])
def test_a_network_s_fit_ignores_units(name):
    model, y, given = NETWORKS[name]()
    options = {"max_iter": 4, "tol": 0}
    plain = te.mle(copy.deepcopy(model).double(), y.double(), given=given.double(), **options)
    scaled = te.mle(model.double(), 1e3 * y.double(), given=1e4 * given.double() + 1e7, **options)
    assert total(scaled) + len(y) * np.log(1e3) == approx(total(plain), abs=0.01)


def test_a_trained_network_is_kept_as_the_start():
    model, y, given = NETWORKS["tanh"]()
    te.mle(model, y, given=given, max_iter=30, tol=0)
    head = nn.Sequential(copy.deepcopy(model.mean), nn.Linear(1, 1))
    te.mle(te.Normal(mean=head), y, given=given, max_iter=0)
    torch.testing.assert_close(head[0].state_dict(), model.mean.state_dict())


@TRAINERS
@pytest.mark.parametrize("wrap", [lambda layer: layer, nn.Sequential])
def test_a_collapsed_step_is_no_convergence(wrap, train, monkeypatch):
    advance, calls = Ascent.advance, iter(range(10**6))

    def collapsing(self):
        if next(calls) == 1:
            self._learn()
            self.length, self.accepted = self.length * 1e-30, None
            _, *self.found = self.problem.evaluate_for(self.closed, self.others)
        return advance(self)

    monkeypatch.setattr(Ascent, "advance", collapsing)
    y, given, _ = regression("poisson", 0)
    fit = train(te.Poisson(log_rate=wrap(nn.Linear(4, 1))), y, given=given)
    assert fit.history[2] == fit.history[1] < fit.history[-1] - 1
    assert fit.converged and total(fit) == approx(
        sm.GLM(y, sm.add_constant(given), sm.families.Poisson()).fit().llf
    )


@pytest.mark.parametrize("encoder", [None, nn.Linear(2, 2)])
def test_a_learning_rate_that_has_decayed_is_no_convergence(encoder):
    given = torch.randn(200, 2)
    trainer = te.GEMTrainer(
        te.Normal(mean=network(2, 4, 1)),
        lambda parameters: torch.optim.Adam(parameters, 0.01),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.1),
        encoder=encoder,
        encodes="given",
    )
    with pytest.warns(te.FitWarning, match="max_iter"):
        trainer.fit(given[:, 0].sin() + 0.1 * torch.randn(200), given=given, max_iter=40)


def clock(n=300):
    rng = np.random.default_rng(0)
    hours = np.linspace(0, 1, n)
    return rng, hours, 1.7e9 + 3600 * hours[:, None]


@TRAINERS
@pytest.mark.parametrize("wrap", [lambda layer: layer, nn.Sequential])
def test_a_fresh_model_becomes_float64_only_where_it_must(wrap, train):
    rng, hours, seconds = clock()
    y = rng.poisson(np.exp(1 + 3 * hours))
    best = sm.Poisson(y, sm.add_constant(hours)).fit(disp=0).llf
    for given, dtype in ((seconds, torch.float64), (hours, torch.float32)):
        model, loaded = (te.Poisson(log_rate=wrap(nn.Linear(1, 1))) for _ in "ab")
        assert total(train(model, y, given=given)) == approx(best, abs=1e-3)
        loaded.load_state_dict(model.state_dict())
        assert {p.dtype for one in (model, loaded) for p in one.parameters()} == {dtype}
        assert loaded(y, given=given).double().sum().item() == approx(best, abs=1e-3)


def test_a_float32_that_was_asked_for_stays_and_says_that_it_falls_short():
    rng, hours, seconds = clock()
    y = rng.poisson(np.exp(4 + 3 * hours))
    for model in (
        te.Poisson(log_rate=nn.Linear(1, 1), dtype=torch.float32),
        te.Poisson(log_rate=nn.Linear(1, 1)).float(),
    ):
        with pytest.warns(te.FitWarning, match="float"):
            assert not te.mle(model, y, given=seconds).converged
        assert model.dtype == torch.float32


def test_a_module_with_float32_in_its_code_stays_float32():
    class Projected(nn.Linear):
        def forward(self, given):
            return super().forward(given @ torch.eye(1))

    rng, hours, _ = clock()
    y = rng.normal(hours)
    fit = te.mle(te.Normal(mean=Projected(1, 1)), y, given=hours)
    assert total(fit) == approx(sm.OLS(y, sm.add_constant(hours)).fit().llf, abs=1e-3)


@TRAINERS
@pytest.mark.parametrize("far", [15, 50, 3000])
def test_a_start_on_a_cliff_or_beyond_it(far, train):
    x = stats.gumbel_r(-far).rvs(200, random_state=0)
    fit = train(te.from_torch(distributions.Gumbel(0.0, 1.0)), x)
    assert fit.converged
    assert total(fit) == approx(stats.gumbel_r.logpdf(x, *stats.gumbel_r.fit(x)).sum(), abs=1e-3)
    x = stats.weibull_min(2, scale=far**3).rvs(200, random_state=0)
    best = stats.weibull_min.logpdf(x, *stats.weibull_min.fit(x, floc=0)).sum()
    fit = train(te.Weibull(scale=1.0, concentration=40.0), x)
    assert fit.converged and total(fit) == approx(best, abs=1e-3)


def test_every_trainer_repairs_a_module_that_overflows():
    y, given, _ = regression("poisson", 0)

    def model():
        layers = network(4, 3, 1, activation=nn.Softplus)
        for parameter in layers.parameters():
            nn.init.constant_(parameter, 2.0)
        return te.Poisson(log_rate=layers)

    assert not model()(y, given=given).isfinite().all()
    options = {"given": given, "max_iter": 2, "tol": 0}
    assert te.mle(model(), y, **options).history.isfinite().all()
    assert te.mle(model(), y, lambda p: torch.optim.SGD(p, 0.0), **options).history.isfinite().all()
    assert te.GEMTrainer(model()).step(y, given=given).isfinite()


def test_a_given_zero_is_never_repaired():
    model = te.Categorical(probs=[0.5, 0.5, 0.0])
    with pytest.raises(ValueError, match=r"Row 1.*given zero"):
        te.em(model, [0, 2, 1])
    assert model.probs.tolist() == [[0.5, 0.5, 0.0]]


def zero_mean():
    return te.Normal(mean=[0.0]).freeze("mean")


@pytest.mark.parametrize("train", [te.em, te.mle, lambda *a: te.em(*a, accelerate=False)])
@pytest.mark.parametrize(
    "build",
    [
        lambda: te.Mixture(zero_mean(), 2),
        lambda: te.Mixture([zero_mean(), zero_mean()]),
        lambda: te.GaussianMixture(2, 1, means=[[0.0], [0.0]]),
        lambda: te.HMM(zero_mean(), 2),
    ],
)
def test_components_with_one_given_mean_separate(build, train):
    x = torch.randn(800).double() * torch.tensor([0.5, 3.0]).repeat_interleave(50).repeat(8)
    truth = te.GaussianMixture(
        2, 1, "diag", weights=[0.5, 0.5], means=0.0, covariances=[[0.25], [9]]
    )
    assert total(train(build(), x)) > truth(x).sum().item()


@pytest.mark.parametrize("restarts", [None, 1])
@pytest.mark.parametrize("rates", [[3.0, 3.0, 3.0], [3.0, 3.0, 60.0]])
def test_components_that_are_given_equal_separate(rates, restarts):
    truth = te.Mixture(te.Poisson(rate=[[1.0], [12.0], [60.0]]), weights=[0.3, 0.3, 0.4])
    x, model = truth.sample(600), te.Mixture(te.Poisson(rate=np.c_[rates]))
    assert total(te.em(model, x, restarts=restarts)) > truth(x).sum().item()


def test_equal_components_separate_under_an_optimizer_and_online():
    x = torch.randn(400, 1) + 8 * (torch.arange(400) % 2)[:, None]
    for train in (
        lambda model: te.mle(model, x, lambda p: torch.optim.Adam(p, 0.01), max_iter=5, tol=0),
        lambda model: te.OnlineEM(model).step(x),
    ):
        train(model := te.GaussianMixture(2, 1, weights=[0.5, 0.5], means=0.0, covariances=1.0))
        assert sorted(model.means[:, 0].tolist()) == approx([0, 8], abs=0.3)


def test_a_failed_fit_leaves_a_trained_layer_as_the_start():
    y, given, _ = regression("normal", 0)
    te.em(trained := te.Normal(mean=nn.Linear(4, 1)).double(), y, given=given)
    model = te.Poisson(log_rate=copy.deepcopy(trained.mean))
    counts = model.sample(given=given, seed=0)
    before = model(counts, given=given).sum().item()
    with pytest.raises(ValueError):
        te.mle(model, counts, given=given, validation={"x": -counts - 1, "given": given})
    assert total(te.mle(model, counts, given=given, max_iter=0)) == approx(before)


@pytest.mark.parametrize("train", [te.em, te.mle, gem])
@pytest.mark.parametrize("apart", [6, 30])
def test_an_estimated_zero_yields_to_later_data(apart, train):
    x = torch.randn(400).double() + apart * (torch.arange(400) // 50 % 2)
    te.em(model := te.HMM(te.Normal(), 2), x)
    best = total(te.em(te.HMM(te.Normal(), 2), x[50:]))
    assert total(train(model, x[50:])) == approx(best, abs=0.01)


def test_online_steps_leave_an_estimated_zero_too():
    te.em(model := te.Categorical(n_categories=3), [0, 1, 1])
    te.OnlineEM(model, momentum=0.5).step([2, 2])
    assert model.probs[0].tolist() == approx([1 / 6, 1 / 3, 1 / 2], abs=1e-5)


def test_a_sparse_embedding_gives_each_group_its_mean():
    groups, y = torch.arange(300) % 5, torch.poisson(torch.full((300,), 7.0))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        te.mle(model := te.Poisson(log_rate=nn.Embedding(5, 1, sparse=True)), y, given=groups)
    assert model.log_rate.weight.exp()[:, 0].tolist() == approx(y.view(-1, 5).mean(0), abs=1e-3)


@pytest.mark.parametrize("wrap", [lambda layer: layer, nn.Sequential])
@pytest.mark.parametrize("lasso", [True, False])
def test_priors_on_unscaled_slopes_equal_scikit_learn(lasso, wrap):
    from sklearn import datasets, linear_model

    given, y = datasets.load_diabetes(return_X_y=True, scaled=False)
    model = te.Normal(mean=wrap(nn.Linear(10, 1)), covariance=3000.0).freeze("covariance")
    path = next(name for name in model.named_slots() if name.endswith("weight"))
    model.set_prior(path, (distributions.Laplace if lasso else distributions.Normal)(0.0, 0.2))
    peer = linear_model.Ridge(3000 / 0.2**2)
    if lasso:
        peer = linear_model.Lasso(3000 / 0.2 / len(y), tol=1e-12, max_iter=10**6)
    assert te.mle(model, y, given=given).converged
    assert model.find(path)[0].raw[0].tolist() == approx(peer.fit(given, y).coef_, abs=2e-3)


def test_an_identity_link_starts_inside_its_range():
    z = stats.zscore(given := regression("poisson", 0)[1])
    y = np.random.default_rng(0).poisson(30 + z @ [3, -2, 1, 0])
    family = sm.families.Poisson(sm.families.links.Identity())
    best = sm.GLM(y, sm.add_constant(z), family).fit().llf
    assert total(te.mle(te.Poisson(rate=nn.Linear(4, 1)), y, given=given)) == approx(best, abs=0.01)


@pytest.mark.parametrize("wrap", [lambda layer: layer, nn.Sequential])
def test_collinear_columns_in_float32(wrap):
    y, given, _ = regression("poisson", 0)
    dummies = np.eye(4)[np.arange(len(y)) % 4]
    best = sm.GLM(y, np.c_[dummies, stats.zscore(given)], sm.families.Poisson()).fit().llf
    model = te.Poisson(log_rate=wrap(nn.Linear(9, 1)))
    fit = te.mle(model, y.astype("f"), given=np.c_[dummies, given, np.ones(len(y))].astype("f"))
    assert fit.converged and total(fit) == approx(best, abs=0.01)


def test_other_layers_before_a_linear_one():
    y, given, _ = regression("normal", 0)
    model = te.Normal(mean=nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1)))
    best = sm.OLS(y, sm.add_constant(given)).fit().llf
    assert total(te.mle(model, y, given=given)) == approx(best, abs=0.01)


def test_wrapped_lines_start_as_bare_ones_do(reference):
    table = reference("co2_gnp")
    for _ in range(5):
        model = te.Mixture(te.Normal(mean=nn.Sequential(nn.Linear(1, 1))), 2)
        assert total(te.mle(model, table.co2, given=table.gnp)) == approx(-66.939768, abs=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("loc", [1.0, 2.5, 4.0])
def test_a_concentration_climbs_back_from_nearly_zero(loc, dtype):
    x = stats.vonmises(3, -1.4).rvs(300, random_state=0)
    model = te.VonMises(loc=loc, concentration=1e-6, dtype=dtype)
    best = stats.vonmises.logpdf(x, *stats.vonmises.fit(x, fscale=1)[:2]).sum()
    assert total(te.mle(model, x)) == approx(best, abs=1e-3)


@pytest.mark.parametrize("train", [te.em, te.mle])
def test_a_df_comes_back_from_its_limit(train):
    x = stats.t(5).rvs(500, random_state=0)
    fit = train(te.StudentT(df=1e9, loc=0.0, scale=1.0), x)
    assert fit.converged and total(fit) == approx(
        stats.t.logpdf(x, *stats.t.fit(x)).sum(), abs=1e-3
    )
