"""One EM iteration beside the fastest peer."""

import warnings
from concurrent.futures.process import BrokenProcessPool
from typing import Any, NamedTuple

import torch

import torchem as te

from . import datasets
from .libraries import RUNNERS, Values, model_of, values_of
from .timing import isolated, per_iteration, product_peak


class Case(NamedTuple):
    n: int
    d: int
    k: int
    kind: str
    target: float

    def __str__(self) -> str:
        return f"{self.n:,} x {self.d}, K={self.k} {self.kind}"

    def flops(self) -> int:
        """Of scoring alone: the statistics' share depends on how much the clusters overlap."""
        return self.n * self.k * (self.d * (self.d + 1) if self.kind == "full" else 4 * self.d)


CASES = [
    Case(1_000_000, 2, 8, "full", 20),
    Case(200_000, 16, 32, "full", 10),
    Case(50_000, 64, 32, "full", 10),
    Case(20_000, 256, 8, "full", 6),
    Case(200_000, 32, 64, "diag", 10),
    Case(50_000, 128, 512, "diag", 3),
    Case(1_000, 2, 3, "full", 1),
]
# A peer this many times slower than the best on the first data is not timed on the rest.
_OUT_OF_REACH = 2.5


def shared_start(x: Any, case: Case) -> Values:
    model = te.GaussianMixture(case.k, case.d, case.kind)
    te.em(model, x, accelerate=False, max_iter=0, seed=0, progress=False)
    return values_of(model)


def mean_log_likelihood(x: Any, values: Values, kind: str) -> float:
    """By one float64 scorer for every library."""
    with torch.no_grad():
        return model_of(values, kind, dtype=torch.float64)(x).mean().item()


def measure(library: str, case: Case, data: str) -> tuple[float, float]:
    warnings.simplefilter("ignore")
    x = datasets.make(data, *case[:3])
    start, results = shared_start(x, case), {}
    iterations = 5 if case.n > 1000 else 20

    def run(count: int) -> None:
        results[count] = RUNNERS[library](x, start, case.kind, count)

    seconds = per_iteration(run, iterations)
    return seconds, mean_log_likelihood(x, results[iterations], case.kind)


def report(peers: list[str], cases: list[Case]) -> None:
    (peak,) = isolated(product_peak, [()], peer=True)
    print(f"Matrix-product peak: {peak / 1e9:.0f} GFLOP/s on {torch.get_num_threads()} threads\n")
    results: dict[tuple[Case, str], dict[str, tuple[float, float]]] = {}

    killed: set[tuple[str, Case]] = set()

    def contends(library: str, case: Case) -> bool:
        times = {
            name: r[0] for name, r in results[case, datasets.KINDS[-1]].items() if name in peers
        }
        if (library, case) in killed:
            return False
        return (
            case.n <= 1000
            or library not in times
            or times[library] < _OUT_OF_REACH * min(times.values())
        )

    for kinds in (datasets.KINDS[-1:], datasets.KINDS[:-1]):
        for library in ["torchem", *peers]:
            chosen = [c for c in cases if len(kinds) == 1 or contends(library, c)]
            calls = [(library, case, data) for case in chosen for data in kinds]
            for call, result in zip(calls, isolated(measure, calls, library in peers)):
                row = results.setdefault(call[1:], {})
                if isinstance(result, BrokenProcessPool):
                    killed.add(call[:2])
                if isinstance(result, BaseException):
                    print(f"{library} failed on {call[1]}, {call[2]}: {str(result)[:80]!r}")
                else:
                    row[library] = result
    print("\n| Case | Data | torchem | Fastest peer | Ratio | Target | Of peak | Log-likelihoods |")
    print("| --- " * 8 + "|")
    for case in cases:
        for data in datasets.KINDS:
            row = results[case, data]
            seconds, score = row.pop("torchem")
            # The smallest case's target is scikit-learn, since gmmx first compiles for a second.
            rivals = [name for name in row if case.n > 1000 or name == "scikit-learn"]
            name = min(rivals, key=lambda rival: row[rival][0], default="none")
            theirs, their_score = row.get(name, (torch.nan, torch.nan))
            print(
                f"| {case} | {data} | {seconds * 1e3:.3g} ms | {theirs * 1e3:.3g} ms, {name} "
                f"| {theirs / seconds:.1f}x | {case.target}x | {case.flops() / seconds / peak:.0%} "
                f"| {score:.4f}, {their_score:.4f} |"
            )
