"""Data on disk, many small fits, and two processes. Linux only."""

import copy
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import torchem as te

from . import datasets
from .resources import resident
from .timing import fastest, isolated

_BLOCK, _D, _K = 1_000_000, 16, 16


def _start(x: np.ndarray) -> te.GaussianMixture:
    te.em(model := te.GaussianMixture(_K, _D), x[:50_000], restarts=1, max_iter=0, seed=0)
    return model


def _iteration(start: te.GaussianMixture, x: np.ndarray, **options: object) -> float:
    """The shortest of several."""
    stamps, count = [], max(3, 20 * _BLOCK // len(x))
    options |= {"accelerate": False, "tol": 0, "progress": False, "max_iter": count}
    te.em(copy.deepcopy(start), x, callback=lambda _: stamps.append(time.perf_counter()), **options)
    return np.diff(stamps).min()


def _from_disk(path: Path, n: int) -> tuple[float, float, float]:
    """Seconds an iteration, mapped and in memory, and the private megabytes of a mapped fit."""
    warnings.simplefilter("ignore")
    x, peaks = np.load(path, "r")[:n], []
    te.em(
        te.GaussianMixture(_K, _D),
        x,
        max_iter=2,
        progress=False,
        callback=lambda _: peaks.append(resident("RssAnon")),
    )
    mapped = _iteration(start := _start(x), x)
    return (
        mapped,
        _iteration(start, np.array(x[: 10 * _BLOCK])) * max(1, n / (10 * _BLOCK)),
        max(peaks),
    )


def report_disk() -> None:
    with tempfile.TemporaryDirectory() as folder:
        block, sizes = datasets.planted(_BLOCK, _D, _K, 20)[0], [_BLOCK, 10 * _BLOCK, 100 * _BLOCK]
        mapped = np.lib.format.open_memmap(
            path := Path(folder) / "x.npy", "w+", np.float32, (sizes[-1], _D)
        )
        mapped.reshape(-1, _BLOCK, _D)[:] = block
        mapped.flush()
        print(
            "| Rows | Iteration | For each row | Of in-memory speed | Private memory |\n"
            + "| --- " * 5
            + "|"
        )
        for n, (ours, memory, peak) in zip(
            sizes, isolated(_from_disk, [(path, n) for n in sizes], False)
        ):
            print(
                f"| {n:,} | {ours * 1e3:.0f} ms | {ours / n * 1e9:.0f} ns | {memory / ours:.0%} "
                f"| {peak:.0f} MB |"
            )


def _groups(distance: float, tol: float | None) -> list[str]:
    from sklearn.mixture import GaussianMixture

    warnings.simplefilter("ignore")
    x = np.stack([datasets.planted(500, 2, 3, distance, seed)[0] for seed in range(200)])
    options, found = {"groups": np.indices(x.shape[:2])[0], "seed": 0, "progress": False}, {}

    def ours() -> None:
        found["ours"] = te.em(te.GaussianMixture(3, 2, batch_shape=200), x, tol=tol, **options)

    def theirs() -> None:
        found["theirs"] = [GaussianMixture(3, random_state=0).fit(own) for own in x]

    fast, slow = fastest(ours), fastest(theirs, fewest=1)
    scores = [500 * model.score(own) for model, own in zip(found["theirs"], x)]
    gains = found["ours"].log_likelihood.numpy() - scores
    times = [f"{seconds * 1e3:.0f} ms" for seconds in (fast, slow)]
    return [*times, f"{slow / fast:.1f}x", f"{gains.mean():.2f}", str((gains < -0.01).sum())]


def report_groups() -> None:
    print("| Apart | tol | torchem | scikit-learn loop | Ratio | Mean gain | Worse fits |")
    print("| --- " * 7 + "|")
    cases = [(distance, tol) for distance in (20, 4) for tol in (0.5, None)]
    for (distance, tol), cells in zip(cases, isolated(_groups, cases, True)):
        print("|", " | ".join([str(distance), str(tol or "default"), *cells]), "|")


def _rank(rank: int, size: int, store: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    x = datasets.planted(2 * _BLOCK, _D, _K, 20)[0]
    seconds = _iteration(_start(x), np.array_split(x, size)[rank], process_group=dist.group.WORLD)
    Path(f"{store}.seconds").write_text(str(seconds))


def report_ranks() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for size in (1, 2):
            torch.multiprocessing.spawn(_rank, (size, f"{folder}/{size}"), size)
        one, two = (float(Path(f"{folder}/{size}.seconds").read_text()) for size in (1, 2))
    print(f"One rank: {one * 1e3:.0f} ms an iteration. Two: {two * 1e3:.0f} ms, {one / two:.2f}x.")
