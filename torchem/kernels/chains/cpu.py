"""The Numba backend. Threads share out the sequences, or the two directions of a lone one."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..cpu.simd import REGISTER_BYTES
from ..threads import over_rows
from . import passes
from .chain import BY_STEP, Chain, Smoothed
from .messages import STAGE
from .passes import BACKWARD, COMBINE, FILTER, FORWARD, PREPARE

__all__ = ["filter", "log_likelihood", "smooth", "trace", "viterbi"]

_LANES = max(4, REGISTER_BYTES // 8)


def _flat(tensor: Tensor) -> np.ndarray:
    return np.ascontiguousarray(tensor.detach().numpy(), np.float64).reshape(-1)


class _Run:
    """One call's arguments. NumPy makes the arrays, since torch would wake its own threads."""

    def __init__(self, chain: Chain) -> None:
        scores = chain.scores.detach()
        scores = scores if scores.mT.is_contiguous() else scores.contiguous()
        self.m, self.k, self.n = m, k, n = scores.shape
        self.kp, self.offsets = -(-k // _LANES) * _LANES, chain.offsets.numpy()
        self.jobs, self.longest = (
            m * (len(self.offsets) - 1),
            (self.offsets[1:] - self.offsets[:-1]).max(),
        )
        self.work = m * n * (3 * k * self.kp + 100 * self.kp)
        self.flat = scores.as_strided((scores.numel(),), (1,)).numpy()
        self.arguments = (
            self.flat, *scores.stride(), k, self.kp, _flat(chain.initial),
            _flat(chain.transitions), self.offsets, chain.varies,
        )  # fmt: skip

    def buffers(self, count: int) -> np.ndarray:
        return np.empty((count, self.longest * self.kp))

    def scratch(self) -> np.ndarray:
        return np.zeros(self.kp * (5 * self.kp + 2 * STAGE + 2))

    def over_jobs(self, task: Callable[[int, int], Any]) -> list[Any]:
        """Ranges of about equal numbers of steps."""

        def job_at(step: int) -> int:
            model, own = divmod(step, self.n)
            return model * (len(self.offsets) - 1) + int(self.offsets.searchsorted(own))

        return over_rows(lambda a, b: task(job_at(a), job_at(b)), self.m * self.n, 1, self.work)

    def per_sequence(self, totals: np.ndarray) -> Tensor:
        return torch.from_numpy(totals.reshape(self.m, -1))


def _infer(chain: Chain, phases: int, weight: Tensor | None = None) -> Smoothed:
    run, smooths = _Run(chain), bool(phases & COMBINE)
    states = np.empty((run.m, run.k, run.n if phases & (COMBINE | FILTER) else 0), run.flat.dtype)
    weights = np.ones(run.jobs) if weight is None else _flat(weight)
    least = 1e-30 if states.itemsize == 4 else 0.0  # denormals would slow the statistics
    pairs = np.zeros(chain.transitions.shape if smooths else 0)
    lone = run.jobs == 1
    shared = run.buffers(2 + smooths) if lone else None

    def task(first: int, last: int, now: int = phases, part: int = 0, parts: int = 1) -> Any:
        own = pairs if chain.varies == BY_STEP or not now & COMBINE else np.zeros_like(pairs)
        totals, buffers = np.zeros(run.jobs), shared if lone else run.buffers(2 + smooths)
        passes.infer(
            first, last, *run.arguments, buffers, run.scratch(), totals, now, part, parts, weights,
            least, states.reshape(-1), own.reshape(-1),
        )  # fmt: skip
        return totals, own

    def side_by_side(*calls: tuple[int, ...]) -> list[Any]:
        ranges = over_rows(
            lambda a, b: [task(0, 1, *call) for call in calls[a:b]], len(calls), 1, run.work
        )
        return [result for results in ranges for result in results]

    if lone and (parts := torch.get_num_threads()) > 1 and run.work > 1 << 23:
        results = side_by_side(*((PREPARE, part, parts) for part in range(parts)))
        results += side_by_side((phases & (FORWARD | FILTER),), (phases & BACKWARD,))
        results += side_by_side(*((phases & COMBINE, part, parts) for part in range(parts)))
    else:
        results = run.over_jobs(task)
    for own in [own for _, own in results if own is not pairs]:
        pairs += own
    totals = run.per_sequence(functools.reduce(np.add, (totals for totals, _ in results)))
    return Smoothed(totals, torch.from_numpy(states), torch.from_numpy(pairs))


def log_likelihood(chain: Chain) -> Tensor:
    """`(M, S)`."""
    return _infer(chain, PREPARE | FORWARD).log_likelihood


def filter(chain: Chain) -> tuple[Tensor, Tensor]:
    """The log-likelihoods, and each state's log-probability given the steps so far."""
    return _infer(chain, PREPARE | FORWARD | FILTER)[:2]


def smooth(chain: Chain, weight: Tensor | None) -> Smoothed:
    """`weight` is `(M, S)`."""
    return _infer(chain, PREPARE | FORWARD | BACKWARD | COMBINE, weight)


def _decode(chain: Chain, maximize: bool) -> tuple[Tensor, Tensor]:
    run = _Run(chain)
    totals, paths = np.empty(run.jobs), np.empty(run.m * run.n, np.int64)
    run.over_jobs(
        lambda first, last: passes.decode(
            first, last, *run.arguments, run.buffers(1), run.scratch(), totals, maximize, paths
        )
    )
    return run.per_sequence(totals), torch.from_numpy(paths.reshape(run.m, run.n))


def viterbi(chain: Chain) -> tuple[Tensor, Tensor]:
    """The best paths' log-probabilities, and the paths `(M, n)`."""
    return _decode(chain, True)


def trace(chain: Chain) -> Tensor:
    """Choose each state from the last backward, where the scores are forward messages."""
    return _decode(chain, False)[1]
