"""The loop: status, options, optimizers, logging and global settings."""

import contextlib
import copy

import numpy as np
import pytest
import torch
from scipy import stats
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close
from zoo import TRAINERS, values

import torchem as te

RNG = np.random.default_rng(0)
X = torch.tensor(np.r_[RNG.normal(size=(300, 2)), RNG.normal(2, size=(200, 2))])


def started():
    return te.GaussianMixture(means=[[-1.0, 1.0], [1.0, 0.0]], covariances=1.0)


@pytest.fixture(scope="module")
def optimum():
    return te.em(started(), X).log_likelihood


@pytest.fixture(params=TRAINERS)
def train(request):
    return TRAINERS[request.param]


def test_max_iter_is_not_convergence(train):
    with pytest.warns(te.FitWarning, match="max_iter"):
        fit = train(te.GaussianMixture(2, 2), X, max_iter=2)
    assert (fit.status, fit.converged, fit.n_iter) == ("max_iter", False, 2)


def test_zero_tol_runs_exactly_max_iter(train):
    assert train(started(), X, max_iter=150, tol=0).history.shape == (151,)


@pytest.mark.parametrize("tol", [1.0, 1e-2, 1e-5])
def test_tol_bounds_the_gain_still_to_come(train, tol, optimum):
    assert optimum - train(started(), X, tol=tol).log_likelihood < tol


def test_a_callback_sees_each_iteration_and_can_stop(train):
    seen = []

    def callback(progress):
        assert_close(progress.model(X).sum(), progress.log_likelihood)
        seen.append(progress.n_iter)
        return progress.n_iter == 4

    fit = train(started(), X, callback=callback)
    assert (seen, fit.status, fit.converged) == ([1, 2, 3, 4], "stopped", False)


@pytest.mark.parametrize("writes", [9, 10, 11, 30])
def test_ctrl_c_leaves_the_last_whole_iteration(train, writes, monkeypatch):
    model, whole, write = started(), [], te.Slot.write

    def interrupted(slot, *arguments):
        nonlocal writes
        write(slot, *arguments)
        writes -= bool(whole)
        if not writes:
            raise KeyboardInterrupt

    monkeypatch.setattr(te.Slot, "write", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train(model, X, tol=0, callback=lambda _: whole.append(values(model)))
    assert_close(values(model), whole[-1], atol=0, rtol=0)


def test_seeds(train):
    def history(**options):
        return train(models.pop(), X, max_iter=3, tol=0, **options).history

    models = [te.GaussianMixture(4, 2) for _ in range(5)]
    state = torch.get_rng_state()
    assert torch.equal(history(seed=5), history(seed=5))
    assert torch.equal(state, torch.get_rng_state())
    first, second = history(), history()
    torch.set_rng_state(state)
    assert torch.equal(first, history()) and not torch.equal(first, second)


@contextlib.contextmanager
def low_precision_products():
    torch.set_float32_matmul_precision("medium")
    try:
        yield
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("backend", ["auto", "numba"])
@pytest.mark.parametrize(
    "context",
    [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu"), low_precision_products],
)
def test_global_modes_change_nothing(train, context, backend):
    def run():
        model, x = te.GaussianMixture(2, 2), X.float()
        return train(model, x, seed=0, backend=backend).history, model(x, backend=backend)

    with context():
        inside = run()
    assert_close(inside, run(), atol=0, rtol=0)


def test_a_fit_continues_after_the_users_own_optimizer():
    model = te.GaussianMixture(2, 2)
    (-model(X).mean()).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert te.em(copy.deepcopy(model), X).history[0].item() == pytest.approx(model(X).sum().item())


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda parameters: torch.optim.Adam(parameters, 0.05),
        lambda parameters: torch.optim.SGD(parameters, 0.2, momentum=0.9),
        lambda parameters: torch.optim.LBFGS(parameters, line_search_fn="strong_wolfe"),
    ],
)
def test_any_optimizer_reaches_the_optimum(optimizer, optimum):
    model = started()
    fit = te.mle(model, X, optimizer(model.parameters()), tol=1e-3)
    assert fit.converged and optimum - fit.log_likelihood < 2e-3
    model = started()
    fit = te.GEMTrainer(model, optimizer(model.parameters()), gradient="means").fit(X, tol=1e-4)
    assert (
        fit.converged and optimum - fit.log_likelihood < 2e-3 and fit.history.diff().min() > -1e-9
    )


def test_a_poor_optimizer_is_not_converged():
    with pytest.warns(te.FitWarning, match="max_iter"):
        te.mle(started(), X, lambda parameters: torch.optim.SGD(parameters, 1e-12), max_iter=30)
    stuck = te.GEMTrainer(
        started().freeze("covariances", "weights"),
        lambda p: torch.optim.SGD(p, 0),
        gradient="means",
    )
    with pytest.warns(te.FitWarning, match="max_iter"):
        stuck.fit(X, max_iter=30)
    model = te.Normal(n_features=2, mean=0.0, covariance=1.0).freeze("covariance")
    with pytest.warns(te.FitWarning, match="learning rate"):
        fit = te.mle(model, X, torch.optim.SGD(model.parameters(), 1e30))
    assert fit.status == "diverged" and fit.log_likelihood == model(X).sum()
    with pytest.raises(ValueError, match="holds none"):
        te.mle(started(), X, torch.optim.Adam(model.parameters()))


