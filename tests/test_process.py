"""Threads, forks, signals, imports and memory."""

import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from bench.datasets import planted
from torch.utils.data import DataLoader

import torchem as te

X = torch.from_numpy(planted(60_000, 8, 6, 6)[0])


def python(code):
    run = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    return run.stdout


def fitted_history(seed):
    return te.em(te.GaussianMixture(6, 8), X, seed=seed, restarts=2, max_iter=5, tol=0).history


def test_threads_fit_separate_models(two_threads):
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(fitted_history, range(3)))
    assert all(torch.equal(found, fitted_history(seed)) for seed, found in enumerate(together))


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_forked_workers_fit_after_the_parent_has(two_threads):
    expected = fitted_history(0)
    loader = DataLoader(
        [0, 0],
        None,
        collate_fn=fitted_history,
        num_workers=2,
        timeout=60,
        multiprocessing_context="fork",
    )
    for found in loader:
        torch.testing.assert_close(found, expected, rtol=1e-6, atol=0)


def test_a_small_fit_loads_nothing_heavy():
    loaded = python("""
        import sys, torch, torchem as te
        te.em(te.GaussianMixture(3, 2), torch.randn(1000, 2), progress=False)
        print(*{name.split(".")[0] for name in sys.modules})
    """).split()
    assert "torchem" in loaded and not {"numba", "tensorboard", "sklearn", "triton"} & set(loaded)


@pytest.mark.skipif(sys.platform != "linux", reason="sends a signal")
def test_a_real_ctrl_c_crosses_the_kernels_threads():
    python("""
        import signal, torch, torchem as te
        torch.set_num_threads(2)
        model, x, seen = te.GaussianMixture(32, 32), torch.randn(100_000, 32), []
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        def callback(progress):
            seen.append(progress.log_likelihood)
            if progress.n_iter == 2:
                signal.setitimer(signal.ITIMER_REAL, 0.005)
        try:
            te.em(model, x, restarts=1, tol=0, max_iter=200, callback=callback)
        except KeyboardInterrupt:
            assert abs(model(x).double().sum() / seen[-1] - 1) < 1e-6
        else:
            raise SystemExit("not interrupted")
    """)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak in kilobytes")
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_memory_does_not_grow_with_the_rows(dtype):
    growth = python(f"""
        import resource, torch, torchem as te
        def fit(x):
            te.em(te.GaussianMixture(4, 8), x, max_iter=1, tol=0)
            te.mle(te.GaussianMixture(4, 8), x, max_iter=1, tol=0)
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
        x = torch.randn(100_000, 8).to(torch.{dtype}).repeat(60, 1)
        small = fit(x[:5000])
        print(fit(x) - small)
    """)
    assert float(growth) < 100


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak in kilobytes")
def test_an_hmm_needs_memory_of_order_steps_times_states():
    growth = python("""
        import resource, torch, torchem as te
        def run(steps):
            hmm, x = te.HMM(te.Normal(), 300), torch.randn(steps)
            hmm(x).backward(), hmm.e_step(x), hmm.viterbi(x)
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1000
        small = run(100)
        print(run(10_000) - small)
    """)
    assert float(growth) < 64 * 10_000 * 300


def test_the_start_copies_narrow_rows_only_in_chunks(monkeypatch):
    sizes = []
    monkeypatch.setattr(te.Exponential, "embed", lambda _, x: sizes.append(len(x)) or x.sqrt())
    te.em(te.Mixture(te.Exponential(), 2), torch.rand(600_000), restarts=1, max_iter=0)
    assert sum(sizes) > 600_000 and max(sizes) < 200_000
