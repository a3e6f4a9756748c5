"""The tile sweep and the benchmark of `gpu_check.py`."""

import dataclasses
import functools
import math
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

import torchem as te

from . import hmm
from .iteration import Case, mean_log_likelihood
from .libraries import Values, model_of, run_sklearn, run_torchem
from .timing import fastest, per_iteration

TOY = sys.argv[-1] == "toy"
DEVICE = "cpu" if TOY else "cuda"
SECONDS = 0.0 if TOY else 0.3
CASES = [
    Case(1_000_000, 32, 128, "diag", 10),
    Case(1_000_000, 32, 1024, "diag", 10),
    Case(4_000_000, 16, 64, "full", 10),
    Case(1_000_000, 128, 64, "full", 10),
    Case(10_000, 4, 8, "full", 1),
]
HUGE = Case(100_000_000, 32, 1024, "diag", 0)
TILINGS = [
    {},
    {"rows": 128},
    {"warps": 4},
    {"components": 64, "warps": 4},
    {"stages": 2},
    {"features": 32},
]
if TOY:
    CASES, TILINGS = [Case(60, 3, 2, kind, 10) for kind in ("diag", "full")], TILINGS[1:2]
    HUGE = CASES[0]
failures = 0


def attempt(function: Callable[[], str], name: str) -> None:
    global failures
    try:
        print(f"| {name} | {function()} |")
    except Exception:
        failures += 1
        print(f"| {name} | failed |\n{traceback.format_exc(limit=-2)}")


@functools.lru_cache(1)
def problem(case: Case, distance: float) -> tuple[torch.Tensor, Values]:
    """Planted unit normals, and a start near them."""
    torch.manual_seed(0)
    centres = torch.randn(case.k, case.d, device=DEVICE) * distance / math.sqrt(2 * case.d)
    x = torch.randn(case.n, case.d, device=DEVICE)
    for part in x.split(1 << 22):
        part += centres[torch.randint(case.k, (len(part),), device=DEVICE)]
    model = te.GaussianMixture(
        covariance_type=case.kind, means=centres.cpu() + 0.2, covariances=1.5
    )
    return x, tuple(v.detach().numpy() for v in (model.weights, model.means, model.covariances))


def run_plain_torch(x: torch.Tensor, start: Values, kind: str, iterations: int) -> Values:
    """EM as one would write it in a few lines of float32 torch."""
    weights, means, covariances = (torch.as_tensor(value, device=x.device) for value in start)
    for _ in range(iterations):
        if kind == "diag":
            constant = (means.square() / covariances + covariances.log()).sum(1)
            distances = (
                x.square() @ covariances.reciprocal().T - 2 * x @ (means / covariances).T + constant
            )
        else:
            whiteners = torch.linalg.inv(torch.linalg.cholesky(covariances))
            columns = [((x - m) @ w.T).square().sum(1) for m, w in zip(means, whiteners)]
            distances = torch.stack(columns, 1) + covariances.logdet()
        shares = (weights.log() - distances / 2).softmax(1)
        counts = shares.sum(0)[:, None]
        weights, means = counts[:, 0] / len(x), shares.T @ x / counts
        if kind == "diag":
            covariances = shares.T @ x.square() / counts - means.square()
        else:
            scatters = [(r[:, None] * (x - m)).T @ (x - m) for r, m in zip(shares.T, means)]
            covariances = torch.stack(scatters) / counts[..., None]
    return weights, means, covariances


def run_array_api(*arguments: Any) -> Values:
    import sklearn

    with sklearn.config_context(array_api_dispatch=True):
        return run_sklearn(*arguments)


@functools.cache
def roofline() -> tuple[float, float]:
    """FLOP/s at float32's accuracy, a third of TF32's, and bytes read a second."""
    a = torch.randn((64, 64) if TOY else (8192, 8192), device=DEVICE)
    torch.set_float32_matmul_precision("high")
    product = fastest(lambda: a @ a, SECONDS)
    torch.set_float32_matmul_precision("highest")
    return 2 * len(a) ** 3 / product / 3, a.nbytes / fastest(a.sum, SECONDS)


