"""Construction, read-back, edge densities, and life inside other torch code."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch.testing import assert_close
from zoo import COVARIANCE_TYPES, FULL, MEANS, WEIGHTS, in_shape

import torchem as te


@pytest.mark.parametrize("kind", COVARIANCE_TYPES)
@pytest.mark.parametrize("batch", [(), (4,)])
def test_values_read_back_in_scikit_learns_shapes(kind, batch):
    covariances = np.asarray(in_shape(FULL, kind))
    covariances = np.broadcast_to(covariances, batch + covariances.shape)
    model = te.GaussianMixture(
        covariance_type=kind,
        weights=WEIGHTS,
        means=MEANS,
        covariances=covariances,
        batch_shape=batch,
    )
    assert_close(model.covariances, torch.tensor(covariances))
    assert_close(model.weights, torch.tensor(WEIGHTS, dtype=torch.float64).expand(*batch, 3))
    model.assign("covariances", 2 * covariances).assign("weights", WEIGHTS[::-1])
    assert_close(model.covariances, 2 * torch.tensor(covariances))
    assert model.weights[..., 0].allclose(torch.tensor(0.5).double())
    assert model.posterior(MEANS).shape == (3, *batch, 3)


@pytest.mark.parametrize(("kind", "count"), list(zip(COVARIANCE_TYPES, [17, 14, 11, 11, 10, 9])))
def test_parameter_counts(kind, count):
    model = te.GaussianMixture(3, 2, kind)
    assert model.n_parameters == count
    assert model.freeze("components.mean").n_parameters == count - 6
    assert te.GaussianMixture(3, 2, kind, weights=[0.5, 0.5, 0]).n_parameters == count - 1


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: te.Normal(3), "positional"),
        (lambda: te.Normal(mean=torch.zeros(2, requires_grad=True)), "detach"),
        (lambda: te.Normal(mean=[0, torch.nan]), "finite"),
        (lambda: te.Normal(covariance=[[1, 2], [2, 1]]), "positive definite"),
        (lambda: te.Normal(covariance=[[1, 0.5], [0, 1]]), "symmetric"),
        (lambda: te.Normal(covariance=[1, 2]), "covariance_type='diag'"),
        (lambda: te.Normal(n_features=3, mean=[0, 0]), "n_features is 3"),
        (lambda: te.Normal(covariance_type="diagonal"), "must be one of"),
        (lambda: te.Bernoulli(probs=1.5), "between 0 and 1"),
        (lambda: te.Bernoulli(probs=0.5, logits=0), "not both"),
        (lambda: te.Categorical(), "n_categories"),
        (lambda: te.Categorical(probs=[0.5, 0.6]), "sum to 1"),
        (lambda: te.Mixture(te.Normal()), "n_components"),
        (lambda: te.Mixture(te.Normal(), 2, weights=[1.0]), "2 components"),
        (lambda: te.GaussianMixture(0, 2), "positive integer"),
        (lambda: te.GaussianMixture(3), "n_features"),
        (lambda: te.GaussianMixture(2, 2, means=MEANS), "n_components is 2"),
        (lambda: te.GaussianMixture(2, 2).freeze("mean"), "components.mean"),
        (lambda: te.GaussianMixture(100_000, 10_000), r"about [\d,.]+ GB"),
    ],
)
def test_bad_construction(build, message):
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        build()


def test_closed_forms():
    x, flips = torch.randn(50, 3, dtype=torch.float64) + 7, torch.rand(50, 3).round()
    flips[:, 0], flips[:, 1] = 0, 1
    normal, coins = te.Normal(n_features=3), te.Bernoulli(n_features=3)
    assert te.em(normal, x).converged and te.em(coins, flips).converged
    assert_close(
        (normal.mean, normal.covariance), (x.mean(0), x.T.cov(correction=0)), rtol=1e-12, atol=1e-13
    )
    assert_close(coins.probs, flips.mean(0))
    assert (
        coins.probs[:2].tolist() == [0, 1]
        and coins.state_dict()["slots.probs.raw"].isfinite().all()
    )
    te.em(coins, 1 - flips)  # estimated zeros do not bar new data
    assert_close(coins.probs, 1 - flips.mean(0))


def test_a_template_starts_afresh_apart_from_what_is_frozen():
    template = te.Normal(mean=1.0, covariance=4.0).freeze("covariance")
    model = te.Mixture(template, 2)
    assert model.components.mean[0] != model.components.mean[1]
    te.em(model, [0.0, 1.0, 50.0, 51.0])
    assert sorted(model.components.mean.flatten().tolist()) == pytest.approx([0.5, 50.5])
    assert model.components.covariance.flatten().tolist() == pytest.approx([4, 4], 1e-12)
    assert template.mean == 1 and not template.batch_shape


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_a_zero_weight_stays_zero_with_finite_gradients(backend):
    model = te.GaussianMixture(weights=[1, 0], means=[[0], [20]], covariances=1.0)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.5)
    score = model([20.0], backend=backend)
    assert score.item() == pytest.approx(-200.9189, abs=1e-4)
    score.backward()
    optimizer.step()
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert model.weights.tolist() == [1, 0]


def test_an_impossible_row_has_a_zero_gradient():
    model = te.Mixture(te.Bernoulli(probs=[[0.0, 0.5], [0.0, 0.2]]))
    score = model([[1, 0], [0, 1]])
    assert score[0] == -torch.inf
    assert all(g.isfinite().all() for g in torch.autograd.grad(score[1], list(model.parameters())))


def test_samples_are_fresh_unsorted_and_seedable():
    model = te.GaussianMixture(weights=[0.3, 0, 0.7], means=[[-50], [0], [50]], covariances=1.0)
    x = model.sample(5000)[:, 0]
    assert not torch.equal(x, model.sample(5000)[:, 0]) and x.abs().min() > 40
    assert 0.38 < (x.sign().diff() != 0).float().mean() < 0.46
    assert stats.kstest(x[x > 0], stats.norm(50).cdf).pvalue > 1e-3
    state = torch.get_rng_state()
    assert torch.equal(model.sample((2, 3), seed=1), model.sample((2, 3), seed=1))
    assert torch.equal(state, torch.get_rng_state())


def test_a_fresh_model_loads_a_float64_fit_whole():
    fitted, fresh = te.GaussianMixture(2, 1), te.GaussianMixture(2, 1)
    x = 1e9 + np.random.default_rng(0).normal(size=100) + 9 * (np.arange(100) % 2)
    te.em(fitted, x)
    fresh.load_state_dict(fitted.state_dict())
    assert torch.equal(fresh(x), fitted(x))


@pytest.mark.parametrize("n", [20, 20_000])
def test_under_torch_func_and_compile(n):
    model, x = te.GaussianMixture(3, 2), torch.randn(n, 2, requires_grad=True)
    expected = torch.autograd.grad(model(x).sum(), x)[0]
    assert_close(torch.func.grad(lambda rows: model(rows).sum())(x), expected, atol=1e-4, rtol=1e-4)
    assert_close(torch.compile(model, backend="aot_eager", fullgraph=True)(x), model(x))


def test_statistics_stay_valid_when_the_parameters_move():
    x = 1e8 + torch.randn(200, 2, dtype=torch.float64)
    model = te.Normal(mean=x[0], covariance=1.0)
    early = model.e_step(x[:50])
    model.m_step(early)
    model.m_step(early + model.e_step(x[50:]))
    assert_close(model.covariance, (x - 1e8).T.cov(correction=0), atol=1e-7, rtol=0)


def test_single_rows_in_small_units_add_up():
    x = 1e-9 * torch.randn(30, 2, dtype=torch.float64)
    model = te.Normal(n_features=2, mean=0.0, dtype=torch.float64)
    model.m_step(sum(model.e_step(row[None]) for row in x))
    assert_close(model.covariance, x.T.cov(correction=0), atol=1e-27, rtol=0)
