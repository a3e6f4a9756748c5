"""One EM iteration of the other families' mixtures, and logistic regression, beside their peers."""

import copy
import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

import torchem as te

from . import datasets
from .timing import fastest, isolated, per_iteration

# Runs so many iterations from the start, and returns a function that scores the rows.
Runner = Callable[[int], Callable[[], float]]


class Case(NamedTuple):
    family: str
    n: int
    d: int
    k: int
    peers: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.family}, {self.n:,} x {self.d}, K={self.k}"


_CATEGORIES = 5
_FAMILIES = {
    "Bernoulli": te.Bernoulli,
    "Poisson": te.Poisson,
    "Categorical": functools.partial(te.Categorical, n_categories=_CATEGORIES),
    "Gamma": te.Gamma,
    "Student t": te.StudentT,
    "Normal, 10% missing": functools.partial(te.Normal, missing=True),
    "Diagonal normal, 10% missing": functools.partial(
        te.Normal, covariance_type="diag", missing=True
    ),
}
CASES = [
    Case("Bernoulli", 60_000, 784, 32, ("pomegranate", "StepMix")),
    Case("Poisson", 200_000, 32, 16, ("pomegranate",)),
    Case("Categorical", 100_000, 40, 16, ("pomegranate", "StepMix")),
    Case("Gamma", 200_000, 16, 16, ("pomegranate",)),
    Case("Student t", 100_000, 16, 16, ("tgmm",)),
    Case("Normal, 10% missing", 100_000, 8, 8, ("tgmm",)),
    Case("Normal, 10% missing", 20_000, 24, 8, ("tgmm",)),
    Case("Diagonal normal, 10% missing", 100_000, 40, 10, ("StepMix",)),
]


def _problem(case: Case) -> tuple[torch.Tensor, te.Mixture]:
    torch.manual_seed(0)
    truth, start = (te.Mixture(_FAMILIES[case.family](n_features=case.d), case.k) for _ in "ab")
    x = truth.sample(case.n)
    if "missing" in case.family:
        x[torch.rand_like(x) < 0.1] = torch.nan
    te.em(start, x, accelerate=False, max_iter=0, progress=False)
    return x, start.requires_grad_(False)


def _torchem(x: torch.Tensor, start: te.Mixture) -> Runner:
    def run(count: int) -> Any:
        model = copy.deepcopy(start).unfreeze()
        fit = te.em(model, x, accelerate=False, max_iter=count, tol=0, progress=False)
        return lambda: fit.log_likelihood / len(x)

    return run


def _pomegranate(x: torch.Tensor, start: te.Mixture) -> Runner:
    from pomegranate import distributions
    from pomegranate.gmm import GeneralMixtureModel

    kind = getattr(distributions, type(start.components).__name__)
    x = x.int() if kind is distributions.Categorical else x
    values = [slot.value() for slot in start.components.find()]

    def run(count: int) -> Any:
        parts = [kind(*(v.clone() for v in own), check_data=False) for own in zip(*values)]
        weights = start.weights / start.weights.sum()
        model = GeneralMixtureModel(parts, weights, max_iter=count, check_data=False)
        model.tol = -np.inf
        model.fit(x)
        return lambda: model.log_probability(x).mean()

    return run


def _stepmix(x: torch.Tensor, start: te.Mixture) -> Runner:
    """It takes no start, so this drives its steps."""
    from stepmix.stepmix import StepMix

    kind, rows, options = type(start.components).__name__.lower(), x.numpy(), {}
    parts = start.components
    if kind == "normal":
        kind, values = "gaussian_diag_nan", {"means": parts.mean, "covariances": parts.covariance}
    else:
        values = {"pis": parts.probs.flatten(1)}
    if kind == "categorical":  # encoded once, not on every pass
        rows = np.eye(_CATEGORIES, dtype=np.float32)[rows.astype(int)].reshape(len(x), -1)
        options = {"integer_codes": False, "max_n_outcomes": _CATEGORIES}
        options["total_outcomes"] = rows.shape[1]
    model = StepMix(
        start.n_components, measurement=kind, measurement_params=options, max_iter=1, progress_bar=0
    ).fit(rows[:1000])

    def run(count: int) -> Any:
        model.weights_ = start.weights.numpy()
        model._mm.parameters |= {name: value.numpy() for name, value in values.items()}
        for _ in range(count):
            model._m_step(rows, np.exp(model._e_step(rows)[1]))
        return lambda: model.score(rows)

    return run


