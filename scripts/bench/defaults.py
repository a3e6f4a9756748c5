"""What `em(model, x)` finds with no options, and how soon, beside scikit-learn.

The classic data sets come from the folder that TORCHEM_REFERENCE_DATA names, if it is set.
"""

import os
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn import datasets as bundled
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture

import torchem as te

from . import datasets
from .iteration import CASES, Case, mean_log_likelihood
from .libraries import model_of, values_of
from .timing import isolated

_SEEDS = 20
_CAREFUL = {"n_init": 10, "tol": 1e-6, "max_iter": 1000}


def _classic(name: str) -> np.ndarray | None:
    folder = os.environ.get("TORCHEM_REFERENCE_DATA")
    return folder and pd.read_csv(Path(folder) / f"{name}.csv").select_dtypes("number").to_numpy(
        float
    )


def _fit(x: np.ndarray, k: int, kind: str, seed: int, peer: dict | None) -> tuple[float, Any]:
    """The seconds taken and the fitted values, by torchem or by scikit-learn with `peer`."""
    warnings.simplefilter("ignore")
    begin = time.perf_counter()
    if peer is None:
        model = te.GaussianMixture(k, x.shape[1], kind)
        te.em(model, x, seed=seed, progress=False)
        return time.perf_counter() - begin, values_of(model)
    fitted = GaussianMixture(k, covariance_type=kind, random_state=seed, **peer).fit(x)
    return time.perf_counter() - begin, (fitted.weights_, fitted.means_, fitted.covariances_)


def _fits(calls: list[tuple], peer: dict | None) -> list[tuple[float, Any]]:
    """The first call is made twice, so that loading code is not timed."""
    return isolated(_fit, [(*call, peer) for call in [calls[0], *calls]], peer is not None)[1:]


def _real_sets() -> Iterator[tuple[str, np.ndarray, int, str, float | None]]:
    yield "iris", bundled.load_iris().data, 3, "full", -180.185477
    yield "wine", bundled.load_wine().data, 3, "diag", None
    yield "wine", bundled.load_wine().data, 3, "tied", None
    yield "breast cancer", bundled.load_breast_cancer().data[:, :4], 3, "full", None
    if "TORCHEM_REFERENCE_DATA" in os.environ:
        yield "faithful", _classic("faithful"), 2, "full", -1130.263960
        yield "faithful", _classic("faithful"), 3, "tied", -1126.315928
        yield "galaxies", _classic("galaxies") / 1000, 3, "full", -203.179228
        yield "galaxies", _classic("galaxies") / 1000, 4, "full", None
        yield "acidity", _classic("acidity"), 3, "full", None
        yield "geyser", _classic("geyser"), 3, "tied", None


def report_optima() -> None:
    """Where no optimum is published, it is the best healthy one of all these fits."""
    sets = list(_real_sets())
    calls = [(x, k, kind, seed) for _, x, k, kind, _ in sets for seed in range(_SEEDS)]
    runs = [_fits(calls, peer) for peer in (None, {}, _CAREFUL)]
    print(
        "| Data | Optimum | torchem | scikit-learn | scikit-learn, careful |\n" + "| --- " * 5 + "|"
    )
    for index, (name, x, k, kind, known) in enumerate(sets):
        mine = [run[index * _SEEDS : (index + 1) * _SEEDS] for run in runs]
        totals = len(x) * np.array(
            [[mean_log_likelihood(x, v, kind) for _, v in run] for run in mine]
        )
        # A component on no more rows than columns is a spike, not an optimum.
        healthy = np.array(
            [[len(x) * v[0].min() > x.shape[1] + 0.5 for _, v in run] for run in mine]
        )
        best = known or totals[healthy].max()
        cells = (
            f"{(abs(found - best) < 0.01).sum()} in {np.median([t for t, _ in run]) * 1e3:.0f} ms"
            for found, run in zip(totals, mine)
        )
        print(f"| {name}, K={k} {kind} | {best:.2f} | {' | '.join(cells)} |")


def report_planted() -> None:
    shapes = [
        (5000, 8, 50, "full"),
        (50_000, 16, 50, "full"),
        (20_000, 10, 100, "diag"),
        (50_000, 16, 100, "full"),
    ]
    data = [datasets.planted(*shape[:3], 40, seed) for shape in shapes for seed in range(5)]
    calls = [(x, *shapes[i // 5][2:], i) for i, (x, _) in enumerate(data)]
    runs = [_fits(calls, peer) for peer in (None, {})]
    print("| Case | torchem | scikit-learn |\n| --- | --- | --- |")
    for index, shape in enumerate(shapes):
        part, cells = slice(5 * index, 5 * index + 5), []
        for run in runs:
            pairs = zip(data[part], run[part])
            scores = [
                adjusted_rand_score(y, model_of(v, shape[3]).predict(x)) for (x, y), (_, v) in pairs
            ]
            cells.append(f"{min(scores):.4f} in {np.median([t for t, _ in run[part]]):.2f} s")
        print(f"| {Case(*shape, 0)} | {' | '.join(cells)} |")


def report_passes() -> None:
    """From one start, to a gain of 1e-6 still to come."""
    rng = np.random.default_rng(0)
    overlapping = np.r_[rng.normal(size=1600), rng.normal(2.5, size=400)]
    crowded = datasets.planted(2000, 3, 5, 2.5)[0].astype(float)
    cases = [
        ("1,600 N(0, 1) and 400 N(2.5, 1)", lambda: te.GaussianMixture(2, 1), overlapping, None),
        ("2,000 x 3, K=5 full, 2.5 apart", lambda: te.GaussianMixture(5, 3), crowded, None),
    ]
    if "TORCHEM_REFERENCE_DATA" in os.environ:
        rates, weights = [[5.343398], [0.871351]], [0.446294, 0.553706]
        cases += [
            (
                "death notices",
                lambda: te.Mixture(te.Poisson(rate=rates), weights=weights),
                *_classic("death_notices").T,
            )
        ]
    print("| Data | Accelerated | Plain |\n| --- | --- | --- |")
    for name, build, x, weight in cases:
        options = {"restarts": 1, "seed": 0, "tol": 1e-6, "max_iter": 50_000, "progress": False}
        fits = (
            te.em(build(), x, sample_weight=weight, accelerate=a, **options) for a in (True, False)
        )
        print(f"| {name} |", *(f"{fit.n_iter + 1} to {fit.log_likelihood:.4f} |" for fit in fits))


def report_large() -> None:
    rows = [(case, data) for case in (*CASES[:3], CASES[4]) for data in datasets.KINDS]
    calls = [(datasets.make(data, *case[:3]), case.k, case.kind, 0) for case, data in rows]
    _fits(calls[-4:-3], None)  # fills the disk cache of the float64 statistics
    print(
        "| Case | Data | torchem | scikit-learn | Ratio | Log-likelihoods |\n" + "| --- " * 6 + "|"
    )
    for (case, data), (x, *_), ours, theirs in zip(
        rows, calls, _fits(calls, None), _fits(calls, {})
    ):
        scores = ", ".join(
            f"{mean_log_likelihood(x, run[1], case.kind):.4f}" for run in (ours, theirs)
        )
        ratio = theirs[0] / ours[0]
        print(
            f"| {case} | {data} | {ours[0]:.2f} s | {theirs[0]:.1f} s | {ratio:.1f}x | {scores} |"
        )
