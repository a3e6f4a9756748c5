"""State dicts, pickles and checkpoints that releases wrote open whole."""

import copy
import shutil
from pathlib import Path

import pin
import pytest
import torch
from torch.testing import assert_close
from zoo import TRAINERS, ZOO

import torchem as te

SAVED = Path(__file__).parent / "saved"
FRESH = {
    "0.1.0": {
        "gmm-full": lambda: te.GaussianMixture(2, 3),
        "gmm-tied_diag": lambda: te.GaussianMixture(2, 3, "tied_diag"),
        "bernoulli": lambda: te.Mixture(te.Bernoulli(n_features=3), 2),
        "poisson": lambda: te.Mixture(te.Poisson(n_features=3), 2),
        "categorical": lambda: te.Mixture(te.Categorical(n_features=3, n_categories=3), 2),
    },
    "0.2.0": {
        **{name: lambda kind=kind: kind.fresh().double() for name, kind in ZOO.items()},
        "hmm": lambda: te.HMM(te.Normal(n_features=2), 3),
        "hmm-stationary": lambda: te.HMM(te.Normal(n_features=2), 3, initial="stationary"),
    },
}


@pytest.mark.parametrize("release", FRESH)
def test_saved_models_score_as_they_did(release):
    for name, saved in torch.load(SAVED / f"{release}.pt", weights_only=True).items():
        model = FRESH[release][name]()
        model.load_state_dict(saved["state"])
        assert_close(model(saved["x"], **saved.get("aligned", {})), saved["scores"])


def test_modules_that_0_1_0_pickled_score_and_fit_as_they_did():
    for saved in torch.load(SAVED / "modules-0.1.0.pt", weights_only=False):
        model, x = saved["model"], saved["x"]
        assert type(model) is getattr(te, type(model).__name__)
        assert_close(model(x), saved["scores"])
        assert model.sample(3).shape == (3, 3) and repr(model)
        fit = te.em(model, x, accelerate=False, max_iter=2, tol=0)
        assert_close(fit.history, saved["history"], rtol=1e-5, atol=0)
        assert te.mle(model, x, max_iter=2, tol=0).log_likelihood >= fit.log_likelihood - 1e-4


def test_a_saved_online_fit_takes_the_step_that_it_would_have():
    saved = torch.load(SAVED / "online-0.2.0.pt", weights_only=True)
    online = te.OnlineEM(te.GaussianMixture(3, 2))
    online.load_state_dict(saved["state"])
    online.step(saved["x"])
    assert_close(online.model(saved["x"]), saved["scores"])


@pytest.mark.parametrize("trainer", ["em", "mle", "gem"])
def test_a_checkpoint_of_format_1_resumes(trainer, tmp_path):
    path = shutil.copy(SAVED / f"checkpoint-1-{trainer}.pt", tmp_path)
    x, history = (torch.load(file) for file in (SAVED / "online-0.2.0.pt", path))
    x, history = x["x"].double(), history["history"]
    fit = TRAINERS[trainer](te.GaussianMixture(3, 2).double(), x, checkpoint=path)
    assert_close(fit.history[: len(history)], history)
    assert fit.n_iter >= len(history)
    assert_close(
        fit.log_likelihood, te.em(te.GaussianMixture(3, 2), x).log_likelihood, rtol=1e-3, atol=0
    )


PINNED = {release: pin.read(release) for release in ["0.2.4"]}


def each(section):
    """Runs a test on every entry of that section, as `name`, `saved` and the release's `sets`."""
    return pytest.mark.parametrize(
        ("name", "saved", "sets"),
        [
            pytest.param(name, saved, contents["data"], id=f"{release}-{name}")
            for release, contents in PINNED.items()
            for name, saved in contents[section].items()
        ],
    )


def assert_has_todays_attributes(old, new):
    """One that was added since needs a default in its class."""
    for own, todays in zip(old.modules(), new.modules(), strict=True):
        assert type(own) is type(todays)
        assert not [name for name in vars(todays) if not hasattr(own, name)], type(own)


