"""The one decision between the torch path and a compiled kernel."""

import functools
import importlib
import os
from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

from ..numerics import is_traced

__all__ = [
    "Plan",
    "choose",
    "select",
    "select_host",
    "select_module",
    "select_operator",
    "select_sampler",
]

_MODULES = {"numba": "cpu", "triton": "gpu"}
_is_exporting = getattr(torch.compiler, "is_exporting", bool)  # new in torch 2.7
# Fewer draws would never repay the compiler.
_MANY_DRAWS = 1 << 16
_BACKENDS = ("auto", "torch", *_MODULES)


@dataclass(slots=True)
class Plan:
    """How one call or one fit computes.

    Attributes:
        backend: the user's choice.
        precise: float32 products did not resolve many covariances in the last pass.
        room: the bytes that `Rows.remember` may still keep.
        scoring: no statistics will be taken.
        pools: the sums go straight to an M-step, so those of a tied covariance may be pooled,
            and a regression's may be of its residuals.
        gaps: integrate NaN out, whether or not the model was built with `missing=True`.
    """

    backend: str = "auto"
    precise: bool = False
    room: int = 256 << 20
    gaps: bool = False
    scoring: bool = False
    pools: bool = False

    def __post_init__(self) -> None:
        if self.backend not in _BACKENDS:
            raise ValueError(f"backend must be one of {_BACKENDS}, not {self.backend!r}.")


def _worth_compiling(x: Tensor, n_components: int) -> bool:
    """Depends on sizes alone, so that a result never depends on what ran before."""
    n, d = x.shape
    return n * n_components * (d + 4) >= 1 << 18


@functools.cache
def _load(name: str) -> ModuleType:
    return importlib.import_module(f".{name}", __package__)


def _numba_compiles() -> bool:
    """False under NUMBA_DISABLE_JIT. The kernels' explicit vectors cannot run as Python."""
    import numba

    return not numba.config.DISABLE_JIT


def choose(x: Tensor, plan: Plan, worthwhile: bool) -> str | None:
    """The compiled backend for a tensor's device, or None for torch."""
    backend = plan.backend
    if backend == "torch" or (backend == "auto" and not (worthwhile and x.is_cpu)) or is_traced():
        return None
    if backend == "triton" and x.is_cpu and os.environ.get("TRITON_INTERPRET") != "1":
        raise ValueError("backend='triton' runs on CUDA, but the model is on the CPU.")
    if backend == "numba" and not x.is_cpu:
        raise ValueError(f"backend='numba' runs on the CPU, but the model is on {x.device}.")
    if backend == "triton":
        return backend
    return "numba" if _numba_compiles() else None


def select_operator(x: Tensor, n_components: int, plan: Plan) -> str | None:
    """`select` under `torch.compile`, by name. An exported program gets plain torch."""
    if not torch.compiler.is_compiling() or _is_exporting() or plan.backend == "torch":
        return None
    if plan.backend == "triton":
        return None if x.dtype == torch.float64 else "gpu"
    wanted = x.is_cpu and (plan.backend == "numba" or _worth_compiling(x, n_components))
    return "cpu" if wanted and _numba_compiles() else None


def select(x: Tensor, n_components: int, plan: Plan) -> ModuleType | None:
    """The kernels that serve rows `(n, D)` against this many components; None for torch."""
    if torch.compiler.is_compiling() or not x.shape[0]:
        return None
    backend = choose(x, plan, _worth_compiling(x, n_components))
    if backend is None or (backend == "triton" and x.dtype == torch.float64):
        return None
    return _load(_MODULES[backend])


def select_host(x: Tensor, n_components: int, plan: Plan) -> ModuleType | None:
    """`select`, for the kernels that only the host has."""
    return None if plan.backend == "triton" else select(x, n_components, plan)


def select_module(name: str, values: Tensor, fewest: int) -> ModuleType | None:
    """One of the host's modules, for functions that have no plan; None for torch."""
    if torch.compiler.is_compiling() or values.numel() < fewest:
        return None
    return _load(f"cpu.{name}") if choose(values, Plan(), True) else None


def select_sampler(noise: Tensor) -> ModuleType | None:
    """The kernels that make these random values, or turn them into draws; None for torch."""
    return select_module("sampling", noise, _MANY_DRAWS)
