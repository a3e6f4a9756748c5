"""Every public call, on shapes that nothing was tuned on, beside a peer. Worst first."""

import contextlib
import copy
import functools
import itertools
import logging
import subprocess
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import distributions, nn

import torchem as te
from torchem import sklearn as estimators

from . import datasets
from .libraries import run_sklearn, run_torchem, values_of
from .timing import fastest, isolated

# A row's call and size, the variant within it, the peer's name, and both functions.
Race = tuple[str, str, str, str, Callable[[], Any], Callable[[], Any]]

_DTYPES = (torch.float32, torch.float64)
_SHAPES = [
    (100, 3, 2),
    (1000, 20, 10),
    (200_000, 1, 2),
    (100_000, 3, 1),
    (20_000, 37, 7),
    (4000, 768, 2),
    (10_000, 3, 1000),
    (50_000, 16, 8),
]
_PLAIN = "Bernoulli Poisson Geometric NegativeBinomial Exponential "
_PLAIN += "Gamma Beta Dirichlet LogNormal Laplace Weibull VonMises"
_FAMILIES = {name: {} for name in _PLAIN.split()} | {
    "Categorical": {"n_categories": 7},
    "Binomial": {"total_count": 20},
    "Multinomial": {"total_count": 20},
    "StudentT": {"n_features": 1},  # torch has no multivariate one
    "Normal": {"n_features": 37, "covariance_type": "low_rank", "rank": 3},
}


def _backward(score: Callable[[], torch.Tensor]) -> Callable[[], None]:
    return torch.enable_grad()(lambda: score().mean().backward())


def _gaussian_calls(x: np.ndarray, k: int, kind: str) -> Iterator[tuple[Any, ...]]:
    from sklearn.mixture import GaussianMixture

    (n, d), rows = x.shape, torch.from_numpy(x)
    te.em(model := te.GaussianMixture(k, d, kind), x, restarts=1, max_iter=0, progress=False)
    peer, start, ours = estimators.to_sklearn(model), values_of(model), estimators.GaussianMixture
    if kind != "tied":
        yield (
            "3 iterations",
            "scikit-learn",
            *(functools.partial(run, x, start, kind, 3) for run in (run_torchem, run_sklearn)),
        )
    yield "score", "scikit-learn", lambda: model(rows), lambda: peer.score_samples(x)
    yield "posterior", "scikit-learn", lambda: model.posterior(rows), lambda: peer.predict_proba(x)
    yield "predict", "scikit-learn", lambda: model.predict(rows), lambda: peer.predict(x)
    if kind in ("full", "diag"):
        own = ours(k, covariance_type=kind)
        vars(own).update(vars(peer), device=None)
        yield "estimator's predict", "scikit-learn", lambda: own.predict(x), lambda: peer.predict(x)
    yield "sample", "scikit-learn", lambda: model.sample(n), lambda: peer.sample(n)
    if kind == "diag":
        options = {"covariance_type": kind, "max_iter": 5, "tol": 0, "n_init": 1, "random_state": 0}
        yield (
            "estimator's fit",
            "scikit-learn",
            *(lambda one=one: one(k, **options).fit(x) for one in (ours, GaussianMixture)),
        )
    if kind in ("full", "diag") and n * k * d < 1e7:
        yield (
            "backward",
            "torch",
            _backward(lambda: model(rows)),
            _backward(lambda: model.to_torch().log_prob(rows)),
        )


def gaussians(n: int, d: int, k: int) -> Iterator[Race]:
    strided = (n, d, k) == _SHAPES[-1]
    for dtype in ("float32", "float64"):
        x = datasets.planted(n, d * (1 + strided), k, 8)[0].astype(dtype)[:, :: 1 + strided]
        for kind in ("full", "diag", "spherical", "tied"):
            for call, *rest in _gaussian_calls(x, k, kind):
                yield (
                    f"Gaussian {call}",
                    f"{n:,} x {d}, K={k}" + ", strided" * strided,
                    f"{kind} {dtype}",
                    *rest,
                )


def _beside_torch(title: str, size: str, variant: str, model: te.Model, n: int) -> Iterator[Race]:
    x, labels, peer = model.sample(n), (size, variant, "torch"), model.to_torch()
    yield f"{title} score", *labels, lambda: model(x), lambda: peer.log_prob(x)
    yield f"{title} sample", *labels, lambda: model.sample(n), lambda: peer.sample((n,))
    yield (
        f"{title} backward",
        *labels,
        _backward(lambda: model(x)),
        _backward(lambda: model.to_torch().log_prob(x)),
    )


def families(n: int, k: int | None) -> Iterator[Race]:
    """In a mixture, or with no `k` alone."""
    normals = {kind: {"n_features": 16, "covariance_type": kind} for kind in ("full", "diag")}
    named = [*_FAMILIES.items(), *(("Normal", own) for own in normals.values() if not k)]
    for (name, options), dtype in itertools.product(named, _DTYPES):
        family = getattr(te, name)(**{"n_features": 5, **options}, dtype=dtype)
        yield from _beside_torch(
            "Other families'" if k else "A lone family's",
            f"{n:,} rows" + f", K={k}" * bool(k),
            f"{options.get('covariance_type', name)} {str(dtype)[6:]}",
            te.Mixture(family, k) if k else family,
            n,
        )


