"""The mixture head, the VAE prior and differentiable EM."""

import pytest
import torch
from torch import distributions as d
from torch.testing import assert_close
from zoo import COVARIANCE_TYPES, Specimen, free

import torchem as te
from torchem import functional

COMPONENTS = {
    **{
        kind: lambda kind=kind: te.Normal(n_features=2, covariance_type=kind)
        for kind in COVARIANCE_TYPES
    },
    "low-rank": lambda: te.Normal(n_features=3, covariance_type="low_rank", rank=1),
    "student": lambda: te.StudentT(n_features=2),
    "gamma": lambda: te.Gamma(n_features=2),
    "categorical": lambda: te.Categorical(n_categories=3, n_features=2),
    "sphere": lambda: te.VonMisesFisher(n_features=3),
    "table": lambda: te.Product([te.Poisson(rate=30.0), te.LogNormal()]),
    "wrapped": lambda: te.from_torch(d.Gumbel),
}


@pytest.mark.parametrize("name", COMPONENTS)
def test_a_heads_draws_have_a_score_of_mean_zero(name):
    head = te.MixtureHead(3, COMPONENTS[name](), 2)
    given = torch.randn(2, 3).repeat(10_000, 1) / 2
    scores = head(head.sample(given=given), given=given)
    assert all(g.abs().max() < 0.08 for g in torch.autograd.grad(scores.mean(), free(head)))
    assert head.posterior(head.sample(given=given[:5]), given=given[:5]).shape == (5, 2)


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize("kind", ["diag", "spherical", "full"])
def test_a_head_equals_mixture_same_family(kind, backend):
    head = te.MixtureHead(3, te.Normal(n_features=2, covariance_type=kind), 4, dtype=torch.float64)
    y, given = (torch.randn(7, size, dtype=torch.float64, requires_grad=True) for size in (2, 3))
    scores = head(y, given=given, backend=backend), head.to_torch(given).log_prob(y)
    assert_close(*scores)
    assert_close(*(torch.autograd.grad(score.sum(), [y, given, *free(head)]) for score in scores))
    assert torch.autograd.gradgradcheck(
        lambda y, given: head(y, given=given, backend=backend), (y, given)
    )


@pytest.mark.parametrize("log_scale", [-20.0, -50.0, 70.0])
def test_a_heads_kernel_at_extreme_scales(log_scale):
    head = te.MixtureHead(3, te.Normal(covariance_type="diag", log_scale=[log_scale] * 2), 4)
    y, given = torch.randn(77, 2) * torch.tensor(log_scale).exp(), torch.zeros(77, 3)
    head.assign("components.raw_mean.bias", 0.0)
    assert_close(
        head(y, given=given, backend="numba"), head(y.double(), given=given, backend="torch")
    )


def test_a_head_integrates_gaps_out_of_full_covariances():
    head, given = te.MixtureHead(3, te.Normal(n_features=2, missing=True), 4), torch.randn(7, 3)
    y, exported = torch.randn(7, 2), head.to_torch(given)
    normal = exported.component_distribution
    first = d.MixtureSameFamily(
        exported.mixture_distribution, d.Normal(normal.mean[..., 0], normal.stddev[..., 0])
    )
    assert_close(
        head(y.index_fill(1, torch.tensor(1), torch.nan), given=given), first.log_prob(y[:, 0])
    )


@pytest.mark.parametrize("kind", ["full", "tied_spherical"])
def test_the_priors_bound_is_close_to_monte_carlo(kind):
    prior = te.MixturePrior(3, 2, kind, means=8 * torch.eye(3)[:, :2], covariances=1.5)
    mean, variance = prior.sample(6).requires_grad_(), torch.rand(6, 2) / 2
    q = d.Independent(d.Normal(mean, variance.sqrt()), 1)
    estimate = prior(q.sample((40_000,))).mean(0)
    assert_close(prior.expected_log_prob(mean, variance), estimate, atol=0.03, rtol=0)
    assert_close(prior.kl_divergence(mean, variance), -estimate - q.entropy(), atol=0.03, rtol=0)


@pytest.mark.parametrize("kind", COVARIANCE_TYPES)
def test_unrolled_em_equals_the_models_and_has_gradients(kind):
    it = Specimen(f"gmm-{kind}", "cpu")
    model = it.nearby()
    start = functional.Gaussians(
        *(v.detach() for v in (model.weights, model.means, model.covariances))
    )

    def unrolled(x, pseudo_count=1e-3):
        values = start
        for _ in range(2):
            values = functional.m_step(
                x, functional.e_step(x, values, kind)[1], kind, pseudo_count=pseudo_count
            )
        return values

    assert_close(functional.e_step(it.x, start, kind)[0], model(it.x))
    te.em(model, it.x, accelerate=False, max_iter=2, tol=0)
    assert_close(list(unrolled(it.x, 0)), [model.weights, model.means, model.covariances])
    assert_close(unrolled(it.x.view(2, 300, 2)).covariances[1], unrolled(it.x[300:]).covariances)
    assert torch.autograd.gradcheck(unrolled, it.x[:24].clone().requires_grad_(), fast_mode=True)


def test_an_empty_component_has_finite_gradients():
    x, posterior = torch.randn(9, 2, requires_grad=True), torch.eye(2)[[0] * 9].requires_grad_()
    total = functional.e_step(x, functional.m_step(x, posterior))[0].sum()
    assert all(part.isfinite().all() for part in torch.autograd.grad(total, [x, posterior]))
