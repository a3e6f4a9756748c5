"""Stepwise EM."""

import copy
import io

import pytest
import torch
from test_device import device_guard, on_fake_cuda
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close
from zoo import Specimen, textbook, values

import torchem as te
from torchem.kernels import chunks

approx = pytest.approx


@pytest.fixture
def it():
    return Specimen("gmm-full", "cpu")


def test_no_momentum_is_em_and_one_over_t_is_the_average(it):
    model = it.nearby()
    expected, online = textbook(model, it.x, 2), te.OnlineEM(model, momentum=0)
    online.step(it.x), online.step(it.x)
    assert_close(values(model), expected)
    normal = te.Normal(n_features=2)
    online = te.OnlineEM(normal, schedule=lambda t: 1 / t)
    for batch in (it.x + 1e6).split(50):
        online.step(batch)
    assert_close(normal.covariance, it.x.T.cov(correction=0))


@pytest.mark.parametrize(
    "options",
    [
        {"assignment": "hard"},
        {"assignment": "sinkhorn"},
        {"temperature": 3.0},
        {"temperature": lambda t: 3 / t},
    ],
)
def test_assignments(it, options):
    model, x = it.nearby(), it.x
    posterior = model.posterior(x).detach()
    shares = (posterior.log() / 3).softmax(1)
    if options.get("assignment") == "hard":
        shares = torch.eye(3, dtype=torch.float64)[posterior.argmax(1)]
    expected = model(x).mean()
    assert_close(te.OnlineEM(model, momentum=0, **options).step(x), expected)
    if options.get("assignment") == "sinkhorn":
        assert_close(model.weights, torch.full_like(model.weights, 1 / 3), atol=0.005, rtol=0)
        assert_close(model.weights @ model.means, x.mean(0))
    else:
        assert_close(model.means, shares.T @ x / shares.sum(0)[:, None])


@pytest.mark.parametrize("name", ["gmm-full", "gmm-tied_diag", "poisson-mixture", "student"])
def test_a_dead_component_comes_back(name):
    it = Specimen(name, "cpu")
    for revive in (True, False):
        model = copy.deepcopy(it.truth)
        model.components.find()[0].raw.detach()[0] += 8 if "poisson" in name else 1e4
        online = te.OnlineEM(model, revive=revive, momentum=0.8)
        for _ in range(80):
            online.step(it.truth.sample(256))
        assert ((it.truth(it.x) - model(it.x)).mean() < 0.03) == revive


def test_a_rare_component_is_not_taken_for_dead():
    truth = te.GaussianMixture(weights=[0.997, 0.003], means=[0.0, 20.0], covariances=1.0)
    online = te.OnlineEM(copy.deepcopy(truth))
    for _ in range(300):
        online.step(truth.sample(32))
        assert online.model.means[1].item() == approx(20, abs=3)


def test_absent_classes_are_left_alone():
    model, means = te.GaussianMixture(3, 2, "diag"), torch.tensor([[0.0, 0], [9, 0], [0, 9]])
    online = te.OnlineEM(model, momentum=0.5)
    for label in range(3):
        before = values(model)
        for _ in range(100):
            online.step(means[label] + torch.randn(64, 2), labels=torch.full((64,), label))
        for path in ("components.mean", "components.covariance"):
            assert_close(values(model)[path][:label], before[path][:label])
    assert_close(model.means, means, atol=0.3, rtol=0)
    assert_close(model.weights, torch.full((3,), 1 / 3), atol=0.01, rtol=0)


@pytest.mark.parametrize("name", ["gmm-full", "regressions", "zero-inflated"])
def test_the_state_dict_resumes_exactly(name):
    it, file = Specimen(name, "cpu"), io.BytesIO()
    first, second = (te.OnlineEM(it.fresh()) for _ in "ab")
    batches = [{"x": it.x[rows], **it.given_at(rows)} for rows in torch.arange(600).split(40)]
    for batch in batches[:7]:
        first.step(batch)
    torch.save(first.state_dict(), file)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for batch in batches[7:]:
        assert torch.equal(first.step(batch), second.step(batch))


def test_a_bad_batch_changes_nothing(it):
    online = te.OnlineEM(it.nearby())
    online.step(it.x)
    before = copy.deepcopy(online.state_dict())
    with pytest.raises(ValueError, match="row 3, column 1"):
        online.step(it.x.index_put((torch.tensor(3), torch.tensor(1)), it.x.new_tensor(torch.nan)))
    assert_close(online.state_dict(), before)


@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize("assignment", ["soft", "hard", "sinkhorn"])
def test_steps_never_read_from_the_device(assignment, labelled, monkeypatch):
    monkeypatch.setattr(chunks, "_budget", lambda device: 1 << 18)
    mode = FakeTensorMode()
    model = on_fake_cuda(te.GaussianMixture(4, 3), mode)
    with mode, device_guard():
        online = te.OnlineEM(model, assignment=assignment)
        labels = torch.empty(64, dtype=torch.long, device="cuda") if labelled else None
        for step in (0, 9):  # the tenth looks for dead components
            online.n_steps = step
            assert online.step(torch.empty(64, 3, device="cuda"), labels=labels).is_cuda