def embeddings(n: int, d: int, k: int) -> Iterator[Race]:
    """Wide rows, and the gradient by them of a loss on the posterior."""
    for kind, dtype in itertools.product(("diag", "tied", "low_rank"), _DTYPES):
        model = te.GaussianMixture(k, d, kind, rank=8 if kind == "low_rank" else None, dtype=dtype)
        size, variant = f"{n:,} x {d}, K={k}", f"{kind} {str(dtype)[6:]}"
        # torch's sampler would hold a matrix for each row and component.
        races = _beside_torch("Embeddings'", size, variant, model, n)
        yield from (race for race in races if not race[0].endswith("sample"))

        def theirs(x: torch.Tensor, model: te.Model = model) -> torch.Tensor:
            peer = model.to_torch()
            scores = peer.component_distribution.log_prob(x[:, None])
            return (scores + peer.mixture_distribution.logits).softmax(-1)

        x = model.sample(n).requires_grad_()
        sides = (_backward(lambda f=f, x=x: f(x).square()) for f in (model.posterior, theirs))
        yield "Embeddings' posterior backward", size, variant, "torch", *sides


def tables(n: int, k: int) -> Iterator[Race]:
    for dtype in _DTYPES:
        parts = [te.Normal(n_features=8, covariance_type="diag"), te.Bernoulli(n_features=8)]
        parts += [te.Categorical(n_features=4, n_categories=5), te.Poisson(n_features=4)]
        model = te.Mixture(te.Product(parts), k, dtype=dtype)
        x, labels = model.sample(n), (f"{n:,} x 24, K={k}", str(dtype)[6:], "torch")

        def theirs(model: te.Mixture = model, x: torch.Tensor = x) -> torch.Tensor:
            pairs = zip(model.components.parts, x[:, None].split([8, 8, 4, 4], -1))
            return sum((p.to_torch().log_prob(own) for p, own in pairs), model.logits).logsumexp(-1)

        sides = functools.partial(model, x), theirs
        yield "A mixed table's score", *labels, *sides
        yield "A mixed table's backward", *labels, *map(_backward, sides)


def decoders(n: int, d: int) -> Iterator[Race]:
    """Each row has its own values, from networks that both sides run."""
    given = torch.randn(n, 32)
    a, b = (nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, d)) for _ in range(2))
    pairs = {
        te.Bernoulli(logits=a): lambda: distributions.Bernoulli(logits=a(given)),
        te.Poisson(log_rate=a): lambda: distributions.Poisson(a(given).exp()),
        te.Normal(mean=a, log_scale=b, covariance_type="diag"): lambda: distributions.Normal(
            a(given), b(given).exp()
        ),
        te.Gamma(log_concentration=a, log_rate=b): lambda: distributions.Gamma(
            a(given).exp(), b(given).exp()
        ),
        te.NegativeBinomial(log_mean=a, log_dispersion=b): lambda: distributions.NegativeBinomial(
            (logs := b(given)).exp(), logits=a(given) - logs
        ),
    }
    for model, peer in pairs.items():
        x = model.sample(given=given)
        yield (
            "A decoder's backward",
            f"{n:,} x {d}",
            f"{type(model).__name__} float32",
            "torch",
            _backward(functools.partial(model, x, given=given)),
            _backward(lambda peer=peer, x=x: peer().log_prob(x).sum(-1)),
        )


def chains(b: int, t: int, d: int, k: int) -> Iterator[Race]:
    from hmmlearn.hmm import GaussianHMM

    logging.disable()
    for dtype in _DTYPES:
        normal = te.Normal(
            mean=2 * torch.randn(k, d), covariance=1.0, covariance_type="diag", dtype=dtype
        )
        model = te.HMM(normal, initial=torch.ones(k) / k, transition=torch.randn(k, k).softmax(1))
        x, peer = (
            model.sample((b, t)),
            GaussianHMM(k, n_iter=3, tol=-np.inf, init_params="", implementation="scaling"),
        )
        values = model.initial, model.transition, normal.mean, normal.covariance
        peer.startprob_, peer.transmat_, peer.means_, peer.covars_ = (
            v.detach().numpy() for v in values
        )
        data, labels = (
            (x.reshape(-1, d).numpy(), [t] * b),
            (f"{b:,} x {t:,} x {d}, K={k}", str(dtype)[6:], "hmmlearn"),
        )
        options = {"accelerate": False, "max_iter": 3, "tol": 0, "progress": False}
        yield (
            "HMM 3 iterations",
            *labels,
            lambda m=model, x=x, o=options: te.em(copy.deepcopy(m), x, **o),
            lambda p=peer, a=data: copy.deepcopy(p).fit(*a),
        )
        if b == 1:
            yield "HMM sample", *labels, *(functools.partial(m.sample, t) for m in (model, peer))
        for name, ours, theirs in (
            ("score", model, peer.score),
            ("posterior", model.posterior, peer.predict_proba),
            ("Viterbi", model.viterbi, peer.predict),
        ):
            yield (
                f"HMM {name}",
                *labels,
                functools.partial(ours, x),
                functools.partial(theirs, *data),
            )


