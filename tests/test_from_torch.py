"""Every class of `torch.distributions` as a family, beside SciPy."""

import numpy as np
import pytest
import torch
from scipy import optimize, stats
from torch import distributions as td
from torch_cases import CASES, draws, instance, maximum
from zoo import free

import torchem as te

approx = pytest.approx
pytestmark = pytest.mark.filterwarnings("ignore:Singular sample")  # torch's Wishart always says so
WRAPPERS = {"Independent", "MixtureSameFamily", "TransformedDistribution"}
CLASSES = {
    name: kind
    for name in td.__all__
    if isinstance(kind := getattr(td, name), type) and issubclass(kind, td.Distribution)
}
each_class = pytest.mark.parametrize("name", [name for name in CASES if name in CLASSES])


def total(fit):
    assert fit.converged
    return fit.log_likelihood.item()


def fresh(name, unit=1.0):
    case = CASES[name]
    size = case.in_units(case.size, unit) if "cov_factor" in case.size else case.size
    return te.from_torch(CLASSES[name], **case.constants, **size)


def test_every_class_has_a_case_or_says_why_not():
    others = set(CLASSES) - set(CASES)
    assert others == WRAPPERS | {"Distribution", "ExponentialFamily"}
    for name in others:
        with pytest.raises(TypeError, match="nothing to fit"):
            te.from_torch(CLASSES[name])


@each_class
def test_scores_and_draws_match_scipy(name):
    case = CASES[name]
    values = case.in_units(case.near)
    model, x = te.from_torch(instance(name, values)), draws(name, values, 2000)
    both = np.vstack([x[:50], draws(name, case.in_units(case.far), 20)])
    np.testing.assert_allclose(model(both).detach(), case.oracle(both, **values), 1e-6, 1e-6)
    ours, theirs = (case.oracle(y, **values).round(9) for y in (model.sample(2000).numpy(), x))
    assert stats.ks_2samp(ours, theirs).pvalue > 1e-3


@each_class
def test_a_fit_reaches_the_maximum_in_any_units(name):
    case = CASES[name]
    for unit, shift in ((1e-8, 0.0), (1e9, 1e14)) if case.powers else ((1.0, 0.0),):
        values = case.in_units(case.near, unit, shift)
        x = draws(name, values, 150)
        assert total(te.mle(fresh(name, unit), x)) == approx(maximum(name, x, values), abs=0.01)


@pytest.mark.parametrize(
    "name", ["Gamma", "NegativeBinomial", "StudentT", "Wishart", "Kumaraswamy"]
)
def test_a_fit_leaves_a_poor_start(name):
    case = CASES[name]
    x = draws(name, values := case.in_units(case.near), 150)
    model = te.from_torch(instance(name, case.in_units(case.far)))
    assert total(te.mle(model, x)) == approx(maximum(name, x, values), abs=0.01)


@pytest.mark.parametrize("name", ["Cauchy", "Weibull", "Binomial", "LKJCholesky", "LogisticNormal"])
def test_a_mixture_of_two_beats_the_truth(name):
    case = CASES[name]
    parts = case.in_units(case.near), case.in_units(case.far)
    x = np.vstack([draws(name, values, 100) for values in parts])
    truth = np.logaddexp(*(case.oracle(x, **values) for values in parts)) - np.log(2)
    assert total(te.mle(te.Mixture(fresh(name), 2), x)) > truth.sum()


def test_wrappers_come_as_instances():
    choice = td.Categorical(torch.rand(3))
    for wrapper in (
        td.Independent(td.Gumbel(torch.randn(3), 1.0), 1),
        td.MixtureSameFamily(choice, td.Binomial(7, torch.rand(3)), validate_args=False),
        td.MixtureSameFamily(choice, td.Independent(td.Laplace(torch.randn(3, 4), 1.0), 1)),
        td.TransformedDistribution(td.Gamma(2.0, 1.0), td.ExpTransform()),
    ):
        x = wrapper.sample((5,))
        torch.testing.assert_close(te.from_torch(wrapper)(x), wrapper.log_prob(x))


class Powered(td.Distribution):
    """With constants that are no tensors, no sampler, no cdf and no way to turn validation off."""

    arg_constraints = {"scale": td.constraints.positive}  # noqa: RUF012
    support = td.constraints.positive

    def __init__(self, scale, power, label="waits"):
        self.scale, self.power, self.label = torch.as_tensor(scale), power, label
        if (self.scale > 1e4).any():
            raise ValueError("too wide")
        super().__init__(self.scale.shape)

    def log_prob(self, value):
        z = value / self.scale
        return (self.power * z**self.power / value).log() - z**self.power


def test_constants_are_passed_on():
    x = stats.weibull_min(3, 0, 9000).rvs(200, random_state=0)
    best = stats.weibull_min(3, 0, np.mean(x**3) ** (1 / 3)).logpdf(x).sum()
    for model in (te.from_torch(Powered, power=3), te.from_torch(Powered(2000.0, 3, "own"))):
        assert total(te.mle(model, x)) == approx(best, abs=0.01)  # past trials that it refuses
    assert model.held == {"power": 3, "label": "own"}
    with pytest.raises(TypeError, match="needs power="):
        te.from_torch(Powered)
    second = te.from_torch(td.Binomial, total_count=np.array([3, 9]), probs=0.5).marginal([1])
    assert second(5.0).item() == approx(stats.binom(9, 0.5).logpmf(5))


