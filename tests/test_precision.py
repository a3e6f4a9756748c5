"""The kernels' shortcuts lose no digits: float32 products, and terms worked out in the tile."""

import copy

import numpy as np
import pytest
import torch
from scipy import special, stats
from test_kernels import close, e_step, gradients
from torch.testing import assert_close

import torchem as te
from torchem import kernels
from torchem.kernels import Plan, cpu, largest_count, row_sums


def with_tight_clusters(kind, n_tight, batch=()):
    """16 clusters, of which the first are 1e4 times narrower than the model holds."""
    centres, labels = 8 * torch.randn(16, 5), torch.arange(16).repeat(100)
    x = centres[labels] + torch.randn(1600, 5) * torch.where(labels < n_tight, 1e-4, 1.0)[:, None]
    model = te.GaussianMixture(16, 5, kind, means=centres + 0.5, covariances=1.0, batch_shape=batch)
    return model, x


def variances(moments):
    return moments.about(moments.mean()).squares / moments.count.unsqueeze(-1)


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("n_tight", [1, 2, 9])
@pytest.mark.parametrize("kind", ["full", "diag", "tied_spherical"])
@torch.no_grad()
def test_only_unresolved_components_are_summed_again(kind, n_tight, batch):
    model, x = with_tight_clusters(kind, n_tight, batch)
    gaussians, weight = model.components.gaussians(model.log_weights()), torch.rand(len(x))
    shares = model.posterior(x).movedim(0, -1)
    for given in ({}, {"weight": weight}, {"shares": shares}):
        found = cpu.statistics(x, gaussians, plan := Plan(), **given)[1]
        expected = cpu.statistics(x.double(), gaussians, Plan(), **given)[1]
        assert_close(variances(found), variances(expected), atol=0, rtol=1e-4)
        assert variances(found).min() < 2e-8 and plan.precise == (n_tight > 2)


@torch.no_grad()
def test_float32_products_return_once_they_serve():
    (model, tight), plan = with_tight_clusters("full", 9), Plan()
    states = []
    for x in (tight, tight, model.sample(1600)):
        cpu.statistics(x, model.components.gaussians(), plan)
        states.append(plan.precise)
    assert states == [True, True, False]


@torch.no_grad()
def test_a_far_row_keeps_its_share_of_an_unresolved_component():
    model, x = with_tight_clusters("diag", 1)
    model.assign("components.mean", torch.cat([torch.full((2, 5), 1e3), model.means[2:]]))
    x[0] = 1e4  # at the same distance from both, where float32 rounds a log 2 away
    count = cpu.statistics(x, model.components.gaussians(), Plan())[1].count
    assert count[:2].tolist() == [0.5, 0.5]


