"""scikit-learn's `GaussianMixture` interface on this engine. Needs the `sklearn` extra."""

import math
import warnings
from collections.abc import Iterator
from functools import partial
from numbers import Integral, Real
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from sklearn import mixture
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.cluster import kmeans_plusplus
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data
from torch import Tensor

from . import composites as modules
from .data import as_tensor
from .families.covariance import STRUCTURES
from .fitting import Fit, FitWarning, Options, Progress
from .fitting.driver import run
from .fitting.methods import ACCELERATED_EM
from .fitting.online import FORGETTING
from .fitting.problem import Method, Problem, Step
from .hooks import Request
from .numerics import all_finite
from .statistics import Moments

__all__ = ["GaussianMixture", "from_sklearn", "to_sklearn"]


_DTYPES = [np.float64, np.float32]
# scikit-learn reads only the first of each. The second serves where a user has set only that.
_FOR_SCORES = "precisions_cholesky_", "covariances_"
_FOR_SAMPLES = "covariances_", "precisions_cholesky_"
# Of a correlation matrix: the error that float32 may leave in it, and the least eigenvalue.
_ROUNDING, _LEAST_EIGENVALUE = 1e-4, 1e-16
# Outside the estimators, whose attributes a prediction must not change.
_MODULES: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def _dtype(array: np.ndarray) -> torch.dtype:
    return torch.float32 if array.dtype == np.float32 else torch.float64


def _precision_root(covariances: Tensor, full: bool, dtype: torch.dtype) -> Tensor:
    """Any F with F Fᵀ = Σ⁻¹. Σ may be singular, as rounding to `dtype` can leave it."""
    variances = covariances.diagonal(dim1=-2, dim2=-1) if full else covariances
    scales = variances.sqrt().clamp_min(torch.finfo(dtype).tiny ** 0.5)
    if not full:
        return 1 / scales
    correlations = covariances / scales.unsqueeze(-1) / scales.unsqueeze(-2)
    values, vectors = torch.linalg.eigh(correlations.nan_to_num())
    if (correlations - correlations.mT).abs().max() > _ROUNDING or values.min() < -_ROUNDING:
        raise ValueError("covariances_ must be symmetric and positive semi-definite.")
    return (
        vectors * values.clamp_min(_LEAST_EIGENVALUE).rsqrt().unsqueeze(-2) / scales.unsqueeze(-1)
    )


def _whitener(root: Tensor, full: bool) -> Tensor:
    """The lower triangular W with a positive diagonal for which Wᵀ W = F Fᵀ, from any root F."""
    if not full:
        return root.abs()
    # Fᵀ = Q W is a QR decomposition in reverse order, which leaves scikit-learn's own F exact.
    whitener = torch.linalg.qr(root.mT.flip(-2, -1), "r").R.flip(-2, -1)
    return whitener * whitener.diagonal(dim1=-2, dim2=-1).sign().unsqueeze(-1)


def _scale_name(estimator: Any, names: tuple[str, str]) -> str:
    """The first of the two that the estimator has."""
    if not hasattr(estimator, "means_"):  # the whole check takes as long as a small prediction
        check_is_fitted(estimator)
    return next((name for name in names if hasattr(estimator, name)), names[0])


def _module(estimator: Any, name: str, device: Any) -> modules.GaussianMixture:
    """With the covariances that the attribute `name` gives."""
    means = np.asarray(estimator.means_)
    model = modules.GaussianMixture(
        covariance_type=estimator.covariance_type,
        weights=estimator.weights_,
        means=means,
        dtype=_dtype(means),
        device=device,
    )
    structure, slot = model.components.structure, model.components.slots["covariance"]
    value = torch.tensor(np.array(getattr(estimator, name), np.float64), device="cpu")
    if value.shape != (shape := model.covariances.shape):
        raise ValueError(
            f"{name} must have the shape {tuple(shape)} for these means_ and "
            f"covariance_type={estimator.covariance_type!r}, not {tuple(value.shape)}."
        )
    root = _precision_root(value, structure.full, model.dtype) if name == "covariances_" else value
    raw = structure.constraint.from_whitener(_whitener(root, structure.full))
    if not (all_finite(value) and all_finite(raw)):
        raise ValueError(f"{name} must give finite, positive variances.")
    slot.write(raw.reshape(slot.raw.shape).to(model.device))
    for slot in model.find():
        slot.settle()
    return model


