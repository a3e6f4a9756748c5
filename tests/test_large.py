"""The shortcuts that only many rows, columns or components take, against the plain way."""

import copy

import pytest
import torch
from test_kernels import close, e_step, gradients, specimen
from torch import nn
from torch.testing import assert_close
from zoo import values

import torchem as te
from torchem import pieces
from torchem.statistics import Moments


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("distance", [0.3, 1e4])
def test_tied_rows_are_whitened_once_at_no_loss(backend, distance):
    tied, x = specimen(300, 22, 13, distance, "tied", batch=(2,))
    tied.double()
    covariances = tied.covariances.detach()[:, None].expand(2, 13, 22, 22)
    full = te.GaussianMixture(
        weights=tied.weights.detach(), means=tied.means.detach(), covariances=covariances
    )
    upstream = torch.randn(300, 2)
    expected = full(x.double(), backend="torch")[:, 0]
    assert_close(tied.float()(x, backend=backend)[:, 0].double(), expected, rtol=2e-6, atol=0)
    upstream[:, 1] = 0
    by_x = gradients(full, x.double(), upstream, "torch")[0]
    close(gradients(tied, x, upstream, backend)[0], by_x, torch.float32)


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("family", [te.Normal, te.StudentT])
def test_a_fit_s_pooled_sums_equal_each_component_s_own(backend, family):
    start = te.Mixture(family(n_features=20, covariance_type="tied", missing=True), 13)
    x = 2 * start.sample(4500)
    x[::50, 3] = torch.nan
    te.em(start, x, accelerate=False, max_iter=0)
    model, stepped = copy.deepcopy(start), start.double()
    te.em(model, x, accelerate=False, max_iter=1, tol=0, backend=backend)
    stepped.m_step(stepped.e_step(x.double(), backend="torch"))
    assert_close(values(model.double()), values(stepped), atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_a_tied_fit_holds_no_matrix_for_each_component(backend, monkeypatch):
    model, shapes = te.GaussianMixture(30, 12, "tied"), []
    monkeypatch.setattr(Moments, "pool", lambda m: shapes.append(m.second.shape) or m)
    te.em(model, torch.randn(600, 12), labels=torch.arange(600) % 30, backend=backend)
    assert set(shapes) == {(1, 12, 12)}  # the sums never had another shape


@pytest.mark.parametrize("switch", [te.Mixture, te.HMM])
def test_rows_sorted_by_gaps_and_labels_give_the_same_results(switch, monkeypatch):
    model = switch(te.Normal(n_features=3, missing=True), 4).double()
    x, labels = model.sample(5000), torch.randint(-40, 4, (5000,)).clamp_min(-1)
    x[torch.rand_like(x) < 0.03] = torch.nan
    weight, found = torch.rand(5000 if switch is te.Mixture else 1), []
    monkeypatch.setattr(pieces, "_COPIED_CHUNKS", 0.04)  # three blocks
    for fewest in (100, 10**6):
        monkeypatch.setattr(pieces, "_FEWEST_ROWS", fewest)
        scores = model(x, labels=labels, sample_weight=weight)
        stepped = copy.deepcopy(model)
        stepped.m_step(model.e_step(x, labels=labels, sample_weight=weight))
        by_values = torch.autograd.grad(scores.sum(), list(model.parameters()))
        found.append([scores, by_values, model.posterior(x), model.impute(x), values(stepped)])
    assert_close(*found)


@pytest.mark.parametrize("kind", ["full", "diag"])
@pytest.mark.parametrize("k", [None, 3])
def test_a_regression_s_sums_by_the_kernel(kind, k):
    line = te.Normal(mean=nn.Linear(3, 2), covariance_type=kind)
    model, given = te.Mixture(line, k) if k else line, 100 + torch.randn(200, 3)
    batch = {"x": model.sample(given=given), "given": given}
    assert_close(*(e_step(model, batch, None, name) for name in ("numba", "torch")))


@pytest.mark.parametrize("odd", [None, 0.5, torch.nan])
def test_terms_that_are_made_in_chunks(odd):
    for family in (te.Poisson(n_features=64), te.Gamma(n_features=64)):
        x = family.sample(17_000).ceil()
        x[16_500, 7] = odd or 1.0
        expected = torch.cat([family(rows, backend="torch") for rows in x.split(1000)])
        assert_close(family(x), expected, equal_nan=True, rtol=2e-6, atol=0)


def test_a_lone_family_is_exact_in_one_step():
    x = te.Gamma(concentration=1e6, rate=1.0).sample(60_000)
    for family, rows in ((te.Gamma, x), (te.Bernoulli, x.sign())):
        models = family(), family()
        for model, backend in zip(models, ("auto", "torch")):
            model.m_step(model.e_step(rows, backend=backend))
        assert_close(*(model.expectation() for model in models), rtol=0, atol=0)
        assert_close(*(model(rows, backend="torch").sum() for model in models))


def test_sums_beyond_float32_s_range():
    model = te.Mixture(te.Exponential(rate=[[1e-37], [2e-37]]))
    x = 1e37 * torch.rand(500)
    assert_close(*(e_step(model, x, None, name) for name in ("numba", "torch")), rtol=1e-5, atol=0)


def network(width):
    return nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, width))


