"""Run a serial kernel over ranges of rows, on as many threads as torch uses.

Numba's own threading would kill forked DataLoader workers and change torch's thread count.
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

__all__ = ["over_rows"]

Result = TypeVar("Result")

# Multiply-adds that repay waking one more thread.
_WORK_PER_THREAD = 1 << 22


@functools.cache
def _pool(process_id: int) -> ThreadPoolExecutor:
    """One pool for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="torchem")


def over_rows(task: Callable[[int, int], Result], n: int, step: int, work: int) -> list[Result]:
    """Call `task(start, stop)` on fixed ranges that start at multiples of `step`."""
    threads = max(1, min(torch.get_num_threads(), work // _WORK_PER_THREAD))
    size = -(-n // (threads * step)) * step
    pool = _pool(os.getpid())
    others = [pool.submit(task, start, min(start + size, n)) for start in range(size, n, size)]
    return [task(0, min(size, n)), *(future.result() for future in others)]