SCORERS = {
    kernels.OfLogs: lambda u: (160 * u - 80).exp(),
    kernels.OfLogSquares: lambda u: (160 * u - 80).exp(),
    kernels.OfFractions: lambda u: (45 * u - 30).sigmoid(),
    kernels.OfShares: lambda u: (30 * u).softmax(-1),
    kernels.OfAngles: lambda u: (2 * u - 1) ** 5 * 1e4,
    kernels.OfMonomials: lambda u: (u - 0.5).where(u > 0.2, torch.nan),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("d", [2, 9])
@pytest.mark.parametrize("kind", SCORERS)
def test_terms_in_the_tile_are_exact_to_rounding(kind, d, dtype):
    x, eps = SCORERS[kind](torch.rand(1001, d).double()).to(dtype), torch.finfo(dtype).eps
    expected = torch.cat(kind.terms(x.double()), 1)
    k = expected.shape[1]
    scorer = kind(torch.eye(k).double(), torch.zeros(k).double())
    absolute = 4 * eps * (kind in (kernels.OfAngles, kernels.OfShares))
    assert_close(cpu.scores(x, scorer).T.double(), expected, atol=absolute, rtol=4 * eps)
    for shares in (torch.rand(k, 1001), (torch.rand(k, 1001) < 0.05).float()):
        sums = cpu.statistics(x, scorer, Plan(), shares=shares)[1].first
        assert ((sums - shares.double() @ expected).abs() <= 20 * eps * expected.abs().sum(0)).all()


@pytest.mark.parametrize("odd", [None, 0.0, 1e-42, 1.0, 1e5, torch.nan])
@pytest.mark.parametrize("family", [te.Gamma, te.Beta, te.Dirichlet, te.VonMises, te.LogNormal])
def test_families_with_terms_in_the_tile(family, odd):
    model = te.Mixture(family(n_features=3), 3)
    x = model.sample(3000)
    if odd is not None:
        x[7, 1] = odd
    for call in (model, model.components):
        found, expected = (call(x, backend=name) for name in ("numba", "torch"))
        assert_close(found, expected, atol=1e-5, rtol=1e-5, equal_nan=True)
    if odd is None:
        found, expected = (
            [
                *torch.autograd.grad(model(x, backend=name).sum(), [*model.parameters()]),
                *gradients(model, x.clone(), torch.ones(len(x)), name),
                *e_step(model, x, None, name),
            ]
            for name in ("numba", "torch")
        )
        for ours, theirs in zip(found, expected):
            close(ours, theirs, torch.float32)


@torch.no_grad()
def test_a_narrow_log_normal_far_from_one():
    model = te.LogNormal(loc=50.0, scale=1e-6, dtype=torch.float64)
    x = model.sample(10_000)[:, 0]
    expected = stats.norm(50, 1e-6).logpdf(x.log()) - x.log().numpy()
    np.testing.assert_allclose(model(x, backend="numba"), expected, atol=1e-9)


@pytest.mark.parametrize(("apart", "fuses"), [(3, True), (1e7, False)])
@pytest.mark.parametrize("kind", ["diag", "spherical", "tied_diag"])
def test_diagonal_normals_with_gaps(kind, apart, fuses):
    means = 1e3 + apart * torch.randn(2, 4, 5).double()
    model = te.GaussianMixture(4, 5, kind, means=means, covariances=2.0, missing=True)
    x, weight, found = model.sample(700)[:, 0], torch.rand(700), []
    x[torch.rand_like(x) < 0.3], x[0] = torch.nan, torch.nan
    assert model.fuses(model.read(x, "numba")[0]) == fuses
    for name in ("numba", "torch"):
        stepped = copy.deepcopy(model)
        te.em(stepped, x, sample_weight=weight, accelerate=False, max_iter=2, tol=0, backend=name)
        by_values = torch.autograd.grad(model(x, backend=name).sum(), [*model.parameters()])
        by_x = gradients(model, x.clone(), torch.ones(700, 1), name, True)[0]
        far = model(x.index_fill(0, torch.tensor(1), torch.inf), backend=name)
        found.append([far, *by_values, by_x, *stepped.parameters()])
    assert_close(*found)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("odd", [-1.0, 0.5, 2.0**22 + 0.5, 1e-30, torch.inf, torch.nan])
def test_one_odd_value_among_many_counts(odd, dtype):
    x = torch.randint(50, (88_001, 3)).to(dtype)
    assert largest_count(x) == 49
    x[-1, -1] = odd
    assert largest_count(x) == torch.inf
    scores = te.Poisson(rate=[20.0] * 3)(x)
    assert scores[:-1].isfinite().all() and not scores[-1].isfinite()


@torch.no_grad()
def test_many_counts_are_looked_up():
    trials = np.array([3, 40, 300])
    model = te.Binomial(total_count=trials, probs=np.full(3, 0.3))
    x = model.sample(88_001)
    np.testing.assert_allclose(model(x), stats.binom(trials, 0.3).logpmf(x).sum(1), rtol=1e-11)
    np.testing.assert_allclose(
        row_sums(lambda counts: (counts + 1).lgamma(), x), special.gammaln(x.numpy() + 1).sum(1)
    )
    x[5, 0] = 4
    assert model(x).isneginf().nonzero().tolist() == [[5]]