def test_a_falling_objective_is_not_converged():
    class Drifting(te.Normal):
        def maximize(self, sums, request):
            self.slots["mean"].write(self.slots["mean"].read() + 1)

    with pytest.warns(te.FitWarning, match="fell"):
        assert te.em(Drifting(mean=[5.0, 5.0]), X, accelerate=False).status == "decreased"


def test_frozen_values_hold(train):
    model = started().freeze("weights", "covariances")
    train(model, X)
    assert model.weights.tolist() == [0.5, 0.5] and (model.covariances == torch.eye(2)).all()
    with pytest.raises(ValueError, match="frozen"):
        train(model.freeze(), X)


class Logistic(te.Family):
    def __init__(self):
        location = te.Slot(te.Constraint(), (), (1,), noise=1.0)
        super().__init__(1, (), location=location)

    def log_density(self, rows):
        z = rows.x.T - self.slots["location"]()
        return -z - 2 * torch.nn.functional.softplus(-z)


def test_a_family_with_only_a_density_is_fitted_by_gradient():
    x = stats.logistic(np.repeat([-4.0, 5.0], [300, 700])).rvs(random_state=0)
    with pytest.raises(ValueError, match=r"components.location.*GEMTrainer"):
        te.em(te.Mixture(Logistic(), 2), x)
    model = te.Mixture(Logistic(), 2)
    fit = te.GEMTrainer(model).fit(x)
    assert sorted(model.components.slots["location"]().flatten().tolist()) == pytest.approx(
        [-4, 5], abs=0.25
    )
    assert_close(te.mle(te.Mixture(Logistic(), 2), x).log_likelihood, fit.log_likelihood)


@pytest.mark.parametrize("gradient", [(), "means"])
def test_steps_on_minibatches_approach_the_optimum(gradient, optimum):
    trainer = te.GEMTrainer(te.GaussianMixture(2, 2), gradient=gradient)
    for _ in range(200):
        trainer.step(X[torch.randint(len(X), (64,))])
    assert optimum - trainer.model(X).sum() < 2
    before = values(trainer.model)
    with pytest.raises(ValueError, match="nan at row 0"):
        trainer.step(X * torch.nan)
    assert_close(values(trainer.model), before, atol=0, rtol=0)


def test_a_step_on_one_row_does_not_erase_a_fitted_model():
    model = te.GaussianMixture(weights=[0.5, 0.5], means=[[0.0], [100.0]], covariances=1.0)
    te.GEMTrainer(model).step([0.5])
    assert model.weights[1] > 0.1 and model.covariances.min() > 0.3


def test_free_energy_takes_any_posterior():
    model, logits = started().double(), torch.randn(len(X), 2, requires_grad=True)
    best = te.free_energy(model, X, model.posterior(X))
    assert_close(best, model(X).sum())
    other = te.free_energy(model, X, logits.softmax(1))
    divergence = (logits.softmax(1) * (logits.log_softmax(1) - model.posterior(X).log())).sum()
    assert_close(best - other, divergence, rtol=1e-6, atol=0)
    assert torch.autograd.grad(other, logits)[0].abs().max() > 0.1


def curve(folder, tag):
    return [
        (event.step, event.value) for event in EventAccumulator(str(folder)).Reload().Scalars(tag)
    ]


def test_tensorboard_holds_the_history(train, tmp_path):
    fit = train(started(), X, log_dir=tmp_path)
    np.testing.assert_allclose(
        curve(tmp_path, "objective"), list(enumerate(fit.history.tolist())), 1e-6
    )
    assert curve(tmp_path, "log_likelihood")[-1][1] == pytest.approx(fit.log_likelihood / len(X))


def test_tensorboard_holds_steps(tmp_path):
    trainer = te.GEMTrainer(started(), log_dir=tmp_path)
    means = [trainer.step(X).item() for _ in range(3)]
    np.testing.assert_allclose(curve(tmp_path, "log_likelihood"), list(enumerate(means, 1)), 1e-6)


def test_the_bar_shows_when_asked_or_on_long_fits(capsys, monkeypatch):
    for progress, seconds, shown in [
        (None, 99, False),
        (True, 99, True),
        (None, 0, True),
        (False, 0, False),
    ]:
        monkeypatch.setattr("torchem.fitting.monitors._LONG_FIT_SECONDS", seconds)
        te.em(started(), X, progress=progress)
        assert ("fit" in capsys.readouterr().err) == shown
