"""Each library's textbook EM from a given start, behind one signature.

A runner takes the rows, the start, the covariance type and a number of iterations, and returns
the weights, means and covariances in scikit-learn's shapes.
"""

import warnings
from typing import Any

import numpy as np
import torch

import torchem as te

Values = tuple[Any, Any, Any]


def model_of(values: Values, kind: str, **placement: Any) -> te.GaussianMixture:
    weights, means, covariances = values
    return te.GaussianMixture(
        covariance_type=kind, weights=weights, means=means, covariances=covariances, **placement
    )


def values_of(model: te.GaussianMixture) -> Values:
    return tuple(v.detach().cpu().numpy() for v in (model.weights, model.means, model.covariances))


def _precisions(covariances: np.ndarray, kind: str) -> np.ndarray:
    if kind != "full":
        return 1 / covariances
    inverse = np.linalg.inv(covariances.astype(np.float64))
    return ((inverse + inverse.swapaxes(1, 2)) / 2).astype(covariances.dtype)


def run_torchem(
    x: Any, start: Values, kind: str, iterations: int, device: Any = None, **options: Any
) -> Values:
    model = model_of(start, kind, device=device)
    te.em(model, x, accelerate=False, max_iter=iterations, tol=0, progress=False, **options)
    return values_of(model)


def run_sklearn(x: Any, start: Values, kind: str, iterations: int) -> Values:
    from sklearn.mixture import GaussianMixture

    weights, means, covariances = start
    given = weights / weights.sum(dtype=np.float64), means, _precisions(covariances, kind)
    if isinstance(x, torch.Tensor):
        given = tuple(torch.as_tensor(value, dtype=x.dtype, device=x.device) for value in given)
    model = GaussianMixture(
        len(weights),
        covariance_type=kind,
        max_iter=iterations,
        tol=0,
        init_params="random",
        **dict(zip(("weights_init", "means_init", "precisions_init"), given)),
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.fit(x)
    return model.weights_, model.means_, model.covariances_


def run_pomegranate(x: np.ndarray, start: Values, kind: str, iterations: int) -> Values:
    from pomegranate.distributions import Normal
    from pomegranate.gmm import GeneralMixtureModel

    weights, means, covariances = (torch.tensor(value) for value in start)
    parts = [
        Normal(m, c, covariance_type=kind, check_data=False) for m, c in zip(means, covariances)
    ]
    model = GeneralMixtureModel(
        parts, weights / weights.sum(), max_iter=iterations, tol=0, check_data=False
    )
    model.tol = -np.inf
    model.fit(torch.from_numpy(x))
    return model.priors, torch.stack([p.means for p in parts]), torch.stack([p.covs for p in parts])


def run_torchgmm(x: np.ndarray, start: Values, kind: str, iterations: int) -> Values:
    """Its estimator takes no whole start, so this drives its steps, without the Trainer's cost."""
    from torchgmm.bayes.core import cholesky_precision
    from torchgmm.bayes.gmm import GaussianMixtureModel, GaussianMixtureModelConfig
    from torchgmm.bayes.gmm.lightning_module import GaussianMixtureLightningModule

    weights, means, covariances = (torch.tensor(value) for value in start)
    model = GaussianMixtureModel(GaussianMixtureModelConfig(*means.shape, kind))
    model.component_probs.copy_(weights)
    model.means.copy_(means)
    model.precisions_cholesky.copy_(cholesky_precision(covariances, kind))
    module = GaussianMixtureLightningModule(model, convergence_tolerance=0)
    module.log = lambda *args, **kwargs: None
    for _ in range(iterations):
        module.on_train_epoch_start()
        module.nonparametric_training_step(torch.from_numpy(x), 0)
        module.nonparametric_training_epoch_end()
    return model.component_probs, model.means, module.covar_aggregator.compute()


def run_tgmm(x: np.ndarray, start: Values, kind: str, iterations: int) -> Values:
    from tgmm import GaussianMixture

    weights, means, covariances = (torch.tensor(value) for value in start)
    model = GaussianMixture(
        *means.shape,
        covariance_type=kind,
        max_iter=iterations,
        tol=1e-300,
        init_weights=weights,
        init_means=means,
        init_covariances=covariances,
        device="cpu",
    )
    model.fit(torch.from_numpy(x))
    if model.n_iter_ < iterations - 1:
        raise RuntimeError("tgmm stopped early at an exact fixed point")
    return model.weights_, model.means_, model.covariances_


def run_gmmx(x: np.ndarray, start: Values, kind: str, iterations: int) -> Values:
    from gmmx import EMFitter, GaussianMixtureModelJax

    weights, means, covariances = start
    model = GaussianMixtureModelJax.from_squeezed(means, covariances, weights, kind)
    fitted = EMFitter(max_iter=iterations, tol=0.0).fit(x, model).gmm
    return fitted.weights_numpy, fitted.means_numpy, fitted.covariances.values_numpy


RUNNERS = {
    "torchem": run_torchem,
    "scikit-learn": run_sklearn,
    "pomegranate": run_pomegranate,
    "torchgmm": run_torchgmm,
    "tgmm": run_tgmm,
    "gmmx": run_gmmx,
}