def test_a_bad_trial_point_does_not_raise():
    x = 1e-8 * stats.t(3).rvs(300, random_state=3)
    best = total(te.em(te.StudentT(), x))
    assert total(te.mle(te.from_torch(td.StudentT), x)) == approx(best, abs=0.01)
    model = te.from_torch(td.StudentT, df=3.0)
    model.slots["df"].write(torch.tensor(-1e4))
    assert model(x).isfinite().all()


def test_a_component_that_overflows_leaves_finite_gradients():
    model = te.Mixture(te.from_torch(td.Gumbel, loc=[[0.0], [5e3]], scale=1.0))
    scores = model([0.0, 5e3])
    assert scores.tolist() == approx([-1 - np.log(2)] * 2)
    assert all(part.isfinite().all() for part in torch.autograd.grad(scores.sum(), free(model)))


class Centred(td.Uniform):
    arg_constraints = {"centre": td.constraints.real, "radius": td.constraints.positive}  # noqa: RUF012

    def __init__(self, centre, radius, validate_args=None):
        self.centre, self.radius = centre, radius
        super().__init__(centre - radius, centre + radius, validate_args)


class Delayed(td.TransformedDistribution):
    """torch takes its support for the whole line."""

    arg_constraints = {"loc": td.constraints.real, "rate": td.constraints.positive}  # noqa: RUF012

    def __init__(self, loc, rate, validate_args=None):
        self.loc, self.rate = torch.broadcast_tensors(loc, rate)
        base = td.Exponential(self.rate, validate_args)
        super().__init__(base, td.AffineTransform(self.loc, 1.0), validate_args)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("kind", "law", "fixed"),
    [
        (td.Pareto, stats.pareto, {"floc": 0}),
        (td.Uniform, stats.uniform, {}),
        (Centred, stats.uniform, {}),
        (Delayed, stats.expon, {}),
    ],
)
def test_an_edge_lies_on_the_extreme_of_many_rows(kind, law, fixed, dtype):
    x = stats.pareto(3, 0, 7).rvs(6000, random_state=0).astype(dtype).astype(float)
    best = law.logpdf(x, *law.fit(x, **fixed)).sum()
    model = te.from_torch(kind)
    assert total(te.mle(model, x.astype(dtype))) == approx(best, abs=0.02)
    assert model(x).isfinite().all()


def test_the_danish_losses(reference):
    losses = reference("danish").Loss
    model = te.from_torch(td.Pareto)
    assert total(te.mle(model, losses)) == approx(-3353.128289, abs=1e-4)
    with pytest.warns(te.FitWarning, match="They are scale"):
        errors = te.infer(model, losses).standard_errors
    assert errors["alpha"].item() == approx(model.alpha.item() / len(losses) ** 0.5)
    if "GeneralizedPareto" in CLASSES:
        model = te.from_torch(td.GeneralizedPareto(0.0, 1.0, 0.0)).freeze("loc")
        assert total(te.mle(model, losses[losses > 10] - 10)) == approx(-374.892992, abs=1e-3)


def test_an_end_scores_the_limit_of_the_density():
    for a in (0.5, 1.0, 3.0):
        for ours, theirs, x in (
            (td.Weibull(2.0, a), stats.weibull_min(a, 0, 2), 0.0),
            (td.Kumaraswamy(1.0, a), stats.beta(1, a), 1.0),
            (td.FisherSnedecor(2 * a, 4.0), stats.f(2 * a, 4), 0.0),
            (td.Uniform(-1.0, a), stats.uniform(-1, 1 + a), a),
        ):
            assert te.from_torch(ours)(x).item() == approx(theirs.logpdf(x), abs=1e-6)
    x = np.arange(20.0)
    with pytest.raises(ValueError, match=r"row 0.*unbounded"):
        te.mle(te.from_torch(td.Gamma(1.0, 1.0)), x)
    waits = te.from_torch(td.Weibull, concentration=1.0).freeze("concentration")
    assert total(te.mle(waits, x)) == approx(stats.expon(0, 9.5).logpdf(x).sum(), abs=1e-3)


LAWS = {
    "Gamma": stats.gamma(3, 0, 0.5),
    "Gumbel": stats.gumbel_r(1, 2),
    "HalfCauchy": stats.halfcauchy(0, 2),
    "InverseGamma": stats.invgamma(3, 0, 2),
    "Normal": stats.norm(1, 2),
    "Pareto": stats.pareto(1.5, 0, 2),
}


