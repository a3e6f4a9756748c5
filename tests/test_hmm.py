"""Hidden Markov models against enumeration, hmmlearn, statsmodels and published results."""

import copy
import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader
from zoo import TRAINERS, ZOO, free, gem, has_m_step, nudged, textbook, values

import torchem as te

approx = pytest.approx
STICKY = np.array([[0.9, 0.1], [0.2, 0.8]])
THREE = np.array([[0.8, 0.15, 0.05], [0.1, 0.7, 0.2], [0.3, 0.1, 0.6]])
EMISSIONS = [
    "gmm-full",
    "gmm-tied_diag",
    "categorical-mixture",
    "nested",
    "student",
    "weibull",
    "full-gaps",
    "table",
    "zero-inflated",
    "regressions",
]


class Chained:
    """A mixture from the zoo, whose components become the states, and 12 ragged sequences."""

    def __init__(self, name, device="cpu", **options):
        self.kind, self.device, self.options = ZOO[name], device, options
        parts = self.kind.truth().double().components
        k = parts.batch_shape[-1]
        own = {"initial": np.full(k, 1 / k), "transition": THREE if k == 3 else STICKY}
        self.truth = te.HMM(parts, **own | options).to(device)
        self.lengths = torch.tensor([80, 1, 2, 70, 80, 35, 80, 60, 80, 75, 80, 80])
        given = (
            torch.randn(12, 80, 2, dtype=torch.float64).to(device) if parts.conditional else None
        )
        self.x, self.states = self.truth.sample((12, 80), given=given, return_states=True)
        self.x = self.kind.observe(self.x) if self.kind.observe else self.x
        self.x[torch.arange(80) >= self.lengths[:, None]] = torch.nan
        self.aligned = {"lengths": self.lengths, "given": given}
        self.trainers = TRAINERS if has_m_step(self.truth) else {"mle": te.mle, "gem": gem}

    def listed(self, padded):
        return None if padded is None else [one[:n] for one, n in zip(padded, self.lengths)]

    def fresh(self):
        return te.HMM(self.kind.fresh().components, **self.options).to(self.device, torch.float64)

    def nearby(self):
        return nudged(self.truth)


@pytest.fixture(params=[*EMISSIONS, "stationary"])
def it(request, device):
    if request.param == "stationary":
        return Chained("poisson-mixture", device, initial="stationary")
    return Chained(request.param, device)


def test_inference_equals_enumeration(it):
    model, k = it.truth, it.truth.n_states
    x, given = it.x[0, :5], None if it.aligned["given"] is None else it.aligned["given"][0, :5]
    scores = model.emissions(x, given=given).cpu()
    paths = torch.tensor(list(itertools.product(range(k), repeat=5)))
    chain = model.initial.cpu().log()[paths[:, 0]]
    chain = chain + model.transition.cpu().log()[paths[:, :-1], paths[:, 1:]].sum(1)
    seen, states = scores[torch.arange(5), paths].cumsum(1), nn.functional.one_hot(paths).double()
    joint = chain + seen[:, -1]
    assert_close(model(x, given=given).cpu(), joint.logsumexp(0))
    assert_close(
        model.posterior(x, given=given).cpu(), torch.einsum("p,ptk->tk", joint.softmax(0), states)
    )
    filtered = torch.einsum("pt,ptk->tk", (chain[:, None] + seen).softmax(0), states)
    assert_close(model.filter(x, given=given).cpu(), filtered)
    assert torch.equal(model.viterbi(x, given=given).cpu(), paths[joint.argmax()])
    drawn = model.sample_states(x, 4000, given=given).cpu().T @ k ** torch.arange(4, -1, -1)
    assert (drawn.bincount(minlength=k**5) / 4000 - joint.softmax(0)).abs().max() < 0.03


