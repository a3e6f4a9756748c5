"""State dicts, modules and checkpoints that releases wrote open whole."""

import shutil
from pathlib import Path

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