def peak_beyond(function: Callable[[], Any]) -> float:
    """In MB."""
    if TOY:
        function()
        return math.nan
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def measure(runner: Callable[..., Values], case: Case, distance: float) -> str:
    x, start = problem(case, distance)
    iterations, results = 2 if TOY else 3 if case.n > 10_000 else 50, []
    peak = peak_beyond(lambda: results.append(runner(x, start, case.kind, iterations)))
    seconds = per_iteration(lambda count: runner(x, start, case.kind, count), iterations, SECONDS)
    flops, bandwidth = roofline()
    share = max(case.flops() / flops, x.nbytes / bandwidth) / seconds
    score = mean_log_likelihood(
        x[:2000].cpu(), [torch.as_tensor(v).cpu() for v in results[0]], case.kind
    )
    return f"{seconds * 1e3:.3g} ms | {peak:.0f} MB | {share:.0%} | {score:.4f}"


def fit_huge(backend: str) -> str:
    x, _ = problem(HUGE, 20)
    model = te.GaussianMixture(HUGE.k, HUGE.d, HUGE.kind)
    peak = peak_beyond(lambda: te.em(model, x, max_iter=1, tol=0, backend=backend, progress=False))
    return f"- | {peak:.0f} MB | - | {model(x[:2000]).mean():.4f}"


def baum_welch(case: hmm.Case, backend: str) -> str:
    x, model = (part.to(DEVICE) for part in hmm.problem(case))
    peak = peak_beyond(lambda: model.e_step(x, backend=backend))
    seconds = fastest(lambda: model.m_step(model.e_step(x, backend=backend)), SECONDS)
    return f"{seconds * 1e3:.3g} ms | {peak:.0f} MB | - | {model(x).mean() / case.t:.4f}"


def benchmark() -> None:
    ours = functools.partial(run_torchem, device=DEVICE)
    runners = {"cuBLAS": ours, "Triton": functools.partial(ours, backend="triton")}
    runners |= {"scikit-learn": run_array_api, "plain torch": run_plain_torch}
    print(
        "| Case | Iteration | Peak beyond the data | Of the roofline | Log-likelihood |\n"
        + "| --- " * 5
        + "|"
    )
    for distance, data in [(20, "separated"), (4, "overlapping")][: 1 if TOY else 2]:
        for case in CASES:
            graphs = (
                {"CUDA graphs": functools.partial(ours, cuda_graph=True)}
                if case.target == 1
                else {}
            )
            for name, runner in (runners | graphs).items():
                attempt(
                    functools.partial(measure, runner, case, distance), f"{case}, {data}: {name}"
                )
    for backend in ("triton", "auto"):
        attempt(functools.partial(fit_huge, backend), f"{HUGE}, whole fit: {backend}")
    for case, _, _ in [(hmm.Case("EM", 2, 9, 2, 2), (), 0)] if TOY else hmm.CASES[:3]:
        for backend in ("triton", "torch"):
            attempt(functools.partial(baum_welch, case, backend), f"{case}: {backend}")


def sweep() -> None:
    from torchem.kernels.gpu.launch import TILING

    def e_step(case: Case) -> str:
        x, start = problem(case, 20)
        model = model_of(start, case.kind, device=DEVICE)
        return f"{fastest(lambda: model.e_step(x, backend='triton'), SECONDS) * 1e3:.3g} ms"

    print(f"From {dataclasses.asdict(TILING)}\n\n| Tiling and case | E-step |\n| --- | --- |")
    for tiling in TILINGS:
        for case in CASES[:4]:
            with mock.patch.dict(vars(TILING), tiling):
                attempt(functools.partial(e_step, case), f"{tiling} {case}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(f"torch {torch.__version__} on {'the CPU' if TOY else torch.cuda.get_device_name()}\n")
    {"sweep": sweep, "benchmark": benchmark}[sys.argv[1]]()
    sys.exit(min(failures, 1))