def errors(n: int, d: int) -> Iterator[Race]:
    import statsmodels.api as sm

    given, model = (
        np.random.default_rng(0).standard_normal((n, d)),
        te.Poisson(log_rate=nn.Linear(d, 1, False).double()),
    )
    y = model.sample(given=given)[:, 0].numpy()

    def ours() -> Any:
        te.mle(own := copy.deepcopy(model), y, given=given, progress=False)
        return te.infer(own, y, given=given)

    yield (
        "Poisson regression and infer",
        f"{n:,} x {d}",
        "float64",
        "statsmodels",
        ours,
        lambda: sm.Poisson(y, given).fit(disp=0).bse,
    )


def processes() -> Iterator[Race]:
    def python(code: str) -> Callable[[], Any]:
        return lambda: subprocess.run(
            [sys.executable, "-c", f"import torch, numpy\n{code}"], check=True
        )

    ours, theirs = "import torchem as te\n", "from sklearn.mixture import GaussianMixture\n"
    yield "A process that has torch: import", "-", "-", "scikit-learn", python(ours), python(theirs)
    for n in (300, 200_000):
        x = f"numpy.random.default_rng(0).gamma(1, size=({n}, 4))"
        fits = (
            f"te.em(te.GaussianMixture(3, 4), {x}, progress=False)",
            f"GaussianMixture(3).fit({x})",
        )
        yield (
            "The same, and a first fit",
            f"{n:,} x 4, K=3",
            "-",
            "scikit-learn",
            python(ours + fits[0]),
            python(theirs + fits[1]),
        )


PARTS = [
    *((gaussians, *shape) for shape in _SHAPES),
    *((families, *size) for size in [(100, 6), (50_000, 6), (200_000, None)]),
    (embeddings, 1000, 384, 20),
    (tables, 100_000, 8),
    (decoders, 256, 784),
    *(
        (chains, *shape)
        for shape in [(1, 100, 1, 2), (1, 50_000, 37, 3), (5000, 7, 3, 5), (2, 500, 3, 300)]
    ),
    (errors, 100, 3),
    (errors, 200_000, 20),
    (processes,),
]


@torch.no_grad()
def measure(side: int, part: Callable[..., Iterator[Race]], *sizes: int) -> list[tuple[Any, ...]]:
    """One side alone, since NumPy's idle threads would spin beside torch's."""
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    distributions.Distribution.set_default_validate_args(False)
    results = []
    for *labels, ours, theirs in part(*sizes):
        with contextlib.suppress(ValueError if side else ()):  # a peer may fail to factorise
            results.append((tuple(labels), fastest((ours, theirs)[side], 0.1, 3 - side)))
    return results


def report(parts: list[tuple[Any, ...]] = PARTS) -> None:
    """A row gives its worst variant, and the median ratio over all of them."""
    rows = defaultdict(list)
    ours, theirs = {}, {}
    for part in parts:  # the sides take turns, since a machine's speed drifts over minutes
        for side, found in enumerate((ours, theirs)):
            found.update(*isolated(measure, [(side, *part)], bool(side)))
    for (call, size, variant, peer), seconds in theirs.items():
        own = ours[call, size, variant, peer]
        rows[call, size, peer].append((seconds / own, variant, own))
    print("| Call | Size | Peer | Worst | In | torchem there | Median |\n" + "| --- " * 7 + "|")
    for labels, found in sorted(rows.items(), key=lambda item: min(item[1])):
        (ratio, variant, seconds), median = min(found), np.median([one[0] for one in found])
        print(
            "|",
            " | ".join(
                [*labels, f"{ratio:.2f}x", variant, f"{seconds * 1e3:.2f} ms", f"{median:.1f}x"]
            ),
            "|",
        )


@torch.no_grad()
def report_cliffs() -> None:
    """Where dispatch changes path, more rows must not take less time, nor far more for each."""
    models = {
        "full, D=8, K=4": te.GaussianMixture(4, 8),
        "diag, D=64, K=32": te.GaussianMixture(32, 64, "diag"),
        "Gamma, D=8, K=4": te.Mixture(te.Gamma(n_features=8), 4),
        "HMM, D=2, K=4": te.HMM(te.Normal(n_features=2), 4),
    }
    print(
        "| E-step | Largest fall in time as rows double | Largest rise | 1M rows over 100,000 |\n"
        + "| --- " * 4
        + "|"
    )
    for name, model in models.items():
        x, sizes = (
            model.sample(1_000_000),
            [2**power for power in range(6, 20)] + [100_000, 1_000_000],
        )
        times = np.array([fastest(functools.partial(model.e_step, x[:n]), 0.1) for n in sizes])
        steps = times[1:-2] / times[:-3]
        print(
            f"| {name} | {1 / steps.min():.1f}x, to {sizes[steps.argmin() + 1]:,} rows "
            f"| {steps.max():.1f}x | {times[-1] / times[-2]:.1f}x |"
        )