def from_sklearn(estimator: Any, device: Any = None) -> modules.GaussianMixture:
    """A `GaussianMixture` estimator as an `nn.Module` that scores as it does.

    Args:
        estimator: scikit-learn's or this module's, fitted or with attributes set by hand. It needs
            `weights_`, `means_` and `precisions_cholesky_`, which may be any F with F Fᵀ = Σ⁻¹.
            Without that, `covariances_` serves.
        device: where the module is to be.

    >>> estimator = GaussianMixture(1, covariance_type="diag")
    >>> estimator.weights_, estimator.means_, estimator.covariances_ = [1.0], [[0.0]], [[4.0]]
    >>> round(from_sklearn(estimator)(0.0).item(), 4)
    -1.6121
    """
    return _module(estimator, _scale_name(estimator, _FOR_SCORES), device)


def _module_of(estimator: Any, names: tuple[str, str], device: Any) -> modules.GaussianMixture:
    """`_module`, kept while the attributes stay as they are, since users may edit them."""
    name = _scale_name(estimator, names)
    arrays = [np.asarray(getattr(estimator, one)) for one in ("weights_", "means_", name)]
    values = [(array.dtype, array.shape, array.tobytes()) for array in arrays]
    form, kept = (estimator.covariance_type, device, values), _MODULES.setdefault(estimator, {})
    if name not in kept or kept[name][0] != form:
        kept[name] = form, _module(estimator, name, device)
    return kept[name][1]


@torch.no_grad()
def _export(model: modules.GaussianMixture, estimator: Any) -> Any:
    """Set the fitted attributes."""
    normal, slot = model.components, model.components.slots["covariance"]
    whitener = normal.structure.constraint.whitener(slot.read())
    if normal.structure.full:
        factor, precision = whitener.mT, whitener.mT @ whitener
    else:
        factor, precision = whitener, whitener * whitener
    covariance = model.covariances
    factor, precision = factor.reshape(covariance.shape), precision.reshape(covariance.shape)
    values = {"covariances_": covariance, "precisions_": precision, "precisions_cholesky_": factor}
    if estimator.covariance_type != normal.covariance_type:  # scikit-learn ties only full ones
        values = {name: v.expand(model.n_components, *v.shape) for name, v in values.items()}
    for name, value in {"weights_": model.weights, "means_": model.means, **values}.items():
        rounded = value.to("cpu", model.dtype)  # float32 cannot hold the square of every scale
        setattr(
            estimator, name, (rounded if rounded.isfinite().all() else value.cpu()).numpy().copy()
        )
    return estimator


def to_sklearn(model: modules.GaussianMixture) -> mixture.GaussianMixture:
    """A module as a fitted `sklearn.mixture.GaussianMixture`."""
    if not isinstance(model, modules.GaussianMixture) or model.batch_shape:
        raise ValueError("to_sklearn takes one torchem.GaussianMixture, with no batch_shape.")
    kind = model.components.covariance_type.removeprefix("tied_")
    estimator = _export(model, mixture.GaussianMixture(model.n_components, covariance_type=kind))
    estimator.n_features_in_, estimator.converged_ = model.n_features, True
    estimator.n_iter_, estimator.lower_bound_, estimator.lower_bounds_ = 0, -np.inf, []
    return estimator