def test_every_form_of_the_data_agrees(it):
    model, x, given = it.nearby(), it.listed(it.x), it.listed(it.aligned["given"])
    apart = torch.stack([model(one, given=given and given[i]) for i, one in enumerate(x)])
    joined = {"given": given and torch.cat(given), "lengths": it.lengths}
    for scores in (model(it.x, **it.aligned), model(x, given=given), model(torch.cat(x), **joined)):
        assert_close(scores, apart)
        assert_close(
            *(torch.autograd.grad(s.sum(), free(model), retain_graph=True) for s in (scores, apart))
        )
    paths = model.viterbi(it.x, **it.aligned)
    assert_close(it.listed(paths), model.viterbi(x, given=given))
    assert (paths[1, 1:] == -1).all() and not model.posterior(it.x, **it.aligned)[1, 1:].any()
    expected = textbook(model, it.x, **it.aligned)
    assert_close(textbook(model, [one.cpu().numpy() for one in x], given=given), expected)
    rows = [{"x": one, "lengths": n} for one, n in zip(it.x, it.lengths)]
    for row, own in zip(rows, it.aligned["given"] if given else ()):
        row["given"] = own
    assert_close(textbook(model, DataLoader(rows, 5)), expected)


def test_weights_are_repeated_sequences(it):
    model, counts = it.nearby(), torch.tensor([2, 3, 0, 1] * 3)
    index = torch.repeat_interleave(counts)
    repeated = {name: None if value is None else value[index] for name, value in it.aligned.items()}
    assert_close(
        model(it.x, sample_weight=counts, **it.aligned).sum(), model(it.x[index], **repeated).sum()
    )
    if has_m_step(model):
        weighted = textbook(model, it.x, sample_weight=counts, **it.aligned)
        assert_close(weighted, textbook(model, it.x[index], **repeated))
    assert model.e_step(it.x, sample_weight=counts, **it.aligned).n == counts @ it.lengths


def test_an_m_step_maximises_q_and_f_touches_the_likelihood(it):
    model, before = (copy.deepcopy(one) for one in [it.nearby()] * 2)
    assert_close(te.free_energy(model, it.x, **it.aligned), model(it.x, **it.aligned).sum())
    model.m_step(model.e_step(it.x, **it.aligned))
    q = te.q_function(model, it.x, before, **it.aligned)
    closed = model.find("transition") if it.kind.inner else model.closed_form_slots()
    assert max(g.abs().max() for g in torch.autograd.grad(q, [s.raw for s in closed])) < 1e-5


def test_trainers_are_monotone_and_agree(it):
    start, optima = it.nearby(), []
    for train in it.trainers.values():
        fit = train(copy.deepcopy(start), it.x, **it.aligned)
        assert fit.converged and fit.history.diff().min() > -1e-8
        optima.append(fit.log_likelihood.item())
    optima.append(gem(it.fresh(), it.x, **it.aligned).log_likelihood.item())
    assert np.ptp(optima) < 1e-3 and optima[0] > it.truth(it.x, **it.aligned).sum()


def test_batched_equals_looped(it):
    models, batch = [it.nearby() for _ in range(2)], it.truth.repeated(0, 2)
    with torch.no_grad():
        for stacked, *parts in zip(*(model.parameters() for model in [batch, *models])):
            stacked.copy_(torch.stack(parts))
    together, *apart = (
        gem(m, it.x, max_iter=3, tol=0, **it.aligned).history for m in (batch, *models)
    )
    assert_close(together, torch.stack(apart, 1))
    assert_close(batch.viterbi(it.x, **it.aligned)[..., 1], models[1].viterbi(it.x, **it.aligned))
    assert batch.sample((12, 80), given=it.aligned["given"]).shape == (12, 80, 2, it.x.shape[-1])