def _tgmm(x: torch.Tensor, start: te.Mixture) -> Runner:
    import tgmm

    parts, build = start.components, functools.partial(tgmm.GaussianMixture, missing="em")
    if isinstance(parts, te.StudentT):
        build = functools.partial(tgmm.StudentTMixture, dof_init=parts.df[0].item())
    means, scatters, *_ = (slot.value() for slot in parts.find())
    values = {"init_weights": start.weights, "init_means": means, "init_covariances": scatters}

    def run(count: int) -> Any:
        model = build(*means.shape, max_iter=count, tol=1e-300, device="cpu", **values)
        model.fit(x)
        return lambda: model.score(x)

    return run


_RUNNERS = {"torchem": _torchem, "pomegranate": _pomegranate, "StepMix": _stepmix, "tgmm": _tgmm}


def measure(library: str, case: Case) -> tuple[float, float]:
    warnings.simplefilter("ignore")
    run = _RUNNERS[library](*_problem(case))
    iterations = 9 if library == "torchem" else 3
    return per_iteration(run, iterations), float(run(3)())


def _row(case: Any, results: dict[str, Any], target: float) -> str:
    for name, result in list(results.items()):
        if isinstance(result, BaseException):
            print(f"{name} failed on {case}: {results.pop(name)!r}"[:160])
    seconds, score = results.pop("torchem")
    name = min(results, key=lambda peer: results[peer][0], default="none")
    theirs, their_score = results.get(name, (np.nan, np.nan))
    return (
        f"| {case} | {seconds * 1e3:.1f} ms | {theirs * 1e3:.0f} ms, {name} "
        f"| {theirs / seconds:.1f}x | {target}x | {score:.4f}, {their_score:.4f} |"
    )


def compare(measure: Callable[..., Any], rows: list[tuple[Any, tuple[str, ...], float]]) -> None:
    """A table of cases, each with its peers and its target. `measure` gives seconds and a score."""
    results: dict[Any, dict[str, Any]] = {case: {} for case, _, _ in rows}
    for library in dict.fromkeys(name for _, peers, _ in rows for name in ("torchem", *peers)):
        calls = [(library, case) for case, peers, _ in rows if library in ("torchem", *peers)]
        for (_, case), result in zip(calls, isolated(measure, calls, library != "torchem")):
            results[case][library] = result
    lines = [_row(case, results[case], target) for case, _, target in rows]
    print("| Case | torchem | Fastest peer | Ratio | Target | Log-likelihoods |")
    print("| --- " * 6 + "|", *lines, sep="\n")


def report() -> None:
    compare(measure, [(case, case.peers, 5) for case in CASES])


def measure_logistic(library: str, case: str) -> tuple[float, float]:
    import statsmodels.api as sm
    from sklearn.linear_model import LogisticRegression

    warnings.simplefilter("ignore")
    random = np.random.default_rng(0)
    given = datasets.planted(1_000_000, 50, 1, 0.0)[0]
    if case.endswith("unscaled"):
        given = (given + given[:, :1] + 2) * np.logspace(-1, 2, 50, dtype=np.float32)
    slope = random.normal(0, 0.2, 50) / given.std(0)
    y = (random.logistic((given - given.mean(0)) @ slope) > 0).astype(np.float32)
    found: list[Any] = []

    def run() -> None:
        if library == "torchem":
            model = te.Bernoulli(logits=nn.Linear(50, 1))
            te.mle(model, y, given=given, progress=False)
            found[:] = model.logits.weight.detach().numpy()[0], model.logits.bias.item()
        elif library == "statsmodels":
            values = sm.Logit(y, design, check_rank=False).fit(disp=0).params
            found[:] = values[1:], values[0]
        else:
            solver = "newton-cholesky" if case.endswith("unscaled") else "lbfgs"
            model = LogisticRegression(C=np.inf, solver=solver).fit(given, y)
            found[:] = model.coef_[0], model.intercept_[0]

    design = sm.add_constant(given.astype(np.float64)) if library == "statsmodels" else None
    seconds = fastest(run)
    logits = given.astype(np.float64) @ found[0] + found[1]
    return seconds, 1e6 * np.mean(y * logits - np.logaddexp(0, logits))


def report_logistic() -> None:
    cases = ["1,000,000 x 50, standardised", "1,000,000 x 50, correlated and unscaled"]
    compare(measure_logistic, [(case, ("scikit-learn", "statsmodels"), 1) for case in cases])