@pytest.mark.parametrize("name", LAWS)
def test_censored_rows_score_far_tails(name):
    model, law = te.from_torch(instance(name, CASES[name].near)), LAWS[name]
    x = np.array([-5.0, *law.ppf([1e-9, 1e-3, 0.3]), *law.isf([0.3, 1e-9, 1e-30])])
    for kind, expected in (("left", law.logcdf(x)), ("right", law.logsf(x))):
        scores = te.Censored(model, kind)(np.stack([x, 0 * x], 1))
        np.testing.assert_allclose(scores.detach(), expected, 1e-7, 1e-8)


def test_a_censored_fit_has_gradients_where_the_cdf_has_none():
    x = np.minimum(stats.gamma(3).rvs(200, random_state=0), 4.0)
    data = np.stack([x, x < 4], 1)

    def loss(values):
        law = stats.gamma(values[0], 0, values[1])
        return -np.where(x < 4, law.logpdf(x), law.logsf(x)).sum()

    best = -optimize.minimize(loss, [3, 1], method="Nelder-Mead").fun
    assert total(te.mle(te.Censored(te.from_torch(td.Gamma)), data)) == approx(best, abs=1e-3)
    with pytest.raises(NotImplementedError, match="StudentT has no cdf"):
        te.mle(te.Censored(te.from_torch(td.StudentT)), data)


@pytest.mark.parametrize("kind", [td.Gumbel, td.Weibull, td.Uniform])
def test_a_collapse_is_bounded_and_reported(kind):
    x = np.concatenate([stats.gamma(30, 0, 0.1).rvs(60, random_state=0), np.full(60, 9.0)])
    totals = []
    for unit in (1.0, 1e-6):
        model = te.Mixture(te.from_torch(kind), 2)
        with pytest.warns(te.FitWarning, match="floor"):
            fit = te.mle(model, unit * x, restarts=1)
        labels = model.predict(unit * x)
        assert [one.components for one in fit.repairs] == [((labels[-1].item(),),)]
        assert (labels[:60] != labels[-1]).all()
        totals.append(fit.log_likelihood.item() + 120 * np.log(unit))
    assert totals[0] == approx(totals[1], abs=1)


def test_a_collapse_does_not_win_the_search():
    x = stats.gumbel_r.rvs(np.repeat([0, 6], 25), random_state=0).round(1)
    model = te.Mixture(te.from_torch(td.Gumbel), 3)
    assert not te.mle(model, x).repairs and model.components.scale.min() > 0.01


def test_means_follow_the_class():
    assert te.from_torch(td.Pareto(2.0, 3.0)).expectation().item() == approx(3)
    assert te.from_torch(td.Pareto(2.0, 0.5)).expectation().item() == np.inf
    assert te.from_torch(td.Categorical(torch.tensor([0.2, 0.7, 0.1]))).expectation().item() == 1
    logs = te.Transformed(te.from_torch(td.Pareto(1.0, 4.0)), td.ExpTransform().inv)
    assert logs.expectation().item() == approx(0.25)
    with pytest.raises(ValueError, match="Cauchy has no mean"):
        te.from_torch(td.Cauchy).expectation()


@pytest.mark.parametrize("scale", [1e-3, 50.0])
def test_a_given_edge_moves_to_the_data(scale):
    x = stats.pareto(2, 0, 3).rvs(300, random_state=0)
    best = stats.pareto.logpdf(x, *stats.pareto.fit(x, floc=0)).sum()
    assert total(te.mle(te.from_torch(td.Pareto(scale, 1.0)), x)) == approx(best, abs=1e-3)
    apart, groups = te.from_torch(td.Uniform(0.0, scale), batch_shape=2), np.arange(300) % 2
    te.mle(apart, x, groups=groups)
    assert apart.high[:, 0].tolist() == approx([x[::2].max(), x[1::2].max()])


@pytest.mark.parametrize("inner", [(4, 5), (4, 14)])
def test_supports_in_a_mixture_may_nest_or_overlap(inner):
    laws = stats.uniform(0, 10), stats.uniform(inner[0], inner[1] - inner[0])
    x = np.concatenate([law.rvs(150, random_state=i) for i, law in enumerate(laws)])
    model = te.Mixture(te.from_torch(td.Uniform), 2)
    assert total(te.mle(model, x)) > np.log(sum(law.pdf(x) for law in laws) / 2).sum()
    ends = torch.cat([model.components.low, model.components.high]).detach().numpy()
    assert np.abs(ends - x).min(1).max() < 1e-12


def test_a_censored_edge_lies_between_rows():
    x = np.minimum(stats.uniform(2, 3).rvs(200, random_state=0), 4.0)
    model = te.Censored(te.from_torch(td.Uniform))
    te.mle(model, np.stack([x, x < 4], 1))
    assert model.base.high.item() == approx(x.min() + (4 - x.min()) / (x < 4).mean(), abs=0.01)


def test_a_start_that_is_far_too_wide():
    x = 1e-8 * np.random.default_rng(0).normal(size=(300, 3)) @ np.tri(3)
    fit = te.mle(te.from_torch(td.MultivariateNormal(torch.ones(3), torch.eye(3))), x)
    best = stats.multivariate_normal(x.mean(0), np.cov(x.T, ddof=0)).logpdf(x).sum()
    assert fit.converged and total(fit) == approx(best, abs=0.01)
