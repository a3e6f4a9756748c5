"""The first large fit's compile time, and each fit's memory beyond its data. Linux only."""

import os
import re
import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

import torch

import torchem as te

from . import datasets
from .iteration import CASES, Case
from .timing import isolated


def _resident(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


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
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    before = _resident("VmRSS")
    te.em(te.GaussianMixture(case.k, case.d, case.kind), x, max_iter=50, progress=False)
    return _resident("VmHWM") - before


def report() -> None:
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, NUMBA_CACHE_DIR=cache):
        for name in ("compiles for", "with a warm disk cache, loads for"):
            print(
                f"A first large fit {name} {next(isolated(_first_fit_overhead, [()], False)):.1f} s"
            )
    print("\n| Case | Peak beyond the data |\n| --- | --- |")
    for case in [*CASES[:-1], Case(50_000_000, 16, 32, "full", 0)]:
        (peak,) = isolated(_peak_megabytes, [(case,)], False)
        print(f"| {case} | {peak:.0f} MB |")
