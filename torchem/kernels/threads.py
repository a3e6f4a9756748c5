"""Run a serial kernel over ranges of rows, on as many threads as torch uses.

torch's idle OpenMP threads spin for milliseconds after each operation, which can double the time
of a kernel on other threads. On Linux the kernels therefore run on those same threads. Numba's
own threading would kill forked DataLoader workers and change torch's thread count.
"""

import ctypes
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

__all__ = ["over_rows"]

Result = TypeVar("Result")

# Multiply-adds that repay waking one more thread.
_WORK_PER_THREAD = 1 << 21
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def _on_openmp(work: Callable[[Any], None], threads: int) -> None:
    _torch_libraries.GOMP_parallel(_Callback(work), None, threads, 0)


def _on_new_threads(work: Callable[[Any], None], threads: int) -> None:
    with ThreadPoolExecutor(threads) as pool:
        pool.map(work, range(threads))


_torch_libraries = ctypes.CDLL(torch._C.__file__)
_run = (
    _on_openmp
    if sys.platform == "linux" and torch.backends.openmp.is_available()
    else _on_new_threads
)


def over_rows(task: Callable[[int, int], Result], n: int, step: int, work: int) -> list[Result]:
    """Call `task(start, stop)` on fixed ranges that start at multiples of `step`."""
    threads = max(1, min(torch.get_num_threads(), work // _WORK_PER_THREAD))
    size = -(-n // (threads * step)) * step
    if size >= n:
        return [task(0, n)]
    starts = range(0, n, size)
    waiting, results, errors = iter(starts), {}, []

    def take_ranges(_: Any) -> None:
        try:
            for start in waiting:
                results[start] = task(start, min(start + size, n))
        except BaseException as error:  # Ctrl-C too, which cannot cross the C frames above
            errors.append(error)

    _run(take_ranges, torch.get_num_threads())
    if errors:
        raise errors[0]
    return [results[start] for start in starts]