@pytest.mark.filterwarnings("ignore:The model has no maximum:torchem.FitWarning")
@each("models")
def test_a_fitted_model_scores_and_goes_on(name, saved, sets):
    of, make = pin.MODELS[name]
    model, loaded, data = pin.loads(saved["fitted"]), make().to(saved["scores"].dtype), sets[of]
    loaded.load_state_dict(saved["state"])
    assert_has_todays_attributes(model, loaded)
    for one in (model, loaded):
        assert_close(one(**data), saved["scores"])
        assert one.n_parameters == saved["n_parameters"]
        if "log_prior" in saved:
            assert_close(one.log_prior(data["x"]), saved["log_prior"])
        if "kl_divergence" in saved:
            variance = torch.ones_like(data["x"])
            assert_close(one.kl_divergence(data["x"], variance), saved["kl_divergence"])
    assert repr(model) == repr(loaded)
    history = pin.train(model, data, max_iter=2, tol=0).history
    assert_close(history[0], saved["history"][-1], rtol=1e-5, atol=0)
    assert (history[-1] > history[0] - 1e-3).all()


@each("models")
def test_a_fresh_model_starts_as_a_new_one(name, saved, sets):
    of, make = pin.MODELS[name]
    old, new = pin.loads(saved["fresh"]), pin.seeded(make)
    assert_has_todays_attributes(old, new)
    first, second = (
        pin.train(one, sets[of], restarts=1, seed=0, max_iter=1, tol=0) for one in (old, new)
    )
    assert_close(first.history, second.history, rtol=1e-5, atol=0)  # a new one may fit in float64
    assert old.dtype == new.dtype


@each("trainers")
def test_a_trainer_takes_the_steps_that_it_would_have(name, saved, sets):
    of, make = pin.TRAINERS[name]
    trainers = [make(), *([pin.loads(saved["pickle"])] if "pickle" in saved else [])]
    trainers[0].model.double()
    trainers[0].load_state_dict(copy.deepcopy(saved["state"]))
    for trainer in trainers:
        assert_close(pin.steps(trainer, sets[of], pin.AFTER), saved["steps"], rtol=1e-6, atol=0)
        assert trainer.n_steps == pin.AFTER.stop


@each("checkpoints")
def test_a_checkpoint_goes_on_to_the_same_end(name, saved, sets, tmp_path):
    (path := tmp_path / "fit.pt").write_bytes(saved["file"])
    unbroken, written, seen = saved["history"], saved["written"], []
    fit = pin.run(
        name, sets[pin.FITS[name][0]], checkpoint=path, callback=lambda at: seen.append(at.n_iter)
    )
    assert seen == list(range(written, fit.n_iter + 1))
    assert_close(fit.history[:written], unbroken[:written], rtol=0, atol=0)
    if saved["held_out"] is not None:
        assert len(fit.held_out) == len(fit.history)
        assert_close(fit.held_out[:written], saved["held_out"][:written], rtol=0, atol=0)
    if name in ("whole-batches", "epochs"):  # these run for a set time
        assert len(fit.history) == len(unbroken)
        assert abs(fit.history[-1] - unbroken[-1]) < 1e-3 * (unbroken[-1] - unbroken[written - 1])
    else:
        assert fit.converged
        assert_close(fit.history[-1], unbroken[-1], rtol=0, atol=0.01)


@each("estimators")
def test_an_estimator_scores_and_goes_on(name, saved, sets):
    pytest.importorskip("sklearn")
    x, scores = sets["gmm-full"]["x"].numpy(), saved["scores"].numpy()
    fresh, fitted, partial = (pin.loads(saved[key]) for key in ("fresh", "fitted", "partial"))
    assert_close(fitted.score_samples(x), scores)
    assert fitted.sample(5)[0].shape == (5, 2)
    for estimator in (fresh, fitted.set_params(warm_start=True)):
        assert estimator.covariance_type == name
        assert estimator.fit(x).score(x) == pytest.approx(scores.mean(), abs=1e-5)
    assert_close(partial.partial_fit(x[150:]).score_samples(x), saved["partial_scores"].numpy())


@each("statistics")
def test_statistics_add_to_todays(name, saved, sets):
    model, data = ZOO[name].truth().double(), sets[name]
    rest = model.e_step(**{key: value[1::2] for key, value in data.items()})
    model.m_step(pin.loads(saved["pickle"]) + rest)
    assert_close(model(**data), saved["scores"])


@each("results")
def test_a_result_reads_as_it_did(name, saved, sets):
    result = pin.loads(saved["pickle"])
    assert type(result) is getattr(te, type(result).__name__) and repr(result)
    for attribute, value in saved["values"].items():
        own = getattr(result, attribute)
        assert torch.equal(own, value) if torch.is_tensor(value) else own == value
    if "errors" in saved:
        assert_close(result.standard_errors["components.rate"], saved["errors"])
    if "scores" in saved:
        assert_close(result.best(sets["poisson-mixture"]["x"]), saved["scores"])
    if name == "repaired":
        assert result.repairs == (te.Repair("floor", "covariance", ((),)),)