def test_minibatch_steps_approach_the_fit(it):
    model = it.nearby()
    trainer, before = te.GEMTrainer(model), model(it.x, **it.aligned).sum()
    for index in torch.arange(12).split(4) * 10:
        trainer.step(it.x[index], **{k: v[index] for k, v in it.aligned.items() if v is not None})
    best = it.truth(it.x, **it.aligned).sum()
    assert best - model(it.x, **it.aligned).sum() < 0.4 * (best - before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_equal_to_hmmlearn_on_long_sequences(dtype, two_threads):
    hmmlearn = pytest.importorskip("hmmlearn.hmm")
    model = Chained("gmm-diag").nearby()
    x = model.sample(120_000)
    peer = hmmlearn.GaussianHMM(3, "diag", covars_prior=0, n_iter=3, tol=-np.inf, init_params="")
    ours = model.initial, model.transition, model.emissions.mean, model.emissions.covariance
    peer.startprob_, peer.transmat_, peer.means_, peer.covars_ = (v.detach().numpy() for v in ours)
    model, tolerance = model.to(dtype), 1e-4 if dtype == torch.float32 else 1e-7
    assert model(x.to(dtype)).item() == approx(peer.score(x), 1e-6)
    assert (
        np.abs(model.posterior(x.to(dtype)).detach().numpy() - peer.predict_proba(x)).max()
        < tolerance
    )
    assert (model.viterbi(x.to(dtype)).numpy() != peer.predict(x)).sum() <= 1
    te.em(model, x.to(dtype), lengths=[100_000, 20_000], accelerate=False, max_iter=3, tol=0)
    peer.fit(x, [100_000, 20_000])
    for own, theirs in ((model.transition, peer.transmat_), (model.emissions.mean, peer.means_)):
        np.testing.assert_allclose(own.detach(), theirs, atol=tolerance / 10)


def test_float32_holds_over_a_million_steps():
    model = Chained("gmm-diag").truth.float()
    x, wide = model.sample(1_000_000), copy.deepcopy(model).double()
    narrow, expected = model.e_step(x), wide.e_step(x.double())
    assert_close(
        (narrow.log_likelihood, narrow.sums[1]),
        (expected.log_likelihood, expected.sums[1]),
        rtol=1e-6,
        atol=0,
    )
    assert_close(
        expected.sums[1] / expected.sums[1].sum(1, True), torch.tensor(THREE), atol=3e-3, rtol=0
    )


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_where_scaled_messages_underflow(backend):
    emissions = te.Normal(mean=[[0.0], [60.0]], covariance=1.0)
    model, x = te.HMM(emissions, initial=[1, 0], transition=[[0.9, 0.1], [0, 1]]), [0, 60, 0, 0, 0]
    assert model(x, backend=backend).item() == approx(-1805.016135)
    assert model.posterior(x, backend=backend)[:, 0].tolist() == [1] * 5
    assert model.viterbi(x, backend=backend).tolist() == [0] * 5


@pytest.mark.parametrize("train", TRAINERS.values(), ids=TRAINERS)
def test_states_that_are_not_reached_or_never_left(train):
    transition = torch.tensor([[0.9, 0.1, 0.0], [0.0, 1.0, 0.0], [0.3, 0.3, 0.4]])
    model = te.HMM(te.Poisson(rate=[[2.0], [9.0], [5.0]]), initial=[1, 0, 0], transition=transition)
    with pytest.warns(te.FitWarning, match="Component 2"):
        fit = train(model, model.sample((5, 40)))
    assert fit.converged and model.emissions.rate[2].item() == approx(5)
    assert_close(model.transition[1:], transition[1:])
    assert model.transition[0, 2] == 0 and model.n_parameters == 3 + 3


@pytest.mark.parametrize("restarts", [None, 4])
def test_a_left_to_right_chain_starts_in_order_and_keeps_its_zeros(restarts):
    chain = {
        "initial": torch.eye(5)[0],
        "transition": 0.9 * torch.eye(5) + torch.full((4,), 0.1).diag(1),
    }
    chain["transition"][4, 4] = 1
    means = torch.tensor([[0.0], [6.0], [0.0], [-6.0], [3.0]])
    x = te.HMM(te.Normal(mean=means, covariance=1.0), **chain).sample((100, 60))
    model = te.HMM(te.Normal(), 5, **chain)
    assert te.em(model, x, restarts=restarts).converged
    assert_close(model.emissions.mean, means, atol=0.2, rtol=0)
    assert torch.equal(model.transition == 0, chain["transition"] == 0)


def test_scale_and_a_constant_stretch():
    x = Chained("gmm-diag").truth.sample(800).float()
    whole, small = (te.em(te.HMM(te.Normal(n_features=2), 3), x * scale) for scale in (1, 0.01))
    assert small.log_likelihood.item() == approx(
        whole.log_likelihood.item() + 1600 * np.log(100), abs=0.01
    )
    x[300:600] = 20.0
    with pytest.warns(te.FitWarning, match="floor"):
        assert te.em(te.HMM(te.Normal(n_features=2), 4), x).converged


def test_many_states_are_found_by_default():
    transition = 0.8 * torch.eye(24) + 0.2 / 24
    truth = te.HMM(
        te.Normal(mean=5 * torch.randn(24, 6), covariance_type="diag"), transition=transition
    )
    x, model = truth.sample((40, 500)), te.HMM(te.Normal(n_features=6, covariance_type="diag"), 24)
    assert te.em(model, x).log_likelihood > truth(x).sum()


def test_labels_and_priors():
    it = Chained("gmm-full")
    model = it.fresh().set_prior("transition", torch.distributions.Dirichlet(torch.full((3,), 2.0)))
    te.em(model, it.x, labels=it.states, **it.aligned)
    pairs = torch.cat([3 * path[:-1] + path[1:] for path in it.listed(it.states)])
    counts = pairs.bincount().view(3, 3).double() + 1
    assert_close(model.transition, counts / counts.sum(1, True))
    some, model = it.states.where(torch.rand(12, 80) < 0.05, -1), it.fresh()
    te.em(model, it.x, labels=some, **it.aligned)
    assert_close(model.emissions.mean, it.truth.emissions.mean, atol=0.4, rtol=0)


def test_gaps_are_filled_from_their_neighbours():
    model = te.HMM(te.Normal(mean=[[0.0], [10.0]], covariance=1.0), transition=STICKY)
    filled = model.impute([10, np.nan, 10])[1].item()
    assert filled == approx(10 * 0.64 / (0.64 + 0.02))


def test_a_forecast_is_the_next_steps_likelihood():
    it = Chained("gmm-full")
    model, x = it.truth, it.x[[0, 4]]
    ahead = model.forecast(x[:, :-1], 3)
    assert_close(ahead(x[:, -1])[..., 0].diagonal(), model(x) - model(x[:, :-1]))
    assert_close(ahead.weights[:, 2], model.filter(x)[:, -2] @ model.transition.matrix_power(3))
    drawn = model.sample((5000, 3), after=x[0, :-1])
    assert_close(drawn.mean(0), model.forecast(x[0, :-1], 3).expectation(), atol=0.15, rtol=0)


@pytest.mark.parametrize("train", [te.mle, gem])
def test_transitions_that_depend_on_covariates(train):
    layer = nn.Linear(1, 4, dtype=torch.float64)
    layer.load_state_dict(
        {"weight": torch.tensor([[0], [0.02], [0], [-0.01]]), "bias": torch.tensor([1.0, 0, 0, 1])}
    )
    truth = te.HMM(te.Poisson(rate=[[2.0], [9.0]]), transition_logits=layer)
    given = 100 * torch.randn(3000, dtype=torch.float64)
    x, model = (
        truth.sample(3000, given=given),
        te.HMM(te.Poisson(), 2, transition_logits=nn.Linear(1, 4)).double(),
    )
    fit = train(model, x, given=given)
    assert fit.converged and 0 < fit.log_likelihood - truth(x, given=given) < 12
    ahead = model.forecast(x[:-1], given=given[:-1], future=given[-1:])
    assert_close(ahead(x[-1])[0, 0], model(x, given=given) - model(x[:-1], given=given[:-1]))


def test_autoregression_equals_statsmodels():
    from statsmodels.tsa.regime_switching.markov_regression import MarkovRegression

    def build():
        return te.HMM(te.Normal(mean=nn.Linear(2, 1)), 2, initial="stationary", lags=2).double()

    truth = build().assign("transition", STICKY).assign("emissions.covariance", [[[0.2]], [[1.0]]])
    truth.assign("emissions.mean.weight", [[[0.9, -0.3]], [[-0.5, 0.2]]])
    x, model = truth.assign("emissions.mean.bias", [[1.0], [-1.0]]).sample(600)[:, 0], build()
    fit = te.em(model, x + 1000)
    peer = MarkovRegression(x[2:].numpy(), 2, exog=np.c_[x[1:-1], x[:-2]], switching_variance=True)
    assert fit.log_likelihood.item() == approx(peer.fit(disp=0).llf, abs=1e-3)
    assert fit.log_likelihood - truth(x) < 15 and model.viterbi(x + 1000)[:2].tolist() == [-1, -1]
    weights = truth.filter(x)[-1] @ truth.transition
    expected = weights @ truth.emissions.expectation(x[-2:].flip(0)[None])[0]
    assert_close(truth.sample((20_000, 1), after=x).mean(0)[0], expected, atol=0.05, rtol=0)


def test_earthquakes(reference):
    x = reference("earthquakes")["count"]
    model = te.HMM(
        te.Poisson(rate=[[10.0], [30.0]], dtype=torch.float64),
        initial=[0.5, 0.5],
        transition=[[0.9, 0.1], [0.1, 0.9]],
    )
    history = te.em(model, x, accelerate=False, max_iter=2, tol=0).history
    assert history.tolist() == approx([-413.275420, -343.760234, -343.136181], abs=1e-6)
    for train, seed in itertools.product([te.em, te.mle], range(3)):
        fit = train(te.HMM(te.Poisson(), 2), x, seed=seed)
        assert fit.converged and fit.log_likelihood.item() == approx(-341.878701, abs=1e-4)


@pytest.mark.parametrize("train", [te.em, te.mle])
def test_fetal_lamb(reference, train):
    model = te.HMM(te.Poisson(), 2, initial="stationary")
    fit = train(model, reference("fetal_lamb"))
    assert fit.converged and fit.log_likelihood.item() == approx(-177.518837, abs=1e-5)
    assert sorted(model.emissions.rate.flatten().tolist()) == approx([0.256365, 3.114754], 1e-3)


def test_box_ball():
    transition = [[0.5, 0.2, 0.3], [0.3, 0.5, 0.2], [0.2, 0.3, 0.5]]
    model = te.HMM(
        te.Bernoulli(probs=[[0.5], [0.6], [0.3]]), initial=[0.2, 0.4, 0.4], transition=transition
    )
    assert model([0, 1, 0]).exp().item() == approx(0.130218)
    assert model.viterbi([0, 1, 0]).tolist() == [2, 2, 2]


def test_impossible_sequences_are_named():
    model = te.HMM(
        te.Categorical(probs=[[[1, 0, 0]], [[0, 1, 0]]]), transition=[[0.5, 0.5], [0, 1]]
    )
    for x, place in (([[0, 1], [1, 1, 2]], "step 2"), ([[0, 1], [0, 1, 1, 0, 1]], "step 3")):
        assert model(x).isfinite().tolist() == [True, False]
        for call in (model.posterior, model.filter, model.viterbi, lambda x: te.em(model, x)):
            with pytest.raises(ValueError, match=f"Sequence 1, {place}"):
                call(x)


PADDED = torch.zeros(3, 4, 1)


@pytest.mark.parametrize(
    ("x", "aligned", "message"),
    [
        (PADDED, {"lengths": [4, 5, 1]}, "Sequence 1 has length 5"),
        (PADDED, {"lengths": [4, 2, 1.5]}, "Sequence 2 has length 1.5"),
        (PADDED, {"lengths": [4, 0, 1]}, "Sequence 1 has 0 steps"),
        (PADDED, {"lengths": [4, 1]}, "one a sequence"),
        (PADDED[0], {"lengths": [3, 2]}, "adds up to 5"),
        (PADDED[..., 0], {"lengths": [4, 4, 4]}, r"padded batch is \(B, T, n_features\)"),
        (PADDED, {"sample_weight": [1, 2]}, "one weight a sequence"),
        (PADDED, {"sample_weight": [1, 2, -1]}, "sequence 2"),
        ([torch.zeros(3), torch.zeros(2, 2)], {}, "Sequence 1 of x"),
        ([torch.zeros(3), torch.zeros(2)], {"labels": [[0, 0, 0], [1]]}, "Sequence 1 of labels"),
        ([[0, 1], [0, 1, np.nan]], {}, "nan at sequence 1, step 2"),
    ],
)
def test_bad_input_names_the_sequence(x, aligned, message):
    model = te.HMM(te.Normal(), 2)
    before = values(model)
    with pytest.raises(ValueError, match=message):
        te.em(model, x, **aligned)
    assert_close(values(model), before)


def test_an_hmm_is_no_part_of_another_model():
    with pytest.raises(TypeError, match="block-diagonal"):
        te.Mixture(te.HMM(te.Normal(), 2), 2)
