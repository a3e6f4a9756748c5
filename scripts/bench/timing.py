"""Clocks, the matrix-product peak, and a separate process for each library."""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from typing import Any
from unittest import mock

import numpy as np
import torch

# Without these, peers spend much of their time on page faults.
_PEERS_BEST = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "100000000000"}
_LONGEST_CALL = 150


def fastest(function: Callable[[], Any], seconds: float = 1.5, fewest: int = 2) -> float:
    """The shortest of repeated calls."""
    times: list[float] = []
    while len(times) < fewest or sum(times) < seconds:
        begin = time.perf_counter()
        function()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - begin)
    return min(times)


def per_iteration(run: Callable[[int], Any], iterations: int, seconds: float = 1.5) -> float:
    """The cost of one more iteration, which leaves out each library's set-up."""
    short = fastest(lambda: run(1), seconds / 3, fewest=3)
    return (fastest(lambda: run(iterations), seconds) - short) / (iterations - 1)


def product_peak() -> float:
    """FLOP/s of a large float32 product, by the faster of NumPy and torch."""
    a = np.random.default_rng(0).standard_normal((3072, 3072), np.float32)
    b = torch.from_numpy(a)
    other = a.copy()  # NumPy would halve the work of a product with itself
    return 2 * len(a) ** 3 / min(fastest(lambda: a @ other), fastest(lambda: b @ b))


def isolated(function: Callable[..., Any], calls: Iterable[tuple], peer: bool) -> list[Any]:
    """Each call's result from a fresh process, or the exception that ended it."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
    pool, results = None, []
    for arguments in calls:
        with mock.patch.dict(os.environ, environment | (_PEERS_BEST if peer else {}), clear=True):
            pool = pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            future = pool.submit(function, *arguments)
        if not wait([future], _LONGEST_CALL).done:  # JAX can deadlock on two cores
            for worker in multiprocessing.active_children():
                worker.kill()
        if isinstance(future.exception(), BrokenProcessPool):
            pool = None
        results.append(future.exception() or future.result())
    if pool:
        pool.shutdown()
    return results