def _regularized(moments: Moments, reg_covar: float) -> Moments:
    """Moments whose covariances have `reg_covar` more on the diagonal."""
    result = Moments(moments.origin, moments.count, moments.first, moments.second.clone())
    result.squares.add_(moments.squares_count, alpha=reg_covar)
    return result


@torch.inference_mode()
def _textbook(problem: Problem, reg_covar: float, bounds: list[Tensor]) -> Iterator[Step]:
    """scikit-learn's iteration. A ridge takes the floor's place, and may lower the likelihood."""
    spread = problem.data.spread
    spread = torch.full_like(spread, 1e-100) if reg_covar else spread
    request = Request.of(problem.free, spread, problem.data.n)
    while True:
        objective, (counts, moments) = problem.e_step()
        yield Step(objective, monotone=not reg_covar)
        bounds.append(objective / problem.data.n)
        problem.model.maximize((counts, _regularized(moments, reg_covar)), request)


class GaussianMixture(DensityMixin, BaseEstimator):
    """A drop-in for `sklearn.mixture.GaussianMixture`.

    An argument that you pass means what it means there. One left at None takes torchem's better
    default: a search for the best start, accelerated EM until the gain still to come is small,
    and a variance floor that follows each column's units in place of `reg_covar`. `device` is
    where it computes; inputs and fitted attributes are NumPy arrays.

    >>> x = np.array([[0.0], [0.2], [0.1], [0.3], [9.0], [9.4], [9.1], [9.3]])
    >>> np.sort(GaussianMixture(2).fit(x).means_.ravel()).round(2)
    array([0.15, 9.2 ])
    """

    lower_bound_: float
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **mixture.GaussianMixture._parameter_constraints,
        "covariance_type": [StrOptions(set(STRUCTURES))],
        "tol": [Interval(Real, 0, None, closed="left"), None],
        "reg_covar": [Interval(Real, 0, None, closed="left"), None],
        "max_iter": [Interval(Integral, 0, None, closed="left"), None],
        "n_init": [Interval(Integral, 1, None, closed="left"), None],
        "device": [str, torch.device, None],
    }

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        tol: float | None = None,
        reg_covar: float | None = None,
        max_iter: int | None = None,
        n_init: int | None = None,
        init_params: str = "kmeans",
        weights_init: Any = None,
        means_init: Any = None,
        precisions_init: Any = None,
        random_state: Any = None,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
        device: Any = None,
    ) -> None:
        self.n_components, self.covariance_type = n_components, covariance_type
        self.tol, self.reg_covar, self.max_iter, self.n_init = tol, reg_covar, max_iter, n_init
        self.init_params, self.weights_init = init_params, weights_init
        self.means_init, self.precisions_init = means_init, precisions_init
        self.random_state, self.warm_start, self.device = random_state, warm_start, device
        self.verbose, self.verbose_interval = verbose, verbose_interval

    def _check(self, X: Any, reset: bool = False) -> np.ndarray:
        fewest = 2 if reset else 1
        return validate_data(self, X, dtype=_DTYPES, reset=reset, ensure_min_samples=fewest)

    def _check_start(self, n_features: int) -> None:
        """scikit-learn checks the given start, in its own words, in a fit of no iterations."""
        names = "weights_init", "means_init", "precisions_init"
        start = {name: value for name in names if (value := getattr(self, name)) is not None}
        if not start:
            return
        k, kind = self.n_components, self.covariance_type.removeprefix("tied_")
        if "precisions_init" in start and kind != self.covariance_type:  # it ties only full ones
            start["precisions_init"] = np.tile(
                self.precisions_init, (k, 1) if kind == "diag" else k
            )
        theirs = mixture.GaussianMixture(
            k, covariance_type=kind, init_params="random", random_state=0, max_iter=0, **start
        )
        theirs.covariances_ = None  # which that fit reads, and with precisions_init never sets
        theirs.fit(np.zeros((max(k, 2), n_features)))

    def _first_means(self, X: np.ndarray, weight: Any, random: np.random.RandomState) -> Any:
        """None leaves them to the engine's k-means."""
        k = self.n_components
        if self.means_init is not None or self.init_params == "kmeans":
            return self.means_init
        if self.init_params == "k-means++":
            return kmeans_plusplus(X, k, sample_weight=weight, random_state=random)[0]
        if self.init_params == "random_from_data":
            chances = None if weight is None else weight / weight.sum(dtype=np.float64)
            return X[random.choice(len(X), k, replace=False, p=chances)]
        shares = random.dirichlet(np.ones(k), len(X)) * (1 if weight is None else weight[:, None])
        return shares.T @ X / shares.sum(0)[:, None]

    def _start(
        self, X: np.ndarray, weight: Any, random: np.random.RandomState
    ) -> modules.GaussianMixture:
        covariances = None
        if self.precisions_init is not None:
            precisions = np.asarray(self.precisions_init, np.float64)
            full = STRUCTURES[self.covariance_type].full
            covariances = np.linalg.inv(precisions) if full else 1 / precisions
        return modules.GaussianMixture(
            self.n_components,
            X.shape[1],
            self.covariance_type,
            weights=self.weights_init,
            means=self._first_means(X, weight, random),
            covariances=covariances,
            batch_shape=(),
            dtype=_dtype(X),
            device=self.device,
        )

    def _run(self, model: Any, X: np.ndarray, bound: float, **options: Any) -> tuple[Fit, bool]:
        """One fit and whether it converged. `bound` is the lower bound before it."""
        bounds: list[Any] = [bound]

        def callback(progress: Progress) -> bool:
            if self.verbose and progress.n_iter % self.verbose_interval == 0:
                print(
                    f"  Iteration {progress.n_iter}\t ll {progress.log_likelihood / progress.n:.5f}"
                )
            return self.tol is not None and bool(abs(bounds[-1] - bounds[-2]) < self.tol)

        # Wherever the number of iterations shapes the result, they are scikit-learn's.
        counted = self.means_init is not None and self.max_iter is not None
        textbook = partial(_textbook, reg_covar=self.reg_covar or 0.0, bounds=bounds)
        plain = self.tol is not None or self.reg_covar is not None or counted
        method = Method("textbook EM", textbook) if plain else ACCELERATED_EM
        if self.max_iter is not None:
            options["max_iter"] = self.max_iter
        settings = Options(
            tol=None if self.tol is None else 0,
            callback=callback if self.verbose or self.tol is not None else None,
            progress=False,
            **options,
        )
        result = run(model, X, settings, method)
        return result, result.status in ("converged", "stopped")

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> "GaussianMixture":
        """Estimate the parameters. `sample_weight` holds frequencies."""
        self._validate_params()
        resumes = self.warm_start and hasattr(self, "converged_")
        X = self._check(X, reset=not resumes)
        self._check_start(X.shape[1])
        weight = (
            None
            if sample_weight is None
            else _check_sample_weight(sample_weight, X, dtype=np.float64, ensure_non_negative=True)
        )
        random = check_random_state(self.random_state)
        by_engine = self.means_init is None and self.init_params == "kmeans" and not resumes
        repeats = 1 if by_engine or resumes or self.means_init is not None else self.n_init or 1
        runs = []
        for _ in range(repeats):
            if resumes:
                model = from_sklearn(self, self.device).to(_dtype(X))
            else:
                model = self._start(X, weight, random)
            result, converged = self._run(
                model,
                X,
                self.lower_bound_ if resumes else -math.inf,
                sample_weight=weight,
                restarts=self.n_init if by_engine else None,
                seed=random.randint(2**31),
            )
            runs.append((model, result, converged))
        model, result, self.converged_ = max(
            runs, key=lambda run: (not run[1].repairs, run[1].log_likelihood)
        )
        _export(model, self)
        self.n_samples_seen_ = float(len(X) if weight is None else weight.sum())
        self.n_iter_, self.lower_bounds_ = (
            result.n_iter,
            (result.history[:-1] / self.n_samples_seen_).tolist(),
        )
        self.lower_bound_ = self.lower_bounds_[-1] if self.lower_bounds_ else -math.inf
        if not self.converged_ and self.max_iter != 0:
            message = (  # in scikit-learn's words, which programs filter by
                "Best performing initialization did not converge. Try different init parameters, "
                "or increase max_iter, tol, or check for degenerate data. "
                f"The fit ended with status {result.status!r}."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        if result.repairs and not self.reg_covar:
            warnings.warn(" ".join(map(str, result.repairs)), FitWarning, stacklevel=2)
        return self

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> "GaussianMixture":
        """One step of stepwise EM on a batch. The first batch is fitted in full."""
        if not hasattr(self, "n_samples_seen_"):
            return self.fit(X, y, sample_weight)
        X, model = self._check(X), from_sklearn(self, self.device)
        fresh = model.e_step(X, sample_weight=sample_weight)
        n = float(fresh.n)
        if n == 0:
            return self
        rate = (n / (self.n_samples_seen_ + n)) ** FORGETTING
        fresh.sums = fresh.sums[0], _regularized(fresh.sums[1], self.reg_covar or 0.0)
        model.m_step(rate * fresh + (1 - rate) * model.as_statistics(fresh))
        self.n_samples_seen_, self.n_iter_ = self.n_samples_seen_ + n, self.n_iter_ + 1
        self.lower_bound_ = float(fresh.log_likelihood) / n
        self.lower_bounds_ = [*self.lower_bounds_, self.lower_bound_]
        return _export(model, self)

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        return self.fit(X, y, sample_weight).predict(X)

    def _is_plain(self, X: Any) -> bool:
        """Whether `_check` would pass it on as it is, if it is finite."""
        if type(X) is not np.ndarray or X.dtype not in _DTYPES or not X.size:
            return False
        width = getattr(self, "n_features_in_", None)
        return X.shape[1:] == (width,) and not hasattr(self, "feature_names_in_")

    @torch.no_grad()
    def _infer(self, name: str, X: Any) -> np.ndarray:
        model = _module_of(self, _FOR_SCORES, self.device)
        plain = self._is_plain(X) and all_finite(x := as_tensor(X))
        return getattr(model, name)(x if plain else self._check(X)).cpu().numpy()

    def predict(self, X: Any) -> np.ndarray:
        return self._infer("predict", X)

    def predict_proba(self, X: Any) -> np.ndarray:
        return self._infer("posterior", X)

    def score_samples(self, X: Any) -> np.ndarray:
        return self._infer("log_prob", X)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The mean log-likelihood."""
        return float(np.average(self.score_samples(X).astype(np.float64), weights=sample_weight))

    @torch.no_grad()
    def sample(self, n_samples: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Rows and their components, in random order. They follow `covariances_`."""
        model = _module_of(self, _FOR_SAMPLES, None)
        if n_samples < 1:
            raise ValueError(f"Invalid value for 'n_samples': {n_samples}. It must be at least 1.")
        generator = torch.Generator().manual_seed(
            check_random_state(self.random_state).randint(2**31)
        )
        labels = model.mixing.generate(torch.zeros(n_samples, dtype=torch.long), generator, None)[
            :, 0
        ]
        return model.components.generate(labels, generator, None).to(
            model.dtype
        ).numpy(), labels.numpy()

    def _n_parameters(self) -> int:
        return _module_of(self, _FOR_SCORES, self.device).n_parameters

    def _criterion(self, X: Any, penalty: Any) -> float:
        scores = self.score_samples(X)
        return float(penalty(len(scores)) * self._n_parameters() - 2 * scores.sum(dtype=np.float64))

    def aic(self, X: Any) -> float:
        return self._criterion(X, lambda n: 2)

    def bic(self, X: Any) -> float:
        return self._criterion(X, math.log)