DECODERS = {
    "bernoulli": lambda: te.Bernoulli(logits=network(7)),
    "normal": lambda: te.Normal(mean=network(7), log_scale=network(7), covariance_type="diag"),
    "one scale": lambda: te.Normal(mean=network(7), covariance_type="spherical"),
    "mixture": lambda: te.Mixture(te.Normal(mean=network(7), covariance_type="tied_diag"), 3),
}


@pytest.mark.parametrize("name", DECODERS)
def test_a_decoder_s_scores_and_two_derivatives(name):
    model, given, found = DECODERS[name](), torch.randn(37, 2), []
    x, upstream = model.sample(given=given).requires_grad_(name != "bernoulli"), torch.randn(37)
    inputs = [*model.parameters(), *[x] * x.requires_grad]
    for backend in ("numba", "torch"):
        scores = model(x, given=given, backend=backend)
        first = torch.autograd.grad(scores, inputs, upstream, retain_graph=True)
        again = torch.autograd.grad(scores, inputs, upstream, create_graph=True)
        second = torch.autograd.grad(sum(g.square().sum() for g in again), inputs)
        odd = x.detach().index_put(
            (torch.arange(3), torch.tensor(1)), torch.tensor([0.5, torch.nan, 1e30])
        )
        found.append([scores, *first, *second, model(odd, given=given, backend=backend)])
    assert_close(*found, rtol=1e-4, atol=1e-4, equal_nan=True)


def test_a_confident_decoder_keeps_its_small_losses():
    logits = torch.tensor([-1e4, -50.0, -17.0, -1e-3, 0.0, 3.0, 17.0, 50.0, 1e4])[:, None]
    model = te.Bernoulli(logits=nn.Sequential(nn.Linear(1, 1, False)))
    nn.init.ones_(model.logits[0].weight)
    found = model(torch.ones(9), given=logits, backend="numba")
    assert_close(found, nn.functional.logsigmoid(logits[:, 0].double()).float(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("switch", [None, te.Mixture, te.HMM])
def test_batch_norm_sees_the_whole_batch(switch):
    net = nn.Sequential(nn.BatchNorm1d(2, affine=False), nn.Linear(2, 64))
    family, given = te.Poisson(log_rate=net), torch.randn(2049, 2).sort(0).values
    model, x = switch(family, 1) if switch else family, torch.ones(2049, 64)
    own = (model.components if switch else model).log_rate
    expected = torch.distributions.Poisson(
        nn.functional.linear(
            nn.functional.batch_norm(given, None, None, training=True),
            own[1].weight.view(64, 2),
            own[1].bias.view(64),
        ).exp()
    ).log_prob(x)
    assert_close(model(x, given=given).sum(), expected.sum())
    assert own[0].num_batches_tracked == 1


def test_a_transform_for_each_column():
    laws = torch.distributions
    each = laws.CatTransform([laws.ExpTransform(), laws.SigmoidTransform()], -1, [1, 1])
    model = te.Transformed(te.Normal(n_features=2), each)
    x = model.sample(5000).clamp(0.1, 0.9)
    for odd in (0.5, 2.0):
        x[7, 1] = odd
        assert_close(model(x), torch.cat([model(rows) for rows in x.split(1000)]))
