"""The bootstrap and standard errors, beside what users would otherwise loop or differentiate."""

import os
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

import torchem as te

from .deep import table
from .timing import fastest

_REFITS = 1000


def bootstrap_refits(iterations: int | None) -> tuple[float, float]:
    """Both from the fitted values: for so many textbook iterations, or by their own defaults."""
    from sklearn.mixture import GaussianMixture

    from torchem.sklearn import to_sklearn

    x = np.loadtxt(
        Path(os.environ["TORCHEM_REFERENCE_DATA"]) / "faithful.csv", delimiter=",", skiprows=1
    )
    te.em(model := te.GaussianMixture(2, 2), x)
    fitted, random = to_sklearn(model), np.random.default_rng(0)
    start = {
        "weights_init": fitted.weights_,
        "means_init": fitted.means_,
        "precisions_init": fitted.precisions_,
    }

    same = {} if iterations is None else {"max_iter": iterations, "tol": 0}
    ours = {**same, "accelerate": not same}

    def loop() -> None:
        for _ in range(_REFITS):
            GaussianMixture(2, init_params="random", **start, **same).fit(
                x[random.integers(len(x), size=len(x))]
            )

    return fastest(lambda: te.bootstrap(model, x, _REFITS, **ours)), fastest(loop, fewest=1)


def standard_errors() -> tuple[float, float]:
    from statsmodels.base.model import GenericLikelihoodModel

    class Logistic(GenericLikelihoodModel):
        def loglikeobs(self, params: np.ndarray) -> np.ndarray:
            return -np.logaddexp(0, (1 - 2 * self.endog) * (self.exog @ params))

    random = np.random.default_rng(0)
    given = random.standard_normal((100_000, 50))
    y = (random.logistic(given @ random.normal(0, 0.2, 50)) > 0).astype(float)
    te.mle(
        model := te.Bernoulli(logits=nn.Linear(50, 1, bias=False, dtype=torch.float64)),
        y,
        given=given,
    )
    begin = time.perf_counter()
    hessian = Logistic(y, given).hessian(model.logits.weight.detach().numpy()[0])
    expected, theirs = np.diag(np.linalg.inv(-hessian)) ** 0.5, time.perf_counter() - begin
    np.testing.assert_allclose(
        te.infer(model, y, given=given).standard_errors["logits.weight"][0], expected, 1e-3
    )
    return fastest(lambda: te.infer(model, y, given=given)), theirs


ROWS = [
    ("1,000 refits of faithful, 10 iterations", bootstrap_refits, (10,), "a scikit-learn loop", 30),
    ("The same, each to its default tol", bootstrap_refits, (None,), "a scikit-learn loop", 1),
    (
        "Standard errors, 100,000 rows, 50 parameters",
        standard_errors,
        (),
        "GenericLikelihoodModel",
        10,
    ),
]


def report() -> None:
    table(ROWS)
