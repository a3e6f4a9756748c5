"""What a model keeps between calls never shows in a result."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from zoo import ZOO, Specimen

import torchem as te
from torchem import derived
from torchem.parameters import PositiveDefinite


def fresh(model, x, **keywords):
    """With gradients on, nothing is kept or looked up."""
    with torch.enable_grad():
        return model(x, **keywords).detach()


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(params=["torch", "numba"])
def backend(request):
    return request.param


@pytest.mark.parametrize("name", [n for n, kind in ZOO.items() if not kind.fresh().conditional])
def test_every_model_follows_writes_that_leave_no_trace(name):
    it = Specimen(name, "cpu")
    model, x = it.truth, it.x[:50]
    for parameter in model.parameters():
        for backend in ("torch", "numba", "torch", "numba"):
            model(x, backend=backend).zero_()
            assert_close(model(x, backend=backend), fresh(model, x, backend="torch"))
        model.sample(5).zero_()
        assert torch.equal(model.sample(5, seed=0), copy.deepcopy(model).sample(5, seed=0))
        parameter.detach().numpy()[..., 0] += 0.01


CHANGES = {
    "a zero": lambda m: m.assign("weights", [0.0, 1.0]),
    "dtype": lambda m: m.double(),
    "a fit": lambda m: te.em(m, m.sample(50), max_iter=1, tol=0, restarts=1),
    "a load": lambda m: m.load_state_dict(binomials().state_dict(), assign=True),
    "a part": lambda m: setattr(m, "components", binomials().components),
    "an attribute": lambda m: setattr(m.components, "total_count", 12),
    "gaps": lambda m: setattr(m.components, "missing", True),
}


def binomials():
    return te.Mixture(te.Binomial(total_count=9, n_features=3), 2)


@pytest.mark.parametrize("change", CHANGES)
def test_other_changes(change, backend):
    model = binomials()
    x = model.sample(30)
    x[0, 0] = torch.nan
    model(x, backend=backend)
    CHANGES[change](model)
    assert_close(model(x, backend=backend), fresh(model, x), equal_nan=True)


def test_a_zero_that_only_its_mask_shows():
    model = te.Bernoulli(probs=0.0)
    assert model(1.0) == -torch.inf
    model.slots["probs"].edge.zero_()
    assert model(1.0) == -20


def test_a_module_is_asked_every_time():
    class Noisy(nn.Linear):
        def forward(self):
            return self.bias + torch.randn(1)

    model = te.Product([te.Poisson(log_rate=Noisy(1, 1)), te.Poisson()])
    assert model([1, 1]) != model([1, 1])


def test_gradients_and_inference_mode_after_each_other(backend):
    model, x = te.GaussianMixture(2, 3), torch.randn(9, 3)
    with torch.inference_mode():
        scores = model(x, backend=backend)
    assert torch.equal(model(x, backend=backend), scores)
    with torch.enable_grad():
        model(x, backend=backend).sum().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize(("room", "derivations"), [(1 << 20, 1), (100, 3)])
def test_a_whitener_is_derived_once_if_there_is_room(monkeypatch, backend, room, derivations):
    model, calls, whitener = te.GaussianMixture(2, 3), [], PositiveDefinite.whitener
    monkeypatch.setattr(derived, "_ROOM", room)
    monkeypatch.setattr(PositiveDefinite, "whitener", lambda *a: calls.append(0) or whitener(*a))
    for call in (model, model.posterior, model.predict):
        call(torch.randn(9, 3), backend=backend)
    assert len(calls) == derivations


def test_nothing_is_saved_or_grows_or_keeps_the_model_alive(backend):
    model = te.GaussianMixture(2, 3)
    size = len(pickle.dumps(model))

    def entries():
        model(torch.randn(9, 3), backend=backend)
        return len(model._kept[0].results)

    assert entries() == entries() and len(pickle.dumps(model)) == size
    gc.disable()
    try:
        alive, model = weakref.ref(model), None
        assert alive() is None
    finally:
        gc.enable()
