"""State dicts that releases wrote open whole."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import torchem as te

FRESH = {
    "gmm-full": lambda: te.GaussianMixture(2, 3),
    "gmm-tied_diag": lambda: te.GaussianMixture(2, 3, "tied_diag"),
    "bernoulli": lambda: te.Mixture(te.Bernoulli(n_features=3), 2),
    "poisson": lambda: te.Mixture(te.Poisson(n_features=3), 2),
    "categorical": lambda: te.Mixture(te.Categorical(n_features=3, n_categories=3), 2),
}


@pytest.mark.parametrize("file", sorted((Path(__file__).parent / "saved").iterdir()))
def test_saved_models_score_as_they_did(file):
    for name, saved in torch.load(file, weights_only=True).items():
        model = FRESH[name]()
        model.load_state_dict(saved["state"])
        assert_close(model(saved["x"]), saved["scores"])
