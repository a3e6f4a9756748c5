"""The first large fit's compile time, and each fit's memory beyond its data. Linux only."""

import copy
import os
import re
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch

import torchem as te

from . import datasets
from .iteration import CASES, Case
from .timing import isolated


def resident(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def _growth(function: Callable[[], object]) -> float:
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    before = resident("VmRSS")
    function()
    return resident("VmHWM") - before


def _first_fit_overhead() -> float:
    x, times = datasets.make("separated", 200_000, 16, 32), []
    for _ in range(2):
        begin = time.perf_counter()
        te.em(te.GaussianMixture(32, 16), x, seed=0, progress=False)
        times.append(time.perf_counter() - begin)
    return times[0] - times[1]


def _peak_megabytes(case: Case) -> float:
    warnings.simplefilter("ignore")
    te.em(te.GaussianMixture(2, 2), torch.randn(50_000, 2), max_iter=2)  # loads the kernels
    x = torch.randn(case.n, case.d)
    return _growth(
        lambda: te.em(te.GaussianMixture(case.k, case.d, case.kind), x, max_iter=50, progress=False)
    )


def _family_megabytes(family: str, n: int) -> float:
    warnings.simplefilter("ignore")
    model = te.Mixture(getattr(te, family)(n_features=16, missing=family == "Normal"), 4)
    x = model.sample(50_000)
    x[::7, 3] = torch.nan if family == "Normal" else 1.0
    te.em(copy.deepcopy(model), x, restarts=1, max_iter=1, progress=False)  # loads the kernels
    x = x.repeat(n // len(x), 1)
    return _growth(lambda: te.em(model, x, restarts=1, max_iter=2, progress=False))


def report_families() -> None:
    print("| Family, x 16, K=4 | Peak beyond 2M rows | Beyond 8M rows |\n| --- | --- | --- |")
    for family in ("Bernoulli", "Gamma", "StudentT", "Normal"):
        calls = [(family, n) for n in (2_000_000, 8_000_000)]
        small, large = (isolated(_family_megabytes, [call], False)[0] for call in calls)
        print(f"| {family} | {small:.0f} MB | {large:.0f} MB |")


def report() -> None:
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, NUMBA_CACHE_DIR=cache):
        for name in ("compiles for", "with a warm disk cache, loads for"):
            print(f"A first large fit {name} {isolated(_first_fit_overhead, [()], False)[0]:.1f} s")
    print("\n| Case | Peak beyond the data |\n| --- | --- |")
    for case in [*CASES[:-1], Case(50_000_000, 16, 32, "full", 0)]:
        (peak,) = isolated(_peak_megabytes, [(case,)], False)
        shown = "did not finish" if isinstance(peak, Exception) else f"{peak:.0f} MB"
        print(f"| {case} | {shown} |")
