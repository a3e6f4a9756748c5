"""Gaps, noise, nesting and scarce labels do not keep a default fit below the truth's likelihood."""

import pytest
import torch
from torch.testing import assert_close

import torchem as te
from torchem.data import Rows
from torchem.kmeans import Metric


def normals(*batch, d, apart=30.0, **options):
    mean = torch.randn(*batch, d) * apart / (2 * d) ** 0.5
    return te.Normal(mean=mean, covariance=1.0, covariance_type="diag", **options)


def even(components):
    k = components.batch_shape[-1]
    return te.Mixture(components, weights=torch.ones(k) / k)


def sticky(emissions):
    k = emissions.batch_shape[-1]
    return te.HMM(emissions, initial=torch.ones(k) / k, transition=0.8 * torch.eye(k) + 0.2 / k)


def assert_reaches(truth, model, x, labels=None, **options):
    fit = te.em(model, x, labels=labels, seed=0, **options)
    assert fit.log_likelihood > truth(x, labels=labels).sum()


def with_gaps(x, share):
    return x.masked_fill(torch.rand_like(x) < share, torch.nan)


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_distances_leave_the_gaps_out(backend):
    x, centres = with_gaps(1e5 + torch.randn(90, 5), 0.3), 1e5 + torch.randn(2, 4, 5).double()
    whitener, points = torch.rand(2, 1, 5).double(), Rows(x)
    points.plan.backend = backend
    expected = ((x - centres[:, :, None]) * whitener[:, None]).square().nansum(-1) / -2
    assert_close(Metric(whitener, gaps=True).closeness(points, centres), expected)


def test_one_start_finds_clusters_through_gaps():
    truth = even(normals(24, d=16, apart=100.0, missing=True))
    x = with_gaps(truth.sample(2000), 0.25)
    assert_reaches(truth, te.GaussianMixture(24, 16, "diag", missing=True), x, restarts=1)


def test_many_full_covariances_are_found_through_gaps():
    truth = even(normals(24, d=10, apart=60.0, missing=True))
    x = with_gaps(truth.sample(4000), 0.25)
    assert_reaches(truth, te.GaussianMixture(24, 10, missing=True), x)


@pytest.mark.parametrize("share", [0, 0.01])
def test_a_state_s_components_may_lie_far_apart(share):
    truth = sticky(even(normals(5, 3, d=8)))
    x, states = truth.sample((20, 100), return_states=True)
    labels = states.where(torch.rand(20, 100) < share, -1) if share else None
    assert_reaches(truth, te.HMM(te.GaussianMixture(3, 8, "diag"), 5), x, labels)


@pytest.mark.parametrize("flat", [False, True])
def test_a_model_too_rich_for_its_sample_beside_noise(flat):
    def beside_noise(*parts, **weights):
        return te.Mixture([te.Uniform(low=[-40.0] * 48, high=40.0), *parts], **weights)

    truth = beside_noise(even(normals(4, d=48)), weights=[0.1, 0.9])
    parts = [te.Normal(n_features=48) for _ in range(4)] if flat else [te.GaussianMixture(4, 48)]
    assert_reaches(truth, beside_noise(*parts), truth.sample(8000))


def test_an_hmm_with_a_state_for_noise():
    def chain(parts, **values):
        return te.HMM([*parts, te.Uniform(low=[-60.0] * 2, high=60.0)], **values)

    uniform = torch.ones(6, 6) / 6
    truth = chain([normals(d=2) for _ in range(5)], initial=uniform[0], transition=uniform)
    assert_reaches(truth, chain(te.Normal(n_features=2) for _ in range(5)), truth.sample(600))


def test_a_point_mass_takes_no_cluster_s_centre():
    def inflated(counts, **weights):
        return te.Mixture([counts, te.PointMass(value=[0.0] * 12)], **weights)

    truth = inflated(even(te.Poisson(rate=5 + 30 * torch.rand(8, 12))), weights=[0.8, 0.2])
    x, labels = truth.sample(1000), torch.full((1000,), -1)
    labels[x.sum(1).argmax()] = 0
    assert_reaches(truth, inflated(te.Mixture(te.Poisson(n_features=12), 8)), x, labels)


@pytest.mark.parametrize("restarts", [None, 3])
def test_one_label_of_each_class_names_it_in_large_data(restarts):
    truth, y = even(normals(5, d=3, apart=60.0)), torch.arange(40_000) % 5
    x = truth.components.mean.detach()[y] + torch.randn(40_000, 3)
    labels, model = y.where(torch.arange(40_000) // 5 == 3000, -1), te.GaussianMixture(5, 3)
    te.em(model, x, labels=labels, restarts=restarts, seed=0)
    assert torch.equal(model.predict(x), y)


def test_a_tied_covariance_with_no_batch_is_not_tied_across_restarts_or_replicates():
    x, found = torch.cat([torch.randn(60, 2), 5 * torch.randn(60, 2) + 30]).double(), []
    for kind in ("tied", "full"):
        hmm = te.HMM([te.Normal(n_features=2, covariance_type=kind) for _ in range(2)])
        te.em(lone := te.Normal(n_features=2, covariance_type=kind), x)
        errors = te.bootstrap(lone, x, 10, seed=0).standard_errors
        found.append([te.em(hmm, x, seed=0).log_likelihood, dict(errors)])
    assert_close(*found, rtol=1e-5, atol=1e-5)


def test_a_batch_that_shares_a_tied_covariance():
    x = torch.cat([torch.randn(60, 2), torch.randn(60, 2) + 30])
    hmm = te.HMM([te.Normal(n_features=2, covariance_type="tied") for _ in range(2)], batch_shape=2)
    with pytest.raises(ValueError, match="share a tied value"):
        te.em(hmm, x, restarts=3)
    te.em(hmm, x)
    assert hmm.viterbi(x).diff(dim=0).count_nonzero(0).tolist() == [1, 1]


def test_covariates_do_not_reach_the_clusters_of_a_part_that_ignores_them():
    y, given = torch.arange(300) // 100, torch.randn(300, 3)
    x = 20 * y[:, None] + torch.randn(300, 2)
    x[y == 2] += 3 * given[y == 2, :2]
    clusters = te.GaussianMixture(means=[[0.0, 0.0], [20.0, 20.0]])
    model = te.Mixture([clusters, te.Normal(mean=torch.nn.Linear(3, 2))])
    te.em(model, x, given=given)
    assert torch.equal(model.predict(x, given=given), y // 2)
